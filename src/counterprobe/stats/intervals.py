"""95 % intervals of a mean and of an accuracy, where samples come in clusters."""

import numpy as np
import pandas as pd
from scipy import special

from counterprobe.stats.clusters import Clusters
from counterprobe.stats.student import critical_t, skewed_student
from counterprobe.stats.verdicts import ALPHA


def mean_interval(
    values: pd.Series, clusters: pd.Series, alpha: float = ALPHA
) -> tuple[float, float, float]:
    """The mean of the values that are not missing, with Student's interval and room for skew."""
    if clusters.loc[values.dropna().index].nunique() < 2:
        return values.mean(), np.nan, np.nan
    data = _clusters_of(values, clusters)
    below, above, _ = skewed_student(data, data.jackknife_error, alpha)
    return values.mean(), values.mean() - below[0], values.mean() + above[0]


def accuracy_interval(correct: pd.Series, clusters: pd.Series) -> tuple[float, float, float]:
    """Clopper and Pearson's interval, on as many independent samples as these are worth."""
    if not (total := correct.count()):
        return np.nan, np.nan, np.nan
    data = _clusters_of(correct, clusters)
    rate, error, count = correct.mean(), data.jackknife_error[0], len(data.sizes)
    # Without any spread, nothing shows that a cluster's samples are worth more than one.
    size = np.clip(rate * (1 - rate) / error**2, count, total) if error > 1e-9 else count
    if count > 1:
        # Few clusters say little about their own spread (Korn and Graubard 1998).
        size *= (critical_t(total - 1) / critical_t(count - 1)) ** 2
    hits = rate * size
    low = special.betaincinv(hits, size - hits + 1, ALPHA / 2) if rate > 0 else 0.0
    high = special.betaincinv(hits + 1, size - hits, 1 - ALPHA / 2) if rate < 1 else 1.0
    return rate, low, high


def _clusters_of(values: pd.Series, clusters: pd.Series) -> Clusters:
    known = values.dropna()
    return Clusters.of(known.to_numpy(float)[:, None], clusters.loc[known.index])
