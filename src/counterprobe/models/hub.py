"""A model by Hub name or folder, with failures turned into mends."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import errors, hf_hub_download

from counterprobe.errors import InputError
from counterprobe.inputs.digests import weights_digest


@dataclass(frozen=True)
class ModelSource:
    """One exact version of a model."""

    name: str
    """What `from_pretrained` takes."""
    revision: str
    """The Hub commit, or a digest of the folder."""
    config: dict[str, Any]
    local: bool

    @property
    def pinned(self) -> dict[str, Any]:
        """Arguments that make `from_pretrained` load this version and run none of its code."""
        return {"trust_remote_code": False} | ({} if self.local else {"revision": self.revision})


def locate_model(model: str | Path) -> ModelSource:
    """Find a folder, `owner/name` or `owner/name@revision`, and read only its config."""
    name, folder = str(model), Path(model).expanduser()
    if folder.is_dir():
        path = folder / "config.json"
        if not path.is_file():
            raise InputError(f"{folder} has no config.json. Name the folder that holds the model.")
        return ModelSource(str(folder.resolve()), weights_digest(folder), _config(path), True)
    if folder.exists() or folder.is_absolute() or name.startswith("."):
        raise InputError(f"{name} is not a folder. Give a model's folder or its Hub name.")
    name, _, revision = name.partition("@")
    with loading_model(name):
        path = Path(hf_hub_download(name, "config.json", revision=revision or None))
    return ModelSource(name, path.parent.name, _config(path), False)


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


def _first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)[:300]
