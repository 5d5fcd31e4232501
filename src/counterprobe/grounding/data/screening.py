"""Checking every question and image before a model is loaded."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from PIL import Image

from counterprobe.errors import InputError
from counterprobe.grounding.data.boxes import Boxes
from counterprobe.grounding.data.copies import Picture, find_copies
from counterprobe.grounding.data.embedded import Embedded
from counterprobe.grounding.data.image_files import Found, ImageFolder, same_file_possible
from counterprobe.grounding.data.images import (
    CutShort,
    Header,
    ImageFile,
    Size,
    decode,
    image_digest,
    load_image,
    read_header,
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
from counterprobe.grounding.data.questions import as_path, source_name
from counterprobe.grounding.data.shapes import Mask
from counterprobe.grounding.data.unusable import Unusable
from counterprobe.inputs.records import field_name
from counterprobe.runs import Skip

LONGEST_QUESTION = 20_000
MOST_GROUPS = 100
BY_DESIGN = frozenset({"no_image", "several_images", "video"})
"""Skips of records in which nothing is broken, so that many of them stop no run."""

_REMEDIES = {
    "label": "a column 'label': the object that the question names. Add --column label=NAME, or "
    "use --probe image, which needs none",
    "boxes": "boxes, polygons or masks. Add --column bbox=NAME (or polygon=NAME, mask=NAME) or "
    "--masks, or use --probe image, which needs none",
    "answer": "expected answers. Add --column answer=NAME, or use a split that has its answers",
}
_NEARLY_BLACK = (
    "The image is nearly black, as a mask of class numbers is, or a colour file of 16 bits that "
    "uses few of them. Save it with 8 bits, as it should be seen."
)
_UNSURE_OF_ROTATION = (
    "Boxes were placed on the upright picture, but the image has an EXIF rotation, and nothing "
    "says whether the labelling tool applied it. Look at the previews. If it did not, remove the "
    "images' EXIF orientation."
)


@dataclass(frozen=True, slots=True)
class Assignment:
    """A question that at least one probe can use."""

    question: Question
    probes: tuple[str, ...]
    group: str | None
    preview: bool
    donor_group: str | None = None


Sample = Assignment


@dataclass(frozen=True, slots=True)
class Scene:
    """An image with all its samples, which are computed together."""

    path: ImageFile
    size: Size
    digest: str
    cluster: str
    """The same for all the copies of a picture, which are not independent."""
    samples: list[Assignment] = field(default_factory=list)
    objects: list[tuple[str, Boxes]] = field(default_factory=list)
    """The label and boxes of every usable annotation on the image, if a probe needs boxes."""

    def image(self) -> Image.Image:
        return load_image(self.path)


@dataclass(frozen=True)
class Screened:
    scenes: list[Scene]
    skips: list[Skip]
    images_digest: str
    """What every run folder stores. It changes only where the results would."""
    digest_of_all: str
    """Of every image, cluster and placed shape."""
    warnings: list[str]


def screen(
    source: Any,
    questions: Sequence[Question],
    images: str | Path | None,
    *,
    needs: Mapping[str, Set[str]],
    by: str | None,
    donors_by: str | None = None,
    previews: int,
) -> Screened:
    """Sort the questions into scenes and skips.

    `needs` says what each probe needs of a question: `label`, `boxes`, `shape` (boxes, and any
    polygon or mask beside them) or `answer`.
    """
    name = source_name(source)
    doubts = _Doubts(_require_columns(name, questions, needs))
    groups = _groups(name, questions, by)
    donor_groups = [v and v.casefold() for v in _values(name, questions, donors_by, "--donors-by")]
    shelf = _Shelf(ImageFolder(_image_folder(as_path(source), images)), questions, doubts)
    uses_boxes = any(needed & {"boxes", "shape"} for needed in needs.values())
    if uses_boxes:
        questions = _placed(name, questions, shelf, doubts)
    scenes = shelf.scenes()
    skips, kept = [], 0
    asked, annotated = set(), set()
    for question, group, donor_group in zip(questions, groups, donor_groups, strict=True):
        if fault := shelf.fault(question):
            skips.append(skip(question, fault))
            continue
        scene = scenes[shelf.image(question).digest]
        faults = _faults(question, scene.size, needs)
        if all(faults.values()) and {f.reason for f in faults.values() if f} == {"missing_field"}:
            faults = {"": next(iter(faults.values()))}
        skips += [skip(question, fault, probe) for probe, fault in faults.items() if fault]
        where = scene.digest, question.label, boxes_identity(question.boxes)
        if uses_boxes and where not in annotated and not question.boxes.fault(scene.size):
            annotated.add(where)
            scene.objects.append((question.label, question.boxes))
        if usable := tuple(probe for probe, fault in faults.items() if not fault):
            light = replace(question, images=question.image, fields={})
            scene.samples.append(Assignment(light, usable, group, kept < previews, donor_group))
            kept += 1
            doubts.add(
                question,
                *question.origin.doubts,
                *(question.origin.box_doubts if uses_boxes else ()),
            )
            if (key := (where, question.text, question.choices, question.hint)) in asked:
                doubts.add(question, "Records are repeated. They add no independent evidence.")
            asked.add(key)
    used = [scene for scene in scenes.values() if scene.samples]
    return Screened(used, skips, *_digests(questions, shelf, scenes, uses_boxes), doubts.warnings())


def skip(question: Question, fault: Unusable, probe: str = "") -> Skip:
    return Skip(question.sample, fault.reason, question.place, fault.detail[:500], probe)


class _Doubts:
    """Warnings about the whole input, and about records, which are counted."""

    def __init__(self, general: Iterable[str]) -> None:
        self.general = list(general)
        self._counts: Counter[str] = Counter()
        self._first: dict[str, str] = {}

    def add(self, question: Question, *sentences: str, example: str = "") -> None:
        for sentence in sentences:
            self._counts[sentence] += 1
            self._first.setdefault(sentence, f"{question.place}{example and ': '}{example}")

    def warnings(self) -> list[str]:
        return self.general + [
            f"{sentence} This concerns {f'{n:,} records, first ' * (n > 1)}{self._first[sentence]}."
            for sentence, n in self._counts.items()
        ]


@dataclass(frozen=True, slots=True)
class _Read:
    """What one look at an image found."""

    file: ImageFile
    header: Header
    digest: str
    picture: Picture | Unusable
    changed: bool
    """As in `Decoded`."""


class _Shelf:
    """Finds and decodes each image once. Identical files are one image."""

    def __init__(self, folder: ImageFolder, questions: Sequence[Question], doubts: _Doubts) -> None:
        self.folder, self._doubts = folder, doubts
        self._by_digest: dict[str, _Read] = {}
        self._by_file: dict[ImageFile, _Read | Unusable] = {}
        self._by_sample: dict[int, _Read | Unusable] = {}
        found = self._search({(q.image, q.origin.alias) for q in questions if _names_a_file(q)})
        self._some_in_place = any(isinstance(f, Found) and not f.searched for f in found.values())
        for question in questions:
            if len(question.text) + len(question.label) > LONGEST_QUESTION or (
                len(question.hint) + sum(map(len, question.choices)) > LONGEST_QUESTION
            ):
                detail = f"The question is past the limit of {LONGEST_QUESTION:,} characters."
                read: _Read | Unusable = Unusable("question_too_long", detail)
            elif question.images and isinstance(question.images[0], Embedded):
                read = self._read(question.images[0])
            elif _names_a_file(question):
                read = self._read_found(question, found[question.image, question.origin.alias])
            else:
                read = question.fault or Unusable("missing_field", "The record names no image.")
            if isinstance(read, _Read) and read.header.animated:
                doubts.add(question, "The image is an animation, and its first frame was used.")
            picture = read.picture if isinstance(read, _Read) else None
            if isinstance(picture, Picture) and 0 < max(picture.thumbnail) <= 16:
                doubts.add(question, _NEARLY_BLACK)
            self._by_sample[question.sample] = read

    def seen(self, question: Question) -> _Read | None:
        """The question's image, if at least its header could be read."""
        read = self._by_sample[question.sample]
        return read if isinstance(read, _Read) else None

    def image(self, question: Question) -> _Read:
        read = self.seen(question)
        assert read is not None
        return read

    def fault(self, question: Question) -> Unusable | None:
        read = self._by_sample[question.sample]
        found = read.picture if isinstance(read, _Read) else read
        return question.fault or (found if isinstance(found, Unusable) else None)

    def scenes(self) -> dict[str, Scene]:
        """By digest. The copies of a picture take the cluster of the one with the least."""
        pictures = {
            digest: read.picture
            for digest, read in self._by_digest.items()
            if isinstance(read.picture, Picture)
        }
        # In an order that does not depend on that of the records.
        digests = sorted(pictures)
        groups, lookalikes = find_copies([pictures[digest] for digest in digests])
        first: dict[int, str] = {}
        cluster = {d: first.setdefault(group, d) for d, group in zip(digests, groups, strict=True)}

        def pair(*both: str) -> str:
            return " and ".join(pictures[digest].file.name for digest in both)

        if copies := [digest for digest in digests if cluster[digest] != digest]:
            self._doubts.general.append(
                f"Some images are saved again, resized or augmented copies of others, such as "
                f"{pair(cluster[copies[0]], copies[0])}. Copies count as one image, so these "
                f"{len(digests):,} count as {len(first):,}."
            )
        if lookalikes:
            self._doubts.general.append(
                "Some images look like mirrored, turned or retouched copies of others, such as "
                f"{pair(*(digests[index] for index in lookalikes[0]))} ({len(lookalikes):,} in "
                "all). They were counted as independent. If they are copies, the intervals are "
                "too narrow: keep one of each."
            )
        return {
            digest: Scene(picture.file, picture.header.size, digest, cluster[digest][:16])
            for digest, picture in pictures.items()
        }

    def _search(self, names: Set[tuple[str, str]]) -> dict[tuple[str, str], Found | Unusable]:
        results: dict[tuple[str, str], Found | Unusable] = {}
        claims = defaultdict(set)
        for name, alias in names:
            try:
                results[name, alias] = found = self.folder.search(name, alias)
                claims[found.path.resolve()].add(name)
            except Unusable as fault:
                results[name, alias] = Unusable(*fault.args)
        for key, result in results.items():
            if isinstance(result, Found) and result.shortened:
                rivals = claims[result.path.resolve()]
                if not same_file_possible(rivals):
                    listed = " and ".join(map(repr, sorted(rivals)[:2]))
                    detail = f"{listed} both end in the name of {result.path}. Check --images."
                    results[key] = Unusable("image_ambiguous", detail)
        return results

    def _read_found(self, question: Question, found: Found | Unusable) -> _Read | Unusable:
        if isinstance(found, Unusable):
            return found
        path = found.path.resolve()
        shapes = question.boxes.shapes or question.boxes.meant.shapes
        masks = {
            s.file.resolve() for s in shapes if isinstance(s, Mask) and isinstance(s.file, Path)
        }
        if path in masks:
            detail = f"{path} is the mask, not the image. Give --images the folder of images."
            return Unusable("image_missing", detail)
        if found.rival and found.rival.resolve() not in masks:
            both = f"{found.path.name} was used, not {found.rival}"
            self._doubts.add(question, "An image's name could mean two files.", example=both)
        if found.shortened or (found.searched and self._some_in_place):
            sentence = "An image is not where its record says, and was found by its file name."
            self._doubts.add(question, sentence, example=f"{question.image} as {found.path}")
        return self._read(path)

    def _read(self, file: ImageFile) -> _Read | Unusable:
        if file not in self._by_file:
            try:
                header, digest = read_header(file), image_digest(file)
            except Unusable as fault:
                self._by_file[file] = Unusable(*fault.args)
            else:
                if digest not in self._by_digest:
                    self._by_digest[digest] = _decoded(file, header, digest)
                self._by_file[file] = self._by_digest[digest]
        return self._by_file[file]


