"""95 % intervals of a mean and of an accuracy, where samples come in clusters."""

import numpy as np
import pandas as pd
from scipy import special

from counterprobe.stats.clusters import Clusters
from counterprobe.stats.seeds import random_stream
from counterprobe.stats.student import variance_of_mean
from counterprobe.stats.verdicts import ALPHA


def mean_interval(
    values: pd.Series, clusters: pd.Series, alpha: float = ALPHA
) -> tuple[float, float, float]:
    """The mean of the values that are not missing, with the wider of a t and a bootstrap-t."""
    error, count = _error(values, clusters)
    below = above = _critical_t(count, alpha) * error
    if count > 1:
        known = values.dropna()
        data = Clusters.of(known.to_numpy(float)[:, None], clusters.loc[known.index])
        skewed = data.skewed_reach(np.array([alpha]), 1999, random_stream(0, "mean"))
        below, above = np.maximum(skewed.ravel(), below)
    return values.mean(), values.mean() - below, values.mean() + above


def accuracy_interval(correct: pd.Series, clusters: pd.Series) -> tuple[float, float, float]:
    """Clopper and Pearson's interval, on as many independent samples as these are worth."""
    error, count = _error(correct, clusters)
    if not count:
        return np.nan, np.nan, np.nan
    rate, total = correct.mean(), correct.count()
    # Without any spread, nothing shows that a cluster's samples are worth more than one.
    size = np.clip(rate * (1 - rate) / error**2, count, total) if error > 1e-9 else count
    if count > 1:
        # Few clusters say little about their own spread (Korn and Graubard 1998).
        size *= (_critical_t(total) / _critical_t(count)) ** 2
    hits = rate * size
    low = special.betaincinv(hits, size - hits + 1, ALPHA / 2) if rate > 0 else 0.0
    high = special.betaincinv(hits + 1, size - hits, 1 - ALPHA / 2) if rate < 1 else 1.0
    return rate, low, high


def _error(values: pd.Series, clusters: pd.Series) -> tuple[float, int]:
    """The standard error of the mean, and the number of clusters."""
    known = values.dropna()
    own = clusters.loc[known.index]
    if own.nunique() < 2:
        return np.nan, own.nunique()
    variance, count = variance_of_mean(known.to_numpy(float)[:, None], own)
    return float(np.sqrt(variance[0])), count


def _critical_t(count: int, alpha: float = ALPHA) -> float:
    return float(special.stdtrit(count - 1, 1 - alpha / 2))
