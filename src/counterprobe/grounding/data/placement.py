"""Whether a file's boxes, taken together, land where they were drawn.

These checks stop a run or warn. Only the user's `--boxes` changes how the numbers are read.
"""

import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace

from counterprobe.errors import InputError
from counterprobe.grounding.data.boxes import Boxes, Size, edges, quadruples, scale_of
from counterprobe.grounding.data.images import Header
from counterprobe.grounding.data.question import Question
from counterprobe.grounding.data.shapes import Polygon
from counterprobe.grounding.data.unusable import Unusable

Placed = Sequence[tuple[Boxes, Size]]
"""Each record's boxes, with the size of its image."""

_SCALES = {100: "percent", 1000: "thousandths"}
_GEMINI = {100: "", 1000: " (yxyx/1000 for Gemini's)"}


def on_stored_pixels(rotated: Sequence[tuple[Question, Header]]) -> list[bool | None]:
    """Whether each was annotated without its image's EXIF rotation, or None where nothing tells.

    Only a quarter turn changes the size. One tool made the file, so the rest follow those.
    """
    by_size = [_size_tells(question, header) for question, header in rotated]
    told = set(by_size) - {None}
    common = told.pop() if len(told) == 1 else None
    return [common if answer is None else answer for answer in by_size]


def _size_tells(question: Question, header: Header) -> bool | None:
    boxes, size = question.boxes, header.size
    masks = (shape.drawn_size for shape in boxes.shapes if not isinstance(shape, Polygon))
    drawn = boxes.declared_size or question.origin.stated_size or next(masks, None)
    if header.orientation < 5 or size == size[::-1] or drawn not in (size, size[::-1]):
        return None
    # Some tools write the stored size and yet show the upright picture, where alone the boxes fit.
    turned = replace(boxes, declared_size=None, orientation=header.orientation)
    if drawn != size and turned.fault(size) and not replace(turned, orientation=1).fault(size):
        return None
    return drawn != size


def require_plausible_convention(source: object, placed: Placed) -> None:
    """Stop if the boxes as a whole look misread, since then those that fit are wrong too."""
    if not (placed := _bare_boxes(placed)):
        return
    convention = placed[0][0].convention
    # A fraction may overhang the image as a box in pixels does.
    if not scale_of(convention) and max(max(box) for box, _ in _distinct(placed)) <= 1.02:
        raise InputError(
            f"{source}: no box value is above 1, so they look like fractions of the image. Say "
            "which four they are: --boxes yolo (centre and size), xywh/1 (top left corner and "
            "size) or xyxy/1 (two corners)."
        )
    _require_fit(source, placed)
    for scale, word in _SCALES.items():
        evidence, at_the_edge = _confinement(placed, scale)
        if evidence > math.log(1e6) and at_the_edge >= 2:
            order = _order(convention)
            raise InputError(
                f"{source}: the boxes look like {word} of the image. They reach {scale} again and "
                f"again and never pass it, on images that are larger. Add --boxes {order}/{scale}"
                f"{_GEMINI[scale]}, or --boxes {order}/px if they are pixels after all."
            )


def could_be_corners(every: Iterable[Boxes]) -> bool:
    """Whether boxes that are read as a corner and a size would all do as two corners too."""
    written = set()
    for boxes in every:
        if boxes.convention == "xywh" and boxes.written is not None:
            with suppress(Unusable):
                written |= set(map(tuple, quadruples(boxes.written)))
    return len(written) >= 10 and all(x < w and y < h for x, y, w, h in written)


def placement_warnings(placed: Placed) -> list[str]:
    """What looks odd about the boxes, or about polygons without boxes, but may be right."""
    outlines = _bare_boxes(_outlines(placed))
    if (outside := len(_misfits(outlines))) >= max(3, len(outlines) / 5):
        return [
            f"The polygons of {outside:,} records do not fit their images, so the others may be "
            "misplaced too. If they are thousandths of the image, add --boxes xyxy/1000."
        ]
    return _odd_scale("boxes", _bare_boxes(placed)) or _odd_scale("polygons", outlines)


def _bare_boxes(placed: Placed) -> Placed:
    """Those that are four numbers each, without their shapes, on the pixels they were drawn on."""
    bare = []
    for boxes, size in placed:
        with suppress(Unusable):
            bare.append(
                (Boxes(quadruples(boxes.written), boxes.convention), boxes.stored_size(size))
            )
    return bare


