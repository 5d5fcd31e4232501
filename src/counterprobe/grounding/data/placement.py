"""Whether a file's boxes, taken together, land where they were drawn."""

import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from counterprobe.errors import InputError
from counterprobe.grounding.data.boxes import Boxes, edges, quadruples, scale_of
from counterprobe.grounding.data.images import Header, Size
from counterprobe.grounding.data.shapes import Polygon
from counterprobe.grounding.data.unusable import Unusable

_MISFITS = ("box_outside", "box_empty")
_SCALES = {100: "percent", 1000: "thousandths"}


class Drawn(NamedTuple):
    """An annotation on an image that has an EXIF orientation."""

    boxes: Boxes
    header: Header
    stated_size: Size | None


def on_stored_pixels(annotations: Sequence[Drawn]) -> list[bool | None]:
    """Whether each annotation was drawn without the EXIF rotation, or None where nothing tells.

    Only a quarter turn changes the size. One tool made the file, so the rest follow those.
    """
    own = [_size_tells(annotation) for annotation in annotations]
    told = {answer for answer in own if answer is not None}
    common = told.pop() if len(told) == 1 else None
    return [common if answer is None else answer for answer in own]


def _size_tells(annotation: Drawn) -> bool | None:
    boxes, (size, orientation, *_), stated = annotation
    masks = (shape.drawn_size for shape in boxes.shapes if not isinstance(shape, Polygon))
    drawn = boxes.declared_size or stated or next(masks, None)
    if orientation < 5 or size == size[::-1] or drawn not in (size, size[::-1]):
        return None
    # Some tools write the stored size and yet show the upright picture, where alone the boxes fit.
    turned = replace(boxes, declared_size=None, orientation=orientation)
    if drawn != size and turned.fault(size) and not replace(turned, orientation=1).fault(size):
        return None
    return drawn != size


def require_plausible_convention(source: object, placed: Sequence[tuple[Boxes, Size]]) -> None:
    """Stop if the boxes as a whole look misread, since then those that fit are wrong too."""
    judged = _judged(placed)
    values = [v for boxes, _, _ in judged for box in quadruples(boxes.written) for v in box]
    if not judged:
        return
    convention = judged[0][0].convention
    # A fraction may overhang the image as a box in pixels does.
    if not scale_of(convention) and max(values) <= 1.02:
        raise InputError(
            f"{source}: no box value is above 1, so they look like fractions of the image. Say "
            "which four they are: --boxes yolo (centre and size), xywh/1 (top left corner and "
            "size) or xyxy/1 (two corners)."
        )
    _require_fit(source, judged)
    for scale, word in _SCALES.items():
        evidence, at_the_edge = _confinement(judged, scale)
        if evidence > math.log(1e6) and at_the_edge >= 2:
            order = _order(convention)
            raise InputError(
                f"{source}: the boxes look like {word} of the image. They reach {scale} again and "
                f"again and never pass it, on images that are larger. Add --boxes {order}/{scale}"
                f"{_gemini(scale)}, or --boxes {order}/px if they are pixels after all."
            )


def could_be_corners(every: Iterable[Boxes]) -> bool:
    """Whether boxes that are read as a corner and a size would all do as two corners too."""
    written = set()
    for boxes in every:
        if boxes.convention == "xywh" and boxes.written is not None:
            with suppress(Unusable):
                written |= set(map(tuple, quadruples(boxes.written)))
    return len(written) >= 10 and all(x < w and y < h for x, y, w, h in written)


def placement_warnings(placed: Sequence[tuple[Boxes, Size]]) -> list[str]:
    """What looks odd about the boxes, or about polygons without boxes, but may be right."""
    outlines = _judged(_outlines(placed))
    if (outside := sum(misfit for *_, misfit in outlines)) >= max(3, len(outlines) / 5):
        return [
            f"The polygons of {outside:,} records do not fit their images, so the others may be "
            "misplaced too. If they are thousandths of the image, add --boxes xyxy/1000."
        ]
    return _odd_scale("boxes", _judged(placed)) or _odd_scale("polygons", outlines)


def _outlines(placed: Sequence[tuple[Boxes, Size]]) -> list[tuple[Boxes, Size]]:
    """The boxes around the polygons that stand alone and were read as pixels."""
    outlines = []
    for boxes, size in placed:
        shapes = boxes.shapes if boxes.written is None else ()
        drawn = [s for s in shapes if isinstance(s, Polygon) and not (s.scale or s.may_overhang)]
        with suppress(Unusable):
            if around := [polygon.edges(size) for polygon in drawn]:
                outlines.append((Boxes(around, "xyxy", orientation=boxes.orientation), size))
    return outlines


