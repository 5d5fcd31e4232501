"""Each of the report's figures, with its caption and its numbers."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd

from counterprobe.grounding.method.probe import Description
from counterprobe.grounding.method.readouts import ACCURACY, Readout, readout_named
from counterprobe.grounding.report import figures
from counterprobe.grounding.results.findings import leading_row
from counterprobe.grounding.results.series import column_names
from counterprobe.grounding.tables import OVER_FLOOR
from counterprobe.report import Block, Plot, Table, Text, capitalised
from counterprobe.runs import StoredRun

_MOST_PANELS = 12
_FIGURES = ["effect", "low", "high", "p", "verdict"]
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
    "target_turns_wrong": "right answers that the target turns wrong",
    "controls_turn_wrong": "that the controls turn wrong",
}


def stored(run: StoredRun, table: str, **labels: str) -> pd.DataFrame:
    """The rows with these labels, and none if the run lacks the table."""
    if table not in run.tables:
        return pd.DataFrame(columns=["probe"])
    rows = run.table(table)
    for column in labels.keys() & set(rows):
        rows = rows[rows[column] == labels[column]]
    return rows


def on_answers(run: StoredRun, probes: Sequence[Description]) -> Iterator[Block]:
    """And on any other readout whose trials have labels."""
    for probe in (probe for probe in probes if not probe.describes):
        readouts = list(dict.fromkeys([ACCURACY, *map(readout_named, probe.readouts)]))
        if probe.repair or probe.name == "heads":
            # Their answers have a section of their own.
            readouts = [readout for readout in readouts if readout.table != ACCURACY.table]
        elif summary := run.metrics.get("summaries", {}).get(probe.name):
            yield Text(summary)
        single, parts = {}, {}
        for readout in readouts:
            rows, groups = (
                stored(run, readout.effects_table + end, probe=probe.name, readout=readout.name)
                for end in ("", "_by_group")
            )
            rows, groups = (t.reindex(columns=t.columns.union(["layer"])) for t in (rows, groups))
            if "donors" in probe.needs and len(rows) and rows["path"].is_unique:
                parts[readout] = pd.concat([rows.assign(group=None), groups]).dropna(subset="path")
                rows, groups = (t[t["path"].isna()] if len(t) else t for t in (rows, groups))
            if len(rows) == 1 and readout.scale == "linear":
                whole = [rows.assign(group="all questions"), groups]
                single[readout] = pd.concat(whole, ignore_index=True)
            elif len(rows):
                yield from _by_column(run, probe, readout, rows, groups)
        # Right answers and confidence are two views of one experiment, and share a figure.
        if views := {r: single.pop(r) for r in list(single) if r.table == ACCURACY.table}:
            yield _single(run, probe, views)
        yield from (_single(run, probe, {readout: rows}) for readout, rows in single.items())
        if parts := {readout: rows for readout, rows in parts.items() if len(rows)}:
            yield _parts(probe, parts)
        if len(rows := stored(run, "letters", probe=probe.name).drop(columns="probe")):
            caption = (
                "How often the model picks each letter over all orders, with a 95 % interval, and "
                "how often that letter is the right one."
            )
            headings = {"as_published": "picked in the published order"}
            numbers = Table(rows, headings=headings, units=dict.fromkeys(rows.columns[1:], "%"))
            yield Plot(f"{probe.name}_letters", figures.letters_figure(rows), caption, [numbers])


def _parts(probe: Description, effects: dict[Readout, pd.DataFrame]) -> Plot:
    """One point for each path, such as each image that was swapped alone."""
    numbers, drawn = [], {}
    for readout, rows in effects.items():
        rows = rows.assign(path=[_path_title(probe, path) for path in rows["path"]])
        name = capitalised(figures.effect_name(readout, unit=False))
        numbers.append(effects_table(rows.reset_index(drop=True), readout.unit, name))
        whole = rows[rows["group"].isna()]
        drawn[readout] = whole.assign(group=whole["path"])
    caption = "What is lost when only one thing about what the model is shown changes."
    figure = figures.answer_figure(replace(probe, title="What is needed?"), drawn, None)
    return Plot(f"{probe.name}_parts", figure, caption, numbers)


def _by_column(
    run: StoredRun, probe: Description, readout: Readout, rows: pd.DataFrame, groups: pd.DataFrame
) -> Iterator[Block]:
    name, is_ratio = probe.finding(readout.name) or probe.name, readout.scale == "log"
    name += "_at" * (is_ratio and len(stored(run, "layers", probe=name)) > 0)
    panels = {
        _path_title(probe, path): own
        for path, own in rows.groupby("path", dropna=False, sort=False)
    }
    caption = (
        f"{probe.heading}{'' if probe.heading.endswith('?') else '.'} Each point is one "
        "effect, and its line a 95 % interval that holds for all the points of its panel."
    )
    apart = {_path_title(probe, path) for path, own in probe.paths.items() if "onward" in own}
    axis = figures.ratio_name(probe) if is_ratio else figures.effect_name(readout)
    figure = figures.columns_figure(panels, axis, apart, is_ratio=is_ratio)
    yield Plot(name, figure, caption, [effects_table(rows, readout.unit, "Every effect")])
    if len(groups):
        caption = f"The {probe.name} probe by {run.settings['by']}, not corrected across groups"
        yield effects_table(groups, readout.unit, caption, folded=True)


def _single(run: StoredRun, probe: Description, effects: dict[Readout, pd.DataFrame]) -> Plot:
    """Each readout's rows are for all questions, and then for each group."""
    numbers = [
        effects_table(rows, r.unit, capitalised(figures.effect_name(r, unit=False)))
        for r, rows in effects.items()
    ]
    (*_, (last, rows)), by, shares = effects.items(), run.settings["by"], None
    caption = f"{capitalised(probe.target)}, against {probe.control}."
    if last.table == ACCURACY.table and len(every := stored(run, "accuracies", probe=probe.name)):
        names = {"clean": "unmasked", "target": "target masked", "control": "control masked"}
        if {"donors", "choices"}.intersection(probe.needs):
            names |= {"target": "own image", "control": "someone else's"}
            if "choices" in probe.needs:
                names |= {"target": "published order", "control": "other orders"}
            every = every[every["variant"] != "clean"]
            caption = f"The model's answers with {probe.target}, against {probe.control}."
        names |= {"grey": "grey image", "no_image": "no image", "majority": "majority answer"}
        every = every.assign(shown=every["variant"].replace(names))
        shares = every[every["group"].isna()]
        numbers.insert(0, accuracy_table(every, by))
        used, asked = shares["samples"].max(), run.summary["counts"]["done"]
        if used < asked:
            caption += (
                f" The accuracies are over the {used:,} of {asked:,} questions that this "
                "experiment could score, so they can differ from the overall one."
            )
    if len(rows) > 1:
        caption += f" Groups are by {by}, not corrected for one another."
    if len(rows) > _MOST_PANELS + 1:
        caption += f" The {_MOST_PANELS} largest are drawn."
        effects = {r: own.nlargest(_MOST_PANELS + 1, "samples") for r, own in effects.items()}
    name = probe.name if last is ACCURACY else probe.finding(last.name) or probe.name
    return Plot(name, figures.answer_figure(probe, effects, shares), caption, numbers)


