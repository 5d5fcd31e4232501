"""From the settings to a run's stages: encode, fit and score, sweep, and the untrained encoders."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import pyarrow as pa

from counterprobe.arrays import Integers
from counterprobe.codes.data import arrays
from counterprobe.codes.data.alignment import RATE_NEEDS_TIMES, align, with_copies_marked, with_rows
from counterprobe.codes.data.sequences import Label, Sequences, labels_of, read
from counterprobe.codes.method.knowledge import facts_of
from counterprobe.codes.method.scoring import Design, design_of, require_scorable
from counterprobe.codes.method.splits import TooFewGroupsError
from counterprobe.codes.settings import MOST_LETTERS, Codes, levels_for
from counterprobe.codes.tables import FOLDS, SWEEP, Candidate, codebook_candidates, untrained_stage
from counterprobe.codes.worker import Fit, GivenCodes, GivenEmbeddings, RawEmbeddings, Worker
from counterprobe.errors import InputError
from counterprobe.inputs.digests import file_digest, object_digest
from counterprobe.runs import SAMPLES, Job, Result, Task, Work
from counterprobe.runs.files import remove, replacing
from counterprobe.runs.folder import JOURNALS
from counterprobe.stats import random_stream

if TYPE_CHECKING:
    from counterprobe.codes.model.encoder import EncoderPlan
    from counterprobe.codes.model.speech import SpeechPlan

Plan: TypeAlias = "EncoderPlan | SpeechPlan"

_LETTERS_PER_TASK = 16_384
_FRAMES_PER_TASK = 2048
_SAMPLES_PER_TASK = 1024


@dataclass(frozen=True)
class _Input:
    """The records that can be used, and where their codes come from."""

    sequences: Sequences
    source: Plan | GivenEmbeddings | GivenCodes
    name: str
    warnings: Sequence[str] = ()
    facts: Mapping[str, Any] = field(default_factory=dict)


def prepare(settings: Codes) -> Job:
    found = _read(settings, settings.limit)
    # Settings and labels are refused before a model is looked for, or a huge file is read through.
    if settings.encoder is not None and found.has_letters:
        design, given = _design(settings, found), _from_sequences(settings, found)
    else:
        given = (_from_arrays if settings.encoder is None else _from_recordings)(settings, found)
        design = _design(settings, given.sequences)
    found, source, labels = given.sequences, given.source, labels_of(given.sequences)
    require_scorable(design, labels)
    if isinstance(source, GivenEmbeddings):
        x, rows = source.open(None)
        arrays.require_finite(given.name, x, rows, design.per_row(_samples(found)))
    candidates = _candidates(settings, source)
    recorded = facts_of(design, labels, candidates) | {"input_warnings": given.warnings}
    recorded |= {"source": given.name, "records": Path(found.source).name, **given.facts}
    recorded |= {"layout": found.layout, "grouped_by": found.grouped_by}
    return Job(
        found.total,
        _digests(settings, given),
        partial(_compute, settings, found, design, labels, source, candidates),
        skips=found.skips,
        recorded=recorded,
        reads=[*filter(None, map(_path, (settings.embeddings, settings.encoder)))],
        files=() if isinstance(source, GivenCodes) else _files(candidates),
    )


def _read(settings: Codes, limit: int | None) -> Sequences:
    given, columns = settings.sequences, settings.columns
    return read(given, settings.alphabet, settings.labels, settings.layout, columns, limit)


def _path(given: Any) -> Path | None:
    return Path(given).expanduser() if isinstance(given, str | Path) else None


def _design(settings: Codes, found: Sequences) -> Design:
    try:
        how = settings.k, settings.split, settings.folds, settings.shuffles
        return design_of(found, *how, settings.seed, settings.engine)
    except TooFewGroupsError as error:
        if found.total != settings.limit:
            raise
        raise InputError(
            f"--limit {settings.limit} takes the first records, and in a file that is sorted by "
            f"family or group these are all from a few. Raise the limit, or shuffle the file. With "
            f"this limit, {str(error).partition('. Add')[0]}."
        ) from None


def _from_arrays(settings: Codes, found: Sequences) -> _Input:
    kind = "embeddings" if settings.codes is None else "codes"
    is_cut = found.total == settings.limit
    if path := _path(given := getattr(settings, kind)):
        name = str(path)
        values, sid = arrays.open_codes(path) if kind == "codes" else arrays.open_embeddings(path)
    else:
        # An array without sid has rows for all the records, whatever the limit.
        whole = _read(settings, None) if is_cut else found
        name, (values, sid) = kind, arrays.in_memory(given, None, whole, kind)
    records = max(found.total, min(sid.max(initial=0) + 1, MOST_LETTERS) * is_cut)
    aligned = align(found, sid, settings.special_row, name, records, rate=settings.rate)
    source: GivenCodes | GivenEmbeddings
    if kind == "codes":
        source = GivenCodes(arrays.checked_codes(values, aligned.rows, name))
    else:
        source = GivenEmbeddings(path.resolve() if path else values, aligned.rows)
    kept = with_copies_marked(aligned.sequences, values, aligned.rows)
    return _Input(kept, source, name, aligned.warnings, {"rate": settings.rate})


def _from_sequences(settings: Codes, found: Sequences) -> _Input:
    from counterprobe.codes.model.encoder import plan_encoder

    if settings.rate is not None:
        raise InputError(RATE_NEEDS_TIMES)
    plan = plan_encoder(
        settings.encoder,
        found,
        layer=settings.layer,
        window=settings.window,
        check_alphabet=settings.check_alphabet,
        processor=settings.processor,
    )
    return _Input(
        found, plan, plan.network.name, facts={"window": plan.window, "spelling": plan.spelling}
    )


def _from_recordings(settings: Codes, found: Sequences) -> _Input:
    from counterprobe.codes.model.speech import listen, plan_speech

    if settings.asks_for_untrained:
        raise InputError("--twins compares k-mers, and these records have none. Leave it out.")
    plan = plan_speech(
        settings.encoder, layer=settings.layer, window=settings.window, processor=settings.processor
    )
    heard, frames = listen(found, Path(found.source).parent, plan, settings.rate)
    kept, warnings = with_rows(heard, frames, plan.rate, plan.network.name)
    sounds = object_digest([(entry.sample, entry.content) for entry in kept.entries])
    facts = {"window": plan.window, "rate": plan.rate, "recordings": sounds}
    return _Input(with_copies_marked(kept), plan, plan.network.name, warnings, facts)


def _digests(settings: Codes, given: _Input) -> dict[str, str]:
    found, source = given.sequences, given.source
    if (path := _path(settings.sequences)) and path.is_file():
        inputs = {"sequences": file_digest(path)}
    else:
        content = [(e.sample, e.id, e.text, e.family, e.labels) for e in found.entries]
        inputs = {"sequences": object_digest(repr((found.alphabet.name, content)).encode())}
    # Under timed labels, the same rows can be divided among the records in other ways.
    owners = np.array([(entry.sample, entry.length) for entry in found.entries])
    if isinstance(source, GivenCodes):
        path = _path(settings.codes)
        inputs["codes"] = file_digest(path) if path else object_digest([source.codes, owners])
    elif isinstance(source, GivenEmbeddings):
        given_rows = [source.x, source.rows, owners]
        inputs["embeddings"] = (
            file_digest(source.x) if _path(source.x) else object_digest(given_rows)
        )
    else:
        network = source.network
        inputs["encoder"] = network.identity
        if network.loaded is not None:
            inputs["processor"] = _processor_digest(network.processor())
        if not found.has_letters:
            inputs["recordings"] = given.facts["recordings"]
    return inputs


def _processor_digest(processor: Any) -> str:
    if hasattr(processor, "sampling_rate"):
        return object_digest(processor.to_dict())
    # A tokenizer's own state changes with each call, so take its vocabulary and what it does.
    tokens = processor("ACGUT acgut MKLE")["input_ids"]
    vocabulary = sorted(processor.get_vocab().items())
    return object_digest([vocabulary, list(tokens), processor.model_max_length])


def _samples(sequences: Sequences) -> Integers:
    return np.array([entry.sample for entry in sequences.entries])


def _candidates(settings: Codes, source: Plan | GivenEmbeddings | GivenCodes) -> list[Candidate]:
    if isinstance(source, GivenCodes):
        return codebook_candidates(source.codes.shape[1])
    several = not isinstance(source, GivenEmbeddings) and len(source.layers) > 1
    layers = source.layers if several else [None]  # type: ignore[union-attr]
    return [Candidate(layer, kind) for kind in settings.quantisers for layer in layers]


def _saved_as(candidate: Candidate, candidates: Sequence[Candidate]) -> str:
    layer = "" if candidate.layer is None else f"-layer{candidate.layer}"
    return "{}" if len(candidates) == 1 else f"layers/{{}}{layer}-{candidate.quantiser}"


def _files(candidates: Sequence[Candidate]) -> list[str]:
    return ["sweep/tokenizer-*.safetensors"] + [
        f"{_saved_as(candidate, candidates).format(kind)}{fold}.{suffix}"
        for candidate in candidates
        for kind, suffix in (("codes", "npz"), ("tokenizer", "safetensors"))
        for fold in ("", "-fold*")
    ]


def _compute(
    settings: Codes,
    sequences: Sequences,
    design: Design,
    labels: Mapping[str, Label],
    source: Plan | GivenEmbeddings | GivenCodes,
    candidates: Sequence[Candidate],
    work: Work,
) -> None:
    worker = partial(Worker, design=design, samples=_samples(sequences), device=settings.device)
    folds, training = design.split.folds, settings.training

    def fit(stage: str, fits: Sequence[Fit], start: Callable[[], Worker], label: str) -> None:
        work.map(stage, [Task([fit.key], fit) for fit in fits], start, label=label)

    ready: GivenEmbeddings | RawEmbeddings | GivenCodes
    if isinstance(source, GivenEmbeddings | GivenCodes):
        ready, plan = source, None
    else:
        ready, plan = _encode(settings, sequences, source, work, None), source
    main = [
        Fit(number * folds + fold, fold, candidate, training, _saved_as(candidate, candidates))
        for number, candidate in enumerate(candidates)
        for fold in range(folds)
    ]
    fit(FOLDS, main, partial(worker, ready, labels=labels, explain=True), "Fitting and scoring")
    _store_samples(sequences, design, work)

    swept = [
        Fit(size * folds + fold, fold, candidates[0], replace(training, levels=levels_for(size)))
        for size in sorted(set(settings.sweep) - {math.prod(training.levels)})
        for fold in range(folds)
    ]
    # Without letters, the sweep is about the first label.
    headline = {} if design.k else dict(itertools.islice(labels.items(), 1))
    fit(SWEEP, swept, partial(worker, ready, labels=headline), "Sweeping the vocabulary")

    if plan is None:
        return
    remove(_raw_path(work, None))
    for draw in range(settings.twins if design.k else 0):
        stage = untrained_stage(draw)
        if len(list(work.results(stage))) < len(main):
            ready = _encode(settings, sequences, plan, work, draw)
            fits = [replace(each, saved_as=None, untrained=draw) for each in main]
            label = f"Scoring untrained encoder {draw + 1} of {settings.twins}"
            fit(stage, fits, partial(worker, ready), label)
        # Once they are scored, an untrained encoder's embeddings only take up the disk.
        remove(_raw_path(work, draw))
        work.forget(_encode_stage(draw))


def _encode_stage(untrained: int | None) -> str:
    return "encode" if untrained is None else f"encode-{untrained_stage(untrained)}"


def _raw_path(work: Work, untrained: int | None) -> Path:
    """Each has its own name, or a network file system's cache could serve a worker the last one."""
    return work.folder / JOURNALS / f"{_encode_stage(untrained)}.float32"


