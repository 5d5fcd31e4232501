"""What `--per-head`, and the surveys of `heads` and `vgrefine`, found of every head."""

import numpy as np
import pandas as pd

from counterprobe.grounding.method.halves import SURVEY, halves
from counterprobe.grounding.method.probe import Description
from counterprobe.grounding.method.probes.heads import Heads, first_of
from counterprobe.grounding.method.probes.vgrefine import VgRefine
from counterprobe.grounding.results.draft import Draft
from counterprobe.grounding.results.stored import stored_rows
from counterprobe.report import amount, counted, number


def add_attention_by_head(draft: Draft, probe: Description) -> None:
    """Each head's geometric mean of the target's attention ratio over its controls'."""
    if (table := f"{probe.name}_heads") not in draft.run.tables:
        return
    sums = pd.concat(
        np.log(rows["effect"]).groupby([rows["layer"], rows["head"]]).agg(["sum", "count"])
        for rows in draft.run.table_in_batches(table, ["layer", "head", "effect"])
    )
    totals = sums.groupby(["layer", "head"]).sum()
    heads = np.exp(totals["sum"] / totals["count"]).reset_index(name="effect")
    draft.add("heads", heads, probe=probe.name)


def add_surveyed_heads(draft: Draft, probe: Description) -> None:
    if probe.name not in (Heads.name, VgRefine.name) or not probe.surveys:
        return
    parts = [own for own in halves(probe.name, draft.run.results(SURVEY), draft.seed)[1] if own]
    if not parts or "layer" not in parts[0]:
        return
    whole = {name: np.concatenate([own[name] for own in parts]).mean(0, float) for name in parts[0]}
    layers = whole.pop("layer").round().astype(int)
    rows, heads = np.indices(next(iter(whole.values())).shape).reshape(2, -1)
    columns = {name: values.ravel() for name, values in whole.items()}
    table = pd.DataFrame({"layer": layers[rows], "head": heads, **columns})
    if probe.name == VgRefine.name:
        best = first_of(-columns["kl"], probe.parameters["best"])
        draft.add("vgrefine_fit", table.assign(chosen=best))
    elif len(parts) == 2:
        count = Heads(probe.parameters["heads"]).count(len(table))
        table.insert(3, "chosen", first_of(columns["effect"], count))
        for name, half in zip(("first_half", "second_half"), parts, strict=True):
            table[name] = half["effect"].mean(0, float).ravel()
        draft.add("head_effects", table)
        draft.add_summary(Heads.name, _agreement(draft, table, count), _knockouts(draft))


def _agreement(draft: Draft, table: pd.DataFrame, count: int) -> str:
    def shared(*names: str) -> int:
        first, second = (first_of(table[name].to_numpy(), count) for name in names)
        return int((first & second).sum())

    draft.metrics["heads"] = found = {
        "chosen": count,
        "shared_by_halves": shared("first_half", "second_half"),
        "shared_by_chance": count**2 / len(table),
        "halves_correlation": table.corr()["first_half"]["second_half"],
        "shared_with_looking": shared("attention", "effect"),
        "looking_rank_correlation": table.corr("spearman")["attention"]["effect"],
    }
    if np.isnan(found["halves_correlation"]):
        return "No head's effect differs from the others', so the choice among them is arbitrary."
    return (
        f"Each half of the images chose {count:,} of the {counted(len(table), 'head')}. They agree "
        f"on {found['shared_by_halves']:,}, where chance gives {found['shared_by_chance']:.1f}, "
        f"and their effects correlate at {number(found['halves_correlation'])}. Of the {count:,} "
        f"that look most at the object or image, {found['shared_with_looking']:,} are among those "
        f"that matter most (rank correlation {number(found['looking_rank_correlation'])})."
    )


def _knockouts(draft: Draft) -> str:
    if (rows := stored_rows(draft.run, "answer_scores", probe=Heads.name, path=None)).empty:
        return ""
    means = rows.groupby("variant")["score"].mean()
    draft.metrics["heads"] |= means.add_prefix("score_").to_dict()
    return (
        f"The answer's score is {amount(means['clean'], 'nats')} unedited, "
        f"{amount(means['target'])} with the chosen heads blocked, {amount(means['control'])} with "
        f"random ones and {amount(means['looking'])} with those that look most."
    )
