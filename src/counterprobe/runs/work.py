"""Doing a study's tasks: each once, stored as it finishes, with a progress bar."""

import queue
import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import KW_ONLY, asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

import pyarrow as pa
from rich import progress
from rich.console import Console

from counterprobe.errors import RunError, printable, say
from counterprobe.inputs.digests import as_json, require_unchanged
from counterprobe.models.overriding import own_precision
from counterprobe.privacy import public
from counterprobe.runs.files import write_bytes, write_json
from counterprobe.runs.folder import INPUT, MANIFEST, SAMPLES, StoredRun, journal_path
from counterprobe.runs.journal import Journal, require_journal
from counterprobe.runs.results import Result, Skip

_TRIED_BEFORE_GIVING_UP = 50
_LOG_LINES = 20
_SECONDS_WORTH_A_LINE = 5

P = TypeVar("P")
Worker = Callable[[Any], Iterable[Result]]
Executor = Callable[[Callable[[], Worker], Sequence[Any]], Iterator[Result]]


@dataclass(frozen=True)
class Task(Generic[P]):
    """Work that stays together, and yields one `Result` for each of its keys.

    A task that was interrupted is repeated whole, so its numbers never depend on a resume.
    """

    keys: Sequence[int]
    payload: P
    reads: Sequence[Path] = ()
    """The files that only this task reads. They are watched as `Job.reads` are."""


class Extension(Protocol):
    """How a study adds to the results of an earlier command in the same folder."""

    def may_differ(self, run: StoredRun, inputs: Mapping[str, str]) -> Set[str]:
        """The settings and inputs that need not be that run's, and `total` if it need not."""

    def kept(self, run: StoredRun, result: Result) -> Result | None:
        """What still holds of one of its samples' results."""

    def joined(self, new: Result, old: Result | None) -> Result:
        """What to store of a sample, with the `old` result of one that was done `again`."""


@dataclass(frozen=True)
class Job:
    """A study whose input has been read and checked, and whose model is not yet loaded."""

    total: int
    inputs: Mapping[str, str]
    """A digest of each thing but the settings that can change a result, by a name for messages.

    With another digest, or an `UNKNOWN` one, no run is resumed.
    """
    compute: Callable[["Work"], None]
    _: KW_ONLY
    skips: Sequence[Skip] = ()
    recorded: Mapping[str, Any] = field(default_factory=dict)
    """Facts for the manifest, where the conclusion and the report can read them."""
    reads: Sequence[Path] = ()
    """Files and folders that any task may read. Once one has changed since its digest was taken,
    no further result is stored."""
    by_design: Collection[str] = ()
    """Reasons among `skips` that are no failure, such as a row that is meant to have no picture."""
    files: Sequence[str] = ()
    """A pattern for each name in `Result.files`, such as `cards/*.md`."""
    verify: Callable[[StoredRun], None] | None = None
    """Refuses a folder's earlier results, for a change that only running the model can show."""
    tables: Mapping[str, pa.Table] = field(default_factory=dict)
    """Those that come from the input alone."""
    extension: Extension | None = None


def in_this_process(start: Callable[[], Worker], payloads: Sequence[Any]) -> Iterator[Result]:
    worker = start()
    for payload in payloads:
        with own_precision():
            yield from worker(payload)


def in_threads(
    count: int, start: Callable[[], Worker], payloads: Sequence[Any]
) -> Iterator[Result]:
    """For tasks that mostly wait. A failure is raised once the others have given what they have."""
    worker, count = start(), min(count, len(payloads))
    # Taken from the end. Each thread stops at a `None`.
    waiting = [*[None] * count, *reversed(payloads)]
    finished: queue.SimpleQueue[Result | BaseException | None] = queue.SimpleQueue()

    def serve() -> None:
        try:
            for payload in iter(waiting.pop, None):
                for result in worker(payload):
                    finished.put(result)
        except BaseException as failure:
            del waiting[count:]
            finished.put(failure)
        finished.put(None)

    failures = []
    try:
        for _ in range(count):
            threading.Thread(target=serve, daemon=True).start()
        for _ in range(count):
            for found in iter(finished.get, None):
                if isinstance(found, Result):
                    yield found
                else:
                    failures.append(found)
    finally:
        del waiting[count:]
    if failures:
        raise failures[0]


