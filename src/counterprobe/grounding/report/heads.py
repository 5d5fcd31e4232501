"""The section on attention heads: those that the answer needs, and those that see the object."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator

from counterprobe.grounding.method.readouts import ANSWER
from counterprobe.grounding.report.view import View, effects_table, layer_axis, plot
from counterprobe.report import Block, Table, Text, drawing
from counterprobe.report.style import CONTROL, NEUTRAL, TARGET, log_axis


def heads(view: View) -> Iterator[Block]:
    if "head_effects" in view.run.tables and len(rows := view.effects(ANSWER, "heads")):
        yield from _needed(view, rows)
    for probe in (probe for probe in view.probes if "attention" in probe.readouts):
        if len(rows := view.rows("heads", probe=probe.name)):
            rows, figure = rows[["layer", "head", "effect"]], Figure(figsize=(7.6, 3.2))
            logs = rows.assign(effect=np.log2(rows["effect"]))
            ticks = FuncFormatter(lambda power, _: f"{2**power:.2g}×")
            _draw_map(figure.subplots(), logs, format=ticks, label="object's region ÷ controls")
            caption = "Each head's attention ratio over its controls'. It is not a test."
            numbers = Table(rows, "Every head", units={"effect": "×"})
            yield plot(probe, f"{probe.name}_heads", figure, caption, [numbers])


def _needed(view: View, effects: pd.DataFrame) -> Iterator[Block]:
    table, found = view.run.table("head_effects"), view.metrics["heads"]
    curve = effects[effects["group"].isna()]
    sizes = [found["chosen"] if pd.isna(at) else json.loads(at)["heads"] for at in curve["at"]]
    curve = curve.assign(heads=sizes).sort_values("heads")
    figure = Figure(figsize=(7.6, 5.8))
    top, left, right = figure.subplot_mosaic("AA;BC").values()
    _draw_map(top, table, label="estimated effect (nats)")
    chosen, others = table[table["chosen"]], table[~table["chosen"]]
    top.plot(chosen["layer"], chosen["head"], "o", ms=3, mfc="black", mec="white", mew=0.5)
    top.set_title("How much the answer needs each head")
    _draw_knockouts(left, curve, found)
    for rows, colour in ((others, NEUTRAL), (chosen, TARGET)):
        right.plot(rows["attention"], rows["effect"], ".", ms=4, color=colour, alpha=0.7)
    right.set(title="Looking and mattering", ylabel="estimated effect (nats)")
    right.set_xlabel("share of attention on the object or image")
    caption = (
        "Above, how far the answer's score would fall if one head could not read the object or the "
        "image, estimated over all images; dots mark the largest. Below left, real knockouts, each "
        "on images that had no part in the choice, with the 95 % interval of the difference drawn "
        "around the chosen heads' score. Below right, each dot is a head, and the largest are "
        "orange."
    )
    shown = curve[["heads", "target_score", "control_score", "effect", "low", "high"]]
    headings = {"target_score": "score, chosen blocked", "control_score": "score, random blocked"}
    numbers = [
        Table(shown, "Real knockouts", headings=headings, units={"effect": "nats"}),
        Table(table.sort_values("effect", ascending=False), "Every head", units={"effect": "nats"}),
    ]
    yield Text(view.summaries["heads"])
    yield plot(view.owner("heads"), "heads", figure, caption, numbers)
    if len(groups := effects[effects["group"].notna() & effects["path"].isna()]):
        caption = f"The chosen heads by {view.by}, not corrected across groups"
        yield effects_table(groups, "nats", caption, folded=True)


def _draw_map(axes: Axes, heads: pd.DataFrame, **colour_bar: Any) -> None:
    grid = heads.pivot(index="head", columns="layer", values="effect")
    reach = max(heads["effect"].abs().max(), 1e-3)
    mesh = axes.pcolormesh(grid.columns, grid.index, grid, cmap="RdBu_r", vmin=-reach, vmax=reach)
    axes.figure.colorbar(mesh, ax=axes, pad=0.01, **colour_bar)
    layer_axis(axes)
    axes.set_ylabel("head")
    axes.yaxis.set_major_locator(MaxNLocator(integer=True))


def _draw_knockouts(axes: Axes, curve: pd.DataFrame, found: dict[str, float]) -> None:
    x, random = curve["heads"], curve["control_score"]
    bounds = pd.DataFrame({"low": random - curve["high"], "high": random - curve["low"]})
    axes.axhline(found["score_clean"], color=NEUTRAL, ls=":", lw=1, label="none")
    axes.plot(x, curve["target_score"], "o-", color=TARGET, ms=4, label="chosen")
    axes.plot(x, random, "s--", color=CONTROL, ms=4, label="random")
    axes.plot(x.max(), found["score_looking"], "D", color="black", ms=4, label="most attentive")
    axes.legend()
    drawing.draw_intervals(axes, x, bounds, across=False)
    axes.set(title="Blocking the most needed heads", xscale="log", xlabel="heads blocked")
    axes.set_ylabel("answer's score (nats)")
    log_axis(axes.xaxis, base=2)
