"""A run's long work, in checkpointed stages: encode, fit and score, sweep, and the twins."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

import numpy as np
import pyarrow as pa

from counterprobe.arrays import Integers
from counterprobe.codes.fitting import Fit, GivenCodes, RawEmbeddings, SavedEmbeddings, Scorer
from counterprobe.codes.scoring import Trial
from counterprobe.codes.sequences import Sequences
from counterprobe.codes.training import levels_for
from counterprobe.runs import SAMPLES, Result, Task, Work
from counterprobe.runs.files import replacing
from counterprobe.runs.folder import JOURNALS, journal_path
from counterprobe.stats import random_stream

if TYPE_CHECKING:
    from counterprobe.codes.encoder import EncoderPlan
    from counterprobe.codes.study import Codes

Source: TypeAlias = "EncoderPlan | SavedEmbeddings | GivenCodes"

FOLDS = "folds"
SWEEP = "sweep"

_LETTERS_PER_TASK = 16_384
_SAMPLES_PER_TASK = 1024


def twin_stage(twin: int) -> str:
    return f"twin-{twin}"


def compute(
    study: Codes,
    sequences: Sequences,
    trial: Trial,
    labels: dict[str, Integers],
    source: Source,
    work: Work,
) -> None:
    samples = np.array([entry.sample for entry in sequences.entries])
    scorer = partial(Scorer, trial=trial, samples=samples, device=study.device)
    folds = range(study.folds)

    def fit(stage: str, fits: Sequence[Fit], start: Callable[[], Scorer], label: str) -> None:
        work.map(stage, [Task([fit.key], fit) for fit in fits], start, label=label)

    ready: SavedEmbeddings | RawEmbeddings | GivenCodes
    if isinstance(source, SavedEmbeddings | GivenCodes):
        ready, plan = source, None
    else:
        ready, plan = _encode(study, sequences, source, work, None), source
    main = [Fit(fold, fold, study.training, keep=True) for fold in folds]
    fit(FOLDS, main, partial(scorer, ready, labels=labels), "Fitting and scoring")
    _store_samples(sequences, trial, work)

    sizes = sorted(set(study.sweep) - {math.prod(study.training.levels)})
    swept = [
        Fit(size * study.folds + fold, fold, replace(study.training, levels=levels_for(size)))
        for size in sizes
        for fold in folds
    ]
    fit(SWEEP, swept, partial(scorer, ready), "Sweeping the vocabulary")

    if plan is None:
        return
    _raw_path(work, None).unlink()
    for twin in range(study.twins):
        stage = twin_stage(twin)
        if len(list(work.results(stage))) < study.folds:
            ready = _encode(study, sequences, plan, work, twin)
            fits = [Fit(fold, fold, study.training, twin=twin) for fold in folds]
            fit(stage, fits, partial(scorer, ready), f"Scoring twin {twin + 1} of {study.twins}")
        # Once it is scored, a twin's embeddings only take up the disk.
        _raw_path(work, twin).unlink(missing_ok=True)
        journal_path(work.folder, _encode_stage(twin)).unlink(missing_ok=True)


def _encode_stage(twin: int | None) -> str:
    return "encode" if twin is None else f"encode-{twin_stage(twin)}"


def _raw_path(work: Work, twin: int | None) -> Path:
    """Each has its own name, or a network file system's cache could serve a worker the last one."""
    return work.folder / JOURNALS / f"{_encode_stage(twin)}.float32"


def _encode(
    study: Codes, sequences: Sequences, plan: EncoderPlan, work: Work, twin: int | None
) -> RawEmbeddings:
    """Embed every sequence, and join the pieces into one file that can be mapped."""
    texts = sequences.texts
    before = np.cumsum([0, *map(len, texts)])
    starts = np.unique(before[:-1] // _LETTERS_PER_TASK, return_index=True)[1].tolist()
    tasks = [
        Task([start], (start, texts[start:end]))
        for start, end in zip(starts, [*starts[1:], len(texts)], strict=True)
    ]
    stage = _encode_stage(twin)
    seed = None if twin is None else int(random_stream(study.seed, "twin", twin).integers(1 << 31))
    batch_tokens = study.batch_tokens if study.engine == "fast" else 1
    label = "Encoding" if twin is None else f"Encoding with twin {twin + 1} of {study.twins}"
    work.map(stage, tasks, partial(_encoder, plan, study.device, batch_tokens, seed), label=label)

    path = _raw_path(work, twin)
    path.unlink(missing_ok=True)
    with replacing(path) as scratch, scratch.open("wb") as file:
        for result in work.results(stage):
            file.write(result.tables["x"]["x"].to_numpy().data)
    return RawEmbeddings(path.resolve(), int(before[-1]))


def _encoder(
    plan: EncoderPlan, device: str, batch_tokens: int, seed: int | None
) -> Callable[[tuple[int, list[str]]], Iterator[Result]]:
    from counterprobe.codes.encoder import Encoder

    encoder = Encoder(plan, device, batch_tokens, seed)

    def embed(task: tuple[int, list[str]]) -> Iterator[Result]:
        x = encoder.embed(task[1])
        facts = {"device": str(encoder.device), "width": x.shape[1]}
        yield Result(task[0], {"x": pa.table({"x": x.ravel()})}, recorded=facts)

    return embed


def _store_samples(sequences: Sequences, trial: Trial, work: Work) -> None:
    """The table `sequences`, a row per sample."""
    split = trial.split
    table = pa.table(
        {
            "sample": [entry.sample for entry in sequences.entries],
            "id": [entry.id for entry in sequences.entries],
            "group": [split.names[group] for group in split.group],
            "fold": split.fold,
            "letters": trial.rows.lengths,
            "targets": np.bincount(
                trial.rows.sequence[trial.rows.kmers(trial.k) >= 0], minlength=len(sequences)
            ),
        }
    )
    pieces = [table.take(rows) for rows in _chunks(len(table))]
    tasks = [Task(piece["sample"].to_pylist(), piece) for piece in pieces]
    work.map(SAMPLES, tasks, lambda: _one_result_per_row, label="Listing the sequences")


def _chunks(count: int) -> list[Integers]:
    return np.array_split(np.arange(count), -(-count // _SAMPLES_PER_TASK))


def _one_result_per_row(table: pa.Table) -> Iterator[Result]:
    for row, sample in enumerate(table["sample"].to_pylist()):
        yield Result(sample, {"sequences": table.take([row])})
