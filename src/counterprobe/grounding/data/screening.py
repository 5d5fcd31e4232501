"""Checking every question and image before a model is loaded."""

import hashlib
from collections import Counter
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

from counterprobe.errors import InputError
from counterprobe.grounding.data.benchmark import as_path, source_name
from counterprobe.grounding.data.boxes import Boxes, scale_of
from counterprobe.grounding.data.image_files import ImageFolder
from counterprobe.grounding.data.images import ImageFile, Size, load_image
from counterprobe.grounding.data.labels import find_label
from counterprobe.grounding.data.masks import located
from counterprobe.grounding.data.placement import (
    on_stored_pixels,
    placement_warnings,
    require_plausible_convention,
)
from counterprobe.grounding.data.question import Question, boxes_identity
from counterprobe.grounding.data.shapes import Mask
from counterprobe.grounding.data.shelf import Doubts, Shelf
from counterprobe.grounding.data.shown import ClipFile, Shown
from counterprobe.grounding.data.unusable import Unusable
from counterprobe.inputs.records import reach
from counterprobe.runs import Skip

LONGEST_QUESTION = 20_000
BY_DESIGN = frozenset({"no_image", "several_images", "video"})
"""Skips of records in which nothing is broken, so that many of them stop no run."""
NO_FOCUS = {
    False: Unusable(
        "several_images",
        "The probe works on one image, and the record does not say which. Give that image's "
        "number, from 1, in a column box_image.",
    ),
    True: Unusable("video", "The probe works on one image, and the record has a clip."),
}
"""By whether the record has a clip."""

_REMEDIES = {
    "label": "a column 'label': the object that the question names. Add --column label=NAME, or "
    "use --probe image, which needs none",
    "boxes": "boxes, polygons or masks. Add --column bbox=NAME (or polygon=NAME, mask=NAME) or "
    "--masks, or use --probe image, which needs none",
    "answer": "expected answers. Add --column answer=NAME, or use a split that has its answers",
}
_TURNED = (
    "The annotations give the images' sizes before their EXIF rotation, so the boxes were turned "
    "with the pictures."
)
_UNSURE_OF_ROTATION = (
    "Boxes were placed on the upright picture, but the image has an EXIF rotation, and nothing "
    "says whether the labelling tool applied it. Look at the previews. If it did not, remove the "
    "images' EXIF orientation."
)


@dataclass(frozen=True, slots=True)
class Assignment:
    """A question, and the probes that can use it. An `absent` one may have none."""

    question: Question
    probes: tuple[str, ...]
    preview: bool
    donor_group: str | None = None


@dataclass(frozen=True, slots=True)
class Scene:
    """An image, several or a clip, with all its samples, which are computed together."""

    sources: tuple[ImageFile | ClipFile, ...]
    size: Size
    """Of the image that the boxes are on."""
    digest: str
    cluster: str
    """The same for all that share a picture or a copy of it, which are not independent."""
    samples: list[Assignment] = field(default_factory=list)
    objects: list[tuple[str, Boxes]] = field(default_factory=list)
    """The label and boxes of every usable annotation on the image, if a probe needs boxes."""
    only_lends: bool = False
    """It is in this block as a donor, and its samples are computed in another."""

    def image(self) -> Shown:
        if isinstance(clip := self.sources[0], ClipFile):
            return clip.read()
        images = tuple(load_image(f) for f in self.sources if not isinstance(f, ClipFile))
        return images if len(images) > 1 else images[0]

    @property
    def count(self) -> int:
        """Its number of images, which is 0 for a clip."""
        return sum(not isinstance(source, ClipFile) for source in self.sources)

    @property
    def files(self) -> list[Path]:
        """Those that are read again while it is computed, and so must not change."""
        boxes = [*(boxes for _, boxes in self.objects), *(s.question.boxes for s in self.samples)]
        masks = (shape.file for each in boxes for shape in each.shapes if isinstance(shape, Mask))
        shown = (own.path if isinstance(own, ClipFile) else own for own in self.sources)
        return [file for file in dict.fromkeys([*shown, *masks]) if isinstance(file, Path)]


@dataclass(frozen=True)
class Screened:
    scenes: list[Scene]
    skips: list[Skip]
    images_digest: str
    """Of every image, cluster and placed shape."""
    warnings: list[str]
    readable: list[Scene]
    """With every question that can be asked, whichever probes run."""


