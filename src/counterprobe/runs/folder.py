"""The layout of a run folder: reading one, and gathering its journals into tables."""

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from counterprobe.errors import InputError
from counterprobe.privacy import public
from counterprobe.runs import migrate
from counterprobe.runs.files import listed, replacing, superseding, write_json
from counterprobe.runs.journal import Journal, is_journal
from counterprobe.runs.migrate import FORMAT
from counterprobe.runs.results import Finding, Outcome, Result, Skip

WRITER = "run"
MANIFEST = "manifest.json"
SUMMARY = "summary.json"
JOURNALS = "journal"
REPORT = "report.html"
CAPTIONS = "figures/captions.json"
SAMPLES = "samples"
"""The stage whose keys are samples, and whose tables become the run's `tables/`."""
INPUT = "input"
"""The stage that holds the skips found while checking the input."""
REPLIES = "replies"
"""The stage that holds what a server had answered when a run stopped."""

_BYTES_PER_ROW_GROUP = 1 << 23
_SKIP_SCHEMA = pa.schema(
    [("sample", pa.int64()), *((n, pa.string()) for n in ("reason", "place", "detail", "part"))]
)


class StoredRun:
    """A run folder, complete or partial."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        if not (self.path / MANIFEST).is_file():
            raise InputError(
                f"{self.path} is not a run folder: it has no {MANIFEST}. Name the folder that "
                "was given as --out."
            )
        stored = self._read_json(MANIFEST)
        try:
            self.manifest, self._paths = migrate.manifest(stored), migrate.paths(stored)
        except (KeyError, AttributeError) as error:
            raise InputError(_damaged(self.path / MANIFEST, error)) from None

    def public(self, text: str) -> str:
        """A stored text as a report may show it."""
        return public(text, self._paths)

    @cached_property
    def report_folder(self) -> Path:
        """The run folder, or `report/` in it where no ledger tells whether a report was edited."""
        unknown = {REPORT, CAPTIONS} - (known := listed(self.path, WRITER))
        in_the_way = MANIFEST not in known and any((self.path / n).exists() for n in unknown)
        return self.path / "report" if in_the_way else self.path

    @property
    def study(self) -> str:
        return self.manifest["study"]

    @property
    def settings(self) -> dict[str, Any]:
        return self.manifest["settings"]

    @property
    def recorded(self) -> dict[str, Any]:
        """What was learnt while running, such as the device and the outcome of self-checks."""
        return self.manifest["recorded"]

    @property
    def summary(self) -> dict[str, Any]:
        stored = migrate.summary(self._read_json(SUMMARY))
        return stored | {"warnings": public(stored["warnings"], self._paths)}

    @property
    def findings(self) -> dict[str, Finding]:
        return {name: Finding.from_json(own) for name, own in self.summary["findings"].items()}

    @property
    def metrics(self) -> dict[str, Any]:
        return self.summary["metrics"]

    @property
    def tables(self) -> list[str]:
        """The names that `table` takes."""
        return sorted(path.stem for path in (self.path / "tables").glob("*.parquet"))

    def table(self, name: str, columns: Sequence[str] | None = None) -> pd.DataFrame:
        """The table `name`, whole or with just `columns`."""
        columns = _as_names(columns)
        rows = self.parquet(name, columns).read(columns).to_pandas()
        return rows if columns else migrate.table(self.manifest, name, rows)

    def table_in_batches(
        self, name: str, columns: Sequence[str] | None = None
    ) -> Iterator[pd.DataFrame]:
        """A table too long to hold at once, some 65,000 rows at a time."""
        columns = _as_names(columns)
        file = self.parquet(name, columns)
        batches = (
            file.iter_batches(columns=columns) if file.metadata.num_rows else [file.read(columns)]
        )
        for batch in batches:
            rows = batch.to_pandas()
            yield rows if columns else migrate.table(self.manifest, name, rows)

    def results(self, stage: str) -> Iterator[Result]:
        """A stage's stored results, in order of key. A complete run may no longer keep them."""
        for result in Journal(journal_path(self.path, stage)):
            tables = {migrate.stage_table(self.manifest, n): t for n, t in result.tables.items()}
            yield replace(result, tables=tables)

    def parquet(self, name: str, columns: Sequence[str] | None = None) -> pq.ParquetFile:
        if name not in self.tables:
            raise InputError(f"{self.path} has no table {name!r}, only {', '.join(self.tables)}.")
        path = table_path(self.path, name)
        try:
            file = pq.ParquetFile(path, pre_buffer=False)
        except (pa.ArrowInvalid, OSError) as error:
            raise InputError(_damaged(path, error)) from None
        known = file.schema_arrow.names
        if unknown := [column for column in columns or () if column not in known]:
            raise InputError(
                f"The table {name!r} has no column {unknown[0]!r}, only {', '.join(known)}."
            )
        return file

    def _read_json(self, name: str) -> dict[str, Any]:
        path = self.path / name
        try:
            content = json.loads(path.read_bytes())
            version = int(content["format"])
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(_damaged(path, error)) from None
        if version > FORMAT:
            raise InputError(
                f"{path} has format {version}, and this counterprobe reads up to {FORMAT}. "
                "Upgrade counterprobe."
            )
        return content


