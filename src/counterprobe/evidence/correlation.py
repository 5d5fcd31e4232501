"""Rank correlations of many maps at once, some of which are flat."""

from collections.abc import Sequence

import numpy as np
from scipy.stats import rankdata

from counterprobe.arrays import Floats


def spearman(first: Floats, second: Floats) -> Floats:
    """Along the last axis, with broadcasting; NaN where either side is constant."""
    a, b = (rankdata(values, axis=-1) - (values.shape[-1] + 1) / 2 for values in (first, second))
    with np.errstate(invalid="ignore"):
        return (a * b).sum(axis=-1) / np.sqrt((a * a).sum(axis=-1) * (b * b).sum(axis=-1))


def mean_of_defined(values: Sequence[Floats]) -> Floats:
    """The mean over the first axis without its NaNs, and NaN where there is nothing else."""
    with np.errstate(invalid="ignore"):
        return np.nansum(values, axis=0) / (~np.isnan(values)).sum(axis=0)
