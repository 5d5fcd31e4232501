"""Where a record's object is: its boxes as people write them, and its shapes."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from counterprobe.grounding.data.expected import as_text
from counterprobe.grounding.data.images import Size
from counterprobe.grounding.data.shapes import (
    Box,
    Pixels,
    Polygon,
    Shape,
    clipped,
    rotated_box,
)
from counterprobe.grounding.data.unusable import Unusable
from counterprobe.inputs.records import field_name, parsed, without_numpy

__all__ = ["Box", "Boxes", "Size"]

_NAMED_VALUES = {
    ("x", "y", "w", "h"): "xywh",
    ("x", "y", "width", "height"): "xywh",
    ("xmin", "ymin", "xmax", "ymax"): "xyxy",
    ("x_min", "y_min", "x_max", "y_max"): "xyxy",
    ("x1", "y1", "x2", "y2"): "xyxy",
    ("left", "top", "right", "bottom"): "xyxy",
    ("left", "top", "width", "height"): "xywh",
    ("cx", "cy", "w", "h"): "cxcywh",
    ("x_center", "y_center", "width", "height"): "cxcywh",
    ("x_center", "y_center", "w", "h"): "cxcywh",
    ("center_x", "center_y", "width", "height"): "cxcywh",
    ("x0", "y0", "x1", "y1"): "xyxy",
    ("bbox_x", "bbox_y", "bbox_w", "bbox_h"): "xywh",
    ("bbox_x", "bbox_y", "bbox_width", "bbox_height"): "xywh",
}
# The names of torchvision, Albumentations, Detectron2 and Ultralytics.
_STATED_CONVENTIONS = {
    **{name: name for name in ("xywh", "xyxy", "yxyx", "cxcywh", "yolo")},
    "coco": "xywh",
    "pascal_voc": "xyxy",
    "albumentations": "xyxy/1",
    "0": "xyxy",
    "1": "xywh",
    "xyxy_abs": "xyxy",
    "xywh_abs": "xywh",
    "xyxy_rel": "xyxy/1",
    "xywh_rel": "xywh/1",
    "xyxyn": "xyxy/1",
    "x1y1x2y2": "xyxy",
    "ltrb": "xyxy",
    "ltwh": "xywh",
}
_THOUSANDS = r"[1-9]\d{0,2},\d{3}"
_FORMAT_FIELDS = ("bbox_format", "box_format", "bbox_mode")
# For each EXIF orientation: mirror left to right, mirror top to bottom, then swap the axes.
_TURNS = {
    1: (False, False, False),
    2: (True, False, False),
    3: (True, True, False),
    4: (False, True, False),
    5: (False, False, True),
    6: (False, True, True),
    7: (True, True, True),
    8: (True, False, True),
}


@dataclass(frozen=True, slots=True)
class Boxes:
    """Boxes and shapes as written. Only the probes that need them find out if they are bad."""

    written: Any = None
    convention: str = "xywh"
    """As `--boxes`, or `inclusive` (xyxy naming the last pixel) or `voc` (that, counted from 1)."""
    declared_size: Size | None = None
    shapes: tuple[Shape, ...] = ()
    """One for every object, or none. They are used in place of any boxes."""
    refusal: Unusable | None = None
    """Why the record's boxes cannot be placed, such as a rotation of an unknown kind."""
    orientation: int = 1
    """The image's EXIF orientation, where the annotation is on its stored pixels."""

    @property
    def has_shape(self) -> bool:
        return bool(self.shapes)

    @property
    def is_given(self) -> bool:
        return self.written is not None or self.has_shape or self.refusal is not None

    def within(self, size: Size) -> list[Box]:
        """The edges of the boxes, or of the shapes, clipped to an upright image of this size."""
        stored = self._stored_size(size)
        if self.has_shape:
            boxes = [shape.bounds(stored) for shape in self.shapes]
        else:
            boxes = [_fitted(box, self.convention, stored) for box in quadruples(self.written)]
        mirror, flip, swap = _TURNS[self.orientation]
        if mirror:
            boxes = [(stored[0] - r, t, stored[0] - x, b) for x, t, r, b in boxes]
        if flip:
            boxes = [(x, stored[1] - b, r, stored[1] - t) for x, t, r, b in boxes]
        return [(t, x, b, r) for x, t, r, b in boxes] if swap else boxes

    def pixels(self, size: Size) -> Pixels:
        """Which pixels of the upright original the object covers, as height × width."""
        if not self.has_shape:
            covered = np.zeros(size[::-1], bool)
            for x, top, right, bottom in self.within(size):
                rows = slice(math.floor(top), math.ceil(bottom))
                covered[rows, math.floor(x) : math.ceil(right)] = True
            return covered
        stored = self._stored_size(size)
        covered = np.zeros(stored[::-1], bool)
        for shape in self.shapes:
            covered |= shape.draw(stored)
        mirror, flip, swap = _TURNS[self.orientation]
        covered = covered[:: -1 if flip else 1, :: -1 if mirror else 1]
        return np.ascontiguousarray(covered.T if swap else covered)

    def fault(self, size: Size) -> Unusable | None:
        try:
            self.within(size)
        except Unusable as fault:
            return Unusable(fault.reason, fault.detail)
        return None

    def _stored_size(self, size: Size) -> Size:
        if self.refusal:
            raise Unusable(*self.refusal.args)
        stored = size[::-1] if _TURNS[self.orientation][2] else size
        if self.declared_size not in (None, stored):
            turned = " An EXIF rotation may have been lost or added."
            raise Unusable(
                "size_mismatch",
                f"The boxes were drawn on an image of {self.declared_size}, but it is {size}."
                + (turned if self.declared_size == stored[::-1] else ""),
            )
        return stored