def screen(
    source: Any,
    questions: Sequence[Question],
    images: str | Path | None,
    *,
    needs: Mapping[str, Set[str]],
    by: str | None,
    donors_by: str | None = None,
    previews: int,
    frames: int = 8,
) -> Screened:
    """Sort the questions into scenes and skips.

    `needs` says what each probe needs of a question: `label`, `boxes` or `answer`.
    """
    name = source_name(source)
    doubts = Doubts(_require_columns(name, questions, needs))
    _require_field(name, questions, by, "--by")
    _require_field(name, questions, donors_by, "--donors-by")
    questions = [replace(q, fault=fault) if (fault := _unaskable(q)) else q for q in questions]
    shelf = Shelf(_image_folder(as_path(source), images), questions, doubts, frames)
    questions = list(map(shelf.look_at, questions))
    uses_boxes = any("boxes" in needed for needed in needs.values())
    if uses_boxes:
        questions = _placed(name, questions, shelf, doubts)
    clusters = shelf.clusters()
    scenes: dict[str, Scene] = {}
    readable: dict[str, Scene] = {}
    skips, digest, previewed = [], hashlib.sha256(), Counter[bool]()
    asked, annotated = set(), set()
    for question in questions:
        if question.fault:
            skips.append(skip(question, question.fault))
            continue
        empty = _scene(question, shelf, clusters)
        scene = scenes.setdefault(empty.digest, empty)
        where = scene.digest, question.label, boxes_identity(question.boxes)
        is_long = question.kind == "description"
        if not is_long:
            digest.update(repr((question.sample, where, scene.cluster)).encode())
        if uses_boxes and where not in annotated and not question.boxes.fault(scene.size):
            annotated.add(where)
            scene.objects.append((question.label, question.boxes))
        faults = _faults(question, scene.size, needs)
        skips += [skip(question, fault, probe) for probe, fault in faults.items() if fault]
        usable = tuple(probe for probe, fault in faults.items() if not fault)
        unassigned = _unassigned(question, donors_by)
        readable.setdefault(scene.digest, replace(scene, samples=[], objects=[]))
        readable[scene.digest].samples.append(unassigned)
        if not usable and not question.absent:
            continue
        preview = bool(usable) and previewed[is_long] < previews
        previewed[is_long] += preview
        scene.samples.append(replace(unassigned, probes=usable, preview=preview))
        doubts.add(question, *question.origin.doubts)
        if uses_boxes:
            doubts.add(question, *question.origin.box_doubts)
        key = where, question.text, question.choices, question.hint
        if key in asked and not question.absent:
            doubts.add(question, "Records are repeated. They add no independent evidence.")
        asked.add(key)
    used = [scene for scene in scenes.values() if scene.samples]
    return Screened(used, skips, digest.hexdigest(), doubts.warnings(), [*readable.values()])


def skip(question: Question, fault: Unusable, probe: str = "") -> Skip:
    return Skip(question.sample, fault.reason, question.place, fault.detail[:500], probe)


def _scene(question: Question, shelf: Shelf, clusters: Mapping[str, str]) -> Scene:
    sources, digests, _ = zip(*shelf.reads[question.sample], strict=True)
    digest = digests[0]
    if len(digests) > 1:
        digest = hashlib.sha256(repr((list(digests), question.focus)).encode()).hexdigest()
    return Scene(sources, shelf.header(question).size, digest, clusters[digests[0]][:16])


def _unassigned(question: Question, donors_by: str | None) -> Assignment:
    """Without the images and fields, which need not travel to a worker."""
    light = replace(
        question, images=question.names, video=question.video and question.image, fields={}
    )
    if donors_by is None:
        return Assignment(light, (), False)
    group = reach(question.fields, donors_by)
    return Assignment(light, (), False, "(none)" if group is None else str(group).casefold())


def _unaskable(question: Question) -> Unusable | None:
    """What rules a question out before its image is looked at."""
    texts = {
        "question": [question.text, question.label],
        "choices": [question.hint, question.closing, *question.choices],
        "answer": question.answers,
    }
    for what, parts in texts.items():
        if sum(map(len, parts)) > LONGEST_QUESTION:
            detail = f"The text of the {what} is past the limit of {LONGEST_QUESTION:,} characters."
            return Unusable("answer_too_long" if what == "answer" else "question_too_long", detail)
    if question.fault or question.images or question.video:
        return None
    return Unusable("no_image", "The question has no picture.")


def _image_folder(questions: Path | None, images: str | Path | None) -> Path:
    if images is not None:
        # A Parquet table of images has been joined to the questions already.
        if not (folder := Path(images).expanduser()).is_dir() and folder.suffix != ".parquet":
            raise InputError(f"{folder} is not a folder. Give --images the folder of images.")
        return folder
    if questions is None:
        return Path()
    beside = questions.is_dir() and questions.name.lower() != "annotations"
    return questions if beside else questions.parent


