"""A codes run as `counterprobe compare` takes it."""

from pathlib import Path

import pandas as pd

from counterprobe.arrays import Bools, Floats
from counterprobe.codes.results.comparisons import LABEL, accuracies, compare
from counterprobe.codes.tables import Candidate, candidates_in
from counterprobe.comparisons import Origin, Scores, identities
from counterprobe.errors import InputError
from counterprobe.runs import StoredRun
from counterprobe.stats.verdicts import columns_of


def scores(run: StoredRun) -> dict[str, Scores]:
    counts = run.summary["counts"]
    if counts["done"] + sum(counts["skipped"].values()) < counts["total"]:
        raise InputError(
            f"{run.path} was stopped before it had listed its sequences, so its groups cannot be "
            "matched. Repeat its command."
        )
    if "scores" not in run.tables:
        groups = run.table("groups")
        accuracy, drawn = accuracies(groups, run.table("controls"))
        names, controls = sorted(set(groups["group"])), drawn["transfer"][:, :, None]
        return {"transfer": _scores(run, "transfer", names, accuracy[:, None], controls)}
    found = {}
    for finding, rows in run.table("scores").groupby("finding", sort=False):
        names = rows["group"].unique().tolist()
        values = rows["score"].to_numpy().reshape(len(names), rows["draw"].nunique(), -1)
        found[finding] = _scores(run, finding, names, values[:, 0], values[:, 1:])
    return found


def _names(candidates: list[Candidate]) -> list[str]:
    """By what varies within the run, so that layers under FSQ meet the same under k-means."""
    only_layers = candidates[0].layer is not None and len({c.quantiser for c in candidates}) == 1
    return [f"layer {each.layer}" if only_layers else each.name for each in candidates]


def _scores(
    run: StoredRun, finding: str, groups: list[str], target: Floats, controls: Floats
) -> Scores:
    # Hits are stored by group, so two runs share one only if they kept the same sequences of it.
    members = run.table("sequences").groupby("group")["sample"].agg(list).loc[groups]
    content = pd.DataFrame(
        {"members": members.map(str).to_numpy(), "file": run.manifest["inputs"]["sequences"]}
    )
    samples = pd.DataFrame(
        {"sample": members.map(min).to_numpy(), "cluster": members.index}, identities(content)
    )

    def test(chosen: Bools) -> pd.DataFrame:
        return pd.DataFrame(
            columns_of(compare(target[chosen], controls[chosen], run.settings["seed"]))
        )

    facts, is_label = run.recorded, finding.startswith(LABEL)
    measure = "bits" if is_label else "accuracy"
    scale = f"{facts['k']} {'amino acids' if facts['alphabet'] == 'protein' else 'bases'}"
    # The best of several was chosen on these very groups, so all are compared, each with its like.
    names = _names(candidates_in(facts)) if target.shape[1] > 1 else [measure]
    kind = next(kind for kind in ("encoder", "embeddings", "codes") if run.settings.get(kind))
    sources = facts.get("source") or run.settings[kind], facts.get("records")
    model, data = (Path(str(name or run.settings["sequences"])).name for name in sources)
    return Scores(
        title=f"What the codes tell of “{finding.removeprefix(LABEL)}”"
        if is_label
        else "Letters named in unseen sequences",
        more="beats its control by more",
        leads=finding == "transfer" or is_label,
        origin=Origin(model, data, run.manifest["inputs"].get(kind, model)),
        axis="information less the control's"
        if is_label
        else "accuracy less the transfer control's",
        noun="held-out group",
        samples=samples,
        effects=target - controls.mean(axis=1),
        test=test,
        columns=names,
        alternatives=True,
        scales={f"bits {'with' if facts['k'] else 'without'} letters" if is_label else scale},
        other_scale="only one has letters, so their controls differ"
        if is_label
        else "their k or their alphabets differ",
        overlap_advice=" Each seed holds out other groups, unless the runs use --folds 4.",
        luck=controls,
        unit="bits" if is_label else "points",
        meaning=(
            "How many bits a code tells about the label in unseen data, less its control's."
            if is_label
            else "How often a code names its letters in unseen sequences, less how often shuffled "
            "codes do."
        ),
        asked="Each position was given a number, its code, which should mean the same everywhere.",
    )
