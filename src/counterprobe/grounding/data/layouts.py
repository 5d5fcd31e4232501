"""The published layouts of records: how each is recognised, and how it differs from a plain one."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import PureWindowsPath
from typing import Any

from counterprobe.errors import InputError
from counterprobe.grounding.data.boxes import record_boxes
from counterprobe.grounding.data.choices import choices_in, names_a_choice, read_choices
from counterprobe.grounding.data.embedded import LONGEST_REFERENCE, Embedded
from counterprobe.grounding.data.expected import CLOSED_ANSWERS, as_list, as_text, is_open, single
from counterprobe.grounding.data.labels import find_label
from counterprobe.grounding.data.table import RECORD_KEY, Fields, Table, image_number
from counterprobe.grounding.data.unusable import Unusable
from counterprobe.inputs.records import Record

_LABEL_AS_ANSWER = {"answer": "label", "label": ""}
_LETTER = re.compile(r"\(?[A-Za-z][).]?")


@dataclass(frozen=True)
class Layout:
    marks: str = ""
    """The columns that a file in this layout has."""
    fits: Callable[[Table], bool] = lambda table: True
    """What else must hold of the file as a whole."""
    columns: Mapping[str, str] = field(default_factory=dict)
    """The column of each field that the usual names would not give, or `""` for none."""
    rewrite: Callable[[Table], Iterable[Record]] | None = None
    boxes: str = "xywh"
    warning: str = ""


def _each(change: Callable[[Fields], Fields]) -> Callable[[Table], Iterable[Record]]:
    """A rewriting that adds some fields to each record."""
    return lambda table: (
        replace(r, fields={**r.fields, **change(r.fields)}) if r.fields else r
        for r in table.records
    )


def _most(table: Table, holds: Callable[[str, str, Fields], object]) -> bool:
    """Whether this holds for most records, given their label, their question and their fields."""
    rows = [fields for fields in table.rows if "label" in fields]
    # A question past the limit is skipped later, and must not take long here.
    asked = (
        (as_text(single(f["label"]))[:999], str(table.get("question", f))[:9999], f) for f in rows
    )
    return sum(bool(holds(*each)) for each in asked) > len(rows) / 2


def _has_boxes(table: Table) -> bool:
    return any(map(table.columns, ("bbox", "polygon", "mask"))) or any(
        record_boxes(fields, "", "xywh").is_given for fields in table.rows
    )


def _needs_an_answer(table: Table) -> bool:
    """Whether the column `label` is free to be the answer, and no other column is."""
    return not table.columns(table.answer_field) and "label" not in table.chosen.values()


def _says_yes_or_no(table: Table) -> bool:
    # Beside boxes, a 0 or a 1 is the number of a class.
    known = ("yes", "no") if _has_boxes(table) else (*CLOSED_ANSWERS, "0.0", "1.0")
    return _needs_an_answer(table) and _most(table, lambda label, *_: label.casefold() in known)


def _answers_its_question(table: Table) -> bool:
    def names_one(label: str, question: str, fields: Fields) -> bool:
        try:
            choices = read_choices(fields, table.get("choices", fields))
        except Unusable:
            return False
        return names_a_choice(label, choices or choices_in(question).choices)

    if not _needs_an_answer(table):
        return False
    if _has_boxes(table):
        return _most(table, lambda label, *rest: len(label) < 4 and names_one(label, *rest))
    return _most(table, names_one) or _most(
        table, lambda label, question, _: is_open(question) and not find_label(question, label)
    )


def _is_dialogue(table: Table) -> bool:
    turns = (as_list(table.get("question", fields)) for fields in table.rows)
    return any(listed and isinstance(listed[0], dict) for listed in turns)


def _turns(table: Table) -> Iterator[Record]:
    """Each human turn with the reply that follows it, as LLaVA, OpenAI or The Cauldron write."""
    for record in table.records:
        said: list[tuple[str, str]] = []
        column = next((name for name in table.columns("question") if name in record.fields), "")
        for turn in (t for t in as_list(record.fields.get(column)) or () if isinstance(t, dict)):
            said += [(role, str(turn[role])) for role in ("user", "assistant") if role in turn]
            content = turn.get("value", turn.get("content"))
            if isinstance(content, list):
                texts = (part.get("text") for part in content if isinstance(part, dict))
                content = "\n".join(filter(None, texts))
            if content is not None:
                said.append((str(turn.get("from", turn.get("role"))).lower(), as_text(content)))
        pairs = [
            {column: text.strip()} | ({"answer": reply} if replier in ("gpt", "assistant") else {})
            for (role, text), (replier, reply) in zip(said, [*said[1:], ("", "")], strict=False)
            if role in ("human", "user")
        ]
        for number, pair in enumerate(pairs or [{}], 1):
            place = f"{record.place}, turn {number}" if len(pairs) > 1 else record.place
            yield replace(record, place=place, fields={**record.fields, **pair})


def _shared_images(table: Table) -> Iterable[Record]:
    """VLMEvalKit stores an image once, and other rows give the `index` of that one."""
    cells: dict[str, Any] = {}
    for fields in table.rows:
        key, cell = as_text(fields.get("index")).removesuffix(".0"), single(fields.get("image"))
        if cells.setdefault(key, cell) != cell:
            detail = f"Several rows have the index {key}. Give each its own."
            cells[key] = Unusable("image_ambiguous", detail)

    def referred_to(cell: Any, seen: tuple[str, ...] = ()) -> Any:
        if not isinstance(cell, str | int | float):
            return cell
        if (key := as_text(cell).removesuffix(".0")) in cells and key not in seen[:100]:
            return referred_to(cells[key], (*seen, key)) if len(seen) < 100 else None
        if re.fullmatch(r"\.[A-Za-z]\w{1,4}", PureWindowsPath(key).suffix):
            return cell
        reason = "image_unreadable" if len(key) > LONGEST_REFERENCE else "image_missing"
        detail = f"{key[:40]!r} is neither an image in base64 nor the index of a row that has one."
        return Unusable(reason, detail)

    return _each(lambda fields: {"image": referred_to(single(fields.get("image")))})(table)


def _own_folder(fields: Fields) -> Fields:
    """ScienceQA gives every picture one name, in a folder named by its record's key."""
    keyed = fields.get("image") == "image.png" and RECORD_KEY in fields
    return {"image": f"{fields[RECORD_KEY]}/image.png"} if keyed else {}