def _names_a_file(question: Question) -> bool:
    return bool(question.image) and not isinstance(question.images[0], Embedded)


def _decoded(file: ImageFile, header: Header, digest: str) -> _Read:
    try:
        image, changed = decode(file)
    except Unusable as fault:
        return _Read(file, header, digest, Unusable(*fault.args), isinstance(fault, CutShort))
    return _Read(file, header, digest, Picture.of(file, header, image), changed)


def _image_folder(questions: Path | None, images: str | Path | None) -> Path:
    if images is not None:
        if not (folder := Path(images).expanduser()).is_dir():
            raise InputError(f"{folder} is not a folder. Give --images the folder of images.")
        return folder
    if questions is None:
        return Path()
    beside = questions.is_dir() and questions.name.lower() != "annotations"
    return questions if beside else questions.parent


def _placed(
    source: str, questions: Sequence[Question], shelf: _Shelf, doubts: _Doubts
) -> list[Question]:
    """The questions with their masks found, and their boxes turned with their images."""
    beside_images = [ImageFolder(shelf.folder.root, of_masks=True)]
    placed = {q.sample: replace(q, boxes=located(q.boxes, beside_images)) for q in questions}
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
        in_pixels = "/1" not in question.boxes.meant.convention.replace("yolo", "/1")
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


