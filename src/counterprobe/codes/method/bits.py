"""What a code tells about a label or a nearby letter, in bits on held-out rows."""

import itertools
from collections.abc import Iterable, Iterator

import numpy as np
import pandas as pd

from counterprobe.arrays import Bools, Floats, Integers
from counterprobe.codes.data.sequences import Label
from counterprobe.codes.method.controls import CLOCK_DRAWS, Donors, pools_of
from counterprobe.codes.method.design import Design, Groups
from counterprobe.codes.method.scoring import fast_table
from counterprobe.codes.tables import LETTER, Frames, entropy
from counterprobe.stats import random_stream

_MOST_SHUFFLES = 10
_DRAWS_DESCRIBED = 5
_CODES_SHOWN = 60
_PRIOR_ROWS = 4.0 ** np.arange(-1, 9)
# Sums of multiples of this are exact, so a shuffle that changes nothing changes no digit.
_GRAIN = 2.0**-20
# The sides of the split: two halves of the training groups, then these.
HELD_OUT, _UNKNOWN = 2, 3
_CELLS_ALWAYS_HELD = 1 << 16


class Bits:
    """One fold's codes and their controls, to be held against any class that a row has."""

    def __init__(self, design: Design, fold: int, codes: Integers) -> None:
        self._design, self._fold, self._side = design, fold, sides(design, fold)
        self._used, codes = np.unique(codes, return_inverse=True)
        # Moving the codes is the slow step, and narrow numbers stay in the cache.
        self._codes: Integers = codes.astype(np.min_scalar_type(len(self._used)))
        if design.k:
            # These few draws serve every offset and label.
            count, rng = min(design.shuffles, _MOST_SHUFFLES), random_stream(design.seed, "bits")
            self._shuffled = list(design.shuffler(slice(None)).draws(self._codes, count, rng))

    def about_letters(self) -> Iterator[Frames]:
        """The frames `bits` and `letter_position_bits`, for the letter at each offset to ±k."""
        rows, k = self._design.rows, self._design.k
        placed = [draw for clock in self._design.clocks for draw in clock.draws(self._codes)]
        for offset in range(-k, k + 1):
            if table := self._table(rows.letters_at(offset)):
                frames = self._sums(table, bits=self._shuffled, letter_position_bits=placed)
                yield {
                    name: own.assign(label=LETTER, offset=offset) for name, own in frames.items()
                }

    def about_labels(self, *, explain: bool) -> Iterator[Frames]:
        """The frames `bits`, `position_bits` and `purity`, and those that only `explain`."""
        for name, label in self._design.labels.items():
            if table := self._table(label.values):
                frames = self._sums(table, bits=self._controls(), position_bits=self._placed())
                frames["bits"]["offset"] = 0
                frames |= self._described(label, table, explain)
                yield {kind: frame.assign(label=name) for kind, frame in frames.items()}

    def _controls(self) -> Iterator[Integers]:
        """The same draws at each call, and in every fold."""
        design, rng = self._design, random_stream(self._design.seed, "donors")
        if design.k:
            return iter(self._shuffled)
        donors = Donors(design.rows.lengths, pools_of(design.split.speakers), rng)
        return donors.draws(self._codes, design.shuffles, rng)

    def _placed(self) -> Iterator[Integers]:
        """The draws of each control that keeps where a code is."""
        design, rng = self._design, random_stream(self._design.seed, "speakers")
        for clock in (*design.clocks, *design.bare_clocks):
            yield from clock.draws(self._codes)
        if not design.k:
            # Small groups share a pool in the main control, which a speaker's trait would beat.
            donors = Donors(design.rows.lengths, pools_of(design.split.speakers, 2), rng)
            yield from donors.draws(self._codes, CLOCK_DRAWS, rng)

    def _table(self, values: Integers) -> "LabelTable | None":
        side = np.where(values < 0, _UNKNOWN, self._side)
        is_scorable = (side == HELD_OUT).any() and (side < HELD_OUT).any()
        return LabelTable(values, side, len(self._used)) if is_scorable else None

    def _sums(self, table: "LabelTable", **controls: Iterable[Integers]) -> Frames:
        """For each control, each group's bits with the real codes (draw −1) and with its draws."""
        groups, frames = Groups(self._design, table.test), {}
        for name, draws in controls.items():
            bits = map(table.held_out_bits, itertools.chain([self._codes], draws))
            frames[name] = groups.sums("bits", bits, first=-1)
        return frames

    def _described(self, label: Label, table: "LabelTable", explain: bool) -> Frames:
        known, values = label.values >= 0, label.values.astype(np.int64)
        test, train = known & (self._side == HELD_OUT), known & (self._side != HELD_OUT)
        versions = [self._codes, *itertools.islice(self._controls(), _DRAWS_DESCRIBED)]
        meanings = [fast_table(codes[train], values[train], len(self._used)) for codes in versions]
        scores = pd.DataFrame(
            purity_and_pnmi(codes[test], values[test])
            | {"accuracy": (meant[codes[test]] == values[test]).mean()}
            for codes, meant in zip(versions, meanings, strict=True)
        )
        row = {"fold": self._fold, "rows": test.sum()}
        row["entropy"] = entropy(np.bincount(values[test]))
        row |= {**scores.iloc[0], **scores.iloc[1:].mean().add_prefix("control_")}
        frames = {"purity": pd.DataFrame([row])}
        if explain:
            bits, control = map(table.held_out_bits, versions[:2])
            rows = pd.DataFrame({"rows": 1, "bits": bits, "control_bits": control})
            sums = rows.groupby(values[test]).sum()
            frames["classes"] = sums.assign(**{"class": [label.classes[n] for n in sums.index]})
        if explain and self._fold == 0:
            uses = np.bincount(self._codes[train])
            commonest = np.argsort(-uses, kind="stable")[: min(_CODES_SHOWN, (uses > 0).sum())]
            pairs = [
                self._pairs(label, versions[n], meanings[n], test & np.isin(versions[n], commonest))
                for n in (0, 1)
            ]
            by_source = pd.concat(pairs, keys=["codes", "control"], names=["source"])
            frames["label_codes"] = by_source.reset_index("source")
        return frames

    def _pairs(self, label: Label, codes: Integers, meant: Integers, rows: Bools) -> pd.DataFrame:
        """How many of the `rows` have each class under each code."""
        count, names = len(label.classes), np.array([*label.classes, ""], dtype=object)
        cells = codes[rows].astype(np.int64) * count + label.values[rows]
        cells, sizes = np.unique(cells, return_counts=True)
        code, value = np.divmod(cells, count)
        about = {"code": self._used[code], "training_class": names[meant[code]]}
        return pd.DataFrame(about | {"class": names[value], "rows": sizes})


