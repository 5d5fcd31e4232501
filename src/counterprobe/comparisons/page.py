"""A comparison's report."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from counterprobe.comparisons.figures import columns_figure, depth_figure
from counterprobe.comparisons.outcome import column_title, difference_unit, finding_name
from counterprobe.report import (
    Block,
    Opening,
    Page,
    Plot,
    Reading,
    Section,
    Table,
    Text,
    amount,
    counted,
    listed,
    percent,
)
from counterprobe.runs import StoredRun
from counterprobe.stats.verdicts import ALPHA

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
    "One run above its controls and another unclear is not a difference. Only the panels "
    "against the first run test that.",
)
_DEPTH_CAVEAT = "Equal relative depth is a convention. It does not make two layers do the same job."
_UNPAIRED_CAVEAT = (
    "Runs on other data differ in every way in which their samples do, so an unpaired difference "
    "does not say which of those matters."
)


def describe(run: StoredRun) -> Page:
    names = list(run.settings["runs"])
    effects, differences = run.table("effects"), run.table("differences")
    by_depth = {row.measure for row in differences.itertuples() if _has_depth(row)}
    # A comparison from the first release has only the title and the axis.
    unknown = {"unit": "", "asked": "", "meaning": ""}
    measures = {
        measure: unknown | about | ({"unit": "×"} if measure in by_depth else {})
        for measure, about in run.recorded["measures"].items()
    }
    plots = [
        _plot(measure, about, effects, differences, names) for measure, about in measures.items()
    ]
    quoted = _quoted_rows(run, differences)
    return Page(
        title=f"Do{'es' if len(names) == 2 else ''} {listed(names[1:])} differ from {names[0]}?",
        subtitle=f"{counted(len(names), 'run')} of the {run.recorded['study']} study",
        opening=_opening(names, measures, effects, quoted),
        readings={name: _reading(row, measures[row.measure]) for name, row in quoted.items()},
        baseline=f"the same result in {names[0]}",
        sections=[
            Section("Effects and differences", plots),
            Section("What differs between the runs", _settings(run, names)),
        ],
        method=[*_METHOD, *([_DEPTH] if by_depth else [])],
        caveats=[
            *_CAVEATS,
            *([_DEPTH_CAVEAT] if by_depth else []),
            *([] if differences["paired"].all() else [_UNPAIRED_CAVEAT]),
        ],
        headlines=list(run.findings)[: max(_LEADING_FINDINGS, len(names) - 1)],
    )


def _quoted_rows(run: StoredRun, differences: pd.DataFrame) -> dict[str, Any]:
    """The row of the differences that each finding quotes."""
    findings, quoted = run.findings, {}
    for row in differences.itertuples():
        name = finding_name(row.measure, "effect" if _has_depth(row) else row.column, row.run)
        if name not in quoted or row.effect == findings[name].effect:
            quoted[name] = row
    return quoted


def _has_depth(row: Any) -> bool:
    """One table holds the measures over depth and those with named columns."""
    return pd.notna(getattr(row, "depth", None))


def _subject(row: Any, about: Mapping[str, str]) -> str:
    return about["title"] if _has_depth(row) else column_title(about["title"], row.column)


def _reading(row: Any, about: Mapping[str, str]) -> Reading:
    return Reading(f"{_subject(row, about)}: {row.run} against {row.against}", about["title"])


def _opening(
    names: Sequence[str],
    measures: Mapping[str, Mapping[str, str]],
    effects: pd.DataFrame,
    quoted: Mapping[str, Any],
) -> Opening:
    tested = [row for row in quoted.values() if not row.untested]
    clear = [row for row in tested if row.verdict in ("above", "below")]
    # A p holds within one run's measure. Among many of those, chance alone gives a clear one.
    families = len({(row.measure, row.run) for row in tested})
    firm = [row for row in clear if row.p * families <= ALPHA]
    row = (firm or clear or tested or list(quoted.values()))[0]
    about = measures[row.measure]
    is_same = all(row.verdict == "negligible" for row in quoted.values())
    if not tested:
        answer = f"No test is possible: {row.untested}."
    elif clear:
        doubt = "" if firm else ", but so many tests can give that by chance"
        answer = (
            f"{'Yes' if firm else 'Perhaps'}, in {len(clear)} of {counted(len(tested), 'test')}"
            f"{doubt}. {_subject(row, about)}: {_size(row, about)}."
        )
    elif is_same:
        answer = f"No. The difference is negligible in each of {counted(len(tested), 'test')}."
    else:
        answer = (
            f"A difference is not shown in {counted(len(tested), 'test')}, which does not prove "
            f"that there is none. {_subject(row, about)}: {_size(row, about)}."
        )
    sizes = effects[effects["measure"] == row.measure].groupby("run", sort=False)["samples"].first()
    same = "the same samples" if all(r.paired for r in quoted.values()) else "their own samples"
    return Opening(
        asked=about["asked"] or "Each run's own report says that.",
        example=f"The runs are {listed(f'{name} (n = {size:,})' for name, size in sizes.items())}, "
        f"compared on {same}.",
        did=f"We tested whether each run's results differ from those of {names[0]} by more than "
        f"chance. One of them is “{about['title']}”. {about['meaning']}",
        answer=answer,
        news="neutral" if firm or is_same else "unsettled",
    )


def _size(row: Any, about: Mapping[str, str]) -> str:
    unit = about["unit"]
    if _has_depth(row):
        return (
            f"at {percent(row.depth)} of the way through the model, the effect in {row.run} is "
            f"{amount(row.effect, unit)} that in {row.against}"
        )
    size = amount(abs(row.effect), difference_unit(unit))
    side = "higher" if row.effect >= 0 else "lower"
    measured = "" if unit else f", measured as {about['axis']}"
    return f"{row.run} is {size} {side} than {row.against}{measured}"


def _plot(
    measure: str,
    about: Mapping[str, str],
    effects: pd.DataFrame,
    differences: pd.DataFrame,
    names: Sequence[str],
) -> Plot:
    own, between = (table[table["measure"] == measure] for table in (effects, differences))
    title, axis, unit = about["title"], about["axis"], about["unit"]
    if by_depth := _has_depth(next(own.itertuples())):
        figure = depth_figure(own, between, names, title, axis)
    else:
        figure = columns_figure(own, between, names, title, axis, unit)
    caption = (
        f"{title}, with 95 % intervals: first each run, then each against {names[0]}. "
        f"{about['meaning']}"
    ).strip()
    if apart := list(between["run"][between["effect"].isna()].unique()):
        caption += f" The values of {listed(apart)} are on another scale, so do not compare them."
    compared = f"effect ÷ effect in {names[0]}" if by_depth else f"less {names[0]}"
    numbers = [
        _numbers(own, "each run", axis, unit),
        _numbers(between, f"each against {names[0]}", compared, difference_unit(unit)),
    ]
    return Plot(measure, figure, caption, numbers)


def _numbers(rows: pd.DataFrame, caption: str, effect: str, unit: str) -> Table:
    shown = rows.drop(columns=["measure", "against"], errors="ignore").replace("", np.nan)
    if "layer" in shown:
        shown["layer"] = shown["layer"].astype("Int64")
    headings = {
        "at_noise_floor": "too small to measure",
        "effect": effect,
        "column": "measure",
        "more": "more that would settle it",
        "untested": "why there is no test",
    }
    units = {"effect": unit, "depth": "%"}
    return Table(shown.dropna(axis=1, how="all"), caption, headings=headings, units=units)


def _settings(run: StoredRun, names: list[str]) -> list[Block]:
    if not (differing := run.recorded["differing_settings"]):
        return [Text("Their settings are the same.")]
    columns = {key: [str(value)[:120] for value in values] for key, values in differing.items()}
    return [Table(pd.DataFrame({"run": names} | columns))]
