"""Does the answer need the object? Its pixels are painted over, before the encoder sees them."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from counterprobe.grounding import Sample, Trial, painted

_PAINTS = {"grey": "grey", "mean": "the image's mean colour", "blur": "a strong blur of the image"}


@dataclass(frozen=True)
class Pixels:
    paint: str = "grey"
    controls: int = 3
    avoid_annotations: bool = False

    name, version = "pixels", 1
    needs, readouts = ("pixels",), ("answer",)
    target, control = "painting over the object", "painting the same shape elsewhere"
    caveat = "A painted shape can still give the object away, by its outline."

    @property
    def method(self) -> str:
        return (
            f"The object's shape, or else its boxes, was painted with {_PAINTS[self.paint]} in "
            f"the original image. Its controls are up to {self.controls} shifts of that shape "
            "that do not overlap it, and keep off other objects where there is room. A verdict "
            "must also hold against that shape where other images have their object."
        )

    def trials(self, sample: Sample, rng: np.random.Generator) -> Iterator[Trial]:
        area, others, places = sample.matched_pixels(
            rng, self.controls, avoid_annotations=self.avoid_annotations
        )
        target, *rest = (painted(sample.image, a, self.paint) for a in (area, *others, *places))
        yield Trial(target, rest[: len(others)], places=rest[len(others) :])
