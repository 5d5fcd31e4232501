"""From checkpoints and benchmarks to one table: an ordinary grounding run for each pair."""

import hashlib
import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from itertools import cycle, product
from pathlib import Path, PurePath
from typing import Any

from counterprobe.api import Run, run
from counterprobe.errors import InputError, RunError, say
from counterprobe.grounding import job, outline
from counterprobe.grounding.audit.export import Export
from counterprobe.grounding.audit.folder import EXPORTS, require_room, write_audit
from counterprobe.grounding.audit.outcome import Audited
from counterprobe.grounding.data.benchmark import Benchmark, as_path
from counterprobe.grounding.data.question import questions_digest
from counterprobe.grounding.method.probes.order import rotations
from counterprobe.grounding.model.local import loading_once
from counterprobe.grounding.settings import Grounding
from counterprobe.inputs.user_code import describe_failure
from counterprobe.options import checked
from counterprobe.report import listed
from counterprobe.runs import StoredRun
from counterprobe.runs.cluster import executor_for
from counterprobe.runs.folder import REPORT, SUMMARY
from counterprobe.runs.manifest import holds_finished, locked

Given = Sequence[str | Path] | Mapping[str, Any]


class Unfinished(RunError):
    """Some runs failed, and the audit's folder has the table of the others."""


@checked
def audit(
    benchmarks: Given,
    models: Given,
    out: str | Path,
    *,
    images: Sequence[str | Path] = (),
    export: bool = False,
    dry_run: bool = False,
    workers: int | None = None,
    scheduler: Any = None,
    progress: bool = True,
    keep_going: bool = False,
    report: bool = True,
    **settings: Any,
) -> Run | None:
    """Find how much of each model's score on each benchmark is due to the image.

    The result opens like any run, and has the tables `audit`, `dropped`, `balance` and
    `subset_scores`. In the same folder, only what is new is computed.

    Args:
        benchmarks: files or folders; or a dictionary from names to anything that `Grounding` reads.
        models: Hub names, folders or names on the `server`; or a dictionary from names to models.
        out: the folder. Each pair's run folder lies in `runs/` there.
        images: the folder of images: one for all benchmarks, or one for each.
        export: write each benchmark to `needs_image/`, without the questions that need no image.
        dry_run: only print what each run would ask and cost, and return `None`.
        workers: as in `run`, and so are `scheduler`, `progress`, `keep_going` and `report`.
        settings: any other setting of `Grounding`, such as `server`, `sample` or `seed`.

    Raises:
        InputError: a benchmark, the settings or the folder cannot be used.
        RunError: some runs failed. The table and the report have the others.
    """
    folder, named = Path(out).expanduser(), _named(models, "model")
    studies, read = _studies(benchmarks, images, settings)
    exports = _exports(studies, read, folder / EXPORTS) if export else {}
    if dry_run:
        for (model, given), (name, study) in product(named.items(), studies.items()):
            say(f"{model} on {name}\n{outline.dry_run(replace(study, model=given))}\n")
        return None
    keys = {name: _folder_name(name, questions_digest(own.questions)) for name, own in read.items()}
    stored = {"benchmarks": list(studies), "models": list(named), "export": export} | settings
    runs: dict[str, dict[str, StoredRun]] = {name: {} for name in studies}
    failed: dict[str, list[str]] = defaultdict(list)
    kinds: set[type[Exception]] = set()
    notes: list[str] = []

    def audit_one(model: str, name: str) -> None:
        study, names = replace(studies[name], model=named[model]), [*named.values()]
        identity = repr(job.model_of(study).identify(study).digests)
        inner = folder / "runs" / _folder_name(model, identity) / keys[name]
        options: dict[str, Any] = {"progress": progress, "keep_going": keep_going, "report": False}
        if study.server and names[1:] and _is_from_earlier_server(study, names, inner):
            finished = Run(inner)
            notes.append(f"{model} on {name} is from an earlier command: the server lacks it now.")
        else:
            finished = run(study, inner, workers=workers, scheduler=executor, **options)
        if "image_accuracy" not in finished.findings:
            raise InputError("No question has another image to be asked with. Give more images.")
        runs[name][model] = finished
        if report and not _has_report(inner):
            finished.report()

    def failures() -> list[str]:
        return [f"{listed(pairs)} failed: {cause}" for cause, pairs in failed.items()]

    def write(exports: Mapping[str, Export], lacking: Sequence[str]) -> None:
        if audited := {name: Audited(read[name], own) for name, own in runs.items() if own}:
            write_audit(folder, audited, exports, lacking, notes, stored)

    with locked(folder), executor_for(workers, scheduler) as executor:
        require_room(folder, exports)
        for model in named:
            with loading_once():
                for name in studies:
                    if progress:
                        say(f"{model} on {name}", aside=True)
                    try:
                        audit_one(model, name)
                    # The others' results are wanted whatever one model does. Its error is not
                    # kept, since that would keep its weights in memory.
                    except Exception as error:
                        failed[_cause(error)].append(f"{model} on {name}")
                        kinds.add(type(error))
                    except BaseException:
                        with suppress(Exception):
                            write({}, [*failures(), f"The audit was stopped at {model} on {name}."])
                        raise
        write(exports, failures())
    if not any(runs.values()):
        is_input = all(issubclass(kind, InputError) for kind in kinds)
        raise (InputError if is_input else RunError)("\n".join(failures()))
    if report:
        Run(folder).report()
    if failed:
        kept = f"{folder} has the table of the others. Repeat the command to try these again."
        raise Unfinished("\n".join([*failures(), kept]))
    return Run(folder)


