"""From an effect, its interval and its p to a verdict, and to the data that would settle it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from counterprobe.arrays import Floats
from counterprobe.stats.clusters import Clusters

Verdict = Literal["above", "below", "negligible", "unclear"]

ALPHA = 0.05
# With five clusters, even unanimous signs have p = 1/16.
FEWEST_CLUSTERS = 6
# A study succeeds four times in five when the effect is this many times its interval's reach.
_LIKELY = 2.8 / 1.96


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
    p, count, size = np.where(tested, p, 1.0), len(data.sizes), np.abs(effect)
    growth = growth_to_show(effect, np.where(effect > 0, below, above))
    with np.errstate(divide="ignore", invalid="ignore"):
        if margin is not None:
            # A kind of cluster is missing from all columns at once, so they share one tail.
            tail = alpha / 2
            down, up = (data.bounded_reach(side, largest, tail) for side in (-1, 1))
            diluted = size * data.unseen_share(tail)
            below = np.maximum(below, np.where((p <= alpha) & (effect > 0), diluted, down))
            above = np.maximum(above, np.where((p <= alpha) & (effect < 0), diluted, up))
            # What is unseen shrinks with the count, and the rest with its root.
            unseen, room = -largest * np.log1p(-data.unseen_share(tail)), margin - size
            # More data will probably vary at least as much as one such cluster would make these.
            seen = _LIKELY * np.maximum(np.where(effect > 0, above, below) - unseen, unseen / 2)
            root = (seen + np.sqrt(seen**2 + 4 * unseen * room)) / (2 * room)
            growth = np.fmin(growth, np.where(room > 0, root**2, np.nan))
    low, high = effect - below, effect + above
    verdicts = verdicts_of(effect, low, high, p, margin, alpha)
    needed = np.where(tested, growth * count, FEWEST_CLUSTERS)
    more = tuple(
        max(math.ceil(total - count), 1) if verdict == "unclear" and can else None
        for total, verdict, can in zip(needed, verdicts, tested | (needed > count), strict=True)
    )
    samples = int(data.sizes.sum())
    return Contrast(effect, low, high, p, verdicts, tuple(reasons), samples, count, 0, margin, more)


def growth_to_show(effect: Floats, reach: Floats) -> Floats:
    """How many times as many clusters would probably show each effect, if it is real."""
    with np.errstate(divide="ignore", invalid="ignore"):
        # An effect of all but zero would ask for endless data.
        return (_LIKELY * np.fmin(reach / np.abs(effect), 10)) ** 2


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
