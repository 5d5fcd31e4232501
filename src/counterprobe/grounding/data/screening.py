"""Checking every question and image before a model is loaded."""

import hashlib
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from counterprobe.errors import InputError
from counterprobe.grounding.data.benchmark import as_path, source_name
from counterprobe.grounding.data.boxes import Boxes
from counterprobe.grounding.data.image_files import ImageFolder
from counterprobe.grounding.data.images import (
    ImageFile,
    Size,
    load_image,
)
from counterprobe.grounding.data.labels import find_label
from counterprobe.grounding.data.masks import located
from counterprobe.grounding.data.placement import (
    Drawn,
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
    _values(name, questions, by, "--by")
    donor_groups = [v and v.casefold() for v in _values(name, questions, donors_by, "--donors-by")]
    ruled_out = {q.sample: fault for q in questions if (fault := _unaskable(q))}
    shelf = Shelf(_image_folder(as_path(source), images), questions, ruled_out, doubts, frames)
    uses_boxes = any("boxes" in needed for needed in needs.values())
    if uses_boxes:
        questions = _placed(name, questions, shelf, doubts)
    scenes = _scenes(shelf)
    skips, kept, digest = [], [0, 0], hashlib.sha256()
    asked, annotated = set(), set()
    of_kind = [{p: n for p, n in needs.items() if ("descriptions" in n) == long} for long in (0, 1)]
    readable = {scene.digest: replace(scene, samples=[], objects=[]) for scene in scenes.values()}
    about_no_object = {p: n for p, n in of_kind[0].items() if not n & {"label", "boxes"}}
    for question, donor_group in zip(questions, donor_groups, strict=True):
        if fault := shelf.fault(question):
            skips.append(skip(question, fault))
            continue
        scene = scenes[question.sample]
        where = scene.digest, question.label, boxes_identity(question.boxes)
        if question.kind != "description":
            digest.update(repr((question.sample, where, scene.cluster)).encode())
        long = question.kind == "description"
        faults = _faults(
            question, scene.size, about_no_object if question.absent else of_kind[long]
        )
        if all(faults.values()) and {f.reason for f in faults.values() if f} == {"missing_field"}:
            faults = {"": next(iter(faults.values()))}
        skips += [skip(question, fault, probe) for probe, fault in faults.items() if fault]
        if uses_boxes and where not in annotated and not question.boxes.fault(scene.size):
            annotated.add(where)
            scene.objects.append((question.label, question.boxes))
        usable = tuple(probe for probe, fault in faults.items() if not fault)
        light = replace(question, images=question.names, fields={})
        readable[scene.digest].samples.append(Assignment(light, (), False, donor_group))
        if usable or question.absent:
            scene.samples.append(
                Assignment(light, usable, bool(usable) and kept[long] < previews, donor_group)
            )
            kept[long] += bool(usable)
            doubts.add(
                question,
                *question.origin.doubts,
                *(question.origin.box_doubts if uses_boxes else ()),
            )
            if (
                key := (where, question.text, question.choices, question.hint)
            ) in asked and not question.absent:
                doubts.add(question, "Records are repeated. They add no independent evidence.")
            asked.add(key)
    used = [
        scene for scene in {own.digest: own for own in scenes.values()}.values() if scene.samples
    ]
    return Screened(used, skips, digest.hexdigest(), doubts.warnings(), [*readable.values()])


def skip(question: Question, fault: Unusable, probe: str = "") -> Skip:
    return Skip(question.sample, fault.reason, question.place, fault.detail[:500], probe)


def _scenes(shelf: Shelf) -> dict[int, Scene]:
    """By sample."""
    clusters, scenes, by_sample = shelf.clusters(), dict[str, Scene](), {}
    for sample, (question, reads) in shelf.reads.items():
        digest = reads[0].digest
        if len(reads) > 1:
            parts = [read.digest for read in reads], question.focus
            digest = hashlib.sha256(repr(parts).encode()).hexdigest()
        sources, size = tuple(r.source for r in reads), shelf.image(question).header.size
        scene = Scene(sources, size, digest, clusters[reads[0].digest][:16])
        by_sample[sample] = scenes.setdefault(digest, scene)
    return by_sample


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
        return question.fault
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
    beside_images = [ImageFolder(shelf.root, of_masks=True)]
    placed = {q.sample: replace(q, boxes=located(q.boxes, beside_images)) for q in questions}
    for question in (q for q in questions if q.focus is None and q.boxes.is_given):
        nowhere = Boxes(refusal=NO_FOCUS[bool(question.video)])
        placed[question.sample] = replace(question, boxes=nowhere)
    annotated = [q for q in placed.values() if q.boxes.is_given and not shelf.fault(q)]
    turned = [q for q in annotated if shelf.image(q).header.orientation != 1]
    drawn = [Drawn(q.boxes, shelf.image(q).header, q.origin.stated_size) for q in turned]
    for question, (boxes, header, _), stored in zip(
        turned, drawn, on_stored_pixels(drawn), strict=True
    ):
        if stored:
            boxes = replace(boxes, orientation=header.orientation)
            placed[question.sample] = replace(question, boxes=boxes)
            sentence = (
                "The annotations give the images' sizes before their EXIF rotation, so the boxes "
                "were turned with the pictures."
            )
            doubts.add(question, sentence)
        elif stored is None:
            doubts.add(question, _UNSURE_OF_ROTATION)
    for question in annotated:
        size, stated = shelf.image(question).header.size, question.origin.stated_size
        in_pixels = "/1" not in question.boxes.convention.replace("yolo", "/1")
        if (
            in_pixels
            and stated not in (None, size)
            and not placed[question.sample].boxes.orientation > 1
        ):
            sentence = "A record gives another size than its image has, so its boxes may be off."
            doubts.add(question, sentence, example=f"{stated}, not {size}")
    boxes_and_sizes = [(placed[q.sample].boxes, shelf.image(q).header.size) for q in annotated]
    try:
        require_plausible_convention(source, boxes_and_sizes)
    except InputError as error:
        if not turned:
            raise
        raise InputError(
            f"{error} Some images also have an EXIF rotation: if the boxes were drawn without it, "
            "remove it from the images."
        ) from None
    doubts.general += placement_warnings(boxes_and_sizes)
    return list(placed.values())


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
    def check(need: str) -> Unusable | None:
        if need == "boxes":
            return question.boxes.fault(size)
        if not _has(question, need):
            return Unusable("missing_field", f"The record has no text in {need!r}.")
        if need == "label" and not find_label(question.text, question.label):
            return Unusable("label_not_found", f"{question.label!r} is not in {question.text!r}.")
        return None

    wanted = {need for needed in needs.values() for need in needed}
    found = {need: check(need) for need in ("boxes", "label", "answer") if need in wanted}
    return {
        probe: next((fault for need, fault in found.items() if fault and need in needed), None)
        for probe, needed in needs.items()
    }


def _values(
    source: str, questions: Sequence[Question], name: str | None, flag: str
) -> Sequence[str | None]:
    if name is None:
        return [None] * len(questions)
    values = [reach(question.fields, name) for question in questions]
    if all(value is None for value in values):
        known = ", ".join(sorted({name for question in questions for name in question.fields}))
        raise InputError(f"{source} has no field {name!r} for {flag}. It has {known}.")
    return ["(none)" if value is None else str(value) for value in values]
