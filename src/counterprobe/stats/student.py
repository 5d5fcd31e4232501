"""Student's t across columns, for the comparisons that cannot be made by resampling."""

import math
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from counterprobe.arrays import Floats
from counterprobe.stats.clusters import Clusters, levels, p_of
from counterprobe.stats.seeds import random_stream
from counterprobe.stats.verdicts import (
    ALPHA,
    Contrast,
    growth_to_show,
    judged,
    verdicts_of,
    why_untestable,
)

# A fit that ends in a local optimum now and then fools the t test when no control does the same.
# At worst that is one time in 8 with three draws, and one in 15 with five.
FEWEST_DRAWS = 5


def spread(controls: Floats) -> Floats:
    """How much the mean over samples varies from one draw to the next, for each column."""
    return controls.mean(axis=0).std(axis=0, ddof=min(1, controls.shape[1] - 1))


def no_surer_than(found: Contrast, luck: Floats, draws: int, tests: int = 1) -> Contrast:
    """A linear contrast that must also exceed `luck`, a noise that all its samples share.

    `luck` is the `spread` of so many `draws`. The larger p and the wider interval stand.
    `found` may be one `among` so many `tests`.
    """
    reach, p = _test(found.effect, luck * np.sqrt(1 + 1 / draws), draws - 1, tests)
    if draws < FEWEST_DRAWS:
        reason = f"too few draws of the control: {draws}, where a test needs {FEWEST_DRAWS}"
        found = replace(found, reason=(reason,) * len(luck))
        reach, p = np.full(len(luck), np.inf), np.ones(len(luck))
    p = np.maximum(p, found.p)
    low, high = (
        np.minimum(found.low, found.effect - reach),
        np.maximum(found.high, found.effect + reach),
    )
    verdicts = verdicts_of(found.effect, low, high, p, found.margin)
    # Most of the luck is that of a mean over these clusters, so it shrinks as they grow.
    needed = found.clusters * growth_to_show(found.effect, reach)
    more = tuple(
        max(own or 1, math.ceil(total - found.clusters))
        if verdict == "unclear" and draws >= FEWEST_DRAWS
        else None
        for own, total, verdict in zip(found.more, needed, verdicts, strict=True)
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
    that varies more, and takes that side's degrees of freedom, since Satterthwaite's are too bold
    under skew. The pooled one allows for a small side that by chance varies little or not at all.
    So must the two sides' bootstrap-t intervals, which allow for skew.
    `margin` and `largest` are as in `contrast`, and `more` is for the smaller side.
    """
    variance, count = variance_of_mean(values, clusters)
    other_variance, other_count = variance_of_mean(others, their)
    effect, total = values.mean(axis=0) - others.mean(axis=0), variance + other_variance
    fewer = min(count, other_count)
    reasons = [why_untestable(fewer, not value and margin is None) for value in total]
    freedom = max(count + other_count - 2, 1)
    squares = variance * count * (count - 1) + other_variance * other_count * (other_count - 1)
    welch = _test(effect, np.sqrt(total), min(count, other_count) - 1)
    pooled = _test(effect, np.sqrt(squares / freedom * (1 / count + 1 / other_count)), freedom)
    reach, p = np.maximum(welch, pooled)
    # Of constant data, only the signs can be tested.
    signs = Clusters(np.tile(effect, (fewer, 1)), np.ones(fewer))
    reach = np.where(total, reach, 2 * np.abs(effect) * signs.unseen_share(ALPHA / 2 / len(p)))
    p = np.where(total, p, np.where(effect, min(2 * len(p) * 0.5**fewer, 1), 1))
    alphas, rng = levels(ALPHA), random_stream(0, "unpaired")
    ours, theirs = (
        Clusters.of(*side).skewed_reach(alphas, 1999, rng)
        for side in ((values, clusters), (others, their))
    )
    skewed = np.hypot(ours, theirs[::-1])
    below, above = np.maximum(reach, skewed[:, 0])
    p = np.maximum(p, p_of(effect, skewed, alphas))
    found = judged(effect, below, above, p, reasons, signs, margin, largest)
    return replace(found, samples=len(values) + len(others), clusters=count + other_count)


def variance_of_mean(values: Floats, clusters: ArrayLike) -> tuple[Floats, int]:
    """The variance of each column's mean, and the number of clusters."""
    # Measured from the first sample, equal values give an exact zero instead of rounding noise.
    centred = values - values[0]
    data = Clusters.of(centred - centred.mean(axis=0), clusters)
    sums, sizes = data.sums, data.sizes
    # Leaving each cluster out in turn keeps a large one from hiding its own influence.
    shifts = sums / np.maximum(len(values) - sizes, 1)[:, None]
    return (shifts**2).sum(axis=0) * (len(sizes) - 1) / len(sizes), len(sizes)


def _test(effect: Floats, error: Floats, freedom: float, tests: int = 1) -> tuple[Floats, Floats]:
    """The interval's half-width and the two-sided p, with Bonferroni's correction."""
    tails = 2 * len(effect) * tests
    t = np.divide(np.abs(effect), error, out=np.full(len(effect), np.inf), where=error > 0)
    reach = -special.stdtrit(freedom, ALPHA / tails) * error
    return reach, np.minimum(tails * special.stdtr(freedom, -t), 1)
