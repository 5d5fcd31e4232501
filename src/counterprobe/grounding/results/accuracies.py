"""How often the model is right under each of a probe's variants."""

from dataclasses import replace

import numpy as np
import pandas as pd

from counterprobe.grounding.results.answers import is_majority
from counterprobe.grounding.results.draft import Draft
from counterprobe.grounding.results.findings import finding
from counterprobe.grounding.results.leaks import blind_evidence, leaks, leaks_in_words
from counterprobe.grounding.results.series import Series
from counterprobe.grounding.results.stored import stored_rows
from counterprobe.report import listed, percent, sentences
from counterprobe.stats.intervals import accuracy_interval

BLIND = {"grey": "a grey image", "no_image": "no image"}


def right_by_variant(series: Series | None, samples: pd.DataFrame) -> pd.DataFrame:
    """For each sample with an expected answer, the share of right answers under each variant."""
    right = samples["correct"].dropna().astype(float).to_frame("clean")
    if series is not None and series.correct is not None:
        target, controls = series.correct[:, 0, 0], pd.DataFrame(series.correct[:, 1:, 0])
        variants = {"target": target, "control": controls.mean(axis=1), **series.baselines}
        if "choices" in series.probe.needs:
            variants["circular"] = np.fmin(target, controls.min(axis=1))
        by_sample = pd.DataFrame(variants).groupby(series.units["sample"]).mean()
        right = right.join(by_sample, how="inner")
    return _with_majority(right, samples) if len(right) else right


def _with_majority(right: pd.DataFrame, samples: pd.DataFrame) -> pd.DataFrame:
    return right.assign(majority=is_majority(samples.loc[right.index]).astype(float))


def accuracy_rows(right: pd.DataFrame, clusters: pd.Series) -> pd.DataFrame:
    """Each column's mean, with an interval that allows for questions on one image."""
    rows = [(name, *accuracy_interval(own, clusters), own.count()) for name, own in right.items()]
    return pd.DataFrame(rows, columns=["variant", "accuracy", "low", "high", "samples"])


def add_accuracies(draft: Draft, series: Series | None) -> dict[str, float]:
    """Add and return the share of right answers under each variant, or with no edit."""
    if (right := right_by_variant(series, draft.samples)).empty:
        return {}
    probe, clusters = series.probe.name if series else None, draft.samples["cluster"]
    draft.add("accuracies", accuracy_rows(right, clusters), probe=probe, group=None)
    for group, members in draft.groups.items():
        if len(part := right[right.index.isin(members)]):
            # Each group has a majority answer of its own.
            rows = accuracy_rows(_with_majority(part, draft.samples), clusters)
            draft.add("accuracies", rows, probe=probe, group=group)
    return right.mean().to_dict()


def judge_right_answers(draft: Draft, series: Series) -> None:
    """Every probe gets its accuracies. They are tested for donors, and where no score is."""
    probe, is_single, shares = series.probe, len(series.columns) == 1, {}
    if is_single and series.path is None:
        shares = add_accuracies(draft, series)
    if "circular" in shares and "choice_scores" in draft.run.tables:
        _add_letters(draft, probe.name, shares)
    if "no_image" in shares:
        _add_leaks(draft, series)
    has_donors = series.donors is not None or (series.path is not None and "donors" in probe.needs)
    if shares and (has_donors or "circular" in shares):
        draft.metrics.setdefault("accuracies", {})[probe.name] = shares
    if not has_donors and series.with_every_score().is_scored.any():
        return
    right = series.of_right_answers(draft.run.settings["margin"])
    table, detail = draft.add_effects(right), ""
    if has_donors and is_single:
        target, control = map(percent, table[["target_score", "control_score"]].iloc[0])
        detail = f"It is right {target} of the time, against {control}."
    if right.finding:
        found = finding(right, table, detail=detail)
        draft.findings[right.finding] = replace(found, text=sentences(found.text, _others(shares)))


def _others(shares: dict[str, float]) -> str:
    """The baselines in words."""
    each = [
        f"{percent(share)} with {BLIND.get(variant, variant)}"
        for variant, share in shares.items()
        if variant not in ("clean", "target", "control", "circular", "majority")
    ]
    majority = f"The majority answer alone scores {percent(shares.get('majority', 0))}."
    return f"It scores {listed(each)}. {majority}" if each else ""


def _add_leaks(draft: Draft, series: Series) -> None:
    """List the questions whose text gives their answer away."""
    found = leaks([blind_evidence(draft.run, draft.samples, series.probe.name)])
    draft.metrics["leaks"] = leaks_in_words(found, series.units["sample"].nunique(), "this model")
    right = right_by_variant(series, draft.samples).drop(columns=["clean", "no_image", "majority"])
    right = right.join(found.loc[found["leak"], ["evidence", "luck"]], how="inner")
    names = {"target": "right_with_own", "control": "right_with_donors", "grey": "right_with_grey"}
    about = draft.samples.loc[right.index].filter(["id", "image", "question", "answer"])
    rows = about.join(right.rename(columns=names)).reset_index(names="sample")
    draft.add("answered_without_image", rows, probe=series.probe.name)


def _add_letters(draft: Draft, probe: str, shares: dict[str, float]) -> None:
    """The share of all answers that pick each letter, and that should."""
    rows, clusters = stored_rows(draft.run, "choice_scores", probe=probe), draft.samples["cluster"]
    rows["answer"] = (rows["letter"] == "A").cumsum()
    # A question with fewer choices lacks a letter, and so never picks it.
    picked, right = (
        rows.pivot(index="answer", columns="letter", values=name).astype(float).fillna(0)
        for name in ("picked", "right")
    )
    answers = rows.groupby("answer").first()
    letters = accuracy_rows(picked, answers["sample"].map(clusters)).drop(columns="samples")
    letters = letters.rename(columns={"variant": "letter", "accuracy": "picked"})
    letters["right"] = right.mean().to_numpy()
    letters["as_published"] = picked[answers["variant"] == "target"].mean().to_numpy()
    draft.add("letters", letters, probe=probe)
    picks = listed(f"{row.letter} {percent(row.picked)}" for row in letters.itertuples())
    draft.add_summary(
        probe,
        f"The model is right {percent(shares['target'])} of the time in the published order of the "
        f"choices, {percent(shares['control'])} in the others, and {percent(shares['circular'])} "
        f"under all of them (the circular accuracy). Over all orders it picks {picks} of the time.",
    )
