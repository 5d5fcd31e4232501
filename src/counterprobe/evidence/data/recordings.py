"""A table of texts or recordings with their labels, and the files that its rows name."""

import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Any, Literal

import numpy as np

from counterprobe.arrays import Array
from counterprobe.errors import InputError
from counterprobe.evidence.data.columns import unused_key_notes
from counterprobe.evidence.data.formats import natural_order
from counterprobe.evidence.data.labels import Labels, as_text, read_labels
from counterprobe.evidence.data.layouts import Block
from counterprobe.evidence.data.reader import CLIP_MARK
from counterprobe.evidence.data.video import find_video
from counterprobe.inputs.records import read_records
from counterprobe.inputs.video import RECORDING_SUFFIXES
from counterprobe.runs import Skip

# Our name for a column, and the names that it may have. The first one that is there counts.
_FILES = ("file", "path", "filename", "file_name", "file_path", "filepath", "audio", "recording")
COLUMNS = {
    "id": ("id", *_FILES),
    "file": (*_FILES, "id"),
    "text": ("text", "raw_text", "transcript", "transcription", "sentence", "review"),
    "label": ("label", "labels", "class", "target", "sentiment", "emotion"),
    "intensity": ("intensity",),
    "split": ("split",),
    "speaker": ("speaker", "speaker_id"),
    "video": ("video_id",),
}


@dataclass(frozen=True)
class Row:
    number: int
    id: str
    cells: Mapping[str, str] = field(default_factory=dict)
    """By our names for the columns."""
    path: Path | None = None
    fault: tuple[str, str] | None = None
    """If the row cannot be used, why: a short name to count by, and a sentence."""

    @property
    def text(self) -> str:
        return self.cells.get("text", "")


@dataclass(frozen=True)
class RowTable:
    source: Path
    rows: Sequence[Row]
    labels: Labels | None = None
    notes: Sequence[str] = ()
    unmatched: Sequence[Skip] = ()
    """The files that no row names."""

    def columns(self, rows: Sequence[Row]) -> dict[str, Array]:
        """These rows under a data set's keys."""
        columns = {"id": np.array([row.id for row in rows])}
        for name, key in (("split", "split"), ("speaker", "speaker"), (self._group, "video_id")):
            if any(values := [row.cells.get(name, "") for row in rows]):
                columns[key] = np.array(values)
        numbers = [row.number for row in rows]
        if self.labels and (classes := self.labels.classes[0]) is not None:
            known = classes[numbers]
            columns["classification_labels"] = known if np.isnan(known).any() else known.astype(int)
            if self.labels.class_names:
                columns["class_names"] = np.array(self.labels.class_names)
        if self.labels and (intensities := self.labels.intensities[0]) is not None:
            columns["regression_labels"] = intensities[numbers]
        return columns

    @property
    def _group(self) -> str:
        """A speaker's recordings are not independent. With one speaker, that says nothing."""
        speakers = {row.cells.get("speaker") for row in self.rows} - {None}
        return "speaker" if len(speakers) > 1 else "video"


def read_rows(path: Path, needed: Literal["id", "file", "text"]) -> RowTable:
    """From CSV, JSON or JSON Lines."""
    records = read_records(path, {needed: COLUMNS[needed]})
    present = dict.fromkeys(name for record in records for name in record.fields)
    chosen = {ours: next((n for n in names if n in present), "") for ours, names in COLUMNS.items()}
    if chosen["id"] in _FILES and needed == "text":
        chosen["id"] = ""
    rows = []
    for number, record in enumerate(records):
        given = {
            ours: record.fields[name] for ours, name in chosen.items() if name in record.fields
        }
        cells = {ours: as_text(value) for ours, value in given.items()}
        cause = record.fault or ("" if needed in cells else f"its {chosen[needed]} is empty")
        fault = ("bad_row", f"{path.name}, {record.place}: {cause}.") if cause else None
        # Among stated ids a bare number could be another row's, and the two would count as copies.
        unnamed = f"row-{number}" if chosen["id"] else str(number)
        rows.append(Row(number, cells.get("id", unnamed), cells, fault=fault))
    columns: dict[str, Any] = {
        key: np.array([row.cells.get(ours, "") for row in rows])
        for ours, key in (
            ("label", "labels"),
            ("intensity", "regression_labels"),
            ("split", "split"),
        )
        if chosen[ours]
    }
    labels = read_labels([Block(columns, str(path), "npz")])
    unused = {name: np.arange(2) for name in present if name not in chosen.values()}
    known = [*columns, *["video_id"] * bool(chosen["speaker"] or chosen["video"])]
    notes = unused_key_notes(unused, (), known, {"labels": "label", "video_id": "speaker"})
    return RowTable(path, rows, labels, [*labels.notes, *notes])


