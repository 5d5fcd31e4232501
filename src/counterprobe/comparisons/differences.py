"""One run's effect less the first run's."""

from dataclasses import replace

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
    if first.scores.columns is None:
        # The shallower model's layers, so that no layer is made up.
        depths = min(run.scores.depths, first.scores.depths, key=len)
        places = {"depth": depths}
        weights = [_interpolation(side.scores.depths, depths) for side in (run, first)]
    else:
        sides = [side.scores.columns or () for side in (run, first)]
        names = [name for name in sides[1] if name in sides[0]]
        if names:
            weights = [np.equal.outer(side, names) * 1.0 for side in sides]
        elif first.scores.alternatives and min(map(len, sides)) == 1:
            names = list(sides[0] if sides[0][1:] else sides[1])
            weights = [np.eye(len(s)) if s[1:] else np.ones((1, len(names))) for s in sides]
        else:
            return pd.DataFrame()
        places = {"column": np.array(names)}
    result = _test(run, first, *weights, seed=seed)
    rows = pd.DataFrame(places | columns_of(result))
    rows = rows.assign(
        paired=run.data_set == first.data_set,
        untested=[r or "" for r in result.reason],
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


def _test(run: Matched, first: Matched, ours: Floats, theirs: Floats, *, seed: int) -> Contrast:
    values, others = (
        run.in_order(run.scores.effects) @ ours,
        first.in_order(first.scores.effects) @ theirs,
    )
    margin, largest = margin_of(first.scores), first.scores.largest
    if run.data_set != first.data_set:
        result = unpaired(
            values, run.clusters, others, first.clusters, margin=margin, largest=largest
        )
    else:
        clusters = first.clusters.to_numpy()
        gap = np.abs(values - others).max()
        # Other batches sum in another order, and that can shift every sample the same way.
        same = gap <= _ROUNDING * np.abs(others).max()
        held = others if same else values
        result = contrast(
            held,
            others[:, None],
            clusters=clusters,
            scale="linear",
            seed=seed,
            margin=margin,
            largest=largest,
        )
        if same and margin is None:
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
