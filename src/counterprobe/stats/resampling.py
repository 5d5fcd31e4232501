"""What a cluster-robust t statistic looks like when there is no effect."""

import numpy as np
from scipy import sparse

from counterprobe.arrays import Floats, Integers

# Stands in for an infinite t, so that products with a zero standard error stay finite.
_LARGEST_T = 1e6
_CHOICES_AT_ONCE = 1 << 20


def studentise(total: Floats, squares: Floats, weighted: Floats, sizes: Floats) -> Floats:
    """The t of a mean over samples, from its cluster sums S: ΣS, ΣS² and Σ(size · S)."""
    mean = total / sizes.sum()
    residual = squares - 2 * mean * weighted + mean**2 * (sizes @ sizes)
    variance = residual * len(sizes) / (len(sizes) - 1)
    smallest = np.maximum((total / _LARGEST_T) ** 2, np.finfo(float).tiny)
    return total / np.sqrt(np.maximum(variance, smallest))


def extremes(options: Floats, sizes: Floats, choices: Integers) -> tuple[Floats, Floats]:
    """The smallest and the largest t over columns, for each row of `choices`.

    `options` is clusters × alternatives × columns of cluster sums, and each row of `choices`
    picks one alternative per cluster.
    """
    clusters, alternatives, _ = options.shape
    moments = np.concatenate([options, options**2, options * sizes[:, None, None]], axis=2)
    moments = moments.reshape(clusters * alternatives, -1)
    smallest, largest = [], []
    for chunk in np.array_split(choices, 1 + choices.size // _CHOICES_AT_ONCE):
        picked = (chunk + np.arange(clusters) * alternatives).ravel()
        row_starts = np.arange(0, picked.size + 1, clusters)
        picker = sparse.csr_array(
            (np.ones(picked.size), picked, row_starts), shape=(len(chunk), len(moments))
        )
        total, squares, weighted = np.split(picker @ moments, 3, axis=1)
        t = studentise(total, squares, weighted, sizes)
        smallest.append(t.min(axis=1))
        largest.append(t.max(axis=1))
    return np.concatenate(smallest), np.concatenate(largest)


def sign_choices(clusters: int, resamples: int, rng: np.random.Generator) -> Integers:
    """Every pattern of signs (0 keeps, 1 flips) but the observed one, or a draw from them.

    The observed pattern is the one that `tail_share` adds, so enumeration gives exact p-values.
    """
    if 2 ** (clusters - 1) <= resamples + 1:
        # Flipping every sign changes nothing in a two-sided test, so the last sign stays fixed.
        return (np.arange(1, 2 ** (clusters - 1))[:, None] >> np.arange(clusters)) & 1
    return rng.integers(2, size=(resamples, clusters))


def tail_share(reference: Floats, observed: Floats) -> Floats:
    """The plus-one share of `reference` that reaches each observed value."""
    # Equal statistics summed in another order differ in their last digits.
    below = np.searchsorted(np.sort(reference), observed - 1e-9 * np.abs(observed))
    return (len(reference) - below + 1) / (len(reference) + 1)


def critical_value(reference: Floats, share: float) -> float:
    """The value past which `tail_share` is at most `share`."""
    allowed = int(share * (len(reference) + 1) + 1e-9)
    return float(np.sort(reference)[-allowed]) if allowed else np.inf
