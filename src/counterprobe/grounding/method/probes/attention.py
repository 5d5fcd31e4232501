"""Does the question draw the model's attention to the object?"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from counterprobe.grounding import Sample, Trial, Variant


@dataclass(frozen=True)
class Attention:
    controls: int = 16
    avoid_annotations: bool = False

    name, version = "attention", 1
    needs, readouts = ("boxes",), ("attention",)
    stream = "regions"
    target, control = "the object's region", "matched regions elsewhere"
    title, noun = "Attention to the object's region", "object's region"
    caveat = "Attention shows where the model looks, not what it uses."

    @property
    def method(self) -> str:
        return (
            f"Attention to the object's cells is held against up to {self.controls} regions of "
            "the same shape elsewhere or, where none fits, of the same size. A verdict must also "
            "hold against that shape at the places where other images have their object."
        )

    def trials(self, sample: Sample, rng: np.random.Generator) -> Iterator[Trial]:
        # Here a place costs no pass.
        region, others = sample.matched_regions(
            rng, self.controls, avoid_annotations=self.avoid_annotations, places=4
        )
        yield Trial(Variant(watch=region), [Variant(watch=other) for other in others])