class Work:
    """A study's handle on the run folder while it computes."""

    def __init__(
        self,
        folder: Path,
        manifest: dict[str, Any],
        executor: Executor,
        *,
        show_progress: bool,
        keep_going: bool,
        job: Job | None = None,
        paths: Sequence[str] = (),
    ) -> None:
        self.folder = folder
        self._manifest = manifest
        self._executor = executor
        self._show_progress = show_progress
        self._keep_going = keep_going
        self._paths = paths
        self._job = job or Job(0, {}, lambda _: None)

    @property
    def recorded(self) -> dict[str, Any]:
        """The manifest's facts, those from before a resume included."""
        return dict(self._manifest["recorded"])

    def record(self, **facts: Any) -> None:
        merged = self.recorded | public(as_json(facts), self._paths)
        if merged != self.recorded:
            self._manifest["recorded"] = merged
            write_json(self.folder / MANIFEST, self._manifest)

    def results(self, stage: str) -> Iterator[Result]:
        """A stage's stored results, in order of key."""
        return iter(Journal(journal_path(self.folder, stage)))

    def forget(self, *stages: str) -> None:
        """Drop these stages' stored results, in this order, so that they are computed again."""
        for stage in stages:
            journal_path(self.folder, stage).unlink(missing_ok=True)

    def map(
        self,
        stage: str,
        tasks: Sequence[Task[P]],
        start: Callable[[], Callable[[P], Iterable[Result]]],
        *,
        label: str,
        threads: int = 0,
        again: Set[int] = frozenset(),
    ) -> None:
        """Run the tasks that are not yet stored, or that have a key to do `again`.

        `start` is called once in each process, only if there is work, and returns the function
        that does one task. On a cluster it and the payloads are pickled, and workers must not
        write in the run folder: they return `Result.files`. With `threads`, that many share one
        such function in this process, whatever the run's workers. Progress shows the counts in
        the fact `usage`.
        """
        require_journal(path := journal_path(self.folder, stage))
        journal = Journal(path)
        wanted = {key for task in tasks for key in task.keys if not journal.has(key, self.folder)}
        wanted |= again
        payloads = [task.payload for task in tasks if not wanted.isdisjoint(task.keys)]
        if not payloads:
            return
        total = sum(len(task.keys) for task in tasks)
        if stage == SAMPLES and not self._keep_going:
            job = self._job
            apart = {skip.sample for skip in job.skips if skip.reason in job.by_design}
            checked = job.total - len(apart.difference(*(task.keys for task in tasks)))
            faults = (skip for skip in job.skips if skip.reason not in job.by_design)
            _keep_error_budget(checked - total, checked, faults)
        put_off: list[Skip] = []
        reads = {key: task.reads for task in tasks for key in task.keys}
        with self._progress() as bar:
            row = bar.add_task(
                printable(label), total=total, completed=total - len(wanted), usage=""
            )
            executor = partial(in_threads, threads) if threads else self._executor
            for result in executor(start, payloads):
                if result.key not in wanted:
                    continue
                require_unchanged(*self._job.reads, *reads[result.key])
                if result.provisional and not self._keep_going:
                    put_off += result.skips
                    continue
                self._require_one_dtype(result)
                self.record(**result.recorded)
                for name, content in result.files.items():
                    write_bytes(self.folder / name, content)
                if stage == SAMPLES and self._job.extension:
                    old = journal.read(result.key) if result.key in again else None
                    result = self._job.extension.joined(result, old)
                journal.append(self._public(result))
                wanted.remove(result.key)
                usage = (f"{n:,} {name}" for name, n in result.recorded.get("usage", {}).items())
                bar.update(row, advance=1, usage=", ".join(usage).replace("_", " "))
                self._log_progress(bar, total)
                if stage == SAMPLES and result.skips and wanted and not self._keep_going:
                    tried = total - len(wanted)
                    found = (skips[0] for skips in journal.skips.values())
                    _keep_error_budget(tried - len(journal.with_tables), tried, found)
        if put_off:
            raise RunError(
                f"{len(wanted)} of {total} samples could not be computed ({put_off[0].place}: "
                f"{put_off[0].detail}) The others are stored. Repeat the command to try these "
                "again, or add --keep-going to skip them."
            )
        if wanted:
            raise RunError(f"The stage {stage!r} gave no result for {sorted(wanted)[:5]}.")

    def store_input_skips(self) -> None:
        """Keep what checking the input found, so that a partial report can list it too."""
        self.store(INPUT, Result(0, self._job.tables, self._job.skips))

    def store(self, stage: str, result: Result) -> None:
        """Make this all that the stage holds."""
        require_journal(path := journal_path(self.folder, stage))
        self.forget(stage)
        Journal(path).append(self._public(result))

    def _public(self, result: Result) -> Result:
        return replace(result, skips=[Skip(**public(asdict(s), self._paths)) for s in result.skips])

    def _require_one_dtype(self, result: Result) -> None:
        """`auto` is another dtype on a CPU than on a GPU, and their rounding must not be mixed."""
        first, now = self._manifest["recorded"].get("dtype"), result.recorded.get("dtype")
        if first and now and first != now:
            raise RunError(
                f"One worker computes in {now}, and the results so far are in {first}. Repeat the "
                f"command, and all workers will use {first}; or give --dtype and another --out. "
                "Finished work is kept."
            )

    def _progress(self) -> progress.Progress:
        console = Console(stderr=True)
        return progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TimeRemainingColumn(elapsed_when_finished=True),
            progress.TextColumn("{task.fields[usage]}", markup=False),
            console=console,
            # Samples can be minutes apart, and the estimate needs several.
            speed_estimate_period=1800,
            refresh_per_second=2,
            disable=not (self._show_progress and (console.is_terminal or console.is_jupyter)),
        )

    def _log_progress(self, bar: progress.Progress, total: int) -> None:
        """A batch job's log cannot show a bar, so it gets a line now and then."""
        task = bar.tasks[0]
        due = task.completed % max(total // _LOG_LINES, 10) == 0
        left = task.time_remaining or 0
        if self._show_progress and bar.disable and due and left >= _SECONDS_WORTH_A_LINE:
            minutes, seconds = divmod(int(left), 60)
            done = ", ".join(filter(None, [f"{task.completed:.0f}/{total}", task.fields["usage"]]))
            say(f"{task.description}: {done}, {minutes}:{seconds:02} left", aside=True)


def _keep_error_budget(failed: int, tried: int, found: Iterable[Skip]) -> None:
    """Stop once most samples have failed, rather than fail for hours."""
    if tried >= _TRIED_BEFORE_GIVING_UP and failed > tried / 2:
        skips = list(found)
        reason = Counter(skip.reason for skip in skips).most_common(1)[0][0]
        example = next(skip for skip in skips if skip.reason == reason)
        raise RunError(
            f"Stopped because {failed} of the first {tried} samples failed, most with {reason} "
            f"({example.place}: {example.detail}). Fix that, or pass --keep-going."
        )
