"""Texts or recordings as a data set, for a classifier that takes them as they are."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from counterprobe.errors import InputError
from counterprobe.evidence.data.columns import Block, settled
from counterprobe.evidence.data.labels import as_text
from counterprobe.evidence.data.layouts import ARRAY_LAYOUTS, IN_MEMORY, read_blocks, some
from counterprobe.evidence.data.reader import dataset_of
from counterprobe.evidence.data.recordings import find_files, read_recordings
from counterprobe.evidence.data.samples import Dataset
from counterprobe.evidence.data.table import FILES, TEXTS, Fault, read_table
from counterprobe.inputs.tables import parquet_files
from counterprobe.options import named_columns
from counterprobe.report import counted

_OF_ARRAYS = (".npz", ".npy", ".pkl", ".pickle")
_SIGNS = {-1: "negative", 0: "neutral", 1: "positive"}


def read_raw(
    source: str | Path | Mapping[str, Any],
    modality: str,
    videos: str | Path | None,
    columns: Mapping[str, str] | Sequence[str] | None = None,
    layout: str | None = None,
    classes: Sequence[str] = (),
) -> tuple[Dataset, list[Any]]:
    """Samples without features, and each one's text or file. One that has none has a `fault`."""
    path = IN_MEMORY if isinstance(source, Mapping) else Path(source).expanduser()
    chosen, needed = named_columns(columns), "text" if modality == "text" else "file"
    is_folder = path.is_dir() and not parquet_files(path)
    is_arrays = path is IN_MEMORY or is_folder or path.suffix.lower() in _OF_ARRAYS
    inputs: Sequence[str | Path | Fault]
    if is_folder and needed == "file":
        data, inputs, _ = read_recordings(path, None, chosen, layout)
    else:
        faults: dict[int, Fault | None] = {}
        if layout in ARRAY_LAYOUTS or (is_arrays and not layout):
            given = source if isinstance(source, Mapping) else path
            blocks = [_with(needed, block) for block in read_blocks(given, (), chosen, layout)]
        else:
            table, rows = read_table(path, needed, chosen, layout, classes)
            blocks, faults = [table], dict(enumerate(rows))
        inputs = cells = [as_text(c).strip() for block in blocks for c in block.columns[needed]]
        if needed == "file":
            inputs = find_files(Path(videos or path.parent).expanduser(), cells)
            blocks = [replace(b, columns={"id": b.columns["file"]} | b.columns) for b in blocks]
        data = dataset_of(path, blocks, ())
        empty = "empty", f"Its {needed} is empty."
        inputs = [faults.get(n) or (own if cells[n] else empty) for n, own in enumerate(inputs)]
    pairs = zip(data.samples, inputs, strict=True)
    samples = [replace(s, fault=own) if isinstance(own, tuple) else s for s, own in pairs]
    return replace(data, samples=samples), [None if isinstance(i, tuple) else i for i in inputs]


def _with(needed: str, block: Block) -> Block:
    """The block with its texts or files under `needed`, and without what goes with features."""
    names = TEXTS if needed == "text" else (*FILES, "id")
    kept = {k: a for k, a in block.columns.items() if a.ndim < 2 or "label" in k or k == "id"}
    strings = {k: a for k, a in kept.items() if a.ndim == 1 and a.dtype.kind in "SUO"}
    cells = settled(Block(strings, block.place), {}, {needed: names}).columns.get(needed)
    if cells is None:
        raise InputError(
            f"{block.place} has no {needed} for the classifier, only {some(list(block.columns))}. "
            f"Name a key with one string for each sample, as in --column {needed}=NAME."
        )
    key = "raw_text" if needed == "text" else needed
    return replace(block, columns=kept | {needed: cells, key: cells})


def in_classes_of_model(data: Dataset, known: Sequence[str], model: str) -> Dataset:
    """The data with its labels renumbered as the model's classes, by name wherever possible."""
    used = sorted({sample.label for sample in data.samples if sample.label is not None})
    names = {label: data.class_names[label] if data.class_names else str(label) for label in used}
    whole = {label: int(n) for label, n in names.items() if n.removeprefix("-").isdecimal()}
    are_numbers = bool(used) and len(whole) == len(used)
    # The model's classes settle what the reader had to leave open.
    notes = [n for n in data.notes if "all the classes" not in n and "class 0" not in n]
    if not known:
        # The model gives one number, so whole numbers were meant as such.
        if not are_numbers or any(sample.intensity is not None for sample in data.samples):
            return data
        own = [
            replace(s, intensity=whole.get(-1 if s.label is None else s.label), label=None)
            for s in data.samples
        ]
        return replace(data, samples=own, class_names=(), classes_sorted=False, notes=notes)
    signs = {sign: _class_named(name, known) for sign, name in _SIGNS.items()}
    is_sentiment = signs[-1] is not None and signs[1] is not None
    numbers = {label: _class_named(name, known) for label, name in names.items()}
    unknown = [names[label] for label in used if numbers[label] is None]
    low, high = min(whole.values(), default=0), max(whole.values(), default=0)
    by_sign = False
    if are_numbers and unknown and not data.class_names and high < len(known):
        numbers = {label: label for label in used}
        if high < len(known) - 1:
            notes.append(
                f"The labels stop at {high}, which for {model} is {known[high]}, one of "
                f"{len(known)} classes. If yours are numbered otherwise, give them as names."
            )
    elif are_numbers and unknown and low > 0 and high == len(known):
        numbers = {label: number - 1 for label, number in whole.items()}
        notes.append(f"The labels count from 1, so 1 is {known[0]} and {high} is {known[-1]}.")
    elif are_numbers and unknown and is_sentiment and low < 0:
        numbers = {label: signs[int(np.sign(number))] for label, number in whole.items()}
        notes.append("The true class was taken from the sign of the label.")
    elif (
        is_sentiment
        and len(unknown) == len(used)
        and any((s.intensity or 0) < 0 for s in data.samples)
    ):
        by_sign, neutral = True, " A sample at 0 has no class." * (signs[0] is None)
        notes.append(f"The true class was taken from the sign of the intensity.{neutral}")
    elif unknown and (len(unknown) == len(used) or are_numbers):
        raise InputError(
            f"{data.path} has the labels {some(list(names.values()))}, but the classes of {model} "
            f"are {some([f'{n} {name}' for n, name in enumerate(known)])}. Name a column of these "
            "names with --column label=NAME, or one of these numbers with --column class=NAME."
        )
    if not by_sign and (lost := [label for label in used if numbers[label] is None]):
        count = counted(sum(sample.label in lost for sample in data.samples), "sample")
        lacking = some([repr(names[label]) for label in lost])
        notes.append(f"{model} has no class {lacking}, which leaves {count} without a label.")
    samples = [
        replace(s, label=signs[int(np.sign(s.intensity))])
        if by_sign and s.intensity is not None
        else replace(s, label=numbers.get(-1 if s.label is None else s.label))
        for s in data.samples
    ]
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
