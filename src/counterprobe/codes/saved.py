"""Arrays in .pt, .npz and .safetensors files, mapped rather than read wherever that can be."""

import math
import pickle
import struct
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from counterprobe.arrays import Integers
from counterprobe.codes.alignment import whole_numbers
from counterprobe.codes.limits import LARGEST_UNPACKED
from counterprobe.errors import InputError
from counterprobe.inputs.text import reading

# The lengths of a zip member's name and extra field, which end its local header.
_LOCAL_HEADER = struct.Struct("<26xHH")


def open_embeddings(path: Path) -> tuple[Any, Integers]:
    """`x`, as an array or a tensor that may be larger than memory, and `sid`."""
    x, sid = _open_with_sid(path, "x")
    numeric = not isinstance(x, np.ndarray) or x.dtype.kind in "fiub"
    if x.ndim != 2 or not x.shape[1] or not numeric:
        raise InputError(
            f"{path}: x must be numbers, rows × width, not {x.dtype} of shape {tuple(x.shape)}. "
            "Put the sequences' rows one below the other, without padding."
        )
    return x, sid


def require_finite(path: Path, x: Any, sid: Integers, rows: Integers) -> None:
    from counterprobe.codes.fsq import NotFiniteError, finite_blocks

    try:
        for _ in finite_blocks(x, rows):
            pass
    except NotFiniteError as error:
        raise InputError(
            f"{path}, row {error.row} (sequence {sid[error.row]}): the embedding is not finite "
            "(NaN or infinity). Compute it again in float32, or leave that sequence's rows out."
        ) from None


def open_codes(path: Path) -> tuple[Integers, Integers]:
    codes, sid = _open_with_sid(path, "codes")
    return whole_numbers(codes, f"{path}: codes"), sid


def _open_with_sid(path: Path, name: str) -> tuple[Any, Integers]:
    openers = {".npz": _npz, ".safetensors": _safetensors, ".pt": _torch, ".pth": _torch}
    with reading(path):
        path.open("rb").close()
        if path.suffix.lower() not in openers:
            raise InputError(
                f"{path} must be a .pt, .npz or .safetensors file with {name} and sid."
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
            f"{path}: {name} has {rows:,} rows and sid has {len(sid):,}. sid must give every "
            "row's sequence."
        )
    return values, sid


def _require(path: Path, wanted: Sequence[str], found: Sequence[str]) -> None:
    if missing := [name for name in wanted if name not in found]:
        raise InputError(
            f"{path} has no array named {missing[0]!r}, only {list(found)[:10]}. Save one with "
            f"{' and '.join(wanted)}."
        )


def _npz(path: Path, names: Sequence[str]) -> list[Any]:
    with zipfile.ZipFile(path) as archive:
        _require(path, names, [name.removesuffix(".npy") for name in archive.namelist()])
        return [_npz_member(path, archive, archive.getinfo(f"{name}.npy")) for name in names]


def _npz_member(path: Path, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Any:
    """NumPy maps only bare .npy files, but an uncompressed member is one at a known offset."""
    with archive.open(member) as file:
        old = np.lib.format.read_magic(file) == (1, 0)
        read = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
        shape, fortran, dtype = read(file)
        if dtype.hasobject:
            raise InputError(
                f"{path}: {member.filename} holds Python objects, whose loading could run code. "
                "Save one plain array, with the sequences' rows one below the other."
            )
        if member.compress_type != zipfile.ZIP_STORED or not math.prod(shape):
            if math.prod(shape) * dtype.itemsize > LARGEST_UNPACKED:
                raise InputError(
                    f"{path} unpacks to more than the limit of {LARGEST_UNPACKED >> 30} GiB. Save "
                    "it with numpy.savez, not savez_compressed, and it will be memory-mapped."
                )
            file.seek(0)
            return np.lib.format.read_array(file, allow_pickle=False)
        offset = member.header_offset + _LOCAL_HEADER.size + file.tell()
    with path.open("rb") as raw:
        raw.seek(member.header_offset)
        offset += sum(_LOCAL_HEADER.unpack(raw.read(_LOCAL_HEADER.size)))
    return np.memmap(path, dtype, "r", offset, shape, "F" if fortran else "C")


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
