"""How often the model answers correctly, and whether it can do the task at all."""

from typing import Any

import numpy as np
import pandas as pd

from counterprobe.grounding.method.answers import KIND_NAMES
from counterprobe.grounding.results.series import Series
from counterprobe.report import counted, listed, percent, shortened
from counterprobe.stats.intervals import accuracy_interval

# Below this share of right answers, what the model relies on says little about the task.
_PASS_MARK = 0.7
# A balanced accuracy this near to chance is that of a model which hardly tells answers apart.
_NEAR_CHANCE = 0.1
_FEWEST_FOR_ONE_ANSWER = 6
_WITH = {"grey": "a grey image", "no_image": "no image"}


def answer_check(samples: pd.DataFrame) -> tuple[dict[str, Any], list[str]]:
    """Metrics and warnings from the clean answers."""
    scored = samples[samples["correct"].notna()]
    metrics = _yes_no_metrics(scored[scored["kind"] == "yes_no"])
    warnings = []
    if len(scored):
        accuracy, majority, balanced, _ = _accuracy_figures(scored)
        metrics |= {"accuracy": accuracy, "majority_accuracy": majority}
        metrics["balanced_accuracy"] = balanced
        if only := _only_answer(scored):
            questions = counted(len(scored), "question")
            metrics["notice"] = f"The model gives the same answer, {only}, to all {questions}."
        warnings += _accuracy_warnings(scored, metrics)
    for kind, share in samples.groupby("kind")["on_candidates"].mean().dropna().items():
        metrics[f"on_{kind}_candidates"] = share
        if share < 0.5:
            warnings.append(
                f"Little of the model's probability ({percent(share)}) falls on "
                f"{'yes or no' if kind == 'yes_no' else 'the letters of the choices'}, so the "
                "scores may not describe what it would say. Read `generated` in the samples "
                "table, and try --answer-prefix or --instruction."
            )
    return metrics, warnings


def _yes_no_metrics(closed: pd.DataFrame) -> dict[str, Any]:
    """With yes as the positive class, as in POPE. A model that never says yes has precision 0."""
    if closed.empty:
        return {}
    said, wanted = _given(closed) == "yes", closed["answer"] == "yes"
    metrics, hits = {"yes_rate": said.mean()}, (said & wanted).sum()
    if wanted.any():
        metrics |= {"precision": hits / max(said.sum(), 1), "recall": hits / wanted.sum()}
        metrics["f1"] = 2 * hits / (said.sum() + wanted.sum())
    if not wanted.all():
        metrics["absent_yes_rate"] = said[~wanted].mean()
    return metrics


def _given(scored: pd.DataFrame) -> pd.Series:
    """What the model answered: the expected answer if it is right, and else its own."""
    expected, written = scored["answer"].str.casefold(), scored["generated"].fillna("")
    own = written.str.casefold().str.strip(" .\n")
    own = own.where(scored["kind"] != "choice", own.str.extract(r"(\w+)")[0].fillna(""))
    is_matched = scored["unmatched"].isna() if "unmatched" in scored else True
    own = own.mask(
        (scored["kind"] == "yes_no") & is_matched, np.where(expected == "yes", "no", "yes")
    )
    return expected.where(scored["correct"].astype(bool), own)


def _only_answer(scored: pd.DataFrame) -> str:
    """In words, if the model gives one answer to all questions of each kind and that is amiss."""
    given = _given(scored).groupby(scored["kind"]).unique()
    if len(scored) < _FEWEST_FOR_ONE_ANSWER or scored["correct"].all() or given.map(len).max() > 1:
        return ""
    if (scored["kind"].value_counts() == 1).any():
        return ""
    shown = (own[0].upper() if kind == "choice" else own[0] for kind, own in given.items())
    return " or ".join(f"“{shortened(answer, 40)}”" for answer in shown)


def in_words(metrics: dict[str, Any]) -> str:
    """The accuracy, and the figures of yes-or-no questions where there are any."""
    if "accuracy" not in metrics:
        return ""
    text = f"As asked, {percent(metrics['accuracy'])} of the answers are right"
    if "majority_accuracy" in metrics:
        text += (
            f". Always giving the commonest answer scores {percent(metrics['majority_accuracy'])}, "
            "and the balanced accuracy, which counts each expected answer equally, is "
            f"{percent(metrics['balanced_accuracy'])}"
        )
    names = {"precision": "precision", "recall": "recall", "f1": "F1", "yes_rate": "yes rate"}
    if shown := [
        f"{names[key]} {percent(metrics[key], precise=True)}" for key in names if key in metrics
    ]:
        text += f". On the yes-or-no questions: {', '.join(shown)}"
    return f"{text}."


