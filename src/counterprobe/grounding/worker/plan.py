"""From one sample's trials to the passes that they need."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from PIL import Image

from counterprobe.errors import InputError
from counterprobe.grounding.data import screening
from counterprobe.grounding.data.questions import Question
from counterprobe.grounding.data.screening import Scene, skip
from counterprobe.grounding.data.unusable import Unusable
from counterprobe.grounding.method.answers import Expected, after_question, instruction_for
from counterprobe.grounding.method.edits import Patch, ReplaceImage, Trial, Variant
from counterprobe.grounding.method.probe import (
    NEEDS,
    READOUTS,
    Description,
    Probe,
    checked_trials,
    failure,
    is_users,
    readouts_of,
    wish,
)
from counterprobe.grounding.method.readouts import CLEAN
from counterprobe.grounding.method.sample import Sample
from counterprobe.grounding.model.answering import Candidates, Speller
from counterprobe.grounding.model.engine.passes import Pass, prompt_length
from counterprobe.grounding.model.vision_language import Picture, VisionLanguageModel
from counterprobe.grounding.model.wording import Prompts, Wording
from counterprobe.grounding.settings import Grounding
from counterprobe.inputs.digests import object_digest
from counterprobe.inputs.user_code import describe_failure
from counterprobe.runs import Skip
from counterprobe.stats import random_stream

REFERENCE_QUESTION = "Write a general description of the image."
MOST_GENERATED = {True: 16, False: 4}
"""Tokens of the clean answer, by whether it is an open one."""
PRESENT, ABSENT = Expected("yes_no", "yes"), Expected("yes_no", "no")
# These are read at the end of the prompt itself, and the others after any lead-in.
_AT_THE_PROMPT = ("state", "attention")
_MOST_TRIAL_PASSES = 6


@dataclass(frozen=True, eq=False)
class Photo:
    """A scene with its image loaded."""

    scene: Scene
    image: Image.Image
    picture: Picture


class Asker:
    """Turns samples into plans, for one model and one run's settings."""

    def __init__(
        self, model: VisionLanguageModel, settings: Grounding, probes: Sequence[Probe]
    ) -> None:
        self.model, self.settings, self.speller = model, settings, Speller(model)
        self.probes = {probe.name: (probe, Description.of(probe)) for probe in probes}
        self.lead_ins: dict[str, str] = {}

    def photo(self, scene: Scene) -> Photo:
        image = scene.image()
        photo = Photo(scene, image, self.model.picture(image))
        if any("donors" in described.needs for _, described in self.probes.values()):
            # An image that the processor refuses must not spoil the others of its block.
            self.model.prompt(photo.picture, "?", "")
        return photo

    def wording(self, photo: Photo, question: str, after: str, kind: str | None = None) -> Wording:
        lead_in = self.speller.lead_in(self.lead_ins.get(kind or "", ""))
        return Wording(question, after, self.model.prompt(photo.picture, question, after), lead_in)

    def for_answer(self, photo: Photo, question: Question) -> Wording:
        kind = Expected.of(question, self.settings.question_type).kind
        after = after_question(question, instruction_for(self.settings, kind))
        return self.wording(photo, question.text, after, kind)

    def generating(self, photo: Photo, question: Question) -> Pass | None:
        with suppress(Unusable):
            return Pass(self.for_answer(photo, question).prompt, generate=MOST_GENERATED[True])
        return None

    def plan(self, photo: Photo, sample: screening.Sample, block: Sequence[Photo]) -> "Plan":
        plan = Plan(self, photo, sample, block)
        try:
            plan.fill()
        except Unusable as fault:
            plan.skips.append(skip(sample.question, fault))
        return plan

    def trial_passes(self, photo: Photo) -> list[Pass]:
        """The clean pass and one for each kind of edit, which is enough to compare two engines."""
        plans = []
        for sample in photo.scene.samples[:8]:
            # A probe's mistake is reported when its sample's turn comes.
            with suppress(InputError):
                plans.append(self.plan(photo, sample, ()))
        usable = [plan for plan in plans if plan.wordings]
        if not usable:
            return []
        # The sample that serves the most probes tests the most.
        plan, prompts = max(usable, key=lambda plan: len(plan.trials)), Prompts(self.model)
        kinds = {}
        for (probe, _), trials in plan.trials.items():
            for trial in (*trials[::-1], trials[len(trials) // 2]):
                if not trial.target.replacement and trial.target.edits:
                    kinds[probe, trial.at.get("path")] = trial.target
        # Two tokens, so that a teacher-forced one is tested too.
        forced = [tuple(plan.wordings["answer"].prompt.inputs["input_ids"][0, -2:].tolist())]
        attention = any("attention" in described.readouts for _, described in self.probes.values())
        passes = []
        for variant in [CLEAN, *list(kinds.values())[-_MOST_TRIAL_PASSES:]]:
            wanted = {"states": True, "attention": attention, "candidates": forced}
            with suppress(Unusable):
                passes.append(prompts.pass_of(variant, plan.wordings["answer"], **wanted))
        return passes


@dataclass(eq=False)
class Plan:
    asker: Asker
    photo: Photo
    sample: screening.Sample
    block: Sequence[Photo]
    wordings: dict[str, Wording] = field(default_factory=dict)
    """By role: `prompt` for states and attention, and `answer` for what follows a lead-in."""
    trials: dict[tuple[str, str], list[Trial]] = field(default_factory=dict)
    """By probe and role."""
    wanted: dict[Variant, dict[tuple[str, str], Any]] = field(
        default_factory=lambda: defaultdict(dict)
    )
    """Each variant's readouts, by the probe's name and their own. The clean pass comes first."""
    served: bool = False
    """Whether any probe took the sample, if only to skip some part of it."""
    skips: list[Skip] = field(default_factory=list)
    faults: dict[Variant, Unusable] = field(default_factory=dict)

    @property
    def question(self) -> Question:
        return self.sample.question

    @cached_property
    def expected(self) -> Expected:
        return Expected.of(self.question, self.asker.settings.question_type)

    @cached_property
    def donors(self) -> list[Photo]:
        """One image from each other cluster of the block."""
        firsts = {photo.scene.cluster: photo for photo in reversed(self.block)}
        return [firsts[name] for name in sorted(firsts) if name != self.photo.scene.cluster]

    @property
    def digest(self) -> str:
        """Of what the user's own probes ask of this sample. It is empty if they ask nothing."""
        asked = [
            (
                name,
                trial.at,
                trial.partner,
                list(trial.baselines),
                list(map(_content, trial.variants)),
            )
            for (name, _), trials in self.trials.items()
            if is_users(self.asker.probes[name][0])
            for trial in trials
        ]
        return hashlib.sha256(repr(asked).encode()).hexdigest()[:16] if asked else ""

    def candidates(self, expected: Expected) -> Candidates:
        return self.asker.speller.candidates(expected, self.asker.lead_ins.get(expected.kind, ""))

    def fill(self) -> None:
        asker, question, settings = self.asker, self.question, self.asker.settings
        forced = max(map(len, self.candidates(self.expected).tokens), default=1) - 1
        answer = asker.for_answer(self.photo, question)
        # States of the basic layout have one instruction for a whole run, whatever the answers are.
        after = instruction_for(settings, None) if question.basic_layout else answer.after
        same = after == answer.after
        bare = (
            replace(answer, lead_in=()) if same else asker.wording(self.photo, question.text, after)
        )
        self.wordings = {"prompt": bare, "answer": answer}
        self.wanted[CLEAN]["", "state"] = self.wanted[CLEAN]["", "answer"] = None
        for name in (name for name in asker.probes if name in self.sample.probes):
            try:
                self._add(name, forced)
            except Unusable as fault:
                self.skips.append(skip(question, fault, name))
        if question.absent_question and settings.question_type != "attribute":
            try:
                after = instruction_for(settings, "yes_no")
                absent = asker.wording(self.photo, question.absent_question, after, "yes_no")
                self.wordings["absent"] = absent
            except Unusable as fault:
                self.skips.append(skip(question, fault, "absent_question"))

    def passes(self, variant: Variant, prompts: Prompts) -> dict[str, Pass]:
        """By role. The clean variant also brings the `reference` and the `absent` question."""
        kinds = {readout for _, readout in self.wanted[variant]}
        own_functions, is_clean = not kinds.issubset(READOUTS), variant == CLEAN
        asked: dict[str, dict[str, Any]] = {}
        if kinds & set(_AT_THE_PROMPT):
            asked["prompt"] = {"states": "state" in kinds, "attention": "attention" in kinds}
            if "state" in kinds and self.asker.settings.question_type != "attribute":
                tokens = self.asker.speller.candidates(PRESENT, "").tokens
                asked["prompt"] |= {"candidates": tokens, "among_candidates": not is_clean}
        if "answer" in kinds or own_functions:
            tokens = self.candidates(self.expected).tokens
            asked["answer"] = {"candidates": tokens, "states": own_functions or not tokens}
            # A margin between single tokens needs no other logit.
            is_margin = self.expected.kind != "open" and max(map(len, tokens), default=0) == 1
            asked["answer"]["among_candidates"] = is_margin and not (is_clean or own_functions)
        try:
            passes = {
                role: prompts.pass_of(variant, self.wordings[role], **wanted)
                for role, wanted in asked.items()
            }
        except Unusable as fault:
            self.faults[variant] = fault
            return {}
        except InputError:
            raise
        # A probe's function may make the image.
        except Exception as error:
            name, problem = next(iter(self.wanted[variant]))[0], f"raised {describe_failure(error)}"
            raise failure(name, self.question.sample, self.question.place, problem) from error
        if is_clean:
            answer = self.wordings["answer"]
            most = len(answer.lead_in) + MOST_GENERATED[self.expected.kind == "open"]
            passes["generated"] = Pass(answer.prompt, generate=most)
            if reference := self.wordings.get("reference"):
                passes["reference"] = Pass(reference.prompt, attention=True)
            if absent := self.wordings.get("absent"):
                tokens = self.candidates(ABSENT).tokens
                passes["absent"] = prompts.pass_of(CLEAN, absent, candidates=tokens)
                tokens = self.asker.speller.candidates(PRESENT, "").tokens
                passes["absent prompt"] = Pass(absent.prompt, candidates=tokens)
        return passes

    def _add(self, name: str, forced: int) -> None:
        """Ask one probe for its trials, once for each role that its readouts have."""
        (probe, described), question = self.asker.probes[name], self.question
        if "donors" in described.needs and not self.donors:
            raise Unusable("no_donor", "No other image of its block can be used.")
        if "answer" in described.takes and not self.expected.answer:
            raise Unusable("missing_field", "The record has no expected answer.")
        by_role = {}
        skipped: dict[str, Unusable] = {}
        for role in dict.fromkeys(map(role_of, described.readouts)):
            sample = self._view(role, described, forced if role == "answer" else 0)
            identity = self.photo.scene.digest, question.text, question.label.lower()
            rng = random_stream(self.asker.settings.seed, described.stream or name, *identity)
            by_role[role] = checked_trials(probe, sample, rng, question.place)
            skipped |= dict(sample.skipped)
        for part, fault in skipped.items():
            self.skips.append(skip(question, fault, f"{name} {part}".strip()))
        self.served = True
        for readout, function in readouts_of(probe).items():
            if not (trials := by_role[role_of(readout)]):
                continue
            if readout in _AT_THE_PROMPT and sum(not trial.at for trial in trials) > 1:
                problem = f"reads {readout} in several trials with no labels. Give each its `at`."
                raise failure(name, question.sample, question.place, problem)
            if readout == "attention":
                after = instruction_for(self.asker.settings, None)
                self.wordings["reference"] = self.asker.wording(
                    self.photo, REFERENCE_QUESTION, after
                )
            self.trials[name, role_of(readout)] = trials
            for variant in (CLEAN, *(variant for trial in trials for variant in trial.variants)):
                self.wanted[variant][name, readout] = function

    def _view(self, role: str, described: Description, forced: int) -> Sample:
        wording, settings = self.wordings[role], self.asker.settings
        last = prompt_length(wording.prompt) + len(wording.lead_in) - 1
        # A user's probe may paint on its image, which every other pass shares.
        shared = not is_users(self.asker.probes[described.name][0])
        return Sample(
            self.photo.image if shared else self.photo.image.copy(),
            tuple(range(1, len(self.asker.model.decoder.layers) + 1)),
            tuple(range(last, last + forced + 1)),
            [photo.image for photo in self.donors] if "donors" in described.needs else [],
            {want for want in described.wants if wish(described.name, want) in self.sample.probes},
            self.question,
            self.photo.scene,
            wording.prompt,
            settings.controls,
            settings.shapes,
            any("boxes" in NEEDS[need] for need in (*described.needs, *described.wants)),
        )


def _content(variant: Variant) -> list[Any]:
    parts: list[Any] = [variant.watch]
    for edit in variant.edits:
        if isinstance(edit, ReplaceImage):
            parts.append(object_digest(edit.pixels()))
        else:
            parts.append(
                (edit.tokens, edit.layers, _content(edit.donor))
                if isinstance(edit, Patch)
                else edit
            )
    return parts


def role_of(readout: str) -> str:
    return "prompt" if readout in _AT_THE_PROMPT else "answer"
