"""What the surveys of `heads` and `vgrefine` found of every head."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from counterprobe.arrays import Floats
from counterprobe.grounding.method.halves import SURVEY, halves
from counterprobe.grounding.method.probe import Description
from counterprobe.grounding.method.probes.heads import Heads, first_of
from counterprobe.grounding.method.probes.vgrefine import VgRefine
from counterprobe.grounding.results.series import Series
from counterprobe.report import amount, counted, number

if TYPE_CHECKING:
    from counterprobe.grounding.results.conclusion import Draft


def surveyed_heads(draft: "Draft", probe: Description, every: Sequence[Series]) -> None:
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
        table["first_half"], table["second_half"] = (
            p["effect"].mean(0, float).ravel() for p in parts
        )
        draft.add("head_effects", table)
        _agreements(draft, table, count, [series for series in every if series.path is None])


def _agreements(draft: "Draft", table: pd.DataFrame, count: int, tested: Sequence[Series]) -> None:
    def shared(*names: str) -> int:
        first, second = (first_of(table[name].to_numpy(), count) for name in names)
        return int((first & second).sum())

    def correlation(first: Floats, second: Floats) -> float:
        return float(np.corrcoef(first, second)[0, 1]) if first.std() * second.std() else np.nan

    ranks = table[["attention", "effect"]].rank().to_numpy().T
    draft.metrics["heads"] = found = {
        "chosen": count,
        "shared_by_halves": shared("first_half", "second_half"),
        "shared_by_chance": count**2 / len(table),
        "halves_correlation": correlation(*table[["first_half", "second_half"]].to_numpy().T),
        "shared_with_looking": shared("attention", "effect"),
        "looking_rank_correlation": correlation(*ranks),
    }
    text = (
        f"Each half of the images chose {count:,} of the {counted(len(table), 'head')}. They agree "
        f"on {found['shared_by_halves']:,}, where chance gives {found['shared_by_chance']:.1f}, "
        f"and their effects correlate at {number(found['halves_correlation'])}. Of the {count:,} "
        f"that look most at the object or image, {found['shared_with_looking']:,} are among those "
        f"that matter most (rank correlation {number(found['looking_rank_correlation'])})."
    )
    if np.isnan(found["halves_correlation"]):
        text = "No head's effect differs from the others', so the choice among them is arbitrary."
    if tested:
        rows = draft.run.table("answer_scores", ["probe", "path", "variant", "score"])
        rows = rows[(rows["probe"] == Heads.name) & rows["path"].isna()]
        means = rows.groupby("variant")["score"].mean()
        found |= {f"score_{name}": score for name, score in means.items()}
        chosen, random, looking = (means[name] for name in ("target", "control", "looking"))
        text += (
            f" The answer's score is {amount(means['clean'], 'nats')} unedited, {amount(chosen)} "
            f"with the chosen heads blocked, {amount(random)} with random ones and "
            f"{amount(looking)} with those that look most."
        )
    draft.add_summary(Heads.name, text)
