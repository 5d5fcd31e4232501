"""One question of a benchmark, whichever layout it was read from."""

import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, get_args

from PIL import Image

from counterprobe.arrays import Array
from counterprobe.errors import InputError
from counterprobe.grounding.data.boxes import Boxes, Size
from counterprobe.grounding.data.embedded import Embedded, name_of
from counterprobe.grounding.data.expected import PLAIN_ANSWERS, as_text, yes_or_no
from counterprobe.grounding.data.shapes import Mask
from counterprobe.grounding.data.unusable import Unusable
from counterprobe.inputs.records import reach

Kind = Literal["yes_no", "choice", "open", "description"]
ImageSource = str | os.PathLike[str] | bytes | Image.Image | Array | Embedded


@dataclass(frozen=True, slots=True)
class Origin:
    """Where a question's record lies, and what its reader noticed there."""

    place: str = ""
    """For people, such as `line 12`."""
    file: Path | None = None
    index: int | None = None
    """The record's position among those of its file, from 0. A dialogue's turns share one."""
    alias: str = ""
    """Another name for the image, tried second."""
    stated_size: Size | None = None
    """The image's size according to the record, which may or may not be what the boxes assume."""
    doubts: tuple[str, ...] = ()
    """Sentences on what may have been misread, which become warnings."""
    box_doubts: tuple[str, ...] = ()
    """The same, but only of concern to the probes that use boxes."""
    classes: tuple[str, ...] = ()
    """For a description: every class that is annotated wherever it is there."""
    absent: tuple[str, ...] | None = None
    """For a description, where the annotations are partial: the classes known to be absent."""


@dataclass(frozen=True, init=False)
class Question:
    """A question about an image. `Grounding` takes a list of them in place of a file.

    Args:
        images: One image or several: a path, a PIL image, a file's bytes or an array. With
            several, the marks `<image 1>`, `<image 2>`, … in the text say where each is shown.
        text: The question, without its choices.
        answers: The right answer, or several that are all right. With `choices`, a letter or a
            choice's text; once read, it is the letter, and a yes or a no is `yes` or `no`.
        choices: The texts to choose from, which are lettered A, B, and so on.
        kind: `yes_no`, `choice` or `open`. By default the choices and answers tell.
        hint: Text that is shown between the question and its choices.
        closing: Text that is shown after the choices, such as the benchmark's own instruction.
        label: The object that the question names.
        boxes: Where that object is: x, y, width and height in pixels, or a list of such boxes.
        box_image: With several images, the number of the one that the boxes are on, from 1.
        id: The benchmark's own name for the question.
        video: A clip that is shown in place of images.
        fields: Anything else about the question, for `by` and `donors_by`.

    Examples:
        >>> Question("cat.jpg", "Is there a cat?", "yes").kind
        'yes_no'
    """

    images: tuple[ImageSource, ...]
    text: str
    answers: tuple[str, ...]
    choices: tuple[str, ...]
    kind: Kind
    hint: str
    closing: str
    label: str
    boxes: Boxes
    box_image: int | None
    id: str
    video: str | Embedded | None
    fields: Mapping[str, Any] = field(hash=False)
    absent: bool = field(repr=False)
    """Made to balance a question about a present object. Probes about objects pass it over."""
    sample: int = field(repr=False)
    """Its number in the run's tables."""
    origin: Origin = field(repr=False)
    fault: Unusable | None = field(repr=False)
    """Why it cannot be asked. It becomes a counted skip."""

    def __init__(
        self,
        images: ImageSource | Sequence[ImageSource] = (),
        text: str = "",
        answers: str | Sequence[str] = (),
        *,
        choices: Sequence[str] = (),
        kind: Kind | None = None,
        hint: str = "",
        closing: str = "",
        label: str = "",
        boxes: Boxes | Sequence[float] | Sequence[Sequence[float]] | None = None,
        box_image: int | None = None,
        id: str | int = "",
        video: str | os.PathLike[str] | Embedded | None = None,
        fields: Mapping[str, Any] | None = None,
        absent: bool = False,
        sample: int = 0,
        origin: Origin = Origin(),
        fault: Unusable | None = None,
    ) -> None:
        if kind is not None and kind not in get_args(Kind):
            raise InputError(f"A question's kind is yes_no, choice or open, not {kind!r}.")
        right = tuple(answers) if isinstance(answers, list | tuple) else (answers,)
        if kind is None:
            closed = right and all(yes_or_no(as_text(answer), PLAIN_ANSWERS) for answer in right)
            kind = "choice" if len(choices) else "yes_no" if closed else "open"
        vars(self).update(
            images=tuple(images) if isinstance(images, list | tuple) else (images,),
            text=text,
            answers=right,
            choices=tuple(choices),
            kind=kind,
            hint=hint,
            closing=closing,
            label=label,
            boxes=boxes if isinstance(boxes, Boxes) else Boxes(boxes),
            box_image=box_image,
            id=str(id),
            video=video if isinstance(video, Embedded | None) else os.fspath(video),
            fields=fields or {},
            absent=absent,
            sample=sample,
            origin=origin,
            fault=fault,
        )

    @property
    def image(self) -> str:
        """The name of its clip, or those of its images."""
        return name_of(self.video) if self.video else " + ".join(self.names)

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(map(name_of, self.images))

    @property
    def focus(self) -> int | None:
        """Which of its images the boxes are on, from 0, if that is known."""
        if self.video or len(self.images) < 2:
            return None if self.video else 0
        number = self.box_image or 0
        return number - 1 if 1 <= number <= len(self.images) else None

    @property
    def shown(self) -> tuple[object, ...]:
        """The same for all questions that name or embed the same images or clip."""
        sources = (*self.images, self.video)
        return tuple(each.digest if isinstance(each, Embedded) else each for each in sources)

    @property
    def answer(self) -> str:
        """The first of its right answers, or nothing."""
        return self.answers[0] if self.answers else ""

    @property
    def place(self) -> str:
        return self.origin.place


def questions_digest(questions: Sequence[Question], *fields: str | None) -> str:
    """Of what was read rather than of the bytes, so that saving the file again changes nothing.

    Of each record's other fields, only the named ones count.
    """
    names = [name for name in fields if name]
    digest = hashlib.sha256()
    for q in questions:
        asked = [q.text, q.kind, q.label, q.answers, q.choices, q.hint, q.closing, q.absent]
        annotated = [boxes_identity(q.boxes), q.box_image, q.origin.absent]
        chosen = [reach(q.fields, name) for name in names]
        read = [asked, q.shown, annotated, chosen, q.fault and q.fault.reason]
        digest.update(json.dumps(read, default=str).encode())
    return digest.hexdigest()


def boxes_identity(boxes: Boxes) -> str:
    """All that places an object. A mask counts by its content, wherever its file lies."""
    shapes = [(s.digest, s.values) if isinstance(s, Mask) else s for s in boxes.shapes]
    return repr((replace(boxes, shapes=(), refusal=None), shapes, bool(boxes.refusal)))
