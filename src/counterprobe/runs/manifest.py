"""Claiming a folder for a run: the manifest, and whether a repeated command is the same run."""

import platform
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import MISSING, fields
from importlib import metadata
from pathlib import Path
from typing import Any

from counterprobe.errors import InputError
from counterprobe.inputs.digests import UNKNOWN, as_json, is_plain, object_digest
from counterprobe.options import Study, binding_settings
from counterprobe.runs import files
from counterprobe.runs.folder import (
    CAPTIONS,
    FORMAT,
    JOURNALS,
    MANIFEST,
    REPORT,
    SUMMARY,
    StoredRun,
    journals_in,
)
from counterprobe.runs.journal import Journal, require_journal
from counterprobe.runs.released import is_manifest, recognise_run
from counterprobe.runs.work import Job

TABLES = (SUMMARY, "tables/*.parquet")
"""What gathering a run's results may write."""
FIGURES = (REPORT, CAPTIONS, "figures/*.png", "figures/*.pdf", "figures/*.svg", "figures/*.csv")
"""What its report may write."""

_LIBRARIES = ("counterprobe", "torch", "transformers", "numpy", "scipy", "pillow")


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Hold the run folder against other processes, and keep its ledger."""
    with files.claimed(folder, "run", recognise_run):
        if is_manifest(folder / MANIFEST):
            files.adopt(folder / MANIFEST)
        yield


def begin(folder: Path, study: Study, job: Job) -> dict[str, Any]:
    """The manifest of the run in `folder`, written now unless the same run is there already."""
    settings = {field.name: getattr(study, field.name) for field in fields(study)}
    inputs = {**_digests_of_settings(study), **job.inputs}
    manifest = new_manifest(study.name, job.total, settings, inputs, job.recorded)
    files.require_ours(folder, [MANIFEST])
    earlier = StoredRun(folder).manifest if (folder / MANIFEST).exists() else None
    resumed = earlier is not None and _holds_work(folder, earlier)
    if earlier and resumed:
        _require_same_run(folder, earlier, manifest, study)
        if job.verify:
            job.verify(StoredRun(folder))
        if earlier["state"] != "running":
            return earlier
        manifest["recorded"] = earlier["recorded"] | manifest["recorded"]
    _require_nothing_foreign(folder, job.files, certain=not resumed)
    if not resumed:
        discard_journals(folder)
        files.remove(*(path for path in files.written(folder) if path != folder / MANIFEST))
    files.write_json(folder / MANIFEST, manifest)
    return manifest


def require_room(folder: Path, patterns: Iterable[str] = ()) -> None:
    """Refuse now what `begin` would, for a command that has other work to do first."""
    if folder.exists():
        with locked(folder):
            files.require_ours(folder, [MANIFEST])
            if not (folder / MANIFEST).exists() or StoredRun(folder).manifest["state"] == "running":
                _require_nothing_foreign(folder, patterns, certain=False)


def new_manifest(
    study: str,
    total: int,
    settings: Mapping[str, Any],
    inputs: Mapping[str, str],
    recorded: Mapping[str, Any],
) -> dict[str, Any]:
    manifest = {
        "format": FORMAT,
        "study": study,
        "state": "running",
        "total": total,
        "settings": {name: as_json(value, short=True) for name, value in settings.items()},
        "inputs": inputs,
        "versions": {"python": platform.python_version()}
        | {name: metadata.version(name) for name in _LIBRARIES},
        "recorded": recorded,
    }
    return as_json(manifest)


def discard_journals(folder: Path) -> None:
    """Remove what we wrote in `journal/`, and the folder too unless it holds something else."""
    inner = folder / JOURNALS
    files.remove(*files.written(inner))
    # An empty file could be anyone's.
    journals = [path for path in journals_in(folder) if path.stat().st_size]
    for path in journals:
        path.unlink()
    if journals and not inner.is_symlink() and not any(inner.iterdir()):
        inner.rmdir()


def _require_nothing_foreign(folder: Path, patterns: Iterable[str], *, certain: bool) -> None:
    files.require_ours(folder, [*TABLES, *FIGURES, *patterns], certain=certain)
    files.require_ours(folder, [f"{JOURNALS}/*.float32"])
    for path in (folder / JOURNALS).glob("*.log"):
        require_journal(path)


def _digests_of_settings(study: Study) -> dict[str, str]:
    """For the settings that the manifest can only describe, such as a function or a table."""
    values = {name: getattr(study, name) for name in binding_settings(study)}
    return {name: object_digest(value) for name, value in values.items() if not is_plain(value)}


def _holds_work(folder: Path, manifest: dict[str, Any]) -> bool:
    """A run that failed before its first result need not stand in the way of a corrected one."""
    journals = map(Journal, journals_in(folder))
    return manifest["state"] == "complete" or any(journal.holds_work() for journal in journals)


def _require_same_run(
    folder: Path, earlier: dict[str, Any], now: dict[str, Any], study: Study
) -> None:
    if earlier["study"] != now["study"]:
        differences = [f"the study was {earlier['study']}, now {now['study']}"]
    else:
        differences = list(_changed_settings(earlier["settings"], now["settings"], study)) or [
            f"the input {name!r} has changed"
            for name in _differing(earlier["inputs"], now["inputs"])
        ]
    opaque = [name for name, digest in now["inputs"].items() if digest == UNKNOWN]
    if not differences and opaque:
        raise InputError(
            f"{folder} holds an earlier run, and whether {opaque[0]!r} is still the same cannot be "
            "told, since a part of it cannot be inspected. Choose another --out. To open the "
            "earlier run, use counterprobe.Run or `counterprobe report`."
        )
    if differences:
        raise InputError(
            f"{folder} holds another run: {'; '.join(differences)}. Repeat the first command to "
            "resume it, or choose another --out."
        )


def _changed_settings(before: dict[str, Any], now: dict[str, Any], study: Study) -> Iterator[str]:
    binding = binding_settings(study)
    for field in fields(study):
        if field.name in binding:
            made = field.default_factory
            default = as_json(field.default if made is MISSING else made(), short=True)
            # A setting, or a part of one, that is newer than the folder stood at its default.
            value = before.get(field.name, default)
            if isinstance(value, dict) and isinstance(default, dict):
                value = default | value
            if value != now[field.name]:
                yield f"{field.name} was {value!r}, now {now[field.name]!r}"


def _differing(before: Mapping[str, str], now: Mapping[str, str]) -> Iterable[str]:
    return [name for name in {**before, **now} if before.get(name) != now.get(name)]
