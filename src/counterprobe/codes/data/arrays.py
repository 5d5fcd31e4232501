"""Someone else's embeddings or codes, from a file or from memory, with each row's record."""

import pickle
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from safetensors import SafetensorError, safe_open

from counterprobe.arrays import Floats, Integers, as_array
from counterprobe.codes.data.sequences import Sequences
from counterprobe.codes.settings import LARGEST_UNPACKED, LARGEST_VOCABULARY, MOST_CODEBOOKS
from counterprobe.errors import InputError
from counterprobe.inputs.npz import members_of, read_npz
from counterprobe.inputs.text import other_file_kind, reading

_ROWS_AT_ONCE = 8192


def open_embeddings(path: Path) -> tuple[Any, Integers]:
    """`x`, as an array or a tensor that may be larger than memory, and `sid`."""
    x, sid = _open_with_sid(path, "x")
    return as_matrix(x, f"{path}: x"), sid


def as_matrix(x: Any, name: str = "Embeddings") -> Any:
    """Rows × width. A tensor stays where it is, and a mapped array stays on its disk."""
    if hasattr(x, "detach"):
        x, real = x.detach(), not x.is_complex()
    else:
        x = as_array(x, name)
        real = x.dtype.kind in "fiub"
    if x.ndim != 2 or not x.shape[1] or not real:
        raise InputError(
            f"{name} must be numbers, rows × width, not {x.dtype} of shape {tuple(x.shape)}. Put "
            "the sequences' rows one below the other, without padding."
        )
    return x


def take_rows(x: Any, rows: Integers) -> Floats:
    """The `rows` of an array, or of a tensor on any device, in float32."""
    if isinstance(x, np.ndarray):
        return np.asarray(x[rows], dtype=np.float32)
    return x[rows].float().cpu().numpy()


def finite_blocks(
    x: Any, rows: Integers, place: Callable[[int], str] = "Row {}".format
) -> Iterator[Floats]:
    """The `rows` of `x`, some thousands at a time. `place` names a row that is refused."""
    for start in range(0, len(rows), _ROWS_AT_ONCE):
        block = take_rows(x, rows[start : start + _ROWS_AT_ONCE])
        if not (finite := np.isfinite(block).all(axis=1)).all():
            raise InputError(
                f"{place(int(rows[start + finite.argmin()]))}: the embedding is not finite (NaN "
                "or infinity). Compute it again in float32, or leave that sequence's rows out."
            )
        yield block


def require_finite(source: str, x: Any, rows: Integers, sid: Integers) -> None:
    """`sid` has the sequence of each of the `rows`."""
    for _ in finite_blocks(x, rows, lambda n: f"{source}, row {n} (sequence {sid[rows == n][0]})"):
        pass


def open_codes(path: Path) -> tuple[Integers, Integers]:
    codes, sid = _open_with_sid(path, "codes")
    return code_columns(codes, f"{path}: codes"), sid


def _open_with_sid(path: Path, name: str) -> tuple[Any, Integers]:
    openers = {".npz": _npz, ".safetensors": _safetensors, ".pt": _torch, ".pth": _torch}
    with reading(path):
        with path.open("rb") as file:
            start = file.read(512)
        # A download that failed leaves text under the data's name.
        if b"\0" not in start and (kind := other_file_kind(start)):
            raise InputError(f"{path} is {kind}.")
        if path.suffix.lower() not in openers:
            raise InputError(
                f"{path} must be a .pt, .npz or .safetensors file with {name} and sid. Save "
                f"both arrays with numpy.savez(FILE, {name}=..., sid=...), where sid is each "
                "row's record, counted from 0."
            )
        try:
            values, sid = openers[path.suffix.lower()](path, (name, "sid"))
        except InputError:
            raise
        except (zipfile.BadZipFile, SafetensorError, RuntimeError, ValueError, KeyError) as error:
            raise InputError(
                f"{path} is damaged or is not a {path.suffix} file ({str(error)[:200]}). Save it "
                "again."
            ) from None
    sid = whole_numbers(sid, f"{path}: sid")
    if (rows := len(values) if values.ndim else 0) != len(sid):
        raise InputError(
            f"{path}: {name} has {rows:,} rows and sid has {len(sid):,}. {_remedy(values, sid)}"
        )
    return values, sid


def _require(path: Path | str, wanted: Sequence[str], found: Sequence[str]) -> None:
    if missing := [name for name in wanted if name not in found]:
        raise InputError(
            f"{path} has no array named {missing[0]!r}, only {list(found)[:10]}. Save one with "
            f"{' and '.join(wanted)}."
        )


def _npz(path: Path, names: Sequence[str]) -> list[Any]:
    _require(path, names, list(members := members_of(path)))
    if any(members[n].compress_type and members[n].file_size > LARGEST_UNPACKED for n in names):
        raise InputError(
            f"{path} unpacks to more than the limit of {LARGEST_UNPACKED >> 30} GiB. Save it with "
            "numpy.savez, not savez_compressed, and it will be memory-mapped."
        )
    return list(read_npz(path, names).values())


def _safetensors(path: Path, names: Sequence[str]) -> list[Any]:
    with safe_open(path, "pt") as file:
        _require(path, names, file.keys())
        return [file.get_tensor(name) for name in names]


def _torch(path: Path, names: Sequence[str]) -> list[Any]:
    import torch

    try:
        content = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError:
        raise InputError(
            f"{path} is damaged, or holds more than tensors, whose loading could run code. Save "
            f"a dict of the tensors {' and '.join(names)} alone (NumPy arrays go in a .npz)."
        ) from None
    _require(path, names, list(content) if isinstance(content, Mapping) else [])
    try:
        return [torch.as_tensor(content[name]).detach() for name in names]
    except (TypeError, ValueError):
        raise InputError(
            f"{path}: {' and '.join(names)} must each be one tensor. Join lists with torch.cat."
        ) from None


