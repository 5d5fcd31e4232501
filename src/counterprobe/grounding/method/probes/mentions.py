"""Which words of a description came from the image? `worker/describing.py` runs this probe."""

from dataclasses import dataclass

import numpy as np

from counterprobe.grounding import Sample, Trial


@dataclass(frozen=True)
class Mentions:
    max_new_tokens: int = 256

    name, version = "mentions", 1
    needs, readouts = ("descriptions", "donors"), ("answer",)
    target, control = "the objects that are there", "the hallucinated ones"
    title = "Do true mentions depend on the image more than hallucinated ones?"

    def trials(self, sample: Sample, rng: np.random.Generator) -> list[Trial]:
        """There are none before the model has written its text."""
        return []
