"""Figures of the data set as a whole. Call these inside `report.style.plot_style`."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from counterprobe.report import amount, shortened
from counterprobe.report.drawing import (
    draw_band,
    draw_controls,
    draw_effects,
    draw_intervals,
    legend_below,
    name_rows,
)
from counterprobe.report.style import CONTROL, NEUTRAL, TARGET, percent_axis

_PALE = "#BBBBBB"
RATES = {
    "trained": "top bin",
    "others": "in another sample's span",
    "untrained": "untrained model's top bin",
    "chance": "random bin",
}


def _in_percent(axes: Axes, label: str) -> None:
    axes.set(xlim=(0, 1), xlabel=f"{label} (%)")
    percent_axis(axes.xaxis)


def reliance_figure(rows: pd.DataFrame, measure: str, loss: str) -> Figure:
    figure = Figure(figsize=(7.2, 1.5 + 0.4 * len(rows)))
    sides, tested = figure.subplots(1, 2, sharey=True)
    lines = np.arange(len(rows))
    sides.hlines(lines, rows.own, rows.control, color=NEUTRAL, lw=0.8)
    sides.plot(rows.own, lines, "D", color="black", ms=6, label="as it is", clip_on=False)
    sides.plot(rows.control, lines, "s", c=CONTROL, ms=4, label="after the change", clip_on=False)
    if measure == "accuracy":
        _in_percent(sides, measure)
    else:
        sides.set(xlim=(0, None), xlabel=measure)
    draw_effects(tested, rows, [shortened(name, 24) for name in rows.test])
    tested.set_xlabel(loss)
    legend_below(figure, 4)
    return figure


def deletion_figure(curves: pd.DataFrame, value: str) -> Figure:
    """The band is the difference's interval: where it clears the control, the two differ."""
    groups = list(curves.groupby(["method", "output"], sort=False))
    figure = Figure(figsize=(min(3.2 * len(groups) + 1, 7.6), 3.0))
    panels = figure.subplots(1, len(groups), squeeze=False)[0]
    dropped = f"drop in {value.replace('centred', 'centred logit')}"
    for axes, ((method, output), rows) in zip(panels, groups, strict=True):
        rows = rows.reset_index()[["percent", "top", "random", "low", "high"]]
        rows = rows.reindex(range(-1, len(rows)), fill_value=0)
        axes.plot(rows.percent, rows.top, "o-", c=TARGET, ms=3, label="top-ranked bins")
        axes.plot(rows.percent, rows.random, "s--", c=CONTROL, ms=3, label="matched random spans")
        if np.isfinite(rows.high).all():
            draw_band(axes, rows.percent, rows[["low", "high"]].add(rows.random, axis=0))
        axes.axhline(0, color=NEUTRAL, lw=0.5)
        axes.set_title("Router weights" if method == "router" else f"Occlusion, {output}")
        axes.set_xlabel("bins hidden (%)")
        axes.set_ylabel(dropped if output == "class" else "intensity lost")
        if method == "router":
            axes.sharey(panels[0])
            axes.autoscale()
    legend_below(figure)
    return figure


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
    name_rows(panels[0], names)
    keys = {"speaks for the prediction": TARGET, "against it": CONTROL, "mean": "black"}
    marks = [Line2D([], [], color=colour, marker="o", ms=4, ls="") for colour in keys.values()]
    figure.legend(marks, list(keys), loc="outside lower center", ncols=3)
    return figure


def drivers_figure(rows: pd.DataFrame, kind: str) -> Figure:
    """A row of panels for each class and a column for each modality, of `word`s or `tenth`s."""
    classes, names = rows.predicted.unique(), rows.modality.unique()
    are_words, label = kind == "word", f"drop beyond the other {kind}s'"
    height = 0.7 + (1.45 if are_words else 1.05) * len(classes)
    figure = Figure(figsize=(min(1.4 + 2.4 * len(names), 7.6), height))
    shape = len(classes), len(names)
    panels = figure.subplots(*shape, squeeze=False, sharex=True, sharey=not are_words)
    for (down, across), axes in np.ndenumerate(panels):
        own = rows[(rows.predicted == classes[down]) & (rows.modality == names[across])]
        axes.set_title(f"{shortened(classes[down], 18)}: {shortened(names[across], 12)}", size=8)
        places = -np.arange(len(own)) if are_words else 10 * own.tenth.to_numpy(float) + 5
        colours = np.where(own.low > 0, TARGET, _PALE)
        draw_controls(axes, across=are_words)
        draw_intervals(axes, places, own, NEUTRAL, across=are_words)
        if are_words:
            axes.scatter(own.effect, places, 14, colours, zorder=3)
            words = [f"{shortened(row.word, 14)} ({row.samples:,})" for row in own.itertuples()]
            axes.set_yticks(places, words, size=7)
            axes.set_ylim(0.4 - rows.groupby(["predicted", "modality"]).size().max(), 0.6)
        else:
            axes.bar(places, own.effect, 9, color=colours)
    # A rare word's interval can be far wider than any effect. It runs off the axis.
    most = 1.6 * rows.effect.abs().max()
    low, high = panels[0, 0].get_xlim()
    if are_words and most:
        panels[0, 0].set_xlim(max(low, -most), min(high, most))
    figure.supxlabel(label if are_words else "progress through the modality (%)", size=9)
    figure.supylabel("word (samples)" if are_words else label, size=9)
    return figure


def known_spans_figure(rates: pd.DataFrame) -> Figure:
    """A row for each modality. `low` and `high` bound the rate of the trained predictor."""
    figure = Figure(figsize=(6.4, 1.4 + 0.7 * len(rates)))
    axes = figure.subplots()
    colours = dict(zip(RATES, (TARGET, CONTROL, NEUTRAL, _PALE), strict=True))
    shown = rates.filter(RATES).dropna(axis=1)
    step, lines = 0.8 / shown.shape[1], np.arange(len(rates))
    for order, (key, values) in enumerate(shown.items()):
        drawn = axes.barh(lines + order * step, values, step, color=colours[key], label=RATES[key])
        if key != "trained":
            # A rate of 0 has no bar, and would look like a missing control.
            axes.bar_label(drawn, [amount(rate, "%") for rate in values], padding=3, fontsize=7.5)
    draw_intervals(axes, lines, rates, "black")
    for line in lines[~np.isfinite(rates.high)]:
        axes.text(0.01, line, "not tested, so no interval", fontsize=7.5, va="center")
    axes.set_yticks(lines + 0.4 - step / 2, list(rates.index))
    axes.invert_yaxis()
    _in_percent(axes, "samples in which the bin lies in a known span")
    legend_below(figure, 3)
    return figure