def table_path(folder: Path, name: str) -> Path:
    return folder / "tables" / f"{name}.parquet"


def journal_path(folder: Path, stage: str) -> Path:
    return folder / JOURNALS / f"{stage}.log"


def journals_in(folder: Path) -> list[Path]:
    return sorted(filter(is_journal, (folder / JOURNALS).glob("*.log")))


def _as_names(columns: Sequence[str] | None) -> list[str] | None:
    if columns is None:
        return None
    return [columns] if isinstance(columns, str) else list(columns)


def _damaged(path: Path, error: Exception) -> str:
    return (
        f"{path} is damaged or is not counterprobe's ({error}). Restore it from a copy, or run "
        "the study again with another --out."
    )


def is_behind(run: StoredRun) -> bool:
    """Whether the run was killed with results that its tables do not yet hold."""
    if run.manifest["state"] == "complete":
        return False
    if not (run.path / SUMMARY).exists():
        return True
    journal = Journal(journal_path(run.path, SAMPLES))
    return len(journal.with_tables) > run.summary["counts"]["done"]


def gather(
    folder: Path, conclude: Callable[[StoredRun], Outcome], *, complete: bool
) -> dict[str, Any]:
    """Write every table and the summary from whatever the journals hold.

    Returns what a manifest needs to do without the journals.
    """
    # Tables and CSV copies from a partial report would otherwise pass for the final ones.
    with superseding(folder / "tables"):
        return _gather(folder, conclude, complete)


def _gather(
    folder: Path, conclude: Callable[[StoredRun], Outcome], complete: bool
) -> dict[str, Any]:
    run = StoredRun(folder)
    journals = {path.stem: Journal(path) for path in journals_in(folder)}
    samples = journals.get(SAMPLES)
    from_input = _write_sample_tables(folder, journals.get(INPUT, ()))
    from_samples = _write_sample_tables(folder, samples or ())
    stored = (skip for j in journals.values() for found in j.skips.values() for skip in found)
    # A fault that a worker once found may since have been found while checking the input.
    once = {(skip.sample, skip.place, skip.part, skip.reason): skip for skip in stored}
    skips = sorted(once.values(), key=lambda skip: (skip.sample, skip.part))
    write_skips(folder, skips)

    served = samples.with_tables if samples else set()
    reasons = {s.sample: s.reason for s in reversed(skips) if s.sample not in served}
    done = run.manifest["total"] - len(reasons) if complete else len(served)
    counts = {"total": run.manifest["total"], "done": done, "skipped": Counter(reasons.values())}
    if partly := sorted({(s.sample, s.reason) for s in skips if s.sample in served}):
        counts["partly_skipped"] = Counter(reason for _, reason in partly)

    outcome = conclude(run) if done else Outcome({})
    write_outcome(folder, run.study, counts, outcome, complete=complete)
    return {"counts": counts, "input_tables": [*from_input], "sample_tables": from_samples}


def write_skips(folder: Path, skips: Sequence[Skip]) -> None:
    with replacing(table_path(folder, "skipped")) as scratch:
        pq.write_table(
            pa.Table.from_pylist([public(asdict(s)) for s in skips], _SKIP_SCHEMA), scratch
        )


def write_outcome(
    folder: Path, study: str, counts: dict[str, Any], outcome: Outcome, *, complete: bool
) -> None:
    for name, frame in outcome.tables.items():
        with replacing(table_path(folder, name)) as scratch:
            frame.to_parquet(scratch, index=False)
    summary = {"format": FORMAT, "study": study, "complete": complete, "counts": counts}
    summary |= {"metrics": outcome.metrics, "findings": outcome.findings}
    write_json(folder / SUMMARY, summary | {"warnings": outcome.warnings})


def _write_sample_tables(folder: Path, results: Iterable[Result]) -> dict[str, dict[str, str]]:
    """One file per table, in flat memory. Returns the types of their columns."""
    writers: dict[str, pq.ParquetWriter] = {}
    waiting: dict[str, list[pa.Table]] = defaultdict(list)
    sizes: Counter[str] = Counter()
    with ExitStack() as stack:

        def flush(name: str) -> None:
            table = pa.concat_tables(waiting.pop(name))
            if name not in writers:
                scratch = stack.enter_context(replacing(table_path(folder, name)))
                writer = pq.ParquetWriter(scratch, table.schema, compression="zstd")
                writers[name] = stack.enter_context(writer)
            writers[name].write_table(table)
            sizes[name] = 0

        for result in results:
            for name, table in result.tables.items():
                waiting[name].append(table)
                # Each small table also carries some kilobytes of bookkeeping.
                sizes[name] += table.get_total_buffer_size() + 2048
                if sizes[name] > _BYTES_PER_ROW_GROUP:
                    flush(name)
        for name in list(waiting):
            flush(name)
    return {name: {f.name: str(f.type) for f in writers[name].schema} for name in sorted(writers)}
