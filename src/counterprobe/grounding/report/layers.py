"""The sections on curves over the layers: of hidden states, and of attention."""

from collections.abc import Iterator, Mapping

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from counterprobe.grounding.method.probe import Description
from counterprobe.grounding.report.view import (
    FIGURES,
    MOST_GROUPS,
    View,
    layer_axis,
    plot,
    ratio_name,
)
from counterprobe.grounding.results.findings import leading_row
from counterprobe.grounding.tables import OVER_FLOOR
from counterprobe.report import Block, Table, capitalised, drawing, shortened
from counterprobe.report.style import CONTROL, NEUTRAL, TARGET, log_axis, ratio_axis

_PANELS_IN_A_ROW = 3
_KINDS = {"content": "Content words only", "before": "Before the label", "after": "After the label"}
_HEADINGS = {
    "clean_vs_target": "target masked (1 − cosine)",
    "clean_vs_control": "control masked (1 − cosine)",
    OVER_FLOOR: "target against control (1 − cosine)",
    "control_vs_control": "control against control (1 − cosine)",
    "ratio": "target's attention share ÷ cell share",
    "control_ratio": "controls' attention share ÷ cell share",
    "kl": "target's KL (nats)",
    "control_kl": "controls' KL (nats)",
    "js": "target's JS (nats)",
    "control_js": "controls' JS (nats)",
    "samples": "questions",
    "by_position": "position may explain it",
}
_REGIONS = "object's region", "control regions"


def _curves(view: View, table: str) -> Iterator[tuple[Description, str, pd.DataFrame]]:
    """Each curve's probe, name and rows."""
    if table in view.run.tables:
        for name, rows in view.run.table(table).groupby("probe", sort=False):
            yield view.owner(name), name, rows.drop(columns="probe")


def _means(view: View, name: str) -> pd.DataFrame:
    return view.rows("means", probe=name).pivot(index="layer", columns="measure", values="mean")


def most_attended_layer(view: View) -> int:
    """It is 0 where no attention was read."""
    curves = (rows for _, name, rows in _curves(view, "layers") if "ratio" in _means(view, name))
    return next((int(leading_row(rows)["layer"].iloc[0]) for rows in curves), 0)


def by_layer(view: View) -> Iterator[Block]:
    for probe, name, layers in _curves(view, "layers"):
        figure, means = Figure(figsize=(7.6, 3.5)), _means(view, name)
        effect, raw = figure.subplots(1, 2, width_ratios=(3, 2), gridspec_kw={"wspace": 0.06})
        _draw_curve(effect, layers)
        effect.set(title="Against the controls", ylabel=ratio_name(probe))
        if "ratio" in means:
            means = means[["ratio", "control_ratio"]]
            _draw_pair(raw, means, *_REGIONS)
            raw.axhline(1, color=NEUTRAL, linewidth=0.8, linestyle=":", label="chance")
            raw.set(title="Attention ratio", ylabel="attention share ÷ cell share")
        else:
            means = means[["clean_vs_target", "clean_vs_control"]]
            _draw_distances(raw, means, f"{probe.noun} masked", "control masked")
            raw.set(title="Distance from unmasked")
        for axes, columns in ((effect, 3), (raw, 1)):
            axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.2), ncols=columns)
        caption = (
            f"{capitalised(probe.target)}, against {probe.control}. The first panel has the "
            "geometric mean ratio, with an interval that holds for all layers at once. The "
            "second has the plain means of the values behind it."
        )
        yield plot(probe, name, figure, caption, [_table(layers.join(means, on="layer"), probe)])


def breakdowns(view: View) -> Iterator[Block]:
    for probe, name, rows in _curves(view, "layers_by_control"):
        rows = rows.replace({"controls": _KINDS})
        caption = (
            "The label against some of its controls. Many spans are only function words or "
            "punctuation, and a span's position in the question matters by itself."
        )
        figure = _panels(probe, dict(list(rows.groupby("controls", sort=False))))
        yield plot(probe, f"{name}_by_control", figure, caption, [_table(rows, probe)])
    for probe, name, rows in _curves(view, "layers_by_group"):
        groups = sorted(rows.groupby("group"), key=lambda group: -group[1]["samples"].iloc[0])
        caption = f"The {name} probe by {view.by}, not corrected across groups."
        if len(groups) > MOST_GROUPS:
            caption += f" These are the {MOST_GROUPS} largest of {len(groups)}."
        figure = _panels(probe, dict(groups[:MOST_GROUPS]))
        yield plot(probe, f"{name}_by_group", figure, caption, [_table(rows, probe)])
        peaks = pd.concat(leading_row(own) for _, own in groups)
        yield _table(
            peaks[["group", "layer", *FIGURES, "samples"]], probe, "Each group's leading layer"
        )


