"""Questions from records, under the column names that published benchmarks use."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import PureWindowsPath
from typing import Any, NamedTuple

from counterprobe.errors import InputError
from counterprobe.grounding.data.boxes import (
    Boxes,
    Size,
    box_doubts,
    number,
    quadruples,
    record_boxes,
    scale_of,
)
from counterprobe.grounding.data.embedded import LONGEST_REFERENCE, Embedded, ImageStore
from counterprobe.grounding.data.expected import (
    AnswerStyle,
    Choices,
    as_list,
    as_text,
    commonest_answer,
    is_blank,
    keyed_answer,
    names_a_choice,
    read_choices,
)
from counterprobe.grounding.data.labels import find_label
from counterprobe.grounding.data.question import Origin, Question
from counterprobe.grounding.data.shapes import Mask, Shape, written_shape
from counterprobe.grounding.data.unusable import Unusable
from counterprobe.inputs.records import Record, field_name, parsed
from counterprobe.inputs.tables import plain

RECORD_KEY = "record_key"
"""The field for a record's key, in a JSON object of records."""

_DIALOGUES = ("conversations", "messages", "texts")
# A field is taken from the first of its columns that the record has.
_COLUMNS = {
    "image": "image decoded_image image_name img_name image_path img_path image_file imgname img "
    "images image_1 figure_path file_name filename image_filename image_id imageid",
    "question": f"question text query prompt {' '.join(_DIALOGUES)}",
    "label": "label",
    "answer": "answer multiple_choice_answer answers gt_answer correct_answer answer_label "
    "answer_index answer_idx correct_choice_idx ground_truth gt_ans",
    "choices": "choices options answer_choices",
    "hint": "hint",
    "bbox": "bbox",
    "polygon": "polygon polygons segmentation",
    "mask": "mask mask_path mask_file",
    "mask_value": "mask_value",
    "absent_question": "absent_question",
}
_OF_PICTURES = re.compile(r"(decoded_)?(images?|img|mask)(_\d+)?")
# LLaVA's and MMMU's marks for the image's place in the question; the chat template does that here.
_IMAGE_MARK = re.compile(r"^\s*<image>\s*|\s*<image>\s*$")
_NUMBERED_MARK = re.compile(r"^\s*<image[ _]?1>\s*|\s*<image[ _]?1>\s*$")
_OPEN_QUESTION = re.compile(r"\b(what|which|how|where|who|why|when)\b", re.IGNORECASE)
_LABEL_AS_ANSWER = (
    "The column 'label' was read as the expected answer, since it is not in the questions. If it "
    "names an object, add --column label=label."
)
_UNREAD_CHOICES = "The choices are not a list of 2 to 26 texts, so the model is shown none."
_UNSEEN_CHOICES = (
    "The answers are letters, but no choices were found, so the model is shown none. Name their "
    "column with --column choices=NAME, or call their columns A, B and so on."
)
_SIZE_PREFIXES = ("image_", "img_", "original_")


class Columns:
    """Which columns hold which fields: the user's `--column` choices, or else the usual names."""

    def __init__(self, chosen: Mapping[str, str]) -> None:
        self.chosen = {field_name(field): field_name(name) for field, name in chosen.items()}
        if unknown := [field for field in self.chosen if field not in _COLUMNS]:
            raise InputError(
                f"--column FIELD=NAME has no field {unknown[0]!r}. The fields are "
                f"{', '.join(_COLUMNS)}; NAME is the column in your file."
            )
        taken = set(self.chosen.values())
        self._names = {
            field: [name for name in names.split() if name not in taken] or ["(none)"]
            for field, names in _COLUMNS.items()
        } | {field: [name] for field, name in self.chosen.items()}
        self.required = {field: self._names[field] for field in ("image", "question")}
        self._of_pictures = {*self._names["image"], *self._names["mask"]}
        self._store = ImageStore()

    def name(self, field: str, fields: Mapping[str, Any]) -> str | None:
        return next((name for name in self._names[field] if name in fields), None)

    def get(self, field: str, fields: Mapping[str, Any]) -> Any:
        return fields.get(self.name(field, fields) or "")

    def keep(self, name: str, value: Any) -> Any:
        """A value as it stays in memory, where an image is only a note of where to find it."""
        if name not in self._of_pictures and not _OF_PICTURES.fullmatch(name):
            binary = isinstance(value, bytes) or hasattr(value, "getbands")
            return None if binary or (type(value) is dict and "bytes" in value) else plain(value)
        if getattr(value, "ndim", 0) < 2:
            value = parsed(value) if isinstance(value, str | list) else plain(value)
            is_mask = isinstance(value, dict) and "counts" in value
            if not is_mask and (listed := as_list(value)) is not None:
                return [self.keep(name, item) for item in listed] or None
        return self._store.take(value)

    def require_chosen(self, source: object, records: Sequence[Record]) -> None:
        found = dict.fromkeys(name for record in records for name in record.fields)
        for field, name in self.chosen.items():
            if name not in found:
                raise InputError(
                    f"{source} has no values in a column {name!r}, which --column names for "
                    f"{field}. It has {', '.join(found)[:300]}."
                )


