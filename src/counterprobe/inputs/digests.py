"""Fingerprints that tell whether files and objects are still the same."""

import functools
import hashlib
import io
import logging
import math
import os
import site
import sys
import sysconfig
import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping, Set
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from enum import Enum
from pathlib import Path
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import xxhash

from counterprobe.errors import RunError
from counterprobe.inputs.text import reading

UNKNOWN = "unknown"
"""The digest of what cannot be inspected. It equals no digest, not even itself."""
LEDGER = ".counterprobe-files.txt"
"""The list of what a command wrote in a folder."""

_BLOCK = 1 << 16
_MOST_ITEMS_SHOWN = 1000
_LOADED = (".safetensors", ".bin", ".json", ".jinja", ".model", ".pkl", ".npz")
_LOCKS = (type(threading.Lock()), type(threading.RLock()))


_stamps: dict[Path, tuple[int, ...]] = {}
"""How each file stood when its digest was last taken."""


def require_unchanged(*paths: Path) -> None:
    """Stop if a file was written to since its digest was taken, even if it was then restored."""
    for path in paths:
        # A log may grow beside a model's files.
        inner = (file for file in path.iterdir() if file.suffix in _LOADED)
        for file in inner if path.is_dir() else [path]:
            _require_stamp(file, _stamps.setdefault(file.absolute(), _stamp(file)))


@contextmanager
def unchanged(paths: Iterable[str]) -> Iterator[None]:
    """Stop if one of these files is written to between being read and having its digest taken."""
    before = {path: _stamp(path) for path in map(Path, paths) if path.is_file()}
    yield
    for path, stamp in before.items():
        _require_stamp(path, stamp)


def _require_stamp(path: Path, stamp: tuple[int, ...]) -> None:
    if _stamp(path) != stamp:
        raise RunError(
            f"{path} has changed during the run, and nothing computed from it since is stored. "
            "Restore it and repeat the command, or choose another --out. Finished work is kept."
        )


def _stamp(path: Path) -> tuple[int, ...]:
    try:
        status = path.stat()
    except OSError:
        return ()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def file_digest(path: Path) -> str:
    """The SHA-256 of a data file, by which `compare` and a checkpoint know it again."""
    _stamps[path.absolute()] = _stamp(path)
    with reading(path), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def content_digest(path: Path) -> str:
    """Every byte of a file, or of a folder and its subfolders, about as fast as they are read.

    Hidden files, Markdown, Python's caches and run folders inside the folder are left out.
    """
    if path.is_dir():
        return files_digest({f.relative_to(path).as_posix(): f for f in _files_in(path, set())})
    _stamps[path.absolute()] = _stamp(path)
    digest = xxhash.xxh3_128()
    with reading(path), path.open("rb", buffering=0) as file:
        while block := file.read(4 * _BLOCK):
            digest.update(block)
    return digest.hexdigest()


def files_digest(files: Mapping[str, Path | None]) -> str:
    """The contents of side files, each under a name that stays when the files are moved.

    A file that is absent counts too, so that adding it later is a change.
    """
    digest = xxhash.xxh3_128()
    for name, path in sorted(files.items()):
        content = content_digest(path) if path is not None and path.exists() else None
        digest.update(ascii((name, content)).encode())
    return digest.hexdigest()


def object_digest(value: object) -> str:
    """All that an object's behaviour can depend on, or `UNKNOWN` where a part of it is opaque.

    That is the values of arrays, tables and containers; a torch module's weights, buffers and
    config, wherever they lie; and of the user's own functions and classes their code, defaults,
    closures, attributes, the globals that they name, and the files whose paths those hold. Code
    in installed libraries counts by its name. Take the digest before calling the object.
    """
    try:
        return _Inspection().digest([value])
    except Exception:
        return UNKNOWN


