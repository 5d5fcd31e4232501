"""Fingerprints that tell whether files and objects are still the same."""

import functools
import hashlib
import io
import math
import os
import site
import sys
import sysconfig
import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import fields, is_dataclass
from pathlib import Path
from types import (
    CodeType,
    FunctionType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, TypeVar

import cloudpickle
import numpy as np
import xxhash

from counterprobe.errors import RunError
from counterprobe.inputs.text import reading

UNKNOWN = "unknown"
"""The digest of what cannot be inspected. It equals no digest, not even itself."""
LEDGER = ".counterprobe-files.txt"
"""The list of what a command wrote in a folder."""

_MOST_ITEMS_SHOWN = 1000
_LOADED = (".safetensors", ".bin", ".json", ".jinja", ".model", ".pkl", ".npz")
_WITHOUT_EFFECT = (io.TextIOBase, TypeVar, type(threading.Lock()), type(threading.RLock()))
# Where code lies, and what Python and cloudpickle note beside it.
_INCIDENTAL = {
    "__builtins__", "__cached__", "__file__", "__firstlineno__", "__loader__", "__path__",
    "__slotnames__", "__spec__", "__warningregistry__", "_cloudpickle_submodules",
}  # fmt: skip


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
    with reading(path), path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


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
        return _Hasher().digest(value)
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


def _users_module(value: object) -> ModuleType | None:
    """The module that `value` is, or that defines it, unless that is an installed library."""
    if isinstance(value, FunctionType | type):
        value = sys.modules.get(value.__module__)
    if not isinstance(value, ModuleType):
        return None
    file = vars(value).get("__file__")
    is_own = isinstance(file, str) and not file.startswith(library_folders())
    return value if is_own or value.__name__ == "__main__" else None


class _Hasher(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles into a hash, without what differs between two processes that hold equal objects."""

    def __init__(self) -> None:
        self._hash, self._texts, self._has_code = xxhash.xxh3_128(), set[str](), False
        super().__init__(SimpleNamespace(write=self._hash.update), protocol=5)

    def digest(self, value: object) -> str:
        self.dump(value)
        if self._has_code or callable(value):
            self.dump([content_digest(Path(t)) for t in sorted(filter(_names_a_file, self._texts))])
        return self._hash.hexdigest()

    def persistent_id(self, value: Any) -> Any:
        """A stand-in for plain data, since a pickle would tell a shared value from an equal one."""
        kind = type(value)
        if kind is str:
            self._texts.add(value)
            return sys.intern(value)
        if kind in (list, tuple):
            return list(value)
        if kind is dict:
            return {key: item for key, item in value.items() if key not in _INCIDENTAL}
        if kind in (set, frozenset):
            return sorted(_Hasher().digest(item) for item in value)
        if kind is bytes:
            return xxhash.xxh3_128_intdigest(value)
        if kind is CodeType:
            return value.replace(co_filename="", co_firstlineno=1, co_linetable=b"")
        if isinstance(value, np.generic):
            return [value.item()]
        if isinstance(value, np.ndarray) and not isinstance(value, np.ma.MaskedArray):
            flat = np.ascontiguousarray(value).reshape(-1)
            if value.dtype.hasobject:
                return [value.shape, flat.tolist()]
            return [
                value.shape,
                str(value.dtype),
                xxhash.xxh3_128_intdigest(flat.view(np.uint8).data),
            ]
        return None

    def reducer_override(self, value: Any) -> Any:
        self._has_code |= (own := _users_module(value)) is not None
        if (parts := _parts(value)) is not None:
            # As a state, which may lead back to its owner.
            return str, (), list(parts)
        # Of a module that can be imported, cloudpickle would store only the names.
        by_name = own and own.__name__ not in cloudpickle.list_registry_pickle_by_value()
        with ExitStack() as stack:
            if by_name:
                cloudpickle.register_pickle_by_value(own)
                stack.callback(cloudpickle.unregister_pickle_by_value, own)
            reduced = super().reducer_override(value)
        if isinstance(value, type) and reduced is not NotImplemented:
            # Its arguments hold a random id.
            return str, (value.__name__, value.__bases__), *reduced[2:3]
        return reduced


def _parts(value: Any) -> Iterable[Any] | None:
    """What counts in an object that cannot be pickled, or whose pickle holds more than that."""
    torch = sys.modules.get("torch")
    if isinstance(value, Path):
        return [content_digest(value) if _names_a_file(value) else str(value)]
    if isinstance(value, ModuleType):
        return [vars(value) if _users_module(value) else value.__name__]
    if isinstance(value, weakref.ref):
        return [value()]
    if isinstance(value, functools._lru_cache_wrapper):
        return [value.__wrapped__]
    if isinstance(value, _WITHOUT_EFFECT) or (torch and isinstance(value, torch.device)):
        return []
    if torch and isinstance(value, torch.Tensor):
        return _tensor(value)
    if torch and isinstance(value, torch.nn.Module):
        return _torch_module(value)
    if type(value).__module__.startswith("transformers.") and hasattr(value, "to_diff_dict"):
        told = value.to_json_string(use_diff=False).splitlines()
        return [line for line in told if "_name_or_path" not in line and "s_version" not in line]
    return None


def _names_a_file(text: str | Path) -> bool:
    return bool(os.path.splitext(text)[1]) and os.path.isfile(text)  # noqa: PTH113, PTH122


def _tensor(tensor: Any) -> Iterator[Any]:
    yield str(tensor.dtype), tuple(tensor.shape)
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    # In pieces, so that a model on a GPU never needs its size in host memory.
    for piece in tensor.detach().to_dense().contiguous().view(-1).split(1 << 24):
        if piece.numel():
            yield xxhash.xxh3_128_intdigest(
                piece.cpu().view(sys.modules["torch"].uint8).numpy().data
            )


def _torch_module(module: Any) -> Iterator[Any]:
    torch, state = sys.modules["torch"], dict(vars(module))
    if isinstance(module, torch.jit.ScriptModule):
        yield from (str(getattr(module, "code", "")), dict(module.state_dict()), module.training)
        return
    yield type(module), dict(module._modules)
    offloaded = getattr(state.pop("_hf_hook", None), "weights_map", None) or {}
    for name, tensor in (*module._parameters.items(), *module._buffers.items()):
        if tensor is not None:
            yield name, *_tensor(offloaded[name] if tensor.is_meta else tensor)
    # Libraries add hooks of their own on first use, and number them anew in each process.
    hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
    yield [hook for hook in hooks if not _is_library_function(hook)]
    if "_old_forward" in state:
        del state["_old_forward"], state["forward"]
    own = state.keys() - {*vars(torch.nn.Module()), "_flat_weight_refs"} | {"training"}
    if type(module).__module__.startswith(("transformers.", "peft.")):
        # Beside their config and their numbers, these hold caches that every pass rewrites.
        plain = {n for n in own if isinstance(state[n], str | int | float) and n[0] != "_"}
        own &= plain - {"name_or_path"} | {
            "config",
            "forward",
            "scaling",
            "_active_adapter",
            "_disable_adapters",
        }
    yield [(name, state[name]) for name in sorted(own)]


def _is_library_function(value: object) -> bool:
    return isinstance(value, FunctionType) and value.__code__.co_filename.startswith(
        library_folders()
    )
