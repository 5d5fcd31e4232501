"""Student's t, with room for skew, and the comparisons that cannot be made by resampling."""

from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from counterprobe.arrays import Floats
from counterprobe.stats.clusters import Clusters
from counterprobe.stats.seeds import random_stream
from counterprobe.stats.verdicts import (
    ALPHA,
    Contrast,
    Test,
    judged,
    more_needed,
    strictest,
    unanimous,
    verdicts_of,
    why_untestable,
)

# A fit that ends in a local optimum now and then fools the t test when no control does the same.
# At worst that is one time in 8 with three draws, and one in 15 with five.
FEWEST_DRAWS = 5
# These three are chosen to cover a log-normal effect nine times in ten from 8 clusters on.
_SKEW_WEIGHT = 0.95
# A few clusters say little about one column's skew, so the other columns' has this share in it.
_SHARED_SKEW = 0.75
# A small study tends to lack its largest effects, so away from zero this / clusters is added.
_UNSEEN_SKEW = 2
_SIDES = np.array([[-1], [1]])


def student(
    effect: Floats, error: Floats, freedom: float, tests: float, alpha: float = ALPHA
) -> Test:
    """With Bonferroni's correction for `tests`. `error` may have a row for below and for above."""
    below, above = np.broadcast_to(error, (2, len(effect)))
    toward_zero = np.where(effect > 0, below, above)
    with np.errstate(divide="ignore", invalid="ignore"):
        t = np.where(toward_zero > 0, np.abs(effect) / toward_zero, np.inf)
    critical = critical_t(freedom, alpha / tests)
    p = np.minimum(2 * tests * special.stdtr(freedom, -t), 1)
    return Test(critical * below, critical * above, p)


def critical_t(freedom: float, alpha: float = ALPHA) -> float:
    return float(-special.stdtrit(freedom, alpha / 2))


def skewed_student(
    data: Clusters,
    error: Floats,
    alpha: float = ALPHA,
    largest: float = 0,
    least_widening: float = 1,
) -> Test:
    """Of the mean of `data`. Its reach is at least `least_widening` times Student's own."""
    count, tests = len(data.sizes), _independent_columns(data.residuals)
    critical = critical_t(count - 1, alpha / tests)
    reach = critical * error * _widening(data.mean, data.residuals, count, critical)
    tail, seen = alpha / 2 / tests, np.abs(data.own_means).max()
    reach = np.minimum(reach, data.farthest(largest, tail))
    # One dissenter makes a large skew. Toward zero, it is enough to allow for one more of any size
    # that has been seen.
    inward = np.array([data.bounded_reach(side, seen, tail) for side in (-1, 1)])
    reach = np.where(_SIDES * data.mean < 0, np.minimum(reach, inward), reach)
    errors = np.maximum(reach / critical, least_widening * error)
    return student(data.mean, errors, count - 1, tests, alpha)


def _widening(effect: Floats, residuals: Floats, count: int, critical: float) -> Floats:
    """How many times as far as Student's an interval must reach, below and above: 2 × columns.

    A sample without its share of a long tail has both too low a mean and too small an error. The
    factor has the form of Edgeworth's correction, and is larger since skew is underestimated too.
    """
    own = (_normalised(residuals) ** 3).sum(axis=0)
    skew = _SIDES * ((1 - _SHARED_SKEW) * own + _SHARED_SKEW * own.mean())
    # Effects of either sign may each have their long tail away from zero.
    outward = np.maximum(skew, max(_SHARED_SKEW * np.mean(np.sign(effect) * own), 0))
    # An effect within two errors of zero hardly has a direction.
    directed = effect**2 / np.maximum(effect**2, 4 * (residuals**2).sum(axis=0) + 1e-300)
    outward += directed * _UNSEEN_SKEW / count
    tail = _SKEW_WEIGHT * critical * np.where(_SIDES * effect > 0, outward, skew)
    return np.where(tail > 0, 1 + tail + tail**2 / 2, 1 / (1 + np.abs(tail)))


