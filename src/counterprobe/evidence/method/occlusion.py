"""Occlusion (Zeiler and Fergus 2014): what hiding a window around each bin costs."""

from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate

import numpy as np
from scipy.stats import rankdata

from counterprobe.arrays import Bools, Floats, Integers

Drops = Callable[[Bools], Floats]
"""From masks × cells, true where visible, to masks × outputs: the full value less each mask's."""


_CELLS_AT_ONCE = 1 << 22
_NOISE_DRAWS = 8


class Cells:
    def __init__(self, visible: Mapping[str, Bools]) -> None:
        ends = accumulate(len(mask) for mask in visible.values())
        self.slices = {
            name: slice(end - len(mask), end)
            for (name, mask), end in zip(visible.items(), ends, strict=True)
        }
        self.visible: Bools = np.concatenate(list(visible.values()))
        self.seen: dict[str, Integers] = {
            name: np.flatnonzero(mask) + self.slices[name].start
            for name, mask in visible.items()
            if mask.any()
        }
        """The visible cells of each modality that has any."""

    def of_coalitions(self, coalitions: Bools) -> Bools:
        """Masks that show whole modalities."""
        sizes = [part.stop - part.start for part in self.slices.values()]
        return np.repeat(coalitions, sizes, axis=1) & self.visible

    def without(self, parts: Sequence[Integers]) -> Bools:
        """For each part, a mask that hides its cells."""
        masks = np.tile(self.visible, (len(parts), 1))
        for mask, part in zip(masks, parts, strict=True):
            mask[part] = False
        return masks


def windows(cells: Cells, centres: Integers, widths: Integers) -> Bools:
    """For each centre and its width, a mask that hides that window within the centre's modality."""
    firsts, lasts = np.array([(seen[0], seen[-1]) for seen in cells.seen.values()]).T
    modality = np.searchsorted(firsts, centres, side="right") - 1
    starts = np.maximum(centres - widths // 2, firsts[modality])
    ends = np.minimum(centres + widths // 2, lasts[modality])
    position = np.arange(len(cells.visible))
    return cells.visible & ((position < starts[:, None]) | (position > ends[:, None]))


def occlude(drops: Drops, cells: Cells, widths: Sequence[int]) -> Floats:
    """Widths × cells × outputs. Cells that are not visible score exactly 0."""
    size, centres = len(cells.visible), np.flatnonzero(cells.visible)
    wanted = np.stack([np.tile(centres, len(widths)), np.repeat(widths, len(centres))], axis=1)
    chunks = np.array_split(wanted, 1 + len(wanted) * size // _CELLS_AT_ONCE)
    found = np.concatenate([drops(windows(cells, *chunk.T)) for chunk in chunks])
    deltas = np.zeros((len(widths), size, found.shape[1]))
    deltas[:, centres] = found.reshape(len(widths), len(centres), -1)
    return deltas


def scale_stability(
    deltas: Floats, cells: Cells, rng: np.random.Generator, widths: Sequence[int]
) -> Floats:
    """For each pair of widths, how alike their maps are, and how alike they would be on noise.

    `deltas` is widths × cells. Nested windows share bins, so even a predictor that sums white
    noise has maps that correlate: that is the floor.
    """
    noise = rng.normal(size=(len(cells.visible), _NOISE_DRAWS))
    floors = occlude(lambda masks: (cells.visible & ~masks) @ noise, cells, widths)
    maps = np.concatenate([deltas[:, None], floors.transpose(0, 2, 1)], axis=1)
    first, second = np.triu_indices(len(widths), 1)
    within = [spearman(maps[first][..., s], maps[second][..., s]) for s in cells.seen.values()]
    alike = mean_of_defined(within)
    return np.stack([alike[:, 0], alike[:, 1:].mean(axis=1)], axis=1)


def spearman(first: Floats, second: Floats) -> Floats:
    """Along the last axis, with broadcasting; NaN where either side is constant."""
    a, b = (rankdata(values, axis=-1) - (values.shape[-1] + 1) / 2 for values in (first, second))
    with np.errstate(invalid="ignore"):
        return (a * b).sum(axis=-1) / np.sqrt((a * a).sum(axis=-1) * (b * b).sum(axis=-1))


def mean_of_defined(values: Sequence[Floats]) -> Floats:
    """The mean over the first axis without its NaNs, and NaN where there is nothing else."""
    with np.errstate(invalid="ignore"):
        return np.nansum(values, axis=0) / (~np.isnan(values)).sum(axis=0)
