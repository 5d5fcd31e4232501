"""From records whose columns are settled, and from a user's own `Question`s, to questions."""

import itertools
import mimetypes
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from counterprobe.errors import InputError
from counterprobe.grounding.data.boxes import Boxes, box_doubts, record_boxes, scale_of, stated_size
from counterprobe.grounding.data.choices import (
    AnswerStyle,
    Choices,
    choices_in,
    keyed_answer,
    names_a_choice,
    read_choices,
)
from counterprobe.grounding.data.embedded import Embedded, ImageStore
from counterprobe.grounding.data.expected import (
    as_text,
    is_blank,
    listed_answers,
    right_answers,
    single,
    with_kinds,
    yes_or_no,
)
from counterprobe.grounding.data.question import Origin, Question
from counterprobe.grounding.data.shapes import Mask, Shape, written_shape
from counterprobe.grounding.data.table import Fields, Table, image_number
from counterprobe.grounding.data.unusable import Unusable
from counterprobe.inputs.records import Record, field_name
from counterprobe.inputs.tables import plain

_MARK = re.compile(r"<\|?(?:image|img)[ _#-]?(\d{1,2})?\|?>|<ImageHere>", re.IGNORECASE)
# The chat template puts a lone image in its place.
_LONE_MARK = re.compile(r"^\s*<(image 1|video)>\s*|\s*<(image 1|video)>\s*$|\n<image 1>(?=\n)")
_UNREAD_CHOICES = "The choices are not a list of 2 to 26 texts, so the model is shown none."


class _Draft(NamedTuple):
    """A question whose answer can only be settled once the whole file has been seen."""

    question: Question
    answers: Sequence[str] = ()
    choices: Choices = {}  # noqa: RUF012


def table_questions(table: Table, convention: str) -> list[Question]:
    for field in ("question", "video" if table.columns("video") else "image"):
        if not table.columns(field) and not (field == "question" and table.unasked):
            raise InputError(
                f"{table.name} has no column {field!r}. It has {', '.join(table.found)[:300]}. Add "
                f"--column {field}=NAME."
            )
    drafts = [_draft(table, record, convention) for record in table.records]
    answered = [(d.answers[0], d.choices) for d in drafts if d.choices and d.answers]
    by_accident = table.columns("label") and not table.columns("choices")
    if by_accident and answered and not any(names_a_choice(*each) for each in answered):
        # Columns that only happen to be called a and b.
        drafts, answered = [draft._replace(choices={}) for draft in drafts], []
    column = next(iter(table.columns(table.answer_field)), "")
    if table.answer_field == "answer":
        style = AnswerStyle.of(table.name, column, answered)
        if column.endswith(("_idx", "_index")) and "index" not in style.ways:
            style = style._replace(ways=style.ways | {"index"})
    else:
        style = AnswerStyle(frozenset({"index"}), int(table.answer_field[-1]))
    are_votes = any(len(set(draft.answers)) < len(draft.answers) for draft in drafts)
    return with_kinds([_settled(draft, style, are_votes) for draft in drafts])


def given_questions(given: Sequence[Question], convention: str | None) -> list[Question]:
    """As they were made, with their images put away and each answer in its one spelling."""
    store, questions = ImageStore(), []
    for index, q in enumerate(given):
        if not isinstance(q, Question):
            raise InputError(f"Item {index + 1} is no Question. Give only those, or only dicts.")
        boxes = replace(q.boxes, written=plain(q.boxes.written))
        q = replace(
            q,
            answers=tuple(answer for each in q.answers for answer in listed_answers(each)),
            boxes=replace(boxes, convention=convention or boxes.convention),
            fields={field_name(name): plain(value) for name, value in q.fields.items()},
            origin=q.origin if q.place else Origin(f"question {index + 1}", index=index),
        )
        try:
            paths = (os.fspath(i) if isinstance(i, os.PathLike) else i for i in q.images)
            q = _shown(q, dict(enumerate(map(store.take, paths), 1)))
            if q.kind == "choice":
                choices = read_choices({}, list(q.choices))
                letters = [AnswerStyle().letter(answer, choices) for answer in q.answers]
                q = replace(q, choices=tuple(choices.values()), answers=tuple(letters))
            elif q.kind == "yes_no" and q.answers:
                if not (meaning := yes_or_no(q.answer)):
                    raise InputError(
                        f"In {q.place}, {q.answer!r} is no yes or no. Change its kind."
                    )
                q = replace(q, answers=(meaning,))
        except Unusable as fault:
            q = replace(q, images=(), fault=Unusable(*fault.args))
        questions.append(q)
    return questions


