"""What a study must provide in order to be run."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar

from counterprobe.errors import InputError
from counterprobe.runs.results import Skip
from counterprobe.runs.work import Work


def no_difference() -> Mapping[str, bool]:
    """Field metadata for a setting that is recorded but may change when a run is resumed.

    It suits whatever cannot change a result, and paths, whose content is digested instead.
    """
    return {"no_difference": True}


@dataclass(frozen=True)
class Job:
    """A study whose input has been read and checked, and whose model is not yet loaded."""

    total: int
    inputs: Mapping[str, str]
    """A digest or revision for each input. Resuming with another is refused."""
    compute: Callable[[Work], None]
    skips: Sequence[Skip] = ()
    recorded: Mapping[str, Any] = field(default_factory=dict)
    """Facts for the manifest, where the conclusion and the report can read them."""


@dataclass(frozen=True)
class Study(ABC):
    """The base of each study's frozen settings."""

    name: ClassVar[str]

    @abstractmethod
    def prepare(self) -> Job:
        """Read and check the whole input, raising `InputError` before any long work."""

    def _require_choice(self, setting: str, allowed: Sequence[str]) -> None:
        if (value := getattr(self, setting)) not in allowed:
            raise InputError(f"{setting} must be one of {', '.join(allowed)}, not {value!r}.")

    def _require_at_least(self, setting: str, least: float) -> None:
        if (value := getattr(self, setting)) is not None and not value >= least:
            raise InputError(f"{setting} must be at least {least}, not {value!r}.")


def binding_settings(study: Study) -> dict[str, Any]:
    """The settings that a resumed run must share, each with its default."""
    return {f.name: f.default for f in fields(study) if not f.metadata.get("no_difference")}
