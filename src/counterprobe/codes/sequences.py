"""Sequences as the study uses them: upper case, without gaps, in one alphabet."""

import itertools
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from counterprobe.codes.alphabets import Alphabet, choose_alphabet, looks_like_nucleotides
from counterprobe.codes.formats import sequence_records
from counterprobe.codes.kmers import Rows
from counterprobe.codes.limits import MOST_LETTERS
from counterprobe.codes.structures import pairing
from counterprobe.errors import InputError
from counterprobe.inputs.records import Record, field_name
from counterprobe.runs import Skip

_GAPS = "-._~"
_NO_GAPS = str.maketrans("", "", _GAPS)
# No protein this long is nearly all A, C, G, T and N.
_SURELY_NUCLEOTIDES = 60


@dataclass(frozen=True)
class Entry:
    """One usable sequence."""

    sample: int
    """The record's 0-based place in the input, which is also its `sid`."""
    place: str
    id: str
    text: str
    family: str | None
    labels: Mapping[str, Sequence[str]]
    """For each kind of label that the record has, one value per letter."""


@dataclass(frozen=True)
class Sequences:
    """What `read_sequences` found. The functions over arrays take it in place of strings."""

    source: str
    alphabet: Alphabet
    entries: tuple[Entry, ...]
    skips: tuple[Skip, ...]
    """The records that cannot be used, and the labels that do not fit, each with its reason."""
    total: int

    def __len__(self) -> int:
        return len(self.entries)

    def __repr__(self) -> str:
        return f"<{len(self):,} {self.alphabet.name} sequences from {self.source}>"

    @property
    def texts(self) -> list[str]:
        return [entry.text for entry in self.entries]


def read_sequences(
    path: str | Path, *, alphabet: str = "auto", labels: Sequence[str] = ()
) -> Sequences:
    """Read FASTA, Stockholm, JSON Lines, JSON or CSV, gzipped or not.

    Args:
        path: the file. Records have a `sequence`, and may have `id`, `family` and `structure`.
        alphabet: auto, rna, dna or protein.
        labels: further columns that hold one label per position.
    """
    path = Path(path).expanduser()
    return from_records(str(path), sequence_records(path), alphabet, labels)


def as_sequences(
    texts: Sequences | Iterable[str],
    alphabet: str,
    families: Iterable[Any] | None = None,
    labels: Mapping[str, Iterable[Any]] | None = None,
) -> Sequences:
    """Sequences from lists, in which nothing may be unusable: there is no table of skips."""
    if isinstance(texts, Sequences):
        if families is not None or labels:
            raise InputError("families and labels go with a list of strings; pass sequences.texts.")
        return texts
    if isinstance(texts, str | Path | Mapping):
        raise InputError("sequences must be a list of strings. For a file, use read_sequences.")
    # As text, a data frame's empty cell would be the letters NAN.
    columns = {"sequence": [_text(text) or "" for text in texts]}
    for name, values in {"family": families, **(labels or {})}.items():
        if values is not None:
            columns[field_name(name)] = column = list(values)
            if len(column) != len(columns["sequence"]):
                raise InputError(
                    f"{name} needs one entry per sequence ({len(columns['sequence'])}), not "
                    f"{len(column)}."
                )
    records = [
        Record(f"item {index}", dict(zip(columns, values, strict=True)))
        for index, values in enumerate(zip(*columns.values(), strict=True))
    ]
    found = from_records("sequences", records, alphabet, list(labels or ()))
    for skip in found.skips[:1]:
        raise InputError(f"sequences, {skip.place}: {skip.detail}")
    return found


