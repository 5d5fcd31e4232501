"""Reading pickles of arrays and plain containers, without running anything else."""

import math
import pickle
from collections import OrderedDict, defaultdict
from pathlib import Path
from typing import IO, Any

import numpy as np

from counterprobe.errors import InputError


class _Dtype:
    """Stands in for `numpy.dtype`, whose own state can pass raw bytes off as objects."""

    def __init__(self, code: str, *_: object) -> None:
        self.real = np.dtype(code)
        if self.real.kind not in "biufSUO":
            raise InputError(
                f"holds an array of type {self.real.name}, and only real numbers and text are "
                "read. Convert it or leave it out, and save the file again."
            )

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.real = self.real.newbyteorder(state[1])


class _Array(np.ndarray[Any, Any]):
    def __setstate__(self, state: Any) -> None:
        version, shape, dtype, fortran, content = state
        if dtype.real.hasobject and len(content) != math.prod(shape):
            raise ValueError("an array's shape does not match its content")
        super().__setstate__((version, shape, dtype.real, fortran, content))


def _from_buffer(
    content: bytes, dtype: _Dtype, shape: tuple[int, ...], order: Any, axes: Any = None
) -> Any:
    flat = np.frombuffer(content, dtype.real)
    return flat.reshape(shape).transpose(axes) if axes else flat.reshape(shape, order=order)


def _scalar(dtype: _Dtype, content: bytes | str) -> Any:
    raw = content.encode("latin1") if isinstance(content, str) else content
    return np.frombuffer(raw, dtype.real)[0] if raw else ""


_ADMITTED: dict[tuple[str, str], Any] = {
    # Only ever an argument of _reconstruct. Called, it would build an array over any memory.
    ("numpy", "ndarray"): None,
    ("numpy", "dtype"): _Dtype,
    ("numpy.core.multiarray", "_reconstruct"): lambda *_: _Array((0,)),
    ("numpy.core.multiarray", "scalar"): _scalar,
    ("numpy.core.numeric", "_frombuffer"): _from_buffer,
    # Protocol 2 stores bytes as Latin-1 text.
    ("_codecs", "encode"): lambda text, _: text.encode("latin1"),
    ("builtins", "bytes"): lambda: b"",
    ("collections", "OrderedDict"): OrderedDict,
    ("collections", "defaultdict"): defaultdict,
    **{("builtins", kind.__name__): kind for kind in (dict, list, tuple, set, frozenset)},
}
_WAYS_OUT = {
    "torch": ", turn its PyTorch tensors into arrays with .numpy(),",
    "pandas": " with pandas.read_pickle, take each column with .to_numpy(),",
    "joblib": " with joblib.load",
    "numpy.ma": ", turn its masked arrays into plain ones with .filled(numpy.nan),",
    "scipy.sparse": ", turn its sparse matrices into arrays with .toarray(),",
}
_TRAILING = 1 << 12


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        key = module.replace("numpy._core", "numpy.core").replace("__builtin__", "builtins"), name
        if key not in _ADMITTED:
            way = next((way for start, way in _WAYS_OUT.items() if module.startswith(start)), "")
            raise InputError(
                f"holds {module}.{name}, and only NumPy arrays and plain containers are read, "
                "since anything else could run code. Nothing was run. If you trust the file, "
                f"load it yourself{way} and save its contents as an .npz with numpy.savez."
            )
        return _ADMITTED[key]


def unpickle(file: IO[bytes], place: str | Path, *, alone: bool = False) -> Any:
    """The contents of a pickle. Its arrays may be of a subclass: pass them to `np.asarray`.

    With `alone`, nothing but padding may follow it in the file.
    """
    try:
        # Python 2 wrote an array's bytes as text.
        content = _Unpickler(file, encoding="latin1").load()
        if alone and file.read(_TRAILING).strip(b"\0\x1a \t\r\n"):
            raise InputError(
                "goes on after its first pickle, as it does when pickle.dump is called several "
                "times. Load them all, and save them as one dict of splits."
            )
        return content
    except InputError as error:
        raise InputError(f"{place} {error}") from None
    except Exception as error:
        # A damaged pickle can fail with any exception at all.
        raise InputError(
            f"{place} is cut short or is not a pickle of arrays ({type(error).__name__}: {error}). "
            "Copy or save it again."
        ) from None
