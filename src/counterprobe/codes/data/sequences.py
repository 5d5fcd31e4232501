"""Records as the study uses them: sequences in one alphabet, or rows with labels and no letters."""

import itertools
import re
import reprlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from numbers import Number
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from counterprobe.arrays import Integers, as_array
from counterprobe.codes.data import layouts
from counterprobe.codes.data.alphabets import (
    NO_LETTERS,
    Alphabet,
    Rows,
    choose_alphabet,
    looks_like_nucleotides,
)
from counterprobe.codes.data.labels import (
    Classes,
    Interval,
    are_intervals,
    as_list,
    class_name,
    classes_of,
    intervals_of,
    pairing,
)
from counterprobe.codes.data.layouts import GAPS
from counterprobe.codes.settings import MOST_LABEL_CLASSES, AlphabetName, Columns, Layout
from counterprobe.errors import InputError
from counterprobe.inputs.records import Record, field_name, reach
from counterprobe.options import checked, named_columns
from counterprobe.runs import Skip

_NO_GAPS = str.maketrans("", "", GAPS)
# No protein this long is nearly all A, C, G, T and N.
_SURELY_NUCLEOTIDES = 60
_GROUP_COLUMN = re.compile(
    r"(family|group|cluster|clan|speaker|spk|talker|subject|participant|patient)(_?id)?"
)
_FIELDS = ("sequence", "id", "family", "structure", "audio")
_NOT_LABELS = ("sequence", "id", "family", "audio", "group", "speaker", "speaker_id")
# A few letters could match a label's length by chance.
_SURELY_A_SEQUENCE = 10
_RECORDS_THAT_TELL = 50


@dataclass(frozen=True)
class Entry:
    """One usable record."""

    sample: int
    """The record's number in the input, from 0, which is also its `sid`."""
    place: str
    id: str
    text: str
    labels: Mapping[str, Classes]
    """For each kind of label that the record has, one class per row."""
    intervals: Mapping[str, Sequence[Interval]] = field(default_factory=dict)
    """Labels by time, which `with_rows` adds to `labels`."""
    audio: str | None = None
    family: str | None = None
    rows: int = 0
    """Where there are no letters, how many rows the codes or the encoder give the record."""
    content: str = ""
    """Where there are no letters, a digest that only copies of the record share."""

    @property
    def length(self) -> int:
        return len(self.text) or self.rows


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
    layout: str | None = None
    """That of the file, if there was one."""
    grouped_by: str | None = None
    """The column that says which records belong together."""

    def __len__(self) -> int:
        return len(self.entries)

    def __repr__(self) -> str:
        kind = f"{self.alphabet.name} sequences" if self.has_letters else "labelled records"
        return f"<{len(self):,} {kind} from {self.source}, layout {self.layout}>"

    @property
    def texts(self) -> list[str]:
        return [entry.text for entry in self.entries]

    @property
    def has_letters(self) -> bool:
        return self.alphabet != NO_LETTERS


@dataclass(frozen=True, eq=False)
class Label:
    """One kind of label over all rows."""

    values: Integers
    """Each row's class, and −1 where it has none."""
    classes: tuple[str, ...]


@checked
def read_sequences(
    path: str | Path,
    *,
    alphabet: AlphabetName = "auto",
    labels: Sequence[str] = (),
    layout: Layout = None,
    columns: Columns = None,
) -> Sequences:
    """Read FASTA, dot-bracket, Stockholm, a table of records or another layout, gzipped or not.

    Args:
        path: the file. Records have a `sequence`, or only labels. They may have `id`, `family`
            and `structure`.
        alphabet: auto, rna, dna or protein.
        labels: further columns that hold one label per position, or timed intervals.
        layout: the file's layout, in place of the one that its first lines show.
        columns: the column to read each field from, such as `{"family": "meta.clan"}`.
    """
    return read(path, alphabet, labels, layout, columns)


