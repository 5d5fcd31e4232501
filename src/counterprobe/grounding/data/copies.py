"""Which images are copies of one picture, and so are not independent.

A few numbers for each image propose pairs. Thumbnails are laid over one another, many pairs at a
time, and only the pairs that still agree are decoded and compared in detail.
"""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageFilter

from counterprobe.arrays import Array, Float32s
from counterprobe.grounding.data.images import Header, ImageFile, load_image

_SIDE = 32
_DETAIL_SIDE = 384
_NEIGHBOURS = 6
_PAIRS_AT_ONCE = 512
_MOST_CROPPED = 0.13
# Simple drawings match by chance once they may be recoloured, mirrored or shifted. So that takes
# a picture with structure in this share of its thumbnail.
_BUSY_TO_RETOUCH, _BUSY_TO_CROP = 0.2, 0.45
# Roboflow and Augmentor keep the source's name inside those of its altered copies.
_AUGMENTED = re.compile(
    r"(.+?)\.rf\.[0-9a-z]{20,32}[._].*|.*?_original_(.+)_[0-9a-f-]{36}\.\w+", re.IGNORECASE
)
_BRIGHTNESS = np.array([0.299, 0.587, 0.114], np.float32)
_LOSSLESS = ("PNG", "BMP", "DICOM", "PPM")


class Thumbnail(NamedTuple):
    file: ImageFile
    header: Header
    pixels: bytes

    @classmethod
    def of(cls, file: ImageFile, header: Header, image: Image.Image) -> "Thumbnail":
        small = image.resize((_SIDE, _SIDE), Image.Resampling.BILINEAR, reducing_gap=8)
        return cls(file, header, small.convert("L").tobytes())

    @property
    def is_lossless(self) -> bool:
        return self.header.kind in _LOSSLESS and not getattr(self.file, "lossy", False)


class _Match(NamedTuple):
    one: int
    other: int
    turn: int
    """How the other is mirrored or turned, as `_turned` counts."""
    edges: Float32s
    """How far the other's top, bottom, left and right edges lie past those of the one."""


def find_copies(thumbnails: Sequence[Thumbnail]) -> list[int]:
    """One number for all the copies of a picture."""
    from scipy.cluster.hierarchy import DisjointSet

    groups = DisjointSet(range(len(thumbnails)))
    sources: dict[str, int] = {}
    for index, thumbnail in enumerate(thumbnails):
        if named := _AUGMENTED.fullmatch(thumbnail.file.name.rpartition("/")[2]):
            groups.merge(sources.setdefault(named[1] or named[2], index), index)
    if len(thumbnails) < 2:
        return list(groups)
    greys = np.frombuffer(b"".join(t.pixels for t in thumbnails), np.uint8).reshape(
        -1, _SIDE, _SIDE
    )
    search, loaded = _Search(greys), lru_cache(2)(lambda index: load_image(thumbnails[index].file))
    tried: set[tuple[int, int]] = set()
    left = asking = list(groups)
    # A crowd of copies hides all others from its members, so look again with one of each.
    while asking and (pairs := search.near_pairs(left, asking) - tried):
        for match in search.matches(np.array(sorted(pairs))):
            one, other = match[:2]
            lossless = thumbnails[one].is_lossless and thumbnails[other].is_lossless
            busy = min(search.busy[one], search.busy[other])
            if not groups.connected(one, other) and _is_copy(
                loaded(one), loaded(other), match, busy, lossless
            ):
                groups.merge(one, other)
        tried |= pairs
        left = [index for index in left if groups[index] == index]
        asking = [index for index in left if groups.subset_size(index) > 1]
    return [groups[index] for index in range(len(thumbnails))]