def record_boxes(fields: Mapping[str, Any], image: str, convention: str) -> Boxes:
    if convention == "vgmed":
        if "original_bboxes" in fields and not image.lower().startswith("slake"):
            return Boxes(fields["original_bboxes"], "inclusive")
        convention = "xywh"
    for name in ("bbox", "original_bboxes"):
        if (written := fields.get(name)) not in (None, [], "[]"):
            listed = parsed(written)
            named = listed if isinstance(listed, list) else [listed]
            plain = Boxes(written, convention)
            if not named or not all(isinstance(box, dict) for box in named):
                return _two_points(plain) or stated_boxes(fields, plain) or plain
            named = [{field_name(str(name)): box[name] for name in box} for box in named]
            return _turned_boxes(named, _named_boxes(named, plain))
    return _named_boxes([fields], Boxes(None, convention))


def stated_boxes(fields: Mapping[str, Any], boxes: Boxes) -> Boxes | None:
    """The boxes in the convention that the record itself names, if that is another."""
    for name in _FORMAT_FIELDS:
        stated = _stated_convention(fields.get(name))
        # A scale can only have come from --boxes.
        if stated not in (None, boxes.convention) and "/" not in boxes.convention:
            return Boxes(boxes.written, str(stated))
    return None


def box_doubts(fields: Mapping[str, Any]) -> tuple[str, ...]:
    """What a record says of its boxes that was not understood."""
    doubts = [
        f"The field {name} names a format that is not known, and was not applied. Give --boxes."
        for name in _FORMAT_FIELDS
        if name in fields and not _stated_convention(fields[name])
    ]
    turned = "A field names a rotation, which was not applied. Give rotated boxes as polygons."
    return (*doubts, turned) if unknown_rotation(fields) else tuple(doubts)


def stated_size(fields: Mapping[str, Any]) -> Size | None:
    # Beside x and y, a plain width is the box's.
    bare = ("",) if {"bbox", "xmin", "x_min"} & set(fields) else ()
    for prefix in ("image_", "img_", "original_", *bare):
        with suppress(LookupError, ValueError, TypeError, OverflowError):
            return round(number(fields[f"{prefix}width"])), round(number(fields[f"{prefix}height"]))
    return None


def _stated_convention(name: Any) -> str | None:
    # As in BoxMode.XYXY_ABS, or 1.0 for its number.
    return _STATED_CONVENTIONS.get(field_name(as_text(name).removesuffix(".0").rpartition(".")[2]))


def _two_points(boxes: Boxes) -> Boxes | None:
    """A box as its two corners, `(x1, y1), (x2, y2)`, which is how LabelMe and Qwen write it."""
    points = _from_text(boxes.written) if isinstance(boxes.written, str) else boxes.written
    if not isinstance(points, list) or [isinstance(p, list) and len(p) for p in points] != [2, 2]:
        return None
    order, slash, scale = boxes.convention.replace("yolo", "/1").partition("/")
    return Boxes([*points[0], *points[1]], ("yxyx" if order == "yxyx" else "xyxy") + slash + scale)


def unknown_rotation(fields: Mapping[str, Any]) -> Unusable | None:
    for name in ("rotation", "angle", "theta"):
        if re.search("[1-9]", str(fields.get(name, ""))):
            return Unusable(
                "box_rotated",
                f"The box has the {name} {fields[name]}, and tools differ in the unit, direction "
                "and centre of a rotation. Give its four corners as a polygon.",
            )
    return None


def scale_of(convention: str) -> float | None:
    """The value that stands for an image's whole width or height. None means pixels."""
    scale = "1" if convention == "yolo" else convention.partition("/")[2]
    return float(scale) if scale.isdecimal() else None


