"""What a probe is, and what the manifest stores of it."""

import re
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field, fields, is_dataclass
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from counterprobe.errors import InputError
from counterprobe.grounding.method.edits import Trial
from counterprobe.grounding.method.readout import OwnFunction, Readout
from counterprobe.grounding.method.readouts import READOUTS, readout_of
from counterprobe.grounding.method.runner import Signal
from counterprobe.grounding.method.sample import Sample
from counterprobe.grounding.tables import RESERVED_NAMES

NEEDS = {
    "label": {"label"},
    "boxes": {"boxes", "grid"},
    "pixels": {"boxes"},
    "answer": {"answer"},
    "donors": {"answer", "donors"},
    "choices": {"answer", "choices"},
}
"""What a probe can need, and what that takes of the records and the model."""


class Probe(Protocol):
    """Chooses what to compare. A runner runs it, and the readouts measure it.

    It may also have any other field of `Description`. A dataclass that is given as a class is
    made with the settings that its fields are named after, such as `window` and `controls`.
    """

    @property
    def name(self) -> str: ...
    @property
    def readouts(self) -> Sequence[str | OwnFunction]: ...
    def trials(self, sample: Sample, rng: np.random.Generator) -> Iterable[Trial]: ...


@dataclass(frozen=True)
class Description:
    """All that findings and reports know of a probe, so that they never import its code."""

    name: str
    readouts: Sequence[str]
    version: int | str = 1
    needs: Sequence[str] = ()
    """Of `NEEDS`. A record that lacks one is skipped."""
    wants: Sequence[str] = ()
    """Of `NEEDS` but the last two, for only some trials. `sample.has` says which are there."""
    works_without_boxes: bool = False
    """It `wants` boxes, but makes all its trials without them too, so their lack is no skip."""
    edits: Sequence[str] = ()
    """Those of `Ablate`, `Knockout` and so on that it uses, so that a model which does not offer
    them is refused at once, and not at the first sample."""
    stream: str = ""
    """Probes with the same `stream` draw the same controls. By default it is the name."""
    target: str = "the target"
    """What is done, as the subject of a sentence: `masking the label`."""
    control: str = "its controls"
    noun: str = "target"
    """For a figure's axis: `label`."""
    title: str = ""
    method: str = ""
    caveat: str = ""
    paths: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    """For each `path` in the trials' `at`: its `finding`, `title`, `target`, `control` and `route`.
    A path that is listed without a `finding` gets an estimate and no verdict. One that has
    `onward` edits every layer from its window's first on, and one that has `among` is corrected
    as one of so many tests. `above` and `negligible` say what follows from those verdicts."""
    repair: bool = False
    """Its target should give more right answers than its controls, and than the plain model."""
    surveys: bool = False
    """Whether a first stage calls its `survey(sample)` on every question and its `choose(surveyed)`
    on each half of the images. By default, whether it has these methods."""
    chooses_by_result: bool = True
    """Whether `choose` favours what did best, which ties the two halves' results together."""
    parameters: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, probe: Any) -> "Description":
        name = getattr(probe, "name", None)
        if not (isinstance(name, str) and callable(getattr(probe, "trials", None))):
            raise InputError(
                f"{type(probe).__name__} is not a probe. A probe has a name, readouts and a "
                "method trials(sample, rng); see docs/architecture.md."
            )
        is_taken = _is_users(probe) and name.lower() in RESERVED_NAMES
        if not re.fullmatch(r"[A-Za-z]\w{0,59}", name, re.ASCII) or is_taken:
            raise InputError(
                f"A probe cannot be called {name!r}. Its name becomes a file's, so use letters, "
                "digits and underscores, and not the name of one of the run's tables."
            )
        given = {f.name: getattr(probe, f.name) for f in fields(cls) if hasattr(probe, f.name)}
        for key in ("needs", "wants"):
            given[key] = sorted(_as_list(given.get(key, ())))
            known = [need for need in NEEDS if key == "needs" or need not in ("donors", "choices")]
            known += [] if _is_users(probe) else ["descriptions"]
            _require_among(name, key, given[key], known)
        given.setdefault("surveys", hasattr(probe, "survey"))
        if given["surveys"] and not callable(getattr(probe, "choose", None)):
            raise InputError(f"The probe {name} has a survey, so it needs choose(surveyed) too.")
        if given.get("repair"):
            given["needs"] = sorted({*given["needs"], "answer"})
        given["edits"] = [e.__name__ for e in _as_list(given.get("edits")) if isinstance(e, type)]
        readouts = _as_list(given.get("readouts", ()))
        named = [readout for readout in readouts if not callable(readout)]
        _require_among(name, "readouts", named if readouts else [None], list(READOUTS))
        given["readouts"] = names = [readout_of(readout).name for readout in readouts]
        if len(set(names)) < len(names):
            raise InputError(f"The probe {name} has two readouts of one name. Rename one.")
        if {"answer", "accuracy"} <= set(names):
            raise InputError(f"The probe {name} reads both answer and accuracy. Keep one.")
        if given.get("repair") and names[0] not in ("answer", "accuracy"):
            raise InputError(f'The probe {name} is a repair, so its first readout is "answer".')
        own = fields(probe) if is_dataclass(probe) else ()
        given["parameters"] = {f.name: getattr(probe, f.name) for f in own}
        # A parameter may be called `target`, `title` or `paths` without being wording.
        paths = given.get("paths")
        if not (isinstance(paths, Mapping) and all(isinstance(p, Mapping) for p in paths.values())):
            given["paths"] = {}
        texts = [f.name for f in fields(cls) if f.type is str]
        return cls(**{k: v for k, v in given.items() if k not in texts or isinstance(v, str)})

    @property
    def takes(self) -> set[str]:
        """What it needs of the records and the model."""
        if self.describes:
            return set(self.needs)
        return {part for need in self.needs for part in NEEDS[need]}

    @property
    def uses_boxes(self) -> bool:
        return not {"boxes", "pixels"}.isdisjoint([*self.needs, *self.wants])

    @property
    def describes(self) -> bool:
        """Whether it is put to requests for a description, in place of the questions."""
        return "descriptions" in self.needs

    @property
    def heading(self) -> str:
        return self.title or self.target[:1].upper() + self.target[1:]

    def finding(self, readout: str, path: str | None = None) -> str | None:
        """The first readout's finding has the probe's name, as in `words` and `words_answer`."""
        name = self.name if path is None else f"{self.name}_{path}"
        if path is not None and path in self.paths:
            name = self.paths[path].get("finding", "")
        if not name:
            return None
        return name if readout == self.readouts[0] else f"{name}_{readout}"


