"""From a folder of recordings to an `.npz`: checked first, encoded once each, then joined."""

import json
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy

from counterprobe.arrays import Array
from counterprobe.errors import InputError, RunError
from counterprobe.evidence.data.columns import USUAL_MODALITIES, our_key
from counterprobe.evidence.data.formats import read_arrays
from counterprobe.evidence.data.layouts import some
from counterprobe.evidence.data.raw import read_recordings
from counterprobe.evidence.data.samples import Dataset, Fault, Sample
from counterprobe.evidence.data.transcript import word_ranges
from counterprobe.evidence.features.encoders import MEL_BANDS, MEL_HOP
from counterprobe.evidence.features.settings import (
    LOG_MEL,
    LONGEST_RECORDING,
    NONE,
    SOUND_RATE,
    Features,
)
from counterprobe.evidence.features.speech import language_code
from counterprobe.evidence.features.worker import Worker, part_name
from counterprobe.evidence.settings import MOST_UNPACKED_BYTES
from counterprobe.inputs.audio import TooLong, Undecodable
from counterprobe.inputs.digests import LEDGER, content_digest, object_digest
from counterprobe.inputs.npz import paged_in
from counterprobe.inputs.video import Video
from counterprobe.models.devices import resolve_device
from counterprobe.models.hub import ModelSource, locate_model
from counterprobe.options import checked, named_columns
from counterprobe.privacy import public
from counterprobe.report import counted, listed
from counterprobe.runs import Skip, Task, Work, files
from counterprobe.runs.cluster import executor_for
from counterprobe.runs.manifest import discard_journals

FORMAT = 2

_STAGE = "recordings"
_PER_RECORDING = ("raw_text", "duration", "notes")
_NO_ROW = "The table has no row for it."
_KINDS = {
    "speech": "a Whisper model",
    "text": "a text encoder such as BERT",
    "audio": "a model that reads the waveform, such as wav2vec 2.0, HuBERT or WavLM",
    "vision": "an image encoder such as DINOv2",
}

Part = Callable[[str], Array | None]
"""One recording's array of that name, if it has one."""


@dataclass(frozen=True)
class Extracted:
    """What `extract_features` wrote."""

    path: Path
    ids: Sequence[str]
    shapes: Mapping[str, tuple[int, ...]]
    """By modality: samples × rows × features."""
    lacking: Mapping[str, Sequence[str]]
    """By modality, the samples without it."""
    left_out: Sequence[Skip]
    """Each has the id or the file's name as its `place`, and the cause as its `detail`."""
    notes: Sequence[str]
    reading: str
    """The layout that was recognised, and what the clusters are."""

    def __str__(self) -> str:
        lines = [f"Left out {skip.place}: {skip.detail}" for skip in self.left_out]
        lines += [f"Without {name}: {some(ids)}." for name, ids in self.lacking.items() if ids]
        lines += [f"Note: {note}" for note in self.notes]
        sizes = (f"{name} ({rows:,} × {size:,})" for name, (_, rows, size) in self.shapes.items())
        lost = f" {len(self.left_out):,} left out, as listed above." if self.left_out else ""
        wrote = f"Wrote {self.path}: {counted(len(self.ids), 'recording')} with {listed(sizes)}."
        return "\n".join([self.reading, *lines, wrote + lost])


