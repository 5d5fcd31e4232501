"""What a code tells about a label or a nearby letter, in bits on held-out rows."""

import itertools
from collections.abc import Iterable, Iterator, Mapping

import numpy as np
import pandas as pd
from scipy.special import entr

from counterprobe.arrays import Bools, Floats, Integers
from counterprobe.codes.data.sequences import Label
from counterprobe.codes.method.controls import CLOCK_DRAWS, Donors, Shuffler, pools_of
from counterprobe.codes.method.scoring import Design, compact, fast_table
from counterprobe.codes.tables import LETTER, Frames, joined
from counterprobe.stats import random_stream

_MOST_SHUFFLES = 10
_DRAWS_DESCRIBED = 5
_CODES_KEPT = 1 << 25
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
        self._design, self._fold, self._given = design, fold, codes
        codes, self._vocabulary = compact(codes)
        # Moving the codes is the slow step, and narrow numbers stay in the cache.
        self._codes: Integers = codes.astype(np.uint16 if self._vocabulary <= 1 << 16 else np.int32)
        self._side = sides(design, fold)
        self._count = min(design.shuffles, _MOST_SHUFFLES) if design.k else design.shuffles
        # Letters need the draws at every offset. Without them, a long input draws again.
        kept = self._count if design.k else min(20, _CODES_KEPT // len(codes))
        self._kept = list(itertools.islice(self._controls(), kept))

    def about_letters(self) -> Frames:
        """The frames `bits` and `letter_position_bits`, for the letter at each offset to ±k."""
        rows, k, parts = self._design.rows, self._design.k, []
        clocks = (draw for clock in self._design.clocks for draw in clock.draws(self._codes))
        versions = {"bits": [*self._versions()], "letter_position_bits": [self._codes, *clocks]}
        for offset in range(-k, k + 1):
            if table := self._table(rows.letters_at(offset)):
                sums = {name: self._sums(table, own) for name, own in versions.items()}
                parts.append({n: s.assign(label=LETTER, offset=offset) for n, s in sums.items()})
        return joined(parts)

    def about_labels(self, labels: Mapping[str, Label], *, explain: bool) -> Frames:
        """The frames `bits`, `position_bits`, `purity`, and those that only `explain`."""
        parts = []
        for name, label in labels.items():
            if table := self._table(label.values):
                frames = self._described(label, table, explain) | {
                    "bits": self._sums(table, self._versions()).assign(offset=0),
                    "position_bits": self._sums(table, self._placed()),
                }
                parts.append({kind: frame.assign(label=name) for kind, frame in frames.items()})
        return joined(parts)

    def _controls(self) -> Iterator[Integers]:
        """The same draws at each call, and in every fold."""
        design = self._design
        mover: Shuffler | Donors
        rng = random_stream(design.seed, "bits" if design.k else "donors")
        if design.k:
            mover = design.shuffler(np.ones(len(self._codes), dtype=bool))
        else:
            mover = Donors(design.rows.lengths, pools_of(design.speakers), rng)
        return mover.draws(self._codes, self._count, rng)

    def _versions(self, most: int | None = None) -> Iterator[Integers]:
        """The real codes, and then at most so many controls."""
        yield self._codes
        enough = min(most or self._count, self._count) <= len(self._kept)
        yield from itertools.islice(self._kept if enough else self._controls(), most)

    def _placed(self) -> Iterator[Integers]:
        """The real codes, and then the draws of each control that keeps where a code is."""
        design, rng = self._design, random_stream(self._design.seed, "speakers")
        yield self._codes
        for clock in (*design.clocks, *design.bare_clocks):
            yield from clock.draws(self._codes)
        if not design.k:
            # Small groups share a pool in the main control, which a speaker's trait would beat.
            donors = Donors(design.rows.lengths, pools_of(design.speakers, 2), rng)
            yield from donors.draws(self._codes, CLOCK_DRAWS, rng)

    def _table(self, values: Integers) -> "LabelTable | None":
        side = np.where(values < 0, _UNKNOWN, self._side)
        is_scorable = (side == HELD_OUT).any() and (side < HELD_OUT).any()
        return LabelTable(values, side, self._vocabulary) if is_scorable else None

    def _sums(self, table: "LabelTable", versions: Iterable[Integers]) -> pd.DataFrame:
        return group_sums(self._design, table.test, map(table.held_out_bits, versions))

    def _described(self, label: Label, table: "LabelTable", explain: bool) -> Frames:
        known, values = label.values >= 0, label.values.astype(np.int64)
        test, train = known & (self._side == HELD_OUT), known & (self._side != HELD_OUT)
        scores = []
        for codes in self._versions(_DRAWS_DESCRIBED):
            guesses = fast_table(codes[train], values[train], self._vocabulary)[codes[test]]
            accuracy = (guesses == values[test]).mean()
            scores.append((*purity_and_pnmi(codes[test], values[test]), accuracy))
        measures = ("purity", "pnmi", "accuracy")
        row = {"fold": self._fold, "rows": test.sum()}
        row |= {"entropy": entropy(np.bincount(values[test]))}
        row |= dict(zip(measures, scores[0], strict=True))
        for measure, control in zip(measures, np.mean(scores[1:], axis=0), strict=True):
            row[f"control_{measure}"] = control
        frames = {"purity": pd.DataFrame([row])}
        if explain:
            bits, control = map(table.held_out_bits, self._versions(1))
            rows = pd.DataFrame({"rows": 1, "bits": bits, "control_bits": control})
            sums = rows.groupby(values[test]).sum()
            frames["classes"] = sums.assign(**{"class": [label.classes[n] for n in sums.index]})
        if explain and self._fold == 0:
            frames["label_codes"] = self._pairs(label, train, test)
        return frames

    def _pairs(self, label: Label, train: Bools, test: Bools) -> pd.DataFrame:
        """Held-out rows of each class under the codes that training used most."""
        used, first = np.unique(self._codes[train], return_index=True)
        commonest = np.argsort(-np.bincount(self._codes[train])[used], kind="stable")[:_CODES_SHOWN]
        numbers = dict(zip(used[commonest], self._given[train][first[commonest]], strict=True))
        classes, values = np.array(label.classes, dtype=object), label.values.astype(np.int64)
        parts = []
        for source, codes in zip(("codes", "control"), self._versions(1), strict=False):
            meant = fast_table(codes[train], values[train], self._vocabulary)
            shown = test & np.isin(codes, list(numbers))
            pairs = pd.DataFrame({"code": codes[shown], "value": values[shown]})
            counts = pairs.groupby(["code", "value"]).size()
            code, value = (counts.index.get_level_values(level).to_numpy() for level in (0, 1))
            columns = {
                "source": source,
                "code": np.array([numbers[each] for each in code], dtype=np.int64),
                "training_class": np.where(meant[code] < 0, "", classes[meant[code]]),
                "class": classes[value],
                "rows": counts.to_numpy(),
            }
            parts.append(pd.DataFrame(columns))
        return pd.concat(parts, ignore_index=True)


def sides(design: Design, fold: int) -> Integers:
    """Each row's side. Two halves of the training groups choose the smoothing for each other."""
    split = design.split
    trained = np.unique(split.group[split.fold != fold])
    half = np.zeros(len(split.names), dtype=np.int64)
    half[trained] = random_stream(design.seed, "halves").permutation(len(trained)) % 2
    return design.per_row(np.where(split.fold == fold, HELD_OUT, half[split.group]))


def group_sums(design: Design, test: Integers, draws: Iterable[Floats]) -> pd.DataFrame:
    """The bits of the `test` rows, summed in each group. The first draw, −1, is the real one."""
    groups, group = np.unique(design.per_row(design.split.group)[test], return_inverse=True)
    bits = [np.bincount(group, own) for own in draws]
    sums = {
        "draw": np.repeat(np.arange(len(bits)) - 1, len(groups)),
        "name": np.tile(np.array(design.split.names, dtype=object)[groups], len(bits)),
        "rows": np.tile(np.bincount(group), len(bits)),
        "bits": np.concatenate(bits),
    }
    return pd.DataFrame(sums)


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


def entropy(counts: Integers) -> float:
    """In bits."""
    return float(entr(counts / counts.sum()).sum() / np.log(2))


def purity_and_pnmi(codes: Integers, values: Integers) -> tuple[float, float]:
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
    return float(purity), float(np.clip(1 - left / uncertainty, 0, 1)) if uncertainty else 1.0