def _settled(draft: _Draft, style: AnswerStyle, are_votes: bool) -> Question:
    question, listed, choices = draft
    answers = right_answers(listed, are_votes=are_votes)
    if not choices:
        return replace(question, answers=answers, choices=())
    try:
        if len(answers) > 1:
            detail = f"The answer {' and '.join(answers)[:80]!r} names several choices."
            raise Unusable("answer_not_in_choices", detail)
        letters = tuple(style.letter(answer, choices) for answer in answers)
        return replace(question, kind="choice", answers=letters)
    except Unusable as fault:
        return replace(question, kind="choice", fault=question.fault or Unusable(*fault.args))


def _draft(table: Table, record: Record, convention: str) -> _Draft:
    fields = record.fields

    def text(field: str) -> str:
        value = single(table.get(field, fields))
        return (
            as_text(value) if isinstance(value, str | int | float) and not is_blank(value) else ""
        )

    question = Question(
        text=text("question").replace("\r\n", "\n") or table.unasked,
        hint=text("hint"),
        label=text("label"),
        id=text("id"),
        fields=fields,
        origin=Origin(record.place, record.file, record.index),
    )
    try:
        if record.fault:
            raise Unusable("broken_line", f"This is {record.fault}.")
        listed = table.get("choices", fields)
        written = listed_answers(table.get(table.answer_field, fields))
        answers = [keyed_answer(answer, listed) for answer in written]
        question, choices = _with_choices(table, question, listed, answers)
        images = dict(_images(table, fields))
        video = None if images else text("video") or None
        # A Hugging Face folder of videos names them in `file_name`, as one of images does.
        if len(images) == 1 and str(mimetypes.guess_type(text("image"))[0]).startswith("video/"):
            video, images = text("image"), {}
        question = _shown(replace(question, video=video), images)
    except Unusable as fault:
        return _Draft(replace(question, fault=Unusable(*fault.args)))
    boxes = _boxes(table, fields, question.image, convention)
    if boxes.is_given:
        origin = replace(
            question.origin, stated_size=stated_size(fields), box_doubts=box_doubts(fields)
        )
        # The image is given by its name, or by the number that its mark has.
        known = dict(zip(question.names, itertools.count(1), strict=False))
        known |= {str(number): place for place, number in enumerate(images, 1)}
        on = known.get(text("box_image").removesuffix(".0"))
        question = replace(question, boxes=boxes, box_image=on, origin=origin)
    return _Draft(question, answers, choices)


def _with_choices(
    table: Table, question: Question, listed: Any, answers: Sequence[str]
) -> tuple[Question, Choices]:
    try:
        choices = read_choices(question.fields, listed)
    except Unusable:
        # Beside an object's label, a column of that name may hold something else.
        if not table.columns("label") or "choices" in table.chosen:
            raise
        return replace(question, origin=replace(question.origin, doubts=(_UNREAD_CHOICES,))), {}
    text, inside, closing = choices_in(question.text)
    if choices:
        # They must not be shown twice.
        is_list = [c.rstrip(".") for c in inside.values()] == [
            c.rstrip(".") for c in choices.values()
        ]
    else:
        named = (names_a_choice(a, inside) and not a.isdecimal() for a in answers)
        is_list = all(named) and bool(inside)
        choices = inside if is_list else {}
    if is_list:
        question = replace(question, text=text, closing=closing)
    return replace(question, choices=tuple(choices.values())), choices


