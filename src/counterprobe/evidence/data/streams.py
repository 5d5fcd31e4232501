"""Telling a sample's data from its padding, and putting its rows on a clock."""

from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache

import numpy as np

from counterprobe.arrays import Array, Bools, Floats
from counterprobe.evidence.data.columns import Block, Entry
from counterprobe.evidence.data.samples import Stream, as_float32
from counterprobe.inputs.npz import paged_in

_AXES = "Correct the length, or put time before the features."


def padded_in_front(block: Block, name: str) -> bool:
    """Whether the stated lengths count from the last row, as after Keras's `pad_sequences`."""
    # In a file of one sample, an empty first row and a short length could be chance.
    if block.name or name not in block.columns or f"{name}_lengths" not in block.columns:
        return False
    in_front = False
    for index, rows in enumerate(map(_as_rows, block.columns[name])):
        length = _stated_length(Entry(block, index), name, len(rows))
        if length and length < len(rows):
            first, last = _extent(_filled(rows))
            if last and (first < len(rows) - length or last < len(rows)):
                return False
            in_front |= last > 0
    return in_front


def read_streams(
    entry: Entry, names: Sequence[str], in_front: Collection[str]
) -> dict[str, Stream]:
    """For those of `names` that the block holds. `in_front` are those `padded_in_front`."""
    columns = entry.block.columns
    arrays = {name: _as_rows(columns[name][entry.index]) for name in names if name in columns}
    filled = {name: _filled(rows) for name, rows in arrays.items()}
    return {name: _stream(entry, name, arrays[name], filled, name in in_front) for name in arrays}


def _stream(
    entry: Entry, name: str, rows: Array, filled: Mapping[str, Bools], in_front: bool
) -> Stream:
    layout, length = entry.block.layout, _stated_length(entry, name, len(rows))
    first, last = _extent(filled[name])
    # Streams of one length are aligned row by row, and must stay so when they are binned.
    aligned = all(len(other) == len(rows) for other in filled.values())
    start, lengthened = 0, False
    if length is not None and in_front:
        start, stop = len(rows) - length, len(rows)
    elif length is not None and (layout == "arrays" or name == "text"):
        stop = length
    elif layout == "mmsa":
        lengthened = length is not None and last > length
        if length is None and aligned:
            length = _stated_length(entry, "text", len(rows))
        stop = max(length or 0, last)
    else:
        start, stop = _extent(np.any(list(filled.values()), 0)) if aligned else (first, last)
    with paged_in(rows):
        finite = np.isfinite(as_float32(rows))
    position = np.arange(len(rows))
    observed = (position >= start) & (position < stop) & finite.any(axis=1)
    if layout != "arrays":
        # These layouts write zeros wherever a row could not be measured.
        observed &= filled[name]
    elif length is None:
        observed &= (position >= first) & (position < last)
    missing = int(np.count_nonzero(~(finite if length is None else finite[start:stop])))
    if f"{name}_rate" in entry.block.columns:
        start = 0
    times, spans = _times(entry, name, observed), _spans(entry, name)
    return Stream(rows, observed, start, stop, times, spans, missing, lengthened)


def _as_rows(values: Array) -> Array:
    return values.reshape(len(values), -1) if values.ndim > 1 else values[None]


def _filled(rows: Array) -> Bools:
    """Neither 0 nor NaN, which both serve as padding."""
    with paged_in(rows):
        return np.asarray(((rows > 0) | (rows < 0)).any(axis=1))


def _extent(filled: Bools) -> tuple[int, int]:
    found = np.flatnonzero(filled)
    return (int(found[0]), int(found[-1]) + 1) if len(found) else (0, 0)


def _stated_length(entry: Entry, name: str, rows: int) -> int | None:
    key = f"{name}_lengths"
    if (length := entry.numbers(key)) is not None:
        if length.size != 1 or not length >= 0 or length != np.round(length):
            raise entry.error(f"{key} is {length}. Give one whole number of rows.")
        # MMSA records the length from before it cut long recordings.
        if length > rows and entry.block.layout == "arrays":
            raise entry.error(f"{key} is {length}, but {name} has {rows} rows. {_AXES}")
        return int(min(length.item(), rows))
    if name != "text" or (tokens := entry.numbers("text_bert")) is None:
        return None
    if tokens.ndim != 2 or len(tokens) != 3:
        raise entry.error(f"text_bert is {tokens.shape}. Give ids, mask and segment.")
    return _extent(tokens[1] != 0)[1] if tokens.shape[1] == rows else None


def _times(entry: Entry, name: str, observed: Bools) -> Floats | None:
    rows, key = len(observed), f"{name}_times"
    if (times := entry.numbers(key)) is not None:
        if times.shape not in ((rows,), (rows, 2)):
            raise entry.error(
                f"{key} has shape {times.shape}. Give a start, or a start and an end, for each "
                f"of the {rows} rows."
            )
        if np.isnan(times).all():
            return None
        if times.ndim == 1:
            times = _with_ends(times, observed)
        starts, ends = times[observed].T
        if not np.isfinite([starts, ends]).all() or (ends < starts).any():
            raise entry.error(f"{key} is not finite or runs backwards. Correct it.")
        return times
    if (rate := entry.numbers(f"{name}_rate")) is None:
        return None
    if rate.size != 1 or not 0 < rate < np.inf:
        raise entry.error(f"{name}_rate is {rate}. Give the rows per second, above 0.")
    return _regular_times(rows, rate.item())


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
    ends = starts + (np.median(steps) if len(steps) else 0.0)
    ends[seen[:-1]] = np.minimum(ends[seen[:-1]], starts[seen[1:]])
    return np.stack([starts, ends], axis=1)


def _spans(entry: Entry, name: str) -> Floats | None:
    if (spans := entry.numbers(f"{name}_spans")) is None:
        return None
    spans = np.atleast_2d(spans)
    if spans.shape[1:] != (2,) or (spans[:, 1] < spans[:, 0]).any():
        raise entry.error(f"{name}_spans must hold pairs of start and end, or NaN for unknown.")
    return spans[np.isfinite(spans).all(axis=1)]
