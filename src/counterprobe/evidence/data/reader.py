"""Reading a data set."""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from counterprobe.arrays import Floats
from counterprobe.errors import InputError
from counterprobe.evidence.data.columns import (
    PER_SAMPLE,
    SUFFIXES,
    USUAL_MODALITIES,
    is_features,
    unused_key_notes,
)
from counterprobe.evidence.data.formats import data_files
from counterprobe.evidence.data.labels import MISSING, as_text, read_labels
from counterprobe.evidence.data.layouts import (
    IN_MEMORY,
    Block,
    every_array,
    read_blocks,
    some,
    split_name,
)
from counterprobe.evidence.data.samples import Dataset, Sample, Stream
from counterprobe.evidence.data.streams import fault, numbers, padded_in_front, read_streams
from counterprobe.evidence.settings import MOST_DIMENSIONS, MOST_MODALITIES, Layout
from counterprobe.inputs.digests import file_digest, object_digest
from counterprobe.options import checked
from counterprobe.report import counted

CLIP_MARK = "$_$"

# MMSA's `video$_$clip`, and the CMU Multimodal SDK's `video[clip]`.
_CLIP_OF_VIDEO = re.compile(rf"(.*?){re.escape(CLIP_MARK)}.*|(.+)\[\d+\]", re.DOTALL)


@checked
def read_dataset(
    path: str | Path | Mapping[str, Any],
    *,
    split: str | None = None,
    modalities: Sequence[str] | None = None,
    columns: Mapping[str, str] | Sequence[str] | None = None,
    layout: Layout | None = None,
) -> Dataset:
    """Read an `.npz`, an MMSA or MultiBench pickle, a folder of one pickle per sample, or arrays.

    Args:
        path: the file or folder. No code in it is ever run. Or a dict with an `.npz`'s keys, whose
            values are arrays, tensors, or lists with an entry for each sample.
        split: keep only this split.
        modalities: the arrays to use. By default, every N × T × D array of floats.
    """
    source = path if isinstance(path, Mapping) else Path(path).expanduser()
    blocks = read_blocks(source, modalities or ())
    place = source if isinstance(source, Path) else IN_MEMORY
    return dataset_of(place, blocks, split, modalities)


def dataset_of(
    path: Path, blocks: Sequence[Block], split: str | None, modalities: Sequence[str] | None
) -> Dataset:
    names, notes = _choose_modalities(path, blocks, modalities)
    counts = [_count_samples(block, names) for block in blocks]
    _require_whole_samples(blocks, counts, names)
    absent, labels = _absent_streams(blocks, names), read_labels(blocks)
    samples, splits = [], Counter[str]()
    for number, block in enumerate(blocks):
        # In a file of one sample, an empty first row and a short length could be chance.
        in_front = [name for name in names if not block.name and padded_in_front(block, name)]
        for index in range(counts[number]):
            own = split_name(_name(block, index, "split")) or block.split
            splits[own] += 1
            if split is None or own == split_name(split):
                label = _known(labels.classes[number], index)
                sample = Sample(
                    **_identity(block, index),
                    **_speech(block, index),
                    streams=absent | read_streams(block, index, names, in_front),
                    split=own,
                    label=None if label is None else int(label),
                    intensity=_known(labels.intensities[number], index),
                )
                samples.append(sample)
    # Without samples there would have been no modality, so only a split can leave none.
    if not samples:
        offered = ", ".join(filter(None, splits))
        remedy = (
            f"Its splits are: {offered}" if offered else "Add the key split, or leave out --split"
        )
        raise InputError(f"{path} has no split {split!r}. {remedy}.")
    notes += labels.notes + _layout_notes(blocks, names, splits, any(s.cluster for s in samples))
    dimensions = {name: stream.rows.shape[1] for name, stream in absent.items()}
    ordered = any("class_names" in block.columns for block in blocks) or labels.mmsa_sentiments
    if "made_with" in blocks[0].columns:
        # `features` had only the names to go by, and wrote them down in sorted order.
        ordered = list(labels.class_names) != sorted(labels.class_names)
    is_sorted = bool(labels.class_names) and not ordered
    return Dataset(path, samples, dimensions, labels.class_names, is_sorted, notes)


