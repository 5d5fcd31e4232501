"""Running a study, opening a run folder, and comparing runs."""

import importlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from counterprobe.comparisons.folder import COMPARE, named_runs, write_comparison
from counterprobe.errors import InputError, RunError
from counterprobe.inputs.digests import unchanged
from counterprobe.options import checked
from counterprobe.privacy import paths_in
from counterprobe.report.html import run_html, write_report
from counterprobe.report.spreadsheet import write_csv
from counterprobe.runs import StoredRun, Study, Work, migrate
from counterprobe.runs.cluster import executor_for
from counterprobe.runs.extending import withdraw
from counterprobe.runs.files import require_ours, require_writable, superseding, write_json, written
from counterprobe.runs.folder import (
    CAPTIONS,
    MANIFEST,
    REPORT,
    SUMMARY,
    gather,
    is_behind,
    write_outcome,
)
from counterprobe.runs.manifest import TABLES, begin, discard_journals, locked, settings_of

_PACKAGES = {
    "grounding": "grounding",
    "codes": "codes",
    "evidence": "evidence",
    COMPARE: "comparisons",
    "audit": "grounding.audit",
}


class Run(StoredRun):
    """A run folder: its `findings`, `metrics`, `table(name)` and `report()`.

    `Run(path)` opens one that was written earlier, and needs neither the model nor the input.
    """

    def __init__(self, path: str | Path) -> None:
        super().__init__(path)
        if not (self.path / SUMMARY).exists():
            # A killed run has only its journal. One that is still going holds the lock.
            with suppress(InputError, RunError), locked(self.path):
                self._gather()

    @checked
    def report(self, *, csv: bool = False, by: str | None = None) -> Path:
        """Write `report.html` and the figures, and return the page's path.

        An unfinished run is reported as far as it got. With `csv`, each table is also written
        as `tables/NAME.csv`. With `by`, a grounding run becomes what it would have been with that
        setting.
        """
        with locked(self.path):
            self.manifest, folder = StoredRun(self.path).manifest, self.report_folder
            figures, tables = folder / "figures", folder / "tables"
            require_ours(folder, [REPORT, CAPTIONS])
            copies = [tables / f"{name}.csv" for name in self.tables] if csv else []
            # The page would show someone else's picture as one of the run's.
            shown = (path for path in written(self.path) if path.suffix in (".jpg", ".json"))
            require_writable(*written(figures), *copies, *shown)
            if by is not None and by != self.settings.get("by"):
                self._regroup(by)
            self._gather()
            if csv:
                for name in self.tables:
                    write_csv(tables / f"{name}.csv", self.table_in_batches(name))
            with superseding(figures):
                return write_report(self, _part(self.study, "page").describe)

    def _regroup(self, by: str) -> None:
        if self.study != "grounding":
            raise InputError(
                f"Only a grounding run can be broken down afterwards, and this is one of "
                f"{self.study}. Give --by to the command that made it, if that has one."
            )
        _part(self.study, "stored").require_field(self, by)
        require_writable(self.path / MANIFEST, self.path / SUMMARY, *written(self.path / "tables"))
        withdraw(self)
        self.settings["by"] = by
        write_json(self.path / MANIFEST, self.manifest)

    def _gather(self) -> None:
        if "counts" in self.manifest and not (self.path / SUMMARY).exists():
            outcome = _part(self.study, "conclusion").conclude(self)
            write_outcome(self.path, self.study, self.manifest["counts"], outcome, complete=True)
        # An old run's findings stay as they were stored, as long as they cover its results.
        if (
            is_behind(self)
            if migrate.is_old(self.manifest)
            else self.manifest["state"] == "running"
        ):
            require_ours(self.path, TABLES)
            gather(self.path, _part(self.study, "conclusion").conclude, complete=False)

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    def _repr_html_(self) -> str | None:
        return run_html(self) if (self.path / SUMMARY).exists() else None