def _accuracy_warnings(scored: pd.DataFrame, metrics: dict[str, Any]) -> list[str]:
    if notice := metrics.get("notice"):
        return [
            f"{notice} So it fails the task, and no finding says how it would succeed. Check that "
            "the prompt suits this model; --instruction changes it."
        ]
    warnings = []
    if metrics["accuracy"] < _PASS_MARK:
        warnings.append(
            f"The model fails the task: it answers only {percent(metrics['accuracy'])} of the "
            "unmasked questions correctly, so what it relies on here is not how it succeeds."
        )
    # Right answers of another kind must not cover for a model that always says no.
    warnings += _constant_warnings(scored) or [
        warning
        for kind, own in scored.groupby("kind")
        if len(own) >= _FEWEST_FOR_ONE_ANSWER
        for warning in _constant_warnings(own, f" on the {KIND_NAMES[kind]} questions")
    ]
    if metrics["majority_accuracy"] == 1 and len(scored) >= _FEWEST_FOR_ONE_ANSWER:
        only = " or ".join(map(repr, scored.drop_duplicates("kind")["answer"]))
        warnings.append(
            f"Every expected answer is {only}, so a model that always gives this majority answer "
            "would be right. The accuracy says nothing about the task."
        )
    return warnings


def _accuracy_figures(scored: pd.DataFrame) -> tuple[float, float, float, float]:
    """The accuracy, the majority's, the balanced one and its chance. Each kind has its own."""
    by_answer = scored.groupby(["kind", scored["answer"].str.casefold()])["correct"].mean()
    weights = scored["kind"].value_counts(normalize=True)
    balanced = (by_answer.groupby("kind").mean() * weights).sum()
    chance = (weights / by_answer.groupby("kind").size()).sum()
    return scored["correct"].mean(), is_majority(scored).mean(), balanced, chance


def _constant_warnings(scored: pd.DataFrame, which: str = "") -> list[str]:
    accuracy, majority, balanced, chance = _accuracy_figures(scored)
    if majority == 1 or (accuracy > majority and balanced > chance + _NEAR_CHANCE):
        return []
    return [
        f"The model does little or no better than a constant answer{which}: {percent(accuracy)} "
        f"correct, where the majority answer scores {percent(majority)}. Its balanced accuracy "
        f"is {percent(balanced)}, and chance is {percent(chance)}."
    ]


def is_majority(samples: pd.DataFrame) -> pd.Series:
    """Whether each expected answer is the commonest of its kind."""
    answers = samples["answer"].str.casefold()
    return answers == answers.groupby(samples["kind"]).transform(lambda own: own.mode().iloc[0])


def right_by_variant(series: Series | None, samples: pd.DataFrame) -> pd.DataFrame:
    """For each sample with an expected answer, the share of right answers under each variant."""
    right = samples[["correct"]].dropna().astype(float).set_axis(["clean"], axis=1)
    if series is not None and series.correct is not None:
        target, controls = series.correct[:, 0, 0], pd.DataFrame(series.correct[:, 1:, 0])
        own = pd.DataFrame({"target": target, "control": controls.mean(axis=1), **series.baselines})
        if "choices" in series.probe.needs:
            own["circular"] = np.fmin(target, controls.min(axis=1))
        right = right.join(own.groupby(series.units["sample"]).mean(), how="inner")
    return (
        right.assign(majority=is_majority(samples.loc[right.index]) * 1.0) if len(right) else right
    )


def accuracies(right: pd.DataFrame, clusters: pd.Series) -> pd.DataFrame:
    """Each column's mean, with an interval that allows for questions on one image."""
    rows = [(name, *accuracy_interval(own, clusters), own.count()) for name, own in right.items()]
    return pd.DataFrame(rows, columns=["variant", "accuracy", "low", "high", "samples"])


def accuracies_in_words(series: Series, shares: dict[str, float]) -> str:
    names = {"target": series.wording("target"), "control": series.wording("control")} | _WITH
    shown = (
        f"{percent(share)} with {names.get(variant, variant)}"
        for variant, share in shares.items()
        if variant not in ("clean", "majority")
    )
    return (
        f"Of its answers, these are right: {listed(shown)}. The majority answer alone scores "
        f"{percent(shares['majority'])}."
    )


def answered_without_image(
    series: Series, samples: pd.DataFrame, leaks: pd.DataFrame
) -> pd.DataFrame:
    """The questions whose text gives their answer away."""
    right = right_by_variant(series, samples).drop(columns=["clean", "no_image", "majority"])
    right = right.join(leaks.loc[leaks["leak"], ["evidence", "luck"]], how="inner")
    names = {"target": "right_with_own", "control": "right_with_donors", "grey": "right_with_grey"}
    about = samples.loc[right.index].filter(["id", "image", "question", "answer"])
    return about.join(right.rename(columns=names)).reset_index(names="sample")
