"""Each run's effect, beside its difference from the first run."""

import textwrap
from collections.abc import Sequence
from itertools import product
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from counterprobe.comparisons.outcome import column_name, difference_unit
from counterprobe.report import shortened
from counterprobe.report.drawing import draw_band, draw_controls, draw_intervals, name_rows
from counterprobe.report.phrases import scale_of
from counterprobe.report.style import CONTROL, NEUTRAL, PALETTE, can_wrap, percent_axis, ratio_axis

_COLOURS = [colour for colour in PALETTE if colour != CONTROL]
_LOOKS: list[Any] = [{"marker": m, "color": colour} for m, colour in product("osD^", _COLOURS)]
_KEYS = {
    "controls": {"color": CONTROL, "linestyle": "--"},
    "unclear or negligible": {"color": NEUTRAL, "marker": "o", "mfc": "white", "linestyle": ""},
}
_LONGEST_NAME = 28
_TITLE_LETTERS = 36


def depth_figure(
    effects: pd.DataFrame, differences: pd.DataFrame, runs: Sequence[str], title: str, axis: str
) -> Figure:
    figure = Figure(figsize=(7.6, 3.3 + 0.2 * (len(runs) // 3)))
    own, between = figure.subplots(1, 2, gridspec_kw={"wspace": 0.06})
    draw_controls(own, 1, across=False)
    between.axhline(1, color=_COLOURS[0], linewidth=1.2)
    for axes, table in ((own, effects), (between, differences)):
        for name, rows in table.groupby("run", sort=False):
            look = _LOOKS[runs.index(name)]
            draw_band(axes, rows["depth"], rows, look["color"])
            axes.plot(rows["depth"], rows["effect"], color=look["color"], linewidth=1.2)
            _mark(axes, rows["depth"], rows["effect"], rows["verdict"], look, size=3)
        ratio_axis(axes, table[["effect", "low", "high"]].to_numpy())
        axes.set(xlabel="depth in the model (% of its layers)", xlim=(0, 1.02))
        percent_axis(axes.xaxis)
    own.set(title=_wrapped(title), ylabel=axis)
    between.set(title=_against(runs[0]), ylabel="effect ÷ the first run's effect")
    _legend(figure, runs, effects, controlled=True)
    return figure


def columns_figure(
    effects: pd.DataFrame,
    differences: pd.DataFrame,
    runs: Sequence[str],
    title: str,
    axis: str,
    unit: str,
) -> Figure:
    columns = list(effects["column"].unique())
    title = _wrapped(title)
    extra_lines = len(runs) // 3 + title.count("\n")
    height = 1.5 + len(columns) * (0.25 + 0.13 * len(runs)) + 0.2 * extra_lines
    figure = Figure(figsize=(7.6, height))
    own, between = figure.subplots(1, 2, sharey=True, gridspec_kw={"wspace": 0.06})
    # A share's verdict is against a baseline of its own, such as the majority answer, not zero.
    if controlled := unit != "%" and effects["verdict"].notna().any():
        draw_controls(own)
    between.axvline(0, color=_COLOURS[0], linewidth=1.2)
    for axes, table in ((own, effects), (between, differences)):
        for name, rows in table.groupby("run", sort=False):
            look, shift = _LOOKS[runs.index(name)], (runs.index(name) + 0.5) / len(runs) - 0.5
            places = rows["column"].map(columns.index) + 0.7 * shift
            draw_intervals(axes, places, rows, look["color"])
            _mark(axes, rows["effect"], places, rows["verdict"], look, size=5)
    if differences["effect"].isna().all():
        between.lines[0].remove()
        between.set_axis_off()
        between.text(
            0.5, 0.5, "Not on one scale", ha="center", color=NEUTRAL, transform=between.transAxes
        )
    name_rows(own, [shortened(column_name(name), _LONGEST_NAME) for name in columns])
    own.set(title=title)
    between.set(title=_against(runs[0]))
    # Without a unit, only the quantity's name says what the difference is in.
    difference = "difference" if unit else f"difference in {axis}"
    for axes, label, shown in ((own, axis, unit), (between, difference, difference_unit(unit))):
        axes.set_xlabel(f"{label} ({shown})" if shown else label, wrap=can_wrap(label))
        if scale_of(shown) == 100:
            percent_axis(axes.xaxis)
    _legend(figure, runs, effects, controlled=bool(controlled))
    return figure


def _wrapped(title: str) -> str:
    """Matplotlib would wrap it at the figure's edge, across the next panel's title."""
    return textwrap.fill(shortened(title, 100), _TITLE_LETTERS)


def _against(first: str) -> str:
    return f"Against {first if len(first) <= _LONGEST_NAME else 'the first run'}"


def _mark(axes: Axes, x: Any, y: Any, verdicts: pd.Series, look: Any, size: float) -> None:
    unclear = verdicts.isin(["unclear", "negligible"])
    axes.plot(x[~unclear], y[~unclear], linestyle="", ms=size, **look)
    axes.plot(x[unclear], y[unclear], linestyle="", ms=size, mfc="white", mew=0.8, **look)


def _legend(
    figure: Figure, runs: Sequence[str], effects: pd.DataFrame, *, controlled: bool
) -> None:
    sizes = effects.groupby("run", sort=False)["samples"].first()
    looks = [_LOOKS[runs.index(name)] for name in sizes.index]
    labels = [
        textwrap.fill(f"{shortened(name, 200)} (n\xa0=\xa0{size:,})", _LONGEST_NAME)
        for name, size in sizes.items()
    ]
    keys = {name: look for name, look in _KEYS.items() if controlled or name != "controls"}
    handles = [Line2D([], [], ms=4, **look) for look in (*looks, *keys.values())]
    columns = 4 if len(sizes) == 2 else 3
    figure.legend(handles, [*labels, *keys], loc="outside lower center", ncols=columns)
