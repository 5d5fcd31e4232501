"""From the settings to tasks: the whole input is read and checked before any long work."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from counterprobe.arrays import Floats
from counterprobe.errors import InputError, RunError
from counterprobe.evidence.data.binning import Scaler
from counterprobe.evidence.data.formats import data_files
from counterprobe.evidence.data.independence import find_copies, leak_notes
from counterprobe.evidence.data.layouts import split_name
from counterprobe.evidence.data.reader import data_digest, read_dataset
from counterprobe.evidence.data.samples import Dataset, Sample, Stream
from counterprobe.evidence.data.video import find_video, video_folder
from counterprobe.evidence.method.reliance import dealt
from counterprobe.evidence.method.selection import grouped, in_split
from counterprobe.evidence.model.checkpoint import (
    DESCRIPTION,
    WEIGHTS,
    Checkpoint,
    checkpoint_folder,
    load_checkpoint,
)
from counterprobe.evidence.model.classifiers import classification, classifier_source
from counterprobe.evidence.model.networks import Network
from counterprobe.evidence.model.predictor import split_reference
from counterprobe.evidence.model.text_features import tokenizer_for
from counterprobe.evidence.resume import require_same_predictor
from counterprobe.evidence.settings import MOST_BINS, Evidence
from counterprobe.evidence.tables import GROUPS, RELIANCE, clusters_of, scored_by
from counterprobe.evidence.worker import Explain, Mix, Plan, Worker
from counterprobe.inputs.digests import file_digest, files_digest, object_digest, unchanged
from counterprobe.models.devices import resolve_device
from counterprobe.models.overriding import own_precision
from counterprobe.report import listed
from counterprobe.runs import SAMPLES, Job, Skip, StoredRun, Task, Work
from counterprobe.stats import random_stream

# Each one costs a whole explanation.
_FILL_DONORS = 3
FILES = ("cards/[0-9]*.md", "cards/[0-9]*.svg", "frames/[0-9]*.jpg")


@own_precision()
def prepare(study: Evidence) -> Job:
    resolve_device(study.device)
    if isinstance(study.predictor, Network):
        raise InputError(
            "A checkpoint's network needs its binning and scaler. Pass the checkpoint itself."
        )
    hub = None
    if source := classifier_source(study.predictor):
        study = (hub := classification(study, source)).study
    inputs = {"predictor": _digest(study.predictor), "untrained": _digest(study.untrained)}
    checkpoint = None
    if not callable(study.predictor) and not split_reference(study.predictor):
        checkpoint = load_checkpoint(study.predictor)
        _require_agreement(study, checkpoint)
    names = list(checkpoint.dimensions) if checkpoint else study.modalities
    given = study.data
    files = [] if hub or isinstance(given, Mapping) else data_files(Path(given).expanduser())
    with unchanged(map(str, files)):
        whole = hub.data if hub else _read(study, names)
        inputs["data"] = hub.data_digest if hub else data_digest(study.data)
    if study.bins is None and not checkpoint:
        _require_few_rows(whole, in_split(whole, study.split)[: study.limit])
    trained = checkpoint.training["settings"] if checkpoint else {}
    # Samples without a split are known to be learnt only if the checkpoint comes from this data.
    learnt = split_name(trained["train_split"]) if trained.get("data") == inputs["data"] else None
    pool = in_split(whole, study.split, learnt or "train")
    data = replace(whole, samples=pool[: study.limit])
    data = replace(data, samples=grouped(data, study.by))
    if checkpoint:
        checkpoint.require_fit(data)
        data = _in_classes_of(checkpoint, data)
    if all(sample.is_empty for sample in data.samples):
        raise RunError(f"{data.path}: no sample has an observed row. Check the lengths.")

    plan = _plan(study, data, checkpoint, whole.samples, pool)
    copies = find_copies(data.samples)
    tasks = _explanations(study, data.samples, pool if not checkpoint else None)
    start = _Start(plan)
    if source:
        inputs["predictor"] = source.identity
    elif callable(study.predictor):
        # A callable has no file to digest, but it is loaded already, and its outputs tell it apart.
        outputs = ",".join(f"{value:.4g}" for value in start().outputs.flat)
        inputs["predictor"] = hashlib.sha256(outputs.encode()).hexdigest()
    inputs["videos"] = "given" if plan.videos else "none"
    inputs |= _side_inputs(study, data, plan.videos)
    if study.untrained is not None and start().untrained:
        inputs["untrained"] = start().untrained_digest

    def reads(index: int) -> list[Path]:
        video = plan.videos and find_video(plan.videos, data.samples[index].id)
        return [path for path in (video, hub and hub.recordings[index]) if path]

    def compute(work: Work) -> None:
        each = [Task([task.index], task, reads(task.index)) for task in tasks]
        work.map(SAMPLES, each, start, label="Explaining")
        for stage in (RELIANCE, GROUPS) if study.by else (RELIANCE,):
            mixes = _mixes(study, data.samples, copies, work, by_group=stage == GROUPS)
            swaps = [Task(m.owners, m, [p for n in m.samples for p in reads(n)]) for m in mixes]
            work.map(stage, swaps, start, label="Swapping")

    def verify(earlier: StoredRun) -> None:
        # A checkpoint's files say all about it. Code can load weights or read anything else.
        if not checkpoint and not hub:
            require_same_predictor(earlier, start(), tasks)

    def is_learnt(sample: Sample) -> bool:
        return sample.split_for_training == learnt if learnt else sample.split == "train"

    recorded = {
        "model": checkpoint.model if checkpoint else "own",
        "modalities": list(data.dimensions),
        "bins": plan.bins,
        "widths": study.window_widths,
        "encoded_again": hub is not None,
        "irregularities": data.irregularities(),
        "reading": data.reading + _choice(study, pool, whole),
        "from_training": sum(map(is_learnt, data.samples)),
        "copies": copies,
        "leaks": leak_notes(
            [sample for sample in whole.samples if is_learnt(sample)],
            [sample for sample in data.samples if not is_learnt(sample)],
            "these samples",
        ),
    }
    skips = [
        Skip(index, sample.fault[0], sample.id, sample.fault[1])
        for index, sample in enumerate(data.samples)
        if sample.is_empty
    ]
    return Job(
        len(data.samples),
        inputs,
        compute,
        skips=skips,
        recorded=recorded,
        reads=[
            *files,
            *_files_of(study.predictor),
            *_files_of(study.untrained),
            *([Path(source.name)] if source and source.local else ()),
        ],
        files=FILES,
        verify=verify,
    )


class _Start:
    """Loads the predictor once in this process. A cluster's workers each load their own."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._worker: Worker | None = None

    def __call__(self) -> Worker:
        self._worker = self._worker or Worker(self._plan)
        return self._worker

    def __reduce__(self) -> tuple[Any, ...]:
        return _Start, (self._plan,)


