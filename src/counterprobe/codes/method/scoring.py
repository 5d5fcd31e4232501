"""The table from codes to k-mers, its held-out accuracy, and the same under each shuffle."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from counterprobe.arrays import Array, Bools, Integers
from counterprobe.codes.data.alphabets import NO_LETTERS, Rows
from counterprobe.codes.data.sequences import Label, Sequences, rows_of
from counterprobe.codes.method.controls import Clock, Shuffler, clocks_of, global_shuffles, pools_of
from counterprobe.codes.method.splits import Split, make_split
from counterprobe.codes.tables import ONE_SIDED
from counterprobe.errors import InputError
from counterprobe.options import require_within
from counterprobe.stats import random_stream

UNSEEN = -1


@dataclass(frozen=True, eq=False)
class Design:
    """All that the test needs except the codes."""

    rows: Rows
    split: Split
    k: int
    """0 where the records have no letters."""
    shuffles: int
    seed: int
    engine: str = "fast"
    ids: Sequence[str] = ()

    def __post_init__(self) -> None:
        alphabet = self.rows.alphabet
        if alphabet == NO_LETTERS:
            if self.k:
                raise InputError("--k is for sequences, and these records have none. Leave it out.")
            return
        require_within(f"For {alphabet.name}, k", self.k, 1, alphabet.longest_k)
        sides = self.per_row(self.split.fold)[self.rows.kmers(self.k) >= 0]
        for fold in range(self.split.folds):
            if (sides == fold).all() or not (sides == fold).any():
                raise InputError(
                    f"No sequence on one side of the split has {self.k} unambiguous letters in a "
                    "row. Use longer sequences or a smaller k."
                )

    def per_row(self, values: Integers) -> Integers:
        return np.repeat(values, self.rows.lengths)

    def held_out(self, fold: int) -> Bools:
        return self.per_row(self.split.fold) == fold

    def shuffler(self, chosen: Bools) -> Shuffler:
        """Permutes values of the `chosen` rows among those of one sequence and one letter."""
        strata = self.rows.sequence * (self.rows.alphabet.size + 1) + self.rows.letters + 1
        return Shuffler(strata[chosen])

    @property
    def speakers(self) -> Integers:
        """The groups within which records without letters exchange their codes."""
        split = self.split
        return split.named if split.unit == "record" and split.named is not None else split.group

    @property
    def directions(self) -> Sequence[bool]:
        """Whether the k-mer lies behind its row, as it does for a causal model."""
        return (False, True) if self.k > 1 else (False,)

    @cached_property
    def clocks(self) -> list[Clock]:
        return self._clocks(self.rows.letters + 1 if self.k else 0)

    @cached_property
    def bare_clocks(self) -> list[Clock]:
        """Without regard to the letter, a row finds an exact equal even in little data."""
        return self._clocks(0) if self.k else []

    def _clocks(self, letters: Any) -> list[Clock]:
        # Homologues agree in far more than position, so a pool has one member of each family.
        members = pd.Series(self.split.group).groupby(self.split.group).cumcount().to_numpy()
        pools = members if self.k else pools_of(self.speakers)
        return clocks_of(self.rows.lengths, pools, letters, random_stream(self.seed, "clocks"))


def design_of(
    sequences: Sequences,
    k: int | None,
    split: str,
    folds: int | None,
    shuffles: int,
    seed: int,
    engine: str,
) -> Design:
    rows = rows_of(sequences)
    k = sequences.alphabet.default_k if k is None else k
    parts, ids = make_split(sequences, rows, split, folds, seed), [e.id for e in sequences.entries]
    return Design(rows, parts, k, shuffles, seed, engine, ids)


def require_scorable(design: Design, labels: Mapping[str, Label]) -> None:
    """Where labels are all that there is to find, each needs rows on both sides of a fold."""
    folds = design.per_row(design.split.fold)
    for name, label in () if design.k else labels.items():
        sides = np.unique(folds[label.values >= 0])
        if len(sides) < 2:
            raise InputError(ONE_SIDED.format(name))


class Fold:
    """The rows that have a k-mer, split into training and held-out ones."""

    def __init__(self, design: Design, number: int, backwards: bool = False) -> None:
        self.design, self.number, self.backwards = design, number, backwards
        kmers = np.roll(design.rows.kmers(design.k), (design.k - 1) * backwards)
        self.targeted = kmers >= 0
        self.kmers = kmers[self.targeted]
        held_out = design.held_out(number)[self.targeted]
        self.train, self.test = np.flatnonzero(~held_out), np.flatnonzero(held_out)
        self._train_kmers, self._test_kmers = self.kmers[self.train], self.kmers[self.test]
        groups = design.per_row(design.split.group)[self.targeted][self.test]
        present, self._group = np.unique(groups, return_inverse=True)
        self.groups = np.array(design.split.names, dtype=object)[present]
        self.rows = np.bincount(self._group)

    def table(self, train_codes: Integers, vocabulary: int) -> Integers:
        return TABLES[self.design.engine](train_codes, self._train_kmers, vocabulary)

    def score(self, codes: Integers) -> dict[str, pd.DataFrame]:
        """The tables `groups` and `controls`, from one code per row of the design."""
        every, vocabulary = compact(codes)
        codes = every[self.targeted]
        guesses = self._guesses(codes, vocabulary)
        commonest = self.table(np.zeros(len(self.train), dtype=np.int64), 1)
        groups = {
            "fold": self.number,
            "group": self.groups,
            "rows": self.rows,
            "hits": self._count(guesses == self._test_kmers),
            "covered": self._count(guesses != UNSEEN),
            "constant_hits": self._count(commonest == self._test_kmers),
        }
        shuffles, seed = self.design.shuffles, self.design.seed
        rng = random_stream(seed, "shuffle", self.number)
        # Folds share their real codes, so they must share the shuffled ones to vary as much.
        within = self.design.shuffler(self.targeted).draws(
            codes, shuffles, random_stream(seed, "transfer")
        )
        train, test = codes[self.train], codes[self.test]
        noise = global_shuffles(train, shuffles, rng)
        placed = (own[self.targeted] for each in self.design.clocks for own in each.draws(every))
        controls = [
            self.as_control("shuffle", (self.table(own, vocabulary)[test] for own in noise)),
            self.as_control("transfer", (self._guesses(own, vocabulary) for own in within)),
            self.as_control("position", (self._guesses(own, vocabulary) for own in placed)),
        ]
        return {"groups": pd.DataFrame(groups), "controls": pd.concat(controls, ignore_index=True)}

    def as_control(self, name: str, guesses: Iterator[Integers]) -> pd.DataFrame:
        """Rows of the table `controls`, from each draw's guesses at the held-out k-mers."""
        hits = [self._count(own == self._test_kmers) for own in guesses]
        about = {"fold": self.number, "group": np.tile(self.groups, len(hits)), "control": name}
        draws = np.repeat(np.arange(len(hits)), len(self.groups))
        return pd.DataFrame(about | {"draw": draws, "hits": np.concatenate(hits)})

    def untrained(self, codes: Integers, draw: int) -> pd.DataFrame:
        guesses = self._guesses(*compact(codes[self.targeted]))
        return self.as_control("pretraining", iter([guesses])).assign(draw=draw)

    def hits(self, codes: Integers) -> Integers:
        """Each group's hits, from one code per row that has a k-mer."""
        return self._count(self._guesses(*compact(codes)) == self._test_kmers)

    def _guesses(self, codes: Integers, vocabulary: int) -> Integers:
        return self.table(codes[self.train], vocabulary)[codes[self.test]]

    def _count(self, chosen: Bools) -> Integers:
        return np.bincount(self._group[chosen], minlength=len(self.groups))


def compact(codes: Integers) -> tuple[Integers, int]:
    """The codes in use numbered from 0, and their count, so that unused ones cost nothing."""
    used, numbers = np.unique(codes, return_inverse=True)
    return numbers, len(used)


def combined(codebooks: Integers) -> Integers:
    """One code for each distinct row of rows × codebooks. A single codebook keeps its numbers."""
    codes: Integers = codebooks[:, 0].astype(np.int64)
    for column in codebooks.T[1:]:
        codes = compact(codes * (int(column.max()) + 1) + column)[0]
    return codes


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
    keys: Array = codes.astype(np.int32 if vocabulary << bits < 1 << 31 else np.int64)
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
