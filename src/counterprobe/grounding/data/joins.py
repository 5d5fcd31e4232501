"""Benchmarks in two parts, with the images in a second table or the answers in a second file."""

import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from counterprobe.errors import InputError
from counterprobe.grounding.data.embedded import Embedded
from counterprobe.grounding.data.expected import as_text
from counterprobe.grounding.data.image_files import IMAGE_SUFFIXES
from counterprobe.grounding.data.table import USUAL_COLUMNS, Table
from counterprobe.grounding.data.unusable import Unusable
from counterprobe.inputs.records import MissingColumns, Record, field_name, read_records
from counterprobe.inputs.tables import parquet_files, parquet_rows
from counterprobe.inputs.text import visible_files

_IMAGE_KEYS = ("id", "image_id", "imageid", "file_name", "filename", "image_name", "name")
_QUESTION_KEYS = ("question_id", "questionid", "qid", "id")
_QUESTIONS, _ANSWERS = "question|instruction", "annotation|answer"
_PART = re.compile(rf"openended|multiplechoice|({_QUESTIONS}|{_ANSWERS}|image)s?|[\W_]")


def question_part(path: Path) -> Path | None:
    """The part with the questions, given the folder of both parts or the file of answers."""
    paired = [
        part
        for part in (path.glob("*") if path.is_dir() else _partners(path, _QUESTIONS))
        if re.search(_QUESTIONS, part.name.lower()) and _partners(part, f"{_ANSWERS}|image")
    ]
    return paired[0] if len(paired) == 1 else None


def join_answers(table: Table, path: Path) -> None:
    """VQAv2 keeps its answers in a file of annotations, under each question's id."""
    key = next((name for name in _QUESTION_KEYS if name in table.found), None)
    names = USUAL_COLUMNS["answer"].replace("|", "").split()
    if not key or not table.found.keys().isdisjoint([*names, "label"]):
        return
    for partner in _partners(path, _ANSWERS)[:1]:
        try:
            records = read_records(partner, {key: [key], "answer": names}, _light, key)
        except MissingColumns:
            return
        answers = {as_text(record.fields.get(key)): record.fields for record in records}
        joined = []
        for record in table.records:
            found = answers.get(as_text(record.fields.get(key)), {}) if record.fields else {}
            images = {as_text(f["image_id"]) for f in (found, record.fields) if "image_id" in f}
            if len(images) > 1 or len(answers) < len(records):
                raise InputError(
                    f"{partner} does not give each question of {path.name} its own answer by "
                    f"{key}. Put the file that belongs to it beside it, or move this one away."
                )
            joined.append(replace(record, fields={**found, **record.fields}))
        table.use(joined)


def answer_records(path: Path) -> list[Record]:
    """Those of the answers that lie beside these questions, each with its question's `id`."""
    for partner in _partners(path, _ANSWERS)[:1]:
        with suppress(InputError):
            records = read_records(partner, {"id": _QUESTION_KEYS}, _light, "id")
            keys = (
                next((r.fields[k] for k in _QUESTION_KEYS if k in r.fields), "") for r in records
            )
            return [
                replace(r, fields={**r.fields, "id": k}) for r, k in zip(records, keys, strict=True)
            ]
    return []


def join_images(table: Table, path: Path | None, images: Path | None) -> None:
    """GQA's questions give an id, and a second Parquet table has the image under it."""
    place = images or next(iter(_partners(path, "image") if path else ()), None)
    if not place or not _is_table(place) or len(columns := table.columns("image")) != 1:
        return
    cells = [fields.get(columns[0]) for fields in table.rows]
    if any(isinstance(cell, Embedded | list) for cell in cells):
        return
    wanted = set(map(as_text, cells))
    found: dict[str, Any] = {}
    for _, pairs, _ in parquet_rows(parquet_files(place)):
        row = {field_name(name): value for name, value in dict(pairs).items()}  # type: ignore[arg-type]
        if "image" not in row or row.keys().isdisjoint(_IMAGE_KEYS):
            raise InputError(
                f"{place} is a Parquet table without the columns id and image, by which its "
                "pictures would be joined to the questions. Check --images."
            )
        for key in [as_text(row[n]) for n in (columns[0], *_IMAGE_KEYS) if n in row][:1]:
            if key in wanted:
                image = table.store.take(row["image"])
                image = replace(image, name=key) if isinstance(image, Embedded) else image
                if found.setdefault(key, image) != image:
                    found[key] = Unusable("image_ambiguous", f"{place} has two images {key!r}.")

    def joined(cell: Any) -> Any:
        detail = f"The Parquet table {place} has no image {as_text(cell)!r}. Check --images."
        return found.get(as_text(cell)) or Unusable("image_missing", detail)

    table.use(
        [
            replace(r, fields={**r.fields, "image": joined(r.fields[columns[0]])})
            if columns[0] in r.fields
            else r
            for r in table.records
        ]
    )
    table.chosen.pop("image", None)
    table.settle("gqa", {"image": "image"})


def _partners(path: Path, role: str) -> list[Path]:
    """What lies beside it, and has its name but for the word that says which part it is."""
    if not path.exists():
        path = path.parent
    own = _PART.sub("", path.name.lower())
    # A shard's partner lies beside its folder, and VQAv2's tools keep a folder for each part.
    nearby = [
        *path.parent.glob("*"),
        *path.resolve().parent.parent.glob(f"[AaQq]*s/*{path.suffix}"),
    ]
    found = [
        other
        for other in nearby
        if re.search(role, other.name.lower())
        and _PART.sub("", other.name.lower()) == own
        and other.resolve() != path.resolve()
        and (other.is_file() or _is_table(other))
    ]
    in_own_folder = path.suffix == ".parquet" and re.search(_QUESTIONS, path.parent.name.lower())
    found = found or (_partners(path.parent, role) if in_own_folder else [])
    return list({other.resolve(): other for other in found}.values())


def _is_table(path: Path) -> bool:
    if not path.is_dir():
        return path.suffix.lower() == ".parquet"
    return bool(visible_files(path, (".parquet",))) and not visible_files(path, IMAGE_SUFFIXES)


def _light(name: str, value: Any) -> Any:
    """Only the text of each rater's answer: VQAv2 has two million of them."""
    rated = name == "answers" and isinstance(value, list)
    return [a.get("answer", a) if isinstance(a, dict) else a for a in value] if rated else value
