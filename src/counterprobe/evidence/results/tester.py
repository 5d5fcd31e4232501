"""The tests that all findings share, with a cluster's samples and all copies taken together."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from counterprobe.arrays import Floats
from counterprobe.evidence.tables import clusters_of
from counterprobe.runs import Finding, StoredRun
from counterprobe.stats import Contrast, contrast
from counterprobe.stats.donors import donor_contrast
from counterprobe.stats.verdicts import ALPHA, among, columns_of


@dataclass(frozen=True, eq=False)
class Compared:
    """A contrast, with the means of its two sides."""

    result: Contrast
    target: Floats
    control: Floats

    def finding(self, column: int = 0, **fields: Any) -> Finding:
        noun = "sample" if self.result.clusters == self.result.samples else "cluster"
        return Finding.of(self.result, column, noun=noun, **fields)

    def rows(self, **labels: object) -> pd.DataFrame:
        tested = columns_of(self.result)
        return pd.DataFrame(labels | {"top": self.target, "random": self.control} | tested)


@dataclass(frozen=True, eq=False)
class Tester:
    """Contrasts on the linear scale. `bounds` are the `margin` and `largest` of `contrast`."""

    clusters: pd.Series
    """By sample."""
    seed: int

    @classmethod
    def of(cls, run: StoredRun) -> "Tester":
        stated = run.table("predictions", ["sample", "video"]).set_index("sample").video
        return cls(clusters_of(stated, run.recorded["copies"]), run.settings["seed"])

    def compare(
        self, samples: pd.Index, target: Floats, controls: Floats, **bounds: Any
    ) -> Compared:
        """`target` is samples × columns, and `controls` samples × draws × columns."""
        clusters = self.clusters.loc[samples].to_numpy()
        found = contrast(
            target, controls, clusters=clusters, scale="linear", seed=self.seed, **bounds
        )
        # A permutation can cancel an effect exactly, which should read 0 and not 1e-18.
        cancelled = np.abs(found.effect) < 1e-12 * np.abs(target).max(axis=0)
        found = replace(found, effect=np.where(cancelled, 0, found.effect))
        return Compared(found, target.mean(axis=0), controls.mean(axis=(0, 1)))

    def compare_draws(self, rows: pd.DataFrame, columns: Sequence[str], **bounds: Any) -> Compared:
        """Draw 0 of each sample against its further draws. The rows are in that order."""
        samples = pd.Index(rows["sample"].unique())
        values = rows[list(columns)].to_numpy(float).reshape(len(samples), -1, len(columns))
        return self.compare(samples, values[:, 0], values[:, 1:], **bounds)

    def with_donors(self, rows: pd.DataFrame) -> pd.DataFrame:
        """The rows of `sample` and `donor` that can be tested, each sample's own first."""
        shown, lent = rows.donor.map(self.clusters), rows.donor != rows["sample"]
        # In a run that stopped or skipped samples, a cluster without results cannot lend either.
        rows = rows.assign(shown=shown, lent=lent)[shown.isin(shown[~lent])]
        rows = rows[rows.groupby("sample").donor.transform("size") > 1]
        return rows.sort_values(["sample", "lent"], kind="stable")

    def compare_donors(
        self, rows: pd.DataFrame, column: str, tests: int = 1, **bounds: Any
    ) -> Compared:
        """Of what `with_donors` returns, as one of so many `tests` that are corrected together."""
        wide = rows.assign(slot=rows.groupby("sample").cumcount()).set_index(["sample", "slot"])
        values = wide[column].astype(float).unstack().to_numpy()
        shown = wide.shown.unstack(fill_value="")
        # Many tests need more permutations, or none could reach its share of the error.
        bounds |= {"alpha": ALPHA / tests, "resamples": max(9999, 200 * tests)}
        found = donor_contrast(values, shown, seed=self.seed, **bounds)
        control = np.nanmean(values[:, 1:], axis=1, keepdims=True)
        return Compared(among(found, tests), values[:, :1].mean(axis=0), control.mean(axis=0))

    def means(self, rows: pd.DataFrame) -> pd.DataFrame:
        """For a frame indexed by sample, each column's mean and interval."""
        values = rows.to_numpy(float)
        found = self.compare(rows.index, values, np.zeros_like(values)[:, None]).result
        columns = {"mean": found.effect, "low": found.low, "high": found.high}
        return pd.DataFrame(columns, index=rows.columns)