def data_digest(data: str | Path | Mapping[str, Any]) -> str:
    if isinstance(data, Mapping):
        return object_digest(every_array(data))
    return ",".join(file_digest(file)[:24] for file in data_files(Path(data).expanduser()))


def _choose_modalities(
    path: Path, blocks: Sequence[Block], wanted: Sequence[str] | None
) -> tuple[list[str], list[str]]:
    """Their names, and a note if an array that was probably meant as one is not among them."""
    arrays = {k: a for block in blocks for k, a in block.columns.items() if is_features(k, a)}
    shown = {key: f"{key} ({' × '.join(map(str, array.shape))})" for key, array in arrays.items()}
    offered, notes = ", ".join(shown.values()), []
    if not arrays:
        keys = list(dict.fromkeys(key for block in blocks for key in block.columns))
        raise InputError(
            f"{path} has no array of features, only {some(keys) if keys else 'nothing'}. Give "
            "each modality as N × T × D numbers, under its name. For texts or recordings, name a "
            "classifier from the Hub as the predictor, or use `counterprobe features`."
        )
    if wanted:
        names = list(dict.fromkeys(wanted))
        if lacking := [name for name in names if name not in arrays]:
            raise InputError(
                f"{path} has no numeric array {lacking[0]!r} to use as a modality. It offers: "
                f"{offered}."
            )
    else:
        found = [key for key, a in arrays.items() if a.ndim == 3 and a.dtype.kind == "f"]
        names = list(dict.fromkeys([*(name for name in USUAL_MODALITIES if name in found), *found]))
        if left := [shown[key] for key in USUAL_MODALITIES if key in arrays and key not in found]:
            notes.append(
                f"Only N × T × D arrays of floats are used without asking, which leaves out "
                f"{some(left)}. To use more, name all the modalities with --modalities."
            )
    if not 1 <= len(names) <= MOST_MODALITIES:
        raise InputError(
            f"{path} gives {len(names)} modalities (N × T × D arrays of floats), and 1 to "
            f"{MOST_MODALITIES} can be used. Choose with --modalities from: {offered}."
        )
    return names, notes


def _layout_notes(
    blocks: Sequence[Block], names: Sequence[str], splits: Counter[str], has_videos: bool
) -> list[str]:
    columns = {key: array for block in blocks for key, array in block.columns.items()}
    known = [*columns, *["split"] * any(splits), *["video_id"] * has_videos]
    notes = [note for block in blocks for note in block.notes]
    if splits[""] and any(splits):
        notes.append(f"The split is empty in {counted(splits[''], 'sample')}, taken as train.")
    return list(dict.fromkeys(notes + unused_key_notes(columns, names, known)))


def _count_samples(block: Block, names: Sequence[str]) -> int:
    keys = [*names, *PER_SAMPLE, *(name + suffix for name in names for suffix in SUFFIXES)]
    counts = {
        key: len(column) if column.ndim else 0
        for key in keys
        if (column := block.columns.get(key)) is not None
        if column.size != 1 or not key.endswith(("_rate", "duration"))
    }
    first = next(iter(counts), "")
    for key, count in counts.items():
        if count != counts[first]:
            raise InputError(
                f"{block.place}: {first} has {counts[first]} samples, but {key} has {count}. "
                "Give every array one entry per sample."
            )
    # An empty array is how a single sample's file says that it lacks a modality.
    for name in names:
        if name in block.columns and (block.columns[name].ndim < 2 or not block.columns[name].size):
            del block.columns[name]
    return counts.get(first, 0)


