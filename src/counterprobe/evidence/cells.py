"""The bins of all of a sample's modalities, laid end to end so that a mask is one row."""

from collections.abc import Callable, Mapping
from itertools import accumulate

import numpy as np

from counterprobe.arrays import Bools, Floats, Integers

Drops = Callable[[Bools], Floats]
"""From masks × cells, true where visible, to masks × outputs: the full value less each mask's."""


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