def _studies(
    benchmarks: Given, images: Sequence[str | Path], settings: Mapping[str, Any]
) -> tuple[dict[str, Grounding], dict[str, Benchmark]]:
    """By name, each benchmark's study, which still lacks its model, and all of its questions."""
    sources, studies, read = _named(benchmarks, "benchmark"), {}, {}
    if len(images) not in (0, 1, len(sources)):
        raise InputError(f"Give --images once, or once for each of the {len(sources)} benchmarks.")
    for (name, source), own in zip(sources.items(), cycle([*images] or [None])):
        study = Grounding(source, "unnamed", own, **settings)
        read[name] = job.read_as(replace(study, limit=None), described=False)
        has_orders = any(rotations(q.choices) for q in read[name].questions[: study.limit])
        studies[name] = replace(study, probes=["image", *["order"] * has_orders, *study.probes])
    return studies, read


def _exports(
    studies: Mapping[str, Grounding], read: Mapping[str, Benchmark], folder: Path
) -> dict[str, Export]:
    """Benchmarks of one file name are told apart by their folders."""
    exports = {}
    for name, study in studies.items():
        *inner, last = map(_file_name, name.split("/"))
        exports[name] = Export(as_path(study.questions), read[name], Path(folder, *inner), last)
    return exports


def _is_from_earlier_server(study: Grounding, names: Sequence[str], folder: Path) -> bool:
    """Most servers hold one model, so a table of several is filled with one server at a time."""
    from counterprobe.grounding.served.runner import ServedModel

    with closing(ServedModel(study.server or "", str(study.model))) as model:
        if not (absent := model.why_absent(names)):
            return False
        if folder.exists():
            with locked(folder):
                if holds_finished(folder, study, job.planned(study, model, reach=False)[0]):
                    return True
    raise InputError(absent)


def _has_report(folder: Path) -> bool:
    page = folder / REPORT
    return page.exists() and page.stat().st_mtime_ns > (folder / SUMMARY).stat().st_mtime_ns


def _cause(error: Exception) -> str:
    return str(error) if isinstance(error, InputError | RunError) else describe_failure(error)


def _named(given: Given, noun: str) -> dict[str, Any]:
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
    # A server may know a model by its folder on another machine.
    if noun == "model" and not (path.is_dir() or given.startswith(("/", "~", "./", "../"))):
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
