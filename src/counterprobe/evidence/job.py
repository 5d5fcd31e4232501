"""From the settings to tasks: the whole input is read and checked before any long work."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import filterfalse
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from counterprobe.arrays import Floats
from counterprobe.errors import InputError, RunError
from counterprobe.evidence.data.binning import Scaler
from counterprobe.evidence.data.independence import find_copies, leak_notes
from counterprobe.evidence.data.layouts import split_name
from counterprobe.evidence.data.reader import data_digest, read_dataset
from counterprobe.evidence.data.samples import Dataset, Sample, Stream
from counterprobe.evidence.data.video import find_video, video_folder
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
from counterprobe.evidence.tables import RELIANCE, clusters_of, scored_by
from counterprobe.evidence.worker import Explain, Mix, Plan, Worker
from counterprobe.inputs.digests import file_digest, files_digest, object_digest
from counterprobe.models.devices import resolve_device
from counterprobe.runs import SAMPLES, Job, Skip, StoredRun, Task, Work
from counterprobe.stats import random_stream
from counterprobe.stats.donors import donor_blocks

# Each one costs a whole explanation.
_FILL_DONORS = 3
FILES = ("cards/[0-9]*.md", "cards/[0-9]*.svg", "frames/[0-9]*.jpg")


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
    data, everything = (hub.data, hub.everything) if hub else _read(study, names)
    inputs["data"] = hub.data_digest if hub else data_digest(study.data)
    pool, data = data.samples, replace(data, samples=data.samples[: study.limit])
    if checkpoint:
        checkpoint.require_fit(data)
        data = _in_classes_of(checkpoint, data)
    if study.bins is None and not checkpoint:
        _require_few_rows(data)
    if all(sample.is_empty for sample in data.samples):
        raise RunError(f"{data.path}: no sample has an observed row. Check the lengths.")

    plan = _plan(study, data, checkpoint, everything, pool)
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

    def compute(work: Work) -> None:
        each = [Task([task.index], task) for task in tasks]
        work.map(SAMPLES, each, start, label="Explaining")
        mixes = _mixes(study, data.samples, copies, work)
        work.map(RELIANCE, [Task(mix.owners, mix) for mix in mixes], start, label="Swapping")

    def verify(earlier: StoredRun) -> None:
        # A checkpoint's files say all about it. Code can load weights or read anything else.
        if not checkpoint and not hub:
            require_same_predictor(earlier, start(), tasks)

    learnt = _training_split(inputs["data"], checkpoint)
    recorded = {
        "model": checkpoint.model if checkpoint else "own",
        "modalities": list(data.dimensions),
        "bins": plan.bins,
        "widths": study.window_widths,
        "encoded_again": hub is not None,
        "irregularities": data.irregularities(),
        "from_training": sum(map(learnt, data.samples)),
        "copies": copies,
        "leaks": leak_notes(
            list(filter(learnt, everything)),
            list(filterfalse(learnt, data.samples)),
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


def _read(study: Evidence, names: Sequence[str] | None) -> tuple[Dataset, Sequence[Sample]]:
    """The split to explain, and the samples of all splits."""
    read = partial(read_dataset, modalities=names, columns=study.columns, layout=study.layout)
    try:
        whole = read(study.data)
    except InputError:
        # A fault in another split need not stop this one.
        if study.split is None or study.scale:
            raise
    else:
        wanted = None if study.split is None else split_name(study.split)
        if chosen := [sample for sample in whole.samples if wanted in (None, sample.split)]:
            return replace(whole, samples=chosen), whole.samples
    data = read(study.data, split=study.split)
    return data, data.samples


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
    videos = pd.Series({n: sample.cluster for n, sample in enumerate(pool) if not sample.is_empty})
    clusters = clusters_of(videos, find_copies(pool))
    if clusters.nunique() < 2:
        raise InputError(
            "--fill donor takes rows from other videos, and these samples are all of one. Add "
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
    study: Evidence, samples: Sequence[Sample], copies: Sequence[Sequence[int]], work: Work
) -> list[Mix]:
    """The second stage's tasks, on the samples that the first could explain."""
    columns = ["sample", "video", "label", "intensity", "true_intensity"]
    done = [
        r.tables["predictions"].select(columns).to_pylist()
        for r in work.results(SAMPLES)
        if r.tables
    ]
    if not done:
        return []
    predictions = pd.DataFrame([rows[0] for rows in done]).set_index("sample")
    output, labelled = scored_by(predictions)
    mixes = deal_mixes(study, samples, clusters_of(predictions.video, copies)[labelled], output)
    if study.fill == "zero" and not work.recorded.get(
        "obeys_visible", work.recorded["model"] != "own"
    ):
        mixed = {index for mix in mixes for index in mix.owners}
        mixes += [Mix({n: samples[n]}, [n], None) for n in predictions.index if n not in mixed]
    return mixes


def deal_mixes(
    study: Evidence, samples: Sequence[Sample], clusters: pd.Series, output: str
) -> list[Mix]:
    """The videos in blocks, and in each block their k-th clips together."""
    clips: dict[str, list[int]] = {}
    for index, cluster in clusters.items():
        clips.setdefault(cluster, []).append(index)
    mixes = []
    donors = max(min(study.donors, len(clips) - 1), 1)
    for block in donor_blocks(dict.fromkeys(clips), donors, study.seed):
        for turn in range(max(len(clips[cluster]) for cluster in block)):
            # A video that has run out of clips lends its first ones again.
            members = [clips[cluster][turn % len(clips[cluster])] for cluster in block]
            owners = [clips[cluster][turn] for cluster in block if turn < len(clips[cluster])]
            mixes.append(Mix({index: samples[index] for index in members}, owners, output))
    return mixes


def _side_inputs(study: Evidence, data: Dataset, videos: Path | None) -> dict[str, str]:
    """Digests of what can change a result besides the data's bytes and the predictor."""
    identity = {}
    if data.path.is_dir():
        # A sample in a file of its own takes its id from the file's name.
        identity["file names"] = object_digest([sample.id for sample in data.samples])
    if videos:
        identity["videos"] = files_digest({s.id: find_video(videos, s.id) for s in data.samples})
    if any(sample.token_ids is not None for sample in data.samples):
        identity["tokenizer"] = _tokenizer_digest(study.tokenizer)
    return identity


def _tokenizer_digest(name: str) -> str:
    if (tokenizer := tokenizer_for(name)) is None:
        return "none"
    backend = getattr(tokenizer, "backend_tokenizer", None)
    return object_digest(backend.to_str() if backend else sorted(tokenizer.get_vocab().items()))


def _training_split(digest: str, checkpoint: Checkpoint | None) -> Callable[[Sample], bool]:
    """Tells the samples of the split that the predictor learnt from, as far as that is known."""
    if checkpoint and (settings := checkpoint.training["settings"])["data"] == digest:
        learnt = split_name(settings["train_split"])
        return lambda sample: sample.split_for_training == learnt
    return lambda sample: sample.split == "train"


def _digest(predictor: Any) -> str:
    if predictor is None or callable(predictor):
        return "none" if predictor is None else "callable"
    if reference := split_reference(predictor):
        return f"{file_digest(reference[0])}:{reference[1]}"
    folder = checkpoint_folder(predictor)
    return ",".join(file_digest(folder / name) for name in (WEIGHTS, DESCRIPTION))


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


def _require_few_rows(data: Dataset) -> None:
    for sample in data.samples:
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
