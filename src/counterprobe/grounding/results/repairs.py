"""Whether a repair gives more right answers than its control, and than the plain model."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from counterprobe.grounding.method.probe import Description
from counterprobe.grounding.method.readouts import ACCURACY
from counterprobe.grounding.results.findings import finding
from counterprobe.grounding.results.series import LABELS, Series, column_names, where
from counterprobe.report import capitalised, counted, percent, stated
from counterprobe.runs import Finding
from counterprobe.stats.intervals import accuracy_interval

if TYPE_CHECKING:
    from counterprobe.grounding.results.conclusion import Draft

PLAIN, VS_PLAIN = "the plain model", "vs_plain"
_CLAIMS = {
    "above": "The model is right more often with {target} than {control}{where}.",
    "below": "The model is right less often with {target} than {control}{where}.",
    "negligible": "The model is right hardly more or less often with {target} than {control}.",
    "unclear": "It is not shown that the model is right more or less often with {target} than "
    "{control}.",
}


def judge_repair(draft: "Draft", probe: Description, every: Sequence[Series]) -> list[Series]:
    """Add a repair's findings, and return the series that are left for the other steps."""
    own = [s for s in every if probe.repair and s.readout.table == ACCURACY.table]
    said = [_judged(draft, series) for series in own]
    draft.add_summary(probe.name, " ".join(said))
    return [series for series in every if series not in own]


def against_plain(right: Series) -> Series:
    """The same target, with the unedited answer as its one control."""
    target = right.scores[:, :1]
    plain = right.units["right"].to_numpy(float)[:, None, None] + 0 * target
    both = np.concatenate([target, plain], axis=1)
    probe = replace(right.probe, control=PLAIN)
    return replace(right, probe=probe, scores=both, correct=both, places={}, donors=None)


def _judged(draft: "Draft", series: Series) -> str:
    probe, right = series.probe, series.of_right_answers(draft.run.settings["margin"])
    shares = _shares(draft, series)
    draft.add("repairs", shares, probe=probe.name, path=series.path)
    plain = against_plain(right)
    tables = draft.add_effects(right), draft.add_effects(plain, VS_PLAIN)
    if not (name := series.finding):
        return ""
    # Of several columns, one and the same must hold against both.
    holds = (tables[0]["verdict"].isin(["above"]) & tables[1]["verdict"].isin(["above"])).to_numpy()
    controls = f"with {series.wording('control')}", "unedited"
    found = [
        _stated(finding(own, table[holds] if holds.any() else table), control, len(table) > 1)
        for own, table, control in zip((right, plain), tables, controls, strict=True)
    ]
    # A gain over only one of the two is neither good news nor bad.
    if not holds.any() and any(own.verdict == "above" for own in found):
        found = [replace(own, good=None) for own in found]
    draft.findings |= {name: found[0], f"{name}_{VS_PLAIN}": found[1]}
    draft.metrics.setdefault("helps", {})[name] = bool(holds.any())
    verdict = "is not shown to help"
    if holds.any():
        verdict = "helps" + f" with {where(series.columns[holds])}" * (len(holds) > 1)
    elif found[1].verdict == "above":
        verdict = "gives more right answers, but is not shown to beat its control"
    elif tables[1]["verdict"].isin(["below"]).all():
        verdict = "does harm"
    elif tables[1]["verdict"].isin(["negligible"]).all():
        verdict = "makes hardly any difference"
    shown = shares[shares["where"] == found[1].where].set_index("variant")
    return f"{capitalised(series.wording('target'))} {verdict}. {_in_words(shown, series)}"


def _stated(found: Finding, control: str, several: bool) -> Finding:
    words = {"target": found.target, "control": control, "where": f" ({found.where})" * several}
    return stated(found, {verdict: claim.format(**words) for verdict, claim in _CLAIMS.items()})


def _shares(draft: "Draft", series: Series) -> pd.DataFrame:
    """A row for each column and variant. The controls' is the mean over their draws."""
    parts = draft.run.table_in_batches("answer_scores")
    rows = pd.concat(own[own["probe"] == series.probe.name] for own in parts)
    rows = rows[(rows["variant"] != "clean") & (rows["path"].fillna("") == (series.path or ""))]
    about = draft.samples[["kind", "answer", "cluster", "correct", "score"]]
    about = about.rename(columns={"correct": "correct_plain", "score": "score_plain"})
    rows = rows.join(about, on="sample").assign(layer=np.nan)
    found = []
    for _, column in rows.groupby(LABELS, dropna=False, sort=False):
        plain = column[column["variant"] == "target"].assign(variant="plain")
        plain = plain.assign(correct=plain["correct_plain"], score=plain["score_plain"])
        name = column_names(column[LABELS][:1])[0]
        for variant, own in pd.concat([plain, column]).groupby("variant", sort=False):
            found.append({"where": name, "variant": variant} | _figures(own))
    return pd.DataFrame(found)


def _figures(rows: pd.DataFrame) -> dict[str, Any]:
    right, was = rows["correct"].astype(float), rows["correct_plain"].astype(float)
    each = pd.DataFrame({"right": right, "fixed": right > was, "broken": right < was})
    each = each.groupby(rows["sample"]).mean()
    bounded = accuracy_interval(each["right"], rows.groupby("sample")["cluster"].first())
    closed = rows[rows["kind"] == "yes_no"]
    wanted = closed["answer"] == "yes"
    said = (closed["correct"].astype(bool) == wanted) & closed["unmatched"].isna()
    ranks = closed["score"].where(wanted, -closed["score"]).astype(float).rank()
    # The share of pairs of a yes and a no in which the yes scores higher (Mann and Whitney).
    pairs = wanted.sum() * (~wanted).sum() if ranks.notna().all() else 0
    wins = ranks[wanted].sum() - wanted.sum() * (wanted.sum() + 1) / 2
    return dict(zip(("accuracy", "low", "high"), bounded, strict=True)) | {
        "fixed": each["fixed"].sum(),
        "broken": each["broken"].sum(),
        "yes_rate": said.mean(),
        "auroc": wins / pairs if pairs else np.nan,
        "score": rows["score"].astype(float).mean(),
        "samples": len(each),
    }


def _in_words(shown: pd.DataFrame, series: Series) -> str:
    plain, target, control = (shown.loc[name] for name in ("plain", "target", "control"))
    shares = [percent(row["accuracy"], precise=True) for row in (target, plain, control)]
    text = (
        f"With it{f' ({name})' if (name := plain['where']) else ''} the model is right on "
        f"{shares[0]} of {counted(int(plain['samples']), 'question')}, against {shares[1]} "
        f"unedited and {shares[2]} with {series.wording('control')}. It fixes "
        f"{counted(round(target['fixed']), 'answer')} and breaks {round(target['broken']):,}."
    )
    if pd.notna(plain["yes_rate"]):
        before, after = (percent(row["yes_rate"], precise=True) for row in (plain, target))
        text += f" The yes rate goes from {before} to {after}"
        if pd.notna(plain["auroc"] + target["auroc"]):
            text += f", and the AUROC from {plain['auroc']:.3f} to {target['auroc']:.3f}"
        text += "."
    return text
