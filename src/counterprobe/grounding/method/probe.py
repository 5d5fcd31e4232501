"""What a probe is, what the manifest stores of it, and how its trials are checked."""

import re
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any, Protocol

import numpy as np

from counterprobe.errors import InputError
from counterprobe.grounding.data.unusable import Unusable
from counterprobe.grounding.method.edits import Patch, Trial, Variant
from counterprobe.grounding.method.readouts import READOUTS, OwnFunction, Readout, readout_of
from counterprobe.grounding.method.sample import Sample
from counterprobe.grounding.settings import MOST_CONTROLS
from counterprobe.grounding.tables import RESERVED_NAMES, WINDOW
from counterprobe.inputs.user_code import describe_failure

NEEDS = {
    "label": {"label"},
    "boxes": {"boxes", "grid"},
    "pixels": {"boxes"},
    "answer": {"answer"},
    "donors": {"answer", "donors"},
    "choices": {"answer", "choices"},
}
"""What a probe can need, and what that takes of the records and the model."""
MOST_VARIANTS = 100_000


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
        is_taken = is_users(probe) and name.lower() in RESERVED_NAMES
        if not re.fullmatch(r"[A-Za-z]\w{0,59}", name, re.ASCII) or is_taken:
            raise InputError(
                f"A probe cannot be called {name!r}. Its name becomes a file's, so use letters, "
                "digits and underscores, and not the name of one of the run's tables."
            )
        given = {f.name: getattr(probe, f.name) for f in fields(cls) if hasattr(probe, f.name)}
        for key in ("needs", "wants"):
            given[key] = sorted(_as_list(given.get(key, ())))
            known = [need for need in NEEDS if key == "needs" or need not in ("donors", "choices")]
            known += [] if is_users(probe) else ["descriptions"]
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
        given["readouts"] = names = [readout.name for readout in readouts_of(probe)]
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
    def describes(self) -> bool:
        """Whether it is put to requests for a description, in place of the questions."""
        return "descriptions" in self.needs

    @property
    def heading(self) -> str:
        return self.title or self.target[:1].upper() + self.target[1:]

    def finding(self, readout: str, path: str | None = None) -> str | None:
        """The first readout's finding has the probe's name, as in `words` and `words_answer`."""
        name = self.name if path is None else f"{self.name}_{path}"
        if (
            path is not None
            and path in self.paths
            and not (name := self.paths[path].get("finding", ""))
        ):
            return None
        return name if readout == self.readouts[0] else f"{name}_{readout}"


def is_users(probe: Probe) -> bool:
    return not type(probe).__module__.startswith(f"{__package__}.")


def wish(probe: str, want: str) -> str:
    """The part of a probe that takes something which the probe only `wants`."""
    return f"{probe} {want}"


def readouts_of(probe: Probe) -> list[Readout]:
    return [readout_of(given) for given in _as_list(probe.readouts)]


def checked_trials(
    probe: Probe, sample: Sample, rng: np.random.Generator, place: str
) -> list[Trial]:
    """The probe's trials for this sample. A mistake in them is an `InputError` that names both."""
    trials: list[Trial] = []
    count, watches = 0, any(readout.watches for readout in readouts_of(probe))
    try:
        for trial in probe.trials(sample, rng) or ():
            trials.append(trial)
            if problem := _problem(trial, sample, watches):
                raise failure(probe.name, sample.number, place, problem)
            if (count := count + len(trial.variants)) > MOST_VARIANTS:
                problem = f"asks for more than the limit of {MOST_VARIANTS:,} variants."
                raise failure(probe.name, sample.number, place, problem)
    except (Unusable, InputError):
        raise
    # The user's code can fail in any way.
    except Exception as error:
        problem = f"raised {describe_failure(error)}"
        raise failure(probe.name, sample.number, place, problem) from error
    if not trials and not sample.skipped:
        problem = "yields no trial. To skip a sample, raise Unusable(reason, detail)."
        raise failure(probe.name, sample.number, place, problem)
    return trials


def failure(probe: str, sample: int, place: str, problem: str) -> InputError:
    return InputError(
        f"On sample {sample} ({place}) the probe {probe} {problem} Finished samples are kept."
    )


def _problem(trial: Any, sample: Sample, watches: bool) -> str | None:
    if not isinstance(trial, Trial):
        return f"yields a {type(trial).__name__}, where a Trial is expected."
    if not trial.controls:
        return "yields a trial with no controls. To compare with no edit, give [Variant()]."
    if len(trial.controls) > MOST_CONTROLS:
        return f"yields a trial with more than the limit of {MOST_CONTROLS} controls."
    window: list[Any] = [trial.at[key] for key in WINDOW if key in trial.at]
    if not all(type(layer) is int for layer in window):
        return "labels a trial with a first_layer or last_layer that is not a whole number."
    if window != sorted(window):
        return "labels a trial with a first_layer that is past its last_layer."
    if taken := {"clean", "target", "control", "majority"}.intersection(trial.baselines):
        return f"has a baseline called {taken.pop()}. Give it another name."
    if watches and not all(
        variant.selection and set(sample.image_tokens).issuperset(variant.selection)
        for variant in (trial.target, *trial.controls)
    ):
        return "reads attention, so each variant must name image tokens, as in Variant(watch=...)."
    return next(filter(None, (_variant_problem(v, sample) for v in trial.variants)), None)


def _variant_problem(variant: Variant, sample: Sample) -> str | None:
    if not variant.inner_edits:
        return None
    tokens = range(sample.answer_tokens[-1] + 1)
    known = {"tokens": tokens, "source": tokens, "destination": tokens, "layers": sample.layers}
    patched: set[tuple[int, int]] = set()
    for edit in variant.inner_edits:
        if any(isinstance(other, Variant) and other.rewording for other in vars(edit).values()):
            return f"gives {type(edit).__name__} a variant with another text, which it cannot take."
        for name, exist in known.items():
            if (numbers := getattr(edit, name, None)) is None:
                continue
            if not numbers:
                return f"gives {type(edit).__name__} no {name}."
            if wrong := [n for n in (min(numbers), max(numbers)) if n not in exist]:
                noun = "layer" if name == "layers" else "token"
                return f"names {noun} {wrong[0]}, but the {noun}s are {exist[0]} to {exist[-1]}."
        if isinstance(edit, Patch):
            own = {(t, layer) for t in edit.tokens for layer in edit.layers or sample.layers}
            if own & patched:
                return "patches one token twice in one layer."
            patched |= own
            if any(isinstance(inner, Patch) for inner in edit.donor.edits):
                return "patches from a variant that is itself patched."
            if problem := _variant_problem(edit.donor, sample):
                return problem
    return None


def _as_list(value: Any) -> list[Any]:
    if isinstance(value, Set):
        return sorted(value, key=lambda item: getattr(item, "__name__", str(item)))
    return list(value) if isinstance(value, list | tuple) else [value]


def _require_among(probe: str, key: str, given: Sequence[Any], known: Sequence[str]) -> None:
    if wrong := [value for value in given if value not in known]:
        raise InputError(
            f"The {key} of the probe {probe} must be among {', '.join(known)}, not {wrong[0]!r}."
        )
