"""Which row of the codes or embeddings belongs to which letter or label."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

import numpy as np

from counterprobe.arrays import Integers
from counterprobe.codes.data.alphabets import positions
from counterprobe.codes.data.arrays import take_rows
from counterprobe.codes.data.labels import at_rate
from counterprobe.codes.data.sequences import Sequences, without
from counterprobe.codes.settings import MOST_LETTERS
from counterprobe.errors import InputError
from counterprobe.inputs.digests import object_digest
from counterprobe.runs import Skip

# An encoder drops a last, incomplete frame, and a video's sound may end before its picture.
_SECONDS_PAST_THE_END = 0.25
# Labels that would take this many bits to write down are seldom the same by chance.
_TELLING_BITS = 16

RATE_NEEDS_TIMES = "--rate is for timed labels, in records without a sequence. Leave it out."


@dataclass(frozen=True, eq=False)
class Aligned:
    sequences: Sequences
    """Without those whose rows do not fit, which have joined the skips."""
    rows: Integers
    """The file's row for each letter or labelled row."""
    warnings: tuple[str, ...]


def align(
    sequences: Sequences,
    sid: Integers,
    special_row: str | None,
    source: str,
    records: int,
    *,
    special_rows: tuple[int, ...] = (0, 2),
    rate: float | None = None,
) -> Aligned:
    """Match rows to letters or labels. `records` is how many the file has, whatever the limit."""
    if (odd := (sid < 0) | (sid >= records)).any():
        raise InputError(
            f"{source}, row {odd.argmax()}: sid is {sid[odd.argmax()]}, but {sequences.source} has "
            f"{records:,} records. sid is each row's sequence, counted from 0, in that file."
        )
    counts = np.bincount(sid, minlength=records)
    warnings: list[str] = []
    if not sequences.has_letters:
        own = [max(0, counts[e.sample] - (special_row is not None)) for e in sequences.entries]
        sequences, warnings = with_rows(sequences, own, rate, source)
    elif rate is not None:
        raise InputError(RATE_NEEDS_TIMES)
    samples = np.array([entry.sample for entry in sequences.entries])
    lengths = np.array([entry.length for entry in sequences.entries])
    extra = counts[samples] - lengths
    kinds = Counter(extra[np.isin(extra, (*special_rows, *[1] * bool(special_row)))].tolist())
    if len(kinds) > 1 and not np.ptp(counts[samples]):
        raise InputError(
            f"{source}: every sequence has {counts[samples[0]]:,} rows, however long it is, so "
            "padding cannot be told from special rows. Leave out the padding."
        )
    # One encoder made them all, so a sequence with fewer special rows was cut short.
    special_rows = (kinds.most_common(1)[0][0],) if kinds else special_rows
    fits = np.isin(extra, special_rows)
    skips = [
        Skip(
            entry.sample,
            "row_count",
            entry.place,
            _misfit(len(entry.text), counts[entry.sample], special_rows),
        )
        for entry, fit in zip(sequences.entries, fits, strict=True)
        if not fit
    ]
    if 2 * len(skips) > len(fits):
        remedy = "Check that both files hold the same sequences in the same order, without padding."
        if special_row is None and special_rows != (2,) and 2 * (extra == 1).sum() > len(skips):
            remedy = "Say where the extra row is, with --special-row start or --special-row end."
        raise InputError(
            f"{source}: the rows do not fit {len(skips):,} of the {len(fits):,} sequences in "
            f"{sequences.source}. The first, {skips[0].place}: {skips[0].detail} {remedy}"
        )
    lead = (extra == 2) | ((extra == 1) & (special_row == "start"))
    starts = (np.cumsum(counts) - counts)[samples] + lead
    sorted_rows = np.repeat(starts[fits], lengths[fits]) + positions(lengths[fits])
    rows = np.argsort(sid, kind="stable")[sorted_rows]
    return Aligned(without(sequences, skips), rows, tuple(warnings))


def _misfit(letters: int, rows: int, special_rows: tuple[int, ...]) -> str:
    fitting = " or ".join(f"{letters + extra:,}" for extra in special_rows)
    return f"It has {letters:,} letters and {rows:,} rows, not {fitting}."


def with_rows(
    records: Sequences, counts: Sequence[int], rate: float | None, source: str
) -> tuple[Sequences, list[str]]:
    """Records without letters, once `source` has told their `counts` of rows, and any warning."""
    timed = any(entry.intervals for entry in records.entries)
    if timed and rate is None:
        raise InputError(
            f"{records.source} has labels as timed intervals. Give --rate, the rows per second "
            "(50 for wav2vec 2.0 and HuBERT)."
        )
    if sum(counts) > MOST_LETTERS:
        raise InputError(
            f"{source}: past the limit of {MOST_LETTERS:,} rows. Use a sample, or --limit."
        )
    entries, skips, furthest, rate = [], [], 0.0, rate or math.inf
    for entry, rows in zip(records.entries, counts, strict=True):
        end = max((each[-1].end for each in entry.intervals.values() if each), default=0)
        faults = [
            f"{name} has {len(classes):,} labels for {rows:,} rows."
            for name, classes in entry.labels.items()
            if len(classes) != rows
        ]
        if end > rows / rate + _SECONDS_PAST_THE_END or not rows:
            faults += [f"Its labels end at {end:g} s, and its {rows:,} rows at {rows / rate:g} s."]
        if faults:
            skips.append(Skip(entry.sample, "row_count", entry.place, faults[0]))
            continue
        furthest = max(furthest, end * rate / rows if end else 0)
        by_time = {name: at_rate(each, rows, rate) for name, each in entry.intervals.items()}
        entries.append(replace(entry, rows=int(rows), labels={**entry.labels, **by_time}))
    if 2 * len(skips) > len(records):
        remedy = (
            "Give times in seconds, and check --rate."
            if timed
            else "Give one label per row, without padding, or timed intervals with --rate."
        )
        raise InputError(
            f"The labels of {len(skips):,} of the {len(records):,} records in {records.source} do "
            f"not fit their rows in {source}. The first, {skips[0].place}: {skips[0].detail} "
            f"{remedy}"
        )
    warnings = []
    if timed and furthest < 0.55:
        warnings.append(
            f"In every record the labels end within the first {furthest:.0%} of the rows. If the "
            f"records are not padded, there are more than {rate:g} rows a second: check --rate."
        )
    return replace(records, entries=tuple(entries), skips=(*records.skips, *skips)), warnings


def with_copies_marked(records: Sequences, values: Any = None, rows: Any = None) -> Sequences:
    """Records without letters are copies where their labels agree, row for row.

    That finds a louder or noisier copy too. Simple labels agree by chance, and those of most
    records by design, so there the sound or the `values` at their `rows` must agree as well.
    """
    if records.has_letters:
        return records
    entries, end = list(records.entries), 0
    digests = [object_digest(repr(entry.labels).encode()) for entry in entries]
    counts = Counter(digests)
    kinds = len({each for entry in entries for own in entry.labels.values() for each in set(own)})
    for index, (entry, digest) in enumerate(zip(records.entries, digests, strict=True)):
        end += entry.rows
        if counts[digest] > 1:
            spans = max(len(list(groupby(own))) for own in entry.labels.values())
            if spans * math.log2(kinds) >= _TELLING_BITS and 2 * counts[digest] <= len(entries):
                entries[index] = replace(entry, content=digest)
            elif values is not None:
                own = take_rows(values, rows[end - entry.rows : end])
                entries[index] = replace(entry, content=digest + object_digest(own))
    return replace(records, entries=tuple(entries))