def _encode(
    settings: Codes, sequences: Sequences, plan: Plan, work: Work, untrained: int | None
) -> RawEmbeddings:
    """Embed every record, and join the pieces into one file that can be mapped."""
    inputs = [entry.text or str(entry.audio) for entry in sequences.entries]
    heard = [] if sequences.has_letters else [*map(Path, inputs)]
    before = np.cumsum([0, *(entry.length for entry in sequences.entries)])
    per_task = _LETTERS_PER_TASK if sequences.has_letters else _FRAMES_PER_TASK
    starts = np.unique(before[:-1] // per_task, return_index=True)[1].tolist()
    tasks = [
        Task([start], (start, inputs[start:end]), reads=heard[start:end])
        for start, end in zip(starts, [*starts[1:], len(inputs)], strict=True)
    ]
    stage, seed, label = _encode_stage(untrained), None, "Encoding"
    if untrained is not None:
        seed = int(random_stream(settings.seed, "twin", untrained).integers(1 << 31))
        label = f"Encoding with untrained encoder {untrained + 1} of {settings.twins}"
    batch_tokens = settings.batch_tokens if settings.engine == "fast" else 1
    work.map(
        stage, tasks, partial(_encoder, plan, settings.device, batch_tokens, seed), label=label
    )

    path = _raw_path(work, untrained)
    remove(path)
    with replacing(path) as scratch, scratch.open("wb") as file:
        for result in work.results(stage):
            file.write(result.tables["x"]["x"].to_numpy().data)
    return RawEmbeddings(path.resolve(), int(before[-1]), plan.layers)


def _encoder(
    plan: Plan, device: str, batch_tokens: int, seed: int | None
) -> Callable[[tuple[int, list[str]]], Iterator[Result]]:
    encoder = plan.start(device, batch_tokens, seed)

    def embed(task: tuple[int, list[str]]) -> Iterator[Result]:
        x = encoder.embed(task[1])
        facts = {"device": str(encoder.device), "width": x.shape[1] // len(plan.layers)}
        yield Result(task[0], {"x": pa.table({"x": x.ravel()})}, recorded=facts)

    return embed


def _store_samples(sequences: Sequences, design: Design, work: Work) -> None:
    """The table `sequences`, a row per sample."""
    split = design.split
    columns = {
        "sample": [entry.sample for entry in sequences.entries],
        "id": [entry.id for entry in sequences.entries],
        "group": [split.names[group] for group in split.group],
        "fold": split.fold,
        "letters" if design.k else "rows": design.rows.lengths,
    }
    if design.k:
        targeted = design.rows.sequence[design.rows.kmers(design.k) >= 0]
        columns["targets"] = np.bincount(targeted, minlength=len(sequences))
    table = pa.table(columns)
    pieces = (table[n : n + _SAMPLES_PER_TASK] for n in range(0, len(table), _SAMPLES_PER_TASK))
    tasks = [Task(piece["sample"].to_pylist(), piece) for piece in pieces]
    work.map(SAMPLES, tasks, lambda: _one_result_per_row, label="Listing the sequences")


def _one_result_per_row(table: pa.Table) -> Iterator[Result]:
    for row, sample in enumerate(table["sample"].to_pylist()):
        yield Result(sample, {"sequences": table.take([row])})
