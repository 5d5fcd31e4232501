"""Telling from its content what a data file is, then reading it or saying what to do instead."""

import bz2
import gzip
import lzma
import re
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

from counterprobe.arrays import Array
from counterprobe.errors import InputError
from counterprobe.evidence.settings import MOST_UNPACKED_BYTES
from counterprobe.inputs.npz import members_of, read_npy, read_npz
from counterprobe.inputs.pickles import unpickle
from counterprobe.inputs.tables import require_all_shards
from counterprobe.inputs.text import other_file_kind, reading

_UNPACK: dict[bytes, Callable[..., Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZ": bz2.open,
    b"\xfd7": lzma.open,
}
_SAVE = "save its arrays as an .npz with numpy.savez"
_OTHER_INPUT = (
    "A table of texts or recordings goes with a classifier from the Hub (--predictor OWNER/NAME), "
    "and `counterprobe features` makes arrays of recordings"
)
# What the first bytes say. The first match counts.
_NOT_READ = {
    rb"\Z": "empty. Copy or save it again",
    rb"PK.{28}[^/]*/data\.pkl.*byteorder|\x80.(\x95.{8})?\x8a\x0al\xfc\x9cF": (
        f"a PyTorch file. Load it with torch.load, and {_SAVE}"
    ),
    rb"MATLAB ": f"a MATLAB file. Load it with scipy.io.loadmat or h5py, and {_SAVE}",
    rb"\x89HDF": f"an HDF5 file. Open it with h5py (a .csd with mmsdk), and {_SAVE}",
    rb'.{4}\0{4}\{\s*"': f"a safetensors file. Load it with safetensors, and {_SAVE}",
    rb"PAR1|ARROW1": f"a Parquet or Arrow table. Load it with pandas, and {_SAVE}. {_OTHER_INPUT}",
    rb"x[\x01\x5e\x9c\xda]|ZF0x": f"compressed as joblib does it. Use joblib.load, and {_SAVE}",
    rb".{257}ustar": "an archive. Unpack it, and name the .npz or .pkl inside",
    rb".{4}ftyp|RIFF|\x1a\x45\xdf\xa3": f"a recording. {_OTHER_INPUT}",
}
# A pickle of protocol 2 or later, or the start of a dict, a list or an object in an older one.
_PICKLE = re.compile(rb"\x80|\([dl]p|[}\]]q|c[\w.]+\n\w+\n[pq]")


def data_files(path: Path) -> list[Path]:
    """The file itself, or a folder's pickles with 2 before 10."""
    with reading(path):
        # macOS leaves a `._01.pkl` beside each file in an archive.
        inside = path.glob("[!.]*") if path.is_dir() else [path]
        files = [f for f in inside if f == path or f.suffix.lower() in (".pkl", ".pickle")]
        require_size(path, sum(file.stat().st_size for file in files))
    if not files:
        raise InputError(
            f"{path} holds no .pkl file. Name one .npz of all samples. {_OTHER_INPUT}."
        )
    if path.is_dir():
        require_all_shards(files)
    return sorted(files, key=lambda file: natural_order(file.name))


def require_size(path: Path | str, size: int) -> None:
    if size > MOST_UNPACKED_BYTES:
        raise InputError(
            f"{path} unpacks to {size / 2**30:,.0f} GiB, past the limit of "
            f"{MOST_UNPACKED_BYTES >> 30} GiB. Save each split on its own, or as float16."
        )


def read_arrays(path: Path) -> dict[str, Array]:
    """All those of an `.npz`."""
    members = members_of(path)
    require_size(path, sum(member.file_size for member in members.values()))
    return read_npz(path, members)


def natural_order(name: str) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(20), name)


def read_file(path: Path) -> tuple[Any, bool]:
    """What the file holds, and whether it is a pickle."""
    with reading(path), path.open("rb") as raw:
        if re.match(rb"PK.{28}[^\0]*?\.npy", head := raw.read(1024), re.DOTALL):
            return read_arrays(path), False
        try:
            with _UNPACK.get(head[:2], open)(path, "rb") as file:
                while head[:2] in _UNPACK and file.read(1 << 20):
                    require_size(path, file.tell())
                return _read_plain(path, file)
        except lzma.LZMAError as error:
            raise OSError(error) from None


def _read_plain(path: Path, file: IO[bytes]) -> tuple[Any, bool]:
    file.seek(0)
    head = file.read(4096)
    file.seek(0)
    if head.startswith(b"\x93NUMPY"):
        return read_npy(file, str(path)), False
    known = next((what for mark, what in _NOT_READ.items() if re.match(mark, head, re.S)), None)
    if not known and _PICKLE.match(head):
        return unpickle(file, path, alone=True), True
    other = f"no .npz or pickle. {_OTHER_INPUT}. If it holds features, {_SAVE}"
    raise InputError(f"{path} is {known or other_file_kind(head[:512]) or other}.")