def edges(values: Sequence[float], convention: str, size: Size) -> Box:
    """One box's left, top, right and bottom edges, whether or not they fit the image."""
    order = "cxcywh" if convention == "yolo" else convention.partition("/")[0]
    left, top, right, bottom = values
    if order == "xywh":
        right, bottom = left + right, top + bottom
    elif order == "cxcywh":
        left, top, right, bottom = (
            left - right / 2,
            top - bottom / 2,
            left + right / 2,
            top + bottom / 2,
        )
    elif order == "yxyx":
        left, top, right, bottom = top, left, bottom, right
    elif order == "inclusive":
        right, bottom = right + 1, bottom + 1
    elif order == "voc":
        left, top = left - 1, top - 1
    if scale := scale_of(convention):
        # Fractions are written to about six digits, and 99.9999 would take in one more pixel.
        scaled = (np.multiply((left, top, right, bottom), size * 2) / scale).round(2)
        left, top, right, bottom = scaled.tolist()
    return left, top, right, bottom


def box_polygon(box: Box, scale: float | None = None) -> Polygon:
    left, top, right, bottom = box
    return Polygon([left, top, right, top, right, bottom, left, bottom], scale)


def quadruples(written: Any) -> list[list[float]]:
    if written is None:
        raise Unusable("no_box", "The record has no box in 'bbox' or 'original_bboxes'.")
    try:
        listed = _from_text(written) if isinstance(written, str) else written
        boxes = listed if isinstance(listed[0], list | tuple) else [listed]
        numbers = [[number(value) for value in box] for box in boxes]
    except (ValueError, TypeError, LookupError, OverflowError):
        numbers = [[]]
    if any(len(box) != 4 or not all(map(math.isfinite, box)) for box in numbers):
        shown = json.dumps(written, default=str)[:80]
        detail = f"Each box needs four numbers, but the record has {shown}."
        if any(len(box) in (5, 8) for box in numbers):
            detail += " Give a rotated box's four corners as a polygon."
        elif both := re.search(rf"(?<![\d,]){_THOUSANDS}(?![\d,])", shown):
            detail += f" In {both[0]} the comma could mark thousands or decimals. Write it without."
        raise Unusable("box_malformed", detail)
    return numbers


def number(value: Any) -> float:
    if isinstance(value, str) and not re.fullmatch(_THOUSANDS, value.strip()):
        value = value.replace(",", ".")
    return float(value)


def _named_boxes(named: Sequence[Mapping[str, Any]], otherwise: Boxes) -> Boxes:
    """The names give the order. `--boxes` gives the scale, and whether x and y are the centre."""
    asked, slash, scale = otherwise.convention.replace("yolo", "cxcywh/1").partition("/")
    unnamed = Boxes() if otherwise.written is None else otherwise
    for names, order in _NAMED_VALUES.items():
        if all(name in box for box in named for name in names):
            order = asked if (order, asked) == ("xywh", "cxcywh") else order
            return Boxes([[box[name] for name in names] for box in named], order + slash + scale)
    return unnamed


def _turned_boxes(named: Sequence[Mapping[str, Any]], boxes: Boxes) -> Boxes:
    if not all({"original_width", "original_height", "x", "width"} <= set(box) for box in named):
        return replace(boxes, refusal=next(filter(None, map(unknown_rotation, named)), None))
    # Label Studio: percent of the image, turned about the top left corner.
    try:
        shapes = []
        for box, values in zip(named, quadruples(boxes.written), strict=True):
            size = int(box["original_width"]), int(box["original_height"])
            plain = edges(values, "xywh/100", size)
            shapes.append(rotated_box(plain, number(box.get("rotation") or 0), plain[:2]))
    except (Unusable, ValueError, TypeError):
        detail = "Label Studio's box has a value that is not a number."
        return Boxes(refusal=Unusable("box_malformed", detail))
    turned = any(box.get("rotation") for box in named)
    return Boxes(shapes=tuple(shapes)) if turned else Boxes(boxes.written, "xywh/100")


def _from_text(text: str) -> list[list[str]]:
    text = without_numpy(text)
    boxes = re.findall(r"[\[(]([^\[\]()]*)[\])]", text) or re.split(r"[|\n]", text)
    if len(boxes) == 1 and (boxes[0].count(";") != 3 or boxes[0].count(",") > 4):
        boxes = boxes[0].strip("; ").split(";")

    def values(box: str) -> list[str]:
        # Where something else sets four values apart, a comma is a decimal mark.
        splits = (re.split(mark, box.strip()) for mark in (";", r",?\s+"))
        return next((parts for parts in splits if len(parts) == 4), box.split(","))

    return [values(box) for box in boxes]


def _fitted(values: list[float], convention: str, size: Size) -> Box:
    left, top, right, bottom = box = edges(values, convention, size)
    if right <= left or bottom <= top:
        raise Unusable("box_empty", f"Read as {convention}, the box {values} has no area.")
    if inside := clipped(box, size):
        return inside
    raise Unusable(
        "box_outside",
        f"Read as {convention}, the box {values} lies outside the {size[0]} × {size[1]} image.",
    )
