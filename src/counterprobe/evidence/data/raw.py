"""Texts or recordings as a data set, for a classifier that takes them as they are."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from counterprobe.arrays import Array
from counterprobe.errors import InputError
from counterprobe.evidence.data.columns import is_features
from counterprobe.evidence.data.labels import as_text
from counterprobe.evidence.data.layouts import IN_MEMORY, Block, read_blocks, some
from counterprobe.evidence.data.reader import dataset_of
from counterprobe.evidence.data.recordings import (
    COLUMNS,
    Row,
    RowTable,
    match_recordings,
    read_rows,
)
from counterprobe.evidence.data.samples import Dataset, Sample
from counterprobe.report import counted

_OF_ARRAYS = (".npz", ".npy", ".pkl", ".pickle")
_SIGNS = {-1: "negative", 0: "neutral", 1: "positive"}


def read_raw(
    source: str | Path | Mapping[str, Any],
    modality: str,
    videos: str | Path | None,
    columns: Mapping[str, str] | Sequence[str] | None = None,
    layout: str | None = None,
) -> tuple[Dataset, list[Any]]:
    """Samples without features, and each one's text or file. One that has none has a `fault`."""
    path = IN_MEMORY if isinstance(source, Mapping) else Path(source).expanduser()
    column: Any = "text" if modality == "text" else "file"
    table = None
    if path.is_dir() and modality == "audio":
        table = match_recordings(path, None)
    elif not (isinstance(source, Mapping) or path.is_dir() or path.suffix.lower() in _OF_ARRAYS):
        table = read_rows(path, column)
    if table is None:
        blocks = read_blocks(source if isinstance(source, Mapping) else path)
        given = [_text_column(block, COLUMNS[column]) for block in blocks]
    else:
        blocks = [Block(table.columns(table.rows), str(path), "npz")]
        given = [[row.cells.get(column, "") for row in table.rows]]
    for block, cells in zip(blocks, given, strict=True):
        for key in [key for key in block.columns if key.startswith(("text", "audio", "word"))]:
            del block.columns[key]
        for key in [key for key, array in block.columns.items() if is_features(key, array)]:
            del block.columns[key]
        block.columns[modality] = np.ones((len(cells), 1, 1), np.float32)
    data = dataset_of(path, blocks, None, [modality])
    cells = [cell for own in given for cell in own]
    if table is None:
        pairs = enumerate(zip(data.samples, cells, strict=True))
        table = RowTable(path, [Row(n, s.id, {column: cell}) for n, (s, cell) in pairs])
    else:
        data = replace(data, notes=table.notes)
    if modality == "audio" and not path.is_dir():
        table = match_recordings(Path(videos or path.parent).expanduser(), table, whole=False)
    samples = [
        replace(s, transcript=row.text or s.transcript, fault=_fault(row, column))
        for s, row in zip(data.samples, table.rows, strict=True)
    ]
    inputs = [None if row.fault else row.path or row.text for row in table.rows]
    return replace(data, samples=samples), inputs


def _fault(row: Row, column: str) -> tuple[str, str]:
    return row.fault or ("empty", f"Its {column} is empty.")


def _text_column(block: Block, names: Sequence[str]) -> list[str]:
    def is_text(array: Array | None) -> bool:
        return array is not None and array.ndim == 1 and array.dtype.kind in "SUO"

    if not (key := next((name for name in names if is_text(block.columns.get(name))), None)):
        raise InputError(
            f"{block.place} has no {names[0]} for the classifier, only "
            f"{some(list(block.columns) or ['nothing'])}. Add the key {names[0]} or {names[1]}, "
            "with one string for each sample."
        )
    return [as_text(value).strip() for value in block.columns[key]]


def in_classes_of_model(data: Dataset, known: Sequence[str], model: str) -> Dataset:
    """The data with its labels renumbered as the model's classes, by name wherever possible."""
    used = sorted({sample.label for sample in data.samples if sample.label is not None})
    names = {label: data.class_names[label] if data.class_names else str(label) for label in used}
    signs = {sign: _class_named(name, known) for sign, name in _SIGNS.items()}
    is_sentiment = signs[-1] is not None and signs[1] is not None
    numbers = {label: _class_named(name, known) for label, name in names.items()}
    unknown = [names[label] for label in used if numbers[label] is None]
    signed = [s.intensity for s in data.samples if s.intensity is not None and s.intensity < 0]
    notes, label_of = list[str](), None

    def by_sign(sample: Sample) -> int | None:
        return None if sample.intensity is None else signs[int(np.sign(sample.intensity))]

    whole = {label: int(n) for label, n in names.items() if n.removeprefix("-").isdecimal()}
    are_numbers = len(whole) == len(used)
    if not known:
        # The model gives one number, so whole numbers were meant as such.
        if are_numbers and all(sample.intensity is None for sample in data.samples):
            samples = [
                replace(s, intensity=None if s.label is None else whole[s.label], label=None)
                for s in data.samples
            ]
            notes = [note for note in data.notes if "class" not in note]
            return replace(data, samples=samples, class_names=(), classes_sorted=False, notes=notes)
        return data
    if used and not data.class_names and unknown and used[-1] < len(known):
        numbers = {label: label for label in used}
        if used[-1] < len(known) - 1:
            notes.append(
                f"The labels stop at {used[-1]}, which for {model} is {known[used[-1]]}, one of "
                f"{len(known)} classes. If yours are numbered otherwise, give them as names."
            )
    elif is_sentiment and are_numbers and unknown and min(whole.values()) < 0:
        numbers = {label: signs[int(np.sign(number))] for label, number in whole.items()}
        if max(map(abs, whole.values())) > 1:
            notes.append("The true class was taken from the sign of the label.")
    elif is_sentiment and signed and len(unknown) == len(used):
        label_of = by_sign
        neutral = "" if signs[0] is not None else " A sample at 0 has no class."
        notes.append(f"The true class was taken from the sign of the intensity.{neutral}")
    elif unknown and (len(unknown) == len(used) or not data.class_names):
        listing = some([f"{number} {name}" for number, name in enumerate(known)])
        raise InputError(
            f"{data.path} has the labels {some(list(names.values()))}, but the classes of {model} "
            f"are {listing}. Give each label as one of these names or numbers."
        )
    if not label_of and (lost := [label for label in used if numbers[label] is None]):
        count = counted(sum(sample.label in lost for sample in data.samples), "sample")
        notes.append(
            f"{model} has no class {some([repr(names[label]) for label in lost])}, which leaves "
            f"{count} without a label."
        )
    samples = [
        replace(
            s, label=label_of(s) if label_of else numbers.get(-1 if s.label is None else s.label)
        )
        for s in data.samples
    ]
    notes = [*(note for note in data.notes if unknown or "class 0" not in note), *notes]
    return replace(data, samples=samples, class_names=known, classes_sorted=False, notes=notes)


def _class_named(name: str, known: Sequence[str]) -> int | None:
    """`pos` and `Positive` are `POSITIVE`, and `4` is `4 stars`."""
    wanted, names = name.strip().casefold(), [name.casefold() for name in known]
    if wanted in names:
        return names.index(wanted)
    if wanted.isdigit():
        alike = [n for n, own in enumerate(names) if own.split()[:1] == [wanted]]
    else:
        pairs = enumerate(sorted((wanted, own), key=len) for own in names)
        alike = [n for n, (short, long) in pairs if len(short) == 3 and long.startswith(short)]
    return alike[0] if len(alike) == 1 else None
