"""The grounding study's figures."""

from collections.abc import Mapping, Set
from itertools import groupby
from textwrap import fill
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.offsetbox import AnchoredOffsetbox, HPacker, TextArea, VPacker
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator
from PIL import Image

from counterprobe.grounding.method.probe import Description
from counterprobe.grounding.method.readouts import Readout
from counterprobe.grounding.report.previews import Preview
from counterprobe.grounding.results.series import column_names
from counterprobe.grounding.tables import OVER_FLOOR
from counterprobe.report import shortened
from counterprobe.report.page import is_tested
from counterprobe.report.style import CONTROL, NEUTRAL, TARGET, log_axis, percent_axis, ratio_axis

_FIGURES = ["effect", "low", "high"]
_PANELS_IN_A_ROW = 3
_NO_INTERVAL = "too few data for an interval"
_LETTERS_IN_A_LINE, _LETTERS_SHOWN = 55, 220


def ratio_name(probe: Description) -> str:
    return f"{probe.noun} ÷ controls"


def effect_name(readout: Readout, *, unit: bool = True) -> str:
    name = f"effect on {readout.subject or readout.name}"
    return f"{name} ({readout.unit})" if unit and readout.unit else name


def probe_figure(probe: Description, layers: pd.DataFrame, means: pd.DataFrame) -> Figure:
    """The effect with its interval, beside the raw values that it is made from."""
    figure = Figure(figsize=(7.6, 3.5))
    effect, raw = figure.subplots(1, 2, width_ratios=(3, 2), gridspec_kw={"wspace": 0.06})
    _draw_effect(effect, layers)
    effect.set(title="Against the controls", ylabel=ratio_name(probe))
    _legend_below(effect, columns=3)
    if "ratio" in means:
        _draw_pair(raw, means, "ratio", "control_ratio", "object's region", "control regions")
        raw.axhline(1, color=NEUTRAL, linewidth=0.8, linestyle=":", label="chance")
        raw.set(title="Attention ratio", ylabel="attention share ÷ cell share")
    else:
        target = f"{probe.noun} masked"
        _draw_pair(raw, means, "clean_vs_target", "clean_vs_control", target, "control masked")
        _log_distances(raw)
        raw.set(title="Distance from unmasked")
    _legend_below(raw, columns=1)
    return figure


def answer_figure(
    probe: Description, effects: Mapping[Readout, pd.DataFrame], accuracies: pd.DataFrame | None
) -> Figure:
    """The right answers under each `variant`, and each readout's effect in each row's `group`."""
    tables = [*([] if accuracies is None else [accuracies]), *effects.values()]
    figure = Figure(figsize=(7.6 if tables[1:] else 4.6, 1.7 + 0.33 * max(map(len, tables))))
    figure.suptitle(shortened(probe.heading, 70))
    grid = list(figure.subplots(1, len(tables), squeeze=False)[0])
    if accuracies is not None:
        draw_accuracies(grid.pop(0), accuracies)
    for axes, (readout, rows) in zip(grid, effects.items(), strict=True):
        axes.axvline(0, color=CONTROL, linestyle="--", linewidth=1.2, label="controls")
        draw_points(axes, rows, np.arange(len(rows)), across=True)
        names = [fill(name, 22, max_lines=2, placeholder="…") for name in rows["group"]]
        axes.set_yticks(range(len(rows)), names if len(rows) > 1 else [""])
        axes.set(xlabel=fill(effect_name(readout), 24), ylim=(len(rows) - 0.5, -0.5))
        if readout.unit == "points":
            percent_axis(axes.xaxis)
    shared_legend(figure)
    return figure


def letters_figure(rows: pd.DataFrame) -> Figure:
    figure = Figure(figsize=(4.2, 2.7))
    axes, x = figure.subplots(), np.arange(len(rows))
    reach = [rows["picked"] - rows["low"], rows["high"] - rows["picked"]]
    axes.bar(x - 0.2, rows["picked"], 0.4, color=TARGET, yerr=reach, label="the model picks it")
    axes.bar(x + 0.2, rows["right"], 0.4, color=CONTROL, label="it is right")
    axes.set_xticks(x, rows["letter"])
    axes.set(xlabel="letter", ylabel="share of answers (%)")
    percent_axis(axes.yaxis)
    shared_legend(figure)
    return figure