def in_memory(given: Any, sid: Any, sequences: Sequences, name: str) -> tuple[Any, Integers]:
    """Codes or embeddings and their `sid`: from an array per record, a flat one, or a mapping."""
    convert = code_columns if name == "codes" else as_matrix
    key = "codes" if name == "codes" else "x"
    if isinstance(given, pd.DataFrame) and "sid" in given:
        # It must not count as one more codebook or feature.
        given = {key: given.get(key, given.drop(columns="sid")), "sid": given["sid"]}
    if isinstance(given, Mapping):
        _require(name, (key, "sid"), list(given))
        given, sid = given[key], given["sid"]
    if isinstance(given, str | Path) or not hasattr(given, "__len__") or not _has_rows(given):
        raise InputError(f"{name} must be an array, or a list with an array for each sequence.")
    if isinstance(given, pd.Series):
        given = given.tolist()
    elif isinstance(given, pd.DataFrame):
        given = as_array(given, name)
    samples = [entry.sample for entry in sequences.entries]
    # A record that was too short for its encoder may have no rows, also the first.
    first = next((given[n] for n in range(len(given)) if not _is_empty(given[n])), None)
    if (
        sid is None
        and first is not None
        and _has_rows(first)
        and (name == "codes" or _has_rows(first[0]))
    ):
        # A list may hold an array for the records that were skipped too.
        records = samples if len(given) == len(samples) else range(sequences.total)
        if len(given) == len(records):
            pieces = {
                record: convert(as_array(piece, name), f"{name}[{n}]")
                for n, (record, piece) in enumerate(zip(records, given, strict=True))
                if not _is_empty(piece)
            }
            if len({piece.shape[1] for piece in pieces.values()}) > 1:
                raise InputError(
                    f"The arrays of {name} differ in their number of columns. Give each one row "
                    "per position: transpose those that have time last, and drop a batch axis."
                )
            counts = [len(piece) for piece in pieces.values()]
            return np.concatenate(list(pieces.values())), np.repeat(list(pieces), counts)
        if isinstance(given, list | tuple) and len(given) != _expected_rows(sequences).sum():
            raise InputError(f"{name} has {len(given):,} arrays for {len(samples):,} sequences.")
    values = convert(given, name)
    owners = (
        np.repeat(samples, _expected_rows(sequences)) if sid is None else whole_numbers(sid, "sid")
    )
    if len(values) != len(owners):
        unit = (
            "entries of sid"
            if sid is not None
            else "letters"
            if sequences.has_letters
            else "labels"
        )
        raise InputError(
            f"There are {len(values):,} {name} for {len(owners):,} {unit}. "
            f"{_remedy(values, owners)}"
        )
    return values, owners


def _has_rows(value: Any) -> bool:
    shape = getattr(value, "shape", None)
    return (
        bool(shape and shape[0])
        if shape is not None
        else isinstance(value, list | tuple) and bool(value)
    )


def _is_empty(value: Any) -> bool:
    is_list = isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0
    return value is None or (is_list and not len(value))


def _expected_rows(sequences: Sequences) -> Integers:
    lengths = (len(e.text or next(iter(e.labels.values()), ())) for e in sequences.entries)
    return np.fromiter(lengths, np.int64)


def _remedy(values: Any, sid: Integers) -> str:
    if values.ndim == 2 and values.shape[1] == len(sid):
        return "Transpose it, so that each position is a row."
    return "Give every row's sequence as sid, special rows included."


def whole_numbers(values: Any, name: str) -> Integers:
    """`values` as one integer per row. `name` says where they are from."""
    columns = code_columns(values, name)
    if columns.shape[1] != 1:
        raise InputError(f"{name} must hold one whole number per row, not {columns.shape[1]}.")
    return columns[:, 0]


def code_columns(values: Any, name: str) -> Integers:
    """`values` as rows × codebooks of integers."""
    array = as_array(values, name)
    if array.ndim not in (1, 2) or array.dtype.kind not in "biuf":
        raise InputError(
            f"{name} must hold one whole number per row, or be rows × codebooks, not {array.dtype} "
            f"of shape {array.shape}."
        )
    array = array if array.ndim == 2 else array[:, None]
    if not 1 <= array.shape[1] <= MOST_CODEBOOKS:
        raise InputError(
            f"{name} has {array.shape[1]:,} columns, where the limit is {MOST_CODEBOOKS} "
            "codebooks. Give one row per position: transpose codebooks × positions, and put "
            "sequences one below the other."
        )
    with np.errstate(invalid="ignore"):
        numbers = array.astype(np.int64, copy=False)
    if (odd := (numbers != array).any(axis=1)).any():
        row = array[odd.argmax()]
        raise InputError(f"{name}, row {odd.argmax()}: {row.squeeze()} is no whole number.")
    return numbers


def checked_codes(codes: Integers, rows: Integers, name: str) -> Integers:
    """The codes at `rows`. Special rows are never looked at, so they may hold anything."""
    chosen = codes[rows]
    if (odd := (chosen < 0) | (chosen >= LARGEST_VOCABULARY)).any():
        raise InputError(
            f"{name}, row {rows[odd.any(axis=1).argmax()]}: the code {chosen[odd][0]} is negative "
            f"or past the vocabulary limit of {LARGEST_VOCABULARY:,}. Number the codes from 0, and "
            "leave out padding."
        )
    return chosen.astype(np.int32)