def _independent_columns(residuals: Floats) -> float:
    """How many independent columns would have as large a largest t as these correlated ones."""
    if (columns := residuals.shape[1]) == 1:
        return 1
    mixing = np.linalg.qr(_normalised(residuals), mode="r")
    draws = random_stream(0, "columns").normal(size=(2000, len(mixing))) @ mixing
    tail = 2 * special.ndtr(-np.quantile(np.abs(draws).max(axis=1), 1 - ALPHA))
    return float(np.clip(ALPHA / tail, 1, columns))


def _normalised(residuals: Floats) -> Floats:
    lengths = np.linalg.norm(residuals, axis=0)
    return residuals / np.where(lengths > 0, lengths, 1)


def spread(controls: Floats) -> Floats:
    """How much the mean over samples varies from one draw to the next, for each column."""
    return controls.mean(axis=0).std(axis=0, ddof=min(1, controls.shape[1] - 1))


def no_surer_than(found: Contrast, luck: Floats, draws: int, tests: int = 1) -> Contrast:
    """A linear contrast that must also exceed `luck`, a noise that all its samples share.

    `luck` is the `spread` of so many `draws`. The larger p and the wider interval stand.
    `found` may be one `among` so many `tests`.
    """
    error = luck * np.sqrt(1 + 1 / draws)
    reach, _, p = student(found.effect, error, draws - 1, len(luck) * tests)
    if draws < FEWEST_DRAWS:
        reason = f"too few draws of the control: {draws}, where a test needs {FEWEST_DRAWS}"
        found = replace(found, reason=(reason,) * len(luck))
        reach, p = np.full(len(luck), np.inf), np.ones(len(luck))
    p = np.maximum(p, found.p)
    low = np.minimum(found.low, found.effect - reach)
    high = np.maximum(found.high, found.effect + reach)
    verdicts = verdicts_of(found.effect, low, high, p, found.margin)
    # Most of the luck is that of a mean over these clusters, so it shrinks as they grow.
    needed = more_needed(found.effect, reach, reach, found.clusters, found.margin, 0)
    more = tuple(
        max(own or 1, int(extra)) if verdict == "unclear" and draws >= FEWEST_DRAWS else None
        for own, extra, verdict in zip(found.more, needed, verdicts, strict=True)
    )
    return replace(found, low=low, high=high, p=p, verdict=verdicts, more=more)


def unpaired(
    values: Floats,
    clusters: ArrayLike,
    others: Floats,
    their: ArrayLike,
    *,
    margin: float | None = None,
    largest: float = 1.0,
) -> Contrast:
    """The mean of `values` less that of `others`, each samples × columns with its own clusters.

    Both tests of two means must agree, on cluster-robust errors. Welch's allows for a small side
    that varies more, and takes that side's degrees of freedom and room for skew. The pooled one
    allows for a small side that by chance varies little or not at all.
    `margin` and `largest` are as in `contrast`, and `more` is for the smaller side.
    """
    ours, theirs = Clusters.of(values, clusters), Clusters.of(others, their)
    effect, counts = ours.mean - theirs.mean, np.array([len(ours.sizes), len(theirs.sizes)])
    variances = np.array([ours.jackknife_error, theirs.jackknife_error]) ** 2
    error, fewer = np.sqrt(variances.sum(axis=0)), int(counts.min())
    residuals = np.vstack([ours.residuals, -theirs.residuals])
    tests = _independent_columns(residuals)
    critical, tail = critical_t(max(fewer - 1, 1), ALPHA / tests), ALPHA / 2 / tests
    reach = critical * error * _widening(effect, residuals, fewer, critical)
    farthest = np.hypot(ours.farthest(0, tail), theirs.farthest(0, tail)[::-1])
    errors = np.maximum(np.minimum(reach, farthest) / critical, error)
    welch = student(effect, errors, fewer - 1, tests)
    freedom = max(counts.sum() - 2, 1)
    pooled_variance = counts * (counts - 1) @ variances / freedom * (1 / counts).sum()
    pooled = student(effect, np.sqrt(pooled_variance), freedom, tests)
    below, above, p = np.where(error > 0, strictest(welch, pooled), unanimous(effect, fewer))
    reasons = [why_untestable(fewer, not value and margin is None) for value in error]
    alike = Clusters(np.tile(effect, (fewer, 1)), np.ones(fewer))
    found = judged(effect, below, above, p, reasons, alike, margin, largest)
    return replace(found, samples=len(values) + len(others), clusters=int(counts.sum()))