def columns_figure(
    panels: Mapping[str, pd.DataFrame], axis: str, apart: Set[str], *, is_ratio: bool
) -> Figure:
    """One panel for each path, with its effect in each window of layers or under each label.

    The panels share their scale, but for those that are `apart`.
    """
    figure = Figure(figsize=(7.6, 1.1 + (1.25 if len(panels) > 1 else 2) * len(panels)))
    grid = figure.subplots(len(panels), squeeze=False)[:, 0]
    for axes, (title, rows) in zip(grid, panels.items(), strict=True):
        if title not in apart and axes is not grid[0]:
            axes.sharey(grid[0])
        # Bars would pin the axis to their foot, and hide the controls' line behind it.
        axes.use_sticky_edges = False
        axes.axhline(int(is_ratio), color=CONTROL, linestyle="--", linewidth=1.2, label="controls")
        if (
            rows["at"].isna().all()
            and rows["first_layer"].notna().all()
            and rows["layer"].isna().all()
        ):
            first, last = rows["first_layer"], rows["last_layer"].fillna(rows["first_layer"])
            x, width = (first + last).to_numpy(float) / 2, (last - first).to_numpy(float) + 0.8
            heights = rows["effect"] - is_ratio
            axes.bar(x, heights, width, int(is_ratio), color=TARGET, alpha=0.2, linewidth=0)
            _layer_axis(axes)
        elif rows["layer"].notna().all() and rows["layer"].is_unique:
            x = rows["layer"].to_numpy(float)
            _layer_axis(axes)
        else:
            x, step = np.arange(len(rows), dtype=float), -(-len(rows) // 12)
            names = [shortened(name, 24) for name in column_names(rows)]
            axes.set_xticks(x[::step], names[::step], rotation=30, ha="right")
        draw_points(axes, rows, x, across=False)
        axes.set_title(shortened(title, 70), fontsize=9)
        axes.set_xlabel(axes.get_xlabel() if axes is grid[-1] else "")
    if is_ratio:
        ratio_axis(grid[0], pd.concat(panels.values())[_FIGURES].to_numpy(float))
    figure.supylabel(axis, fontsize=9)
    shared_legend(figure)
    return figure


def floor_figure(means: pd.DataFrame) -> Figure:
    figure = Figure(figsize=(4.6, 2.8))
    axes = figure.subplots()
    names = "target against control", "control against control (the floor)"
    _draw_pair(axes, means, OVER_FLOOR, "control_vs_control", *names)
    _log_distances(axes)
    axes.legend(loc="lower right")
    return figure


def divergence_figure(means: pd.DataFrame) -> Figure:
    figure = Figure(figsize=(7.6, 2.8))
    for axes, name in zip(figure.subplots(1, 2), ("kl", "js"), strict=True):
        _draw_pair(axes, means, name, f"control_{name}", "object's region", "control regions")
        axes.set(ylabel=f"mean {name.upper()} divergence (nats)")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=2)
    return figure


