"""The section on effects on the answer, and on any other readout whose trials have labels."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from textwrap import fill
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from counterprobe.grounding.method.probe import Description
from counterprobe.grounding.method.readouts import ACCURACY, Readout, readout_named
from counterprobe.grounding.report.view import (
    FIGURES,
    MOST_GROUPS,
    View,
    effects_table,
    layer_axis,
    plot,
    ratio_name,
)
from counterprobe.grounding.results.series import column_names
from counterprobe.report import Block, Plot, Table, Text, capitalised, drawing, shortened
from counterprobe.report.style import CONTROL, NEUTRAL, TARGET, percent_axis, ratio_axis

Effects = Mapping[Readout, pd.DataFrame]
_CONDITIONS = {"clean": "unmasked", "target": "target masked", "control": "control masked"}
_CONDITIONS |= {"grey": "grey image", "no_image": "no image", "majority": "majority answer"}


def on_answers(view: View) -> Iterator[Block]:
    for probe in (probe for probe in view.probes if not probe.describes):
        readouts = list(dict.fromkeys([ACCURACY, *map(readout_named, probe.readouts)]))
        if probe.repair or probe.name == "heads":
            # Their answers have a section of their own.
            readouts = [readout for readout in readouts if readout.table != ACCURACY.table]
        elif probe.name in view.summaries:
            yield Text(view.summaries[probe.name])
        # Right answers and confidence are two views of one experiment, and share a figure.
        views, parts = {}, {}
        for readout in readouts:
            rows = view.effects(readout, probe.name)
            paths = rows["path"][rows["group"].isna()]
            if "donors" in probe.needs and paths.is_unique and paths.notna().any():
                parts[readout], rows = rows[rows["path"].notna()], rows[rows["path"].isna()]
            is_single = rows["group"].isna().sum() == 1 and readout.scale == "linear"
            if is_single and readout.table == ACCURACY.table:
                views[readout] = rows
            elif is_single:
                yield _single(view, probe, {readout: rows})
            elif len(rows):
                yield from _by_column(view, probe, readout, rows)
        if views:
            yield _single(view, probe, views)
        if parts:
            yield _parts(probe, parts)
        if len(letters := view.rows("letters", probe=probe.name)):
            yield _letters(probe, letters.drop(columns="probe"))


def _single(view: View, probe: Description, effects: Effects) -> Plot:
    """Each readout has one effect on all questions, and one in each group."""
    effects = {r: rows.fillna({"group": "all questions"}) for r, rows in effects.items()}
    numbers, shares = _numbers(effects), None
    readout, rows = list(effects.items())[-1]
    caption = f"{capitalised(probe.target)}, against {probe.control}."
    every = view.rows("accuracies", probe=probe.name)
    if readout.table == ACCURACY.table and len(every):
        names = _CONDITIONS
        if {"donors", "choices"}.intersection(probe.needs):
            names = names | {"target": f"own {view.noun}", "control": "someone else's"}
            if "choices" in probe.needs:
                names |= {"target": "published order", "control": "other orders"}
            every = every[every["variant"] != "clean"]
            caption = f"The model's answers with {probe.target}, against {probe.control}."
        shares = every[every["group"].isna()].assign(name=every["variant"].replace(names))
        numbers.insert(0, accuracy_table(every, view.by, names))
        if (used := shares["samples"].max()) < len(view.samples):
            caption += (
                f" The accuracies are over the {used:,} of {len(view.samples):,} questions that "
                "this experiment could score, so they can differ from the overall one."
            )
    if len(rows) > 1:
        caption += f" Groups are by {view.by}, not corrected for one another."
    if len(rows) > MOST_GROUPS + 1:
        caption += f" The {MOST_GROUPS} largest are drawn."
        effects = {r: own.nlargest(MOST_GROUPS + 1, "samples") for r, own in effects.items()}
    name = probe.name if readout is ACCURACY else probe.finding(readout.name) or probe.name
    return plot(probe, name, points_figure(effects, "group", shares), caption, numbers)


def _parts(probe: Description, effects: Effects) -> Plot:
    """One point for each path, such as each image that was swapped alone."""
    titles = {path: _path_title(probe, path) for path in probe.paths}
    effects = {readout: rows.replace({"path": titles}) for readout, rows in effects.items()}
    drawn = {readout: rows[rows["group"].isna()] for readout, rows in effects.items()}
    caption = "What is lost when only one thing about what the model is shown changes."
    figure = points_figure(drawn, "path", None)
    return plot(
        replace(probe, title="What is needed?"),
        f"{probe.name}_parts",
        figure,
        caption,
        _numbers(effects),
    )


def _numbers(effects: Effects) -> list[Table]:
    return [effects_table(rows, r.unit, capitalised(_effect_on(r))) for r, rows in effects.items()]


def _effect_on(readout: Readout) -> str:
    return f"effect on {readout.subject or readout.name}"


def _axis_label(readout: Readout) -> str:
    return f"{_effect_on(readout)} ({readout.unit})" if readout.unit else _effect_on(readout)


def _path_title(probe: Description, path: Any) -> str:
    if pd.isna(path):
        return f"{capitalised(probe.target)}, less {probe.control}"
    return probe.paths.get(path, {}).get("title", path)


def accuracy_table(
    rows: pd.DataFrame, by: str | None, names: Mapping[str, str] = _CONDITIONS
) -> Table:
    rows = rows.replace({"variant": names}).fillna({"group": "all questions"})
    shown = [*(["group"] if by else []), "variant", "accuracy", "low", "high", "samples"]
    headings = {"variant": "condition", "group": by or "", "samples": "questions"}
    units = dict.fromkeys(["accuracy", "low", "high"], "%")
    caption = f"Right answers by {by}" if by else "Right answers"
    return Table(rows[shown], caption, len(rows) > MOST_GROUPS, headings=headings, units=units)


def points_figure(effects: Effects, named_by: str, accuracies: pd.DataFrame | None) -> Figure:
    """A panel for the `accuracies`, each of which has a `name`, and one for each readout."""
    tables = [*([] if accuracies is None else [accuracies]), *effects.values()]
    figure = Figure(figsize=(7.6 if tables[1:] else 4.6, 1.7 + 0.33 * max(map(len, tables))))
    panels = list(figure.subplots(1, len(tables), squeeze=False)[0])
    if accuracies is not None:
        _draw_accuracies(panels.pop(0), accuracies)
    for axes, (readout, rows) in zip(panels, effects.items(), strict=True):
        # A lone point is named too, or it would seem to belong to the bar beside it.
        width = 22 if len(rows) > 1 else 9
        names = [fill(name, width, max_lines=2, placeholder="…") for name in rows[named_by]]
        drawing.draw_effects(axes, rows, names)
        axes.set_xlabel(fill(_axis_label(readout), 24))
        axes.locator_params("x", nbins=4)
        if readout.unit == "points":
            percent_axis(axes.xaxis)
    drawing.legend_below(figure)
    return figure


def _draw_accuracies(axes: Axes, rows: pd.DataFrame) -> None:
    colours = rows["variant"].map({"target": TARGET, "control": CONTROL}).fillna(NEUTRAL)
    axes.barh(range(len(rows)), rows["accuracy"], 0.6, color=list(colours), alpha=0.75)
    drawing.draw_intervals(axes, range(len(rows)), rows, "black")
    drawing.name_rows(axes, [shortened(name, 24) for name in rows["name"]])
    axes.set(xlabel="right answers (%)", xlim=(0, 1))
    percent_axis(axes.xaxis)


def _by_column(
    view: View, probe: Description, readout: Readout, rows: pd.DataFrame
) -> Iterator[Block]:
    name = probe.finding(readout.name) or probe.name
    if readout.scale == "log" and len(view.rows("layers", probe=name)):
        name += "_at"
    whole, groups = rows[rows["group"].isna()], rows[rows["group"].notna()]
    caption = (
        f"{probe.heading}{'' if probe.heading.endswith('?') else '.'} Each point is one "
        "effect, and its line a 95 % interval that holds for all the points of its panel."
    )
    numbers = [effects_table(whole, readout.unit, "Every effect")]
    yield plot(probe, name, columns_figure(probe, readout, whole), caption, numbers)
    if len(groups):
        caption = f"The {probe.name} probe by {view.by}, not corrected across groups"
        yield effects_table(groups, readout.unit, caption, folded=True)


def columns_figure(probe: Description, readout: Readout, effects: pd.DataFrame) -> Figure:
    """One panel for each path, with its effect in each window of layers or under each label."""
    paths = effects.groupby("path", dropna=False, sort=False)
    none = 1 if readout.scale == "log" else 0
    figure = Figure(figsize=(7.6, 1.1 + (1.25 if paths.ngroups > 1 else 2) * paths.ngroups))
    panels = figure.subplots(paths.ngroups, squeeze=False)[:, 0]
    for axes, (path, rows) in zip(panels, paths, strict=True):
        # An edit of all later layers is larger than the others, and has its own scale.
        if axes is not panels[0] and "onward" not in probe.paths.get(path, {}):
            axes.sharey(panels[0])
        # Bars would pin the axis to their foot, and hide the controls' line behind it.
        axes.use_sticky_edges = False
        drawing.draw_controls(axes, none, across=False)
        if rows["first_layer"].notna().all() and rows[["at", "layer"]].isna().all(axis=None):
            first, last = rows["first_layer"], rows["last_layer"].fillna(rows["first_layer"])
            x, width = (first + last).to_numpy(float) / 2, (last - first).to_numpy(float) + 0.8
            axes.bar(x, rows["effect"] - none, width, none, color=TARGET, alpha=0.2, linewidth=0)
            layer_axis(axes)
        elif rows["layer"].notna().all() and rows["layer"].is_unique:
            x = rows["layer"].to_numpy(float)
            layer_axis(axes)
        else:
            x, step = np.arange(len(rows), dtype=float), -(-len(rows) // 12)
            names = [shortened(name, 24) for name in column_names(rows)]
            axes.set_xticks(x[::step], names[::step], rotation=30, ha="right")
        drawing.draw_intervals(axes, x, rows, across=False)
        drawing.draw_verdicts(axes, x, rows, across=False)
        axes.set_title(shortened(_path_title(probe, path), 70), fontsize=9)
        axes.set_xlabel(axes.get_xlabel() if axes is panels[-1] else "")
    if readout.scale == "log":
        ratio_axis(panels[0], effects[FIGURES[:3]].to_numpy(float))
    figure.supylabel(ratio_name(probe) if none else _axis_label(readout), fontsize=9)
    drawing.legend_below(figure)
    return figure


def _letters(probe: Description, rows: pd.DataFrame) -> Plot:
    figure = Figure(figsize=(4.2, 2.7))
    axes, x = figure.subplots(), np.arange(len(rows))
    axes.bar(x - 0.2, rows["picked"], 0.4, color=TARGET, label="the model picks it")
    axes.bar(x + 0.2, rows["right"], 0.4, color=CONTROL, label="it is right")
    drawing.draw_intervals(axes, x - 0.2, rows, "black", across=False)
    axes.set_xticks(x, rows["letter"])
    axes.set(xlabel="letter", ylabel="share of answers (%)")
    percent_axis(axes.yaxis)
    drawing.legend_below(figure)
    caption = "How often the model picks each letter over all orders, and how often it is right."
    headings = {"as_published": "picked in the published order"}
    numbers = Table(rows, headings=headings, units=dict.fromkeys(rows.columns[1:], "%"))
    return plot(probe, f"{probe.name}_letters", figure, caption, [numbers])
