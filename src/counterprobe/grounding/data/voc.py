"""Pascal VOC folders, as labelImg, roLabelImg, CVAT and Roboflow write them."""

import math
import re
from pathlib import Path
from xml.etree import ElementTree

from counterprobe.errors import InputError
from counterprobe.grounding.data.annotations import Annotated, Instance, declared_size
from counterprobe.grounding.data.box_fields import unknown_rotation
from counterprobe.grounding.data.boxes import number
from counterprobe.grounding.data.shapes import Polygon, rotated_box
from counterprobe.grounding.data.unusable import Unusable
from counterprobe.inputs.text import reading

_SIDES = ("xmin", "ymin", "xmax", "ymax")


def voc_files(folder: Path) -> list[Path]:
    with reading(folder):
        places = [folder, *(p for p in folder.iterdir() if p.name.lower() == "annotations")]
        files = (file for place in places if place.is_dir() for file in place.iterdir())
        # A name that starts with a dot is a system's own file, such as macOS leaves on a drive.
        return sorted(f for f in files if f.suffix.lower() == ".xml" and f.name[0] != ".")


def voc_image(path: Path, folder: Path) -> Annotated:
    place = path.relative_to(folder).as_posix()
    try:
        with reading(path):
            content = path.read_bytes().lstrip()
        # Only in UTF-16 is a zero byte part of the text.
        root = ElementTree.fromstring(content if 0 in content[:4] else content.rstrip(b"\0\x1a"))
        for element in root.iter():
            element.tag = element.tag.rpartition("}")[2].lower()
        size = declared_size(*(_text(root, f"size/{side}") for side in ("width", "height")))
    except (ElementTree.ParseError, ValueError, LookupError, OverflowError) as error:
        detail = f"The XML cannot be read ({error}). Correct it, and save it as UTF-8."
        return Annotated(place, fault=Unusable("broken_line", detail))
    if root.tag == "annotations" and any(child.tag in ("image", "track") for child in root):
        raise InputError(f"{path} is CVAT's own XML. Export the task as COCO 1.0 instead.")
    # Renaming a pair of files leaves a stale <filename>, so the annotation's own name leads.
    image = Annotated(place, path.stem, size, alias=_text(root, "filename"))
    for item in root.findall("object"):
        if not _text(item, "name"):
            return Annotated(place, fault=Unusable("missing_field", "An object has no name."))
        if _text(item, "deleted") != "1":
            further = (Instance(_sides(box)) for box in item.findall("bndbox")[1:])
            image.objects[_text(item, "name")] += [_instance(item), *further]
    return image


def _sides(element: ElementTree.Element, prefix: str = "") -> list[str]:
    return [_text(element, prefix + side) for side in _SIDES]


def _instance(item: ElementTree.Element) -> Instance:
    box = _sides(item, "bndbox/")
    attributes = {_text(a, "name"): _text(a, "value") for a in item.findall("attributes/attribute")}
    try:
        if _text(item, "robndbox/cx"):
            x, y, width, height, radians = (
                number(_text(item, f"robndbox/{name}")) for name in ("cx", "cy", "w", "h", "angle")
            )
            upright = x - width / 2, y - height / 2, x + width / 2, y + height / 2
            return Instance([""] * 4, rotated_box(upright, math.degrees(radians)))
        if degrees := number(attributes.get("rotation") or 0) % 180:
            return Instance(box, degrees=degrees)
    except ValueError:
        return Instance(box, fault=Unusable("box_malformed", "A rotated box lacks a number."))
    for outline in (e for tag in ("polygon", "robndbox", "bndbox") for e in item.findall(tag)):
        points = (e for e in outline.iter() if re.fullmatch(r"[xy](\d*|_\w+_\w+)", e.tag))
        if values := [(point.text or "").strip() for point in points]:
            return Instance(box, Polygon(values, may_overhang=outline.tag != "polygon"))
    named = {element.tag: element.text for element in (*item, *item.findall("bndbox/*"))}
    return Instance(box, fault=unknown_rotation(named))


def _text(element: ElementTree.Element, path: str) -> str:
    return element.findtext(path, "").strip()