def _statement_about_a_pair(fields: Fields) -> Fields:
    asked = f"Is this statement about the left and the right image true? {fields.get('sentence')}"
    pair = str(fields.get("identifier")).rpartition("-")[0]
    files = {f"image_{n + 1}": f"{pair}-img{n}.png" for n in (0, 1)}
    has_own = any(name in ("image", "images") or image_number(name) for name in fields)
    right = fields.get("answer", fields.get("label"))
    return {
        "question": fields.get("question", asked),
        "answer": right,
        **({} if has_own else files),
    }


def _without_solution(fields: Fields) -> Fields:
    """MMMU keeps the pictures of a worked solution among those of its question."""
    asked, solution = f"{fields.get('question')}{fields.get('options')}", fields.get("explanation")
    marks = re.finditer(r"<image (\d+)>", str(solution))
    return {f"image_{mark[1]}": None for mark in marks if mark[0] not in asked and mark[1] != "1"}


def _stretch(fields: Fields) -> Fields:
    """Some of MVBench's tasks ask about only a part of their video."""
    video, start, end = (fields.get(name) for name in ("video", "start", "end"))
    return {} if None in (video, start, end) else {"video": f"{video}#t={start},{end}"}


LAYOUTS = {
    "llava": Layout(fits=_is_dialogue, rewrite=_turns),
    "mathvista": Layout("decoded_image", columns={"image": "decoded_image"}),
    "nlvr2": Layout(
        "identifier sentence", columns={"label": ""}, rewrite=_each(_statement_about_a_pair)
    ),
    "blink": Layout(
        "sub_task prompt image_1",
        columns={"question": "prompt"},
        rewrite=_each(lambda fields: {"answer": None} if fields.get("answer") == "hidden" else {}),
    ),
    "mmmu": Layout("id image_1 options", rewrite=_each(_without_solution)),
    "mvbench": Layout(
        "video candidates", columns={"choices": "candidates"}, rewrite=_each(_stretch)
    ),
    "nextqa": Layout(
        "video qid a0 a1",
        columns={"answer_from_0": "answer"},
        rewrite=_each(lambda fields: {"choices": [fields.get(f"a{n}") for n in range(5)]}),
    ),
    "scienceqa": Layout(
        "choices answer",
        lambda table: "skill" in table.found or any(map(_own_folder, table.rows)),
        {"answer_from_0": "answer"},
        _each(_own_folder),
    ),
    "hallusionbench": Layout("visual_input gt_answer", columns={"answer": "gt_answer"}),
    "gqa": Layout("imageid question answer"),
    "vqa": Layout("question_id image_id answers"),
    "chartqa": Layout("query label", _needs_an_answer, _LABEL_AS_ANSWER),
    "pope": Layout("label", _says_yes_or_no, _LABEL_AS_ANSWER),
    "labelled": Layout(
        "label",
        _answers_its_question,
        _LABEL_AS_ANSWER,
        warning="The column 'label' was read as the answer. If it names an object, add --column "
        "label=label.",
    ),
    "vlmevalkit": Layout(
        "index image",
        lambda table: any(isinstance(single(f.get("image")), Embedded) for f in table.rows),
        rewrite=_shared_images,
    ),
    "vgmed": Layout(
        fits=lambda table: bool(
            re.fullmatch(
                r"vgmed_(?!.*_questions).*\.jsonl", PureWindowsPath(table.name.lower()).name
            )
        ),
        boxes="vgmed",
    ),
    "plain": Layout(),
}
"""In the order in which they are tried."""


def apply_layout(table: Table, asked_for: str | None, *, masked: bool) -> str:
    """Settle what each column of the table means, and return the layout's name.

    `masked` says that the objects' masks come from elsewhere.
    """
    name = asked_for or next(
        name
        for name, layout in LAYOUTS.items()
        if set(layout.marks.split()) <= table.found.keys()
        and not (masked and name == "labelled")
        and layout.fits(table)
    )
    layout = LAYOUTS[name]
    if layout.rewrite:
        table.use(list(layout.rewrite(table)))
    table.settle(name, layout.columns)
    if (
        table.columns("label") != ["label"]
        or "label" in table.chosen
        or masked
        or _has_boxes(table)
    ):
        return name
    letters = _most(table, lambda label, *_: _LETTER.fullmatch(label))
    if letters and not _needs_an_answer(table):
        table.settle(name, {"label": ""})
    elif _needs_an_answer(table) and (
        letters or not _most(table, lambda label, question, _: find_label(question, label))
    ):
        raise InputError(
            f"{table.name}: its column 'label' could be the answer or an object, which the "
            "questions do not name. Add --column answer=label or --column label=label."
        )
    return name
