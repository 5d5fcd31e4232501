"""Is it this object, for this question? Each region is its own control, under another question."""

from collections.abc import Iterator, Mapping, Set
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from counterprobe.grounding import (
    Ablate,
    Knockout,
    Neighbour,
    Sample,
    Trial,
    Unusable,
    Variant,
    masked,
    painted,
)

_PAIRS_PER_IMAGE = 3
# Painted regions are ranked by their size on a grid this fine.
_PIXELS_A_SIDE = 64


@dataclass(frozen=True)
class Crossed:
    mask: str | None = None
    """By default a region is blocked from every token after the image. `paint` paints over it."""
    paint: str = "grey"

    name, version = "crossed", 1
    readouts = ("answer",)
    target = "masking the region that is asked about"
    control = "masking it when another object is asked about"
    title = "Is it this object, for this question?"

    @property
    def needs(self) -> list[str]:
        return ["pixels" if self.mask == "paint" else "boxes"]

    @property
    def edits(self) -> list[type]:
        return (
            [] if self.mask == "paint" else [Ablate if self.mask in ("zero", "mean") else Knockout]
        )

    @property
    def method(self) -> str:
        how = {
            None: "Attention from the text to a region was blocked in every layer. ",
            "paint": f"A region was painted over ({self.paint}) in the original image. ",
        }
        return (
            f"Up to {_PAIRS_PER_IMAGE} pairs of objects were taken from each image, without the "
            f"part that the two share. {how.get(self.mask, '')}Each region was masked under "
            "its own question and under the other's, so its size and position cancel."
        )

    def trials(self, sample: Sample, rng: np.random.Generator) -> Iterator[Trial]:
        pairs = _pairs({found: self._cells(found) for found in sample.neighbours})
        if not pairs:
            raise Unusable(
                "no_pair", "The image has no two objects with a label and cells of their own."
            )
        with sample.optional():
            own = [
                (a, b) for pair in pairs for a, b in (pair, pair[::-1]) if a.number == sample.number
            ]
            if not own:
                raise Unusable(
                    "not_paired",
                    f"Only the {_PAIRS_PER_IMAGE} largest pairs of objects on an image are used, "
                    "each object with its first question.",
                )
            for asked, other in own:
                target, control = (
                    self._masked(sample, asked, other),
                    self._masked(sample, other, asked),
                )
                yield Trial(target, [control], partner=other.number)

    def _cells(self, found: Neighbour) -> Set[int]:
        if self.mask != "paint":
            return found.cells
        pixels = found.pixels
        step = -(-max(pixels.shape) // _PIXELS_A_SIDE)
        return set(np.flatnonzero(pixels[::step, ::step]).tolist())

    def _masked(self, sample: Sample, own: Neighbour, other: Neighbour) -> Variant:
        if self.mask == "paint":
            return painted(sample.image, own.pixels & ~other.pixels, self.paint)
        region = sample.region(own.cells - other.cells)
        if self.mask:
            return masked(region, self.mask)
        return Variant(Knockout(region, sample.text_tokens))


def _pairs(cells: Mapping[Neighbour, Set[int]]) -> list[tuple[Neighbour, Neighbour]]:
    """The pairs whose smaller region is largest."""

    def smaller(pair: tuple[Neighbour, Neighbour]) -> int:
        return min(len(cells[a] - cells[b]) for a, b in (pair, pair[::-1]))

    # By label, so that the order of the records breaks no tie.
    pairs = combinations(sorted(cells, key=lambda found: found.label.casefold()), 2)
    return sorted(filter(smaller, pairs), key=smaller, reverse=True)[:_PAIRS_PER_IMAGE]