def _placed(
    source: str, questions: Sequence[Question], shelf: Shelf, doubts: Doubts
) -> list[Question]:
    """The questions with their masks found, and their boxes turned with their images."""
    among_images, placed = [ImageFolder(shelf.root, of_masks=True)], {}
    for q in (q for q in questions if q.boxes.is_given and not q.fault):
        nowhere = Boxes(refusal=NO_FOCUS[bool(q.video)])
        placed[q.sample] = replace(
            q, boxes=nowhere if q.focus is None else located(q.boxes, among_images)
        )
    rotated = [(q, shelf.header(q)) for q in placed.values() if shelf.header(q).orientation != 1]
    for (q, header), is_stored in zip(rotated, on_stored_pixels(rotated), strict=True):
        if is_stored:
            placed[q.sample] = replace(q, boxes=replace(q.boxes, orientation=header.orientation))
            doubts.add(q, _TURNED)
        elif is_stored is None:
            doubts.add(q, _UNSURE_OF_ROTATION)
    for q in placed.values():
        size, stated = shelf.header(q).size, q.origin.stated_size
        if (
            not scale_of(q.boxes.convention)
            and q.boxes.orientation == 1
            and stated not in (None, size)
        ):
            sentence = "A record gives another size than its image has, so its boxes may be off."
            doubts.add(q, sentence, example=f"{stated}, not {size}")
    boxes_and_sizes = [(q.boxes, shelf.header(q).size) for q in placed.values()]
    try:
        require_plausible_convention(source, boxes_and_sizes)
    except InputError as error:
        if not rotated:
            raise
        raise InputError(
            f"{error} Some images also have an EXIF rotation: if the boxes were drawn without it, "
            "remove it from the images."
        ) from None
    doubts.general += placement_warnings(boxes_and_sizes)
    return [placed.get(q.sample, q) for q in questions]


def _has(question: Question, need: str) -> bool:
    if need == "answer":
        return bool(question.answers)
    return bool(question.label) if need == "label" else question.boxes.is_given


def _require_columns(
    source: str, questions: Sequence[Question], needs: Mapping[str, Set[str]]
) -> list[str]:
    """Stop where no record has what a probe needs. Returns the warnings."""
    readable = [question for question in questions if question.text]
    absent = {
        need
        for need in _REMEDIES
        if readable
        and not any(_has(q, need) or (q.fault and need == "answer" and q.choices) for q in readable)
    }
    lacks = {probe: sorted(needed & absent) for probe, needed in needs.items()}
    warnings = []
    for probe, lacking in lacks.items():
        if lacking:
            known = dict.fromkeys(name for question in readable for name in question.fields)
            message = (
                f"{source} has nothing for --probe {probe}, which needs {_REMEDIES[lacking[0]]}. "
                f"Its columns are {', '.join(known)[:300] or 'none'}."
            )
            # Words need no boxes, and are still worth their run.
            if probe not in ("regions", "attention") or lacks.get("words", True):
                raise InputError(message)
            warnings.append(message)
    return warnings


def _faults(
    question: Question, size: Size, needs: Mapping[str, Set[str]]
) -> dict[str, Unusable | None]:
    """For each probe that such a question is meant for, why it cannot take this one."""

    @cache
    def check(need: str) -> Unusable | None:
        if need == "boxes":
            return question.boxes.fault(size)
        if not _has(question, need):
            return Unusable("missing_field", f"The record has no text in {need!r}.")
        if need == "label" and not find_label(question.text, question.label):
            return Unusable("label_not_found", f"{question.label!r} is not in {question.text!r}.")
        return None

    faults = {}
    for probe, needed in needs.items():
        is_of_its_kind = ("descriptions" in needed) == (question.kind == "description")
        if is_of_its_kind and not (question.absent and needed & {"label", "boxes"}):
            checked = (check(need) for need in ("boxes", "label", "answer") if need in needed)
            faults[probe] = next(filter(None, checked), None)
    # A record that lacks what every probe needs is one skip.
    if {fault and fault.reason for fault in faults.values()} == {"missing_field"}:
        return {"": next(iter(faults.values()))}
    return faults


def _require_field(source: str, questions: Sequence[Question], name: str | None, flag: str) -> None:
    if name is not None and all(reach(question.fields, name) is None for question in questions):
        known = ", ".join(sorted({name for question in questions for name in question.fields}))
        raise InputError(f"{source} has no field {name!r} for {flag}. It has {known or 'none'}.")