def read(
    given: Any,
    alphabet: str,
    labels: Sequence[str] = (),
    layout: str | None = None,
    columns: Columns = None,
    limit: int | None = None,
) -> Sequences:
    """The first `limit` records of a file, of a list or table, or of what was read before."""
    named = {field_name(name): field_name(name) for name in labels}
    chosen = {field_name(key): field_name(name) for key, name in named_columns(columns).items()}
    if unknown := [key for key in chosen if key not in (*_FIELDS, *named)]:
        raise InputError(
            f"--column has no field {unknown[0]!r}. Name {', '.join(_FIELDS)}, or a --label."
        )
    if isinstance(given, Sequences):
        unread = chosen or layout or set(named) - {*given.label_names, "structure"}
        if unread or alphabet not in ("auto", given.alphabet.name):
            raise InputError(
                f"{given.source} was read with another alphabet, layout, columns or labels. Give "
                "these to read_sequences."
            )
        total = min(given.total, limit or given.total)
        entries = tuple(entry for entry in given.entries if entry.sample < total)
        skips = tuple(skip for skip in given.skips if skip.sample < total)
        return replace(given, entries=entries, skips=skips, total=total)
    records: Iterable[Record]
    if isinstance(given, str | Path):
        path, named = Path(given).expanduser(), named | chosen
        source, layout = str(path), layout or layouts.layout_of(path, named.get("sequence"))
        is_table = layout == "table"
        records = layouts.table(path, named, limit) if is_table else layouts.READERS[layout](path)
    elif layout:
        raise InputError("layout describes a file, and these records are in memory. Leave it out.")
    else:
        source, records = "sequences", records_in_memory(given)
    found = from_records(source, itertools.islice(records, limit), alphabet, labels, named | chosen)
    return replace(found, layout=layout)


def records_in_memory(given: Any) -> Iterator[Record]:
    """Records from a data frame, or from a list of strings, Biopython records or dictionaries."""
    if isinstance(given, pd.DataFrame):
        given = given.to_dict("records")
    if isinstance(given, str | Path | Mapping | Set) or not isinstance(given, Iterable):
        raise InputError(
            "sequences must be a list of strings or of records, in the order of their codes, not "
            f"a {type(given).__name__}. For a file, use read_sequences."
        )
    for index, item in enumerate(given):
        item = item if isinstance(item, Mapping) else {"sequence": item}
        yield Record(f"item {index}", {field_name(str(k)): v for k, v in item.items()})


def _is_missing(value: Any) -> bool:
    # R's JSON writer gives a missing value as the text NA.
    is_scalar = pd.api.types.is_scalar(value)
    return value is np.ma.masked or bool(is_scalar and (pd.isna(value) or value == "NA"))


def as_sequences(
    given: Any, alphabet: str, families: Any = None, labels: Mapping[str, Any] | None = None
) -> Sequences:
    """Sequences from lists, in which nothing may be unusable: there is no table of skips."""
    if isinstance(given, Sequences):
        if families is not None or labels:
            raise InputError("families and labels go with a list of strings; pass sequences.texts.")
        return read(given, alphabet)
    _require_label_names(list(labels or ()))
    if labels and len(set(map(field_name, labels))) < len(labels):
        raise InputError(
            f"Two of the labels {list(labels)} differ only in case or spacing, so their findings "
            "would have one name. Rename one."
        )
    columns = {
        field_name(name): _column(name, values)
        for name, values in {**(labels or {}), "family": families}.items()
        if values is not None
    }
    if given is None and not labels:
        raise InputError("Give sequences, or labels with a class for each code.")
    count = len(next(iter(columns.values()), ()))
    records = list(records_in_memory([{}] * count if given is None else given))
    for name, column in columns.items():
        if len(column) != len(records):
            raise InputError(
                f"{name} needs one entry per sequence ({len(records)}), not {len(column)}."
            )
    records = [
        Record(record.place, {**record.fields, **{k: v[n] for k, v in columns.items()}})
        for n, record in enumerate(records)
    ]
    found = from_records("sequences", records, alphabet, list(labels or ()))
    for skip in found.skips[:1]:
        raise InputError(f"sequences, {skip.place}: {skip.detail}")
    return found


