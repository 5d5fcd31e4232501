"""The cells that boxes touch on a model's grid of image tokens, and matched regions elsewhere."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import scipy

from counterprobe.arrays import Bools, Integers
from counterprobe.grounding.data.boxes import Box
from counterprobe.grounding.data.unusable import Unusable
from counterprobe.grounding.method.edits import Positions

Cells = Bools
T = TypeVar("T")

CROPPED_OUT = "cropped_out", "The model's centre crop removes the object."

# A box that ends on a cell's edge must not spill over it by a rounding error.
_EDGE = 1e-9


@dataclass(frozen=True)
class Grid:
    """Image tokens in reading order, and the part of the original that they show."""

    rows: int
    columns: int
    view: Box
    """Smaller than the image after a crop, and larger after padding."""

    @classmethod
    def stretched(cls, rows: int, columns: int, size: tuple[int, int]) -> "Grid":
        return cls(rows, columns, (0, 0, *size))

    def cells(self, boxes: Iterable[Box]) -> Cells:
        """The cells that any box touches."""
        left, top, right, bottom = self.view
        touched = np.zeros((self.rows, self.columns), dtype=bool)
        for box in boxes:
            rows = _between(box[1] - top, box[3] - top, bottom - top, self.rows)
            columns = _between(box[0] - left, box[2] - left, right - left, self.columns)
            touched[rows, columns] = True
        return touched

    def covered(self, pixels: Bools) -> Cells:
        """The cells that hold any of these pixels of the original."""
        left, top, right, bottom = self.view
        for start, end, count in ((top, bottom, self.rows), (left, right, self.columns)):
            edges = np.clip(np.linspace(start, end, count + 1), 0, len(pixels))
            spans = zip(np.floor(edges[:-1] + _EDGE), np.ceil(edges[1:] - _EDGE), strict=True)
            pixels = np.stack([pixels[int(a) : int(b)].any(axis=0) for a, b in spans]).T
        return pixels

    def box(self, cell: int) -> Box:
        """One cell's place in the original."""
        left, top, right, bottom = self.view
        row, column = divmod(cell, self.columns)
        width, height = (right - left) / self.columns, (bottom - top) / self.rows
        x, y = left + column * width, top + row * height
        return x, y, x + width, y + height


def matched_cells(
    grid: Grid,
    target: Cells,
    size: tuple[int, int],
    cap: int,
    rng: np.random.Generator,
    others: Cells | bool = False,
    *,
    avoid_others: bool = False,
) -> tuple[list[Positions], bool]:
    """The target's cell numbers, then each control's, and whether those have its very shape.

    Controls keep off the `others` objects where they can, and with `avoid_others` always.
    """
    if not target.any():
        raise Unusable(*CROPPED_OUT)
    # Masking padding hides nothing, so a control there would flatter the target.
    outside = grid.cells([(0, 0, *size)]) & ~target
    rows, columns = np.nonzero(target)
    width = target.shape[1]
    for free in (outside & ~(target | others), outside)[: 1 if avoid_others else 2]:
        shifted = [
            tuple(((rows + down) * width + columns + across).tolist())
            for down, across in draw(list(shifts(target, free, others)), cap, rng)
        ]
        if controls := shifted or _connected_regions(free, len(rows), cap, rng):
            return [tuple(np.flatnonzero(target).tolist()), *controls], bool(shifted)
    raise Unusable(
        "no_control",
        f"The boxes cover {len(rows)} of {target.size} cells, and no connected region outside "
        "them is as large.",
    )


def shifts(target: Cells, free: Cells, others: Cells | bool = False) -> Integers:
    """The steps down and across that put the target on free cells, and least on the `others`."""
    rows, columns = np.nonzero(target)
    shape = target[rows.min() : rows.max() + 1, columns.min() : columns.max() + 1] * 1.0
    blocked, covered = (
        scipy.signal.correlate(cells * 1.0, shape, mode="valid").round()
        for cells in (~free, free & others)
    )
    fits = blocked == 0
    corners = np.argwhere(fits & (covered == covered[fits].min(initial=np.inf)))
    return corners - (rows.min(), columns.min())


def draw(candidates: Sequence[T], cap: int, rng: np.random.Generator) -> list[T]:
    """All the candidates, or `cap` of them at random, in their own order."""
    return [candidates[index] for index in sorted(rng.permutation(len(candidates))[:cap])]


def _between(start: float, end: float, length: float, count: int) -> slice:
    first = math.floor(start / length * count + _EDGE)
    last = math.ceil(end / length * count - _EDGE)
    return slice(max(first, 0), max(last, 0))


def _connected_regions(
    free: Cells, size: int, cap: int, rng: np.random.Generator
) -> list[Positions]:
    """Up to `cap` different regions of `size` free cells, each grown from a random one."""
    components, _ = scipy.ndimage.label(free)
    roomy = free & (np.bincount(components.ravel())[components] >= size)
    regions: dict[Positions, None] = {}
    for seed in rng.permutation(np.flatnonzero(roomy))[: 4 * cap]:
        region = np.zeros_like(free)
        region.flat[seed] = True
        while (room := size - region.sum()) > 0:
            rim = np.flatnonzero(scipy.ndimage.binary_dilation(region) & free & ~region)
            region.flat[rng.permutation(rim)[:room]] = True
        regions[tuple(np.flatnonzero(region).tolist())] = None
        if len(regions) == cap:
            break
    return sorted(regions)
