"""The outlines of objects: polygons, run lengths and mask images."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from counterprobe.arrays import Array
from counterprobe.grounding.data.images import ImageFile, Size, opened, read_header, upright
from counterprobe.grounding.data.unusable import Unusable
from counterprobe.inputs.records import parsed

Box = tuple[float, float, float, float]
"""Left, top, right and bottom edges, in the pixels of the upright original."""
Pixels = NDArray[np.bool_]
MaskValue = int | tuple[int, ...]
"""A class's number, or its colour."""

# Labelling tools let a box overhang the image a little.
_OVERHANG_PIXELS, _OVERHANG_SHARE = 2, 0.02


def clipped(box: Box, size: Size, *, may_overhang: bool = False) -> Box | None:
    """The part of the box inside the image, or None if it lies too far outside."""
    (left, top, right, bottom), (width, height) = box, size
    slack = math.inf if may_overhang else max(_OVERHANG_PIXELS, _OVERHANG_SHARE * max(size))
    inside = max(left, 0), max(top, 0), min(right, width), min(bottom, height)
    overhang = max(-left, -top, right - width, bottom - height)
    return inside if overhang <= slack and inside[0] < inside[2] and inside[1] < inside[3] else None


@dataclass(frozen=True, slots=True)
class Polygon:
    """One object, whose parts are lists of x, y, x, y… or of points."""

    written: Any
    scale: float | None = None
    """The value that stands for the whole width and height. None means pixels."""
    may_overhang: bool = False
    """The corners of a rotated box often lie outside the image."""

    def edges(self, size: Size) -> Box:
        """Whether or not they fit the image."""
        points = np.concatenate(self._parts(size))
        return (*points.min(0).tolist(), *points.max(0).tolist())

    def bounds(self, size: Size) -> Box:
        edges = self.edges(size)
        if edges[0] == edges[2] or edges[1] == edges[3]:
            raise Unusable("box_empty", "The polygon has no area.")
        if box := clipped(edges, size, may_overhang=self.may_overhang):
            return box
        detail = f"The polygon, which spans {edges}, lies outside the {size[0]} × {size[1]} image."
        raise Unusable("box_outside", detail)

    def draw(self, size: Size) -> Pixels:
        """The pixels whose centres are inside or, for a sliver, those that hold its corners."""
        self.bounds(size)
        covered = np.zeros(size[::-1], bool)
        for points in self._parts(size):
            _fill(covered, points)
        if not covered.any():
            x, y = np.concatenate(self._parts(size)).clip(0, np.subtract(size, 1)).astype(int).T
            covered[y, x] = True
        return covered

    def _parts(self, size: Size) -> list[NDArray[np.float64]]:
        try:
            # Tracing a mask leaves specks of one or two points beside the outline.
            parts = [part for part in _point_lists(self.written) if len(part) >= 3]
        except (ValueError, TypeError, LookupError, RecursionError):
            parts = []
        if not parts or any(not np.isfinite(part).all() for part in parts):
            shown = json.dumps(self.written, default=str)[:80]
            detail = f"A polygon needs three or more points (x, y), but the record has {shown}."
            raise Unusable("shape_malformed", detail)
        if self.scale is None and all(part.max() <= 1 for part in parts):
            detail = "The polygon looks like fractions of the image. If it is, add --boxes xyxy/1."
            raise Unusable("shape_malformed", detail)
        return [part * size / self.scale if self.scale else part for part in parts]


def rotated_box(box: Box, degrees: float, about: tuple[float, float] | None = None) -> Polygon:
    """The box turned clockwise, by default about its centre."""
    left, top, right, bottom = box
    pivot = complex(*(about or ((left + right) / 2, (top + bottom) / 2)))
    corners = np.array([left, right, right, left]) + 1j * np.array([top, top, bottom, bottom])
    # Rounded, so that a quarter turn does not reach into the next pixel.
    turned = (pivot + (corners - pivot) * np.exp(1j * np.radians(degrees))).round(6)
    return Polygon(np.stack([turned.real, turned.imag], 1).tolist(), may_overhang=True)


def _point_lists(written: Any) -> list[NDArray[np.float64]]:
    if isinstance(written, str):
        written = parsed(f"[{written.replace(';', ',')}]")
    first = written[0]
    if isinstance(first, Mapping):
        return [np.array([[point["x"], point["y"]] for point in written], float)]
    if not isinstance(first, list | tuple):
        return [np.array(written, float).reshape(-1, 2)]
    if all(len(point) == 2 and np.isscalar(point[0]) for point in written):
        return [np.array(written, float)]
    return [part for inner in written for part in _point_lists(inner)]


