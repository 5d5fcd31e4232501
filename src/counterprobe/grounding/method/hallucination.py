"""The two tests on descriptions, each of which allows for where in the text an object comes."""

from dataclasses import replace

import numpy as np
import pandas as pd
from scipy import special
from scipy.interpolate import BSpline

from counterprobe.arrays import Floats
from counterprobe.grounding.method.readouts import ANSWER
from counterprobe.stats import Contrast, random_stream
from counterprobe.stats.clusters import Clusters
from counterprobe.stats.verdicts import ALPHA, FEWEST_CLUSTERS, judged, why_untestable

_RESAMPLES = 1000
# Resampling understates the spread of a CHAIR at a cut. Without this, up to 11 % of generated
# repairs that do nothing got a verdict.
_WIDER = 1.2


def at_equal_position(mentions: pd.DataFrame) -> Contrast:
    """How much more `dependence` the `present` mentions have than the others at their `position`.

    It is a regression with a free curve over the position, in the stretch of text where both kinds
    occur. Its error is the larger of the usual one and that of leaving out each `cluster`.
    """
    ends = mentions.groupby("present")["position"].agg(["min", "max"])
    rows = mentions[mentions["position"].between(ends["min"].max(), ends["max"].min())]
    kinds = rows.groupby("present")["cluster"].nunique()
    count = int(kinds.min()) if len(kinds) == 2 else 0
    if count < FEWEST_CLUSTERS:
        reason = (
            f"where true and hallucinated mentions share their positions, the rarer kind is on "
            f"{count} of the images, and a test needs {FEWEST_CLUSTERS}"
        )
        untested = _judged(np.nan, np.inf, FEWEST_CLUSTERS, reason, None)
        return replace(untested, samples=count, clusters=count)
    place, values = np.log1p(rows["position"].to_numpy(float)), rows["dependence"].to_numpy()
    knots = np.unique(np.quantile(place, np.linspace(0, 1, 2 + round(len(rows) ** (1 / 3)))))
    curve = np.ones((len(rows), 1))
    if len(knots) > 1:
        curve = BSpline.design_matrix(place, np.r_[knots[0], knots, knots[-1]], 1).toarray()
    design = np.column_stack([rows["present"].to_numpy(float), curve])
    products, sums = design.T @ design, design.T @ values
    fit = np.linalg.pinv(products) @ sums
    without = [
        (np.linalg.pinv(products - design[at].T @ design[at]) @ (sums - values[at] @ design[at]))[0]
        for at in rows.groupby("cluster").indices.values()
    ]
    usual = ((values - design @ fit) ** 2).sum() / (len(rows) - design.shape[1])
    variance = max(usual * np.linalg.pinv(products)[0, 0], ((without - fit[0]) ** 2).sum())
    # Rounding must not pass for an effect, where a model never looks at the image.
    return _judged(fit[0], max(np.sqrt(variance), 1e-4), count, None, ANSWER.margin, ANSWER.largest)


def at_equal_recall(
    plain: pd.DataFrame, repaired: pd.DataFrame, clusters: pd.Series, seed: int, margin: float
) -> tuple[Contrast, Floats]:
    """How much lower the repair's CHAIR per sentence is, and the two CHAIRs that are compared.

    The descriptions of the side that names more of the annotated objects are cut off where it
    names as many as the other: after so many words or so many objects, whichever serves it better.
    Each resample of `clusters` cuts them anew.
    """
    cluster_of, names = pd.factorize(clusters)
    drawn = random_stream(seed, "recall").multinomial(
        len(names), np.full(len(names), 1 / len(names)), _RESAMPLES
    )
    weights = np.vstack([np.ones(len(names)), drawn])[:, cluster_of]

    def curve(rows: pd.DataFrame, place: pd.Series) -> tuple[Floats, Floats]:
        counts = np.zeros((2, len(clusters), int(np.max([0, *place])) + 2))
        sample = clusters.index.get_indexer(rows["sample"])
        np.add.at(counts, (rows["present"].to_numpy(int), sample, place.to_numpy(int) + 1), 1)
        false, true = counts.cumsum(axis=2)
        return weights @ true, weights @ (false > 0) / weights.sum(axis=1, keepdims=True)

    sides = [
        [curve(rows, at) for at in (rows["position"], rows.groupby("sample")["position"].rank())]
        for rows in (plain, repaired)
    ]
    least = np.minimum(*(true[:, -1] for (true, _), _ in sides))
    chair = np.array([[list(map(_cut_to, least, *way)) for way in ways] for ways in sides]).min(1)
    gain, reason = chair[0] - chair[1], why_untestable(len(names), constant=False)
    if not least[0]:
        reason = "one side names no annotated object"
    # However alike the images seem, one that differs moves the share by this much.
    error = np.hypot(_WIDER * gain[1:].std(), 1 / len(names))
    return _judged(gain[0], error, len(names), reason, margin), chair[:, 0]


def _cut_to(named: float, true: Floats, chair: Floats) -> float:
    """The CHAIR where the count of `true` mentions first reaches `named`. Both are by length."""
    if true[-1] == named:
        return float(chair[-1])
    end = int(np.searchsorted(true, named)) + 1
    return float(np.interp(named, true[:end][-2:], chair[:end][-2:]))


def _judged(
    effect: float,
    error: float,
    count: int,
    reason: str | None,
    margin: float | None,
    largest: float = 1.0,
) -> Contrast:
    """Student's t on `count` clusters."""
    effects, freedom = np.array([effect]), max(count - 1, 1)
    reach = np.array([special.stdtrit(freedom, 1 - ALPHA / 2) * error])
    p = 2 * special.stdtr(freedom, -np.abs(effects) / error)
    alike = Clusters(np.tile(effects, (count, 1)), np.ones(count))
    return judged(effects, reach, reach, p, [reason], alike, margin, largest)


def auroc(mentions: pd.DataFrame, column: str, seed: int) -> tuple[float, float, float]:
    """How often a true mention has the higher value, with an interval from resampled clusters."""
    cluster_of, names = pd.factorize(mentions["cluster"])
    level, present = np.unique(mentions[column], return_inverse=True)[1], mentions["present"]
    rng, areas = random_stream(seed, "auroc"), []
    for draw in range(_RESAMPLES + 1):
        times = np.bincount(rng.integers(len(names), size=len(names)), minlength=len(names))
        weights = times[cluster_of] if draw else np.ones(len(level))
        true, false = (
            np.bincount(level, weights * kind) for kind in (present.values, ~present.values)
        )
        if pairs := true.sum() * false.sum():
            areas.append(true @ (false.cumsum() - false / 2) / pairs)
    if mentions.groupby("present")["cluster"].nunique().min() < FEWEST_CLUSTERS:
        return areas[0], np.nan, np.nan
    low, high = np.quantile(areas, [ALPHA / 2, 1 - ALPHA / 2])
    return areas[0], low, high