class _Draft(NamedTuple):
    """A question whose answer can only be settled once the whole file has been seen."""

    question: Question
    answer: Any = None
    choices: Choices = {}  # noqa: RUF012


def record_questions(
    source: object, records: Sequence[Record], columns: Columns, convention: str, *, masked: bool
) -> list[Question]:
    """`masked` says that the objects' masks come from elsewhere."""
    columns.require_chosen(source, records)
    reader = _Reader(records, columns, convention, masked)
    drafts = [draft for record in records for draft in reader.drafts(record)]
    answered = [(d.answer, d.choices) for d in drafts if d.choices and d.answer is not None]
    labelled = all(d.question.label for d in drafts if d.choices)
    listed = any(columns.name("choices", record.fields) for record in records)
    if labelled and answered and not listed and not any(names_a_choice(*a) for a in answered):
        # Columns that only happen to be called a and b.
        drafts, answered = [draft._replace(choices={}) for draft in drafts], []
    style = AnswerStyle.of(source, answered)
    questions = [replace(_settled(d, style), sample=sample) for sample, d in enumerate(drafts)]
    return _doubt_letters(questions)


def _doubt_letters(questions: list[Question]) -> list[Question]:
    """Note answers that name choices which are neither in a known column nor in the question."""
    answered = [q for q in questions if q.answer]
    blind = {
        q.sample
        for q in answered
        if not q.choices
        and re.fullmatch(r"\(?[A-E]\)?", q.answer)
        and not re.search(r"\b[Bb][).:]", f"{q.text} {q.hint}")
    }
    if len(blind) <= len(answered) / 2:
        return questions
    return [_doubting(q, _UNSEEN_CHOICES) if q.sample in blind else q for q in questions]


def doubt_corners(questions: list[Question]) -> list[Question]:
    """Where no convention was asked for, note boxes that would all do as corners too."""
    written = set()
    for boxes in (question.boxes for question in questions):
        if boxes.convention == "xywh" and not boxes.corrected:
            try:
                written |= set(map(tuple, quadruples(boxes.written)))
            except Unusable:
                continue
    if len(written) < 10 or not all(x < w and y < h for x, y, w, h in written):
        return questions
    doubt = (
        "The boxes were read as x, y, width and height, but in each the last two numbers exceed "
        "the first two, as corners would. Settle it with --boxes xyxy or --boxes xywh."
    )
    return [
        replace(q, origin=q.origin._replace(box_doubts=(*q.origin.box_doubts, doubt)))
        for q in questions
    ]


def _doubting(question: Question, doubt: str) -> Question:
    doubts = (*question.origin.doubts, doubt)
    return replace(question, origin=question.origin._replace(doubts=doubts)) if doubt else question


def _settled(draft: _Draft, style: AnswerStyle) -> Question:
    question, answer, choices = draft
    question = replace(question, choices=tuple(choices.values()), kind=None)
    if answer is None:
        return question
    if not choices:
        return replace(question, answers=as_text(answer), kind=None)
    try:
        return replace(_doubting(question, style.doubt), answers=style.letter(answer, choices))
    except Unusable as fault:
        return replace(question, fault=question.fault or Unusable(*fault.args))