def _read(study: Evidence, names: Sequence[str] | None) -> Dataset:
    read = partial(read_dataset, modalities=names, columns=study.columns, layout=study.layout)
    try:
        return read(study.data)
    except InputError:
        # A fault in another split need not stop this one.
        if study.split in (None, "all") or study.scale:
            raise
    return read(study.data, split=study.split)


def _choice(study: Evidence, pool: Sequence[Sample], whole: Dataset) -> str:
    if study.split is not None or len(pool) == len(whole.samples):
        return ""
    names = listed(sorted({sample.split or "no split" for sample in pool}))
    return (
        f" Of its {len(whole.samples):,} samples, those held out are judged ({names}). Choose "
        "others with --split."
    )


def _plan(
    study: Evidence,
    data: Dataset,
    checkpoint: Checkpoint | None,
    everything: Sequence[Sample],
    pool: Sequence[Sample],
) -> Plan:
    bins, scalers, means = study.bins, {}, {}
    if checkpoint:
        bins, scalers = checkpoint.bins, dict(checkpoint.scalers)
    else:
        train = [sample for sample in everything if sample.split_for_training == "train"]
        scalers = _scalers(data, train) if study.scale else {}
        for name, size in data.dimensions.items():
            source = train if any(s.streams[name].observed.any() for s in train) else pool
            means[name] = _mean([s.streams[name] for s in source], size, scalers.get(name))
    return Plan(
        replace(
            study,
            # Workers get their samples one by one, and never all the arrays.
            data=data.path,
            predictor=_anchored(study.predictor),
            untrained=_anchored(study.untrained),
        ),
        next(sample for sample in data.samples if not sample.is_empty),
        bins,
        scalers,
        data.class_names,
        1 + max(-1 if sample.label is None else sample.label for sample in data.samples),
        video_folder(study.videos, data.path),
        data.classes_sorted,
        means,
        any(sample.intensity is not None for sample in data.samples),
    )