def _fill(covered: Pixels, points: NDArray[np.float64]) -> None:
    """Even-odd filling: on each row that an edge crosses, it switches the pixels to its right."""
    height, width = covered.shape
    rows_at = np.ceil(points[:, 1] - 0.5).clip(0, height).astype(int)
    top, bottom = rows_at.min(), rows_at.max()
    switches = np.zeros((bottom - top, width + 1), bool)
    for end in range(len(points)):
        (x0, y0), (x1, y1) = points[end - 1], points[end]
        rows = np.arange(*sorted((rows_at[end - 1], rows_at[end])))
        if len(rows):
            crossings = x0 + (rows + 0.5 - y0) * (x1 - x0) / (y1 - y0)
            switches[rows - top, np.ceil(crossings - 0.5).clip(0, width).astype(int)] ^= True
    covered[top:bottom] |= np.logical_xor.accumulate(switches, axis=1)[:, :width]


@dataclass(frozen=True, slots=True)
class RunLengths:
    """COCO's RLE: runs of background and object in turn, down the columns."""

    written: Mapping[str, Any]

    @property
    def drawn_size(self) -> Size | None:
        try:
            height, width = map(int, self.written["size"])
        except (ValueError, TypeError, LookupError):
            return None
        return width, height

    def bounds(self, size: Size) -> Box:
        return _bounds(self.draw(size))

    def draw(self, size: Size) -> Pixels:
        _require_size("run-length mask", self.drawn_size or size, size)
        try:
            counts = self.written["counts"]
            counts = counts.decode() if isinstance(counts, bytes) else counts
            runs = np.array(_unpacked(counts) if isinstance(counts, str) else counts, np.int64)
            whole = runs.ndim == 1 and 0 <= runs.min() <= runs.max() <= runs.sum() == np.prod(size)
        except (ValueError, TypeError, LookupError, OverflowError):
            whole = False
        if not whole:
            raise Unusable("shape_malformed", "The mask's run lengths do not add up to the image.")
        return _not_empty(np.repeat(np.arange(len(runs)) % 2 == 1, runs).reshape(size).T)


def _unpacked(text: str) -> list[int]:
    """Signed numbers in letters of five bits, each from the fourth on relative to two before."""
    runs: list[int] = []
    value = shift = 0
    for letter in text:
        bits = ord(letter) - 48
        value, shift = value | (bits & 31) << shift, shift + 5
        if shift > 60:
            raise ValueError
        if not bits & 32:
            value -= 1 << shift if bits & 16 else 0
            runs.append(value + (runs[-2] if len(runs) > 2 else 0))
            value = shift = 0
    return runs


@dataclass(frozen=True, slots=True)
class Mask:
    """The pixels of a mask image that have one of `values`, or else all but its background."""

    name: str
    values: Sequence[MaskValue] = ()
    file: ImageFile | None = None
    digest: str = ""

    @property
    def drawn_size(self) -> Size | None:
        try:
            return read_header(self.file).size if self.file else None
        except Unusable:
            return None

    def bounds(self, size: Size) -> Box:
        return _bounds(self.draw(size))

    def draw(self, size: Size) -> Pixels:
        stored, colours = self._read()
        _require_size(f"mask {self.name}", stored.shape[::-1], size)
        # Classes with small numbers and a void of 255 have no other bright value.
        greys = len(colours) > 8 and sum(level > 127 for level in colours) > 1
        if greys and (not self.values or 255 in self.values) and _is_blurred(stored):
            return stored > 127
        present = self.present()
        wanted = [value for value in self.values if value in present]
        # White stands in for the 1 of a single class, but beside a 1 it is VOC's void border.
        if wanted := [1] if wanted == [1, 255] else wanted:
            return np.isin(stored, [level for value in wanted for level in present[value]])
        if self.values:
            raise Unusable("box_empty", f"No pixel of {self.name} has the value {self.values[0]}.")
        if len(colours) == 1:
            return _not_empty(stored != 0)
        if len(colours) == 2:
            brighter = stored != min(colours, key=lambda level: sum(colours[level]))
            if not (brighter[[0, -1]].all() and brighter[:, [0, -1]].all()):
                return brighter
            raise Unusable(
                "mask_ambiguous",
                f"In {self.name} the brighter value lies all around the edge, so the darker may be "
                "the object. Give the object's with --classes, or in a field mask_value.",
            )
        raise Unusable(
            "mask_ambiguous",
            f"{self.name} has {len(colours)} values, so it may show several classes. Name them "
            "with --classes, or give the object's in a field mask_value.",
        )

    def present(self) -> dict[MaskValue, list[int]]:
        """Each number and colour by which some pixels can be named, with their stored levels."""
        names: dict[MaskValue, list[int]] = {}
        for level, colour in self._read()[1].items():
            for name in (level, colour):
                names.setdefault(name, []).append(level)
        return names

    def _read(self) -> tuple[Array, dict[int, tuple[int, ...]]]:
        if self.file is None:
            raise Unusable("mask_missing", f"There is no mask {self.name[:200]!r}. Check --masks.")
        try:
            return _mask_levels(self.file, self.digest)
        except Unusable as fault:
            raise Unusable(fault.reason.replace("image", "mask"), fault.detail) from None