class _Reader:
    def __init__(
        self, records: Sequence[Record], columns: Columns, convention: str, masked: bool
    ) -> None:
        self._columns, self._convention = columns, convention
        rows = [record.fields for record in records]
        images = [_single(columns.get("image", fields)) for fields in rows]
        self._has_embedded = any(isinstance(image, Embedded) for image in images)
        self._by_index: dict[str, Any] = {}
        for fields, image in zip(rows, images, strict=True):
            if self._has_embedded and "index" in fields:
                key = _index_key(fields["index"])
                if self._by_index.setdefault(key, image) != image:
                    detail = f"Several rows have the index {key}. Give each its own."
                    self._by_index[key] = Unusable("image_ambiguous", detail)
        labelled = [fields for fields in rows if "label" in fields]
        located = masked or any(map(self._is_located, labelled))
        self._label_is_answer, self._doubts = self._labels_are_answers(labelled, located)
        # Boxes beside a yes or a no need no label, so those records stay as they were.
        self._has_labels = not self._label_is_answer or located or "label" in columns.chosen

    def drafts(self, record: Record) -> Iterator[_Draft]:
        """One for a record, or one for each turn of its conversation."""
        try:
            if record.fault:
                raise Unusable("broken_line", f"This is {record.fault}.")
            question = self._about_the_image(record)
            listed = self._columns.get("choices", record.fields)
            choices: Choices = {}
            try:
                choices = read_choices(record.fields, listed)
            except Unusable as fault:
                # Beside a label, a column of that name may hold something else.
                if question.label and "choices" not in self._columns.chosen:
                    question = _doubting(question, _UNREAD_CHOICES)
                else:
                    question = replace(question, fault=Unusable(*fault.args))
            turns = self._turns(record.fields, bool(choices))
        except Unusable as fault:
            yield _Draft(Question(origin=Origin(record.place), fault=Unusable(*fault.args)))
            return
        try:
            turns = [(text, keyed_answer(answer, listed)) for text, answer in turns]
        except Unusable as fault:
            question = replace(question, fault=Unusable(*fault.args))
        for turn, (text, answer) in enumerate(turns, 1):
            text = _IMAGE_MARK.sub("", text).replace("\r\n", "\n")
            if not question.label:
                text = _NUMBERED_MARK.sub("", text).replace("\n<image>\n", "\n")
            place = f"{record.place}, turn {turn}" if len(turns) > 1 else record.place
            asked = replace(question, origin=question.origin._replace(place=place), text=text)
            if not text and not question.label:
                asked = replace(asked, fault=Unusable("missing_field", "The question is empty."))
            yield _Draft(asked, answer, choices)

    def _is_located(self, fields: Mapping[str, Any]) -> bool:
        named = (self._columns.get(field, fields) for field in ("bbox", "polygon", "mask"))
        return any(named) or record_boxes(fields, "", "xywh").is_given

    def _labels_are_answers(
        self, labelled: Sequence[Mapping[str, Any]], located: bool
    ) -> tuple[bool, tuple[str, ...]]:
        """POPE and ChartQA call the answer `label`, as do many others. With any doubt of that."""
        get, chosen = self._columns.get, self._columns.chosen
        if (
            "answer" in chosen
            or "label" in chosen.values()
            or any(get("answer", fields) is not None for fields in labelled)
        ):
            return False, ()

        def is_surely(fields: Mapping[str, Any]) -> bool:
            label = _single(fields["label"])
            if as_text(label).casefold() in ("yes", "no"):
                return True
            if located:
                return False
            if self._columns.name("question", fields) == "query":
                return not find_label(str(fields["query"]), as_text(label))
            try:
                listed = get("choices", fields)
                return names_a_choice(keyed_answer(label, listed), read_choices(fields, listed))
            except Unusable:
                return False

        def is_likely(fields: Mapping[str, Any]) -> bool:
            label, asked = _index_key(_single(fields["label"])), str(get("question", fields))
            fits = label.casefold() in ("0", "1", "true", "false") or _OPEN_QUESTION.search(asked)
            return bool(fits) and not find_label(asked, label)

        if sum(map(is_surely, labelled)) > len(labelled) / 2:
            return True, ()
        likely = not located and sum(map(is_likely, labelled)) > len(labelled) / 2
        return likely, (_LABEL_AS_ANSWER,) * likely

    def _turns(self, fields: Mapping[str, Any], has_choices: bool) -> list[tuple[str, Any]]:
        asked = self._columns.get("question", fields)
        listed = as_list(asked)
        if listed and isinstance(listed[0], dict) and (turns := list(_dialogue(listed))):
            return turns
        if not isinstance(text := _single(asked), str | int | float):
            raise Unusable("missing_field", "The record has no text in 'question'.")
        answer = (
            fields.get("label") if self._label_is_answer else self._columns.get("answer", fields)
        )
        # A table has no quotes to tell an index from a text, but this column's name does.
        column = self._columns.name("answer", fields) or ""
        if column.endswith(("_idx", "_index")) and re.fullmatch(r"\d\d?", _index_key(answer)):
            answer = int(_index_key(answer))
        return [(str(text), commonest_answer(answer, of_choices=has_choices))]

    def _about_the_image(self, record: Record) -> Question:
        fields, columns = record.fields, self._columns
        name, embedded = self._image(fields)
        label = _single(columns.get("label", fields)) if self._has_labels else None
        label = str(label) if isinstance(label, str | int | float) else ""
        # ScienceQA gives every picture this name, in a folder named by its record's key.
        if name == "image.png" and {RECORD_KEY, "choices"} <= set(fields) and not label:
            name = f"{fields[RECORD_KEY]}/{name}"
        located = fields
        if "bbox" in columns.chosen:
            located = {**fields, "bbox": columns.get("bbox", fields), "original_bboxes": None}
            # A column such as bbox_xyxy names its own order.
            if order := re.search("xyxy|xywh|yxyx|cxcywh", columns.chosen["bbox"]):
                located = {"bbox_format": order[0], **located}
        boxes = self._with_shape(record_boxes(located, name, self._convention), fields)
        return Question(
            replace(embedded, name=name) if embedded else name,
            label=label,
            boxes=boxes,
            fields=fields,
            hint="" if is_blank(hint := columns.get("hint", fields)) else as_text(hint),
            origin=Origin(
                record.place,
                stated_size=_stated_size(fields),
                doubts=self._doubts,
                box_doubts=box_doubts(fields) if boxes.is_given else (),
            ),
        )

    def _image(self, fields: Mapping[str, Any]) -> tuple[str, Embedded | None]:
        """The image's name, and the image if it is inside the file."""
        column = self._columns.name("image", fields)
        image = _single(fields.get(column or ""))
        beside = column == "image_1" and any(re.fullmatch(r"image_[02-9]", n) for n in fields)
        if isinstance(image, list) or beside:
            raise Unusable(
                "several_images", "The record has several images, and only one is shown."
            )
        # MathVista names a file, and has the image beside it.
        if "image" not in self._columns.chosen and "decoded_image" in fields:
            image = fields["decoded_image"]
        if self._has_embedded and isinstance(image, str | int | float):
            image = self._referred_to(image)
        if isinstance(image, Unusable):
            raise Unusable(*image.args)
        if isinstance(image, Embedded):
            path = _single(fields.get("image_path"))
            return path if isinstance(path, str) else image.name, image
        if not isinstance(image, str | int | float):
            raise Unusable("missing_field", "The record has no text in 'image'.")
        if column == "image" or "image" in self._columns.chosen:
            return str(image), None
        # A path beside a bare name tells which of the files with that name is meant.
        paths = (str(fields.get(other)).replace("\\", "/") for other in ("image_path", "img_path"))
        name = as_text(image)
        return next((path for path in paths if path.endswith(f"/{name}")), name), None

    def _referred_to(self, cell: Any) -> Any:
        """VLMEvalKit stores an image once, and other rows give the `index` of that one."""
        visited = set()
        while isinstance(cell, str | int | float) and _index_key(cell) not in visited:
            visited.add(key := _index_key(cell))
            if len(key) <= LONGEST_REFERENCE and key in self._by_index:
                cell = self._by_index[key]
            elif re.fullmatch(r"\.[A-Za-z]\w{1,4}", PureWindowsPath(key).suffix):
                return cell
            elif len(key) > LONGEST_REFERENCE or not self._by_index:
                return Unusable("image_unreadable", f"{key[:40]!r} is not an image in base64.")
        if isinstance(cell, list):
            return Unusable("several_images", "The row that it refers to has several images.")
        if isinstance(cell, Embedded | Unusable):
            return cell
        detail = f"{key!r} is neither an image in base64 nor the index of a row that has one."
        return Unusable("image_missing", detail)

    def _with_shape(self, boxes: Boxes, fields: Mapping[str, Any]) -> Boxes:
        scale = scale_of(self._convention)
        outline, mask = (self._columns.get(field, fields) for field in ("polygon", "mask"))
        shapes: list[Shape] = []
        if isinstance(outline, str) and re.search(r"\.[A-Za-z]{3,4}$", outline):
            outline, mask = None, outline
        if outline not in (None, [], "[]"):
            several = isinstance(outline, list) and "counts" in str(outline[0])[:100]
            shapes = [written_shape(each, scale) for each in (outline if several else [outline])]
        for each in [] if shapes or mask is None else mask if isinstance(mask, list) else [mask]:
            if isinstance(each, Unusable):
                shapes.append(Mask("in the record that can be read"))
            elif isinstance(each, Embedded):
                shapes.append(Mask(each.name, self._mask_values(fields), each, each.digest))
            elif isinstance(each, dict) or str(each).startswith("{"):
                shapes.append(written_shape(each, scale))
            elif isinstance(each, str):
                shapes.append(Mask(each, self._mask_values(fields)))
        if not shapes:
            return boxes
        chosen = {"polygon", "mask"} & set(self._columns.chosen)
        optional = boxes.is_given and not boxes.has_shape and not chosen
        return replace(boxes, shapes=tuple(shapes), shape_is_optional=optional)

    def _mask_values(self, fields: Mapping[str, Any]) -> tuple[int, ...]:
        written = as_text(_or_blank(self._columns.get("mask_value", fields)))
        return tuple(map(int, re.findall(r"\d{1,9}", written)))


