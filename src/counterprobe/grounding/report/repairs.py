"""The report's sections on repairs and on attention heads."""

import json
from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from counterprobe.grounding.method.probe import Description
from counterprobe.grounding.report import figures
from counterprobe.grounding.report.plots import effects_table, stored
from counterprobe.grounding.results.repairs import VS_PLAIN
from counterprobe.grounding.results.series import column_names
from counterprobe.report import Block, Plot, Table, Text, shortened
from counterprobe.report.style import CONTROL, NEUTRAL, TARGET, log_axis, percent_axis
from counterprobe.runs import StoredRun

_NAMES = {"target": "repaired", "grid": "even grid"}
_HEADINGS = {"yes_rate": "yes rate", "auroc": "AUROC", "samples": "questions", "shown": "condition"}
_UNITS = dict.fromkeys(["accuracy", "low", "high", "yes_rate"], "%") | {"score": "nats"}


def repairs(run: StoredRun, probes: Sequence[Description]) -> Iterator[Block]:
    for probe in (probe for probe in probes if len(stored(run, "repairs", probe=probe.name))):
        yield Text(run.metrics.get("summaries", {}).get(probe.name, ""))
        shares = stored(run, "repairs", probe=probe.name)
        names = _joined(shares["variant"].replace(_NAMES), shares["path"], shares["where"])
        shares["shown"] = np.where(shares["variant"] == "plain", "plain", names)
        shares = shares.drop_duplicates(["shown", "accuracy"])
        against = {probe.name: "against control", f"{probe.name}_{VS_PLAIN}": "against plain"}
        effects, groups = (
            pd.concat(stored(run, table, probe=name) for name in against)
            for table in ("accuracy_effects", "accuracy_effects_by_group")
        )
        labels = effects["probe"].map(against), effects["path"], column_names(effects)
        effects["group"] = _joined(*labels)
        figure = Figure(figsize=(7.6, 1.7 + 0.33 * len(shares)))
        figure.suptitle(shortened(probe.heading, 60), fontsize=10)
        left, right = figure.subplots(1, 2)
        figures.draw_accuracies(left, shares)
        right.axvline(0, color=NEUTRAL, linestyle=":", linewidth=1)
        figures.draw_points(right, effects, np.arange(len(effects)), across=True)
        right.set_yticks(range(len(effects)), [shortened(name, 28) for name in effects["group"]])
        right.set(xlabel="gain in right answers (points)", ylim=(len(effects) - 0.5, -0.5))
        percent_axis(right.xaxis)
        figures.shared_legend(figure)
        caption = (
            f"Right answers with {probe.target} (repaired), and with {probe.control} (control). "
            "An AUROC is how well scores tell yes from no, which a mere shift does not change."
        )
        shown = shares[["shown", *shares.columns[4:-1]]].dropna(axis=1, how="all")
        gains = effects.filter(regex="^(?!.*wrong)")
        numbers = [
            Table(shown, "Each condition", headings=_HEADINGS, units=_UNITS),
            effects_table(gains, "points", "Gains"),
        ]
        yield Plot(probe.name, figure, caption, numbers)
        if len(groups):
            groups["group"] = _joined(groups["group"], groups["probe"].map(against))
            caption = f"Gains by {run.settings['by']}, not corrected across groups"
            yield effects_table(groups[gains.columns], "points", caption, folded=True)


def _joined(*parts: "pd.Series | list[str]") -> list[str]:
    rows = zip(*parts, strict=True)
    return [", ".join(word for word in row if isinstance(word, str) and word) for row in rows]


def heads(run: StoredRun, _: Sequence[Description]) -> Iterator[Block]:
    rows = stored(run, "answer_effects", probe="heads")
    if "head_effects" not in run.tables or rows.empty:
        return
    table, found = run.table("head_effects"), run.metrics["heads"]
    sizes = [found["chosen"] if pd.isna(at) else json.loads(at)["heads"] for at in rows["at"]]
    curve = rows.assign(heads=sizes).sort_values("heads")
    figure = Figure(figsize=(7.6, 5.8))
    panels = figure.subplot_mosaic([["map", "map"], ["curve", "looking"]])
    _draw_map(panels["map"], table)
    _draw_curve(panels["curve"], curve, found)
    for chosen, own in table.groupby("chosen"):
        colour = TARGET if chosen else NEUTRAL
        panels["looking"].plot(own["attention"], own["effect"], ".", ms=4, color=colour, alpha=0.7)
    panels["looking"].set(title="Looking and mattering", ylabel="estimated effect (nats)")
    panels["looking"].set_xlabel("share of attention on the object or image")
    caption = (
        "Above, how far the answer's score would fall if one head could not read the object or the "
        "image, estimated over all images; dots mark the largest. Below left, real knockouts, each "
        "on images that had no part in the choice, with the 95 % interval of the difference drawn "
        "around the chosen heads' score. Below right, each dot is a head."
    )
    shown = curve[["heads", "target_score", "control_score", "effect", "low", "high"]]
    headings = {"target_score": "score, chosen blocked", "control_score": "score, random blocked"}
    numbers = [
        Table(shown, "Real knockouts", headings=headings, units={"effect": "nats"}),
        Table(table.sort_values("effect", ascending=False), "Every head", units={"effect": "nats"}),
    ]
    yield Text(run.metrics["summaries"]["heads"])
    yield Plot("heads", figure, caption, numbers)
    if len(groups := stored(run, "answer_effects_by_group", probe="heads")):
        caption = f"The chosen heads by {run.settings['by']}, not corrected across groups"
        yield effects_table(groups[groups["path"].isna()], "nats", caption, folded=True)


def _draw_map(axes: Axes, table: pd.DataFrame) -> None:
    grid = table.pivot(index="head", columns="layer", values="effect")
    reach = max(table["effect"].abs().max(), 1e-9)
    mesh = axes.pcolormesh(grid.columns, grid.index, grid, cmap="RdBu_r", vmin=-reach, vmax=reach)
    axes.figure.colorbar(mesh, ax=axes, label="estimated effect (nats)", pad=0.01)
    chosen = table[table["chosen"]]
    axes.plot(chosen["layer"], chosen["head"], "o", ms=3, mfc="black", mec="white", mew=0.5)
    axes.set(title="How much the answer needs each head", xlabel="layer", ylabel="head")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(integer=True))


def _draw_curve(axes: Axes, curve: pd.DataFrame, found: dict[str, float]) -> None:
    x, random = curve["heads"], curve["control_score"]
    low, high = ((random - curve[end]).where(np.isfinite(curve[end])) for end in ("high", "low"))
    axes.axhline(found["score_clean"], color=NEUTRAL, ls=":", lw=1, label="none")
    axes.vlines(x, low, high, color=TARGET, lw=1)
    axes.plot(x, curve["target_score"], "o-", color=TARGET, ms=4, label="chosen")
    axes.plot(x, random, "s--", color=CONTROL, ms=4, label="random")
    axes.plot(x.max(), found["score_looking"], "D", color="black", ms=4, label="most attentive")
    axes.set(title="Blocking the first heads", xscale="log", xlabel="heads blocked")
    axes.set_ylabel("answer's score (nats)")
    log_axis(axes.xaxis, base=2)
    axes.legend()
