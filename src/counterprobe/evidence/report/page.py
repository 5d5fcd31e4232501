"""The evidence report."""

from pathlib import PurePath

import pandas as pd

from counterprobe.evidence.method.metrics import explained, performance_table
from counterprobe.evidence.report.figures import (
    deletion_figure,
    drivers_figure,
    known_spans_figure,
    reliance_figure,
    shares_figure,
)
from counterprobe.evidence.report.gallery import gallery, read_cards
from counterprobe.evidence.report.readings import needs_of, opening, readings
from counterprobe.evidence.results.findings import router_sentence
from counterprobe.evidence.results.wording import (
    CONTEXT,
    ESTIMATED_TIMES,
    NOT_CAUSES,
    ROUTING,
    is_generated,
    value_name,
)
from counterprobe.evidence.tables import first_output, scored_by
from counterprobe.report import Block, Page, Plot, Section, Table, Text, counted, listed, number
from counterprobe.runs import StoredRun
from counterprobe.stats.verdicts import FEWEST_CLUSTERS

_ERRORS_SHOWN = 20
_MOST_DOTS = 400
_CLASSES_DRAWN = 6
_FILLS = {
    "zero": "zeros",
    "mean": "each feature's mean",
    "donor": "the rows of samples from other clusters, and the values are averaged over them",
}
_NEED = {
    "above": "needed",
    "below": "misleading",
    "negligible": "not needed",
    "unclear": "not shown",
}
_RANKINGS = {"occlusion": "occlusion", "router": "router weights"}


def describe(run: StoredRun) -> Page:
    predictions, settings = run.table("predictions"), run.settings
    typical = run.metrics["typical_sample"]
    sections = [
        Section("What does the predictor need?", _reliance(run, predictions)),
        Section("Which modality moves the output?", _modalities(run)),
        Section(f"By {settings['by']}", _groups(run)),
        Section("Which words and times drive each class?", _drivers(run)),
        Section("Do the marked moments matter?", _moments(run)),
        Section("Is the explanation about what was learnt?", _learnt(run)),
        Section("The router as an explanation", _router(run)),
        Section("How good is the predictor?", _performance(run, predictions)),
        Section("Samples", gallery(run, predictions)),
    ]
    own = run.recorded["model"] == "own"
    predictor = PurePath(settings["predictor"]).name if own else run.recorded["model"]
    data = PurePath(settings["data"]).name if isinstance(settings["data"], str) else "arrays"
    split = f", split {settings['split']}" if settings["split"] else ""
    subtitle = (
        f"{predictor} on {data}{split}: {counted(len(predictions), 'sample')} of "
        f"{', '.join(run.recorded['modalities'])}"
    )
    needs = [f"needs_{name}" for name in needs_of(run)]
    return Page(
        "What drove the predictions?",
        subtitle,
        sections,
        _method(run),
        _caveats(run, predictions),
        [*needs, *({"cross_modal"} & set(run.findings))],
        opening(run, predictions, read_cards(run, [typical])[typical]),
        readings(run),
    )


def _reliance(run: StoredRun, predictions: pd.DataFrame) -> list[Block]:
    blocks: list[Block] = []
    if "reliance" in run.tables and len(rows := run.table("reliance").dropna(subset="score")):
        rows = rows.assign(
            **{k: rows.get(f"score_{k}", rows[k]) for k in ("effect", "low", "high", "p")}
        )
        classes = scored_by(predictions)[0] == "class"
        rows["test"] = ["sum only" if pd.isna(name) else f"swap {name}" for name in rows.modality]
        sides = ["accuracy", "control_accuracy"] if classes else ["score", "control_score"]
        rows[["own", "control"]] = rows[sides] if classes else -rows[sides]
        rows = rows[["test", "own", "control", "effect", "low", "high", "p"]]
        measure = "accuracy" if classes else "mean absolute error"
        loss = "loss in the true class's log-probability" if classes else "rise in the error"
        caption = (
            "Each “swap” gives the predictor that modality from other samples. "
            + "“Sum only” removes the interactions between modalities. "
            * ("sum only" in rows.test.tolist())
            + f"The first panel has the {measure}. The second has the {loss}, with its 95 % "
            "interval, which holds for all the swaps at once."
        )
        numbers = Table(
            rows,
            "Each change and its test",
            headings={"own": f"{measure} as it is", "control": "after the change", "effect": loss},
            units=dict.fromkeys(("own", "control"), "%" * classes),
        )
        blocks.append(Plot("reliance", reliance_figure(rows, classes, loss), caption, [numbers]))
    if "subsets" in run.tables:
        rows = run.table("subsets").dropna(axis=1, how="all").replace({"visible": {"": "nothing"}})
        headings = {
            "mae": "mean absolute error",
            "mae_low": "its 95 % interval from",
            "mae_high": "up to",
        }
        blocks.append(
            Table(
                rows.drop(columns="samples"),
                "With only some modalities visible. Hiding a modality is not the same as swapping "
                "it, so these figures can differ from those of the swaps.",
                folded=len(rows) > 8,
                headings=headings,
                units=dict.fromkeys(("accuracy", "low", "high"), "%"),
            )
        )
    return blocks


