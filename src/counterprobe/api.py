"""Running a study, and opening a run folder."""

import importlib
import shutil
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from counterprobe.errors import InputError, RunError
from counterprobe.report.html import write_report
from counterprobe.report.spreadsheet import write_csv
from counterprobe.runs import StoredRun, Study, Work
from counterprobe.runs.cluster import executor_for
from counterprobe.runs.files import write_json
from counterprobe.runs.folder import JOURNALS, MANIFEST
from counterprobe.runs.gather import gather, store_input_skips
from counterprobe.runs.manifest import begin, locked

_STUDIES = ("grounding", "codes", "evidence")


class Run(StoredRun):
    """A run folder: its `findings`, `metrics`, `table(name)` and `report()`.

    `Run(path)` opens one that was written earlier, and needs neither the model nor the input.
    """

    def report(self, *, csv: bool = False) -> Path:
        """Write `report.html` and the figures, and return the page's path.

        An unfinished run is reported as far as it got. With `csv`, each table is also written
        as `tables/NAME.csv`.
        """
        with locked(self.path):
            self.manifest = StoredRun(self.path).manifest
            if self.manifest["state"] != "complete":
                gather(self.path, _part(self.study, "conclusion").conclude, complete=False)
            if csv:
                for name in self.tables:
                    write_csv(self.path / "tables" / f"{name}.csv", self.table_in_batches(name))
            return write_report(self, _part(self.study, "page").describe)

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"


def run(
    study: Study,
    out: str | Path,
    *,
    workers: int | None = None,
    scheduler: Any = None,
    progress: bool = True,
    keep_going: bool = False,
) -> Run:
    """Run `study` in the folder `out`, or resume it there, and write its report.

    Args:
        study: the settings of one study.
        out: the run folder. One that holds a run with other settings or input is refused.
        workers: start this many local Dask workers.
        scheduler: use an existing Dask cluster, by its address or as a `Client`.
        progress: show progress and the time left on standard error.
        keep_going: go on when most samples fail, and skip those that do not fit in memory.

    Raises:
        InputError: the input, the settings or the folder cannot be used.
        RunError: the run failed, or no sample was usable. Finished samples are kept.
    """
    folder = Path(out).expanduser()
    with executor_for(workers, scheduler) as executor:
        job = study.prepare()
        with locked(folder):
            manifest = begin(folder, study, job)
            if manifest["state"] != "complete":
                work = Work(
                    folder, manifest, executor, show_progress=progress, keep_going=keep_going
                )
                store_input_skips(folder, job.skips)
                work.record(workers=workers)
                try:
                    job.compute(work)
                except BaseException:
                    # A stopped run still opens, as far as it got; its own error is what matters.
                    with suppress(Exception):
                        gather(folder, _part(study.name, "conclusion").conclude, complete=False)
                    raise
                _finish(folder, manifest)
            shutil.rmtree(folder / JOURNALS, ignore_errors=True)
    finished = Run(folder)
    finished.report()
    return finished


def _finish(folder: Path, manifest: dict[str, Any]) -> None:
    gather(folder, _part(manifest["study"], "conclusion").conclude, complete=True)
    stored = StoredRun(folder)
    if not (counts := stored.summary["counts"])["done"]:
        reasons = ", ".join(f"{reason} {count}" for reason, count in counts["skipped"].items())
        first = stored.table("skipped").iloc[0]
        raise RunError(
            f"No sample was usable ({reasons}). The first, {first.place or first['sample']}: "
            f"{first.detail} All are listed in {folder / 'tables' / 'skipped.parquet'}."
        )
    write_json(folder / MANIFEST, manifest | {"state": "complete"})


def _part(study: str, module: str) -> ModuleType:
    # The name comes from a file, so it must not choose just any module.
    if study not in _STUDIES:
        raise InputError(f"This counterprobe has no study {study!r}. Upgrade counterprobe.")
    return importlib.import_module(f"counterprobe.{study}.{module}")
