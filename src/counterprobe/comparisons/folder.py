"""Writing a comparison as a run folder of its own."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from counterprobe.comparisons.outcome import compare_scores
from counterprobe.comparisons.scores import Scores
from counterprobe.errors import InputError
from counterprobe.report import listed
from counterprobe.runs import StoredRun
from counterprobe.runs.files import remove, require_ours, require_writable, write_json, written
from counterprobe.runs.folder import CAPTIONS, MANIFEST, REPORT, SUMMARY, write_outcome, write_skips
from counterprobe.runs.manifest import FIGURES, TABLES, locked, new_manifest

COMPARE = "compare"
"""What a comparison's folder has in place of a study's name."""
MOST_RUNS = 24


def named_runs(runs: Sequence[StoredRun], names: Sequence[str] | None) -> dict[str, StoredRun]:
    """The runs by name, once they are known to be comparable."""
    paths = [run.path.resolve() for run in runs]
    if not 2 <= len(runs) <= MOST_RUNS or len(set(paths)) < len(paths):
        raise InputError(f"Name from 2 to {MOST_RUNS} run folders to compare, each once.")
    for run in runs:
        if run.study in (COMPARE, "audit"):
            raise InputError(f"{run.path} is itself a comparison. Name the runs instead.")
        if run.study != runs[0].study:
            raise InputError(
                f"{runs[0].path} is a run of {runs[0].study}, and {run.path} one of {run.study}. "
                "Compare runs of one study."
            )
        if not (run.path / SUMMARY).exists() or not run.summary["counts"]["done"]:
            raise InputError(
                f"{run.path} has no results yet. Repeat its command, or run `counterprobe report` "
                "on it to compare what it has so far."
            )
    names = _distinct_ends(paths) if names is None else names
    if len(names) != len(runs) or len(set(names) - {""}) < len(runs):
        raise InputError(f"Give a different --name for each of the {len(runs)} runs, or none.")
    return dict(zip(names, runs, strict=True))


def write_comparison(
    folder: Path,
    runs: Mapping[str, StoredRun],
    scores_of: Callable[[StoredRun], Mapping[str, Scores]],
    seed: int,
) -> None:
    """An earlier comparison in `folder` is replaced, since it holds no work of its own."""
    scores = {name: scores_of(run) for name, run in runs.items()}
    if empty := [name for name, own in scores.items() if not own]:
        raise InputError(f"There is no result to compare in {listed(empty)}; the skips say why.")
    found = compare_scores(scores, seed)
    recorded = {
        "study": next(iter(runs.values())).study,
        "runs": {name: asdict(next(iter(own.values())).origin) for name, own in scores.items()},
        "measures": found.measures,
        "differing_settings": _differing_settings(runs),
    }
    settings = {"runs": {name: run.path for name, run in runs.items()}, "seed": seed}
    inputs = {
        f"{name}: {key}": digest
        for name, run in runs.items()
        for key, digest in run.manifest["inputs"].items()
    }
    manifest = new_manifest(COMPARE, found.counts["total"], settings, inputs, recorded)
    warnings = [*found.outcome.warnings, *own_warnings(runs)]
    with locked(folder):
        _clear(folder, found.outcome.tables)
        write_skips(folder, found.skips)
        outcome = replace(found.outcome, warnings=warnings)
        write_outcome(folder, COMPARE, found.counts, outcome, complete=True)
        write_json(folder / MANIFEST, manifest | {"state": "complete"})


def _clear(folder: Path, tables: Iterable[str]) -> None:
    """Remove an earlier comparison's files, once it is sure that no other file is in the way."""
    require_ours(folder, [MANIFEST])
    if not (folder / MANIFEST).exists():
        require_ours(folder, [*TABLES, *FIGURES])
    elif StoredRun(folder).study != COMPARE:
        raise InputError(f"{folder} holds a run, which this would overwrite. Choose another --out.")
    named = (f"tables/{name}.parquet" for name in (*tables, "skipped"))
    require_ours(folder, [SUMMARY, REPORT, CAPTIONS, *named])
    require_writable(*written(folder / "figures"))
    remove(*(path for path in written(folder) if path != folder / MANIFEST))


def _distinct_ends(paths: Sequence[Path]) -> list[str]:
    """The folders' names, with as many parents as it takes to tell them apart."""
    parts = 1
    while len({path.parts[-parts:] for path in paths}) < len(paths):
        parts += 1
    return [Path(*path.parts[-parts:]).as_posix() for path in paths]


def _differing_settings(runs: Mapping[str, StoredRun]) -> dict[str, list[Any]]:
    keys = dict.fromkeys(key for run in runs.values() for key in run.settings)
    values = {key: [run.settings.get(key) for run in runs.values()] for key in keys}
    return {key: found for key, found in values.items() if found.count(found[0]) < len(found)}


def own_warnings(runs: Mapping[str, StoredRun]) -> list[str]:
    """A model that fails the task must not pass unremarked because it stands beside another."""
    owners: dict[str, list[str]] = {}
    for name, run in runs.items():
        partial = [] if run.summary["complete"] else ["The run is not finished."]
        for warning in [*partial, *run.summary["warnings"]]:
            owners.setdefault(warning, []).append(name)
    return [f"{listed(names)}: {warning}" for warning, names in owners.items()]
