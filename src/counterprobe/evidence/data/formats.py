"""Telling from its content what a data file is, then reading it or saying what to do instead."""

import bz2
import gzip
import lzma
import re
import zipfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

from counterprobe.errors import InputError
from counterprobe.evidence.data.npz import read_npy, read_npz, require_size
from counterprobe.evidence.data.pickles import unpickle
from counterprobe.inputs.text import reading
from counterprobe.inputs.video import RECORDING_SUFFIXES

_PICKLES = (".pkl", ".pickle")
_LARGEST_NUMBERED = 20
_HEAD = 1024
_UNPACK: dict[bytes, Callable[..., Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
}

_SAVE = "save its arrays as an .npz with numpy.savez"
_EXTRACT = "Make a data set from recordings with `counterprobe features FOLDER --out data.npz`"
_TORCH = f"a PyTorch file. Load it with torch.load, and {_SAVE}"
_ARCHIVE = "an archive. Unpack it, and name the .npz or .pkl inside"
_TABLE = (
    "a table or a text file. A classifier from the Hub takes a CSV of texts or recordings "
    "(--predictor OWNER/NAME), and `counterprobe features` takes one as --labels. If it holds "
    f"features, {_SAVE}"
)
# What the first bytes say. The first match counts.
_NOT_READ = {
    rb"\Z": "empty. Copy or save it again",
    rb"\x80.(\x95.{8})?\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19": _TORCH,
    rb"MATLAB 7\.3": f"a MATLAB 7.3 file, which is HDF5. Open it with h5py, and {_SAVE}",
    rb"MATLAB ": f"a MATLAB file. Load it with scipy.io.loadmat, and {_SAVE}",
    rb"(.{512})?\x89HDF": f"an HDF5 file. Open it with h5py (a .csd with mmsdk), and {_SAVE}",
    rb"CDF[\x01\x02\x05]": f"a NetCDF file. Open it with xarray, and {_SAVE}",
    rb'.{4}\0{4}\{\s*"': f"a safetensors file. Load it with safetensors, and {_SAVE}",
    rb"PAR1": f"a Parquet table. Load it with pandas.read_parquet, and {_SAVE}",
    rb"ARROW1|\xff{4}": f"an Arrow table. Load it with pyarrow or datasets, and {_SAVE}",
    rb"SQLite format": f"an SQLite database. Query it, and {_SAVE}",
    rb"RD[XA]\d\n|X\n\0\0\0[\x02\x03]": f"an R data file. Load it with pyreadr, and {_SAVE}",
    rb"x[\x01\x5e\x9c\xda]|ZF0x": f"compressed as joblib does it. Use joblib.load, and {_SAVE}",
    rb"\x28\xb5\x2f\xfd|\x04\x22\x4d\x18": "compressed with zstd or LZ4. Unpack it first",
    rb".{257}ustar|7z\xbc\xaf|Rar!": _ARCHIVE,
    rb"version https://git-lfs": "a Git LFS pointer, not the data. Fetch it with `git lfs pull`",
    rb"(?i:\s*<(!doctype|html))": (
        "a web page, not the data: the download stopped at a login or a warning. Download it again"
    ),
}
# A pickle of protocol 2 or later, or the start of a dict, a list or an object in an older one.
_PICKLE = re.compile(rb"\x80|\([dl]p|[}\]]q|c[\w.]+\n\w+\n[pq]")


def data_files(path: Path) -> list[Path]:
    """The file itself, or a folder's pickles with 2 before 10."""
    if not path.is_dir():
        return [path]
    with reading(path):
        # macOS leaves a `._01.pkl` beside each file in an archive.
        inside = [file for file in path.iterdir() if file.name[0] != "."]
    if not (files := [file for file in inside if file.suffix.lower() in _PICKLES]):
        raise InputError(f"{path} holds no .pkl file. {_advice_for_folder(inside)}.")
    return sorted(files, key=lambda file: natural_order(file.name))


def natural_order(name: str) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(_LARGEST_NUMBERED), name)


def _advice_for_folder(inside: list[Path]) -> str:
    suffixes = Counter(file.suffix.lower() for file in inside)
    if any(suffix in RECORDING_SUFFIXES for suffix in suffixes):
        return _EXTRACT
    if any(file.name in ("dataset_info.json", "dataset_dict.json") for file in inside):
        return f"It is a Hugging Face data set. Load it with datasets.load_from_disk, and {_SAVE}"
    for suffix in (".npy", ".pt", ".pth", ".h5", ".csd", ".mat"):
        if suffixes[suffix]:
            return f"It has {suffix} files. Load them, and save them as one .npz with numpy.savez"
    if suffixes[".npz"]:
        example = min(file for file in inside if file.suffix.lower() == ".npz")
        return f"Name one .npz that holds all the samples, such as {example}"
    return "Name an .npz or .pkl file, or a folder with one .pkl per sample"


def read_file(path: Path) -> tuple[Any, bool]:
    """What the file holds, and whether it is a pickle."""
    with reading(path), path.open("rb") as raw:
        head = raw.read(_HEAD)
        if head.startswith(b"PK"):
            _require_npz(path)
            return read_npz(path), False
        unpack = next((_UNPACK[mark] for mark in _UNPACK if head.startswith(mark)), None)
        try:
            with (unpack or open)(path, "rb") as file:
                if unpack:
                    _require_unpacked_size(path, file)
                return _read_plain(path, file)
        except lzma.LZMAError as error:
            raise OSError(error) from None


def _require_unpacked_size(path: Path, file: IO[bytes]) -> None:
    while file.read(1 << 20):
        require_size(path, file.tell())
    file.seek(0)


def _read_plain(path: Path, file: IO[bytes]) -> tuple[Any, bool]:
    head = file.read(_HEAD)
    file.seek(0)
    if head.startswith(b"\x93NUMPY"):
        try:
            return read_npy(file, str(path)), False
        except InputError:
            raise
        except (ValueError, MemoryError) as error:
            raise InputError(f"{path} is cut short ({error}). Copy or save it again.") from None
    if head.startswith(b"PK"):
        raise InputError(f"{path} is a compressed .npz or archive. Unpack it first.")
    for mark, what in _NOT_READ.items():
        if re.match(mark, head, re.DOTALL):
            raise InputError(f"{path} is {what}.")
    if _PICKLE.match(head):
        return unpickle(file, path, alone=True), True
    if path.suffix.lower() in RECORDING_SUFFIXES:
        raise InputError(f"{path} is a recording. {_EXTRACT}.")
    if b"\0" not in head or head.startswith((b"\xff\xfe", b"\xfe\xff")):
        raise InputError(f"{path} is {_TABLE}.")
    raise InputError(f"{path} is neither an .npz nor a pickle. Load it yourself, and {_SAVE}.")


def _require_npz(path: Path) -> None:
    """PyTorch's files and spreadsheets are zip archives too."""
    if not zipfile.is_zipfile(path):
        return
    with zipfile.ZipFile(path) as archive:
        names = archive.namelist()
    if any(name.endswith(".npy") for name in names):
        return
    if any(name.endswith("/data.pkl") for name in names) and any("/version" in n for n in names):
        raise InputError(f"{path} is {_TORCH}.")
    if "[Content_Types].xml" in names or "mimetype" in names:
        raise InputError(f"{path} is a spreadsheet. Save it as CSV, or {_SAVE}.")
    raise InputError(f"{path} is {_ARCHIVE if names else 'empty. Save some arrays in it'}.")