def _digests(
    questions: Sequence[Question], shelf: _Shelf, scenes: Mapping[str, Scene], uses_boxes: bool
) -> tuple[str, str]:
    stored, whole = hashlib.sha256(), hashlib.sha256()
    any_basic = any(question.basic_layout for question in questions)
    for question in questions:
        if read := shelf.seen(question):
            entry, boxes = f"{question.sample}:{read.digest}", question.boxes
            cluster = scenes[read.digest].cluster if read.digest in scenes else read.digest[:16]
            whole.update(f"{entry}:{cluster}:{boxes_identity(boxes)}".encode())
            # A run that saw other pixels, boxes or clusters must not go on with these.
            moved = uses_boxes and _is_moved(boxes, read.header.size)
            differs = read.changed or moved or question.fault or cluster != read.digest[:16]
            if question.basic_layout or not any_basic:
                stored.update((f"{entry}:corrected" if differs else entry).encode())
    return stored.hexdigest(), whole.hexdigest()


def _is_moved(boxes: Boxes, size: Size) -> bool:
    """Whether the four numbers alone would give a usable box, but not the right one."""
    alone = Boxes(boxes.written, boxes.convention, boxes.declared_size)
    if alone.fault(size):
        return False
    return bool(boxes.fault(size)) or alone.within(size) != boxes.within(size)