def _column(name: str, values: Any) -> list[Any]:
    if isinstance(values, str | Mapping | Set) or not isinstance(values, Iterable):
        raise InputError(
            f"{name} must be a list with one entry per sequence, in their order, not a "
            f"{type(values).__name__}."
        )
    # Iterating over a data frame would give the names of its columns.
    is_array = hasattr(values, "detach") or isinstance(values, pd.DataFrame)
    return list(as_array(values, name) if is_array else values)


def _require_label_names(names: Sequence[Any]) -> None:
    for name in names:
        if not isinstance(name, str) or field_name(name) in ("", *_NOT_LABELS):
            raise InputError(
                f"{name!r} cannot be a label. Name a column with a class for each position, other "
                f"than {', '.join(_NOT_LABELS)}."
            )


def from_records(
    source: str,
    unread: Iterable[Record],
    alphabet: str,
    labels: Sequence[str] = (),
    columns: Mapping[str, str] | None = None,
) -> Sequences:
    _require_label_names(labels)
    names = list(dict.fromkeys(map(field_name, labels)))
    columns = {name: name for name in names} | dict(columns or {})
    records, written, texts, letters = [], [], [], 0
    for record in unread:
        moved = {key: reach(record.fields, name) for key, name in columns.items()}
        fields = {k: v for k, v in {**record.fields, **moved}.items() if not _is_missing(v)}
        records.append(replace(record, fields=fields))
        written.append(_written(records[-1]))
        texts.append(written[-1].translate(_NO_GAPS))
        # Checked on the way, so that a genome is refused without being read to its end.
        letters += len(texts[-1])
        layouts.require_few_letters(letters, f"{source}, {record.place}")
    for key, name in columns.items():
        if not any(key in record.fields for record in records):
            raise InputError(f"{source} has no column {name!r}. Check --label and --column.")
    group = _group_column(source, records, names)
    families = [class_name(record.fields.get(group or "")) for record in records]
    if not letters and (names := names or _list_columns(records)):
        if alphabet != "auto":
            raise InputError(f"{source} has no sequences, so --alphabet does not apply.")
        chosen, found = NO_LETTERS, (_labelled(source, *each, names) for each in enumerate(records))
    else:
        chosen = choose_alphabet(alphabet, [text for text in texts if text])
        found = (_lettered(n, r, written[n], chosen, names) for n, r in enumerate(records))
    results = list(itertools.chain.from_iterable(found))
    entries = tuple(replace(e, family=families[e.sample]) for e in results if isinstance(e, Entry))
    skips = tuple(skip for skip in results if isinstance(skip, Skip))
    if not entries:
        first = f", {skips[0].place}: {skips[0].detail}" if skips else ":"
        raise InputError(f"{source}{first} It has no usable sequence.")
    if chosen is NO_LETTERS:
        _require_no_letters(source, records, entries[:_RECORDS_THAT_TELL], names)
    for name in names:
        misfits = [skip for skip in skips if skip.part == name]
        if len(misfits) > sum(name in entry.labels for entry in entries):
            raise InputError(
                f"{source}: the label {name!r} does not fit {len(misfits):,} of the "
                f"{len(entries):,} sequences. The first, {misfits[0].place}: {misfits[0].detail} "
                "Give one class per letter, without padding or special tokens."
            )
    grouped_by = columns.get(group or "", group)
    return Sequences(source, chosen, entries, skips, len(records), tuple(names), None, grouped_by)


def _group_column(source: str, records: Sequence[Record], labels: Sequence[str]) -> str | None:
    """`family`, or else the one column whose name says that records belong together."""
    cells = {name: value for record in records for name, value in record.fields.items()}
    found = [n for n in cells if _GROUP_COLUMN.fullmatch(n) and n not in labels]
    found = ["family"] if "family" in cells else [n for n in found if np.isscalar(cells[n])]
    columns = (np.array([str(record.fields.get(name)) for record in records]) for name in found)
    ways = {pd.factorize(column)[0].tobytes() for column in columns}
    if len(ways) > 1:
        raise InputError(
            f"{source}: the columns {', '.join(found)} group the records in different ways. Say "
            f"which are held out together, as in --column family={found[0]}."
        )
    return next(iter(found), None)