def _require_whole_samples(
    blocks: Sequence[Block], counts: Sequence[int], names: Sequence[str]
) -> None:
    """A file or a dict for each modality would give every sample once for each of them."""
    seen: dict[int, dict[frozenset[str], Block]] = {}
    for block, count in zip(blocks, counts, strict=True):
        title = {*re.findall("[a-z]+", f"{block.file} {block.split}".lower())} & {*USUAL_MODALITIES}
        own = frozenset(name for name in names if name in block.columns)
        if block.name or not own:
            continue
        # In data["audio"]["features"], only the title tells the modality.
        own = frozenset(title) if title and len(names) == 1 else own
        for held, other in seen.setdefault(count, {}).items():
            if held.isdisjoint(own):
                raise InputError(
                    f"{block.place} seems to hold another modality of the samples in "
                    f"{other.place}. Put each modality under its own name, side by side in one "
                    "dict, as in numpy.savez('data.npz', audio=..., text=...)."
                )
        seen[count][own] = block


def _absent_streams(blocks: Sequence[Block], names: Sequence[str]) -> dict[str, Stream]:
    """For each modality, the stream of a sample that lacks it."""
    shapes: dict[str, tuple[int, int]] = {}
    for name in names:
        for block in (block for block in blocks if name in block.columns):
            shape = block.columns[name].shape
            rows, size = (1, shape[1]) if len(shape) == 2 else (shape[1], math.prod(shape[2:]))
            if size != shapes.setdefault(name, (rows, size))[1]:
                raise InputError(
                    f"{block.place}: {name} has {size} features a row, but {shapes[name][1]} in "
                    "the samples before. Use one feature extractor for all."
                )
            if size > MOST_DIMENSIONS:
                raise InputError(
                    f"{block.place}: {name} has {size:,} features a row, past the limit of "
                    f"{MOST_DIMENSIONS:,}. Reduce them."
                )
    return {
        name: Stream(np.broadcast_to(np.float32(0), shape), np.zeros(shape[0], bool), 0, 0)
        for name, shape in shapes.items()
    }


def _known(values: Floats | None, index: int) -> float | None:
    return float(values[index]) if values is not None and np.isfinite(values[index]) else None


def _text(block: Block, index: int, key: str, joint: str = " ") -> str:
    if key not in block.columns:
        return ""
    return joint.join(as_text(part) for part in np.ravel(block.columns[key][index]))


def _name(block: Block, index: int, key: str) -> str:
    name = _text(block, index, key).strip()
    return "" if name in MISSING else name


def _identity(block: Block, index: int) -> Mapping[str, Any]:
    # MultiBench's id is a row of video, start and end.
    stated = _text(block, index, "id", CLIP_MARK)
    clip = _CLIP_OF_VIDEO.fullmatch(stated)
    numbered = "-".join(filter(None, [block.file or block.split, str(index)]))
    duration = numbers(block, index, "duration").max() if "duration" in block.columns else 0
    return {
        "id": block.name or stated or numbered,
        "cluster": _name(block, index, "video_id") or ((clip[1] or clip[2] or "") if clip else ""),
        "duration": float(duration) if duration > 0 else None,
    }


def _speech(block: Block, index: int) -> Mapping[str, Any]:
    speech: dict[str, Any] = {"transcript": _text(block, index, "raw_text")}
    if "text_bert" in block.columns and (tokens := numbers(block, index, "text_bert")).ndim == 2:
        speech["token_ids"] = np.nan_to_num(tokens[0] * (tokens[1] != 0)).astype(int)
    if "words" in block.columns and "word_times" in block.columns:
        words = [as_text(word) for word in np.ravel(block.columns["words"][index])]
        times = numbers(block, index, "word_times")
        if times.shape != (len(words), 2):
            raise fault(block, index, "word_times needs a start and an end for each of the words.")
        spoken = [bool(word) for word in words]
        speech |= {"words": [word for word in words if word], "word_times": times[spoken]}
    return speech
