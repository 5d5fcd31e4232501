"""The robust scaler, fitted on observed training rows alone."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from sklearn.preprocessing import RobustScaler

from counterprobe.arrays import Floats
from counterprobe.evidence.data.samples import Stream

# In interquartile ranges. Audio features hold finite outliers that would swamp a whole sample.
CLIP = 10.0

_VALUES_AT_ONCE = 1 << 25


@dataclass(frozen=True, eq=False)
class Scaler:
    median: Floats
    spread: Floats

    @classmethod
    def fit(cls, streams: Sequence[Stream]) -> "Scaler":
        size = streams[0].rows.shape[1]
        step = max(1, _VALUES_AT_ONCE // sum(int(stream.observed.sum()) for stream in streams))
        fits = []
        for start in range(0, size, step):
            columns = slice(start, start + step)
            rows = np.concatenate([s.values(columns)[s.observed] for s in streams], dtype=float)
            with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
                fits.append(RobustScaler().fit(rows))
        median = np.concatenate([fit.center_ for fit in fits])
        spread = np.concatenate([fit.scale_ for fit in fits])
        # A feature that training never saw has untrained weights, so it is scaled to nothing.
        return cls(np.nan_to_num(median), np.where(np.isnan(spread), np.inf, spread))

    def __call__(self, values: Floats) -> Floats:
        """Scaled and clipped, with the median in place of NaN."""
        scaled = np.clip((values - self.median) / self.spread, -CLIP, CLIP).astype(np.float32)
        return np.where(np.isnan(scaled), np.float32(0), scaled)
