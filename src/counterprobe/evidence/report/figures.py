"""Figures of the data set as a whole. Call these inside `report.style.plot_style`."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from counterprobe.report import amount, shortened
from counterprobe.report.style import CONTROL, NEUTRAL, TARGET, percent_axis


def _in_percent(axes: Axes, label: str) -> None:
    axes.set(xlim=(0, 1), xlabel=f"{label} (%)")
    percent_axis(axes.xaxis)


def reliance_figure(rows: pd.DataFrame, classes: bool, loss: str) -> Figure:
    figure = Figure(figsize=(7.2, 1.3 + 0.4 * len(rows)))
    sides, tested = figure.subplots(1, 2, sharey=True)
    lines = np.arange(len(rows))
    sides.hlines(lines, rows.own, rows.control, color=NEUTRAL, lw=0.8)
    sides.plot(rows.own, lines, "o", color=TARGET, ms=7, label="as it is", clip_on=False)
    sides.plot(
        rows.control, lines, "s", color=CONTROL, ms=4, label="after the change", clip_on=False
    )
    if classes:
        _in_percent(sides, "accuracy")
    else:
        sides.set(xlim=(0, None), xlabel="mean absolute error")
    bounded = np.isfinite(rows[["low", "high"]]).all(axis=1).to_numpy()
    tested.axvline(0, color=CONTROL, ls="--", lw=1, label="no difference")
    tested.hlines(lines[bounded], rows.low[bounded], rows.high[bounded], color="black")
    tested.plot(rows.effect, lines, "D", color="black", ms=4, label="mean, 95 % interval")
    for line in lines[~bounded]:
        where = (rows.effect.iloc[line], line)
        tested.annotate("no test", where, (6, 4), textcoords="offset points", fontsize=7.5)
    tested.set_xlabel(loss)
    tested.margins(x=0.15)
    sides.set_yticks(lines, [shortened(name, 24) for name in rows.test])
    sides.set_ylim(len(rows) - 0.5, -0.5)
    figure.legend(loc="outside lower center", ncols=4, columnspacing=1.2)
    return figure


def deletion_figure(curves: pd.DataFrame, value: str) -> Figure:
    groups = list(curves.groupby(["method", "output"], sort=False))
    figure = Figure(figsize=(min(3.2 * len(groups) + 1, 7.6), 3.0))
    panels = figure.subplots(1, len(groups), squeeze=False)[0]
    for axes, ((method, output), rows) in zip(panels, groups, strict=True):
        _draw_curve(axes, rows)
        axes.set_title("Router weights" if method == "router" else f"Occlusion, {output}")
        axes.set_ylabel(
            f"drop in {value.replace('centred', 'centred logit')}"
            if output == "class"
            else "intensity lost"
        )
        if method == "router":
            axes.sharey(panels[0])
            axes.autoscale()
    figure.legend(
        *panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, columnspacing=1
    )
    return figure


def _draw_curve(axes: Axes, rows: pd.DataFrame) -> None:
    """The band is the difference's interval: where it clears the control, the two differ."""
    columns = ("percent", "top", "random", "low", "high")
    percents, top, random, low, high = (np.r_[0, rows[column]] for column in columns)
    axes.plot(percents, top, "o-", color=TARGET, ms=3, label="top-ranked bins")
    axes.plot(percents, random, "s--", color=CONTROL, ms=3, label="matched random spans")
    if np.isfinite(low).all():
        band, label = (random + low, random + high), "95 % interval"
        axes.fill_between(percents, *band, color=TARGET, alpha=0.2, lw=0, label=label)
    axes.axhline(0, color=NEUTRAL, lw=0.5)
    axes.set_xlabel("bins hidden (%)")


