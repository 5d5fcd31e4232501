"""Painting over an object's pixels, and over the same shape elsewhere."""

from functools import partial
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageFilter, ImageStat

from counterprobe.arrays import Bools
from counterprobe.grounding.method.edits import GREY, ReplaceImage, Variant
from counterprobe.grounding.method.places import Move
from counterprobe.grounding.method.regions import Grid, shifts

# Controls are looked for in steps of this fraction of the image's longer side.
_STEPS = 160


class Area(NamedTuple):
    """Pixels, as a mask that many areas can share and this one's move."""

    mask: Image.Image
    move: Move = (0, 0)

    def pixels(self) -> Image.Image:
        moved = Image.new("1", self.mask.size)
        moved.paste(self.mask, self.move)
        return moved


def painted(image: Image.Image, area: Area | Bools, paint: str = "grey") -> Variant:
    """The variant in which these pixels are `grey`, the image's `mean` colour, or a `blur`."""
    own = area if isinstance(area, Area) else Area(Image.fromarray(np.asarray(area, bool)))
    return Variant(ReplaceImage(partial(_paint, image, own, paint)))


def _paint(image: Image.Image, area: Area, paint: str) -> Image.Image:
    if paint == "blur":
        layer = image.filter(ImageFilter.GaussianBlur(max(image.size) / 16))
    else:
        colour = tuple(map(round, ImageStat.Stat(image).mean)) if paint == "mean" else GREY
        layer = Image.new("RGB", image.size, colour)
    return Image.composite(layer, image, area.pixels())


def free_moves(shape: Bools, taken: Bools, seen: Bools, others: Bools) -> list[Move]:
    """The moves that keep the shape in what is seen, off what is taken, and least on `others`."""
    step = -(-max(shape.shape) // _STEPS)
    rows, columns = (-(-side // step) for side in shape.shape)
    coarse = Grid(rows, columns, (0, 0, columns * step, rows * step))
    free = coarse.covered(seen) & ~coarse.covered(taken)
    for avoided in (coarse.covered(others), False):
        moves = shifts(coarse.covered(shape), free, avoided) * step
        for axis in (0, 1):
            own, room = (np.flatnonzero(p.any(axis=1 - axis))[[0, -1]] for p in (shape, seen))
            along = moves[:, axis]
            moves = moves[(own[0] + along >= room[0]) & (own[1] + along <= room[1])]
        if len(moves):
            break
    return [(across, down) for down, across in moves.tolist()]