@checked
def run(
    study: Study,
    out: str | Path,
    *,
    workers: int | None = None,
    scheduler: Any = None,
    progress: bool = True,
    keep_going: bool = False,
    report: bool = True,
) -> Run:
    """Run `study` in the folder `out`, or resume it there, and write its report.

    Args:
        study: the settings of one study.
        out: the run folder. One that holds a run with other settings or input is refused.
        workers: start this many local Dask workers.
        scheduler: use an existing Dask cluster, by its address or as a `Client`.
        progress: show progress and the time left on standard error.
        keep_going: go on when most samples fail, and skip those that do not fit in memory.
        report: with `False`, only tables and findings are stored. `Run.report()` draws the rest.

    Raises:
        InputError: the input, the settings or the folder cannot be used.
        RunError: the run failed, or no sample was usable. Finished samples are kept.
    """
    folder, paths = Path(out).expanduser(), paths_in(settings_of(study))
    migrate.require_resumable(folder / MANIFEST)
    with executor_for(workers, scheduler) as executor:
        with unchanged(paths):
            job = study.prepare()
        with locked(folder):
            manifest = begin(folder, study, job)
            if manifest["state"] != "complete":
                work = Work(
                    folder,
                    manifest,
                    executor,
                    show_progress=progress,
                    keep_going=keep_going,
                    job=job,
                    paths=paths,
                )
                work.store_input_skips()
                work.record(workers=workers)
                try:
                    job.compute(work)
                except BaseException:
                    # A stopped run still opens, as far as it got; its own error is what matters.
                    with suppress(Exception):
                        gather(folder, _part(study.name, "conclusion").conclude, complete=False)
                    raise
                _finish(folder, manifest, extendable=job.extension is not None)
            discard_journals(folder, extendable=job.extension is not None)
    finished = Run(folder)
    if report:
        finished.report()
    return finished


@checked
def compare(
    runs: Sequence[Run | str | Path],
    out: str | Path,
    *,
    names: Sequence[str | int | float] | None = None,
    seed: int = 0,
) -> Run:
    """Hold each run of one study against the first, and write one report in the folder `out`.

    Runs on the same data are compared in pairs, on the samples that all of them kept. The result
    opens like any run, and has the tables `effects`, `differences` and `samples`.

    Args:
        runs: from 2 to 24 runs, or their folders.
        out: the comparison's folder. An earlier comparison there is replaced.
        names: what the report calls the runs; by default their folders' names.
        seed: fixes the resampling.

    Raises:
        InputError: the runs cannot be compared, or the folder cannot be used.
    """
    opened = [Run(run.path if isinstance(run, Run) else run) for run in runs]
    named = named_runs(opened, None if names is None else [*map(str, names)])
    folder = Path(out).expanduser()
    write_comparison(folder, named, _part(opened[0].study, "scores").scores, seed)
    comparison = Run(folder)
    comparison.report()
    return comparison


def _finish(folder: Path, manifest: dict[str, Any], *, extendable: bool) -> None:
    gathered = gather(folder, _part(manifest["study"], "conclusion").conclude, complete=True)
    stored = StoredRun(folder)
    if not (counts := stored.summary["counts"])["done"]:
        reasons = ", ".join(f"{reason} {count}" for reason, count in counts["skipped"].items())
        first = stored.table("skipped").iloc[0]
        raise RunError(
            f"No sample was usable ({reasons}). The first, {first.place or first['sample']}: "
            f"{first.detail} All are listed in {folder / 'tables' / 'skipped.parquet'}."
        )
    write_json(
        folder / MANIFEST, manifest | {"state": "complete"} | (gathered if extendable else {})
    )


def _part(study: str, module: str) -> ModuleType:
    # The name comes from a file, so it must not choose just any module.
    if study not in _PACKAGES:
        raise InputError(f"This counterprobe has no study {study!r}. Upgrade counterprobe.")
    if study not in (COMPARE, "audit"):
        module = f"{'report' if module == 'page' else 'results'}.{module}"
    return importlib.import_module(f"counterprobe.{_PACKAGES[study]}.{module}")