def _list_columns(records: Sequence[Record]) -> list[str]:
    """Where there are no letters and no label was named, every column of lists is one."""
    found = (
        name
        for record in records
        for name, value in record.fields.items()
        if isinstance(value, list | tuple | np.ndarray) and name not in _NOT_LABELS
    )
    return list(dict.fromkeys(found))


def _require_no_letters(
    source: str, records: Sequence[Record], entries: Sequence[Entry], names: Sequence[str]
) -> None:
    """A misnamed sequence must not pass for none: codes that know only the letter could pass."""
    votes = Counter[str]()
    for entry in entries:
        lengths = {len(own) for own in entry.labels.values() if len(own) >= _SURELY_A_SEQUENCE}
        for name, value in records[entry.sample].fields.items():
            if name not in (*names, *_NOT_LABELS) and isinstance(value, str):
                text = "".join(value.split())
                fits = len(text) in lengths or name in ("seq", "seqs", "sequences")
                votes[name] += fits and bool(re.fullmatch(r"[A-Za-z][A-Za-z.*-]*", text))
    for name, count in votes.items():
        if 2 * count > len(entries):
            raise InputError(
                f"{source} has no values in a column 'sequence', but {name!r} seems to hold the "
                f"letters. Give --column sequence={name}, or if it is a label, --label {name}."
            )


def _as_text(value: Any) -> str | None:
    """Also from bytes, from a list of letters, and from Biopython's or scikit-bio's objects."""
    if isinstance(value, list | tuple | np.ndarray):
        letters = value.ravel().tolist() if isinstance(value, np.ndarray) else value
        are_letters = all(isinstance(letter, str) and len(letter) == 1 for letter in letters)
        return "".join(letters) if are_letters else None
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    is_other = isinstance(value, Mapping | Number) or hasattr(value, "detach")
    return None if is_other else str(getattr(value, "seq", value))


def _written(record: Record) -> str:
    """The sequence with its gaps. GenBank and EMBL listings number their lines."""
    text = _as_text(record.fields.get("sequence", ""))
    return "?" if text is None else re.sub(r"[\s\d]+", "", text).upper()


def _lettered(
    sample: int, record: Record, written: str, alphabet: Alphabet, names: Sequence[str]
) -> Iterator[Entry | Skip]:
    text = alphabet.normalise(written.translate(_NO_GAPS))
    if fault := _fault(record, text, alphabet):
        yield Skip(sample, fault[0], record.place, fault[1])
        return
    labels = {}
    for name in dict.fromkeys(["structure", *names]):
        if (value := record.fields.get(name)) is not None:
            try:
                labels[name] = _per_letter(name, value, written, alphabet)
            except ValueError as error:
                yield Skip(sample, "label_misfit", record.place, str(error), name)
    yield Entry(sample, record.place, str(record.fields.get("id", sample)), text, labels)


def _fault(record: Record, text: str, alphabet: Alphabet) -> tuple[str, str] | None:
    if record.fault:
        return "unreadable", f"The record is {record.fault}."
    if not text:
        return "empty", "The record has no sequence."
    if text == "?" and _as_text(value := record.fields["sequence"]) is None:
        return "wrong_alphabet", f"Give the sequence as text, not as {reprlib.repr(value)}."
    if strange := set(text) - set(alphabet.letters + alphabet.ambiguous):
        remedy = "Correct the sequence, or name another alphabet."
        if strange & set("()"):
            remedy = "A structure goes in a column structure, or below with --layout dot-bracket."
        elif strange & set("&:/+"):
            remedy = "If it joins chains or strands, give each a record of its own."
        return "wrong_alphabet", f"{min(strange)!a} is not a letter of {alphabet.name}. {remedy}"
    if alphabet.name == "protein" and len(text) >= _SURELY_NUCLEOTIDES:  # noqa: SIM102
        if looks_like_nucleotides(text):
            return "wrong_alphabet", "These are nucleotides, and the alphabet is protein."
    return None


