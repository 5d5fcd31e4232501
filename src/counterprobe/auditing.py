"""From checkpoints and benchmarks to one table: an ordinary grounding run for each pair."""

import hashlib
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path, PurePath
from typing import Any

from counterprobe.api import Run, run
from counterprobe.errors import InputError, RunError, say
from counterprobe.grounding import job
from counterprobe.grounding.audit.export import Export
from counterprobe.grounding.audit.folder import EXPORTS, require_room, write_audit
from counterprobe.grounding.audit.outcome import Audited
from counterprobe.grounding.data.benchmark import as_path
from counterprobe.grounding.data.question import questions_digest
from counterprobe.grounding.method.probes.order import rotations
from counterprobe.grounding.model.local import loading_once
from counterprobe.grounding.settings import Grounding
from counterprobe.inputs.user_code import describe_failure
from counterprobe.options import checked
from counterprobe.runs import StoredRun
from counterprobe.runs.cluster import executor_for
from counterprobe.runs.files import require_writable
from counterprobe.runs.folder import REPORT, SUMMARY
from counterprobe.runs.manifest import locked


class Unfinished(RunError):
    """Some runs failed, and the audit's folder has the table of the others."""


@checked
def audit(
    benchmarks: Sequence[str | Path] | Mapping[str, Any],
    models: Sequence[str | Path] | Mapping[str, Any],
    out: str | Path,
    *,
    images: Sequence[str | Path] = (),
    export: bool = False,
    workers: int | None = None,
    scheduler: Any = None,
    progress: bool = True,
    keep_going: bool = False,
    report: bool = True,
    **settings: Any,
) -> Run:
    """Find how much of each model's score on each benchmark is due to the image.

    The result opens like any run, and has the tables `audit`, `dropped`, `balance` and
    `subset_scores`. In the same folder, only what is new is computed.

    Args:
        benchmarks: files or folders; or a dictionary from names to anything that `Grounding` reads.
        models: Hub names, folders or names on the `server`; or a dictionary from names to models.
        out: the folder. Each pair's run folder lies in `runs/` there.
        images: the folder of images: one for all benchmarks, or one for each.
        export: write each benchmark to `needs_image/`, without the questions that need no image.
        workers: as in `run`, and so are `scheduler`, `progress`, `keep_going` and `report`.
        settings: any other setting of `Grounding`, such as `server`, `sample` or `seed`.

    Raises:
        InputError: a benchmark, the settings or the folder cannot be used.
        RunError: some runs failed. The table and the report have the others.
    """
    folder = Path(out).expanduser()
    sources, models = _named(benchmarks, "benchmark"), _named(models, "model")
    if len(images) not in (0, 1, len(sources)):
        raise InputError(f"Give --images once, or once for each of the {len(sources)} benchmarks.")
    studies, read, exports, keys = {}, {}, {}, {}
    for (name, source), own in zip(
        sources.items(), [*(images or [None])] * len(sources), strict=False
    ):
        study = Grounding(source, "unnamed", own, **settings)
        read[name] = whole = job.benchmark_of(replace(study, limit=None))
        order = ["order"] * any(rotations(question.choices) for question in whole.questions)
        studies[name] = replace(study, probes=["image", *order, *study.probes])
        keys[name] = _folder_name(name, questions_digest(whole.questions))
        if export:
            # Benchmarks of one file name are told apart by their folders.
            inner = Path(folder, EXPORTS, *map(_file_name, name.split("/")[:-1]))
            exports[name] = Export(as_path(source), whole, inner, _file_name(name.split("/")[-1]))
    targets = [path for own in exports.values() for path in (own.reasons, *own.targets.values())]
    if len({str(path).casefold() for path in targets}) < len(targets):
        raise InputError("--export would write two benchmarks to one file. Rename one of them.")
    runs: dict[str, dict[str, StoredRun]] = {name: {} for name in studies}
    failures: dict[str, Exception] = {}
    options = {"workers": workers, "progress": progress, "keep_going": keep_going, "report": False}
    with locked(folder), executor_for(workers, scheduler) as executor:
        require_room(folder)
        require_writable(*targets)
        for model, given in models.items():
            with loading_once():
                for name, study in studies.items():
                    if progress:
                        say(f"{model} on {name}", aside=True)
                    try:
                        study = replace(study, model=given)
                        identity = repr(job.model_of(study).identify(study).digests)
                        inner = folder / "runs" / _folder_name(model, identity) / keys[name]
                        runs[name][model] = _tested(
                            run(study, inner, scheduler=executor, **options)
                        )
                        if report and not _has_report(inner):
                            Run(inner).report()
                    # Whatever one model does, the others' results are wanted.
                    except Exception as error:
                        failures[f"{model} on {name} failed: {_cause(error)}"] = error
        if not any(runs.values()):
            kind = (
                InputError
                if all(isinstance(e, InputError) for e in failures.values())
                else RunError
            )
            raise kind("\n".join(failures)) from next(iter(failures.values()))
        audited = {name: Audited(read[name], own) for name, own in runs.items() if own}
        stored = {"benchmarks": list(sources), "models": list(models), "export": export} | settings
        write_audit(folder, audited, exports, list(failures), stored)
    if report:
        Run(folder).report()
    if failures:
        kept = (
            f"The table in {folder} has the other results. Repeat the command to try these again."
        )
        raise Unfinished("\n".join([*failures, kept])) from next(iter(failures.values()))
    return Run(folder)


def _tested(finished: Run) -> Run:
    if "image_accuracy" not in finished.findings:
        raise InputError("No question has another image to be asked with. Give more images.")
    return finished


def _has_report(folder: Path) -> bool:
    page = folder / REPORT
    return page.exists() and page.stat().st_mtime_ns > (folder / SUMMARY).stat().st_mtime_ns


def _cause(error: Exception) -> str:
    return str(error) if isinstance(error, InputError | RunError) else describe_failure(error)


def _named(given: Sequence[str | Path] | Mapping[str, Any], noun: str) -> dict[str, Any]:
    """A file or folder has the shortest ending of its path that tells it from the others."""
    if isinstance(given, Mapping) and given:
        return {str(name): value for name, value in given.items()}
    endings = [_endings(str(each), noun) for each in given]
    names = [
        next((n for n in own if sum(n in other for other in endings) == 1), "") for own in endings
    ]
    if not names or "" in names:
        raise InputError(f"Name at least one {noun}, and each only once.")
    return dict(zip(names, given, strict=True))


def _endings(given: str, noun: str) -> list[str]:
    path = Path(os.path.abspath(Path(given).expanduser()))  # noqa: PTH100
    if noun == "model" and not path.is_dir():
        return [given]
    # A pattern of shards is known by its folder and its split.
    stem = re.sub(r"(?i)[-_]?\*.*|\.(jsonl?|[ct]sv|txt|parquet|pq|ya?ml)(\.gz)?$", "", path.name)
    folders = [part for part in path.parts[1:-1] if "*" not in part]
    return [
        PurePath(*folders[start:], name).as_posix()
        for start in range(len(folders), -1, -1)
        for name in dict.fromkeys([stem, path.name])
        if name or folders[start:]
    ]


def _file_name(name: str) -> str:
    return re.sub(r"[^\w.-]+", "_", name).lstrip(".")[:50] or "_"


def _folder_name(name: str, identity: str) -> str:
    """By content, so that it stays the same when files move or other runs are added."""
    digest = hashlib.sha256(identity.encode()).hexdigest()[:8]
    return f"{_file_name(_endings(name, 'benchmark')[0])}-{digest}"
