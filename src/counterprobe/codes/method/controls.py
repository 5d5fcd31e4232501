"""The controls: ways to move codes to other rows."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from counterprobe.arrays import Integers
from counterprobe.codes.data.alphabets import positions

_FRESH_SHUFFLES = 20
# Rows nearer than this have overlapping k-mers.
_SHORTEST_ROTATION = 32
# With fewer records to choose from, draws are so alike that their spread is too small.
_FEWEST_IN_A_POOL = 8
_RECORDS_IN_A_BLOCK = 16
_NEIGHBOURS = 4
CLOCK_DRAWS = 2


class Shuffler:
    """Uniform permutations that keep every row within its stratum."""

    def __init__(self, strata: Integers) -> None:
        self._order = np.argsort(strata, kind="stable")
        self._strata = strata[self._order] << 32

    def draws(self, values: Integers, count: int, rng: np.random.Generator) -> Iterator[Integers]:
        ordered = values[self._order]
        for _ in range(count):
            keys = self._strata | rng.integers(1 << 32, size=len(values), dtype=np.uint32)
            shuffled = np.empty_like(values)
            shuffled[self._order] = ordered[np.argsort(keys)]
            yield shuffled


def global_shuffles(codes: Integers, count: int, rng: np.random.Generator) -> Iterator[Integers]:
    """Uniform permutations of `codes`.

    Drawing one costs more than its table does, so later ones are rotations of an earlier one.
    Each is as uniform as that one, and sends every code to a row far from its earlier ones.
    """
    stride = len(codes) // count
    shuffled = codes
    for draw in range(count):
        fresh = draw < _FRESH_SHUFFLES or stride < _SHORTEST_ROTATION
        shuffled = rng.permutation(codes) if fresh else np.roll(shuffled, stride)
        yield shuffled


class Donors:
    """Gives each record another record's codes at the same times.

    Neighbouring rows are alike, and labels often keep their time, so single rows cannot be
    shuffled. Instead, records of one pool and of similar length form a block. A draw puts each
    block in a random circle, and at each time a record takes the code of the next one in the
    circle that lasts so long. Codes that know only the time therefore stay exactly as they are.
    """

    def __init__(self, lengths: Integers, pools: Integers, rng: np.random.Generator) -> None:
        self.blocks = _blocks(lengths, pools, rng)
        self._starts = np.cumsum(lengths) - lengths
        members = np.full((len(self.blocks), max(map(len, self.blocks)) + 1), -1)
        for row, block in zip(members, self.blocks, strict=True):
            row[: len(block)] = block
        ends = np.where(members < 0, 0, lengths[members])
        # From the end of one record of a block to that of the next, the same records are left.
        # Each such stretch of time is a row here, with −1 for the records that have ended.
        block, last = np.nonzero(ends[:, :-1] > ends[:, 1:])
        slots = np.arange(members.shape[1] - 1)
        self._left = np.where(slots <= last[:, None], members[block, :-1], -1)
        self._next = (slots + 1) % (last[:, None] + 1)
        firsts = self._starts[self._left] + ends[block, last + 1, None]
        present = np.flatnonzero(self._left >= 0)
        self._in_order = present[np.argsort(firsts.ravel()[present])]
        self._spans = (ends[block, last] - ends[block, last + 1])[self._in_order // len(slots)]

    def draws(self, values: Integers, count: int, rng: np.random.Generator) -> Iterator[Integers]:
        own, starts = np.arange(len(values)), self._starts[self._left].ravel()
        stretches = np.arange(0, self._left.size, self._left.shape[1])[:, None]
        following, shifts = (stretches + self._next).ravel(), np.empty_like(starts)
        for _ in range(count):
            turns = np.append(rng.random(len(self._starts)), np.inf)
            circle = (stretches + np.argsort(turns[self._left], axis=1)).ravel()
            shifts[circle] = starts[circle[following]] - starts[circle]
            rows = np.repeat(shifts[self._in_order], self._spans)
            rows += own
            yield values.take(rows, mode="wrap")


def pools_of(groups: Integers, fewest: int = _FEWEST_IN_A_POOL) -> Integers:
    """Each record's group, except that the small groups share one pool."""
    pools = np.where(np.bincount(groups)[groups] >= fewest, groups + 1, 0)
    return pools if (pools == 0).sum() >= fewest else np.where(pools, pools, pools.max())


def _blocks(lengths: Integers, pools: Integers, rng: np.random.Generator) -> list[Integers]:
    """Each block's records, longest first."""
    order = np.lexsort((rng.random(len(lengths)), -lengths, pools))
    return [
        block
        for pool in np.split(order, np.flatnonzero(np.diff(pools[order])) + 1)
        for block in np.array_split(pool, max(1, len(pool) // _RECORDS_IN_A_BLOCK))
    ]


class Clock:
    """Passes codes around small circles of rows that agree in their stratum and their reading.

    Codes that know only the reading keep their score, and so do any that know only where they
    are, if the label follows the reading. Rows without an equal join those nearest to them.
    """

    def __init__(self, strata: Integers, readings: Integers, turns: Integers) -> None:
        keys = strata << 21 | readings
        self._order = np.argsort(keys << 16 | turns).astype(np.int32)
        keys = keys[self._order]
        new = np.diff(keys, prepend=-1, append=-1) != 0
        alone = np.append(new[:-1] & new[1:], False)
        spaced = alone[1:] & (np.arange(len(keys)) % _NEIGHBOURS == 0)
        cuts = new[:-1] & (~alone[:-1] | spaced) | (np.diff(keys >> 21, prepend=-1) != 0)
        self._sizes = np.diff(np.flatnonzero(cuts), append=len(keys))

    def draws(self, values: Integers) -> Iterator[Integers]:
        sizes, place = np.repeat(self._sizes, self._sizes), positions(self._sizes)
        firsts, ordered = np.arange(len(values)) - place, values[self._order]
        for step in (1, -1):
            moved = np.empty_like(values)
            moved[self._order] = ordered[firsts + (place + step) % sizes]
            yield moved


def clocks_of(
    lengths: Integers, pools: Integers, letters: Integers | int, rng: np.random.Generator
) -> list[Clock]:
    """A clock for each way to say where a row is. Codes stay within their pool and their letter."""
    time, length, longest = positions(lengths), np.repeat(lengths, lengths), lengths.max()
    turns = np.repeat(rng.integers(1 << 16, size=len(lengths)), lengths)
    among = pd.Series(lengths).groupby(pools)
    rank, count = (among.rank("first") - 1).to_numpy(int), among.transform("size").to_numpy()
    alike = pools * len(pools) + rank * (count // _NEIGHBOURS) // count
    from_end = (longest - length + time) / longest
    ways = [
        (pools, time / longest),
        (pools, from_end),
        (pools, np.where(2 * time < length, time / longest, from_end)),
        (pools, time / length),
        (np.unique(alike, return_inverse=True)[1], time / length),
    ]
    return [
        Clock(np.repeat(own, lengths) * 32 + letters, (share * 2**21).astype(np.int64), turns)
        for own, share in ways
    ]
