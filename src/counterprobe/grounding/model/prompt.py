"""A prompt as the model is given it, and where its images and its question lie in it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from counterprobe.arrays import Floats, Integers
from counterprobe.grounding.method.regions import Grid
from counterprobe.grounding.method.spans import Tokens
from counterprobe.grounding.model.families.base import View

# A token that ends on a cell's edge must not spill over it by a rounding error.
_SLIVER = 1e-6


class ImageTokens(NamedTuple):
    image_tokens: Integers
    grid: Grid | None = None
    shares: Any = None


@dataclass(frozen=True, eq=False)
class Prompt:
    inputs: dict[str, Any]
    text: str
    """As it went to the processor."""
    tokens: Tokens
    two_way: tuple[range, ...]
    """The stretches of positions that all see one another."""
    images: tuple[ImageTokens, ...]
    """In the order in which they were given. A clip is one."""
    image_tokens: Integers
    grid: Grid | None = None
    """Only for a single image."""
    shares: Any = None
    """With a grid: image tokens × cells, the share of each token's area that lies in each cell."""

    def of_image(self, index: int) -> "Prompt":
        """The same prompt, with the `image_tokens` and the `grid` of just this image, from 0."""
        return replace(self, **self.images[index]._asdict())

    def stretch(self, position: int) -> range:
        """The two-way stretch that holds this position, or else the position alone."""
        return next((own for own in self.two_way if position in own), range(position, position + 1))

    def cell_tokens(self, cells: Iterable[int]) -> tuple[int, ...]:
        """The positions of the tokens that show any part of these cells, in any tile."""
        return tuple(self.image_tokens[self.shares[:, list(cells)].sum(axis=1) > 0].tolist())

    def by_cell(self, values: ArrayLike) -> Floats:
        """Values over `image_tokens` on the last axis, summed into the grid's cells."""
        given = np.asarray(values, dtype=float)
        return (given.reshape(-1, given.shape[-1]) @ self.shares).reshape(*given.shape[:-1], -1)


def located(
    stretch: range, plain_ids: list[int], offsets: list[tuple[int, int]], ids: Integers
) -> dict[int, tuple[int, int]]:
    """The tokens of these characters among `ids`, in which the processor has expanded images."""
    inside = [i for i, (a, b) in enumerate(offsets) if b > stretch.start and a < stretch.stop]
    if not inside:
        return {}
    run = plain_ids[inside[0] : inside[-1] + 1]
    # The same tokens may also stand in the template or the instruction.
    later = sum(place > inside[0] for place in _occurrences(run, np.array(plain_ids)))
    places = _occurrences(run, ids)
    if len(places) <= later:
        return {}
    return {i + places[-1 - later] - inside[0]: offsets[i] for i in inside}


def _occurrences(run: list[int], ids: Integers) -> list[int]:
    starts = np.flatnonzero(ids == run[0]).tolist()
    return [start for start in starts if np.array_equal(ids[start : start + len(run)], run)]


def shares_of(views: Sequence[View], tokens: int) -> Any:
    """Tokens × the first view's cells: how much of each token's area lies in each cell."""

    def along(own: Floats, cells: Floats) -> Floats:
        overlap = np.minimum.outer(own[1:], cells[1:]) - np.maximum.outer(own[:-1], cells[:-1])
        share = overlap / np.diff(own)[:, None]
        return np.where(share > _SLIVER, share, 0)

    if not views:
        return None
    grid, shares = views[0], sparse.csc_array((tokens, views[0].tokens.size))
    for view in views:
        rows, columns = (
            along(view.row_edges, grid.row_edges),
            along(view.column_edges, grid.column_edges),
        )
        part = sparse.kron(rows, columns, "coo")
        shares += sparse.csc_array(
            (part.data, (view.tokens.flat[part.row], part.col)), shares.shape
        )
    return shares