def _dialogue(messages: Sequence[Any]) -> Iterator[tuple[str, Any]]:
    """Each human turn with the reply that follows it, as LLaVA, OpenAI or The Cauldron write."""
    said: list[tuple[str, str]] = []
    for message in (message for message in messages if isinstance(message, dict)):
        said += [(role, str(message[role])) for role in ("user", "assistant") if role in message]
        content = message.get("value", message.get("content"))
        if isinstance(content, list):
            texts = (part.get("text") for part in content if isinstance(part, dict))
            content = "\n".join(filter(None, texts))
        if content is not None:
            said.append((str(message.get("from", message.get("role"))).lower(), as_text(content)))
    for (role, text), (replier, reply) in zip(said, [*said[1:], ("", "")], strict=False):
        if role in ("human", "user"):
            yield text.strip(), reply.strip() or None if replier in ("gpt", "assistant") else None


def _single(value: Any) -> Any:
    return value[0] if isinstance(value, list) and len(value) == 1 else value


def _or_blank(value: Any) -> Any:
    return "" if value is None else value


def _index_key(value: Any) -> str:
    return as_text(value).removesuffix(".0")


def _stated_size(fields: Mapping[str, Any]) -> Size | None:
    # Beside x and y, a plain width is the box's.
    for prefix in _SIZE_PREFIXES + (("",) if {"bbox", "xmin", "x_min"} & set(fields) else ()):
        try:
            width, height = (round(number(fields[prefix + side])) for side in ("width", "height"))
        except (LookupError, ValueError, TypeError, OverflowError):
            continue
        return width, height
    return None
