"""Reopening a run, to add to it or to conclude again.

At every step each result is in the tables or in the journal, and the findings are withdrawn
before the manifest says anything new. So a kill loses nothing, and leaves no old finding.
"""

import heapq
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from itertools import groupby, pairwise

import numpy as np
import pyarrow as pa

from counterprobe.runs import files
from counterprobe.runs.folder import (
    REPORT,
    SAMPLES,
    SUMMARY,
    StoredRun,
    journal_path,
    table_path,
)
from counterprobe.runs.journal import Journal
from counterprobe.runs.results import Result, Skip


def sample_results(run: StoredRun) -> Iterator[Result]:
    """What was computed for each sample. A complete run has it in its tables."""
    if run.manifest["state"] != "complete":
        yield from run.results(SAMPLES)
        return
    skips = defaultdict(list)
    for row in run.table("skipped").to_dict("records"):
        skips[row["sample"]].append(Skip(**row))
    stored = (_by_sample(run, *table) for table in run.manifest["sample_tables"].items())
    for sample, own in groupby(heapq.merge(*stored, key=lambda p: p[0]), key=lambda p: p[0]):
        pieces = groupby(own, key=lambda piece: piece[1])
        tables = {name: pa.concat_tables(p[2] for p in parts) for name, parts in pieces}
        yield Result(sample, tables, skips.pop(sample, ()))
    yield from (Result(sample, skips=own) for sample, own in skips.items())


def _by_sample(
    run: StoredRun, name: str, types: Mapping[str, str]
) -> Iterator[tuple[int, str, pa.Table]]:
    for batch in run.parquet(name).iter_batches(columns=list(types)):
        # A conclusion may have written the table again, with more columns and other types.
        columns = {
            n: batch[n] if str(batch[n].type) == t else batch[n].cast(t) for n, t in types.items()
        }
        table, samples = pa.table(columns), batch["sample"].to_numpy()
        for start, end in pairwise([0, *np.flatnonzero(np.diff(samples)) + 1, len(samples)]):
            yield int(samples[start]), name, table.slice(start, end - start)


def reopen(run: StoredRun, kept: Callable[[Result], Result | None]) -> None:
    """Put what is `kept` of each sample's result in the journal, and withdraw the findings."""
    scratch, path = journal_path(run.path, "reopened"), journal_path(run.path, SAMPLES)
    with files.writing(path):
        scratch.unlink(missing_ok=True)
        journal = Journal(scratch)
        for result in filter(None, map(kept, sample_results(run))):
            journal.append(result)
        path.parent.mkdir(exist_ok=True)
        with scratch.open("ab") as file:
            os.fsync(file.fileno())
        scratch.replace(path)
    withdraw(run)


def withdraw(run: StoredRun) -> None:
    """Remove the findings, the report and whatever else was made from the samples' tables."""
    names = (
        name for key in ("input_tables", "sample_tables") for name in run.manifest.get(key, ())
    )
    sources = {table_path(run.path, name) for name in ("skipped", *names)}
    made = (*files.written(run.path / "figures"), *files.written(run.path / "tables"))
    files.remove(run.path / REPORT, run.path / SUMMARY, *(p for p in made if p not in sources))