def sides(design: Design, fold: int) -> Integers:
    """Each row's side. Two halves of the training groups choose the smoothing for each other."""
    split = design.split
    trained = np.unique(split.group[split.fold != fold])
    half = np.zeros(len(split.names), dtype=np.int64)
    half[trained] = random_stream(design.seed, "halves").permutation(len(trained)) % 2
    return design.per_row(np.where(split.fold == fold, HELD_OUT, half[split.group]))


class LabelTable:
    """Counts of each class under each code, made again for any codes on the same rows."""

    def __init__(self, values: Integers, side: Integers, vocabulary: int) -> None:
        self._classes, self._vocabulary = int(values.max()) + 1, vocabulary
        self.test = np.flatnonzero(side == HELD_OUT)
        self._side, self._cells = side, self._classes * vocabulary
        self._keys = values.clip(0).astype(np.int64) * vocabulary
        # A table with more cells than there are rows is mostly empty, and may not fit in memory.
        self._dense = self._cells <= max(len(values), _CELLS_ALWAYS_HELD)
        if self._dense:
            self._keys += side * self._cells
            self._pairs = np.divmod(np.arange(self._cells), vocabulary)

    def counts(self, codes: Integers) -> tuple[Integers, Integers, Integers, Integers]:
        """Each cell's class and code, halves × cells of rows, and each held-out row's cell."""
        keys, cells = self._keys + codes, self._cells
        if self._dense:
            value, code = self._pairs
        else:
            pairs, keys = np.unique(keys, return_inverse=True)
            (value, code), cells = np.divmod(pairs, self._vocabulary), len(pairs)
            keys += self._side * cells
        halves = np.bincount(keys, minlength=3 * cells)[: HELD_OUT * cells].reshape(-1, cells)
        return value, code, halves, keys[self.test] - HELD_OUT * cells

    def held_out_bits(self, codes: Integers) -> Floats:
        """log2 of p(class | code) ÷ p(class) for each held-out row, learnt on the training rows.

        Counts are shrunk towards p(class), or else a large vocabulary would lose bits on new data
        merely by being large.
        """
        value, code, halves, held_out = self.counts(codes)
        counts = halves.sum(axis=0)
        share = (np.bincount(value, counts, self._classes) + 1) / (counts.sum() + self._classes)
        totals = [np.bincount(code, half, self._vocabulary) for half in halves]
        fit = np.zeros(len(_PRIOR_ROWS))
        for learnt, judged in ((0, 1), (1, 0)):
            seen = np.flatnonzero(halves[judged])
            rows, own, usual = halves[judged, seen] * 1.0, halves[learnt, seen], share[value[seen]]
            total, priors = totals[learnt][code[seen]], _PRIOR_ROWS[:, None]
            fit += (np.log((own + priors * usual) / (total + priors)) * rows).sum(axis=1)
        prior = _PRIOR_ROWS[fit.argmax()]
        gains = np.log2((counts / share[value] + prior) / ((totals[0] + totals[1])[code] + prior))
        return (np.round(gains / _GRAIN) * _GRAIN)[held_out]


def purity_and_pnmi(codes: Integers, values: Integers) -> dict[str, float]:
    """As HuBERT's paper defines them (Hsu et al. 2021), on these rows alone.

    Purity is the share of rows whose class is the commonest under their code. PNMI is the mutual
    information of code and class, divided by the entropy of the class.
    """
    classes = int(values.max()) + 1
    pairs, rows = np.unique(codes.astype(np.int64) * classes + values, return_counts=True)
    firsts = np.flatnonzero(np.diff(pairs // classes, prepend=-1))
    uncertainty = entropy(np.bincount(values))
    left = entropy(rows) - entropy(np.add.reduceat(rows, firsts))
    purity = np.maximum.reduceat(rows, firsts).sum() / len(values)
    return {"purity": purity, "pnmi": np.clip(1 - left / uncertainty, 0, 1) if uncertainty else 1.0}
