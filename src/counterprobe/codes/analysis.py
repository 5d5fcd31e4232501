"""Everything that is learnt from one set of codes, for a run and for plain arrays alike."""

from collections.abc import Iterable, Mapping
from typing import Any

import pandas as pd

from counterprobe.arrays import Integers
from counterprobe.codes.codebook import codebook, logo_counts, usage
from counterprobe.codes.findings import findings_of, metrics_of
from counterprobe.codes.knowledge import (
    bit_sums,
    bit_tables,
    ladder_hits,
    ladder_table,
    letters_known,
)
from counterprobe.codes.scoring import Fold, Trial
from counterprobe.codes.splits import leaks, plural
from counterprobe.report import percent
from counterprobe.runs import Outcome
from counterprobe.stats.contrasts import FEWEST_CLUSTERS

Frames = dict[str, pd.DataFrame]

_LEAKAGE_TO_WARN_OF = 0.2
_FEWEST_HITS = 20


def facts_of(trial: Trial) -> dict[str, Any]:
    """What the conclusion needs to know of the input and its split."""
    rows, split = trial.rows, trial.split
    inside = int((rows.lengths - trial.k + 1).clip(0).sum())
    return {
        "alphabet": rows.alphabet.name,
        "k": trial.k,
        "split": split.kind,
        "unit": split.unit,
        "letters": len(rows),
        "ambiguous_windows": inside - int((rows.kmers(trial.k) >= 0).sum()),
        "leakage": float(leaks(rows, split).sum() / (split.fold >= 0).sum()),
    }


def measure(
    trial: Trial, number: int, codes: Integers, labels: dict[str, Integers] | None
) -> Frames:
    """One fold's counts. With `labels`, even none, also those of what the codes know."""
    fold = Fold(trial, number)
    frames = fold.score(codes) | {"codebook": codebook(fold, codes)}
    if labels is not None:
        frames |= {"bits": bit_sums(trial, number, codes, labels), "ladder": ladder_hits(fold)}
        if number == 0:
            frames["logos"] = logo_counts(fold, codes)
    return frames


def joined(parts: Iterable[Mapping[str, pd.DataFrame]]) -> Frames:
    """Each table's pieces, one below the other."""
    pieces: dict[str, list[pd.DataFrame]] = {}
    for part in parts:
        for name, frame in part.items():
            pieces.setdefault(name, []).append(frame)
    return {name: pd.concat(frames, ignore_index=True) for name, frames in pieces.items()}


def summarise(frames: Frames, facts: Mapping[str, Any], seed: int) -> Outcome:
    """The findings, metrics, tables and warnings from the counts of all folds."""
    groups, controls = frames["groups"], frames["controls"]
    findings = findings_of(groups, controls, k=facts["k"], unit=facts["unit"], seed=seed)
    metrics = metrics_of(groups, controls) | usage(frames["codebook"])
    metrics |= {name: facts[name] for name in ("k", "leakage", "ambiguous_windows")}
    metrics["held_out_groups"] = groups["group"].nunique()
    tables = {
        "groups": groups.assign(accuracy=groups["hits"] / groups["rows"]),
        "controls": controls,
        "codebook": frames["codebook"],
    }
    if "bits" in frames:
        tables |= bit_tables(frames["bits"], seed)
        tables |= {"ladder": ladder_table(frames["ladder"]), "logos": frames["logos"]}
        metrics["letters_known"] = letters_known(tables["ladder"], metrics["accuracy"])
    return Outcome(findings, metrics, tables, _warnings(metrics, facts))


def _warnings(metrics: Mapping[str, Any], facts: Mapping[str, Any]) -> list[str]:
    warnings = []
    if (count := metrics["held_out_groups"]) < FEWEST_CLUSTERS:
        warnings.append(
            f"Too few {plural(facts['unit'])} are held out for a test: {count}, where it needs "
            f"{FEWEST_CLUSTERS}. Use --folds 4, which holds out each in turn."
        )
    if facts["leakage"] > _LEAKAGE_TO_WARN_OF:
        warnings.append(
            f"{percent(facts['leakage'])} of the held-out sequences share a 20-mer with "
            "training, so codes that merely memorise can pass. Use --split similarity."
        )
    best = max(metrics["accuracy"], metrics["transfer_control_accuracy"])
    if (hits := round(best * metrics["held_out_rows"])) < _FEWEST_HITS:
        warnings.append(
            f"The held-out rows give only about {hits} hits, too few to show a small effect. "
            "Use more sequences, --folds 4 or a smaller k."
        )
    return warnings
