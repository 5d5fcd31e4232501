"""Which runs are on the same data, and which samples all of those kept."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import reduce

import numpy as np
import pandas as pd
from scipy.sparse.csgraph import connected_components

from counterprobe.arrays import Bools, Floats
from counterprobe.comparisons.scores import Scores


@dataclass(frozen=True, eq=False)
class Matched:
    """One run's scores, with the samples that enter the comparison."""

    scores: Scores
    data_set: int
    """Runs with the same number share their samples, and are compared in pairs."""
    common: pd.Index

    @property
    def kept(self) -> Bools:
        return self.scores.samples.index.isin(self.common)

    @property
    def clusters(self) -> pd.Series:
        return self.scores.samples["cluster"].loc[self.common]

    def in_order(self, values: Floats) -> Floats:
        """The rows of the common samples, in an order that the data set's runs share."""
        return values[self.scores.samples.index.get_indexer(self.common)]


def match(runs: Mapping[str, Scores]) -> dict[str, Matched]:
    """Runs that share any sample are on one data set, and keep only what they all have."""
    known = [scores.samples.index for scores in runs.values()]
    linked = [[first.isin(second).any() for second in known] for first in known]
    count, data_sets = connected_components(np.array(linked))
    common = [
        reduce(
            pd.Index.intersection, (k for k, n in zip(known, data_sets, strict=True) if n == number)
        )
        for number in range(count)
    ]
    return {
        name: Matched(scores, int(number), common[number])
        for (name, scores), number in zip(runs.items(), data_sets, strict=True)
    }