@lru_cache(1)
def _mask_levels(file: ImageFile, digest: str) -> tuple[Array, dict[int, tuple[int, ...]]]:
    """One number per pixel, and each number's colour. A mask's classes are asked for in a row."""
    with opened(file) as stream:
        image = upright(stream)
        if read_header(file).kind == "JPEG":
            image = _without_noise(file, image)
        palette = np.reshape(image.getpalette() or [], (-1, 3)).tolist()
        if len(image.getbands()) == 1:
            values = np.asarray(image)
            soft = image.mode == "F" and values.max() <= 1 and (values % 1).any()
            stored = (np.rint(values * 255) if soft else values).astype(np.int32)
        else:
            red, green, blue, alpha = np.asarray(image.convert("RGBA")).astype(np.int32).T.mT
            grey = (red == green).all() and (red == blue).all()
            stored = red if grey else red << 16 | green << 8 | blue
            if np.ptp(alpha):
                stored = np.where(alpha > 127, stored if np.ptp(stored) else 255, 0)
                stored = stored if stored.any() else alpha
            if not grey:
                levels = np.unique(stored).tolist()
                return stored, {v: (v >> 16, v >> 8 & 255, v & 255) for v in levels}
    levels = np.unique(stored).tolist()
    return stored, {v: tuple(palette[v]) if 0 <= v < len(palette) else (v,) * 3 for v in levels}


def _is_blurred(stored: Array) -> bool:
    """Compression and smooth resizing leave a black and white mask with greys near both."""
    extreme = np.mean((stored < 32) | (stored > 223))
    return bool(extreme > 0.9 and 223 < stored.max() <= 255)


def _without_noise(file: ImageFile, jpeg: Image.Image) -> Image.Image:
    from scipy.ndimage import minimum_filter

    grey = np.asarray(jpeg.convert("L"))
    if len(np.unique(grey)) <= 2:
        return jpeg
    # A whole patch of middling grey is a class of its own.
    if _is_blurred(grey) and not minimum_filter((grey > 47) & (grey < 208), 7).any():
        return Image.fromarray((grey > 127) * np.uint8(255))
    detail = f"{file} is a JPEG, whose compression blurs its classes. Give the mask as a PNG."
    raise Unusable("mask_ambiguous", detail)


def _require_size(what: str, found: Sequence[int], size: Size) -> None:
    if tuple(found) != size:
        detail = f"The {what} is {found[0]} × {found[1]}, but its image is {size[0]} × {size[1]}."
        raise Unusable("size_mismatch", detail)


def _not_empty(covered: Pixels) -> Pixels:
    if not covered.any():
        raise Unusable("box_empty", "The mask has no pixel of the object.")
    return covered


def _bounds(covered: Pixels) -> Box:
    columns, rows = (np.flatnonzero(covered.any(axis)).tolist() for axis in (0, 1))
    return columns[0], rows[0], columns[-1] + 1, rows[-1] + 1


Shape = Polygon | RunLengths | Mask


def written_shape(written: Any, scale: float | None) -> Shape:
    """COCO's `segmentation`, which is either."""
    written = parsed(written)
    return RunLengths(written) if isinstance(written, Mapping) else Polygon(written, scale)
