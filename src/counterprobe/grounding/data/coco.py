"""COCO's instances files, as COCO, LVIS, CVAT, Label Studio and Roboflow write them."""

import json
import math
import re
from collections import Counter
from pathlib import Path
from typing import Any

from counterprobe.errors import InputError
from counterprobe.grounding.data.annotations import Annotated, Instance, declared_size
from counterprobe.grounding.data.boxes import (
    Boxes,
    number,
    scale_of,
    stated_boxes,
    unknown_rotation,
)
from counterprobe.grounding.data.expected import as_text
from counterprobe.grounding.data.shapes import written_shape
from counterprobe.grounding.data.unusable import Unusable
from counterprobe.inputs.records import field_name, without_title
from counterprobe.inputs.text import read_lines, require_unicode

_GIVE_INSTANCES = "Give the instances file, such as instances_val2017.json."
_OWN_QUESTIONS = (
    "The file was read as COCO, so the questions come from templates. To ask the annotations' own, "
    "remove its categories."
)
_CORNERS = (
    "The boxes were read as x, y, width and height, but their areas are those of two corners. "
    "Try --boxes xyxy."
)


def is_coco(path: Path) -> bool:
    """Whether the file is one JSON object that has two of COCO's three lists."""
    if not path.name.lower().endswith((".json", ".json.gz")):
        return False
    keys, opening = set(), ""
    for line in read_lines(path):
        opening = opening or without_title(line).lstrip()[:1]
        keys |= set(re.findall(r'"(images|annotations|categories)"\s*:', line.lower()))
        if '"question"' in line or '"conversations"' in line:
            keys.add("question")
    complete = {"images", "annotations", "categories"} <= keys
    return opening == "{" and (complete or (len(keys) == 2 and "question" not in keys))


def coco_images(path: Path, convention: str | None) -> tuple[list[Annotated], str]:
    """The images with their objects, and the convention of the boxes."""
    text = without_title("".join(read_lines(path)))
    require_unicode(text, path, "in a name")
    try:
        content = json.loads(text, object_hook=lambda item: {field_name(k): item[k] for k in item})
        _require_instances(path, content)
        names = _class_names(path, content["categories"])
        images = {_id(item["id"]): _image(item, names) for item in content["images"]}
        for id_ in _repeated((item["id"], _file_name(item)) for item in content["images"]):
            fault = Unusable("image_ambiguous", f"Two files have the id {id_}. Give each its own.")
            images[id_].fault = fault
        # Roboflow lists the classes' common parent as a class.
        listed = set(names.values()) - {
            item.get("supercategory")
            for item in content["categories"]
            if item.get("supercategory") != item["name"]
        }
        for each in images.values():
            each.classes = listed
        strays = []
        for count, annotation in enumerate(content["annotations"], 1):
            image = images.get(image_id := _id(annotation.get("image_id")))
            # The panoptic file has one annotation for all the objects of an image.
            for item in annotation.get("segments_info", [annotation]):
                if image is None or (category := _id(item.get("category_id"))) not in names:
                    lost = f"Its image {image_id} or its category {item.get('category_id')}"
                    fault = Unusable("broken_line", f"{lost} is not listed.")
                    strays.append(Annotated(f"annotation {count}", fault=fault))
                elif not image.fault:
                    instances = image.objects[names[category]]
                    if not int(item.get("iscrowd") or 0):
                        instances.append(_instance(item, scale_of(convention or "")))
                    if "question" in item:
                        image.doubts = (_OWN_QUESTIONS,)
                    if not convention and _has_area_of_corners(item):
                        image.box_doubts = (_CORNERS,)
        stated = stated_boxes(next(iter(content["annotations"]), {}), Boxes())
    except InputError:
        raise
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise InputError(
            f"{path} is not a whole COCO instances file ({type(error).__name__}: {error}). It "
            "needs images with id and file_name, categories with id and name, and annotations."
        ) from None
    return [*images.values(), *strays], convention or (stated or Boxes()).convention


def _require_instances(path: Path, content: dict[str, Any]) -> None:
    if "annotations" not in content:
        raise InputError(
            f"{path} lists COCO images without annotations, as its test sets do. {_GIVE_INSTANCES}"
        )
    if content["annotations"] and all(
        "caption" in item and "bbox" not in item for item in content["annotations"]
    ):
        raise InputError(
            f"{path} is COCO's captions file, which has no classes or boxes. {_GIVE_INSTANCES}"
        )


def _id(written: Any) -> str:
    # Ids that went through NumPy or pandas can be floats.
    return as_text(written) if isinstance(written, float) else str(written)


def _repeated(pairs: Any) -> list[str]:
    """The ids that are given two different names."""
    counts = Counter(id_ for id_, _ in {(_id(id_), name) for id_, name in pairs})
    return [id_ for id_, count in counts.items() if count > 1]


def _class_names(path: Path, categories: list[Any]) -> dict[str, str]:
    pairs = [(_id(item["id"]), str(item["name"]).strip()) for item in categories]
    if repeated := _repeated(pairs):
        raise InputError(f"{path}: two categories have the id {repeated[0]}. Give each its own.")
    return dict(pairs)


def _file_name(item: dict[str, Any]) -> str:
    # LVIS has only the address, which ends in the split's folder and the file.
    if "file_name" not in item and "coco_url" in item:
        return "/".join(item["coco_url"].split("/")[-2:])
    return str(item["file_name"])


def _image(item: dict[str, Any], names: dict[str, str]) -> Annotated:
    size = declared_size(item.get("width"), item.get("height"))
    image = Annotated(f"image {item['id']}", _file_name(item), size, fields=item)
    if "neg_category_ids" in item:
        image.absent = [names[str(id_)] for id_ in item["neg_category_ids"] if str(id_) in names]
    return image


def _instance(item: dict[str, Any], scale: float | None) -> Instance:
    box, outline = item.get("bbox"), item.get("segmentation")
    attributes = item.get("attributes")
    degrees = number(attributes.get("rotation") or 0) if isinstance(attributes, dict) else 0
    # CVAT turns the box, and any outline but the box's own already has the turn in it.
    if outline in (None, [], [[]], {}, "") or (degrees and _is_upright_box(outline)):
        return Instance(box, degrees=degrees % 180, fault=unknown_rotation(item))
    turned = degrees % 180 or unknown_rotation(item)
    return Instance(None if turned else box, written_shape(outline, scale))


def _is_upright_box(outline: Any) -> bool:
    points = outline[0] if isinstance(outline, list) and isinstance(outline[0], list) else []
    return len(set(points[::2])) == len(set(points[1::2])) == 2


def _has_area_of_corners(item: dict[str, Any]) -> bool:
    try:
        left, top, right, bottom = map(float, item["bbox"])
        area = float(item["area"])
    except (LookupError, ValueError, TypeError):
        return False
    corners = (right - left) * (bottom - top)
    return right > left and math.isclose(area, corners) and not math.isclose(area, right * bottom)
