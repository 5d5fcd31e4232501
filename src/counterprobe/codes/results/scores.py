"""A codes run as `counterprobe compare` takes it."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from counterprobe.arrays import Bools, Floats
from counterprobe.codes.results.comparisons import LABEL, accuracies, compare
from counterprobe.codes.tables import candidates_in
from counterprobe.comparisons import Origin, Scores, identities
from counterprobe.errors import InputError
from counterprobe.runs import StoredRun
from counterprobe.stats.verdicts import columns_of

_OF_LETTERS = {
    "axis": "accuracy less the transfer control's",
    "unit": "points",
    "other_scale": "their k or their alphabets differ",
    "meaning": "How often a code names its letters in unseen sequences, less how often shuffled "
    "codes do.",
}
_OF_A_LABEL = {
    "axis": "information less the control's",
    "unit": "bits",
    "other_scale": "only one has letters, so their controls differ",
    "meaning": "How many bits a code tells about the label in unseen data, less its control's.",
}


def scores(run: StoredRun) -> dict[str, Scores]:
    counts = run.summary["counts"]
    if counts["done"] + sum(counts["skipped"].values()) < counts["total"]:
        raise InputError(
            f"{run.path} was stopped before it had listed its sequences, so its groups cannot be "
            "matched. Repeat its command."
        )
    return {name: _scores(run, name, groups, values) for name, groups, values in by_group(run)}


def by_group(run: StoredRun) -> Iterator[tuple[str, list[str], Floats]]:
    """Each finding's groups, and groups × (real codes, then each draw) × sets of codes."""
    if "scores" not in run.tables:
        drawn = accuracies({name: run.table(name) for name in ("groups", "controls")})
        groups = sorted(set(run.table("groups")["group"]))
        yield "transfer", groups, np.hstack([drawn["codes"], drawn["transfer"]])[:, :, None]
        return
    for finding, rows in run.table("scores").groupby("finding", sort=False):
        groups, draws = rows["group"].unique().tolist(), rows["draw"].nunique()
        yield finding, groups, rows["score"].to_numpy().reshape(len(groups), draws, -1)


def _scores(run: StoredRun, finding: str, groups: list[str], values: Floats) -> Scores:
    facts, target, controls = run.recorded, values[:, 0], values[:, 1:]
    # Hits are stored by group, so two runs share one only if they kept the same sequences of it.
    members = run.table("sequences").groupby("group")["sample"].agg(list).loc[groups]
    content = pd.DataFrame(
        {"members": members.map(str).to_numpy(), "file": run.manifest["inputs"]["sequences"]}
    )
    samples = pd.DataFrame(
        {"sample": members.map(min).to_numpy(), "cluster": members.index}, identities(content)
    )

    def test(chosen: Bools) -> pd.DataFrame:
        result = compare(target[chosen], controls[chosen], run.settings["seed"])
        return pd.DataFrame(columns_of(result))

    if finding == "transfer":
        title, words, measure = "Letters named in unseen sequences", _OF_LETTERS, "accuracy"
        scale = f"{facts['k']} {'amino acids' if facts['alphabet'] == 'protein' else 'bases'}"
    else:
        title = f"What the codes tell of “{finding.removeprefix(LABEL)}”"
        words, measure, scale = _OF_A_LABEL, "bits", "with letters" if facts["k"] else "without"
    # The best of several was chosen on these very groups, so all are compared, each with its like.
    # They are named by what varies, so that layers under FSQ meet the same under k-means.
    every = candidates_in(facts)
    only_layers = every[0].layer is not None and len({each.quantiser for each in every}) == 1
    names = [f"layer {each.layer}" if only_layers else each.name for each in every]
    kind = next(kind for kind in ("encoder", "embeddings", "codes") if run.settings.get(kind))
    model, data = Path(facts["source"]).name, Path(facts["records"]).name
    return Scores(
        title=title,
        more="beats its control by more",
        origin=Origin(model, data, run.manifest["inputs"].get(kind, model)),
        noun="held-out group",
        samples=samples,
        effects=target - controls.mean(axis=1),
        test=test,
        columns=names if len(names) > 1 else [measure],
        alternatives=True,
        scales={scale},
        overlap_advice=" Each seed holds out other groups, unless the runs use --folds 4.",
        luck=controls,
        asked="Each position was given a number, its code, which should mean the same everywhere.",
        **words,  # type: ignore[arg-type]
    )