def _modalities(run: StoredRun) -> list[Block]:
    if len(run.recorded["modalities"]) < 2:
        return []
    shares, shapley = run.table("shares"), run.table("shapley")
    # An intensity is supported by what moves it the way that all the modalities do.
    totals = shapley.groupby(["sample", "output"]).value.transform("sum")
    shapley["opposes"] = shapley.value * totals.where(shapley.output == "intensity", 1) < 0
    ids = run.table("predictions", ["sample", "id"])
    drawn = ids[:: 1 + (len(ids) - 1) // _MOST_DOTS]
    dots = drawn.merge(shapley[shapley.present])
    wide = dots.pivot(index=["sample", "id"], columns=["output", "modality"], values="share")
    wide.columns = [f"{modality}, {output}" for output, modality in wide.columns]
    some = "" if len(drawn) == len(ids) else f", of {len(drawn):,} that are evenly spaced"
    units = dict.fromkeys(("mean", "low", "high", *wide), "%")
    plot = Plot(
        "shares",
        shares_figure(shares, dots),
        "How much of the output's movement each modality accounts for (its Shapley share). The "
        f"black mark is the mean, with its 95 % interval, and each dot is one sample{some}. "
        + _fill_sentence(run),
        [
            Table(shares, "The means", headings={"mean": "mean share"}, units=units),
            Table(wide.reset_index(), "The single samples", units=units),
        ],
    )
    interactions = run.table("interactions").assign(size=lambda rows: rows.value.abs())
    pairs = interactions.groupby(["output", "first", "second"], sort=False)[["value", "size"]]
    caption = "Interactions of pairs: above 0 they complement each other, below 0 they overlap"
    if (value := run.settings["value"]) in ("margin", "probability") and "class" in run.recorded[
        "outputs"
    ]:
        cause = "the softmax" if value == "probability" else "taking the best other class"
        caption = (
            f"Interactions of pairs. With the {value} as the value, {cause} makes interactions "
            "even where the predictor only adds its modalities up. Leave out --value to read them"
        )
    headings = {"value": "mean interaction index", "size": "mean of its absolute value"}
    return [plot, Table(pairs.mean().reset_index(), caption, folded=True, headings=headings)]


def _groups(run: StoredRun) -> list[Block]:
    if "shares_by_group" not in run.tables:
        return []
    shares = first_output(run.table("shares_by_group"))
    blocks: list[Block] = [
        Table(
            shares[["group", "samples", "modality", "mean", "low", "high"]],
            "Each modality's share of the output's movement",
            headings={"mean": "mean share"},
            units=dict.fromkeys(("mean", "low", "high"), "%"),
        )
    ] * (len(run.recorded["modalities"]) > 1)
    if "reliance_by_group" in run.tables:
        rows = run.table("reliance_by_group")
        rows["need"] = rows.verdict.map(_NEED).mask(
            rows.untested.notna(), "untested: " + rows.untested
        )
        measure = "accuracy" if "accuracy_effect" in rows else "score"
        names = [
            measure,
            f"control_{measure}",
            *(f"{measure}_{k}" for k in ("effect", "low", "high")),
        ]
        short = dict(zip(names, ("own", "swapped", "effect", "low", "high"), strict=True))
        is_share = measure == "accuracy"
        blocks.append(
            Table(
                rows[["group", "samples", "modality", *names, "need"]].rename(columns=short),
                f"The {'accuracy' if is_share else 'score (minus the absolute error)'} with each "
                "modality swapped within the group. The intervals hold for all rows at once."
                + " A need is tested on the true class's log-probability."
                * is_share,
                headings={"effect": "loss"},
                units={"own": "%", "swapped": "%", "effect": "points"} if is_share else {},
            )
        )
    return blocks


def _drivers(run: StoredRun) -> list[Block]:
    if "drivers" not in run.tables:
        return []
    rows, blocks = run.table("drivers"), list[Block]()
    label = f"drop in the {value_name(run.recorded['outputs'][0], run.settings['value'])}"
    classes = rows.predicted.unique()
    some = f" The {_CLASSES_DRAWN} commonest classes are drawn." * (len(classes) > _CLASSES_DRAWN)
    for key, name, caption in (
        ("word", "class_words", "The words that give each predicted class most support in all"),
        ("tenth", "class_times", "The support that each tenth of a modality gives each class"),
    ):
        own = rows[rows[key].notna()].dropna(axis=1, how="all")
        if len(drawn := rows[rows[key].notna() & rows.predicted.isin(classes[:_CLASSES_DRAWN])]):
            caption += (
                f": the mean drop when that {key} alone is hidden. The 95 % intervals hold for all "
                f"{key}s of a panel at once, and need {FEWEST_CLUSTERS} independent samples.{some}"
            )
            headings = {"start_s": "from (s)", "end_s": "to (s)", "mean": "mean drop"}
            figure = drivers_figure(drawn, key, label.replace("predicted class's ", ""))
            blocks.append(Plot(name, figure, caption, [Table(own, headings=headings)]))
    return blocks


def _fill_sentence(run: StoredRun) -> str:
    if run.recorded["encoded_again"]:
        return "A hidden word is deleted, or a hidden slice silenced, and the input encoded again."
    fill = run.settings["fill"]
    if run.recorded["obeys_visible"]:
        return f"This predictor ignores hidden rows, so their fill ({fill}) makes no difference."
    return (
        f"Hidden rows were marked as not visible, and filled with {_FILLS[fill]} (--fill {fill})."
    )


def _moments(run: StoredRun) -> list[Block]:
    headings = {
        "method": "ranked by",
        "percent": "bins hidden (%)",
        "top": "drop, top bins",
        "random": "drop, random bins",
        "effect": "difference",
    }
    curves = run.table("curves")
    return [
        Plot(
            "deletion",
            deletion_figure(curves, run.settings["value"]),
            "Each modality is cut into short steps, called bins. The curves show what the "
            "prediction loses as the top-ranked bins are hidden, and as random stretches of the "
            "same lengths are. Where the band clears the dashed curve, the two differ. The band is "
            "a 95 % interval for all seven points at once, so at 10 % it is not quite the interval "
            "in the finding's sentence, which holds for three tests at once.",
            [
                Table(
                    curves.drop(columns="verdict").replace({"method": _RANKINGS}),
                    "The curves. The band is the difference's interval, added to the dashed curve",
                    headings=headings,
                )
            ],
        )
    ]


def _learnt(run: StoredRun) -> list[Block]:
    blocks: list[Block] = []
    if rates := run.metrics.get("known_spans"):
        rows = pd.DataFrame.from_dict(rates, orient="index")
        found = [run.findings[f"known_spans_{name}"] for name in rates]
        control = rows.get("others", rows.chance)
        rows["low"] = (control + [finding.low for finding in found]).clip(lower=0)
        rows["high"] = control + [finding.high for finding in found]
        rows["high"] = rows.high.mask(rows.high.between(1, 2), 1)
        order = ["trained", "low", "high", "others", "untrained", "chance"]
        headings = {"trained": "top bin", "untrained": "untrained model", "chance": "random bin"}
        headings["others"] = "in another sample's span"
        numbers = Table(
            rows.filter(order).reset_index(names="modality"),
            "The rates",
            headings=headings,
            units=dict.fromkeys(order, "%"),
        )
        caption = (
            "In samples where the evidence is known to lie in a modality: how often that "
            "modality's own top bin lies there, whether or not it is the strongest of all "
            "modalities. The 95 % interval is the finding's, added to its control's rate."
        )
        blocks.append(Plot("known_spans", known_spans_figure(rows), caption, [numbers]))
    widths = run.table("stability").groupby(["output", "first_width", "second_width"], sort=False)
    if len(stability := widths[["spearman", "floor"]].mean().reset_index()):
        caption = (
            "Do windows of different widths give the same map? Their maps correlate even on pure "
            "noise, so only the part above that says anything."
        )
        headings = {
            "first_width": "width",
            "second_width": "other width",
            "spearman": "rank correlation",
            "floor": "on pure noise",
        }
        blocks.append(Table(stability, caption, headings=headings))
    return blocks


def _router(run: StoredRun) -> list[Block]:
    if not run.recorded["has_router"]:
        return []
    shares = first_output(run.table("shares"))
    exposure = run.table("router").groupby("modality").exposure.mean()
    columns = {"Shapley share": shares["mean"], "router's share": shares.modality.map(exposure)}
    table = pd.DataFrame({"modality": shares.modality} | columns)
    return [
        Text(
            "This predictor has a router, which decides at each moment how much weight each "
            f"combination of modalities gets. {router_sentence(run.findings)}"
        ),
        Table(table, "Means over the samples", units=dict.fromkeys(columns, "%")),
    ]


def _performance(run: StoredRun, predictions: pd.DataFrame) -> list[Block]:
    if not (performance := run.metrics["performance"]):
        return []
    rows = performance_table(performance)
    caption = "With all modalities visible, with some hidden, and for a constant guess. "
    caption += explained(rows)
    units = {name: "%" for name in rows if name.lower().startswith("acc") or "F1" in name}
    blocks: list[Block] = [Table(rows, caption, headings={"r": "Pearson's r"}, units=units)]
    errors = run.table("errors")
    if len(errors) and errors.modality.nunique() > 1:
        margins = errors.pivot(index="sample", columns="modality", values="value")
        margins = margins[errors.modality.unique()]
        worst = margins.loc[margins.sum(axis=1).nlargest(_ERRORS_SHOWN).index]
        names = predictions.set_index("sample")[["id", "predicted_name", "label_name"]]
        blamed = margins.idxmax(axis=1).value_counts()
        each = listed(f"{name} in {count:,}" for name, count in blamed.items())
        blocks += [
            Text(
                f"Of {counted(len(margins), 'error')}, the modality that pushed hardest from the "
                f"true class towards the predicted one was {each}."
            ),
            Table(
                names.loc[worst.index].join(worst.add_prefix("push by ")),
                "The largest errors, with Shapley values of the predicted less the true logit",
                folded=True,
                headings={"predicted_name": "predicted", "label_name": "true class"},
            ),
        ]
    return blocks


def _method(run: StoredRun) -> list[str]:
    settings, bins = run.settings, run.recorded["bins"]
    values = " and the ".join(value_name(o, settings["value"]) for o in run.recorded["outputs"])
    widths = listed(map(str, run.recorded["widths"])).replace(" and ", " or ")
    hidden = "it alone" if widths == "1" else f"a window of {widths} bins around it, on average,"
    paragraphs = [
        f"{run.recorded['reading']} We explain the {values}. ".lstrip()
        + "The predictor returns probabilities, so their logarithms stand for its logits. "
        * run.recorded["gives_probabilities"]
        + "The class is the one predicted on the whole input, whatever is hidden later. "
        * ("class" in run.recorded["outputs"])
        + "An intensity is supported by what moves it away from its value with nothing visible. "
        * ("intensity" in run.recorded["outputs"])
        + (f"Each modality is cut into {bins} bins." if bins else "A bin is one row of the input.")
        + f" {_fill_sentence(run)}",
        "Shapley values (Shapley 1953) and their interactions are exact, over all subsets of the "
        "modalities: they add up to the whole change in the output, within "
        f"{number(run.metrics['largest_residual'])}. A bin's score is the drop when {hidden} is "
        "hidden (occlusion, Zeiler and Fergus 2014). In each "
        f"modality, the top 10 % of visible bins by {settings['rank']} score are marked.",
        f"Each sample's top bins are compared with {settings['controls']} sets of random spans "
        "of the same modalities and lengths. Effects are mean differences, and the samples of one "
        "cluster are resampled together. Intervals and p-values hold for the three tests at once: "
        "hiding the top bins (comprehensiveness), keeping only them (sufficiency; both DeYoung et "
        "al. 2020), and the area under the deletion curve.",
    ]
    if "donors" in run.tables:
        paragraphs.insert(
            1,
            "To see what the predictor needs, the clusters are dealt into blocks of about "
            f"{settings['donors'] + 1}, and each sample gets one modality from every other "
            "cluster of its block in turn. The test permutes who got whose. "
            + "The same mixtures give the nearest sum of one term for each modality (EMAP, Hessel "
            "and Lee 2020), taken before any softmax. " * ("additive" in run.tables),
        )
    return paragraphs


def _caveats(run: StoredRun, predictions: pd.DataFrame) -> list[str]:
    segments = run.table("segments", ["modality", "words", "timing"])
    is_worded = ((segments.modality == "text") & (segments.words != "")).any()
    generated = all(map(is_generated, predictions.id))
    applies = {
        NOT_CAUSES: True,
        ROUTING: run.recorded["has_router"],
        CONTEXT: is_worded and not (generated or run.recorded["encoded_again"]),
        ESTIMATED_TIMES: (segments.timing == "estimated").any(),
        "Hiding both picks and judges the evidence, so an untrained network passes the deletion "
        "tests too. They show that the ranking is true to the predictor, not that the predictor "
        "is right.": True,
        "A modality that repeats what another says may not be needed, and still be of use alone. "
        "The table of subsets shows that.": "additive" in run.tables,
        "With --rank absolute, hiding the top bins also hides what opposes the prediction, which "
        "can reverse the deletion tests.": run.settings["rank"] == "absolute",
        "The data do not say which samples belong together, so each counts as independent. If some "
        "share a video or a speaker, add that column, or the intervals are too narrow.": (
            predictions.video == ""
        ).all()
        and not generated,
    }
    return [caveat for caveat, holds in applies.items() if holds]
