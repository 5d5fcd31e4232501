"""From an effect, its interval and its p to a verdict, and to the data that would settle it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np
from scipy import special

from counterprobe.arrays import Floats
from counterprobe.stats.clusters import Clusters

Verdict = Literal["above", "below", "negligible", "unclear"]

ALPHA = 0.05
# With five clusters, even unanimous signs have p = 1/16.
FEWEST_CLUSTERS = 6
# Half a 95 % interval, in standard errors.
_Z = 1.96


@dataclass(frozen=True, eq=False)
class Contrast:
    """A comparison with one entry per column in every array and tuple.

    `low` and `high` bound a 95 % interval that holds for all columns at once, and `p` is
    two-sided and corrected across columns, so the two agree. Where the data cannot support a
    test, `reason` says why, `p` is 1 and the interval is unbounded.
    """

    effect: Floats
    low: Floats
    high: Floats
    p: Floats
    verdict: tuple[Verdict, ...]
    reason: tuple[str | None, ...]
    samples: int
    clusters: int
    without_controls: int = 0
    margin: float | None = None
    more: tuple[int | None, ...] = ()
    """Where the verdict is `unclear`: how many more clusters would probably settle it."""


class Test(NamedTuple):
    """How far a test's interval reaches below and above each effect, and its p."""

    below: Floats
    above: Floats
    p: Floats


def strictest(*tests: Test) -> Test:
    """All must agree: the widest interval and the largest p stand."""
    return Test(*np.max(tests, axis=0))


def unanimous(effect: Floats, count: int, alpha: float = ALPHA) -> Test:
    """Where `count` clusters have the very same effect, only their signs can be tested."""
    tails = 2 * len(effect)
    reach = 2 * np.abs(effect) * (1 - (alpha / tails) ** (1 / count))
    return Test(reach, reach, np.where(effect, min(tails * 0.5**count, 1), 1.0))


def judged(
    effect: Floats,
    below: Floats,
    above: Floats,
    p: Floats,
    reasons: Sequence[str | None],
    data: Clusters,
    margin: float | None = None,
    largest: float = 1.0,
    alpha: float = ALPHA,
) -> Contrast:
    """The verdicts of a test whose interval reaches `below` and `above` each effect.

    With a margin, the interval also allows for rare effects of size `largest` that these clusters
    happen to lack. At an end that shows the effect's sign they count as no effect, so that the
    interval still agrees with p.
    """
    tested = np.array([reason is None for reason in reasons])
    below, above = np.where(tested, below, np.inf), np.where(tested, above, np.inf)
    p, count = np.where(tested, p, 1.0), len(data.sizes)
    # Resamples of a few values that are not zero have a small t, which more data will not keep.
    usual = np.maximum([below, above], special.stdtrit(count - 1, 0.975) * data.error)
    needed = more_needed(effect, usual[0], usual[1], count, margin, largest)
    if margin is not None:
        # A kind of cluster is missing from all columns at once, so they share one tail.
        down, up = (data.bounded_reach(side, largest, alpha / 2) for side in (-1, 1))
        diluted = np.abs(effect) * data.unseen_share(alpha / 2)
        below = np.maximum(below, np.where((p <= alpha) & (effect > 0), diluted, down))
        above = np.maximum(above, np.where((p <= alpha) & (effect < 0), diluted, up))
    low, high = effect - below, effect + above
    verdicts = verdicts_of(effect, low, high, p, margin, alpha)
    needed = np.where(tested, needed, FEWEST_CLUSTERS - count)
    more = tuple(
        int(extra) if verdict == "unclear" and extra > 0 else None
        for extra, verdict in zip(needed, verdicts, strict=True)
    )
    samples = int(data.sizes.sum())
    return Contrast(effect, low, high, p, verdicts, tuple(reasons), samples, count, 0, margin, more)


def more_needed(
    effect: Floats, below: Floats, above: Floats, count: int, margin: float | None, largest: float
) -> Floats:
    """How many more clusters would probably show each effect or, if fewer, settle it either way.

    An interval that is no wider than the margin leaves out zero or lies within the margin.
    """
    total = count * growth_to_show(effect, np.where(effect > 0, below, above))
    if margin is not None:
        # At n clusters it reaches about hypot(seen / √n, unseen / n).
        unseen = -np.log(ALPHA / 2) * largest
        seen = np.minimum(below, above) * count**0.5 * _Z / special.stdtrit(count - 1, 0.975)
        # However alike these clusters are, a few of the next will differ.
        least = _Z * (margin * largest / 5) ** 0.5
        seen = np.where(np.isinf(seen), largest, np.maximum(seen, least))
        total = np.fmin(total, 2 * (seen**2 + np.hypot(seen**2, unseen * margin)) / margin**2)
    # A handful more would leave it to chance.
    return np.ceil(np.fmax(total - count, count / 4))


def growth_to_show(effect: Floats, reach: Floats) -> Floats:
    """How many times as many clusters would show each effect four times in five.

    The true effect may lie anywhere in the present interval, so also nearer to zero.
    """
    ratio = np.divide(np.abs(effect), reach, out=np.zeros(len(effect)), where=reach > 0)
    return _Z**2 / special.chndtrix(0.2, 1, (_Z * np.minimum(ratio, 5)) ** 2)


def verdicts_of(
    effect: Floats,
    low: Floats,
    high: Floats,
    p: Floats,
    margin: float | None = None,
    alpha: float = ALPHA,
) -> tuple[Verdict, ...]:
    """Of differences. `negligible` wins over the others."""
    within = np.maximum(-low, high) <= (-1 if margin is None else margin)
    choices = [within, p > alpha, effect > 0], ["negligible", "unclear", "above"]
    return tuple(np.select(*choices, "below").tolist())


def among(found: Contrast, tests: int) -> Contrast:
    """One of so many `tests`, each made with `alpha=ALPHA / tests`: Bonferroni's correction."""
    return replace(found, p=np.minimum(found.p * tests, 1))


def why_untestable(clusters: int, constant: bool) -> str | None:
    if clusters < FEWEST_CLUSTERS:
        return f"too few independent clusters: {clusters}, where a test needs {FEWEST_CLUSTERS}"
    return "the data are constant" if constant else None


def columns_of(result: Contrast) -> dict[str, Any]:
    """A comparison as the columns of a table, with a row for each of its own columns."""
    return {name: getattr(result, name) for name in ("effect", "low", "high", "p", "verdict")}