def shares_figure(shares: pd.DataFrame, shapley: pd.DataFrame) -> Figure:
    outputs, names = shares.output.unique(), list(shares.modality.unique())
    figure = Figure(figsize=(1.6 + 3 * len(outputs), 1.0 + 0.45 * len(names)))
    panels = figure.subplots(1, len(outputs), sharey=True, squeeze=False)[0]
    for axes, output in zip(panels, outputs, strict=True):
        own = shapley[shapley.output == output]
        for line, row in enumerate(shares[shares.output == output].itertuples()):
            if not len(dots := own[own.modality == row.modality]):
                axes.text(0.01, line, "absent", color=NEUTRAL, va="center")
                continue
            spread = np.linspace(-0.28, 0.28, len(dots))
            colours = np.where(dots.opposes, CONTROL, TARGET)
            axes.scatter(dots.share, line + spread, 7, colours, alpha=0.55, lw=0, clip_on=False)
            axes.plot([row.low, row.high], [line, line], color="black", lw=2)
            axes.plot(row.mean, line, "o", color="black", ms=5, clip_on=False)
        _in_percent(axes, "share of the absolute Shapley values")
        axes.set_title(output.capitalize())
    panels[0].set_yticks(range(len(names)), names)
    panels[0].set_ylim(len(names) - 0.5, -0.5)
    keys = {"speaks for the prediction": TARGET, "against it": CONTROL, "mean": "black"}
    marks = [Line2D([], [], color=colour, marker="o", ms=4, ls="") for colour in keys.values()]
    figure.legend(marks, list(keys), loc="outside lower center", ncols=3)
    return figure


def drivers_figure(rows: pd.DataFrame, key: str, label: str) -> Figure:
    """A row of panels for each class and a column for each modality, of `word`s or `tenth`s."""
    classes, names = list(rows.predicted.unique()), list(rows.modality.unique())
    size = min(1.4 + 2.4 * len(names), 7.6), 0.7 + (1.45 if key == "word" else 1.05) * len(classes)
    figure = Figure(figsize=size)
    panels = figure.subplots(
        len(classes), len(names), squeeze=False, sharex=True, sharey=key == "tenth"
    )
    for (down, across), axes in np.ndenumerate(panels):
        own = rows[(rows.predicted == classes[down]) & (rows.modality == names[across])]
        axes.set_title(f"{shortened(classes[down], 18)}: {shortened(names[across], 12)}", size=8)
        if key == "word":
            lines = -np.arange(len(own))
            axes.hlines(lines, own.low, own.high, color=TARGET)
            axes.scatter(own["mean"], lines, 9, np.where(own.low.notna(), TARGET, "#BBBBBB"))
            words = [f"{shortened(row.word, 14)} ({row.samples:,})" for row in own.itertuples()]
            axes.set_yticks(lines, words, size=7)
            axes.axvline(0, color=NEUTRAL, lw=0.5)
        else:
            middles = 10 * own.tenth.to_numpy(float) + 5
            axes.bar(middles, own["mean"], 9, color=np.where(own["mean"] < 0, CONTROL, TARGET))
            axes.vlines(middles, own.low, own.high, color="black", lw=0.8)
            axes.axhline(0, color=NEUTRAL, lw=0.5)
    figure.supxlabel(label if key == "word" else "progress through the modality (%)", size=9)
    figure.supylabel("word (samples)" if key == "word" else label, size=9)
    return figure


def known_spans_figure(rates: pd.DataFrame) -> Figure:
    """A row for each modality. `low` and `high` bound the rate of the trained predictor."""
    figure = Figure(figsize=(6.4, 1.4 + 0.7 * len(rates)))
    axes = figure.subplots()
    bars = (
        ("trained", "top bin", TARGET),
        ("others", "in another sample's span", CONTROL),
        ("untrained", "untrained model's top bin", NEUTRAL),
        ("chance", "random bin", "#BBBBBB"),
    )
    shown = [bar for bar in bars if bar[0] in rates and rates[bar[0]].notna().all()]
    step, lines = 0.8 / len(shown), np.arange(len(rates))
    for order, (key, label, colour) in enumerate(shown):
        drawn = axes.barh(lines + order * step, rates[key], step, color=colour, label=label)
        if key != "trained":
            # A rate of 0 has no bar, and would look like a missing control.
            labels = [amount(rate, "%") for rate in rates[key]]
            axes.bar_label(drawn, labels, padding=3, fontsize=7.5)
    ends = rates[["low", "high"]].to_numpy()
    if (bounded := np.isfinite(ends).all(axis=1)).any():
        axes.hlines(lines[bounded], *ends[bounded].T, color="black", lw=1, label="95 % interval")
    for line in lines[~bounded]:
        axes.text(0.01, line, "not tested, so no interval", fontsize=7.5, va="center")
    axes.set_yticks(lines + 0.4 - step / 2, list(rates.index))
    axes.invert_yaxis()
    _in_percent(axes, "samples in which the bin lies in a known span")
    figure.legend(loc="outside lower center", ncols=3, columnspacing=1.2)
    return figure
