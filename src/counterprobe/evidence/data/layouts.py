"""The layouts of arrays: from a file, a folder or a dict to blocks of named columns.

Nested dicts are flattened, so that `data["meta"]["mood"]` is the key `meta.mood`. A split may then
be named in front of a key or behind it.
"""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from counterprobe.arrays import Array, as_array
from counterprobe.errors import InputError
from counterprobe.evidence.data.columns import (
    KEYS,
    LABELS,
    PER_SAMPLE,
    SPELLINGS,
    SUFFIXES,
    USUAL_MODALITIES,
    Block,
    all_columns,
    column_at,
    is_features,
    our_key,
    settled,
)
from counterprobe.evidence.data.formats import data_files, read_file, require_size
from counterprobe.report import listed

IN_MEMORY = Path("The data in memory")
"""What messages say in place of a file's name."""
ARRAY_LAYOUTS = ("arrays", "mmsa", "multibench")

_SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
_SPLITS |= dict.fromkeys(("valid", "val", "validation", "dev"), "valid")
_SPLITS |= {name: name for name in ("devel", "development", "eval", "evaluation", "holdout")}
_SPLIT, _JOINT = "|".join(_SPLITS), "[_/. -]"
# As in train_audio and trainX; and in audio_train, audio_train_lengths and Xtrain.
_PREFIXED = re.compile(rf"({_SPLIT})(?:{_JOINT}|(?=[xy]$))(.+)", re.IGNORECASE)
_SUFFIXED = re.compile(rf"(.+)(?:{_JOINT}|(?<=^[xy]))({_SPLIT})({'|'.join(SUFFIXES)}|)", re.I)
_ANY_SPLIT = "For other names, join the arrays and add the key split with each sample's."
_SHOWN, _DEEPEST = 5, 5

Arrays = dict[str, Array]


def split_name(name: str) -> str:
    plain = name.strip().lower().removesuffix(".")
    return _SPLITS.get(plain, plain)


def some(names: Sequence[str]) -> str:
    """The first few names, for a message."""
    more = [f"{len(names) - _SHOWN:,} more"] if len(names) > _SHOWN else []
    return listed([*names[:_SHOWN], *more] or ["none"])


def read_blocks(
    source: Path | Mapping[str, Any],
    wanted: Sequence[str],
    chosen: Mapping[str, str],
    layout: str | None,
) -> list[Block]:
    """`wanted` are the modalities if the user has named them, and `chosen` the `--column`s."""
    place = source if isinstance(source, Path) else IN_MEMORY
    if layout not in (None, *ARRAY_LAYOUTS):
        raise InputError(f"{place} is read as arrays. Their --layout is {listed(ARRAY_LAYOUTS)}.")
    blocks, pickled, named = [], False, [chosen.get(name, name) for name in wanted]
    for file in data_files(source) if isinstance(source, Path) else [place]:
        content, pickled = read_file(file) if isinstance(source, Path) else (source, False)
        whole = _whole_block(content, str(file), named, [*chosen.values()])
        parts = _in_splits(whole, named, [*chosen.values()])
        if len(parts) == 1 and pickled:
            parts = [_of_one_file(parts[0], file.stem, in_folder=file != source)]
        blocks += parts
    for field, name in chosen.items():
        if (field, name.lower()) != ("cluster", "none"):
            _require_column(place, blocks, field, name)
    spellings = {key: [n for n in names if n not in wanted] for key, names in SPELLINGS.items()}
    blocks = [settled(block, chosen, spellings) for block in blocks]
    is_mmsa = any(
        block.name or any(key == "text_bert" or key.endswith("_lengths") for key in block.columns)
        for block in blocks
    )
    layout = layout or ("arrays" if not pickled else "mmsa" if is_mmsa else "multibench")
    return [replace(block, layout=layout) for block in blocks]


def _require_column(place: Path, blocks: Sequence[Block], field: str, name: str) -> None:
    columns = all_columns(blocks)
    if not (found := column_at(columns, name)):
        raise InputError(f"{place} has no key {name!r} for --column. It has {some([*columns])}.")
    is_ours = field in (*KEYS, *PER_SAMPLE, *SPELLINGS, "text", "file") or field.endswith(SUFFIXES)
    if not is_ours and not is_features(field, found[1]):
        raise InputError(
            f"--column knows no field {field!r}. It takes label, class, intensity, id, split, "
            "cluster, a key of the layout or a modality."
        )


