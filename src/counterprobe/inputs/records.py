"""Records with named fields, from JSON Lines, JSON or CSV."""

import csv
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from counterprobe.errors import InputError
from counterprobe.inputs.text import LONGEST_LINE, read_lines, require_unicode

_SEPARATORS = ",;\t|"
_LINES_ABOVE_HEADER = 50
_ARRAY_OF_RECORDS = re.compile(r"\s*\[\s*\{")
_TITLE_LINES = re.compile(r'(?:[^\n{}\[\]"]*\n)*')


@dataclass(frozen=True)
class Record:
    """One record. Field names are as `field_name` writes them, and blank fields are left out."""

    place: str
    fields: Mapping[str, Any]
    fault: str | None = None
    """Why the line could not be read. Such a record keeps its place, and has no fields."""


@lru_cache(1024)
def field_name(name: str) -> str:
    """The one spelling of `Original BBoxes`, `original-bboxes` and `original_bboxes`."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def read_records(path: Path, required: Sequence[str]) -> list[Record]:
    """Every record of the file, whose format is told from its content.

    Raises `InputError` if the file has no record, or none has one of the `required` fields.
    """
    lines = read_lines(path)
    head = list(itertools.islice(lines, _LINES_ABOVE_HEADER))
    whole = itertools.chain(head, lines)
    header = _find_header(head, required)
    if not any(line.strip() for line in head) and len(head) < _LINES_ABOVE_HEADER:
        raise InputError(f"{path} is empty. It needs records with {', '.join(required)}.")
    if header is None and any(line.lstrip().startswith(("{", "[")) for line in head):
        records = list(_json_records(path, "".join(line.removeprefix("\ufeff") for line in whole)))
    elif header is None:
        first = next((line.strip() for line in head if line.strip()), "")
        raise InputError(
            _missing_columns(path, required, _likeliest_columns(head, required), first)
        )
    else:
        records = list(_csv_records(path, whole, *header))
    if not records:
        raise InputError(f"{path} has no records. Add some with {', '.join(required)}.")
    if all(record.fault for record in records):
        raise InputError(f"{path}, {records[0].place}: {records[0].fault}. No record can be read.")
    found = list(dict.fromkeys(name for record in records for name in record.fields))
    if not set(required) <= set(found):
        raise InputError(_missing_columns(path, required, found, ""))
    return records


def without_title(text: str) -> str:
    """JSON with blank lines in place of a title, a comment or a code fence around it."""
    start = _TITLE_LINES.match(text).end()  # type: ignore[union-attr]
    return "\n" * text.count("\n", 0, start) + text[start:].rstrip("`\x1a \t\n")


def _missing_columns(path: Path, required: Sequence[str], found: list[str], first: str) -> str:
    missing = ", ".join(repr(name) for name in required if name not in found)
    seen = f"It has {', '.join(found)[:200]!a}" if found else f"It starts with {first[:60]!a}"
    return (
        f"{path} has no values in a column {missing}. {seen}. Give it JSON Lines, JSON or CSV "
        f"records with the columns {', '.join(required)}."
    )


def _record(path: Path, place: str, pairs: Iterable[tuple[str, Any]]) -> Record:
    fields: dict[str, Any] = {}
    for name, value in pairs:
        if isinstance(value, str):
            require_unicode(value, path, place)
            value = value.strip()
        # pandas writes a missing value as NaN.
        if value is None or value == "" or value != value or not name.strip():
            continue
        if fields.setdefault(field_name(name), value) != value:
            raise InputError(f"{path}, {place}: two columns are named {name!r}. Rename one.")
    return Record(place, fields)


def _json_record(path: Path, place: str, value: Any) -> Record:
    if isinstance(value, dict):
        return _record(path, place, value.items())
    return Record(place, {}, "not a JSON object with named fields")


def _json_records(path: Path, text: str) -> Iterator[Record]:
    text = without_title(text)
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        if _ARRAY_OF_RECORDS.match(text):
            raise InputError(f"{path} is not valid JSON: {error}. Mend it there.") from None
        yield from _json_lines(path, text)
        return
    if isinstance(document, dict):
        # Either the only record, or a wrapper such as {"questions": [...]}.
        lists = [v for v in document.values() if isinstance(v, list) and v and type(v[0]) is dict]
        document = lists[0] if len(lists) == 1 else [document]
    for number, value in enumerate(document, 1):
        yield _json_record(path, f"record {number}", value)


def _json_lines(path: Path, text: str) -> Iterator[Record]:
    """JSON values one after another, each on its own line or indented over several."""
    decoder, filler = json.JSONDecoder(), re.compile(r"(?:[\s,\x1a]|(?:#|//).*)*")
    position, number = 0, 1
    while (start := filler.match(text, position).end()) < len(text):  # type: ignore[union-attr]
        number += text.count("\n", position, start)
        line_end = text.find("\n", start) + 1 or len(text)
        # An error costs time in proportion to the text before it, so decode a slice.
        indented = text[start:line_end].strip() == "{"
        end = text.find("\n}", start) + 2 if indented else line_end
        try:
            value, length = decoder.raw_decode(text[start : max(end, line_end)])
        except (ValueError, RecursionError) as error:
            yield Record(f"line {number}", {}, f"not valid JSON ({getattr(error, 'msg', error)})")
            position = max(end, line_end)
        else:
            yield _json_record(path, f"line {number}", value)
            position = start + length if isinstance(value, dict) else line_end
        number += text.count("\n", start, position)


def _columns(line: str, separator: str) -> list[str]:
    cells = next(csv.reader([line[:100_000]], delimiter=separator, skipinitialspace=True), [])
    return [field_name(cell.lstrip("# ")) for cell in cells]


def _find_header(head: list[str], required: Sequence[str]) -> tuple[int, str] | None:
    """The line that names the required columns, and the separator with which it does."""
    for index, line in enumerate(head):
        if line.lstrip().startswith(("{", "[")) and '"' in line:
            return None
        for separator in _SEPARATORS:
            if set(required) <= set(_columns(line, separator)):
                return index, separator
    return None


def _likeliest_columns(head: list[str], required: Sequence[str]) -> list[str]:
    candidates = [_columns(line, separator) for line in head for separator in _SEPARATORS]
    best = max(candidates, key=lambda columns: len(set(columns) & set(required)))
    return best if set(best) & set(required) else []


def _csv_records(path: Path, lines: Iterator[str], above: int, separator: str) -> Iterator[Record]:
    csv.field_size_limit(LONGEST_LINE)
    names = _columns(next(itertools.islice(lines, above, None)), separator)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    last = 0
    for row in reader:
        place, last = f"line {above + last + 2}", reader.line_num
        # Files that were joined repeat their header.
        if not "".join(row).strip(" \t\x1a") or [field_name(cell) for cell in row] == names:
            continue
        if any(cell.count(separator) >= len(names) - 1 and "\n" in cell for cell in row):
            raise InputError(
                f"{path}, {place}: a quotation mark is opened and swallows the rows below it. "
                "Close it, or write it twice if it is part of the text."
            )
        if "".join(row[len(names) :]).strip():
            fault = f"{len(row)} cells under {len(names)} columns; quote cells with {separator!r}"
            yield Record(place, {}, fault)
        else:
            yield _record(path, place, zip(names, row, strict=False))
