"""Reading an `.npz`. Large arrays stay on disk, and are memory-mapped."""

import math
import mmap
import os
import struct
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from numpy.lib.array_utils import byte_bounds

from counterprobe.arrays import Array
from counterprobe.errors import InputError
from counterprobe.inputs.pickles import unpickle
from counterprobe.inputs.text import reading

_SMALLEST_MAPPED = 1 << 20
# A matrix that is stored by column is slow to read by row, so it is mapped only to spare memory.
_SMALLEST_BY_COLUMN = 1 << 28
_BLOCK = 1 << 20
# The kernel maps a page's neighbours with it, up to a huge page.
_NEIGHBOURHOOD = 1 << 21
# A zip member's header ends with the sizes of its name and of its extra field.
_MEMBER_HEADER = struct.Struct("<26xHH")


class _MappedFile(mmap.mmap):
    path: Path
    status: os.stat_result
    address: int

    @classmethod
    def of(cls, path: Path) -> "_MappedFile":
        with path.open("rb") as file:
            mapped = cls(file.fileno(), 0, access=mmap.ACCESS_READ)
            mapped.path, mapped.status = path.absolute(), os.fstat(file.fileno())
        mapped.address = byte_bounds(np.frombuffer(mapped, np.uint8))[0]
        return mapped

    def require_unchanged(self) -> None:
        """A file that was moved or replaced keeps its content, but `numpy.savez` writes into it."""
        now, then = self.path.stat() if self.path.exists() else self.status, self.status
        changed = (now.st_size, now.st_mtime_ns) != (then.st_size, then.st_mtime_ns)
        if changed and os.path.samestat(now, then):
            raise InputError(f"{self.path} was overwritten while it was in use. Read it again.")

    def release(self, rows: Array) -> None:
        if hasattr(mmap, "MADV_DONTNEED"):
            low, high = (address - self.address for address in byte_bounds(rows))
            start = max(low // _NEIGHBOURHOOD - 1, 0) * _NEIGHBOURHOOD
            self.madvise(mmap.MADV_DONTNEED, start, high - start + _NEIGHBOURHOOD)


@contextmanager
def paged_in(*arrays: Array) -> Iterator[None]:
    """Read arrays that may be memory-mapped. Their pages would otherwise stay in the process."""
    mapped = [(file, rows) for rows in arrays if (file := _file_behind(rows)) is not None]
    for file, _ in mapped:
        file.require_unchanged()
    yield
    for file, rows in mapped:
        file.release(rows)


def _file_behind(rows: Any) -> _MappedFile | None:
    while isinstance(rows, np.ndarray):
        rows = rows.base
    return rows if isinstance(rows, _MappedFile) else None


def members_of(path: Path) -> dict[str, zipfile.ZipInfo]:
    """By each array's name, how it is stored, so that its size can be refused unread."""
    with reading(path), _whole(path), zipfile.ZipFile(path) as archive:
        return {m.filename[:-4]: m for m in archive.infolist() if m.filename.endswith(".npy")}


def read_npz(path: Path, names: Iterable[str]) -> dict[str, Array]:
    with reading(path), _whole(path), zipfile.ZipFile(path) as archive:
        return {name: _read_member(archive, archive.getinfo(f"{name}.npy"), path) for name in names}


def read_npy(file: IO[bytes], place: str) -> Array:
    with _whole(place):
        # A dict, or a column of text from pandas, is saved as a pickle.
        if _header(file)[2].hasobject:
            return np.asarray(unpickle(file, place))
        file.seek(0)
        return npy.read_array(file, allow_pickle=False)


@contextmanager
def _whole(place: Path | str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (zipfile.BadZipFile, zlib.error, ValueError, MemoryError) as error:
        raise InputError(
            f"{place} is cut short, damaged or too large for memory ({error}). Copy it again, "
            "or save it again with numpy.savez."
        ) from None


def _header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    short = npy.read_magic(file) == (1, 0)
    return (npy.read_array_header_1_0 if short else npy.read_array_header_2_0)(file)


def _read_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo, path: Path) -> Array:
    with archive.open(member) as file:
        shape, by_column, dtype = _header(file)
        size, start = math.prod(shape) * dtype.itemsize, file.tell()
        stored = member.compress_type == zipfile.ZIP_STORED and start + size == member.file_size
        in_rows = len(shape) > 1 and not by_column and size >= _SMALLEST_MAPPED
        is_large = in_rows or (len(shape) == 2 and size >= _SMALLEST_BY_COLUMN)
        if not (stored and is_large and dtype.kind in "biuf"):
            file.seek(0)
            return read_npy(file, f"{path}, array {member.filename[:-4]},")
        # zipfile compares the checksum when it reaches the end.
        while file.read(_BLOCK):
            pass
    mapped = _MappedFile.of(path)
    start += member.header_offset + _MEMBER_HEADER.size
    start += sum(_MEMBER_HEADER.unpack_from(mapped, member.header_offset))
    return np.ndarray(shape, dtype, mapped, start, order="F" if by_column else "C")