class _Search:
    def __init__(self, greys: Array) -> None:
        self._greys = greys
        waves = np.cos(np.pi * np.outer(range(6), np.arange(0.5, _SIDE)) / _SIDE, dtype=np.float32)
        busy, spectra = [], []
        for part in np.array_split(greys, len(greys) // _PAIRS_AT_ONCE + 1):
            levels = part.astype(np.float32)
            steps = np.abs(np.diff(levels, axis=1)[:, :, 1:]) + np.abs(np.diff(levels)[:, 1:])
            busy.append((steps > 1 + np.ptp(levels, (1, 2), keepdims=True) / 100).mean((1, 2)))
            spectra.append(waves @ (levels - levels.mean((1, 2), keepdims=True)) @ waves.T)
        self.busy, coarse = np.concatenate(busy), np.concatenate(spectra)
        self._spectra = coarse / (np.linalg.norm(coarse, axis=(1, 2), keepdims=True) + 100)
        # Mirroring only changes signs, and a quarter turn also transposes.
        sizes = np.abs(self._spectra[:, :4, :4])
        rows, columns = np.triu_indices(4)
        both, either = (
            (sizes + sizes.mT)[:, rows, columns],
            np.abs(sizes - sizes.mT)[:, rows, columns],
        )
        plain = (1 - self.busy / _BUSY_TO_RETOUCH).clip(0)[:, None]
        signed = np.c_[self._spectra[:, :2, :2].reshape(-1, 4), greys.mean((1, 2)) / 255]
        self._keys = np.c_[both, either, plain * signed]

    def near_pairs(self, among: list[int], asking: list[int]) -> set[tuple[int, int]]:
        """A few neighbours of each, so that the work grows with the images and not their square."""
        from scipy.spatial import KDTree

        _, nearest = KDTree(self._keys[among]).query(self._keys[asking], _NEIGHBOURS + 1, eps=2)
        others = np.array([*among, -1])[nearest].ravel()
        pairs = np.sort(np.c_[np.repeat(asking, _NEIGHBOURS + 1), others])
        return {(one, other) for one, other in pairs.tolist() if 0 <= one < other}

    def matches(self, pairs: Array) -> Iterator[_Match]:
        """The pairs whose thumbnails agree, once they are turned and cut to their overlap."""
        signs = (-1.0) ** np.arange(6, dtype=np.float32)
        flips = np.stack(
            [np.outer(signs**row, signs**column) for row in (0, 1) for column in (0, 1)]
        )
        a, b = self._spectra[pairs[:, 0]], self._spectra[pairs[:, 1]]
        fits = np.concatenate(
            [(a * each).reshape(-1, 36) @ flips.reshape(4, 36).T for each in (b, b.mT)], 1
        )
        busy = self.busy[pairs].min(1)
        likely = (fits > 0.7) & (fits > fits.max(1, keepdims=True) - 0.03)
        likely[busy < _BUSY_TO_RETOUCH] = np.arange(8) == 0
        for turn in range(8):
            chosen = np.flatnonzero(likely[:, turn])
            for start in range(0, len(chosen), _PAIRS_AT_ONCE):
                some = chosen[start : start + _PAIRS_AT_ONCE]
                yield from self._overlaid(pairs[some], turn, busy[some])

    def _overlaid(self, pairs: Array, turn: int, busy: Array) -> Iterator[_Match]:
        a = self._greys[pairs[:, 0]].astype(np.float32)
        b = _turned(self._greys[pairs[:, 1]], turn).astype(np.float32)
        edges = np.zeros((len(pairs), 4), np.float32)
        # Without retouching, a copy's thumbnail is all but the same.
        same = np.abs(a - b).max((1, 2)) <= 2 + np.ptp(a, (1, 2)) / 12
        yield from (_Match(*pairs[n].tolist(), turn, edges[n]) for n in np.flatnonzero(same))
        left = np.flatnonzero(~same & (busy >= _BUSY_TO_RETOUCH))
        for side, most in _STAGES:
            sampled = (
                _resampled(x[left], _window(e), side)
                for x, e in ((a, edges[left]), (b, -edges[left]))
            )
            step, unexplained = _alignment(*sampled, busy[left] >= _BUSY_TO_CROP)
            edges[left] = (edges[left] + step).clip(-_MOST_CROPPED, _MOST_CROPPED)
            left = left[unexplained < most]
        yield from (_Match(*pairs[n].tolist(), turn, edges[n]) for n in left)


# The side at which thumbnails are compared, and the share of variance that may stay unexplained.
_STAGES = ((8, 0.1), (8, 0.04), (16, 0.04), (24, 0.03))


def _turned(greys: Array, turn: int) -> Array:
    return (greys.mT if turn & 4 else greys)[
        ..., :: -1 if turn & 2 else 1, :: -1 if turn & 1 else 1
    ]


def _window(edges: Array) -> Array:
    """The part that the other picture covers too: its top, bottom, left and right, from 0 to 1."""
    return (edges + np.array([0, 1, 0, 1], np.float32)).clip(0, 1)


def _resampled(greys: Float32s, windows: Float32s, side: int) -> Float32s:
    def weights(start: Float32s, end: Float32s) -> Float32s:
        step = ((end - start) * (_SIDE / side))[:, None, None]
        centres = start[:, None, None] * _SIDE + step * np.arange(0.5, side, dtype="f4")[:, None]
        near = (1 - np.abs(np.arange(0.5, _SIDE, dtype="f4") - centres) / (1.5 * step)).clip(0)
        return near / near.sum(2, keepdims=True)

    return weights(*windows.T[:2]) @ greys @ weights(*windows.T[2:]).mT


def _alignment(a: Float32s, b: Float32s, may_move: Array) -> tuple[Array, Array]:
    """One Lucas–Kanade step for the four edges, and the share of `b` that it leaves unexplained."""
    a, b = (x - x.mean((1, 2), keepdims=True) for x in (a, b))
    a, b = (x / (x.std((1, 2), keepdims=True) + 1e-3) for x in (a, b))
    side = a.shape[1]
    down, across = np.gradient(
        (a + b) * (may_move[:, None, None] * np.float32(side / 2)), axis=(1, 2)
    )
    place = np.arange(0.5, side, dtype=np.float32) / side
    moves = [
        down * (1 - place[:, None]),
        down * place[:, None],
        across * (1 - place),
        across * place,
    ]
    terms = np.stack([*moves, np.ones_like(a), a, a * a, b], 1).reshape(len(a), 8, side * side)
    products = (terms @ terms.mT).astype(float) / side**2
    fit = np.linalg.solve(products[:, :7, :7] + 1e-4 * np.eye(7), products[:, :7, 7:])[..., 0]
    return fit[:, :4], products[:, 7, 7] - (fit * products[:, 7, :7]).sum(1)


def _is_copy(a: Image.Image, b: Image.Image, match: _Match, busy: float, lossless: bool) -> bool:
    """Whether they nowhere differ by more than retouching, compression or resizing explain."""
    for bit, how in ((4, "TRANSPOSE"), (2, "FLIP_TOP_BOTTOM"), (1, "FLIP_LEFT_RIGHT")):
        b = b.transpose(Image.Transpose[how]) if match.turn & bit else b
    if lossless and a.size == b.size and busy < _BUSY_TO_RETOUCH:
        return a.tobytes() == b.tobytes()
    size = min(a.width, b.width, _DETAIL_SIDE), min(a.height, b.height, _DETAIL_SIDE)
    a, b = (
        x.reduce(max(1, min(x.size) // (2 * _DETAIL_SIDE)))
        if min(x.size) >= 8 * _DETAIL_SIDE
        else x
        for x in (a, b)
    )
    edges = match.edges
    if busy >= _BUSY_TO_CROP:
        for side in (48, 128):
            greys = (
                _view(x.convert("L"), e, (side, side), 1) for x, e in ((a, edges), (b, -edges))
            )
            edges = edges + _alignment(*(grey[None] for grey in greys), np.ones(1, bool))[0][0]
            edges = edges.clip(-2 * _MOST_CROPPED, 2 * _MOST_CROPPED)
    first, second = _view(a, edges, size, 1.5), _view(b, -edges, size, 1.5)
    retouched = busy >= _BUSY_TO_RETOUCH
    return _explains(first, second, retouched) or (retouched and _explains(second, first, True))


def _view(image: Image.Image, edges: Array, size: tuple[int, int], blur: float) -> Float32s:
    top, bottom, left, right = _window(edges).tolist()
    box = left * image.width, top * image.height, right * image.width, bottom * image.height
    small = image.resize(size, Image.Resampling.BICUBIC, box)
    return np.asarray(small.filter(ImageFilter.GaussianBlur(blur)), np.float32)


def _explains(source: Float32s, copy: Float32s, retouched: bool) -> bool:
    """Whether the copy follows from the source, under one smooth curve for all its channels."""
    made = source
    if retouched:
        shade, grey = source / 128 - 1, (source @ _BRIGHTNESS)[..., None] / 128 - 1
        powers = [
            np.ones_like(shade),
            shade,
            shade * shade,
            shade * shade * shade,
            grey,
            grey * grey,
        ]
        terms = np.stack(np.broadcast_arrays(*powers), -1)
        # Brightening cuts off at white, which no smooth curve follows.
        free = np.flatnonzero(((copy > 3) & (copy < 252)).ravel())
        free = free[:: len(free) // 5000 + 1]
        fit = np.linalg.lstsq(terms.reshape(-1, 6)[free], copy.ravel()[free], 1e-4)[0]
        made = (terms @ fit).clip(0, 255)
    error = np.abs((made - copy) @ _BRIGHTNESS)
    # In a faint picture, a small difference can be all that there is to see.
    allowed = min(_MOST_ERROR, 1 + min(np.ptp(x @ _BRIGHTNESS) for x in (source, copy)) / 8)
    # JPEG stores colour more coarsely than brightness.
    return bool(
        error.max() <= allowed
        and error.mean() <= allowed / 8
        and np.abs(made - copy).max() <= 3 * allowed
    )


_MOST_ERROR = 22