def every_array(content: Mapping[Any, Any]) -> list[Any]:
    """All that could be read of data in memory, whichever keys are named."""
    return list(_arrays(content, str(IN_MEMORY), ())[0].items())


def _of_one_file(block: Block, stem: str, in_folder: bool) -> Block:
    """A pickle may be one sample, which it names, or in a folder one split."""
    columns = block.columns
    shapes = {array.shape[:-1] for key, array in columns.items() if is_features(key, array)}
    counts = {a.shape[:1] for key, a in columns.items() if our_key(key) in ("id", "split", *LABELS)}
    # T × D arrays are one sample, unless labels or ids show that each row is a sample.
    if not block.split and {*map(len, shapes)} == {1} and (shapes == {(1,)} or counts != shapes):
        columns = {key: a if key == "class_names" else a[None] for key, a in columns.items()}
        return replace(block, columns=columns, name=stem)
    if not in_folder:
        return block
    if {shape[0] for shape in shapes if len(shape) > 1} == {1}:
        return replace(block, name=stem)
    words = [re.sub("(data|set)+$", "", word) for word in re.findall("[a-z]+", stem.lower())]
    named = {_SPLITS[word] for word in words if word in _SPLITS}
    return replace(block, split=block.split or (named.pop() if len(named) == 1 else ""), file=stem)


def _whole_block(content: Any, place: str, wanted: Sequence[str], chosen: Sequence[str]) -> Block:
    # numpy.savez(file, data) in place of numpy.savez(file, **data).
    if isinstance(content, Mapping) and list(content) == ["arr_0"]:
        content = content["arr_0"]
    if not isinstance(content := _as_mapping(content), Mapping):
        what = "one array" if isinstance(content, np.ndarray) else f"a {type(content).__name__}"
        raise InputError(
            f"{place} holds {what}, and nothing says what is what. Save the arrays under their "
            "names, as in numpy.savez('data.npz', audio=..., labels=...)."
        )
    arrays, faults = _arrays(content, place, [*wanted, *chosen])
    for key, error in faults.items():
        name = _unsplit(key)
        needed = name in (*wanted, *chosen, *USUAL_MODALITIES, *PER_SAMPLE, "class_names")
        if needed or name.endswith(SUFFIXES) or not any(map(is_features, arrays, arrays.values())):
            raise error
    for key, array in arrays.items():
        outer = key.rpartition(".")[0]
        # Nothing can match labels that are stored under their samples' names.
        if not array.ndim and _unsplit(outer) in LABELS and not any("." in n for n in chosen):
            raise InputError(f"{outer} is a dict. Give one entry for each sample, in their order.")
    notes = [f"{key} is not read, since it is no regular array of real numbers." for key in faults]
    return Block(arrays, place, notes=notes)


def _in_splits(block: Block, wanted: Sequence[str], chosen: Sequence[str]) -> list[Block]:
    """A block for each split that the keys name, unless all the samples lie outside these."""
    place = block.place

    def modalities(part: Arrays) -> set[str]:
        deep = {key for key, a in part.items() if a.ndim > 2 and ("." not in key or key in chosen)}
        return {key for key in wanted or deep if key in part and is_features(key, part[key])}

    splits, rest = _by_split(block.columns, place)
    inside = set[str]().union(*map(modalities, splits.values()))
    beside = {key for key in modalities(rest) if wanted or len(rest[key]) > 1}
    # Beside `train_audio`, `unseen_audio` must not pass for the only modality, or be dropped.
    several = [key for key, array in rest.items() if array.ndim > 2 and len(array) > 1]
    alike = {key for key in several if inside & (set(re.split(_JOINT, key)) - {key})}
    if alike and beside <= alike and not wanted:
        raise InputError(
            f"{place}: {min(alike)} seems to be one more split, but the keys can name only "
            f"{listed(dict.fromkeys(_SPLITS.values()))}. {_ANY_SPLIT}"
        )
    if not inside or beside:
        return [_without_side_arrays(block, rest, (*wanted, *chosen))]
    if stray := [key for key, a in rest.items() if our_key(key) in PER_SAMPLE and a.size > 1]:
        raise InputError(
            f"{place} has its samples under {some(list(splits))}, but {stray[0]} stands outside, "
            "so its entries cannot be matched to samples. Put it beside the modalities."
        )
    shared = {k: a for k, a in rest.items() if a.size == 1 and k.endswith(("_rate", "duration"))}
    shared |= {key: array for key, array in rest.items() if our_key(key) == "class_names"}
    return [
        Block(shared | part, f"{place}, split {name}", split=split_name(name), notes=block.notes)
        for name, part in splits.items()
    ]