def _outlines(placed: Placed) -> Placed:
    """The boxes around the polygons that stand alone and were read as pixels."""
    outlines = []
    for boxes, size in placed:
        shapes = boxes.shapes if boxes.written is None else ()
        drawn = [s for s in shapes if isinstance(s, Polygon) and not (s.scale or s.may_overhang)]
        with suppress(Unusable):
            if around := [polygon.edges(size) for polygon in drawn]:
                outlines.append((Boxes(around, "xyxy", orientation=boxes.orientation), size))
    return outlines


def _misfits(placed: Placed, convention: str = "") -> Placed:
    """Those that do not fit their images under this convention, or else under their own."""
    return [
        (boxes, size)
        for boxes, size in placed
        if Boxes(boxes.written, convention or boxes.convention).fault(size)
    ]


def _distinct(placed: Placed) -> set[tuple[tuple[float, ...], Size]]:
    return {(tuple(box), size) for boxes, size in placed for box in boxes.written}


def _require_fit(source: object, placed: Placed) -> None:
    if not (misfits := _misfits(placed)):
        return
    convention = misfits[0][0].convention
    scale = "".join(convention.replace("yolo", "/1").partition("/")[1:])
    other = ("xyxy" if convention.startswith("xywh") else "xywh") + scale
    fit = len(misfits) - len(_misfits(misfits, other))
    explained = fit >= 0.9 * len(misfits)
    scaled = [name for name in ("xywh/1000", "xyxy/1000") if not (scale or _misfits(placed, name))]
    mostly = len(misfits) > len(placed) / 2 and (len(placed) >= 5 or explained)
    # Misread boxes often still fit, so a minority of misfits is enough if it has an explanation.
    enough = max(3, len(placed) / (20 if explained else 5))
    if not mostly and not ((explained or scaled) and len(misfits) >= enough):
        return
    if scaled and not explained:
        remedy = f", but all fit as thousandths of the image. Try --boxes {' or '.join(scaled)}"
        remedy += _GEMINI[1000]
    else:
        remedy = f"; read as {other}, {fit} of those do. Try --boxes {other}"
        remedy += " (or vgmed, for rows of that benchmark)"
    raise InputError(
        f"{source}: read as {convention}, the boxes of {len(misfits)} of {len(placed)} records do "
        f"not fit their images{remedy}, and check that the images have not been resized since the "
        "boxes were drawn."
    )


def _odd_scale(what: str, placed: Placed) -> list[str]:
    placed = [(boxes, size) for boxes, size in placed if "/" not in boxes.convention]
    if not placed or scale_of(convention := placed[0][0].convention):
        return []
    for scale, word in _SCALES.items():
        if _confinement(placed, scale)[0] > math.log(100):
            return [
                f"The {what} were read as pixels, but they look like {word} of the image: none "
                f"passes {scale}, on images that are larger. If they are, add --boxes "
                f"{_order(convention)}/{scale}{_GEMINI[scale]}."
            ]
    written = _distinct(placed)
    if tiny := sum(max(box) <= 1 and any(value % 1 for value in box) for box, _ in written):
        return [
            f"The boxes were read as pixels, but {tiny:,} of them look like fractions of the "
            "image. Write all in one unit."
        ]
    reach = max(end / side for end, side in _far_edges(placed, convention))
    if len(written) >= 8 and reach <= 0.52:
        return [
            f"No box reaches past {reach:.0%} of its image's width or height. If they were drawn "
            "on smaller copies of the images, scale them, or use those copies."
        ]
    return []


def _confinement(placed: Placed, scale: int) -> tuple[float, int]:
    """The log odds against boxes in pixels all ending by `scale`, and how many end right there."""
    convention, written = placed[0][0].convention, _distinct(placed)
    if "/" in convention or scale_of(convention) or len(written) < 3:
        return 0, 0
    # Corners that are read as sizes pass the scale, so look at the numbers themselves too.
    corners = all(right > left and bottom > top for (left, top, right, bottom), _ in written)
    ends = _far_edges(placed, "xyxy" if corners else convention)
    if not 0.8 * scale <= max(end for end, _ in ends) <= 1.002 * scale:
        return 0, 0
    # Objects are seldom at the very edge, so only an image well past the scale counts.
    evidence = sum(math.log(max(1, 0.8 * side / scale)) for _, side in ends)
    return evidence, sum(end >= 0.995 * scale and side > 1.25 * scale for end, side in ends)


def _far_edges(placed: Placed, convention: str) -> list[tuple[float, int]]:
    """Each box's right edge with its image's width, and its bottom edge with the height."""
    pairs = (
        zip(edges(box, convention, size)[2:], size, strict=True) for box, size in _distinct(placed)
    )
    return [pair for both in pairs for pair in both]


def _order(convention: str) -> str:
    return "xywh" if convention == "xywh" else "xyxy"