def as_json(value: Any, *, short: bool = False) -> Any:
    """`value` in JSON's own types. JSON has no infinity or NaN, so those become null.

    Any other object becomes its name. With `short`, so do arrays, records and long lists, with
    their size: a setting may hold the user's data, which a manifest must not.
    """
    if short and (description := _instead_of_content(value)):
        return description
    if is_dataclass(value) and not isinstance(value, type):
        return {f.name: as_json(getattr(value, f.name, None), short=short) for f in fields(value)}
    if isinstance(value, np.generic | np.ndarray):
        return as_json(value.tolist())
    if isinstance(value, Mapping):
        return {str(key): as_json(item, short=short) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(item, short=short) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    # A callable's repr holds its address, which would differ at every resume.
    return getattr(value, "__qualname__", type(value).__qualname__)


def is_plain(value: object) -> bool:
    """Whether `as_json(value, short=True)` says all that there is to say."""
    if _instead_of_content(value):
        return False
    if isinstance(value, Mapping):
        return all(map(is_plain, value.values()))
    if isinstance(value, list | tuple):
        return all(map(is_plain, value))
    if isinstance(value, float | np.floating):
        return math.isfinite(value)
    return value is None or isinstance(value, str | int | np.generic | os.PathLike)


def _instead_of_content(value: Any) -> str | None:
    name = type(value).__name__
    if isinstance(shape := getattr(value, "shape", None), tuple) and shape:
        few_numbers = isinstance(value, np.ndarray) and len(shape) == 1 and shape[0] <= 32
        return None if few_numbers else f"{name} of {' × '.join(map(str, shape))}"
    if isinstance(value, list | tuple | Mapping):
        records = not isinstance(value, Mapping) and any(isinstance(v, Mapping) for v in value[:1])
        if records or len(value) > _MOST_ITEMS_SHOWN:
            return f"{name} of {len(value):,}"
    return None


def _files_in(folder: Path, above: set[Path]) -> Iterator[Path]:
    if (real := folder.resolve()) in above:
        return
    with reading(folder):
        paths = [p for p in folder.iterdir() if p.name[0] != "." and p.name != "__pycache__"]
    for path in paths:
        if path.is_file() and path.suffix != ".md":
            yield path
        elif path.is_dir() and not ((path / LEDGER).exists() and (path / "manifest.json").exists()):
            yield from _files_in(path, above | {real})


@functools.cache
def library_folders() -> tuple[str, ...]:
    """Where code lies that is not the user's own."""
    found = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    found += [path for path in sys.path if path.endswith(("site-packages", "dist-packages"))]
    return tuple(f"{Path(path)}{os.sep}" for path in (*found, str(Path(__file__).parents[1])))


def _is_library(value: type | ModuleType | FunctionType) -> bool:
    if isinstance(value, FunctionType):
        return value.__code__.co_filename.startswith((*library_folders(), "<frozen"))
    module = value if isinstance(value, ModuleType) else sys.modules.get(value.__module__)
    if module is None or module.__name__ == "__main__":
        return False
    file = vars(module).get("__file__")
    return not isinstance(file, str) or file.startswith(library_folders())


class _Inspection:
    """One walk through an object. Equal objects get equal digests in every process."""

    def __init__(self) -> None:
        # Each object is held, so that its id cannot pass to another.
        self._seen: dict[int, tuple[object, str]] = {}
        self._depth = 0
        self._in_users_code = False

    def digest(self, value: Any) -> str:
        if isinstance(value, np.generic):
            value = value.item()
        if value is None or type(value) in (bool, int, float, complex):
            return repr(value)
        if type(value) is str and not (self._in_users_code and _names_a_file(value)):
            return ascii(value)
        if id(value) not in self._seen:
            self._seen[id(value)] = value, f"cycle at {self._depth}"
            self._depth += 1
            outside = self._in_users_code
            self._in_users_code = outside or callable(value)
            digest = xxhash.xxh3_128()
            for part in self._parts(value):
                digest.update(part if isinstance(part, memoryview) else self.digest(part).encode())
                digest.update(b"\0")
            self._in_users_code = outside
            self._depth -= 1
            self._seen[id(value)] = value, digest.hexdigest()
        return self._seen[id(value)][1]

    def _parts(self, value: Any) -> Iterable[Any]:
        torch, pandas = sys.modules.get("torch"), sys.modules.get("pandas")
        if type(value) is str or isinstance(value, Path):
            return [content_digest(Path(value))] if _names_a_file(value) else [ascii(str(value))]
        if isinstance(value, bytes | bytearray):
            return ["bytes", memoryview(value)]
        if type(value) in (list, tuple):
            return ["sequence", *value]
        if type(value) is dict:
            return ["mapping", *value, *value.values()]
        if isinstance(value, Set):
            return ["set", *sorted(map(self.digest, value))]
        if isinstance(value, np.ndarray):
            return _array(value)
        if torch and isinstance(value, torch.Tensor):
            return _tensor(value)
        if torch and isinstance(value, torch.nn.Module):
            return _torch_module(value)
        if torch and isinstance(value, torch.device):
            return ["device"]
        if pandas and isinstance(value, pandas.DataFrame | pandas.Series):
            frame = pandas.DataFrame(value)
            return [list(frame), frame.index.to_numpy(), *(c.to_numpy() for _, c in frame.items())]
        if isinstance(value, FunctionType | MethodType | CodeType | type | ModuleType | property):
            return _code(value)
        if isinstance(value, (logging.Logger, io.TextIOBase, *_LOCKS)):
            return [type(value).__name__]
        return _instance(value)


def _names_a_file(text: str | Path) -> bool:
    return bool(os.path.splitext(text)[1]) and os.path.isfile(text)  # noqa: PTH113, PTH122


def _array(array: Any) -> Iterator[Any]:
    yield array.shape
    if isinstance(array, np.ma.MaskedArray):
        yield np.ma.getmaskarray(array)
    if array.dtype.hasobject:
        yield from array.ravel().tolist()
    else:
        yield str(array.dtype)
        yield np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def _tensor(tensor: Any) -> Iterator[Any]:
    torch = sys.modules["torch"]
    yield str(tensor.dtype), tuple(tensor.shape)
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    # In pieces, so that a model on a GPU never needs its size in host memory.
    for piece in tensor.detach().to_dense().contiguous().view(-1).split(1 << 24):
        yield piece.cpu().view(torch.uint8).numpy().data if piece.numel() else None


def _torch_module(module: Any) -> Iterator[Any]:
    torch, state = sys.modules["torch"], dict(vars(module))
    yield type(module)
    if isinstance(module, torch.jit.ScriptModule):
        yield from (str(getattr(module, "code", "")), dict(module.state_dict()), module.training)
        return
    offloaded = getattr(state.pop("_hf_hook", None), "weights_map", None) or {}
    for name, tensor in (*module._parameters.items(), *module._buffers.items()):
        yield name
        yield from (
            _tensor(offloaded[name] if tensor.is_meta else tensor) if tensor is not None else ()
        )
    yield dict(module._modules)
    # Libraries add hooks of their own on first use, and number them anew in each process.
    hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
    yield [hook for hook in hooks if not (isinstance(hook, FunctionType) and _is_library(hook))]
    if "_old_forward" in state:
        del state["_old_forward"], state["forward"]
    own = {name: state[name] for name in state.keys() - _bookkeeping_of_modules()}
    if type(module).__module__.startswith(("transformers.", "peft.")):
        # Beside their config and their numbers, these hold caches that every pass rewrites.
        kept = (str, int, float)
        own = {
            name: value
            for name, value in own.items()
            if name in ("config", "forward", "scaling", "_active_adapter", "_disable_adapters")
            or (isinstance(value, kept) and name[0] != "_" and name != "name_or_path")
        }
    yield from sorted(own.items())


@functools.cache
def _bookkeeping_of_modules() -> set[str]:
    return {*vars(sys.modules["torch"].nn.Module()), "_flat_weight_refs"} - {"training"}


def _code(value: Any) -> Iterator[Any]:
    if isinstance(value, MethodType):
        yield from (value.__func__, value.__self__)
    elif isinstance(value, property):
        yield value.fget
    elif isinstance(value, CodeType):
        yield from (value.co_code, value.co_consts, value.co_names, value.co_exceptiontable)
    elif isinstance(value, ModuleType):
        file = vars(value).get("__file__")
        yield value.__name__ if _is_library(value) or not file else Path(file)
    elif isinstance(value, FunctionType):
        # Even a library's function may wrap one of the user's.
        yield [cell.cell_contents for cell in value.__closure__ or ()]
        if _is_library(value):
            yield from (value.__module__, value.__qualname__)
        else:
            yield from (value.__code__, value.__defaults__, value.__kwdefaults__, vars(value))
            yield from _globals_named(value.__globals__, sorted(_names_in(value.__code__)), set())
    elif _is_library(value):
        # Not the module, which a release may move.
        yield value.__qualname__
    else:
        yield from _members(value)
        yield from (value.__name__, value.__bases__)


def _members(kind: type) -> Iterator[Any]:
    """What the user wrote in a class, without what Python, `abc` and `dataclasses` add."""
    for name, found in vars(kind).items():
        member = found.__func__ if isinstance(found, staticmethod | classmethod) else found
        member = member.func if isinstance(member, functools.cached_property) else member
        if name.startswith(("__", "_abc_")):
            if isinstance(member, FunctionType) and not _is_library(member):
                yield name, member
        elif type(member).__name__ not in ("member_descriptor", "_tuplegetter"):
            yield name, member


def _names_in(code: CodeType) -> set[str]:
    inner = (_names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*inner)


def _globals_named(scope: dict[str, Any], names: list[str], above: set[int]) -> Iterator[Any]:
    for name in names:
        if name in scope and name != "__file__":
            yield name, (found := scope[name])
            if isinstance(found, ModuleType) and not _is_library(found) and id(found) not in above:
                yield from _globals_named(vars(found), names, above | {id(found)})


def _instance(value: Any) -> Iterator[Any]:
    kind = type(value)
    if isinstance(value, Enum):
        yield from (kind.__name__, value.name, value.value)
    elif isinstance(value, weakref.ref):
        yield value()
    elif isinstance(value, BuiltinFunctionType):
        yield from (value.__qualname__, value.__self__)
    elif is_dataclass(value) and kind.__module__.startswith("counterprobe."):
        # A field that a later release adds stands at its default.
        given = ((f.name, getattr(value, f.name), f.default) for f in fields(value))
        yield kind, [(n, v) for n, v, default in given if not (is_plain(v) and v == default)]
    elif kind.__module__.startswith("transformers.") and hasattr(value, "to_diff_dict"):
        told = value.to_json_string(use_diff=False).splitlines()
        yield [line for line in told if "_name_or_path" not in line and "s_version" not in line]
    elif kind.__module__.startswith("PIL.") and hasattr(value, "tobytes"):
        yield from (
            value.mode,
            value.size,
            value.getpalette(),
            dict(value.getexif()),
            value.tobytes(),
        )
    elif isinstance(reduced := value.__reduce_ex__(4), str):
        yield from (reduced, getattr(value, "__wrapped__", None))
    else:
        # What pickle would store. It raises for an object that keeps its state to itself.
        yield from (kind, *reduced[:3], *(list(items or ()) for items in reduced[3:5]))
