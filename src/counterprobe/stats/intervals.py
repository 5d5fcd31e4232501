"""95 % intervals of a mean and of an accuracy, where samples come in clusters."""

import numpy as np
import pandas as pd
from scipy import special

from counterprobe.stats.student import variance_of_mean
from counterprobe.stats.verdicts import ALPHA


def mean_interval(values: pd.Series, clusters: pd.Series) -> tuple[float, float, float]:
    """The mean of the values that are not missing, and its bounds by Student's t."""
    error, count = _error(values, clusters)
    reach = _critical_t(count) * error
    return values.mean(), values.mean() - reach, values.mean() + reach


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


def _critical_t(count: int) -> float:
    return float(special.stdtrit(count - 1, 1 - ALPHA / 2))
