"""The test of a series: each column's target against its controls."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import ndtr, ndtri

from counterprobe.arrays import Bools, Floats
from counterprobe.errors import InputError
from counterprobe.grounding.method.measures import at_floor, swamped
from counterprobe.grounding.results.series import Series
from counterprobe.grounding.tables import WINDOW
from counterprobe.stats import Contrast, contrast
from counterprobe.stats.donors import donor_contrast
from counterprobe.stats.verdicts import ALPHA, among, columns_of

LAYER_COLUMNS = [
    "layer",
    "effect",
    "low",
    "high",
    "p",
    "verdict",
    "at_noise_floor",
    "samples",
    "by_position",
]
# The test of position is corrected across the columns with at most this p. Choosing only those
# with a verdict would choose lucky targets, which pass both tests.
_SUGGESTIVE = 0.5
_AT_FLOOR = "the target or the controls move the state no more than rounding can"


def effects(series: Series, seed: int, resamples: int = 9999) -> pd.DataFrame:
    """A row for each column: the test, the mean scores, and the right answers that turn wrong."""
    tests = pd.concat(
        pd.DataFrame(columns_of(found)).assign(
            images=found.clusters, untested=found.reason, more=found.more
        )
        for found in _tests(series, seed, resamples)
    )
    table = pd.concat([series.columns, tests.reset_index(drop=True)], axis=1)
    present = pd.DataFrame(series.is_scored).groupby(series.units["sample"]).any()
    table.insert(table.columns.get_loc("verdict") + 1, "samples", present.sum())
    table["target_score"], table["control_score"] = _means(series.scores)
    if series.correct is not None:
        right = series.correct[series.units["right"].to_numpy(bool)]
        table["target_turns_wrong"], table["controls_turn_wrong"] = _means(1 - right)
        table["right_answers"] = (~np.isnan(right[:, 0])).sum(axis=0)
    types = {"verdict": "string", "untested": "string", "at": "string"}
    table = table.astype(dict.fromkeys([*WINDOW, "layer", "more"], "Int64") | types)
    if series.is_ratio:
        table["at_noise_floor"] = series.readout.rounds and _at_noise_floor(series)
        doubted = ["verdict", "untested", "more"]
        table.loc[table["at_noise_floor"], doubted] = "unclear", _AT_FLOOR, None
    table["by_position"] = False
    if series.places and series.finding and table["verdict"].isin(["above", "below"]).any():
        _hold_against_places(table, series, seed, resamples)
    if series.finding is None:
        table["p"] = np.nan
        table.loc[:, ["verdict", "more"]] = None
    return table


def _hold_against_places(table: pd.DataFrame, series: Series, seed: int, resamples: int) -> None:
    """A verdict stands only where the places give the same. The others are `by_position`."""
    tried = (table["p"] <= _SUGGESTIVE).to_numpy()
    placed = series.at_places()
    tests = _tests(replace(placed, scores=placed.scores[..., tried]), seed, resamples)
    found = pd.concat(pd.DataFrame(columns_of(test)).assign(more=test.more) for test in tests)
    found = found.set_axis(table.index[tried]).reindex(table.index)
    none = int(series.is_ratio)
    agrees = (found["effect"] - none) * (table["effect"] - none) > 0
    # The controls have settled the direction, so this test has one side, which halves its p.
    # Leaving columns out uses that up, since it too favours a verdict.
    p = (found["p"] * min(0.5 / tried.mean(), 1)).where(agrees & (found["p"] < 1), 1)
    table.loc[tried, "p"] = np.maximum(table["p"], p)
    holds = (p <= ALPHA) & (found["verdict"] != "negligible")
    table["by_position"] = table["verdict"].isin(["above", "below"]) & ~holds
    table.loc[table["by_position"], "verdict"] = "unclear"
    if table["by_position"].any():
        # More images help only if the places point the same way.
        table["more"] = found["more"].where(table["by_position"] & (p < 1)).astype("Int64")


def margin_of(series: Series) -> float | None:
    return series.margin or series.readout.margin


def _tests(series: Series, seed: int, resamples: int) -> list[Contrast]:
    values, clusters = series.values, series.units["cluster"].to_numpy(str)
    options: dict[str, Any] = {"seed": seed, "resamples": resamples}
    options |= {"margin": margin_of(series), "largest": series.readout.largest}
    paths = int(series.wording("among") or 1)
    if series.donors is not None and not series.is_ratio and values.shape[2] == 1:
        # A user's probe may leave some donors out, and then has ordinary controls.
        with suppress(InputError):
            found = donor_contrast(values[..., 0], series.donors, alpha=ALPHA / paths, **options)
            return [among(found, paths)]
    # Where the samples have different columns, each is tested alone, with Bonferroni's correction.
    absent = np.isnan(values)
    together = (absent.all(axis=2) == absent.any(axis=2)).all()
    parts = [values] if together else np.split(values, values.shape[2], axis=2)
    count = paths * len(parts)
    options |= {"scale": series.readout.scale, "floor": series.floor, "alpha": ALPHA / count}
    # Each half is tested on the other's choice, so at worst the two count as one half.
    widening = 2**0.5 if series.probe.surveys and series.probe.chooses_by_result else 1
    options["alpha"] = float(_widened(options["alpha"], widening))
    tests = []
    for part in parts:
        # Indexing would copy a large run's scores.
        has = slice(None) if (known := ~np.isnan(part[:, 0, 0])).all() else known
        found = contrast(part[has, 0], part[has, 1:], clusters=clusters[has], **options)
        tests.append(among(replace(found, p=_widened(found.p, 1 / widening)), count))
    return tests


def _widened(p: Any, factor: float) -> Any:
    """The two-sided p of a normal deviate that lies `factor` times as far out."""
    return p if factor == 1 else 2 * ndtr(ndtri(p / 2) * factor)


def _at_noise_floor(series: Series) -> Bools:
    layers = series.columns["layer"].to_numpy(int) - 1
    target, controls = series.scores[:, 0], series.scores[:, 1:]
    gaps, rounding = (series.recorded.get(name, ()) for name in ("engine_gap", "noise"))
    noise = np.maximum(series.floor, np.take(gaps, layers) if gaps else 0)
    noisy = at_floor(target, controls, noise)
    # Two masks can lie much nearer to one another than either does to the clean pass.
    for distances in (target, controls, *series.means.values()) if rounding else ():
        noisy |= swamped(distances.astype(float), np.take(rounding, layers))
    return noisy


def _means(values: Floats) -> tuple[Floats, Floats]:
    """For each column, the mean over units of the target and of each unit's own controls."""

    def mean(part: Floats, axis: int) -> Floats:
        known = ~np.isnan(part)
        with np.errstate(invalid="ignore"):
            return part.sum(axis, float, where=known) / known.sum(axis)

    return mean(values[:, 0], 0), mean(mean(values[:, 1:], 1), 0)