def _images(table: Table, fields: Fields) -> Iterator[tuple[int, Any]]:
    """Each image in order, with the number by which a mark refers to it."""
    number = 0
    for column in table.columns("image"):
        cell = fields.get(column)
        listed = [image for image in (cell if isinstance(cell, list) else [cell]) if image != "nan"]
        for image in (image for image in listed if image is not None):
            own = image_number(column) if len(listed) == 1 else None
            number = own if own is not None and (own > number or not number) else number + 1
            path = single(fields.get("image_path"))
            if isinstance(image, Embedded) and isinstance(path, str):
                image = replace(image, name=path)
            yield number, as_text(image) if isinstance(image, int | float) else image


def _shown(question: Question, images: dict[int, Any]) -> Question:
    """With its images, and each mark as `<image N>`, where N counts them from 1."""
    for image in images.values():
        if isinstance(image, Unusable):
            raise Unusable(*image.args)
        if not isinstance(image, str | Embedded):
            raise Unusable("missing_field", "The record has no text in 'image'.")
    texts = [question.text, question.hint, question.closing, *question.choices]
    marks = [mark for text in texts for mark in _MARK.findall(str(text))]
    numbers = range(len(images)) if "0" in marks else images
    places = {number: place for place, number in enumerate(numbers, 1)}
    unnumbered = itertools.cycle(places.values())

    def canonical(mark: re.Match[str]) -> str:
        if place := places.get(int(mark[1])) if mark[1] else next(unnumbered, None):
            return f"<image {place}>"
        if images:
            raise Unusable("image_missing", f"The question has {mark[0]}, but no such image.")
        return ""

    text, hint, closing, *choices = (_MARK.sub(canonical, str(text)) for text in texts)
    if not (text := (_LONE_MARK.sub("", text) if len(images) < 2 else text).strip()):
        raise Unusable("missing_field", "The record has no text in 'question'.")
    changes: dict[str, Any] = {"hint": hint, "closing": closing, "choices": choices}
    return replace(question, images=tuple(images.values()), text=text, **changes)


def _boxes(table: Table, fields: Fields, image: str, convention: str) -> Boxes:
    located = fields
    if column := table.chosen.get("bbox"):
        located = {**fields, "bbox": fields.get(column), "original_bboxes": None}
        # A column such as bbox_xyxy names its own order.
        if order := re.search("xyxy|xywh|yxyx|cxcywh", column):
            located = {"bbox_format": order[0], **located}
    boxes, scale = record_boxes(located, image, convention), scale_of(convention)
    outline, mask = (table.get(field, fields) for field in ("polygon", "mask"))
    shapes: list[Shape] = []
    if isinstance(outline, str) and re.search(r"\.[A-Za-z]{3,4}$", outline):
        outline, mask = None, outline
    if outline not in (None, [], "[]"):
        several = isinstance(outline, list) and "counts" in str(outline[0])[:100]
        shapes = [written_shape(each, scale) for each in (outline if several else [outline])]
    for each in [] if shapes or mask is None else mask if isinstance(mask, list) else [mask]:
        values = tuple(map(int, re.findall(r"\d{1,9}", as_text(table.get("mask_value", fields)))))
        if isinstance(each, Unusable):
            shapes.append(Mask("in the record that can be read"))
        elif isinstance(each, Embedded):
            shapes.append(Mask(each.name, values, each, each.digest))
        elif isinstance(each, dict) or str(each).startswith("{"):
            shapes.append(written_shape(each, scale))
        elif isinstance(each, str):
            shapes.append(Mask(each, values))
    return replace(boxes, shapes=tuple(shapes)) if shapes else boxes