def _mean(streams: Sequence[Stream], size: int, scaler: Scaler | None) -> Floats:
    """Each feature's mean over the observed rows, without the values that are missing."""
    totals, counts = np.zeros(size), np.zeros(size)
    for stream in streams:
        rows = stream.observed_rows()
        known = np.isfinite(rows)
        totals += (scaler(rows) if scaler else rows).sum(axis=0, dtype=float, where=known)
        counts += known.sum(axis=0)
    return totals / np.maximum(counts, 1)


def _explanations(
    study: Evidence, samples: Sequence[Sample], pool: Sequence[Sample] | None
) -> list[Explain]:
    """`samples` are the first of `pool`, from which the donors of a fill are drawn."""
    tasks = [Explain(index, sample) for index, sample in enumerate(samples) if not sample.is_empty]
    if study.fill != "donor" or pool is None:
        return tasks
    stated = pd.Series({n: sample.cluster for n, sample in enumerate(pool) if not sample.is_empty})
    clusters = clusters_of(stated, find_copies(pool))
    if clusters.nunique() < 2:
        raise InputError(
            "--fill donor takes rows from other clusters, and these samples are all of one. Add "
            "others, or use --fill mean."
        )
    numbers = pd.Series(pd.factorize(clusters)[0], clusters.index)
    for position, task in enumerate(tasks):
        others = numbers.index[numbers.to_numpy() != numbers[task.index]]
        rng = random_stream(study.seed, "fill donors", task.index)
        chosen = rng.choice(others, min(_FILL_DONORS, len(others)), replace=False)
        tasks[position] = replace(task, donors=[pool[index] for index in chosen])
    return tasks


def _mixes(
    study: Evidence,
    samples: Sequence[Sample],
    copies: Sequence[Sequence[int]],
    work: Work,
    *,
    by_group: bool,
) -> list[Mix]:
    """The tasks of swapping, on the labelled samples that could be explained."""
    columns = ["sample", "video", "group", "label", "intensity", "true_intensity"]
    results = (result for result in work.results(SAMPLES) if result.tables)
    if not (done := [r.tables["predictions"].select(columns).to_pylist()[0] for r in results]):
        return []
    predictions = pd.DataFrame(done).set_index("sample")
    output, labelled = scored_by(predictions)
    clusters = clusters_of(predictions.video, copies)[labelled]
    # Another group's modality could mislead a predictor that does not need this group's own.
    parts = [part for _, part in clusters.groupby(predictions.group)] if by_group else [clusters]
    return [
        Mix({index: samples[index] for index in members}, owners, output)
        for part in parts
        for members, owners in dealt(part, study.donors, study.seed)
    ]


