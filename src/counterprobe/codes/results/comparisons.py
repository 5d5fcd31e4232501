"""From the counts of hits and bits to the tests of real codes against their controls."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from counterprobe.arrays import Bools, Floats
from counterprobe.codes.data.alphabets import ALPHABETS
from counterprobe.codes.method.controls import CLOCK_DRAWS
from counterprobe.codes.tables import ENDING, Frames, facing
from counterprobe.stats import Contrast, contrast
from counterprobe.stats.student import no_surer_than, spread
from counterprobe.stats.verdicts import ALPHA, among, growth_to_show, verdicts_of

LABEL = "label_"
ENOUGH_COVERAGE = 0.5

_OF_THE_LETTERS_ACCURACY, _WIDEST_MARGIN = 0.1, 0.01
OF_THE_ENTROPY = 0.02
# An interval allows for a rare group whose effect is this many margins.
_LARGEST = 10
# Position takes the place of the main control where it explains this share of the gain.
_EXPLAINED = 1 / 3
# Rows are matched only nearly, so a pure clock keeps a little of what position explains.
_SLACK = 0.1
_SUGGESTIVE = 0.3
_ROUNDING = 1e-12
_RANKS = ("below", "negligible", "unclear", "above")


def compare(
    target: Floats,
    controls: Floats,
    seed: int,
    luck: Floats | None = None,
    margin: float | None = None,
    tests: int = 1,
) -> Contrast:
    """`contrast` of groups × columns with groups × draws × columns, made no surer than the draws.

    `contrast` takes the groups as independent, but one lucky table helps them all at once. The
    control draws show how much luck a table can have, so the effect must also exceed the spread
    of their means, by a t test. Where the controls show only a part of that luck, `luck` has
    draws that show all of it. The result is corrected for being one of so many `tests`.
    """
    luck, largest = controls if luck is None else luck, _LARGEST * (margin or 1)
    found = contrast(
        target,
        controls,
        scale="linear",
        seed=seed,
        alpha=ALPHA / tests,
        margin=margin,
        largest=largest,
    )
    shared = np.maximum(spread(controls), spread(luck))
    return no_surer_than(among(found, tests), shared, luck.shape[1], tests=tests)


@dataclass(frozen=True, eq=False)
class Comparison:
    """One finding's numbers, with a column for each set of codes and one correction across them."""

    groups: pd.Index
    target: Floats
    controls: Floats
    result: Contrast
    by_position: Bools
    """Where the control is the one that keeps each code's position."""
    shown: int
    backwards: bool = False

    @classmethod
    def of(
        cls,
        groups: pd.Index,
        target: Floats,
        controls: Floats,
        seed: int,
        *,
        placed: Floats | None = None,
        luck: Floats | None = None,
        margin: float | None = None,
        tests: int = 1,
        in_bits: bool = False,
    ) -> "Comparison":
        """`placed` has the draws of each clock, of which the best may become the control."""
        luck, base = controls if luck is None else luck, controls.mean(axis=(0, 1))
        gain, explained = target.mean(axis=0) - base, np.zeros(len(base))
        by_position = explained > 0
        if placed is not None:
            clocks = placed.reshape(len(placed), -1, CLOCK_DRAWS, len(base))
            means = clocks.mean(axis=(0, 2))
            best = np.take_along_axis(clocks, means.argmax(axis=0)[None, None, None], axis=1)[:, 0]
            explained = means.max(axis=0) - base
            # Where the control changes nothing, the gain and the spread are both mere rounding.
            has_gain = gain > 2 * spread(controls) + _ROUNDING
            by_position = has_gain & (explained > _EXPLAINED * gain)
            repeated = best[:, np.arange(controls.shape[1]) % CLOCK_DRAWS]
            controls = np.where(by_position, repeated, controls)
        result = compare(target, controls, seed, luck, margin, tests)
        # A table learns more chance patterns from real codes than from moved ones, and so loses
        # bits. That is no finding: a code cannot know less than nothing.
        doubted = (by_position & (result.low <= _SLACK * explained)) | (in_bits & (gain < 0))
        result = _not_shown(result, doubted)
        return cls(groups, target, controls, result, by_position, _best(result, len(base)))

    @property
    def means(self) -> tuple[float, float]:
        """Of the shown codes and their control."""
        target, controls = self.target[:, self.shown], self.controls[..., self.shown]
        return float(target.mean()), float(controls.mean())

    @property
    def verdict(self) -> str:
        return self.result.verdict[self.shown]

    def turned(self, column: int, count: int) -> "Comparison":
        """Only the `count` columns in the direction of `column`, and with that one shown."""
        own = slice(column - column % count, column - column % count + count)
        names = ("effect", "low", "high", "p", "verdict", "reason", "more")
        result = replace(self.result, **{name: getattr(self.result, name)[own] for name in names})
        kept = self.target[:, own], self.controls[..., own], result, self.by_position[own]
        return Comparison(self.groups, *kept, column % count, column >= count)


def _best(result: Contrast, preferred: int) -> int:
    """The clearest gain. A column past the `preferred` ones must have a better claim than luck."""
    has_claim = (result.p <= _SUGGESTIVE) & (result.effect > 0)
    ranks = [
        (_RANKS.index(verdict), has_claim[column] or column < preferred, result.effect[column])
        for column, verdict in enumerate(result.verdict)
    ]
    return ranks.index(max(ranks))


