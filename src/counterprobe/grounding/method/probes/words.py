"""Does the model need the object's name more than the question's other words?"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from counterprobe.grounding import Ablate, Knockout, Sample, Trial, masked


@dataclass(frozen=True)
class Words:
    mask: str = "zero"
    controls: int = 16

    name, version = "words", 1
    needs, readouts = ("label",), ("state", "answer")
    target, control = "masking the label", "masking other words of the question"
    title, noun = "Masking the object's name", "label"
    caveat = "Content words are told from function words by an English list."

    @property
    def edits(self) -> list[type]:
        return [Knockout if self.mask == "knockout" else Ablate]

    @property
    def method(self) -> str:
        return (
            f"The label's controls are up to {self.controls} spans of the same shape inside the "
            "question that share no token with it or, where no such span fits, as many other "
            "tokens. A verdict must also hold against masking other words in the label's position, "
            "once the two have changed places."
        )

    def trials(self, sample: Sample, rng: np.random.Generator) -> Iterator[Trial]:
        label, others = sample.matched_words(rng, self.controls)
        yield Trial(masked(label, self.mask), [masked(span, self.mask) for span in others])
