"""One fold's held-out accuracy, and the same under each shuffle."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from counterprobe.arrays import Bools, Integers
from counterprobe.codes.kmers import Rows
from counterprobe.codes.limits import MOST_SHUFFLES, require_within
from counterprobe.codes.sequences import Sequences, rows_of
from counterprobe.codes.splits import Split, make_split
from counterprobe.codes.table import TABLES, UNSEEN
from counterprobe.errors import InputError
from counterprobe.stats import random_stream

_FRESH_SHUFFLES = 20
# Rows nearer than this have overlapping k-mers.
_SHORTEST_ROTATION = 32


@dataclass(frozen=True, eq=False)
class Trial:
    """All that the test needs except the codes."""

    rows: Rows
    split: Split
    k: int
    shuffles: int
    seed: int
    engine: str = "fast"

    def __post_init__(self) -> None:
        alphabet = self.rows.alphabet
        require_within(f"For {alphabet.name}, k", self.k, 1, alphabet.longest_k)
        require_within("shuffles", self.shuffles, 1, MOST_SHUFFLES)
        if self.engine not in TABLES:
            raise InputError(f"engine must be one of {', '.join(TABLES)}, not {self.engine!r}.")
        sides = self.per_row(self.split.fold)[self.rows.kmers(self.k) >= 0]
        for fold in range(self.split.folds):
            if (sides == fold).all() or not (sides == fold).any():
                raise InputError(
                    f"No sequence on one side of the split has {self.k} unambiguous letters in a "
                    "row. Use longer sequences or a smaller k."
                )

    def per_row(self, values: Integers) -> Integers:
        return np.repeat(values, self.rows.lengths)

    def shuffler(self, chosen: Bools) -> "Shuffler":
        """Permutes values of the `chosen` rows among those of one sequence and one letter."""
        strata = self.rows.sequence * (self.rows.alphabet.size + 1) + self.rows.letters + 1
        return Shuffler(strata[chosen])


def trial_of(
    sequences: Sequences,
    k: int | None,
    split: str,
    folds: int,
    shuffles: int,
    seed: int,
    engine: str,
) -> Trial:
    rows = rows_of(sequences)
    k = sequences.alphabet.default_k if k is None else k
    return Trial(rows, make_split(sequences, rows, split, folds, seed), k, shuffles, seed, engine)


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


class Fold:
    """The rows that have a k-mer, split into training and held-out ones."""

    def __init__(self, trial: Trial, number: int) -> None:
        self.trial, self.number = trial, number
        kmers = trial.rows.kmers(trial.k)
        self.targeted = kmers >= 0
        self.kmers = kmers[self.targeted]
        held_out = (trial.per_row(trial.split.fold) == number)[self.targeted]
        self.train, self.test = np.flatnonzero(~held_out), np.flatnonzero(held_out)
        self._train_kmers, self._test_kmers = self.kmers[self.train], self.kmers[self.test]
        groups = trial.per_row(trial.split.group)[self.targeted][self.test]
        present, self._group = np.unique(groups, return_inverse=True)
        self.groups = np.array(trial.split.names, dtype=object)[present]

    def table(self, train_codes: Integers, vocabulary: int) -> Integers:
        return TABLES[self.trial.engine](train_codes, self._train_kmers, vocabulary)

    def score(self, codes: Integers) -> dict[str, pd.DataFrame]:
        """The tables `groups` and `controls`, from one code per row of the trial."""
        codes, vocabulary = compact(codes[self.targeted])
        guesses = self._guesses(codes, vocabulary)
        commonest = self.table(np.zeros(len(self.train), dtype=np.int64), 1)
        groups = {
            "fold": self.number,
            "group": self.groups,
            "rows": np.bincount(self._group),
            "hits": self._count(guesses == self._test_kmers),
            "covered": self._count(guesses != UNSEEN),
            "constant_hits": self._count(commonest == self._test_kmers),
        }
        shuffles, seed = self.trial.shuffles, self.trial.seed
        rng = random_stream(seed, "shuffle", self.number)
        # Folds share their real codes, so they must share the shuffled ones to vary as much.
        within = self.trial.shuffler(self.targeted).draws(
            codes, shuffles, random_stream(seed, "transfer")
        )
        train, test = codes[self.train], codes[self.test]
        controls = [
            self._count(self.table(shuffled, vocabulary)[test] == self._test_kmers)
            for shuffled in global_shuffles(train, shuffles, rng)
        ] + [
            self._count(self._guesses(shuffled, vocabulary) == self._test_kmers)
            for shuffled in within
        ]
        return {
            "groups": pd.DataFrame(groups),
            "controls": pd.DataFrame(
                {
                    "fold": self.number,
                    "group": np.tile(self.groups, 2 * shuffles),
                    "control": np.repeat(["shuffle", "transfer"], shuffles * len(self.groups)),
                    "draw": np.tile(np.repeat(np.arange(shuffles), len(self.groups)), 2),
                    "hits": np.concatenate(controls),
                }
            ),
        }

    def as_control(self, codes: Integers, draw: int) -> pd.DataFrame:
        """An untrained twin's hits, as rows of the table `controls`."""
        hits = self.hits(codes[self.targeted])
        about = {"fold": self.number, "group": self.groups, "control": "pretraining"}
        return pd.DataFrame(about | {"draw": draw, "hits": hits})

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