def _owner(curve: str, probes: Sequence[Description]) -> Description:
    """A curve is stored under its probe's name or, where the probe has two, its finding's."""
    return next(p for p in probes if curve in (p.name, *map(p.finding, p.readouts)))


def _means(run: StoredRun) -> dict[str, pd.DataFrame]:
    return {
        name: rows.pivot(index="layer", columns="measure", values="mean")
        for name, rows in _by(stored(run, "means"), "probe").items()
    }


def most_attended_layer(run: StoredRun) -> int:
    """It is 0 where no attention was read."""
    curves = (name for name, means in _means(run).items() if "ratio" in means)
    leading = (leading_row(stored(run, "layers", probe=name)) for name in curves)
    return next((int(row["layer"].iloc[0]) for row in leading), 0)


def by_layer(run: StoredRun, probes: Sequence[Description]) -> Iterator[Block]:
    for name, layers in _by(stored(run, "layers"), "probe").items():
        probe, means = _owner(name, probes), _means(run)[name]
        drawn = ["ratio", "control_ratio"] if "ratio" in means else list(_HEADINGS)[:2]
        caption = (
            f"{capitalised(probe.target)}, against {probe.control}. The first panel has the "
            "geometric mean ratio, with an interval that holds for all layers at once. The "
            "second has the plain means of the values behind it."
        )
        numbers = _layers_table(layers.join(means[drawn], on="layer"), probe)
        yield Plot(name, figures.probe_figure(probe, layers, means), caption, [numbers])