@dataclass(frozen=True, kw_only=True)
class ReadyProbe(Description):
    """A probe that has been checked, as a run holds it: its description, with its code."""

    code: Any

    @classmethod
    def of(cls, probe: Any) -> "ReadyProbe":
        return cls(**vars(Description.of(probe)), code=probe)

    @property
    def stored(self) -> dict[str, Any]:
        """For the manifest."""
        return {field.name: getattr(self, field.name) for field in fields(Description)}

    @property
    def is_users(self) -> bool:
        return _is_users(self.code)

    @cached_property
    def measures(self) -> list[Readout]:
        """Its `readouts` themselves."""
        return [readout_of(given) for given in _as_list(self.code.readouts)]

    @property
    def signals(self) -> set[Signal]:
        return {signal for readout in self.measures for signal in readout.signals}

    @property
    def watches(self) -> bool:
        return any(readout.watches for readout in self.measures)


def wish(probe: str, want: str) -> str:
    """The part of a probe that takes something which the probe only `wants`."""
    return f"{probe} {want}"


def _is_users(probe: Probe) -> bool:
    return not type(probe).__module__.startswith(f"{__package__}.")


def _as_list(value: Any) -> list[Any]:
    if isinstance(value, Set):
        return sorted(value, key=lambda item: getattr(item, "__name__", str(item)))
    return list(value) if isinstance(value, list | tuple) else [value]


def _require_among(probe: str, key: str, given: Sequence[Any], known: Sequence[str]) -> None:
    if wrong := [value for value in given if value not in known]:
        raise InputError(
            f"The {key} of the probe {probe} must be among {', '.join(known)}, not {wrong[0]!r}."
        )
