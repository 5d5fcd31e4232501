"""A model by Hub name or folder, with messages that say what to do when it cannot be had."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from huggingface_hub import constants, errors, hf_hub_download, try_to_load_from_cache

from counterprobe.errors import InputError
from counterprobe.inputs.digests import content_digest
from counterprobe.models.overriding import overriding

_CONFIG, _ADAPTER_CONFIG = "config.json", "adapter_config.json"
_WEIGHTS = re.compile(r"(pytorch_)?model.*\.(safetensors|bin)")
_WEIGHT_FILES = [
    f"{stem}{index}"
    for stem in ("model.safetensors", "pytorch_model.bin", "adapter_model.safetensors")
    for index in ("", ".index.json")
]
_KERNELS = "USE_HUB_KERNELS"


@dataclass(frozen=True)
class ModelSource:
    """One exact version of a model."""

    name: str
    """What `from_pretrained` takes."""
    revision: str
    """The Hub commit, and nothing for a folder."""
    config: dict[str, Any]
    local: bool
    adapter: bool = False
    """Whether it holds a PEFT adapter."""
    base: "ModelSource | None" = None
    """The model under an adapter or a projector, unless its weights are in the same folder."""

    @cached_property
    def identity(self) -> str:
        """Changes with any byte of the model, of its base or of its separate vision tower."""
        parts = [content_digest(Path(self.name)) if self.local else self.revision]
        if self.base is not None:
            parts.append(self.base.identity)
        if (tower := self.config.get("mm_vision_tower")) and Path(tower).is_dir():
            parts.append(content_digest(Path(tower)))
        return "+".join(parts)

    @property
    def pinned(self) -> dict[str, Any]:
        """Arguments that make `from_pretrained` load this version and run none of its code."""
        return {"trust_remote_code": False} | ({} if self.local else {"revision": self.revision})

    def has(self, file: str) -> bool:
        if self.local:
            return Path(self.name, file).is_file()
        return _fetch(self.name, file, self.revision) is not None


def locate_model(model: str | Path, base_model: str | Path | None = None) -> ModelSource:
    """Find a folder, `owner/name` or `owner/name@revision`, and read only its config.

    An adapter lies over `base_model`, or else over the weights beside it or the model it names.
    """
    source, folder = _find(model)
    base = None if base_model is None else _find(base_model)[0]
    if source.adapter:
        weights = (path for path in folder.iterdir() if _WEIGHTS.fullmatch(path.name))
        if base is None and not (source.local and source.config and any(weights)):
            base = _named_base(source.name, _config(folder / _ADAPTER_CONFIG))
        # LLaVA's original format is merged without peft.
        if "mm_vision_tower" not in source.config and not find_spec("peft"):
            raise InputError(
                f"{source.name} holds a PEFT adapter, which needs peft. In the counterprobe "
                'checkout, run pip install ".[adapters]".'
            )
    if base is not None and base.adapter:
        raise InputError(
            f"{base.name} holds an adapter too. Merge it into its own base with peft, and give "
            "the result as --base-model."
        )
    return replace(source, config=source.config or (base.config if base else {}), base=base)


def _find(model: str | Path) -> tuple[ModelSource, Path]:
    """The model without any base, and the folder of its configs."""
    name, folder = str(model), Path(model).expanduser()
    if local := folder.is_dir():
        if not any((folder / file).is_file() for file in (_CONFIG, _ADAPTER_CONFIG)):
            raise InputError(f"{folder} has no config.json. Name the folder that holds the model.")
        name, revision = str(folder.resolve()), ""
    elif folder.exists() or folder.is_absolute() or name.startswith("."):
        raise InputError(f"{name} is not a folder. Give a model's folder or its Hub name.")
    else:
        name, _, revision = name.partition("@")
        with loading_model(name):
            folder = _fetch_configs(name, _whole_commit(name, revision))
        revision = folder.name
    config = _config(folder / _CONFIG) if (folder / _CONFIG).is_file() else {}
    return ModelSource(name, revision, config, local, (folder / _ADAPTER_CONFIG).is_file()), folder


def _named_base(name: str, adapter: dict[str, Any]) -> ModelSource:
    remedy = "Name the model under it with --base-model."
    base = adapter.get("base_model_name_or_path")
    if not base or name in (base, str(Path(base).resolve())):
        raise InputError(f"{name} is an adapter that names no base model. {remedy}")
    pinned = adapter.get("revision") and not Path(base).is_dir()
    try:
        return _find(f"{base}@{adapter['revision']}" if pinned else base)[0]
    except InputError as error:
        raise InputError(f"{name} is an adapter for {base}. {error} {remedy}") from None


def _whole_commit(name: str, revision: str) -> str | None:
    """Reports print a commit's first characters, which the Hub can resolve but its cache cannot."""
    if re.fullmatch("[0-9a-f]{7,39}", revision):
        snapshots = Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}", "snapshots")
        if len(found := list(snapshots.glob(f"{revision}*"))) == 1:
            return found[0].name
    return revision or None