@checked
def extract_features(
    settings: Features,
    out: str | Path,
    *,
    workers: int | None = None,
    scheduler: Any = None,
    progress: bool = True,
) -> Extracted:
    """Encode recordings into the `.npz` file `out`, which `train` and `Evidence` read.

    A repeated call encodes only the recordings that are new or changed, also after an interruption.

    Args:
        settings: the recordings, their labels, and the models.
        out: the file to write.
        workers: start this many local Dask workers.
        scheduler: use an existing Dask cluster, by its address or as a `Client`.
        progress: show progress and the time left on standard error.
    """
    if (out := Path(out).expanduser()).suffix.lower() != ".npz":
        raise InputError(f"--out must be a file whose name ends in .npz, not {out}.")
    files.require_writable(out)
    resolve_device(settings.device)
    settings = replace(settings, language=language_code(settings.language))
    folder = Path(settings.recordings).expanduser().absolute()
    labels = None if settings.labels is None else Path(settings.labels).expanduser()
    data, strays = read_recordings(folder, labels, named_columns(settings.columns), settings.layout)
    models = _locate(settings)
    made_with = {"format": FORMAT, "frame_rate": settings.frame_rate, "language": settings.language}
    made_with |= {name: public(str(getattr(settings, name))) for name in _KINDS}
    made_with |= {f"{name}_version": source.identity for name, source in models.items()}
    samples = data.samples[: settings.limit]
    faults = _screen(samples, _bytes_per_second(settings, models))
    # A key is a digest of all that a recording's rows depend on.
    keys = {
        s: int(object_digest([content_digest(s.file), s.transcript, made_with])[:15], 16)
        for s in samples
        if s.file and s not in faults
    }

    unfinished = out.with_name(f"{out.name}.unfinished")
    with executor_for(workers, scheduler) as executor, files.claimed(unfinished, "features"):
        parts = _earlier_parts(out)
        wanted = {key: sample for sample, key in keys.items() if key not in parts}
        files.require_writable(*(unfinished / part_name(key) for key in wanted))
        work = Work(unfinished, {"recorded": {}}, executor, show_progress=progress, keep_going=True)
        weights = [Path(source.name) for source in models.values() if source.local]
        tasks = [Task([key], (key, s), [s.file, *weights]) for key, s in wanted.items() if s.file]
        work.map(_STAGE, tasks, partial(Worker, settings, models), label="Encoding")
        failed = {r.key: (s.reason, s.detail) for r in work.results(_STAGE) for s in r.skips}
        parts |= {key: partial(_stored, unfinished / part_name(key)) for key in wanted}
        faults |= {sample: failed[key] for sample, key in keys.items() if key in failed}
        left_out = [
            Skip(n, faults[s][0], s.id, faults[s][1]) for n, s in enumerate(samples) if s in faults
        ]
        left_out += [Skip(len(data.samples), "no_row", name, _NO_ROW) for name in strays]
        kept = {sample: key for sample, key in keys.items() if sample not in faults}
        if kept:
            extracted = _write(out, data, kept, parts, left_out, made_with)
        discard_journals(unfinished)
        files.remove(*files.written(unfinished))
    _remove_if_empty(unfinished)
    if not kept:
        listing = "".join(f"\n  {skip.place}: {skip.detail}" for skip in left_out[:20])
        raise RunError(f"No recording of {folder} was usable.{listing}")
    return extracted


def _locate(settings: Features) -> dict[str, ModelSource]:
    """Only the configs are read, so that a wrong name costs no work."""
    names = {name: getattr(settings, name) for name in _KINDS}
    if settings.text == NONE:
        del names["speech"]
    if settings.audio == LOG_MEL:
        del names["audio"]
    models = {name: locate_model(model) for name, model in names.items() if model != NONE}
    for name, source in models.items():
        if (kind := _kind_of(source.config)) != name:
            other = f" It suits --{kind}." if kind else ""
            raise InputError(f"--{name} takes {_KINDS[name]}, which {source.name} is not.{other}")
    return models


def _kind_of(config: Mapping[str, Any]) -> str | None:
    if config.get("model_type") == "whisper":
        return "speech"
    if "conv_stride" in config and not config.get("add_adapter"):
        return "audio"
    if {"image_size", "num_channels", "vision_config"} & set(config):
        return "vision"
    return "text" if "vocab_size" in config else None


def _bytes_per_second(settings: Features, models: Mapping[str, ModelSource]) -> tuple[float, float]:
    """Of sound and of picture, as far as the configs tell."""
    sizes = {name: source.config.get("hidden_size", 0) for name, source in models.items()}
    sound = MEL_BANDS / MEL_HOP if settings.audio == LOG_MEL else 0.0
    if "audio" in models:
        sound = sizes["audio"] / np.prod(models["audio"].config["conv_stride"])
    return 4 * sound * SOUND_RATE, 4 * sizes.get("vision", 0) * settings.frame_rate


def _screen(samples: Sequence[Sample], rates: tuple[float, float]) -> dict[Sample, Fault]:
    """The samples whose recording cannot be used, as far as its header tells."""
    faults, sizes = {}, {}
    for sample in samples:
        if sample.file is None:
            faults[sample] = sample.fault
            continue
        try:
            video = Video.at(sample.file)
            lengths = video.sound_length or 0, video.picture_length or 0
            if max(lengths) > LONGEST_RECORDING:
                raise TooLong(
                    f"It is past the limit of {LONGEST_RECORDING // 60} minutes. Cut it up."
                )
            sizes[sample.id] = np.dot(lengths, rates)
        except Undecodable as error:
            faults[sample] = error.reason, str(error)
    if (size := len(sizes) * max(sizes.values(), default=0)) > MOST_UNPACKED_BYTES:
        raise InputError(
            f"Padded to the longest ({max(sizes, key=sizes.__getitem__)}), these recordings would "
            f"take {size / 2**30:,.0f} GiB, past the limit of {MOST_UNPACKED_BYTES >> 30} GiB. Cut "
            "the long ones into clips, encode each split on its own, or use --audio log-mel."
        )
    return faults