def other_measures(view: View) -> Iterator[Block]:
    for probe, name, _ in _curves(view, "layers"):
        means = _means(view, name)
        if "ratio" in means:
            figure, means = (
                Figure(figsize=(7.6, 2.8)),
                means[["kl", "control_kl", "js", "control_js"]],
            )
            for axes, kind in zip(figure.subplots(1, 2), ("kl", "js"), strict=True):
                _draw_pair(axes, means[[kind, f"control_{kind}"]], *_REGIONS)
                axes.set(ylabel=f"mean {kind.upper()} divergence (nats)")
            name += "_fit"
            caption = "Divergence of the attention map from a region. Lower is a closer fit."
        elif means["control_vs_control"].notna().any():
            figure, means = Figure(figsize=(4.6, 3)), means[[OVER_FLOOR, "control_vs_control"]]
            labels = "target against control", "control against control (the floor)"
            _draw_distances(figure.subplots(), means, *labels)
            name += "_floor"
            caption = (
                f"The {probe.name} probe as scripts usually report it: the distance between the "
                "target masked and a control masked. It says something only where it exceeds "
                "its floor. Both lines are means over the questions with two disjoint controls."
            )
        else:
            continue
        drawing.legend_below(figure, 2)
        numbers = Table(means.reset_index(), "Means by layer", headings=_HEADINGS)
        yield plot(probe, name, figure, caption, [numbers])


def _table(rows: pd.DataFrame, probe: Description, caption: str = "Every layer") -> Table:
    headings = _HEADINGS | {"effect": ratio_name(probe)}
    shown = rows.drop(columns="at_noise_floor", errors="ignore")
    return Table(shown, caption, headings=headings, units={"effect": "×"})


def _panels(probe: Description, curves: Mapping[str, pd.DataFrame]) -> Figure:
    """One curve for each subset, on shared axes."""
    columns = min(len(curves), _PANELS_IN_A_ROW)
    rows = -(-len(curves) // columns)
    figure = Figure(figsize=(max(4.6, 2.55 * columns), 0.5 + 2.3 * rows))
    panels = list(figure.subplots(rows, columns, sharey=True, squeeze=False).flat)
    for axes, (title, layers) in zip(panels, curves.items(), strict=False):
        _draw_curve(axes, layers)
        axes.set_title(f"{shortened(title, 22)} (n = {layers['samples'].iloc[0]:,})", fontsize=9)
    for axes in panels[::columns]:
        axes.set_ylabel(ratio_name(probe))
    for axes in panels[len(curves) :]:
        axes.remove()
    ratio_axis(panels[0], pd.concat(curves.values())[FIGURES[:3]].to_numpy())
    drawing.legend_below(figure, 2 * columns)
    return figure


def _draw_curve(axes: Axes, layers: pd.DataFrame) -> None:
    x, verdicts = (
        layers["layer"],
        layers["verdict"].mask(layers["at_noise_floor"], "at noise floor"),
    )
    drawing.draw_controls(axes, 1, across=False)
    drawing.draw_band(axes, x, layers)
    axes.plot(x, layers["effect"], color=TARGET, linewidth=1.2)
    drawing.draw_verdicts(axes, x, layers.assign(verdict=verdicts), across=False)
    ratio_axis(axes, layers[FIGURES[:3]].to_numpy())
    layer_axis(axes)


def _draw_pair(axes: Axes, means: pd.DataFrame, target: str, control: str) -> None:
    """The first column is the target's, and the second its controls'."""
    axes.plot(means.iloc[:, 0], color=TARGET, label=target)
    axes.plot(means.iloc[:, 1], color=CONTROL, linestyle="--", label=control)
    layer_axis(axes)


def _draw_distances(axes: Axes, means: pd.DataFrame, target: str, control: str) -> None:
    _draw_pair(axes, means, target, control)
    axes.set_ylabel("mean 1 − cosine")
    if axes.dataLim.ymax > 0:
        axes.set_yscale("log")
        log_axis(axes.yaxis)
        low, high = axes.get_ylim()
        if high / low < 30:
            axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
