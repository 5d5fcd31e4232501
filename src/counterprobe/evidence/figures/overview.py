"""Figures of the data set as a whole."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from counterprobe.report.style import CONTROL, NEUTRAL, TARGET

_MOST_DOTS = 400


def deletion_figure(curves: pd.DataFrame, value: str) -> Figure:
    groups = list(curves.groupby(["method", "output"], sort=False))
    figure = Figure(figsize=(min(3.2 * len(groups) + 1, 7.6), 3.0))
    panels = figure.subplots(1, len(groups), squeeze=False)[0]
    for axes, ((method, output), rows) in zip(panels, groups, strict=True):
        _draw_curve(axes, rows)
        axes.set_title("Router utility" if method == "router" else f"Occlusion, {output}")
        axes.set_ylabel(f"drop in {value}" if output == "class" else "intensity lost")
        if method == "router":
            axes.sharey(panels[0])
            axes.autoscale()
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=2)
    return figure


def _draw_curve(axes: Axes, rows: pd.DataFrame) -> None:
    """The band is the difference's interval: where it clears the control, the two differ."""
    columns = ("percent", "top", "random", "low", "high")
    percents, top, random, low, high = (np.r_[0, rows[column]] for column in columns)
    if np.isfinite(low).all():
        axes.fill_between(percents, random + low, random + high, color=TARGET, alpha=0.2, lw=0)
    axes.plot(percents, top, "o-", color=TARGET, ms=3, label="top-ranked bins")
    axes.plot(percents, random, "s--", color=CONTROL, ms=3, label="matched random spans")
    axes.axhline(0, color=NEUTRAL, lw=0.5)
    axes.set_xlabel("bins deleted (%)")


def shares_figure(shares: pd.DataFrame, shapley: pd.DataFrame) -> Figure:
    outputs, names = shares.output.unique(), list(shares.modality.unique())
    figure = Figure(figsize=(1.6 + 3 * len(outputs), 1.0 + 0.45 * len(names)))
    panels = figure.subplots(1, len(outputs), sharey=True, squeeze=False)[0]
    for axes, output in zip(panels, outputs, strict=True):
        own = shapley[(shapley.output == output) & shapley.present]
        for place, row in enumerate(shares[shares.output == output].itertuples()):
            dots = own.share[own.modality == row.modality].to_numpy()
            if not len(dots):
                axes.text(0.01, place, "absent", color=NEUTRAL, va="center")
                continue
            dots = dots[:: 1 + len(dots) // _MOST_DOTS]
            spread = np.linspace(-0.28, 0.28, len(dots))
            axes.scatter(dots, place + spread, s=7, color=NEUTRAL, alpha=0.45, lw=0, clip_on=False)
            axes.plot([row.low, row.high], [place, place], color=TARGET, lw=2)
            axes.plot(row.mean, place, "o", color=TARGET, ms=5, clip_on=False)
        axes.set(xlim=(0, 1), xlabel="share of the absolute Shapley values")
        axes.set_title(output.capitalize())
        axes.xaxis.set_major_formatter(PercentFormatter(1))
    panels[0].set_yticks(range(len(names)), names)
    panels[0].set_ylim(len(names) - 0.5, -0.5)
    return figure


def known_spans_figure(
    rates: Mapping[str, Mapping[str, float]], bounds: Mapping[str, tuple[float, float]]
) -> Figure:
    """`bounds` are the intervals of the difference from chance."""
    figure = Figure(figsize=(5.4, 1.2 + 0.6 * len(rates)))
    axes = figure.subplots()
    bars = (
        ("trained", "top bin", TARGET),
        ("untrained", "top bin with fresh weights", NEUTRAL),
        ("chance", "random bin", CONTROL),
    )
    shown = [bar for bar in bars if all(bar[0] in rate for rate in rates.values())]
    step = 0.8 / len(shown)
    for order, (key, label, colour) in enumerate(shown):
        widths = [rate[key] for rate in rates.values()]
        axes.barh(np.arange(len(rates)) + order * step, widths, step, color=colour, label=label)
    for place, (name, rate) in enumerate(rates.items()):
        if np.isfinite(bounds[name]).all():
            ends = np.clip(rate["chance"] + np.array(bounds[name]), 0, 1)
            axes.plot(ends, [place, place], color="black", lw=1)
    axes.set_yticks(np.arange(len(rates)) + 0.4 - step / 2, list(rates))
    axes.invert_yaxis()
    axes.set(xlim=(0, 1), xlabel="samples in which the bin lies in a known span")
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    figure.legend(loc="outside lower center", ncols=3)
    return figure