def _odd_scale(what: str, judged: Sequence[tuple[Boxes, Size, bool]]) -> list[str]:
    judged = [entry for entry in judged if "/" not in entry[0].convention]
    if not judged or scale_of(convention := judged[0][0].convention):
        return []
    for scale, word in _SCALES.items():
        if _confinement(judged, scale)[0] > math.log(100):
            return [
                f"The {what} were read as pixels, but they look like {word} of the image: none "
                f"passes {scale}, on images that are larger. If they are, add --boxes "
                f"{_order(convention)}/{scale}{_gemini(scale)}."
            ]
    written = _distinct(judged)
    if tiny := sum(max(box) <= 1 and any(value % 1 for value in box) for box, _ in written):
        return [
            f"The boxes were read as pixels, but {tiny:,} of them look like fractions of the "
            "image. Write all in one unit."
        ]
    reaches = [(edges(box, convention, size), size) for box, size in written]
    reach = max(max(box[2] / size[0], box[3] / size[1]) for box, size in reaches)
    if len(written) >= 8 and reach <= 0.52:
        return [
            f"No box reaches past {reach:.0%} of its image's width or height. If they were drawn "
            "on smaller copies of the images, scale them, or use those copies."
        ]
    return []


def _judged(placed: Sequence[tuple[Boxes, Size]]) -> list[tuple[Boxes, Size, bool]]:
    """The records that have four numbers a box, and whether those fail to fit."""
    judged = []
    for boxes, size in placed:
        fault = replace(boxes, shapes=()).fault(size)
        if fault is None or fault.reason in _MISFITS:
            plain = Boxes(boxes.written, boxes.convention)
            stored = size[::-1] if boxes.orientation >= 5 else size
            judged.append((plain, stored, fault is not None))
    return judged


def _distinct(judged: Sequence[tuple[Boxes, Size, bool]]) -> set[tuple[tuple[float, ...], Size]]:
    return {(tuple(box), size) for boxes, size, _ in judged for box in quadruples(boxes.written)}


def _require_fit(source: object, judged: Sequence[tuple[Boxes, Size, bool]]) -> None:
    misfits = [(boxes, size) for boxes, size, misfit in judged if misfit]
    if not misfits:
        return

    def fitting(convention: str, placed: Sequence[tuple[Boxes, Size]]) -> int:
        return sum(not replace(b, convention=convention).fault(size) for b, size in placed)

    convention = misfits[0][0].convention
    scale = "/1" if convention == "yolo" else "".join(convention.partition("/")[1:])
    other = ("xyxy" if convention.startswith("xywh") else "xywh") + scale
    fit = fitting(other, misfits)
    explained = fit >= 0.9 * len(misfits)
    everything = [(boxes, size) for boxes, size, _ in judged]
    scaled = [
        f"{order}/1000"
        for order in ("xywh", "xyxy")
        if not scale and fitting(f"{order}/1000", everything) == len(everything)
    ]
    mostly = len(misfits) > len(judged) / 2 and (len(judged) >= 5 or explained)
    # Misread boxes often still fit, so a minority of misfits can be enough to tell.
    enough = len(misfits) >= max(3, len(judged) / 20)
    thousandths = bool(scaled) and len(misfits) >= max(3, len(judged) / 5)
    if not (mostly or (explained and enough) or thousandths):
        return
    start = (
        f"{source}: read as {convention}, the boxes of {len(misfits)} of {len(judged)} records do "
        "not fit their images"
    )
    resized = "check that the images have not been resized since the boxes were drawn."
    if scaled and not explained:
        raise InputError(
            f"{start}, but all fit as thousandths of the image. Try --boxes {' or '.join(scaled)}"
            f"{_gemini(1000)}, and {resized}"
        )
    raise InputError(
        f"{start}; read as {other}, {fit} of those do. Try --boxes {other} (or vgmed, for rows of "
        f"that benchmark), and {resized}"
    )


def _confinement(judged: Sequence[tuple[Boxes, Size, bool]], scale: int) -> tuple[float, int]:
    """The log odds against boxes in pixels all ending by `scale`, and how many end right there."""
    convention = judged[0][0].convention
    if "/" in convention or scale_of(convention):
        return 0, 0
    written = _distinct(judged)
    # Corners that are read as sizes pass the scale, so look at the numbers themselves too.
    corners = all(right > left and bottom > top for (left, top, right, bottom), _ in written)
    order = "xyxy" if corners else convention
    ends = [
        (end, side)
        for box, size in written
        for end, side in zip(edges(box, order, size)[2:], size, strict=True)
    ]
    if len(written) < 3 or not 0.8 * scale <= max(end for end, _ in ends) <= 1.002 * scale:
        return 0, 0
    # Objects are seldom at the very edge, so only an image well past the scale counts.
    evidence = sum(math.log(max(1, 0.8 * side / scale)) for _, side in ends)
    return evidence, sum(end >= 0.995 * scale and side > 1.25 * scale for end, side in ends)


def _order(convention: str) -> str:
    return "xywh" if convention == "xywh" else "xyxy"


def _gemini(scale: int) -> str:
    return " (yxyx/1000 for Gemini's)" if scale == 1000 else ""
