"""A grounding run as `counterprobe compare` takes it."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from counterprobe.arrays import Bools
from counterprobe.comparisons import Origin, Scores, identities
from counterprobe.grounding.method.probes import stored_probes
from counterprobe.grounding.method.readouts import ACCURACY
from counterprobe.grounding.results.accuracies import accuracy_rows, right_by_variant
from counterprobe.grounding.results.effects import LAYER_COLUMNS, effects, margin_of
from counterprobe.grounding.results.repairs import VS_PLAIN, against_plain
from counterprobe.grounding.results.series import Series, column_names
from counterprobe.grounding.results.stored import stored_samples, stored_series
from counterprobe.report import capitalised, shortened
from counterprobe.runs import StoredRun
from counterprobe.stats import contrast

_FIGURES = ["effect", "low", "high", "p", "verdict"]
_SUBJECTS = {"nats": "confidence"}
_VARIANTS = {"clean": "unmasked", "control": "donors", "no_image": "no image"}


def scores(run: StoredRun) -> dict[str, Scores]:
    samples, seed = stored_samples(run), run.settings["seed"]
    # By content, so that neither the order of the records nor the images' names matter.
    asked = samples[["cluster", "question"]].assign(label=samples["label"].str.casefold())
    known_as = pd.Series(identities(asked), samples.index)
    # Scores of different answers to one question are not a pair.
    with_answer = asked.assign(kind=samples["kind"], answer=samples["answer"].str.casefold())
    answered_as = pd.Series(identities(with_answer), samples.index)
    model = Path(str(run.recorded.get("model_name", run.settings["model"]))).name
    data = Path(str(run.settings["questions"])).name
    shared = {
        "noun": "question",
        "cluster": "image",
        "asked": "The questions are about images, such as "
        f"“{shortened(samples['question'].iloc[0], 200)}”",
        "origin": Origin(model, data, run.manifest["inputs"].get("model", model)),
    }

    def keyed(chosen: Any) -> pd.DataFrame:
        rows = samples.loc[chosen, ["cluster"]].reset_index(names="sample")
        return rows.set_axis(pd.Index(answered_as[chosen]))

    accuracies, on_answers, by_layer, further = {}, {}, {}, {}
    margin = run.settings["margin"]
    of_shares = shared | {"margin": margin}
    if len(right := right_by_variant(None, samples)) and "clean_answers" in run.tables:
        about = of_shares | {"title": "Right answers"}
        accuracies["accuracy"] = _accuracy(right, keyed(right.index), seed, about)
    for series in (s for probe in stored_probes(run) for s in stored_series(run, probe, samples)):
        name = series.finding or f"{series.probe.name} {series.path}"
        if series.probe.repair and series.correct is not None:
            gains = series.of_right_answers(margin)
            for key, own in ((name, gains), (f"{name}_{VS_PLAIN}", against_plain(gains))):
                if found := _series_scores(own, answered_as, seed, shared):
                    accuracies[key] = found
        elif series.means:
            by_layer[name] = curve_scores(series, known_as, seed, shared)
        elif not series.is_ratio and (found := _series_scores(series, answered_as, seed, shared)):
            on_answers[name] = found
        if series.correct is None or series.readout is ACCURACY or len(series.columns) > 1:
            continue
        # The unedited answers are `accuracy` already, and must not count twice.
        right = right_by_variant(series, samples)
        right = right.drop(columns=["clean", "target"])
        if "donors" in series.probe.needs or series.donors is not None:
            gains = series.of_right_answers(margin)
            if found := _series_scores(gains, answered_as, seed, shared):
                accuracies[f"{name}_gain"] = found
        if len(right) and series.donors is not None and series.path is None:
            about = of_shares | {"title": "Right answers without its own image", "leads": False}
            further[f"{name}_accuracy"] = _accuracy(right, keyed(right.index), seed, about)
        elif "circular" in right:
            about = of_shares | {"title": "Right answers in every order of the choices"}
            right = right[["circular", "majority"]]
            accuracies[f"{name}_accuracy"] = _accuracy(right, keyed(right.index), seed, about)
    return accuracies | on_answers | by_layer | further


def curve_scores(series: Series, known_as: pd.Series, seed: int, shared: Any) -> Scores:
    logs, probe = np.log(np.maximum(series.scores, series.floor)), series.probe
    return Scores(
        title=probe.heading,
        axis=f"{probe.noun} ÷ controls",
        meaning=f"The effect of {probe.target} in each layer, over that of {probe.control}.",
        samples=series.units[["sample", "cluster"]].set_axis(known_as[series.units["sample"]]),
        margin=np.log1p(series.readout.margin or 0),
        effects=logs[:, 0] - np.nanmean(logs[:, 1:], axis=1, dtype=float),
        test=lambda chosen: effects(series.of_units(chosen), seed)[LAYER_COLUMNS],
        **shared,
    )


def _trial_identities(units: pd.DataFrame, known_as: pd.Series) -> pd.Index:
    """A question's first trial is known as the question is, unless it has a partner."""
    own, paired = known_as[units["sample"]].to_numpy(), units["partner"].notna()
    partner = known_as[units["partner"].fillna(units["sample"]).astype(int)].to_numpy()
    keys = pd.DataFrame({"own": own, "partner": partner})
    keys["number"] = keys.groupby(["own", "partner"]).cumcount()
    return pd.Index(np.where(paired | (keys["number"] > 0), identities(keys), own))


