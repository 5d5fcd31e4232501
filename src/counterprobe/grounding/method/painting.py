"""Painting over an object's pixels, and over the same shape elsewhere."""

from functools import partial
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageFilter, ImageStat

from counterprobe.arrays import Bools
from counterprobe.grounding.data.boxes import Box
from counterprobe.grounding.data.unusable import Unusable
from counterprobe.grounding.method.edits import GREY, ReplaceImage, Variant
from counterprobe.grounding.method.places import Move
from counterprobe.grounding.method.regions import CROPPED_OUT, Grid, draw, shifts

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


def matched_areas(
    shape: Bools, others: Bools, view: Box, cap: int, rng: np.random.Generator, avoid_others: bool
) -> tuple[Area, list[Area]]:
    """The shape, and up to `cap` shifts of it inside the model's `view`."""
    # Paint where a crop removes it hides nothing, so a control there would flatter the target.
    seen = np.zeros_like(shape)
    left, top, right, bottom = (max(round(edge), 0) for edge in view)
    seen[top:bottom, left:right] = True
    if not (shape & seen).any():
        raise Unusable(*CROPPED_OUT)
    taken = shape | others if avoid_others else shape
    if not (moves := draw(free_moves(shape & seen, taken, seen, others), cap, rng)):
        raise Unusable(
            "no_control",
            f"The object covers {shape.mean():.0%} of the image, and its shape fits nowhere else "
            "without overlap.",
        )
    visible = Image.fromarray(shape & seen)
    return Area(Image.fromarray(shape)), [Area(visible, move) for move in moves]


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