def _side_inputs(study: Evidence, data: Dataset, videos: Path | None) -> dict[str, str]:
    """Digests of what can change a result besides the data's bytes and the predictor."""
    digests = {}
    if data.path.is_dir():
        # A sample in a file of its own takes its id from the file's name.
        digests["file names"] = object_digest([sample.id for sample in data.samples])
    if study.by:
        # A classifier's table is known by its texts and labels, and not by its bytes.
        digests["groups"] = object_digest([sample.fields for sample in data.samples])
    if videos:
        digests["videos"] = files_digest({s.id: find_video(videos, s.id) for s in data.samples})
    if any(sample.token_ids is not None for sample in data.samples):
        digests["tokenizer"] = _tokenizer_digest(study.tokenizer)
    return digests


def _tokenizer_digest(name: str) -> str:
    if (tokenizer := tokenizer_for(name)) is None:
        return "none"
    backend = getattr(tokenizer, "backend_tokenizer", None)
    return object_digest(backend.to_str() if backend else sorted(tokenizer.get_vocab().items()))


def _files_of(predictor: Any) -> list[Path]:
    if predictor is None or callable(predictor):
        return []
    if reference := split_reference(predictor):
        return [reference[0]]
    return [checkpoint_folder(predictor) / name for name in (WEIGHTS, DESCRIPTION)]


def _digest(predictor: Any) -> str:
    if not (files := _files_of(predictor)):
        return "none" if predictor is None else "callable"
    reference = split_reference(predictor)
    return ",".join(map(file_digest, files)) + (f":{reference[1]}" if reference else "")


def _anchored(predictor: Any) -> Any:
    """With an absolute path, since a cluster's workers may have another working directory."""
    if reference := split_reference(predictor):
        return f"{reference[0]}:{reference[1]}"
    is_path = predictor is not None and not callable(predictor)
    return checkpoint_folder(predictor).resolve() if is_path else predictor


def _require_agreement(study: Evidence, checkpoint: Checkpoint) -> None:
    names = checkpoint.dimensions
    if study.bins not in (None, checkpoint.bins) or set(study.modalities or names) != set(names):
        raise InputError(
            f"{checkpoint.path} was trained on {', '.join(names)} in {checkpoint.bins} bins. "
            "Leave out --modalities and --bins, or train another checkpoint."
        )


def _require_few_rows(data: Dataset, samples: Sequence[Sample]) -> None:
    for sample in samples:
        for name, stream in sample.streams.items():
            if len(stream.rows) > MOST_BINS:
                raise InputError(
                    f"{data.path}: {name} has {len(stream.rows):,} rows a sample, past the limit "
                    f"of {MOST_BINS:,}. Bin them with --bins."
                )


def _scalers(data: Dataset, train: Sequence[Sample]) -> dict[str, Scaler]:
    scalers = {}
    for name in data.dimensions:
        streams = [sample.streams[name] for sample in train]
        if not any(stream.observed.any() for stream in streams):
            raise InputError(
                f"{data.path}: --scale is fitted on the split train, and no sample of it has "
                f"{name}. Add that split, or scale inside your predictor."
            )
        scalers[name] = Scaler.fit(streams)
    return scalers


def _in_classes_of(checkpoint: Checkpoint, data: Dataset) -> Dataset:
    """The data with its labels renumbered by name, since a file may lack some of the classes."""
    known: Sequence[str] = checkpoint.class_names
    used = {sample.label for sample in data.samples if sample.label is not None} if known else set()
    names = {label: data.class_names[label] if data.class_names else str(label) for label in used}
    numbered = list(known) == [str(n) for n in range(len(known))]
    by_number = not data.class_names or (numbered and not data.classes_sorted)
    if all(name in known for name in names.values()):
        numbers = {label: known.index(name) for label, name in names.items()}
    elif by_number and max(used) < len(known):
        numbers = {label: label for label in used}
    else:
        raise InputError(
            f"{data.path} has the class {min(set(names.values()) - set(known))!r}, but "
            f"{checkpoint.path} knows only {', '.join(known)}. Use the same labels for both."
        )
    samples = [
        replace(s, label=numbers.get(-1 if s.label is None else s.label)) for s in data.samples
    ]
    return replace(data, samples=samples, class_names=known, classes_sorted=False)
