"""Claiming a folder for a run: the manifest, and whether a repeated command is the same run."""

import platform
from collections.abc import Iterable, Mapping, Set
from contextlib import AbstractContextManager
from dataclasses import fields
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

from counterprobe.errors import InputError
from counterprobe.inputs.digests import UNKNOWN, as_json, is_plain, object_digest
from counterprobe.options import Study, binding_settings
from counterprobe.privacy import paths_in, public
from counterprobe.runs import files, migrate
from counterprobe.runs.extending import reopen
from counterprobe.runs.folder import (
    CAPTIONS,
    INPUT,
    JOURNALS,
    MANIFEST,
    REPLIES,
    REPORT,
    SAMPLES,
    SUMMARY,
    WRITER,
    StoredRun,
    journal_path,
    journals_in,
)
from counterprobe.runs.journal import Journal, require_journal
from counterprobe.runs.work import Job

TABLES = (SUMMARY, "tables/*.parquet")
"""What gathering a run's results may write."""
FIGURES = (REPORT, CAPTIONS, "figures/*.png", "figures/*.pdf", "figures/*.svg", "figures/*.csv")
"""What its report may write."""

_LIBRARIES = ("counterprobe", "torch", "transformers", "numpy", "scipy", "pillow")


def locked(folder: Path) -> AbstractContextManager[None]:
    """Hold the run folder against other processes, and keep its ledger."""
    return files.claimed(folder, WRITER)


def _manifest_of(study: Study, job: Job) -> dict[str, Any]:
    manifest = new_manifest(study.name, job.total, settings_of(study), job.inputs, job.recorded)
    for name in binding_settings(study):
        value = getattr(study, name)
        # A function or a table is only described, and a path cut. A URL's secret may change.
        if not is_plain(value) or (
            as_json(value) != manifest["settings"][name] and "://" not in str(value)
        ):
            manifest["inputs"].setdefault(name, object_digest(value))
    return manifest


def holds_finished(folder: Path, study: Study, job: Job) -> bool:
    """Whether this very run is complete there, as far as its settings and inputs can tell."""
    manifest, earlier = _manifest_of(study, job), _earlier(folder)
    if not earlier or earlier["state"] != "complete" or UNKNOWN in manifest["inputs"].values():
        return False
    return not _differences(earlier, manifest, study, set())


def begin(folder: Path, study: Study, job: Job) -> dict[str, Any]:
    """The manifest of the run in `folder`, written now unless the same run is there already."""
    manifest, earlier = _manifest_of(study, job), _earlier(folder)
    resumed = earlier is not None and _holds_work(folder, earlier)
    if earlier and not resumed and journal_path(folder, REPLIES).exists():
        resumed = not _differences(earlier, manifest, study, set())
    extended = False
    if earlier and resumed:
        stored, extension = StoredRun(folder), job.extension
        extended = bool(_differences(earlier, manifest, study, set()))
        free = extension.may_differ(stored, manifest["inputs"]) if extension and extended else set()
        _require_same_run(folder, earlier, manifest, study, free)
        if job.verify:
            job.verify(stored)
        if earlier["state"] != "running" and not extended:
            return earlier
        manifest["recorded"] = earlier["recorded"] | manifest["recorded"]
    _require_nothing_foreign(folder, job.files)
    if not resumed:
        discard_journals(folder)
        files.remove(*(path for path in files.written(folder) if path != folder / MANIFEST))
    elif extended and extension:
        reopen(stored, partial(extension.kept, stored))
    files.write_json(folder / MANIFEST, manifest)
    if extended:
        files.remove(*files.written(folder / "tables"))
    return manifest


def require_room(folder: Path, patterns: Iterable[str] = ()) -> None:
    """Refuse now what `begin` would, for a command that has other work to do first."""
    migrate.require_resumable(folder / MANIFEST)
    if folder.exists():
        with locked(folder):
            if (earlier := _earlier(folder)) is None or earlier["state"] == "running":
                _require_nothing_foreign(folder, patterns)