def from_records(
    source: str, unread: Iterable[Record], alphabet: str, labels: Sequence[str] = ()
) -> Sequences:
    records, written, texts, letters = [], [], [], 0
    for record in unread:
        records.append(record)
        written.append(_written(record))
        texts.append(written[-1].translate(_NO_GAPS))
        # Checked on the way, so that a genome is refused without being read to its end.
        if (letters := letters + len(texts[-1])) > MOST_LETTERS:
            raise InputError(
                f"{source}, {record.place}: past the limit of {MOST_LETTERS:,} letters. Use a "
                "sample of the sequences, or --limit."
            )
    chosen = choose_alphabet(alphabet, [text for text in texts if text])
    names = [field_name(name) for name in labels]
    for name in names:
        if not any(name in record.fields for record in records):
            raise InputError(f"{source} has no column {name!r} to take labels from.")
    entries, skips = [], []
    for sample, record in enumerate(records):
        text = chosen.normalise(texts[sample])
        if fault := _fault(record, text, chosen):
            skips.append(Skip(sample, fault[0], record.place, fault[1]))
            continue
        found = {}
        for name in dict.fromkeys(["structure", *names]):
            if record.fields.get(name) is not None:
                try:
                    found[name] = _per_letter(name, record.fields[name], written[sample], chosen)
                except ValueError as error:
                    skips.append(Skip(sample, "label_misfit", record.place, str(error), name))
        name, family = str(record.fields.get("id", sample)), _text(record.fields.get("family"))
        entries.append(Entry(sample, record.place, name, text, family, found))
    if not entries:
        first = f", {skips[0].place}: {skips[0].detail}" if skips else ":"
        raise InputError(f"{source}{first} It has no usable sequence.")
    return Sequences(source, chosen, tuple(entries), tuple(skips), len(records))


def without(sequences: Sequences, skips: Sequence[Skip]) -> Sequences:
    dropped = {skip.sample for skip in skips}
    entries = tuple(entry for entry in sequences.entries if entry.sample not in dropped)
    return replace(sequences, entries=entries, skips=(*sequences.skips, *skips))


def rows_of(sequences: Sequences) -> Rows:
    return Rows.of(sequences.texts, sequences.alphabet)


def _written(record: Record) -> str:
    """The sequence with its gaps. GenBank and EMBL listings number their lines."""
    value = record.fields.get("sequence", "")
    return re.sub(r"[\s\d]+", "", value).upper() if isinstance(value, str) else "?"


def _text(value: Any) -> str | None:
    return None if pd.api.types.is_scalar(value) and pd.isna(value) else str(value)


def _fault(record: Record, text: str, alphabet: Alphabet) -> tuple[str, str] | None:
    if record.fault:
        return "unreadable", f"The record is {record.fault}."
    if not text:
        return "empty", "The record has no sequence."
    if strange := set(text) - set(alphabet.letters + alphabet.ambiguous):
        return "wrong_alphabet", (
            f"{min(strange)!a} is not a letter of {alphabet.name}. Mend the sequence, or name "
            "another alphabet."
        )
    if alphabet.name == "protein" and len(text) >= _SURELY_NUCLEOTIDES:  # noqa: SIM102
        if looks_like_nucleotides(text):
            return "wrong_alphabet", "These are nucleotides, and the alphabet is protein."
    return None


def _per_letter(name: str, value: Any, written: str, alphabet: Alphabet) -> list[str]:
    """Labels given per column of the alignment or per letter, as one per letter."""
    if isinstance(value, str) and name != "structure":
        if re.fullmatch(r"\[.*\]", value) and ("," in value):
            value = json.loads(value.replace("'", '"'))
        elif re.search(r"[\s,;]", value) and len(value) != len(written):
            value = re.split(r"[\s,;]+", value)
    if not isinstance(value, str | list | tuple | np.ndarray):
        raise ValueError(f"{name} must be a string or a list, with one label per letter.")
    values = [str(item) for item in value]
    present = [letter not in _GAPS for letter in written]
    if len(values) == sum(present):
        present = [True] * len(values)
    elif len(values) != len(written):
        raise ValueError(f"{name} has {len(values)} labels for {sum(present)} letters.")
    # A protein's structure is helix, strand or coil, which are labels as they stand.
    if name == "structure" and alphabet.name != "protein" and isinstance(value, str):  # noqa: SIM102
        if re.search(r"[.()<>:,_-]", value):
            values = pairing(value, present)
    return list(itertools.compress(values, present))