def _without_side_arrays(block: Block, rest: Arrays, named: Sequence[str]) -> Block:
    """Beside all the samples, an array such as `test_logits` is no split and no modality."""
    kept, counts = {}, {len(array) for key, array in rest.items() if is_features(key, array)}
    for key, array in block.columns.items():
        is_whole = array.ndim > 2 and len(array) in counts and not _PREFIXED.fullmatch(key)
        if not (counts and array.ndim and _split_in(key)) or is_whole or key in named:
            kept[key] = array
    if (side := [key for key in block.columns if key not in kept]) and "split" not in rest:
        block.notes.append(f"There are no splits: {some(side)} went unused. Add the key split.")
    return replace(block, columns=kept)


def _split_in(key: str) -> tuple[str, str] | None:
    """The split that a key names, and the rest of the key."""
    if found := _PREFIXED.fullmatch(key):
        return split_name(found[1]), found[2]
    found = _SUFFIXED.fullmatch(key)
    return (split_name(found[2]), found[1] + found[3]) if found else None


def _unsplit(key: str) -> str:
    return our_key((_split_in(key) or ("", key))[1])


def _by_split(arrays: Arrays, place: str) -> tuple[dict[str, Arrays], Arrays]:
    """The arrays of each split, and the others. Of any name, a dict of whole samples is a split."""
    paths = {key: key.split(".") for key in arrays if key.count(".") == 1}
    deep = {outer for key, (outer, _) in paths.items() if arrays[key].ndim > 2}
    whole = deep & {a for a, b in paths.values() if our_key(b) in (*USUAL_MODALITIES, *LABELS)}
    splits, rest, keys = dict[str, Arrays](), {}, dict[tuple[str, ...], str]()
    for key, array in arrays.items():
        outer, _, inner = key.partition(".")
        if not (found := (outer, inner) if outer in whole else _split_in(key)):
            rest[key] = array
        elif keys.setdefault(found, key) != key and is_features(found[1], array):
            raise InputError(f"{place}: {keys[found]} and {key} name the same split. {_ANY_SPLIT}")
        else:
            splits.setdefault(found[0], {})[found[1]] = array
    held = {name for name, key in keys if our_key(key) in PER_SAMPLE or splits[name][key].ndim > 1}
    return {name: part for name, part in splits.items() if name in held}, rest


def _arrays(
    content: Mapping[Any, Any], place: str, named: Sequence[str]
) -> tuple[Arrays, dict[str, InputError]]:
    """Each value as an array, and the errors of those that make none, which nothing may need."""
    arrays, faults = {}, {}
    for key, value in _leaves(content, "", named):
        try:
            array, lengths = _as_column(key.rpartition(".")[2], value, f"{place}: {key}")
        except InputError as error:
            faults[key] = error
            continue
        # As in numpy.savez(file, labels=None).
        if array.ndim or array.item() is not None:
            arrays[key] = array
        if lengths is not None:
            arrays.setdefault(f"{key}_lengths", lengths)
    return arrays, faults


def _leaves(content: Any, above: str, named: Sequence[str]) -> Iterator[tuple[str, Any]]:
    for step, value in content.items():
        key, name = f"{above}{step}", _unsplit(str(step))
        # Under a key of ours, such as the labels from pandas.get_dummies, a table is an array.
        is_array = name in (*USUAL_MODALITIES, *PER_SAMPLE, *named)
        inner = value if is_array and hasattr(value, "columns") else _as_mapping(value)
        if name == "class_names" and isinstance(inner, Mapping):
            yield key, _names_in_order(inner)
        elif not isinstance(inner, Mapping):
            yield key, value
        elif key.count(".") < _DEEPEST:
            yield from _leaves(inner, f"{key}.", named)