def panels_figure(probe: Description, panels: Mapping[str, pd.DataFrame]) -> Figure:
    """One effect curve per subset, on shared axes."""
    columns = min(len(panels), _PANELS_IN_A_ROW)
    rows = -(-len(panels) // columns)
    figure = Figure(figsize=(max(4.6, 2.55 * columns), 0.5 + 2.3 * rows))
    grid = list(figure.subplots(rows, columns, sharey=True, squeeze=False).flat)
    for axes, (title, layers) in zip(grid, panels.items(), strict=False):
        _draw_effect(axes, layers)
        axes.set_title(f"{shortened(title, 22)} (n = {layers['samples'].iloc[0]:,})", fontsize=9)
    for axes in grid[::columns]:
        axes.set_ylabel(ratio_name(probe))
    for axes in grid[len(panels) :]:
        axes.remove()
    ratio_axis(grid[0], pd.concat(panels.values())[_FIGURES].to_numpy())
    shared_legend(figure, 2 * columns)
    return figure


def heads_figure(heads: pd.DataFrame) -> Figure:
    effects = np.log2(heads.pivot(index="head", columns="layer", values="effect"))
    figure = Figure(figsize=(7.6, 3.2))
    axes = figure.subplots()
    reach = max(float(np.abs(effects).max().max()), 1e-3)
    mesh = axes.pcolormesh(
        effects.columns, effects.index, effects, cmap="RdBu_r", vmin=-reach, vmax=reach
    )
    ticks = FuncFormatter(lambda power, _: f"{2**power:.2g}×")
    figure.colorbar(mesh, format=ticks, label="object's region ÷ controls")
    _layer_axis(axes)
    axes.set_ylabel("head")
    axes.yaxis.set_major_locator(MaxNLocator(integer=True))
    return figure


def preview_figure(preview: Preview, image: Image.Image) -> Figure:
    """One sample's target and first control, on the image or in the question."""
    figure = Figure(figsize=(6, 4.6))
    picture, text = figure.subplots(2, height_ratios=(4, 1))
    picture.imshow(preview.with_regions(image) if preview.cells else image)
    picture.set_axis_off()
    text.set_axis_off()
    colours = ["black"] * len(preview.question)
    for stretches, colour in zip(preview.words, (TARGET, CONTROL), strict=False):
        for start, end in stretches:
            colours[start:end] = [colour] * (end - start)
    letters = zip(preview.question.replace("\n", " ")[:_LETTERS_SHOWN], colours, strict=False)
    lines: list[list[Artist]] = [[]]
    width = 0
    for (_, colour), group in groupby(letters, lambda pair: (pair[0] == " ", pair[1])):
        piece = "".join(letter for letter, _ in group)
        if (width := width + len(piece)) > _LETTERS_IN_A_LINE and piece.isspace():
            lines.append([])
            width = 0
            continue
        style = {"color": colour, "size": 11, "weight": "normal" if colour == "black" else "bold"}
        lines[-1].append(TextArea(piece, textprops=style))
    rows: list[Artist] = [HPacker(children=line, pad=0, sep=0) for line in lines if line]
    block = VPacker(children=rows, pad=0, sep=3, align="center")
    text.add_artist(AnchoredOffsetbox("upper center", child=block, frameon=False))
    return figure


def draw_accuracies(axes: Axes, accuracies: pd.DataFrame) -> None:
    y, share = np.arange(len(accuracies)), accuracies["accuracy"]
    colours = accuracies["variant"].map({"target": TARGET, "control": CONTROL}).fillna(NEUTRAL)
    reach = [share - accuracies["low"], accuracies["high"] - share]
    axes.barh(y, share, 0.6, color=list(colours), alpha=0.75, xerr=reach, error_kw={"lw": 1})
    axes.set_yticks(y, [shortened(name, 24) for name in accuracies["shown"]])
    axes.set(xlabel="right answers (%)", xlim=(0, 1), ylim=(len(y) - 0.5, -0.5))
    percent_axis(axes.xaxis)


def draw_points(axes: Axes, rows: pd.DataFrame, places: Any, *, across: bool) -> None:
    """Each effect with its interval, marked by its verdict."""
    bounded = np.isfinite(rows["high"]).to_numpy()
    lines = axes.hlines if across else axes.vlines
    lines(
        places[bounded],
        rows["low"][bounded],
        rows["high"][bounded],
        color=TARGET,
        linewidth=1.2,
        label="95 % interval",
    )
    verdicts = rows["verdict"].fillna("estimate, with no test")
    # A bare point among intervals would pass for the most certain of them.
    verdicts = verdicts.where(is_tested(rows), _NO_INTERVAL)
    marks = {"above": ("^", TARGET), "below": ("v", TARGET), "unclear": ("o", "white")}
    marks |= {"negligible": ("o", TARGET), _NO_INTERVAL: ("X", NEUTRAL)}
    for verdict in verdicts.unique():
        marker, face = marks.get(verdict, ("s", TARGET))
        edge = NEUTRAL if face == NEUTRAL else TARGET
        chosen = (verdicts == verdict).to_numpy(bool)
        x, y = (places[chosen], rows["effect"][chosen])[:: -1 if across else 1]
        axes.plot(x, y, marker, mfc=face, mec=edge, ms=5, label=verdict)


def shared_legend(figure: Figure, columns: int = 5) -> None:
    entries = {
        label: handle
        for axes in figure.axes
        for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    figure.legend(entries.values(), entries, loc="outside lower center", ncols=columns)


def _draw_effect(axes: Axes, layers: pd.DataFrame) -> None:
    x = layers["layer"]
    axes.axhline(1, color=CONTROL, linestyle="--", linewidth=1.2, label="controls")
    if (bounded := np.isfinite(layers["high"])).any():
        low, high = layers["low"].where(bounded), layers["high"].where(bounded)
        axes.fill_between(x, low, high, color=TARGET, alpha=0.18, lw=0, label="95 % interval")
    axes.plot(x, layers["effect"], color=TARGET, linewidth=1.2)
    measured = ~layers["at_noise_floor"]
    marks: dict[str, tuple[Any, str, str]] = {
        "above": (layers["verdict"] == "above", "^", TARGET),
        "below": (layers["verdict"] == "below", "v", TARGET),
        "negligible": (layers["verdict"] == "negligible", "o", TARGET),
        "unclear": ((layers["verdict"] == "unclear") & measured, "o", "white"),
        "at noise floor": (~measured, "X", NEUTRAL),
    }
    for label, (chosen, marker, face) in marks.items():
        if chosen.any():
            style: Any = {"mfc": face, "mec": NEUTRAL if face == NEUTRAL else TARGET, "ms": 4}
            axes.plot(x[chosen], layers["effect"][chosen], marker, label=label, **style)
    ratio_axis(axes, layers[_FIGURES].to_numpy())
    _layer_axis(axes)


def _draw_pair(axes: Axes, means: pd.DataFrame, target: str, control: str, *labels: str) -> None:
    axes.plot(means.index, means[target], color=TARGET, label=labels[0])
    axes.plot(means.index, means[control], color=CONTROL, linestyle="--", label=labels[1])
    _layer_axis(axes)


def _log_distances(axes: Axes) -> None:
    axes.set_ylabel("mean 1 − cosine")
    if axes.dataLim.ymax <= 0:
        return
    axes.set_yscale("log")
    log_axis(axes.yaxis)
    low, high = axes.get_ylim()
    if high / low < 30:
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))


def _layer_axis(axes: Axes) -> None:
    axes.set_xlabel("layer")
    axes.xaxis.set_major_locator(MaxNLocator(8, integer=True, steps=[1, 2, 4, 5, 10]))


def _legend_below(axes: Axes, columns: int) -> None:
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.2), ncols=columns, columnspacing=1.2)