def breakdowns(run: StoredRun, probes: Sequence[Description]) -> Iterator[Block]:
    for name, rows in _by(stored(run, "layers_by_control"), "probe").items():
        probe, rows = _owner(name, probes), rows.replace({"controls": _KINDS})
        caption = (
            "The label against some of its controls. Many spans are only function words or "
            "punctuation, and a span's position in the question matters by itself."
        )
        figure = figures.panels_figure(probe, _by(rows, "controls"))
        yield Plot(f"{name}_by_control", figure, caption, [_layers_table(rows, probe)])
    for name, rows in _by(stored(run, "layers_by_group"), "probe").items():
        probe = _owner(name, probes)
        groups = sorted(_by(rows, "group").items(), key=lambda g: -g[1]["samples"].iloc[0])
        caption = f"The {name} probe by {run.settings['by']}, not corrected across groups."
        if len(groups) > _MOST_PANELS:
            caption += f" These are the {_MOST_PANELS} largest of {len(groups)}."
        figure = figures.panels_figure(probe, dict(groups[:_MOST_PANELS]))
        yield Plot(f"{name}_by_group", figure, caption, [_layers_table(rows, probe)])
        leading = [leading_row(g).assign(group=group).iloc[0] for group, g in groups]
        peaks = pd.DataFrame(leading)[["group", "layer", *_FIGURES, "samples"]]
        yield _layers_table(peaks, probe, "Each group's leading layer")


def other_measures(run: StoredRun, probes: Sequence[Description]) -> Iterator[Block]:
    for name, means in _means(run).items():
        if "ratio" in means:
            caption = "Divergence of the attention map from a region. Lower is a closer fit."
            numbers = _means_table(means[["kl", "control_kl", "js", "control_js"]])
            yield Plot(f"{name}_fit", figures.divergence_figure(means), caption, [numbers])
        elif means["control_vs_control"].notna().any():
            caption = (
                f"The {name} probe as scripts usually report it: the distance between the "
                "target masked and a control masked. It says something only where it exceeds "
                "its floor. Both lines are means over the questions with two disjoint controls."
            )
            numbers = _means_table(means[[OVER_FLOOR, "control_vs_control"]])
            yield Plot(f"{name}_floor", figures.floor_figure(means), caption, [numbers])
    if "heads" in run.tables:
        heads = run.table("heads").drop_duplicates(["layer", "head"])
        caption = "Each head's attention ratio over its controls'. It is not a test."
        numbers = Table(heads, "Every head", units={"effect": "×"})
        yield Plot("attention_heads", figures.heads_figure(heads), caption, [numbers])


def accuracy_table(rows: pd.DataFrame, by: str | None) -> Table:
    rows = rows.assign(group=rows["group"].fillna("all questions"))
    shown = [*(["group"] if by else []), "shown", "accuracy", "low", "high", "samples"]
    headings = {"shown": "condition", "group": by or "", "samples": "questions"}
    units = dict.fromkeys(["accuracy", "low", "high"], "%")
    caption = f"Right answers by {by}" if by else "Right answers"
    return Table(rows[shown], caption, len(rows) > _MOST_PANELS, headings=headings, units=units)


def _path_title(probe: Description, path: Any) -> str:
    if pd.isna(path):
        return f"{capitalised(probe.target)}, less {probe.control}"
    return probe.paths.get(path, {}).get("title", path)


def effects_table(rows: pd.DataFrame, unit: str, caption: str, *, folded: bool = False) -> Table:
    rows = rows.assign(where=column_names(rows)).replace({"where": {"": None}})
    turned = ["target_turns_wrong", "controls_turn_wrong"]
    shown = rows.reindex(columns=["group", "path", "where", *_FIGURES, "samples", *turned])
    units = {"effect": unit} | dict.fromkeys(turned, "%")
    shown = shown.dropna(axis=1, how="all")
    if "verdict" in shown:
        shown["verdict"] = shown["verdict"].fillna("no test")
    return Table(shown, caption, folded, headings=_HEADINGS, units=units)


def _layers_table(rows: pd.DataFrame, probe: Description, caption: str = "Every layer") -> Table:
    headings = _HEADINGS | {"effect": figures.ratio_name(probe)}
    shown = rows.drop(columns="at_noise_floor", errors="ignore")
    return Table(shown, caption, headings=headings, units={"effect": "×"})


def _means_table(means: pd.DataFrame) -> Table:
    return Table(means.reset_index(), "Means by layer", headings=_HEADINGS)


def _by(table: pd.DataFrame, column: str) -> dict[str, pd.DataFrame]:
    return {
        str(name): rows.drop(columns=column) for name, rows in table.groupby(column, sort=False)
    }