def _stored(path: Path, name: str) -> Array | None:
    with np.load(path) as arrays:
        return arrays.get(name)


def _earlier_parts(out: Path) -> dict[int, Part]:
    """What a finished command left in `out`, by the key of each recording."""
    arrays = read_arrays(out) if out.exists() else {}

    def part(index: int, name: str) -> Array | None:
        if name not in arrays:
            return None
        if (lengths := arrays.get(f"{name.removesuffix('_times')}_lengths")) is None:
            return np.asarray(arrays[name][index])
        with paged_in(rows := arrays[name][index, : lengths[index]]):
            return np.array(rows) if len(rows) else None

    return {int(key): partial(part, index) for index, key in enumerate(arrays.get("keys", ()))}


def _write(
    out: Path,
    data: Dataset,
    kept: Mapping[Sample, int],
    parts: dict[int, Part],
    left_out: list[Skip],
    made_with: Mapping[str, Any],
) -> Extracted:
    """One recording is in memory at a time."""

    def each(name: str) -> Iterator[Array | None]:
        return (parts[key](name) for key in kept.values())

    ids, columns = [sample.id for sample in kept], _described(data, list(kept))
    columns |= {name: [a.item() for a in each(name) if a is not None] for name in _PER_RECORDING}
    columns |= {"keys": list(kept.values()), "made_with": json.dumps(made_with)}
    columns["left_out"] = np.array([(s.place, s.reason, s.detail) for s in left_out], str)
    shapes, lacking = {}, {}
    with files.replacing(out) as scratch, zipfile.ZipFile(scratch, "w") as archive:
        for name in USUAL_MODALITIES:
            lengths = [0 if times is None else len(times) for times in each(f"{name}_times")]
            if not (longest := max(lengths)):
                continue
            size = next(rows for rows in each(name) if rows is not None).shape[1]
            shapes[name], columns[f"{name}_lengths"] = (len(ids), longest, size), lengths
            lacking[name] = [id for id, length in zip(ids, lengths, strict=True) if not length]
            _write_rows(archive, name, each(name), shapes[name])
            _write_rows(archive, f"{name}_times", each(f"{name}_times"), (len(ids), longest, 2))
        if "text" in shapes:
            _write_rows(archive, "word_times", each("text_times"), (*shapes["text"][:2], 2))
            words = [[text[a:b] for a, b in word_ranges(text)] for text in columns["raw_text"]]
            columns["words"] = [own + [""] * (shapes["text"][1] - len(own)) for own in words]
        for name, column in columns.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                npy.write_array(file, np.asarray(column), allow_pickle=False)
        # Windows cannot replace a file that is still mapped.
        parts.clear()
    notes = [f"{id}: {note}" for id, note in zip(ids, columns["notes"], strict=True) if note]
    return Extracted(out, ids, shapes, lacking, left_out, [*data.notes, *notes], data.reading)


def _described(data: Dataset, samples: Sequence[Sample]) -> dict[str, Any]:
    """What the table says of the samples, under a data set's keys."""
    # A field must not pass for one of the arrays.
    free = [n for n in samples[0].fields if re.fullmatch(r"[\w.]+", n) and our_key(n) == n]
    free = [name for name in free if name not in USUAL_MODALITIES]
    columns: dict[str, Any] = {name: public([s.fields[name] for s in samples]) for name in free}
    columns["id"] = [sample.id for sample in samples]
    if any(splits := [sample.split for sample in samples]):
        columns["split"] = splits
    for key, name in (("classification_labels", "label"), ("regression_labels", "intensity")):
        values = [getattr(sample, name) for sample in samples]
        if any(value is not None for value in values):
            columns[key] = [np.nan if value is None else value for value in values]
    if data.class_names and "classification_labels" in columns:
        columns["class_names"] = data.class_names
    return columns


def _write_rows(
    archive: zipfile.ZipFile, name: str, samples: Iterable[Array | None], shape: tuple[int, ...]
) -> None:
    padding = np.nan if name.endswith("_times") else 0
    with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
        npy.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": shape})
        for rows in samples:
            padded = np.full(shape[1:], padding, "<f4")
            if rows is not None:
                padded[: len(rows)] = rows
            file.write(padded.tobytes())


def _remove_if_empty(folder: Path) -> None:
    """Its ledger and its lock have nothing left to protect."""
    with suppress(OSError):
        if {path.name for path in folder.iterdir()} <= {LEDGER, files.LOCK}:
            for name in (LEDGER, files.LOCK):
                (folder / name).unlink(missing_ok=True)
            folder.rmdir()
