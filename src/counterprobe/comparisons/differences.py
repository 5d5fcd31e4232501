"""One run's effect less the first run's."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from counterprobe.arrays import Floats
from counterprobe.comparisons.scores import Matched, Scores
from counterprobe.stats import Contrast, contrast
from counterprobe.stats.intervals import accuracy_interval, mean_interval
from counterprobe.stats.student import no_surer_than, spread, unpaired
from counterprobe.stats.verdicts import columns_of

FIGURES = ["effect", "low", "high"]
_UNTESTED = ["verdict", "untested", "more"]
_ROUNDING = 1e-5


def own_effects(run: Matched) -> pd.DataFrame:
    """The study's own test, on the samples that enter the comparison."""
    scores = run.scores
    if scores.test:
        rows = scores.test(run.kept).reset_index(drop=True)
    else:
        interval = accuracy_interval if scores.unit == "%" else mean_interval
        values = pd.DataFrame(run.in_order(scores.effects), run.common)
        means = [interval(values[column], run.clusters) for column in values]
        rows = pd.DataFrame(means, columns=FIGURES).assign(p=np.nan, verdict=None)
    places = {"depth": scores.depths} if scores.columns is None else {"column": scores.columns}
    return rows.assign(samples=len(run.common), **places)


def difference(run: Matched, first: Matched, noisy: pd.DataFrame, seed: int) -> pd.DataFrame:
    """A row for each column that both have. `noisy` is the two runs' `own_effects`, joined."""
    places, weights = _meeting(run.scores, first.scores)
    if not weights:
        return pd.DataFrame()
    result = _test(run, first, *weights, seed=seed)
    rows = pd.DataFrame(places | columns_of(result)).assign(
        paired=run.data_set == first.data_set,
        untested=[reason or "" for reason in result.reason],
        more=pd.array(result.more, "Int64"),
    )
    if "depth" in places:
        rows[FIGURES] = np.exp(rows[FIGURES])
        at_floor = noisy["at_noise_floor"].to_numpy(float) @ np.concatenate(weights) > 0
        rows.loc[at_floor, "p"] = 1.0
        rows.loc[at_floor, _UNTESTED] = "unclear", "a run is at its noise floor", None
    if first.scores.unit == "%":
        bounds = rows[["low", "high"]]
        rows[["low", "high"]] = bounds.clip(-1, 1).where(np.isfinite(bounds), bounds)
    if run.scores.scales.isdisjoint(first.scores.scales):
        rows[[*FIGURES, "p"]] = np.nan, -np.inf, np.inf, 1.0
        rows.loc[:, _UNTESTED] = "unclear", run.scores.other_scale, None
    return rows


def margin_of(scores: Scores) -> float | None:
    return scores.margin or (0.05 if scores.unit in ("%", "points") else None)


def _meeting(ours: Scores, theirs: Scores) -> tuple[dict[str, Any], list[Floats]]:
    """Where two runs are compared, and for each the matrix that takes its columns there."""
    if ours.columns is None or theirs.columns is None:
        # The shallower model's layers, so that no layer is made up.
        depths = min(ours.depths, theirs.depths, key=len)
        return {"depth": depths}, [_interpolation(side.depths, depths) for side in (ours, theirs)]
    sides = ours.columns, theirs.columns
    if names := [name for name in theirs.columns if name in ours.columns]:
        return {"column": names}, [np.equal.outer(side, names) * 1.0 for side in sides]
    if theirs.alternatives and min(map(len, sides)) == 1:
        names = list(ours.columns if ours.columns[1:] else theirs.columns)
        each = np.eye(len(names))
        return {"column": names}, [each if side[1:] else np.ones_like(each[:1]) for side in sides]
    return {}, []


def _test(run: Matched, first: Matched, ours: Floats, theirs: Floats, *, seed: int) -> Contrast:
    values = run.in_order(run.scores.effects) @ ours
    others = first.in_order(first.scores.effects) @ theirs
    bounds: dict[str, Any] = {"margin": margin_of(first.scores), "largest": first.scores.largest}
    if run.data_set != first.data_set:
        result = unpaired(values, run.clusters, others, first.clusters, **bounds)
    else:
        gap = np.abs(values - others).max()
        # Other batches sum in another order, and that can shift every sample the same way.
        if is_same := gap <= _ROUNDING * np.abs(others).max():
            values = others
        options = bounds | {"clusters": first.clusters.to_numpy(), "seed": seed}
        result = contrast(values, others[:, None], scale="linear", **options)
        if is_same and bounds["margin"] is None:
            reason = f"the two runs give the very same values{', up to rounding' if gap else ''}"
            result = replace(result, reason=(reason,) * values.shape[1])
    if run.scores.luck is None or first.scores.luck is None:
        return result
    draws = run.in_order(run.scores.luck) @ ours, first.in_order(first.scores.luck) @ theirs
    fewest = min(controls.shape[1] for controls in draws)
    return no_surer_than(result, np.hypot(*map(spread, draws)), fewest)


def _interpolation(known: Floats, wanted: Floats) -> Floats:
    """The matrix that takes values at the `known` depths to the `wanted` ones, linearly."""
    return np.array([np.interp(wanted, known, unit) for unit in np.eye(len(known))])