def _series_scores(series: Series, known_as: pd.Series, seed: int, shared: Any) -> Scores | None:
    """Of the trials that have every column. Two models may pair an image's objects differently."""
    series = series.with_every_score()
    controls = np.ma.masked_invalid(series.values[:, 1:]).mean(axis=1).filled(np.nan)
    own = series.values[:, 0] - controls
    if not (whole := ~np.isnan(own).any(axis=1)).any():
        return None
    series = series.of_units(whole)
    samples = series.units[["sample", "cluster"]].set_axis(
        _trial_identities(series.units, known_as)
    )

    def test(chosen: Bools) -> pd.DataFrame:
        found = effects(series.of_units(chosen), seed)
        # A path without controls has an estimate, and no verdict.
        return found[_FIGURES].assign(verdict=found["verdict"].to_numpy(object, na_value=None))

    what = _SUBJECTS.get(series.readout.unit) or series.readout.subject or series.readout.name
    target = series.wording("target")
    if series.path is not None and "target" not in series.probe.paths.get(series.path, {}):
        target = f"the path “{series.probe.paths.get(series.path, {}).get('title', series.path)}”"
    return Scores(
        title=f"{capitalised(what)} {'lost by' if series.edits_target else 'gained from'} {target}",
        leads=series.finding is not None,
        more="loses more" if series.edits_target else "gains more",
        axis=f"effect on {what}",
        unit=series.readout.unit,
        meaning=f"Each run holds {target} against {series.wording('control')}.",
        samples=samples,
        margin=margin_of(series),
        largest=series.readout.largest,
        effects=own[whole],
        test=test,
        columns=[name or "effect" for name in column_names(series.columns)],
        **shared | ({} if samples["sample"].is_unique else {"noun": "trial"}),
    )


def _accuracy(right: pd.DataFrame, samples: pd.DataFrame, seed: int, shared: Any) -> Scores:
    clusters, variants = samples.set_index("sample")["cluster"], right.drop(columns="majority")

    def test(chosen: Bools) -> pd.DataFrame:
        """The accuracies, with a verdict on whether each beats the majority answer."""
        own = variants[chosen]
        majority = np.broadcast_to(
            right["majority"].to_numpy()[chosen, None, None], (len(own), 1, own.shape[1])
        )
        options = {"scale": "linear", "seed": seed, "margin": shared["margin"]}
        found = contrast(own, majority, clusters=clusters[chosen], **options)
        rows = accuracy_rows(own, clusters).rename(columns={"accuracy": "effect"})
        rows = rows.assign(p=found.p, verdict=found.verdict)
        rows.loc[pd.notna(list(found.reason)), ["p", "verdict"]] = np.nan, None
        return rows[_FIGURES]

    return Scores(
        more="is better",
        axis="accuracy",
        unit="%",
        meaning="A run's own verdict is against always giving the commonest answer.",
        samples=samples,
        effects=variants.to_numpy(),
        test=test,
        columns=[_VARIANTS.get(name, name) for name in variants],
        **shared,
    )
