"""A run's outcome, while the steps of its conclusion add to it."""

from collections import defaultdict
from typing import Any

import pandas as pd

from counterprobe.grounding.results.effects import effects
from counterprobe.grounding.results.series import Series
from counterprobe.grounding.results.stored import stored_samples
from counterprobe.report import counted, sentences
from counterprobe.runs import Finding, StoredRun


class Draft:
    def __init__(self, run: StoredRun) -> None:
        self.run, self.seed, self.samples = run, run.settings["seed"], stored_samples(run)
        self.groups = dict(sorted(self.samples.index.groupby(self.samples["group"]).items()))
        self.metrics: dict[str, Any] = {}
        self.warnings: list[str] = []
        self.findings: dict[str, Finding] = {}
        self.further: dict[str, Finding] = {}
        """Findings that come after all others."""
        self.tables: dict[str, list[pd.DataFrame]] = defaultdict(list)

    def add(self, table: str, rows: pd.DataFrame, **labels: str | None) -> None:
        """The `labels` become the first columns."""
        columns = {name: pd.array([label] * len(rows), "str") for name, label in labels.items()}
        self.tables[table].append(rows.assign(**columns)[[*labels, *rows.columns]])

    def add_effects(self, series: Series, suffix: str = "") -> pd.DataFrame:
        """Test a series, whole and in each group, and return the whole's `effects`."""
        table, name = effects(series, self.seed), series.readout.effects_table
        probe = series.probe.name
        labels = {"probe": probe + suffix, "path": series.path, "readout": series.readout.name}
        self.add(name, table, **labels)
        left_out = len(series.units) if self.groups else 0
        for group, members in self.groups.items():
            if (part := series.of_samples(members)).is_scored.any():
                self.add(f"{name}_by_group", effects(part, self.seed), **labels, group=group)
            left_out -= len(part.units)
        if left_out and series.units["partner"].notna().any():
            self.warnings.append(
                f"Of the {probe} probe's {counted(len(series.units) // 2, 'pair')}, "
                f"{left_out // 2:,} span two values of {self.run.settings['by']}, and are in no "
                "group. Give --by a field that is the same for all the questions on an image."
            )
        return table

    def add_summary(self, name: str, *parts: str | None) -> None:
        """Sentences that the terminal shows after the findings."""
        if text := sentences(*parts):
            self.metrics.setdefault("summaries", {})[name] = text