def _not_shown(result: Contrast, doubted: Bools) -> Contrast:
    """With no claim of a difference in the `doubted` columns, whose intervals then reach zero."""
    low, high = (
        np.where(doubted, bound(end, 0), end)
        for bound, end in ((np.minimum, result.low), (np.maximum, result.high))
    )
    p = np.where(doubted & (result.p <= ALPHA), 1, result.p)
    verdicts = verdicts_of(result.effect, low, high, p, result.margin)
    # What more groups could then show is that the gain is within the margin.
    growth = growth_to_show(np.full(len(p), result.margin or 0), np.maximum(-low, high))
    more = tuple(
        max(math.ceil((times - 1) * result.clusters), 1) if was != "unclear" == now else own
        for own, times, was, now in zip(result.more, growth, result.verdict, verdicts, strict=True)
    )
    return replace(result, low=low, high=high, p=p, verdict=verdicts, more=more)


def comparisons_of(
    candidates: Sequence[Frames], facts: Mapping[str, Any], seed: int
) -> dict[str, Comparison]:
    """By the name of the finding."""
    # Codes that training has hardly seen may know much that their table cannot show.
    is_bounded = min(map(coverage, candidates)) >= ENOUGH_COVERAGE
    found = _about_kmers(candidates, facts, seed, is_bounded) if facts["k"] else {}
    scored = set(candidates[0]["purity"]["label"]) if "purity" in candidates[0] else set()
    # A structure comes unasked, so one that never varies is no error, and no finding either.
    labels = {n: own for n, own in facts["labels"].items() if n in scored and own["classes"] > 1}
    for name, label in labels.items():
        groups, bits = label_bits(candidates, "bits", name)
        has_clocks = "position_bits" in candidates[0]
        placed = label_bits(candidates, "position_bits", name)[1][:, 1:] if has_clocks else None
        # Nor is anything ruled out about a label that the control cannot take from the codes.
        margin = OF_THE_ENTROPY * label["entropy"] * is_bounded * label["varies_in_groups"] or None
        found[LABEL + name] = Comparison.of(
            groups, bits[:, 0], bits[:, 1:], seed,
            placed=placed, margin=margin, tests=len(labels), in_bits=True,
        )  # fmt: skip
    return found


def _about_kmers(
    candidates: Sequence[Frames], facts: Mapping[str, Any], seed: int, is_bounded: bool
) -> dict[str, Comparison]:
    directions = (False, True) if "groups" + ENDING in candidates[0] else (False,)
    columns = [facing(frames, backwards) for backwards in directions for frames in candidates]
    targets, drawn = zip(*(accuracies(f["groups"], f["controls"]) for f in columns), strict=True)
    target, groups = (
        np.stack(targets, axis=-1),
        pd.Index(sorted(set(columns[0]["groups"]["group"]))),
    )
    shared = set.intersection(*map(set, drawn))
    controls = {name: np.stack([each[name] for each in drawn], axis=-1) for name in shared}
    if "group" in columns[0].get("letter_hits", ()):
        sums = (f["letter_hits"].query("letters == 1").groupby("group").sum() for f in columns)
        controls["over_letter"] = np.stack([own["hits"] / own["rows"] for own in sums], -1)[:, None]
    by_chance = ALPHABETS[facts["alphabet"]].size ** (1 - facts["k"])
    margin = min(_OF_THE_LETTERS_ACCURACY * by_chance, _WIDEST_MARGIN) if is_bounded else None
    found = {
        name: Comparison.of(
            groups, target, controls[name], seed, margin=margin,
            placed=controls.get("position") if name == "transfer" else None,
            # Only this control moves held-out codes too, and so shows all of a table's luck.
            luck=None if name == "pretraining" else controls["transfer"],
        )
        for name in ("transfer", "shuffle", "pretraining", "over_letter")
        if name in controls
    }  # fmt: skip
    # They all speak of the same codes and the same k-mer, so that the report has one accuracy.
    shown = _best(found["transfer"].result, len(candidates))
    return {name: each.turned(shown, len(candidates)) for name, each in found.items()}


def coverage(frames: Frames) -> float:
    return float(frames["groups"]["covered"].sum() / frames["groups"]["rows"].sum())


def accuracies(groups: pd.DataFrame, controls: pd.DataFrame) -> tuple[Floats, dict[str, Floats]]:
    """Each group's accuracy over all folds, and for each control its groups × draws."""
    totals = groups.groupby("group")[["hits", "rows"]].sum()
    rows = totals["rows"].to_numpy()
    drawn = {
        str(name): found.groupby(["group", "draw"])["hits"].sum().to_numpy().reshape(len(rows), -1)
        / rows[:, None]
        for name, found in controls.groupby("control")
    }
    return totals["hits"].to_numpy() / rows, drawn


def label_bits(candidates: Sequence[Frames], frame: str, label: str) -> tuple[pd.Index, Floats]:
    """The groups, and groups × (real codes, then each draw) × candidates."""
    own = [frames[frame][frames[frame]["label"] == label] for frames in candidates]
    groups, _, columns = zip(*(bits_per_row(sums, "label") for sums in own), strict=True)
    return groups[0], np.concatenate(columns, axis=-1)


def bits_per_row(sums: pd.DataFrame, column: str) -> tuple[pd.Index, pd.Index, Floats]:
    """The groups, the values of `column`, and groups × (real codes, then each draw) × those."""
    group = "name" if "name" in sums else "group"
    numbered = (pd.factorize(sums[name], sort=True) for name in (group, "draw", column))
    cells, keys = zip(*numbered, strict=True)
    shape = tuple(map(len, keys))
    cell = np.ravel_multi_index(cells, shape)
    bits, rows = (
        np.bincount(cell, sums[n].to_numpy(), math.prod(shape)).reshape(shape)
        for n in ("bits", "rows")
    )
    # A group whose sequences are too short for the farthest offset is left out at all of them.
    whole = rows.all(axis=(1, 2))
    return keys[0][whole], keys[2], bits[whole] / rows[whole]
