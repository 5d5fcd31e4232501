"""Does the model need the object's image tokens more than as many others?"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from counterprobe.grounding import Ablate, Knockout, Sample, Trial, masked


@dataclass(frozen=True)
class Regions:
    mask: str = "zero"
    controls: int = 16
    avoid_annotations: bool = False

    name, version = "regions", 1
    needs, readouts = ("boxes",), ("state", "answer")
    target, control = "masking the object's region", "masking matched regions elsewhere"
    noun = "object's region"
    caveat = (
        "Image tokens are masked after the vision encoder, which has already spread each object "
        "over other tokens."
    )

    @property
    def edits(self) -> list[type]:
        return [Knockout if self.mask == "knockout" else Ablate]

    @property
    def method(self) -> str:
        return (
            "The object's region is every image token whose cell the object touches. Its controls "
            f"are up to {self.controls} shifts of those cells that do not overlap them and stay "
            "on the image or, where no shift fits, connected regions of as many cells. They "
            "keep off other objects where there is room. A verdict must also hold against the "
            "object's shape at the places where other images have theirs."
        )

    def trials(self, sample: Sample, rng: np.random.Generator) -> Iterator[Trial]:
        region, others = sample.matched_regions(
            rng, self.controls, avoid_annotations=self.avoid_annotations
        )
        yield Trial(masked(region, self.mask), [masked(other, self.mask) for other in others])
