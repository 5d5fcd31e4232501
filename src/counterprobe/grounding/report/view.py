"""A stored run as the report's sections read it, and the tables and figures that they share."""

from collections.abc import Sequence

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from counterprobe.grounding.method.probe import Description
from counterprobe.grounding.method.probes import stored_probes
from counterprobe.grounding.method.readouts import Readout
from counterprobe.grounding.results.series import LABELS, column_names
from counterprobe.grounding.results.stored import Label, stored_rows, stored_samples
from counterprobe.report import Plot, Table, shortened
from counterprobe.report.style import can_wrap
from counterprobe.runs import StoredRun

FIGURES = ["effect", "low", "high", "p", "verdict"]
MOST_GROUPS = 12
_TURNED = {
    "target_turns_wrong": "right answers that the target turns wrong",
    "controls_turn_wrong": "that the controls turn wrong",
}


class View:
    def __init__(self, run: StoredRun) -> None:
        self.run, self.probes, self.samples = run, stored_probes(run), stored_samples(run)
        self.findings, self.metrics, self.by = run.findings, run.metrics, run.settings["by"]
        self.summaries: dict[str, str] = self.metrics.get("summaries", {})
        self.noun: str = run.recorded.get("cluster_noun", "image")

    def rows(self, table: str, **labels: Label) -> pd.DataFrame:
        return stored_rows(self.run, table, **labels)

    def effects(self, readout: Readout, probe: Label) -> pd.DataFrame:
        """Those on all questions, which have no `group`, and then each group's."""
        rows = self.rows(readout.effects_table, probe=probe, readout=readout.name)
        groups = self.rows(f"{readout.effects_table}_by_group", probe=probe, readout=readout.name)
        rows = pd.concat([rows, groups], ignore_index=True) if len(groups) else rows
        rows = rows.reindex(columns=rows.columns.union(["group", "path", *LABELS]))
        return rows.astype({"group": "string"})

    def owner(self, name: str) -> Description:
        """Of a finding or a curve: the longest match, since one name may begin with another."""
        matching = (probe for probe in self.probes if f"{name}_".startswith(f"{probe.name}_"))
        return max(matching, key=lambda probe: len(probe.name), default=self.probes[0])


def plot(
    probe: Description, name: str, figure: Figure, caption: str, numbers: Sequence[Table]
) -> Plot:
    """An exported figure has no caption, so its title names its probe."""
    title = shortened(probe.heading, 70)
    if not title.casefold().endswith(f"({probe.name})"):
        title += f" ({probe.name})"
    figure.suptitle(title, fontsize=10, wrap=can_wrap(title))
    return Plot(name, figure, caption, numbers)


def layer_axis(axes: Axes) -> None:
    axes.set_xlabel("layer")
    axes.xaxis.set_major_locator(MaxNLocator(8, integer=True, steps=[1, 2, 4, 5, 10]))


def ratio_name(probe: Description) -> str:
    return f"{probe.noun} ÷ controls"


def effects_table(rows: pd.DataFrame, unit: str, caption: str, *, folded: bool = False) -> Table:
    rows = rows.assign(where=[name or None for name in column_names(rows)])
    rows["verdict"] = rows["verdict"].fillna("no test")
    shown = rows.reindex(columns=["group", "path", "where", *FIGURES, "samples", *_TURNED])
    units = {"effect": unit} | dict.fromkeys(_TURNED, "%")
    headings = {"samples": "questions"} | _TURNED
    return Table(shown.dropna(axis=1, how="all"), caption, folded, headings=headings, units=units)