def _fetch_configs(name: str, revision: str | None) -> Path:
    """The cache's folder for one commit, with the model's config, its adapter's, or both."""
    folder = None
    for file in (_CONFIG, _ADAPTER_CONFIG):
        if path := _fetch(name, file, revision):
            folder, revision = path.parent, path.parent.name
    if folder is None:
        raise InputError(
            f"{name} is neither a folder here nor a model with a config.json on the Hugging Face "
            "Hub. Check the spelling (owner/name)."
        )
    return folder


def _fetch(name: str, file: str, revision: str | None) -> Path | None:
    """`None` only if the repository is known to lack the file. An outage says nothing of that."""
    try:
        return Path(hf_hub_download(name, file, revision=revision))
    except errors.RemoteEntryNotFoundError:
        return None
    except errors.LocalEntryNotFoundError as error:
        # A mirror's 404 lacks the header by which the Hub's client knows a missing file.
        if _status(error.__cause__) == 404:
            return None
        cached = partial(try_to_load_from_cache, name, revision=revision)
        # Whatever fetched the weights fetched the configs first.
        signs = (*_WEIGHT_FILES, *([_CONFIG, _ADAPTER_CONFIG] if constants.HF_HUB_OFFLINE else []))
        if cached(file) is not None or any(isinstance(cached(sign), str) for sign in signs):
            return None
        raise


def allows_hub_kernels() -> bool:
    return os.environ.get(_KERNELS, "").upper() in ("1", "ON", "YES", "TRUE")


@contextmanager
def without_hub_kernels() -> Iterator[None]:
    """Quantised layers download code and run it, as they load or when they are first called."""

    def refuse(name: str, *_: Any, **__: Any) -> None:
        raise FileNotFoundError(f"{name} is code from the Hub. Set {_KERNELS}=YES to allow it")

    with ExitStack() as stack:
        if _KERNELS not in os.environ:
            os.environ[_KERNELS] = "NO"
            stack.callback(os.environ.pop, _KERNELS)
        # bitsandbytes does not heed transformers' switch.
        if not allows_hub_kernels() and find_spec("kernels"):
            stack.enter_context(overriding(import_module("kernels"), "get_kernel", refuse))
        yield


@contextmanager
def loading_model(name: str) -> Iterator[None]:
    """Turn a failure to fetch or read the model `name` into an `InputError`."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        message = _explain(name, error)
        if message is None:
            raise
        raise InputError(message) from error


def require_all_weights(name: str, missing: Iterable[str]) -> None:
    """transformers leaves missing weights random and raises nothing."""
    if names := sorted(missing):
        raise InputError(
            f"{name} lacks {len(names)} of the model's weights, such as {names[0]}, so they "
            "would be random. Use a complete checkpoint."
        )


def _config(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise InputError(f"{path} is not a model's config ({error}). Fetch it again.") from None


def _explain(name: str, error: BaseException) -> str | None:
    # transformers wraps the Hub's errors in an OSError, so the cause may be some way down.
    causes = [error]
    while causes[-1].__cause__ is not None:
        causes.append(causes[-1].__cause__)

    def caused_by(*kinds: type[BaseException]) -> bool:
        return any(isinstance(cause, kinds) for cause in causes)

    if caused_by(errors.GatedRepoError):
        return (
            f"{name} is gated. Accept its terms at https://huggingface.co/{name}, run "
            "`hf auth login`, and repeat the command."
        )
    if status := next((code for code in map(_status, causes) if code == 429 or code >= 500), None):
        return (
            f"The Hugging Face Hub cannot serve {name} just now (HTTP {status}). Try again later, "
            "or set HF_HUB_OFFLINE=1 if the model is in the local cache."
        )
    if caused_by(errors.HfHubHTTPError, errors.HFValidationError):
        return (
            f"{name} is neither a folder here nor a model that the Hugging Face Hub would serve "
            f"({_first_line(causes[-1])}). Check the spelling (owner/name); for a private model "
            "run `hf auth login`."
        )
    if caused_by(errors.LocalEntryNotFoundError, errors.OfflineModeIsEnabled, ConnectionError):
        return (
            f"{name} is not in the local cache, and the Hugging Face Hub cannot be reached. "
            f"Connect to the network, or run `hf download {name} --local-dir FOLDER` elsewhere "
            "and give that folder."
        )
    if isinstance(error, ImportError):
        return f"{name} needs a package that is not installed: {_first_line(error)}"
    if "ignore_mismatched_sizes" in str(error):
        return f"{name} has weights of other shapes than its config.json says. Fetch it again."
    if isinstance(error, OSError | ValueError) or type(error).__name__ == "SafetensorError":
        return f"{name} cannot be loaded: {_first_line(error)} Check that its files are complete."
    return None


def _status(error: BaseException | None) -> int:
    return getattr(getattr(error, "response", None), "status_code", 0)


def _first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)[:300]