def _per_letter(name: str, value: Any, written: str, alphabet: Alphabet) -> Classes:
    """Labels given per column of the alignment or per letter, as one per letter."""
    present = [letter not in GAPS for letter in written]
    lengths = len(written), sum(present)
    items: list[Any] | None = None
    if name == "structure" and isinstance(value, str) and not re.match(r"\[['\"]", value):
        # Its brackets and commas are marks, unless only a list would fit. An energy may follow.
        items = list(re.sub(r"\s+\(?\s*[-+]?\d+\.\d+\)?$", "", value))
    if items is None or len(items) not in lengths:
        listed = as_list(name, value, lengths)
        items = listed if items is None or len(listed) in lengths else items
    if len(items) == sum(present):
        present = [True] * len(items)
    elif len(items) != len(written):
        raise ValueError(f"{name} has {len(items)} labels for {sum(present)} letters.")
    classes = classes_of(name, items)
    # A protein's structure is helix, strand or coil, which are labels as they stand.
    if name == "structure" and alphabet.name != "protein":
        marks = "".join(mark or "" for mark in classes)
        if len(marks) == len(classes) and re.search(r"[.()<>:,_-]", marks):
            classes = [*pairing(marks, present)]
    return list(itertools.compress(classes, present))


def _labelled(
    source: str, sample: int, record: Record, names: Sequence[str]
) -> Iterator[Entry | Skip]:
    fields, where = record.fields, f"{source}, {record.place}"
    labels, intervals = {}, {}
    for name in (name for name in names if name in fields):
        if "start" in fields and "end" in fields and np.isscalar(fields[name]):
            raise InputError(
                f"{where}: each interval is a record of its own. Give one record per recording, "
                f"with a list of [start, end, label] in {name}."
            )
        try:
            items = as_list(name, fields[name])
            if are_intervals(items):
                intervals[name] = intervals_of(name, items)
            elif items:
                labels[name] = classes_of(name, items)
        except ValueError as error:
            raise InputError(f"{where}: {error}") from None
    if record.fault:
        yield Skip(sample, "unreadable", record.place, f"The record is {record.fault}.")
    elif not labels and not intervals:
        yield Skip(sample, "empty", record.place, "The record has no labels.")
    else:
        name, audio = str(fields.get("id", sample)), fields.get("audio")
        # Hugging Face datasets keep the file's name beside its samples.
        audio = audio.get("path") if isinstance(audio, Mapping) else audio
        audio = str(audio) if isinstance(audio, str | Path) else None
        yield Entry(sample, record.place, name, "", labels, intervals, audio)


def without(sequences: Sequences, skips: Sequence[Skip]) -> Sequences:
    dropped = {skip.sample for skip in skips}
    entries = tuple(entry for entry in sequences.entries if entry.sample not in dropped)
    return replace(sequences, entries=entries, skips=(*sequences.skips, *skips))


def rows_of(sequences: Sequences) -> Rows:
    if sequences.has_letters:
        return Rows.of(sequences.texts, sequences.alphabet)
    lengths = np.array([entry.rows for entry in sequences.entries])
    return Rows(NO_LETTERS, np.zeros(lengths.sum(), dtype=np.int8), lengths)


def labels_of(sequences: Sequences) -> dict[str, Label]:
    """Each kind of label, those that were asked for first."""
    present = (name for entry in sequences.entries for name in entry.labels)
    labels = {}
    for name in dict.fromkeys([*sequences.label_names, *present]):
        columns = [entry.labels.get(name) or [None] * entry.length for entry in sequences.entries]
        classes = sorted({each for column in columns for each in set(column) if each is not None})
        if len(classes) > MOST_LABEL_CLASSES:
            raise InputError(
                f"{sequences.source}: the label {name!r} takes {len(classes):,} values, past the "
                f"limit of {MOST_LABEL_CLASSES:,}. Labels are classes, so bin measurements first."
            )
        if len(classes) < 2 and name in sequences.label_names:
            has = f"only one class, {classes[0]!r}" if classes else "no class on any row"
            raise InputError(
                f"{sequences.source}: the label {name!r} has {has}, so there is nothing for a code "
                "to tell. Give the other rows a class too, or leave the label out."
            )
        numbers = {None: -1} | {each: number for number, each in enumerate(classes)}
        values = map(numbers.__getitem__, itertools.chain.from_iterable(columns))
        if classes:
            labels[name] = Label(np.fromiter(values, np.int16), tuple(classes))
    return labels
