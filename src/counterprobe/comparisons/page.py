"""A comparison's report."""

import pandas as pd

from counterprobe.comparisons.figures import columns_figure, depth_figure
from counterprobe.report import Page, Plot, Section, Table, Text, counted, listed
from counterprobe.report.page import Block
from counterprobe.runs import StoredRun

_LEADING_FINDINGS = 3
_METHOD = (
    "Runs that share any sample are on the same data. They are compared on the samples that all "
    "of them kept, and each run's own effect is computed again on just those.",
    "On the same data a difference is paired: each sample's effect in one run less its effect in "
    "the first, tested by flipping the signs of whole clusters. On other data both Welch's and the "
    "pooled t test must find it, on cluster-robust errors. Above means a larger effect than the "
    "first run's.",
)
_DEPTH = (
    "A layer's relative depth is its number divided by the model's number of layers. Differences "
    "are taken at the shallower model's layers, with the deeper one's log effect interpolated."
)
_CAVEATS = (
    "An interval holds for all of a figure's rows or depths at once, but is not corrected across "
    "runs or across figures.",
    "A difference is between these particular models or fits. To see how much another seed would "
    "change, compare seeds.",
    "One run above its controls and another unclear is not a difference. Only the right-hand "
    "panels test that.",
)
_DEPTH_CAVEAT = "Equal relative depth is a convention. It does not make two layers do the same job."
_UNPAIRED_CAVEAT = (
    "Runs on other data differ in every way in which their samples do, so an unpaired difference "
    "does not say which of those matters."
)


def describe(run: StoredRun) -> Page:
    names, effects, differences = (
        list(run.settings["runs"]),
        run.table("effects"),
        run.table("differences"),
    )
    by_depth = "depth" in effects
    plots: list[Block] = []
    tables: list[Block] = []
    for measure, about in run.recorded["measures"].items():
        own, between = (table[table["measure"] == measure] for table in (effects, differences))
        figure = (depth_figure if by_depth else columns_figure)(own, between, names, **about)
        caption = (
            f"{about['title']}, with 95 % intervals. Left: each run. "
            f"Right: each against {names[0]}."
        )
        if apart := list(between["run"][between["effect"].isna()].unique()):
            caption += (
                f" The values of {listed(apart)} are on another scale, so do not compare them."
            )
        plots.append(Plot(measure, figure, caption))
        for rows, what in ((own, "each run"), (between, "differences")):
            shown = rows.drop(columns="measure").replace("", None).dropna(axis=1, how="all")
            tables.append(Table(shown, f"{about['title']}: {what}", folded=True))
    return Page(
        title=f"{listed(names[1:])} against {names[0]}",
        subtitle=f"{counted(len(names), 'run')} of the {run.recorded['study']} study",
        sections=[
            Section("Effects and differences", plots),
            Section("What differs between the runs", _settings(run, names)),
            Section("The figures' numbers", tables),
        ],
        method=[*_METHOD, *([_DEPTH] if by_depth else [])],
        caveats=[
            *_CAVEATS,
            *([_DEPTH_CAVEAT] if by_depth else []),
            *([] if differences["paired"].all() else [_UNPAIRED_CAVEAT]),
        ],
        headlines=list(run.findings)[: max(_LEADING_FINDINGS, len(names) - 1)],
    )


def _settings(run: StoredRun, names: list[str]) -> list[Block]:
    if not (differing := run.recorded["differing_settings"]):
        return [Text("Their settings are the same.")]
    columns = {key: [str(value)[:120] for value in values] for key, values in differing.items()}
    return [Table(pd.DataFrame({"run": names} | columns))]
