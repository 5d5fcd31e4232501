"""Questions made from detection or segmentation annotations: one per image and class."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from counterprobe.errors import InputError
from counterprobe.grounding.data.boxes import Boxes, Size, box_polygon, edges, quadruples, scale_of
from counterprobe.grounding.data.question import Origin, Question
from counterprobe.grounding.data.shapes import Shape, rotated_box
from counterprobe.grounding.data.unusable import Unusable

_TEMPLATES = {
    "localization": (
        "{Is} there {a_label} in the image?",
        "Can you see {a_label} in the image?",
        "Does the image contain {a_label}?",
        "{Is} {a_label} present in this image?",
        "Does this image show {a_label}?",
    ),
    "attribute": (
        "What color {is_} the {label} in the image?",
        "What shape {is_} the {label} in this image?",
        "How large {is_} the {label} in the image?",
    ),
}


class Instance(NamedTuple):
    """One object, which has a box, a shape or both."""

    box: Any = None
    shape: Shape | None = None
    degrees: float = 0
    """How far the box is turned clockwise about its centre."""
    fault: Unusable | None = None


@dataclass
class Annotated:
    """An image and its objects."""

    place: str
    image: str = ""
    size: Size | None = None
    objects: dict[str, list[Instance]] = field(default_factory=lambda: defaultdict(list))
    """By class. A class that is only there as a crowd has none."""
    fields: dict[str, Any] = field(default_factory=dict)
    alias: str = ""
    fault: Unusable | None = None
    absent: list[str] | None = None
    """The classes known to be absent, where not every class that is there was annotated."""
    doubts: tuple[str, ...] = ()
    box_doubts: tuple[str, ...] = ()


def annotated_questions(
    source: object, images: Sequence[Annotated], question_type: str, convention: str, *, basic: bool
) -> list[Question]:
    templates = _TEMPLATES[question_type]
    questions: list[Question] = []
    for image in images:
        if image.fault:
            questions.append(
                Question(sample=len(questions), origin=Origin(image.place), fault=image.fault)
            )
        for label, instances in image.objects.items():
            if not instances:
                continue
            template = templates[len(questions) % len(templates)]
            place = f"{image.place}, class {label}"
            questions.append(
                Question(
                    image.image,
                    _phrase(template, label),
                    ("yes",) if question_type == "localization" else (),
                    label=label,
                    boxes=_boxes(instances, convention, image.size),
                    fields=image.fields | {"image": image.image, "label": label},
                    sample=len(questions),
                    origin=Origin(
                        place, None, None, image.alias, None, image.doubts, image.box_doubts
                    ),
                )
            )
    if not questions:
        raise InputError(f"{source} has no boxes to ask about. Give annotations with objects.")
    return questions


def declared_size(width: Any, height: Any) -> Size | None:
    size = round(float(width or 0)), round(float(height or 0))
    return size if all(size) else None


def _boxes(instances: Sequence[Instance], convention: str, size: Size | None) -> Boxes:
    boxes = Boxes([instance.box or [] for instance in instances], convention, size)
    if fault := next((instance.fault for instance in instances if instance.fault), None):
        return replace(boxes, corrected=fault)
    if not any(instance.shape or instance.degrees for instance in instances):
        return boxes
    optional = all(any(i.box or ()) and not i.degrees for i in instances if i.shape or i.degrees)
    try:
        shapes = tuple(_shape(instance, convention, size) for instance in instances)
    except Unusable as fault:
        return replace(boxes, corrected=Unusable(*fault.args))
    if optional:
        return replace(boxes, shapes=shapes, shape_is_optional=True)
    return replace(boxes, corrected=Boxes(shapes=shapes))


def _shape(instance: Instance, convention: str, size: Size | None) -> Shape:
    if instance.shape:
        return instance.shape
    values = quadruples([instance.box or []])[0]
    scale = scale_of(convention)
    if instance.degrees and (size or not scale):
        return rotated_box(edges(values, convention, size or (0, 0)), instance.degrees)
    if instance.degrees:
        raise Unusable("box_rotated", "A rotated box needs pixels, or the size of its image.")
    # The image's size is not known yet, so fractions are kept as millionths.
    return box_polygon(edges(values, convention, (10**6, 10**6)), scale and 10**6)


def _phrase(template: str, label: str) -> str:
    words = [word if word.isupper() else word.lower() for word in label.replace("_", " ").split()]
    name = " ".join(words)
    if name.endswith("s") and not name.endswith(("ss", "us", "sis", "vis", "eas")):
        return template.format(Is="Are", is_="are", a_label=name, label=name)
    spelt = bool(words) and words[0].isupper()
    article = "an" if name.startswith(tuple("AEFHILMNORSX" if spelt else "aeiou")) else "a"
    return template.format(Is="Is", is_="is", a_label=f"{article} {name}", label=name)