def match_recordings(folder: Path, table: RowTable | None, *, whole: bool = True) -> RowTable:
    """Give each row its file. Without a table, each recording in the folder is a row.

    With `whole`, the table is meant to cover the folder, and its ids must lead `--videos` to the
    files again.
    """
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder. Name the folder that holds the recordings.")
    # A table of paths may lie in a folder that is far too large to search.
    if table and not whole and all(row.fault or _as_path(row, folder) for row in table.rows):
        return replace(table, rows=[replace(r, path=_as_path(r, folder)) for r in table.rows])
    files = sorted(_recordings_in(folder), key=lambda file: natural_order(file.as_posix()))
    by_name = defaultdict(list)
    for file in files:
        for name in {file.as_posix(), file.with_suffix("").as_posix(), file.name, file.stem}:
            by_name[_plain(name)].append(file)
    if table is None:
        names = [{"file": file.as_posix()} for file in files]
        table = RowTable(folder, [Row(number, "", cells) for number, cells in enumerate(names)])
    rows = [row if row.fault else _with_file(row, folder, by_name, whole) for row in table.rows]
    if not any(row.path for row in rows):
        found = f"It holds files such as {files[0]}" if files else "It holds no video or sound file"
        wanted = f", and {table.source} has {rows[0].cells.get('file')!r}" if rows else ""
        raise InputError(
            f"No recording was found in {folder}. {found}{wanted}. Name the folder of the "
            "recordings, and give each row its file's name."
        )
    if not whole:
        return replace(table, rows=rows)
    if twice := [path for path, n in Counter(row.path for row in rows).items() if path and n > 1]:
        raise InputError(f"{table.source} has several rows for {twice[0].name}. Keep one.")
    named = (_files_named(row.cells.get("file", ""), folder, by_name) for row in rows)
    used = {file for found in named for file in found}
    detail = f"This file has no row in {table.source.name}."
    strays = [file.as_posix() for file in files if file not in used]
    unmatched = [Skip(len(rows), "no_row", name, detail) for name in strays]
    return replace(table, rows=rows, unmatched=unmatched)


def _recordings_in(folder: Path) -> Iterator[Path]:
    seen = set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        # A link may lead back up.
        seen.add(Path(parent).resolve())
        folders[:] = [f for f in folders if f[0] != "." and Path(parent, f).resolve() not in seen]
        for name in names:
            if name[0] != "." and Path(name).suffix.lower() in RECORDING_SUFFIXES:
                yield Path(parent, name).relative_to(folder)


def _plain(name: str) -> str:
    """macOS stores accents apart from their letters, and Windows ignores case."""
    return unicodedata.normalize("NFC", name.replace("\\", "/")).casefold()


def _as_path(row: Row, folder: Path) -> Path | None:
    path = folder / row.cells.get("file", "")
    return path if os.path.isfile(path) else None  # noqa: PTH113, since a name may be too long


def _with_file(row: Row, folder: Path, by_name: Mapping[str, list[Path]], whole: bool) -> Row:
    name = row.cells.get("file", row.id)
    found = _files_named(name, folder, by_name)
    if not whole and (path := _as_path(row, folder)):
        return replace(row, path=path)
    if len(found) != 1:
        both = " and ".join(file.as_posix() for file in found[:2])
        fault = (
            ("several_files", f"It could be {both}. Write the file's whole name in the table.")
            if found
            else ("no_file", f"{folder} has no recording {name!r}.")
        )
        return replace(row, fault=fault)
    path = folder / found[0]
    ids = (row.id, found[0].with_suffix("").as_posix(), found[0].as_posix())
    id = next((id for id in ids if id and find_video(folder, id) == path), ids[-1])
    return replace(row, id=id if whole else row.id, path=path)


def _files_named(name: str, folder: Path, by_name: Mapping[str, list[Path]]) -> list[Path]:
    """A name may lack the suffix or the subfolder, or begin with the folder's own path."""
    parts = PurePosixPath(name.replace("\\", "/")).parts
    own = _plain(folder.resolve().name)
    inside = ["/".join(parts[n + 1 :]) for n, part in enumerate(parts) if _plain(part) == own]
    # pandas turns the id 7 into 7.0 where another is missing.
    number = re.sub(r"^(\d+)\.0$", r"\1", name)
    for spelling in ("/".join(parts), name.replace(CLIP_MARK, "/"), *inside, number):
        if found := by_name.get(_plain(spelling)):
            exact = [f for f in found if spelling in (f.as_posix(), f.with_suffix("").as_posix())]
            return exact or found
    return []
