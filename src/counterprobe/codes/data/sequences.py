"""Records as the study uses them: sequences in one alphabet, or rows with labels and no letters."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from counterprobe.arrays import Integers
from counterprobe.codes.data.alphabets import NO_LETTERS, Alphabet, Rows
from counterprobe.codes.data.labels import Classes, Interval
from counterprobe.codes.settings import MOST_LABEL_CLASSES
from counterprobe.errors import InputError
from counterprobe.runs import Skip


@dataclass(frozen=True)
class Entry:
    """One usable record."""

    sample: int
    """The record's number in the input, from 0, which is also its `sid`."""
    place: str
    id: str
    family: str | None
    text: str = ""
    labels: Mapping[str, Classes] = field(default_factory=dict)
    """For each kind of label that the record has, one class per row."""
    intervals: Mapping[str, Sequence[Interval]] = field(default_factory=dict)
    """Labels by time, which `with_rows` adds to `labels`."""
    audio: str | None = None
    length: int = 0
    """Its rows: one per letter or label, or as many as the codes or the encoder give it."""
    content: str = ""
    """Where there are no letters, a digest that only copies of the record share."""

    def skipped(self, reason: str, detail: str, part: str = "") -> Skip:
        return Skip(self.sample, reason, self.place, detail, part)


@dataclass(frozen=True, eq=False)
class Label:
    """One kind of label over all rows."""

    values: Integers
    """Each row's class, and −1 where it has none."""
    classes: tuple[str, ...]


@dataclass(frozen=True)
class Sequences:
    """What `read_sequences` found. The functions over arrays take it in place of strings."""

    source: str
    alphabet: Alphabet
    entries: tuple[Entry, ...]
    skips: tuple[Skip, ...]
    """The records that cannot be used, and the labels that do not fit, each with its reason."""
    total: int
    label_names: tuple[str, ...] = ()
    """The labels that were asked for. A `structure` is taken without asking."""
    grouped_by: str | None = None
    """The column that says which records belong together."""
    layout: str | None = None
    """That of the file, if there was one."""
    is_cut: bool = False
    """Whether a limit ended the reading, so that the input may have more records."""
    warnings: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.entries)

    def __repr__(self) -> str:
        kind = f"{self.alphabet.name} sequences" if self.has_letters else "labelled records"
        return f"<{len(self):,} {kind} from {self.source}, layout {self.layout}>"

    @property
    def texts(self) -> list[str]:
        return [entry.text for entry in self.entries]

    @property
    def samples(self) -> Integers:
        return np.array([entry.sample for entry in self.entries])

    @property
    def lengths(self) -> Integers:
        return np.array([entry.length for entry in self.entries])

    @property
    def has_letters(self) -> bool:
        return self.alphabet != NO_LETTERS


def sifted(
    records: Sequences, results: Sequence[Entry | Skip], fault: str, remedy: str = ""
) -> Sequences:
    """The records with each entry replaced by its result. If most are skipped, the run stops."""
    entries = tuple(result for result in results if isinstance(result, Entry))
    skips = tuple(result for result in results if isinstance(result, Skip))
    if len(skips) > len(entries):
        raise InputError(
            f"{fault} {len(skips):,} of the {len(records):,} records in {records.source}. The "
            f"first, {skips[0].place}: {skips[0].detail} {remedy}".strip()
        )
    return replace(records, entries=entries, skips=records.skips + skips)


def rows_of(records: Sequences) -> Rows:
    if records.has_letters:
        return Rows.of(records.texts, records.alphabet)
    return Rows(NO_LETTERS, np.zeros(records.lengths.sum(), dtype=np.int8), records.lengths)


def labels_of(records: Sequences) -> dict[str, Label]:
    """Each kind of label, those that were asked for first."""
    present = (name for entry in records.entries for name in entry.labels)
    labels = {}
    for name in dict.fromkeys([*records.label_names, *present]):
        columns = [entry.labels.get(name) or [None] * entry.length for entry in records.entries]
        classes = sorted({each for column in columns for each in set(column) if each is not None})
        if len(classes) > MOST_LABEL_CLASSES:
            raise InputError(
                f"{records.source}: the label {name!r} takes {len(classes):,} values, past the "
                f"limit of {MOST_LABEL_CLASSES:,}. Labels are classes, so bin measurements first."
            )
        if len(classes) < 2 and name in records.label_names:
            has = f"only one class, {classes[0]!r}" if classes else "no class on any row"
            raise InputError(
                f"{records.source}: the label {name!r} has {has}, so there is nothing for a code "
                "to tell. Give the other rows a class too, or leave the label out."
            )
        numbers = {None: -1} | {each: number for number, each in enumerate(classes)}
        values = map(numbers.__getitem__, itertools.chain.from_iterable(columns))
        if classes:
            labels[name] = Label(np.fromiter(values, np.int16), tuple(classes))
    return labels
