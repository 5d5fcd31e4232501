"""How far a mean over clusters may be off when they are skewed, or when a rare kind is missing."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from counterprobe.arrays import Floats

# Past this many, clusters are pooled for the bootstrap, which then no longer changes.
_MOST_DRAWN, _MOST_RESAMPLES = 256, 1999
# A resample's spread counts as at least this share of the data's: toward no effect, and away.
_LEAST_SPREAD = 0.15, 0.05
# Fewer clusters have too few different resamples to overrule a test.
_FEWEST_TO_DOUBT = 8


@dataclass(frozen=True, eq=False)
class Clusters:
    """Values that are summed within each cluster."""

    sums: Floats
    """Clusters × columns."""
    sizes: Floats

    @classmethod
    def of(cls, values: Floats, labels: ArrayLike) -> "Clusters":
        """From samples × columns, and each sample's cluster."""
        cluster_of = np.unique(np.asarray(labels, str), return_inverse=True)[1]
        sums = np.zeros((cluster_of.max() + 1, values.shape[1]))
        np.add.at(sums, cluster_of, values)
        return cls(sums, np.bincount(cluster_of) * 1.0)

    @property
    def mean(self) -> Floats:
        return self.sums.sum(axis=0) / self.sizes.sum()

    @property
    def own_means(self) -> Floats:
        return self.sums / self.sizes[:, None]

    def unseen_share(self, tail: Floats | float) -> Floats:
        """The exact bound on the share of clusters of a kind that none of these is."""
        return 1 - np.power(tail, self.sizes @ self.sizes / self.sizes.sum() ** 2)

    def bounded_reach(self, side: int, largest: Floats | float, tail: Floats | float) -> Floats:
        """How far to one side the mean may lie, if no cluster passes `largest` or those seen.

        Gaffke's bound: the clusters, and one more at that extreme, get random weights. On right
        and wrong answers it is Clopper and Pearson's. Three moments give its quantile.
        """
        total, mean = self.sizes.sum(), side * self.mean
        size = self.sizes @ self.sizes / total
        extreme = np.maximum(largest, np.abs(self.own_means).max(axis=0))
        shift = (extreme - mean) * size / (total + size)
        sums, sizes = np.vstack([side * self.sums, size * extreme]), np.r_[self.sizes, size]
        parts, count = (sums - np.outer(sizes, mean + shift)) / sizes.sum(), total / size + 1
        variance = np.maximum((parts**2).sum(axis=0) * count / (count + 1), 1e-100)
        third = 2 * (parts**3).sum(axis=0) * count**2 / ((count + 1) * (count + 2))
        skew = np.maximum(third / variance**1.5, 0.05)
        quantile = (special.gammainccinv(4 / skew**2, tail) - 4 / skew**2) * skew / 2
        exact = (extreme - mean) * self.unseen_share(tail)
        is_constant = np.ptp(self.own_means, axis=0) <= 1e-9 * extreme
        return np.where(is_constant, exact, shift + quantile * np.sqrt(variance))

    def skewed_reach(
        self, alphas: Floats, resamples: int, rng: np.random.Generator, largest: float = 0
    ) -> Floats:
        """How far below and above the mean a bootstrap-t interval reaches: 2 × alphas × columns.

        It holds for all columns at once. Resamples of nearly equal values would stretch it without
        end, so it stops at `bounded_reach` toward zero, and both ways if the values are tied or
        lie within `largest`.
        """
        count, columns = self.sums.shape
        errors, spreads, error = self._resampled(min(resamples, _MOST_RESAMPLES), rng)
        ordered, tails = np.sort(self.own_means, axis=0), alphas / 2
        is_tied = (np.diff(ordered, axis=0) < 1e-12).sum(axis=0) >= (count - 1) / 2
        is_bounded = is_tied | (np.abs(ordered).max(axis=0) <= largest)
        reaches = []
        for side in (-1, 1):
            inward, outward = (
                np.quantile((-side * errors / np.maximum(spreads, least)).max(axis=1), 1 - shares)
                # A small study tends to lack its largest effects, so the far end is more generous.
                for least, shares in zip(
                    _LEAST_SPREAD, (tails, tails * count / (count + 16)), strict=True
                )
            )
            is_inward = side * self.mean < 0
            inward *= count >= _FEWEST_TO_DOUBT
            reach = np.where(is_inward, inward[:, None], outward[:, None]) * error
            extreme = np.where(is_bounded, 0, np.abs(ordered).max())
            bound = self.bounded_reach(side, extreme, tails[:, None] / columns)
            reaches.append(np.where(is_inward | is_bounded, np.minimum(reach, bound), reach))
        return np.array(reaches)

    def _resampled(self, resamples: int, rng: np.random.Generator) -> tuple[Floats, Floats, Floats]:
        """Each resample's shift of the mean and its standard error, in units of the data's."""
        pool_of = rng.permutation(len(self.sizes)) % _MOST_DRAWN
        sizes = np.bincount(pool_of, self.sizes)
        count, residuals = len(sizes), np.zeros((len(sizes), self.sums.shape[1]))
        np.add.at(residuals, pool_of, self.sums - np.outer(self.sizes, self.mean))
        error = np.sqrt((residuals**2).sum(axis=0)) / sizes.sum()
        residuals /= np.where(error > 1e-12 * np.abs(self.mean), error, np.inf)
        picks = rng.integers(count, size=(resamples, count)) + count * np.arange(resamples)[:, None]
        times = np.bincount(picks.ravel(), minlength=picks.size).reshape(picks.shape) * 1.0
        totals = times @ sizes[:, None]
        shifts = times @ residuals / totals
        squares = times @ residuals**2 - 2 * shifts * (times @ (residuals * sizes[:, None]))
        squares += shifts**2 * (times @ sizes[:, None] ** 2)
        return shifts, np.sqrt(np.maximum(squares, 0)) / totals, error


def levels(alpha: float) -> Floats:
    """The levels at which an interval is made to find its p. The first is `alpha`."""
    return np.r_[alpha, np.geomspace(1e-4, 0.99, 60)]


def p_of(effect: Floats, reaches: Floats, alphas: Floats) -> Floats:
    """The least level at which the interval leaves out zero, or 0 if it does so at every one."""
    excludes = np.where(effect > 0, reaches[0], reaches[1]) < np.abs(effect)
    return np.where(excludes.all(axis=0), 0, np.where(excludes, alphas[:, None], 1).min(axis=0))