def settings_of(study: Study) -> dict[str, Any]:
    """As JSON's values, without the content of any data."""
    return {field.name: as_json(getattr(study, field.name), short=True) for field in fields(study)}


def new_manifest(
    study: str,
    total: int,
    settings: Mapping[str, Any],
    inputs: Mapping[str, str],
    recorded: Mapping[str, Any],
) -> dict[str, Any]:
    settings = {name: as_json(value, short=True) for name, value in settings.items()}
    manifest = {
        "format": migrate.FORMAT,
        "study": study,
        "state": "running",
        "total": total,
        "settings": settings,
        "inputs": inputs,
        "versions": {"python": platform.python_version()}
        | {name: metadata.version(name) for name in _LIBRARIES},
        "recorded": recorded,
    }
    return public(as_json(manifest), paths_in(settings))


def discard_journals(folder: Path, *, extendable: bool = False) -> None:
    """Remove what we wrote in `journal/`, and the folder too unless it holds something else.

    An `extendable` run keeps those of its other stages, which no table holds.
    """
    inner = folder / JOURNALS
    files.remove(*files.written(inner))
    # An empty file could be anyone's.
    journals = [path for path in journals_in(folder) if path.stat().st_size]
    journals = [path for path in journals if not extendable or path.stem in (SAMPLES, INPUT)]
    for path in journals:
        path.unlink()
    if journals and not inner.is_symlink() and not any(inner.iterdir()):
        inner.rmdir()


def _earlier(folder: Path) -> dict[str, Any] | None:
    files.require_ours(folder, [MANIFEST])
    return StoredRun(folder).manifest if (folder / MANIFEST).exists() else None


def _require_nothing_foreign(folder: Path, patterns: Iterable[str]) -> None:
    files.require_ours(folder, [*TABLES, *FIGURES, *patterns, f"{JOURNALS}/*.float32"])
    for path in (folder / JOURNALS).glob("*.log"):
        require_journal(path)


def _holds_work(folder: Path, manifest: dict[str, Any]) -> bool:
    """A run that failed before its first result need not stand in the way of a corrected one."""
    journals = (Journal(path) for path in journals_in(folder) if path.stem not in (INPUT, REPLIES))
    return manifest["state"] == "complete" or any(journal.holds_work() for journal in journals)


def _differences(
    earlier: dict[str, Any], now: dict[str, Any], study: Study, free: Set[str]
) -> list[str]:
    was, given = earlier["settings"], now["settings"]
    differences = [
        f"{name} was {was.get(name)!r}, now {given[name]!r}"
        for name in binding_settings(study)
        if was.get(name) != given[name] and name not in free
    ] or [
        f"the input {name!r} has changed"
        for name in earlier["inputs"] | now["inputs"]
        if earlier["inputs"].get(name) != now["inputs"].get(name) and name not in free
    ]
    for fact in ("total", "study"):
        if earlier[fact] != now[fact] and fact not in free and (fact == "study" or not differences):
            differences = [f"the {fact} was {earlier[fact]}, now {now[fact]}"]
    return differences


def _require_same_run(
    folder: Path, earlier: dict[str, Any], now: dict[str, Any], study: Study, free: Set[str]
) -> None:
    if differences := _differences(earlier, now, study, free):
        growing = " To extend it, keep its probes and at least its sample." if free else ""
        raise InputError(
            f"{folder} holds another run: {'; '.join(differences)}. Repeat the first command to "
            f"resume it, or choose another --out.{growing}"
        )
    if opaque := [name for name, digest in now["inputs"].items() if digest == UNKNOWN]:
        raise InputError(
            f"{folder} holds an earlier run, and whether {opaque[0]!r} is still the same cannot be "
            "told, since a part of it cannot be inspected. Choose another --out. To open the "
            "earlier run, use counterprobe.Run or `counterprobe report`."
        )
