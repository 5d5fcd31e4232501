"""Values that come in clusters, and how far their mean may be off if a rare kind is missing."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from counterprobe.arrays import Floats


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

    @property
    def residuals(self) -> Floats:
        """Each cluster's part in the error of the mean."""
        residuals = self.sums - np.outer(self.sizes, self.mean)
        # What is left of equal values is rounding.
        residuals[np.abs(residuals) <= 1e-12 * np.abs(self.sums)] = 0
        return residuals / self.sizes.sum()

    @property
    def error(self) -> Floats:
        """The cluster-robust standard error of the mean."""
        count = len(self.sizes)
        return np.sqrt((self.residuals**2).sum(axis=0) * count / max(count - 1, 1))

    @property
    def jackknife_error(self) -> Floats:
        """Leaving each cluster out in turn keeps a large one from hiding its own influence."""
        total, count = self.sizes.sum(), len(self.sizes)
        shifts = self.residuals * total / np.maximum(total - self.sizes, 1)[:, None]
        return np.sqrt((shifts**2).sum(axis=0) * (count - 1) / count)

    def farthest(self, largest: float, tail: float) -> Floats:
        """Below and above: `bounded_reach` where no long tail can hide, and otherwise infinite.

        None can if the values lie within `largest`, or if most of them are tied.
        """
        ordered = np.sort(self.own_means, axis=0)
        ties = (np.diff(ordered, axis=0) < 1e-12).sum(axis=0)
        is_bounded = (ties >= (len(ordered) - 1) / 2) | (np.abs(ordered).max(axis=0) <= largest)
        reaches = [self.bounded_reach(side, largest, tail) for side in (-1, 1)]
        return np.where(is_bounded, reaches, np.inf)

    def unseen_share(self, tail: float) -> float:
        """The exact bound on the share of clusters of a kind that none of these is."""
        return float(1 - tail ** (self.sizes @ self.sizes / self.sizes.sum() ** 2))

    def bounded_reach(self, side: int, largest: float, tail: float) -> Floats:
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
