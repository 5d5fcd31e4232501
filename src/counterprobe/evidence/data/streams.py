"""Telling a sample's data from its padding, and putting its rows on a clock."""

from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from counterprobe.arrays import Array, Bools, Floats
from counterprobe.errors import InputError
from counterprobe.evidence.data.columns import Block
from counterprobe.evidence.data.samples import Stream, as_float32
from counterprobe.inputs.npz import paged_in

_AXES = "Correct the length, or put time before the features."


def padded_in_front(block: Block, name: str) -> bool:
    """Whether the stated lengths count from the last row, as after Keras's `pad_sequences`."""
    if name not in block.columns or f"{name}_lengths" not in block.columns:
        return False
    found = False
    for index, values in enumerate(block.columns[name]):
        rows = _as_rows(values)
        length = _stated_length(block, index, name, len(rows))
        if length and (padding := len(rows) - length):
            with paged_in(rows):
                first, last = _extent(_filled(rows))
            if last and (first < padding or last < len(rows)):
                return False
            found |= last > 0
    return found


def read_streams(
    block: Block, index: int, names: Sequence[str], in_front: Collection[str]
) -> dict[str, Stream]:
    """One sample's streams, for those of `names` that the block holds.

    `in_front` are those that are `padded_in_front`.
    """
    rows = {name: _as_rows(block.columns[name][index]) for name in names if name in block.columns}
    with paged_in(*rows.values()):
        return _streams(block, index, rows, in_front)


def _filled(rows: Array) -> Any:
    """Neither 0 nor NaN, which both serve as padding."""
    return np.any((rows > 0) | (rows < 0), axis=1)


def _streams(
    block: Block, index: int, rows: Mapping[str, Array], in_front: Collection[str]
) -> dict[str, Stream]:
    filled = {name: _filled(values) for name, values in rows.items()}
    # Streams of one length are aligned row by row, and must stay so when they are binned.
    aligned = len({len(values) for values in rows.values()}) == 1
    streams = {}
    for name, values in rows.items():
        length = _stated_length(block, index, name, len(values))
        first, last = _extent(filled[name])
        start, lengthened = 0, False
        if length is not None and name in in_front:
            start, stop = len(values) - length, len(values)
        elif length is not None and (block.layout == "arrays" or name == "text"):
            stop = length
        elif block.layout == "mmsa":
            lengthened = length is not None and last > length
            if length is None and aligned:
                length = _stated_length(block, index, "text", len(values))
            stop = max(length or 0, last)
        else:
            start, stop = _extent(np.any(list(filled.values()), 0)) if aligned else (first, last)
        position = np.arange(len(values))
        observed = (position >= start) & (position < stop)
        if block.layout != "arrays":
            # These layouts write zeros wherever a row could not be measured.
            observed &= filled[name]
        elif length is None:
            observed &= (position >= first) & (position < last)
        finite = np.isfinite(as_float32(values))
        observed &= finite.any(axis=1)
        times = _times(block, index, name, observed)
        missing = int(np.count_nonzero(~(finite if length is None else finite[start:stop])))
        if f"{name}_rate" in block.columns:
            start = 0
        spans = _spans(block, index, name)
        streams[name] = Stream(values, observed, start, stop, times, spans, missing, lengthened)
    return streams


def _as_rows(values: Array) -> Array:
    return values.reshape(len(values), -1) if values.ndim > 1 else values[None]


def _extent(filled: Bools) -> tuple[int, int]:
    found = np.flatnonzero(filled)
    return (int(found[0]), int(found[-1]) + 1) if len(found) else (0, 0)


def numbers(block: Block, index: int, key: str) -> Floats:
    """A sample's entry in a numeric column. A single number serves every sample."""
    column = block.columns[key]
    try:
        return np.asarray(column.reshape(()) if column.size == 1 else column[index], dtype=float)
    except (TypeError, ValueError):
        raise fault(block, index, f"{key} is not a number. Store it as numbers.") from None


def fault(block: Block, index: int, message: str) -> InputError:
    return InputError(f"{block.place}{'' if block.name else f', sample {index}'}: {message}")


def _stated_length(block: Block, index: int, name: str, rows: int) -> int | None:
    key = f"{name}_lengths"
    if key in block.columns:
        length = numbers(block, index, key)
        if length.size != 1 or not length >= 0 or length != np.round(length):
            raise fault(block, index, f"{key} is {length}. Give one whole number of rows.")
        # MMSA records the length from before it cut long recordings.
        if length > rows and block.layout == "arrays":
            raise fault(block, index, f"{key} is {length}, but {name} has {rows} rows. {_AXES}")
        return int(min(length.item(), rows))
    if name == "text" and "text_bert" in block.columns:
        tokens = numbers(block, index, "text_bert")
        if tokens.ndim != 2 or len(tokens) != 3:
            raise fault(block, index, f"text_bert is {tokens.shape}. Give ids, mask and segment.")
        if tokens.shape[1] == rows:
            return _extent(tokens[1] != 0)[1]
    return None


def _times(block: Block, index: int, name: str, observed: Bools) -> Floats | None:
    rows = len(observed)
    if (key := f"{name}_times") in block.columns:
        times = numbers(block, index, key)
        if times.shape not in ((rows,), (rows, 2)):
            raise fault(
                block,
                index,
                f"{key} has shape {times.shape}. Give a start, or a start and an end, for each "
                f"of the {rows} rows.",
            )
        if np.isnan(times).all():
            return None
        if times.ndim == 1:
            times = _with_ends(times, observed)
        starts, ends = times[observed].T
        if not np.isfinite([starts, ends]).all() or (ends < starts).any():
            raise fault(block, index, f"{key} is not finite or runs backwards. Correct it.")
        return times
    if (key := f"{name}_rate") in block.columns:
        rate = numbers(block, index, key)
        if rate.size != 1 or not 0 < rate < np.inf:
            raise fault(block, index, f"{key} is {rate}. Give the rows per second, above 0.")
        return _regular_times(rows, rate.item())
    return None


@lru_cache(16)
def _regular_times(rows: int, rate: float) -> Floats:
    """Samples of one rate share these, which would otherwise grow with the data set."""
    times = (np.arange(rows)[:, None] + np.arange(2)) / rate
    times.flags.writeable = False
    return times


def _with_ends(starts: Floats, observed: Bools) -> Floats:
    """A row lasts until the next one starts, but no longer than the typical row."""
    seen = np.flatnonzero(observed)
    steps = np.diff(starts[seen]) / np.diff(seen)
    typical = np.median(steps) if len(steps) else 0.0
    ends = starts + typical
    ends[seen[:-1]] = np.minimum(ends[seen[:-1]], starts[seen[1:]])
    return np.stack([starts, ends], axis=1)


def _spans(block: Block, index: int, name: str) -> Floats | None:
    if (key := f"{name}_spans") not in block.columns:
        return None
    spans = np.atleast_2d(numbers(block, index, key))
    if spans.shape[1:] != (2,) or (spans[:, 1] < spans[:, 0]).any():
        raise fault(block, index, f"{key} must hold pairs of start and end, or NaN for unknown.")
    return spans[np.isfinite(spans).all(axis=1)]
