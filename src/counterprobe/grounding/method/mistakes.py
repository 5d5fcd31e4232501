"""Checking what a probe does, so that its mistake is named with the sample that shows it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from counterprobe.errors import InputError, RunError
from counterprobe.grounding.data.question import Question
from counterprobe.grounding.data.unusable import Unusable
from counterprobe.grounding.method.answers import reworded
from counterprobe.grounding.method.edits import Patch, Trial, Variant
from counterprobe.grounding.method.probe import ReadyProbe
from counterprobe.grounding.method.runner import ImageRefused
from counterprobe.grounding.method.sample import Sample
from counterprobe.grounding.settings import MOST_CONTROLS
from counterprobe.grounding.tables import WINDOW
from counterprobe.inputs.user_code import describe_failure

MOST_VARIANTS = 100_000
_NOT_ITS_FAULT = Unusable, InputError, RunError, ImageRefused


@contextmanager
def blaming(
    probe: str,
    question: Question,
    deed: str = "raised",
    passing: tuple[type[Exception], ...] = _NOT_ITS_FAULT,
) -> Iterator[None]:
    """The user's code can fail in any way."""
    try:
        yield
    except passing:
        raise
    except Exception as error:
        raise _mistake(probe, question, f"{deed} {describe_failure(error)}") from error


def checked_trials(
    probe: ReadyProbe, sample: Sample, question: Question, rng: np.random.Generator
) -> list[Trial]:
    trials, count = [], 0
    with blaming(probe.name, question):
        for trial in probe.code.trials(sample, rng) or ():
            if problem := _trial_problem(trial, sample, question, probe.watches):
                raise _mistake(probe.name, question, problem)
            trials.append(trial)
            count += len(trial.variants)
            if count > MOST_VARIANTS:
                problem = f"asks for more than the limit of {MOST_VARIANTS:,} variants."
                raise _mistake(probe.name, question, problem)
    if not trials and not sample.skipped:
        problem = "yields no trial. To skip a sample, raise Unusable(reason, detail)."
        raise _mistake(probe.name, question, problem)
    curves = [readout.name for readout in probe.measures if readout.has_curve]
    if curves and sum(not trial.at for trial in trials) > 1:
        problem = f"reads {curves[0]} in several trials with no labels. Give each its `at`."
        raise _mistake(probe.name, question, problem)
    return trials


def _mistake(probe: str, question: Question, problem: str) -> InputError:
    return InputError(
        f"On sample {question.sample} ({question.place}) the probe {probe} {problem} Finished "
        "samples are kept."
    )


def _trial_problem(trial: Any, sample: Sample, question: Question, watches: bool) -> str | None:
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
    for edit in {variant.rewording for variant in trial.variants if variant.rewording}:
        try:
            reworded(question, edit)
        except ValueError as error:
            return f"has a ReplaceText that does not fit: {error}."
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
