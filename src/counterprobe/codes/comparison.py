"""Held-out groups against their controls, allowing for the table that they all share."""

from dataclasses import replace
from typing import Any

import numpy as np
from scipy import stats

from counterprobe.arrays import Floats
from counterprobe.stats import Contrast, Verdict, contrast
from counterprobe.stats.contrasts import ALPHA

# A fit that sticks now and then fools the t test when no control does the same. At worst that is
# one time in 8 with three draws, and one in 15 with five.
FEWEST_DRAWS = 5


def compare(target: Floats, controls: Floats, seed: int, *, least_spread: float = 0.0) -> Contrast:
    """`contrast` of groups × columns with groups × draws × columns, made no surer than the draws.

    `contrast` takes the groups as independent, but one lucky table helps them all at once. The
    control draws show how much luck a table can have, so the effect must also exceed the spread
    of their means, by a t test. The larger p and the wider interval stand.
    """
    found = contrast(target, controls, scale="linear", seed=seed)
    _, draws, columns = controls.shape
    if draws < FEWEST_DRAWS:
        reason = f"too few draws of the control: {draws}, where a test needs {FEWEST_DRAWS}"
        far = np.full(columns, np.inf)
        untested = replace(found, low=-far, high=far, p=np.ones(columns))
        return replace(untested, verdict=("unclear",) * columns, reason=(reason,) * columns)
    error = np.maximum(spread(controls), least_spread) * np.sqrt(1 + 1 / draws)
    t = np.divide(np.abs(found.effect), error, out=np.full(columns, np.inf), where=error > 0)
    p = np.clip(2 * columns * stats.t.sf(t, draws - 1), found.p, 1)
    reach = stats.t.isf(ALPHA / (2 * columns), draws - 1) * error
    verdicts: list[Verdict] = [
        "unclear" if chance > ALPHA else verdict
        for chance, verdict in zip(p, found.verdict, strict=True)
    ]
    low, high = (
        np.minimum(found.low, found.effect - reach),
        np.maximum(found.high, found.effect + reach),
    )
    return replace(found, low=low, high=high, p=p, verdict=tuple(verdicts))


def spread(controls: Floats) -> Floats:
    """How much the mean over groups varies from one draw to the next, for each column."""
    return controls.mean(axis=0).std(axis=0, ddof=min(1, controls.shape[1] - 1))


def columns_of(result: Contrast) -> dict[str, Any]:
    """A comparison as the columns of a table, with a row for each of its own columns."""
    return {name: getattr(result, name) for name in ("effect", "low", "high", "p", "verdict")}