def _as_mapping(value: Any) -> Any:
    """A dict that NumPy has wrapped in an array, a table, or a list with a dict for each sample."""
    if hasattr(value, "columns") and hasattr(value, "items"):
        return dict(value.items())
    if isinstance(value, np.ndarray) and value.size and isinstance(value.flat[0], Mapping):
        value = value.tolist()
    if isinstance(value, list | tuple) and value and all(isinstance(v, Mapping) for v in value):
        names = dict.fromkeys(name for record in value for name in record)
        return {name: [record.get(name) for record in value] for name in names}
    return value


def _names_in_order(names: Mapping[Any, Any]) -> list[Any]:
    """From a dict like transformers' `id2label` or `label2id`."""
    for pairs in ([(number, name) for name, number in names.items()], list(names.items())):
        by_number = {str(number): name for number, name in pairs}
        if set(by_number) == set(numbers := [str(number) for number in range(len(names))]):
            return [by_number[number] for number in numbers]
    raise InputError("class_names must list the classes in the order of their numbers, from 0.")


def _as_column(key: str, value: Any, name: str) -> tuple[Array, Array | None]:
    """The array, and the samples' lengths if they differ, so that it was padded."""
    of_objects = getattr(value, "dtype", None) == np.dtype(object) and value.ndim == 1
    listing = value if of_objects or isinstance(value, list | tuple) else ()
    if not any(isinstance(entry, list | tuple) or getattr(entry, "ndim", 0) for entry in listing):
        return _unmasked(value, name), None
    entries = [None if entry is None else _unmasked(entry, name) for entry in value]
    given = [entry for entry in entries if entry is not None]
    if len(given) == len(entries) and len({entry.shape for entry in given}) == 1:
        return np.stack(given), None
    filled = {index: e for index, e in enumerate(entries) if e is not None and e.size}
    # Padding would turn an unknown label into class 0.
    in_rows = our_key(key) not in LABELS and all(is_features(key, e) for e in filled.values())
    if not filled or not (in_rows or (key.endswith("_times") and key != "word_times")):
        return np.fromiter(entries, object), None
    if len(shapes := {entry.shape[1:] for entry in filled.values()}) > 1:
        first, second, *_ = (" × ".join(map(str, shape)) for shape in sorted(shapes))
        raise InputError(
            f"{name} has rows of {first} features in some samples and of {second} in others. Give "
            "each sample as time × features, from one feature extractor."
        )
    lengths = np.array([len(filled.get(index, ())) for index in range(len(entries))])
    shape = (len(entries), int(lengths.max()), *shapes.pop())
    dtype = np.result_type(*{entry.dtype for entry in filled.values()})
    require_size(f"{name}, padded to the longest sample,", math.prod(shape) * dtype.itemsize)
    padded = np.zeros(shape, dtype)
    for index, entry in filled.items():
        padded[index, : len(entry)] = entry
    return padded, lengths


def _unmasked(value: Any, name: str) -> Array:
    """What a masked array hides is missing."""
    if isinstance(value, pd.Series | pd.api.extensions.ExtensionArray):
        # With an empty cell, pandas' nullable integers would become floats.
        has_gaps = value.dtype.kind in "biu" and value.isna().any()
        value = value.to_numpy(object, na_value=None) if has_gaps else np.asarray(value)
    if np.ma.is_masked(value) and (value.ndim < 2 or value.dtype.kind not in "biuf"):
        missing = np.nan if value.dtype.kind == "f" else None
        return np.where(value.mask, np.array(missing), value.data)
    array = as_array(value, name, masked_as_nan=True)
    if array.dtype.kind == "c":
        raise InputError(f"{name} holds complex numbers. Store their magnitude, or both parts.")
    return as_array(array.tolist(), name) if array.dtype.hasobject and array.ndim > 2 else array
