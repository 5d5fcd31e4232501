"""Which row of someone else's embeddings or codes belongs to which letter."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from counterprobe.arrays import Integers
from counterprobe.codes.kmers import positions
from counterprobe.codes.limits import LARGEST_VOCABULARY
from counterprobe.codes.sequences import Sequences, without
from counterprobe.errors import InputError
from counterprobe.runs import Skip

SPECIAL_ROWS = (None, "start", "end")


@dataclass(frozen=True, eq=False)
class Aligned:
    sequences: Sequences
    """Without those whose rows do not fit, which have joined the skips."""
    rows: Integers
    """The file's row for each letter."""
    warnings: tuple[str, ...]


def whole_numbers(values: Any, name: str) -> Integers:
    """`values` as one integer per row. `name` says where they are from."""
    array = np.asarray(values)
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    if array.ndim != 1 or array.dtype.kind not in "iuf":
        raise InputError(
            f"{name} must hold one whole number per row, not {array.dtype} of shape {array.shape}."
        )
    with np.errstate(invalid="ignore"):
        numbers = array.astype(np.int64)
    if (odd := numbers != array).any():
        raise InputError(f"{name}, row {odd.argmax()}: {array[odd.argmax()]} is no whole number.")
    return numbers


def checked_codes(codes: Integers, rows: Integers, name: str) -> Integers:
    """The codes at `rows`. Special rows are never looked at, so they may hold anything."""
    chosen = codes[rows]
    if (odd := (chosen < 0) | (chosen >= LARGEST_VOCABULARY)).any():
        raise InputError(
            f"{name}, row {rows[odd.argmax()]}: the code {chosen[odd.argmax()]} is negative or "
            f"past the vocabulary limit of {LARGEST_VOCABULARY:,}. Number the codes from 0, and "
            "leave out padding."
        )
    return chosen


def align(
    sequences: Sequences,
    sid: Integers,
    special_row: str | None,
    source: str,
    records: int,
    *,
    special_rows: tuple[int, ...] = (0, 2),
) -> Aligned:
    """Match rows to letters. `records` is how many the file has, whatever the limit."""
    if special_row not in SPECIAL_ROWS:
        raise InputError(f"special_row must be start or end, not {special_row!r}.")
    if (odd := (sid < 0) | (sid >= records)).any():
        raise InputError(
            f"{source}, row {odd.argmax()}: sid is {sid[odd.argmax()]}, but {sequences.source} has "
            f"{records:,} records. sid is each row's sequence, counted from 0, in that file."
        )
    counts = np.bincount(sid, minlength=records)
    samples = np.array([entry.sample for entry in sequences.entries])
    lengths = np.array([len(entry.text) for entry in sequences.entries])
    extra = counts[samples] - lengths
    fits = np.isin(extra, special_rows) | ((extra == 1) & (special_row is not None))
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
        mend = "Check that both files hold the same sequences in the same order, without padding."
        if special_row is None and 0 in special_rows and 2 * (extra == 1).sum() > len(skips):
            mend = "Say where the extra row is, with --special-row start or --special-row end."
        raise InputError(
            f"{source}: the rows do not fit {len(skips):,} of the {len(fits):,} sequences in "
            f"{sequences.source}. The first, {skips[0].place}: {skips[0].detail} {mend}"
        )
    lead = (extra == 2) | ((extra == 1) & (special_row == "start"))
    starts = (np.cumsum(counts) - counts)[samples] + lead
    places = np.repeat(starts[fits], lengths[fits]) + positions(lengths[fits])
    warnings = []
    if len(kinds := np.unique(extra[fits])) > 1:
        tally = ", ".join(f"{(extra == kind).sum():,} with {kind}" for kind in kinds)
        warnings.append(
            f"The sequences differ in their number of special rows ({tally}). If some were cut "
            "short instead, their rows are a place out."
        )
    rows = np.argsort(sid, kind="stable")[places]
    return Aligned(without(sequences, skips), rows, tuple(warnings))


def _misfit(letters: int, rows: int, special_rows: tuple[int, ...]) -> str:
    fitting = " or ".join(f"{letters + extra:,}" for extra in special_rows)
    return f"It has {letters:,} letters and {rows:,} rows, not {fitting}."
