"""The table from each code to its most frequent k-mer."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from counterprobe.arrays import Integers

UNSEEN = -1


def plain_table(codes: Integers, kmers: Integers, vocabulary: int) -> Integers:
    """Each code's most frequent k-mer, the first of a tie, or `UNSEEN`."""
    table = np.full(vocabulary, UNSEEN)
    for code in range(vocabulary):
        found, counts = np.unique(kmers[codes == code], return_counts=True)
        if len(found):
            table[code] = found[counts.argmax()]
    return table


def fast_table(codes: Integers, kmers: Integers, vocabulary: int) -> Integers:
    """The same table from one sort, in memory that grows with the rows alone."""
    table = np.full(vocabulary, UNSEEN)
    bits = int(kmers.max(initial=0)).bit_length()
    # Sorting is twice as quick on 32-bit keys.
    keys: NDArray[Any] = codes.astype(np.int32 if vocabulary << bits < 1 << 31 else np.int64)
    keys <<= bits
    np.bitwise_or(keys, kmers, out=keys, casting="unsafe")
    keys.sort()

    # Where no k-mer repeats, the first one wins.
    starts = keys.searchsorted(np.arange(vocabulary + 1, dtype=keys.dtype) << bits)
    seen = starts[:-1] < starts[1:]
    last = (1 << bits) - 1
    table[seen] = keys[starts[:-1][seen]] & last

    # Shuffled codes seldom repeat a k-mer, so counting only the repeats saves most of the work.
    repeats = keys[1:][keys[1:] == keys[:-1]]
    if len(repeats):
        runs = _run_starts(repeats)
        pairs = repeats[runs].astype(np.int64)
        rank = np.diff(runs, append=len(repeats)) << bits | last - (pairs & last)
        owners = pairs >> bits
        firsts = _run_starts(owners)
        table[owners[firsts]] = last - (np.maximum.reduceat(rank, firsts) & last)
    return table


def _run_starts(values: Integers) -> Integers:
    return np.flatnonzero(np.concatenate([[True], values[1:] != values[:-1]]))


TABLES = {"fast": fast_table, "plain": plain_table}