def _has(question: Question, need: str) -> bool:
    if need == "answer":
        # A question about a labelled object expects yes.
        return bool(question.answer or (question.label and not question.choices))
    return bool(question.label) if need == "label" else question.boxes.is_given


def _require_columns(
    source: str, questions: Sequence[Question], needs: Mapping[str, Set[str]]
) -> list[str]:
    """Stop where no record has what a probe needs. Returns the warnings."""
    readable = [question for question in questions if question.fields]
    absent = {
        need
        for need in _REMEDIES
        if readable
        and not any(_has(q, need) or (q.fault and need == "answer" and q.choices) for q in readable)
    }
    lacks = {
        probe: sorted({"boxes" if need == "shape" else need for need in needed} & absent)
        for probe, needed in needs.items()
    }
    warnings = []
    for probe, lacking in lacks.items():
        if lacking:
            known = dict.fromkeys(name for question in readable for name in question.fields)
            message = (
                f"{source} has nothing for --probe {probe}, which needs {_REMEDIES[lacking[0]]}. "
                f"Its columns are {', '.join(known)[:300]}."
            )
            # Commands that ask for these beside words have always run without them.
            if probe not in ("regions", "attention") or lacks.get("words", True):
                raise InputError(message)
            warnings.append(message)
    return warnings


def _faults(
    question: Question, size: Size, needs: Mapping[str, Set[str]]
) -> dict[str, Unusable | None]:
    def check(need: str) -> Unusable | None:
        if need in ("boxes", "shape"):
            return question.boxes.fault(size, with_shape=need == "shape")
        if not _has(question, need):
            return Unusable("missing_field", f"The record has no text in {need!r}.")
        if need == "label" and not find_label(question.text, question.label):
            return Unusable("label_not_found", f"{question.label!r} is not in {question.text!r}.")
        return None

    wanted = {need for needed in needs.values() for need in needed}
    found = {need: check(need) for need in ("boxes", "shape", "label", "answer") if need in wanted}
    return {
        probe: next((fault for need, fault in found.items() if fault and need in needed), None)
        for probe, needed in needs.items()
    }


def _values(
    source: str, questions: Sequence[Question], name: str | None, flag: str
) -> Sequence[str | None]:
    if name is None:
        return [None] * len(questions)
    values = [question.fields.get(field_name(name)) for question in questions]
    if all(value is None for value in values):
        known = ", ".join(sorted({name for question in questions for name in question.fields}))
        raise InputError(f"{source} has no field {name!r} for {flag}. It has {known}.")
    return ["(none)" if value is None else str(value) for value in values]


def _groups(source: str, questions: Sequence[Question], by: str | None) -> Sequence[str | None]:
    # CT and ct are one group, under the spelling that came first.
    spellings: dict[str, str] = {}
    names = _values(source, questions, by, "--by")
    groups = [name and spellings.setdefault(name.casefold(), name) for name in names]
    if len(spellings) > MOST_GROUPS:
        raise InputError(
            f"{source} has {len(spellings)} values of {by!r}, past the limit of {MOST_GROUPS} "
            "for --by. Choose a coarser field."
        )
    return groups
