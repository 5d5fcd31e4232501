"""Tables with a row per sample and draw, as `contrast` takes them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from counterprobe.arrays import Floats
from counterprobe.report import interval, number
from counterprobe.stats import Contrast, contrast
from counterprobe.stats.contrasts import columns_of


@dataclass(frozen=True, eq=False)
class Compared:
    """A contrast, with the means of its two sides."""

    result: Contrast
    target: Floats
    control: Floats

    def figures(self, column: int = 0) -> str:
        """The difference and its interval, or why there is none, to stand in brackets."""
        result = self.result
        if reason := result.reason[column]:
            return f"no test: {reason}"
        bounds = interval(result.low[column], result.high[column])
        return f"difference {number(result.effect[column])}, 95 % interval {bounds}"

    def rows(self, **labels: object) -> pd.DataFrame:
        tested = columns_of(self.result)
        return pd.DataFrame(labels | {"top": self.target, "random": self.control} | tested)


@dataclass(frozen=True, eq=False)
class Tester:
    """Contrasts on the linear scale, with the samples of one video resampled together."""

    clusters: pd.Series
    """By sample."""
    seed: int

    @classmethod
    def of(cls, predictions: pd.DataFrame, seed: int) -> "Tester":
        rows = predictions.set_index("sample")
        alone = "sample " + rows.index.to_series().astype(str)
        return cls(("video " + rows.video).where(rows.video != "", alone), seed)

    def compare(self, samples: pd.Index, target: Floats, controls: Floats) -> Compared:
        """`target` is samples × columns, and `controls` samples × draws × columns."""
        clusters = self.clusters.loc[samples].to_numpy()
        result = contrast(target, controls, clusters=clusters, scale="linear", seed=self.seed)
        # A permutation can cancel an effect exactly, which should read 0 and not 1e-18.
        cancelled = np.abs(result.effect) < 1e-12 * np.abs(target).max(axis=0)
        result = replace(result, effect=np.where(cancelled, 0, result.effect))
        return Compared(result, target.mean(axis=0), controls.mean(axis=(0, 1)))

    def compare_draws(self, rows: pd.DataFrame, columns: Sequence[str]) -> Compared:
        """Draw 0 of each sample against its further draws. The rows are in that order."""
        samples = pd.Index(rows["sample"].unique())
        values = rows[list(columns)].to_numpy(float).reshape(len(samples), -1, len(columns))
        return self.compare(samples, values[:, 0], values[:, 1:])

    def means(self, rows: pd.DataFrame) -> pd.DataFrame:
        """For a frame indexed by sample, each column's mean and interval."""
        values = rows.to_numpy(float)
        found = self.compare(rows.index, values, np.zeros_like(values)[:, None]).result
        columns = {"mean": found.effect, "low": found.low, "high": found.high}
        return pd.DataFrame(columns, index=rows.columns)
