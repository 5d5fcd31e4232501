"""From one sample's trials to the requests that they need."""

import hashlib
import operator
from collections import defaultdict
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field, is_dataclass, replace
from functools import cached_property, partial
from typing import Any

from PIL import Image

from counterprobe.errors import InputError
from counterprobe.grounding.data.question import Question
from counterprobe.grounding.data.screening import (
    LONGEST_QUESTION,
    NO_FOCUS,
    Assignment,
    Scene,
    skip,
)
from counterprobe.grounding.data.shown import Clip, Shown, each_changed, images_of
from counterprobe.grounding.data.unusable import Unusable
from counterprobe.grounding.method.answers import Expected, after_question, reworded
from counterprobe.grounding.method.donors import Loaded, donors_of
from counterprobe.grounding.method.edits import CLEAN, ReplaceImage, Trial, Variant
from counterprobe.grounding.method.halves import NO_CHOICES, Choices
from counterprobe.grounding.method.places import Move
from counterprobe.grounding.method.probe import (
    NEEDS,
    Description,
    Probe,
    checked_trials,
    failure,
    is_users,
    readouts_of,
    wish,
)
from counterprobe.grounding.method.probes import require_able
from counterprobe.grounding.method.readouts import ANSWER, Readout
from counterprobe.grounding.method.runner import Message, Request, Runner, Signal, Unsupported
from counterprobe.grounding.method.sample import Ask, Sample
from counterprobe.grounding.settings import Grounding
from counterprobe.grounding.worker.ahead import Ahead
from counterprobe.inputs.digests import object_digest
from counterprobe.inputs.user_code import describe_failure
from counterprobe.runs import Skip
from counterprobe.stats import random_stream

MOST_GENERATED = {True: 16, False: 4}
"""Tokens of the clean answer, by whether it is an open one."""
_MOST_REHEARSED = 6


@dataclass(frozen=True)
class Block:
    """Scenes that are computed together: one, or those that are one another's donors."""

    scenes: Sequence[Scene]
    places: Mapping[int, Sequence[Move]] = field(default_factory=dict)
    """By sample, from `borrowed_places`."""
    described: Sequence[Sequence[Scene]] = ()
    """Where the scenes are to be described in one batch: the blocks of donors that they form."""
    stored: Mapping[int, Sequence[str]] = field(default_factory=dict)
    """By sample, the probes whose results the folder already has."""

    @property
    def assignments(self) -> dict[int, Assignment]:
        return {s.question.sample: s for c in self.scenes if not c.only_lends for s in c.samples}


class Asker:
    """What all the plans of one worker share."""

    def __init__(self, runner: Runner, settings: Grounding, probes: Sequence[Probe]) -> None:
        self.runner, self.settings = runner, settings
        self.ahead = Ahead(runner, self.message)
        self.choices: Mapping[str, Choices] = {}
        self.probes = {probe.name: (probe, Description.of(probe)) for probe in probes}
        self.lead_ins: dict[str, str] = {}

    def message(self, shown: Shown, question: Question) -> Message:
        after, lead_in = after_question(self.settings, question), self.lead_ins.get(question.kind)
        focus = question.focus if len(question.images) > 1 else None
        return Message(ReplaceImage(shown), question.text, after, lead_in or "", focus)


class Plan:
    """Asks each of a sample's probes for its trials."""

    def __init__(
        self,
        asker: Asker,
        own: Loaded,
        assignment: Assignment,
        block: Sequence[Loaded],
        places: Mapping[int, Sequence[Move]],
        stored: Sequence[str] = (),
    ) -> None:
        self.stored = stored
        self.asker, (self.scene, self.shown), self._block = asker, own, block
        self.assignment, self.question = assignment, assignment.question
        self._moves = places.get(self.question.sample, ())
        self.message = asker.message(self.shown, self.question)
        self.trials: dict[str, list[Trial]] = {}
        self.wanted: dict[Variant, dict[Readout, str]] = defaultdict(dict)
        """Each variant's readouts, with a probe that wants each. The clean pass comes first."""
        self.held_against: dict[Variant, Variant] = {}
        """For a variant that is not measured from the clean pass, the one that it is."""
        self.skips: list[Skip] = []
        self._made: dict[ReplaceImage, ReplaceImage] = {}
        self._placed: dict[ReplaceImage, ReplaceImage] = {}
        self._tested: set[Variant] = set()
        # A record that no probe takes, such as one about an absent object, is only answered.
        self.served = not assignment.probes
        """Whether it gets rows, if only because a probe skipped some part of it."""
        try:
            self._fill()
        except Unusable as fault:
            self.served = False
            self.skips.append(skip(self.question, fault))

    @cached_property
    def expected(self) -> Expected:
        is_long = self.question.kind == "description"
        return Expected("open", "") if is_long else Expected.of(self.question)

    @cached_property
    def donors(self) -> list[Loaded]:
        return donors_of(self.scene, self._block)

    @property
    def digests(self) -> dict[str, str]:
        """Of what each of the user's own probes asks of this sample, if it asks anything."""
        asked = {
            name: [(t.at, t.partner, [*t.baselines], [*map(_content, t.variants)]) for t in trials]
            for name, trials in self.trials.items()
            if is_users(self.asker.probes[name][0])
        }
        return {n: hashlib.sha256(repr(own).encode()).hexdigest()[:16] for n, own in asked.items()}

    def requests(self, variant: Variant) -> dict[str, Request]:
        """The variant's `own`. The clean one also brings what is `generated`, and a `reference`."""
        readouts = self.wanted[variant]
        signals: set[Signal] = {signal for readout in readouts for signal in readout.signals}
        if variant != CLEAN:
            return {"own": self._request(variant, signals)}
        if "probabilities" in self.asker.runner.abilities.signals:
            signals.add("probabilities")
        most = MOST_GENERATED[self.expected.kind == "open"]
        requests = {
            "own": self._request(CLEAN, signals),
            "generated": Request(self.message, self.expected, generate=most),
        }
        if any(readout.watches for readout in readouts):
            ask = Ask("attention", general=True)
            requests["reference"] = self.asker.ahead.request(self.shown, self.question, ask)
        return requests

    def rehearsal(self) -> list[Request]:
        """The clean request and one for each kind of edit, with all that the probes read."""
        kinds = {}
        for probe, trials in self.trials.items():
            for trial in (*trials[::-1], trials[len(trials) // 2]):
                if trial.target.edits and trial.target.edits == trial.target.inner_edits:
                    kinds[probe, trial.at.get("path")] = trial.target
        probes = (probe for probe, _ in self.asker.probes.values())
        signals = {s for probe in probes for r in readouts_of(probe) for s in r.signals}
        variants = CLEAN, *list(kinds.values())[-_MOST_REHEARSED:]
        return [self._request(variant, signals | ANSWER.signals) for variant in variants]

    def _request(self, variant: Variant, signals: Set[Signal]) -> Request:
        message, expected = self.message, self.expected
        if variant.rewording:
            question = reworded(self.question, variant.rewording)
            message, expected = self.asker.message(self.shown, question), Expected.of(question)
        if shown := variant.replacement:
            message = replace(message, shown=self._guarded(shown, variant))
        # Were a control such as grey one random answer for many images, they would not be
        # independent. The test of donors allows for that, and baselines are not tested.
        draw = self.scene.cluster if variant in self._tested else ""
        edits = variant.inner_edits
        if self.scene.count != 1:
            message = replace(message, shown=self._among_others(message.shown))
            edits = tuple(map(self._among_others, edits))
        return Request(message, expected, signals, edits, self.message, draw=draw)

    def _among_others(self, edit: Any) -> Any:
        """Where the edit shows a lone image, that takes one image's place and the others stay."""
        if isinstance(edit, Variant):
            return Variant(*map(self._among_others, edit.edits))
        if not isinstance(edit, ReplaceImage):
            inner = {name: own for name, own in vars(edit).items() if isinstance(own, Variant)}
            return replace(edit, **{name: self._among_others(own) for name, own in inner.items()})
        if isinstance(edit.image, Sequence | Clip | None):
            return edit

        def made() -> Shown:
            if not isinstance(image := edit.pixels(), Image.Image):
                return image
            if (focus := self.question.focus) is None:
                raise Unusable(*NO_FOCUS[not self.scene.count].args)
            return [image if n == focus else own for n, own in enumerate(images_of(self.shown))]

        return self._placed.setdefault(edit, ReplaceImage(made))

    def _guarded(self, shown: ReplaceImage, variant: Variant) -> ReplaceImage:
        """A failure of a user's function that makes the image is reported as that probe's."""
        name = next(iter(self.wanted[variant].values()))
        if not (callable(shown.image) and name and is_users(self.asker.probes[name][0])):
            return shown

        def made() -> Any:
            try:
                return shown.pixels()
            except (Unusable, InputError, MemoryError):
                raise
            # The user's code can fail in any way.
            except Exception as error:
                raise self.failure(name, f"raised {describe_failure(error)}") from error

        return self._made.setdefault(shown, ReplaceImage(made))

    def donor_in(self, variant: Variant) -> Scene | None:
        """The donor whose images the variant shows in their own places, be it only one of them."""
        if not variant.replacement or callable(shown := variant.replacement.image):
            return None
        images = images_of(shown)
        found = [
            scene
            for scene, lent in self.donors
            if len(images) == len(own := images_of(lent)) and any(map(operator.is_, images, own))
        ]
        return found[0] if len(found) == 1 else None

    def failure(self, probe: str, problem: str) -> InputError:
        return failure(probe, self.question.sample, self.question.place, problem)

    def _fill(self) -> None:
        if sum(map(len, self.question.answers)) > LONGEST_QUESTION:
            detail = f"The answer is past the limit of {LONGEST_QUESTION:,} characters."
            raise Unusable("answer_too_long", detail)
        # What cannot be asked at all is one skip, and not one for each probe.
        self.asker.runner.answer_tokens(self.message, self.expected)
        self.wanted[CLEAN][ANSWER] = ""
        if self.question.kind == "description":
            self._add_repairs()
            return
        for name in (name for name in self.asker.probes if name in self.assignment.probes):
            # A preview shows every probe's trials.
            if name in self.stored and not self.assignment.preview:
                continue
            try:
                self._add(*self.asker.probes[name])
            except Unusable as fault:
                self.skips.append(skip(self.question, fault, name))

    def _add_repairs(self) -> None:
        """Those that can act on a description, if there are annotations to judge them by."""
        self.served = True
        for name, (probe, described) in self.asker.probes.items():
            if self.question.origin.classes and hasattr(probe, "while_writing"):
                try:
                    variant = probe.while_writing(self._sample(probe, described))
                    self.trials[name] = [Trial(variant, [CLEAN])]
                except Unusable as fault:
                    self.skips.append(skip(self.question, fault, name))

    def _add(self, probe: Probe, described: Description) -> None:
        name, question, readouts = probe.name, self.question, readouts_of(probe)
        if "donors" in described.needs and not self.donors:
            raise Unusable("no_donor", "No other image of its block can be used.")
        if "answer" in described.takes and not self.expected.answer:
            raise Unusable("missing_field", "The record has no expected answer.")
        sample = self._sample(probe, described)
        identity = self.scene.digest, question.text, question.label.lower()
        rng = random_stream(self.asker.settings.seed, described.stream or name, *identity)
        try:
            trials = checked_trials(probe, sample, rng, question.place)
        except Unsupported:
            require_able(self.asker.runner.abilities, probe, ["tokens or layers"])
            raise
        for part, fault in dict(sample.skipped).items():
            self.skips.append(skip(question, fault, f"{name} {part}".strip()))
        self.served = True
        if not trials:
            return
        if sum(not t.at for t in trials) > 1 and (curves := [r for r in readouts if r.has_curve]):
            problem = f"reads {curves[0].name} in several trials with no labels."
            raise self.failure(name, f"{problem} Give each its `at`.")
        variants = [variant for trial in trials for variant in trial.variants]
        edits = {type(edit).__name__ for variant in variants for edit in variant.inner_edits}
        require_able(self.asker.runner.abilities, probe, edits)
        for edit in {variant.rewording for variant in variants if variant.rewording}:
            try:
                reworded(question, edit)
            except ValueError as error:
                raise self.failure(name, f"has a ReplaceText that does not fit: {error}.") from None
        unmasked = []
        for place in (place for trial in trials for place in trial.places or ()):
            if place.rewording:
                unmasked.append(base := Variant(place.rewording))
                self.held_against |= {base: base, place: base}
        self.trials[name] = trials
        tested = (v for t in trials for v in (t.target, *t.controls) if v != CLEAN)
        self._tested |= {v for v in tested if len(v.edits) > 1 or not self.donor_in(v)}
        for variant in [CLEAN] if name in self.stored else [CLEAN, *unmasked, *variants]:
            self.wanted[variant] |= dict.fromkeys(readouts, name)

    def _sample(self, probe: Probe, described: Description) -> Sample:
        return Sample(
            # A user's probe may paint on its image, which every other pass shares.
            each_changed(self.shown, Image.Image.copy) if is_users(probe) else self.shown,
            [image for _, image in self.donors] if "donors" in described.needs else [],
            {want for want in described.wants if wish(probe.name, want) in self.assignment.probes},
            self.question,
            self.scene,
            self._moves,
            self.message,
            self.asker.runner,
            self.asker.settings,
            any("boxes" in NEEDS[need] for need in (*described.needs, *described.wants)),
            partial(self.asker.ahead.read, (self.scene, self.shown), self.question),
            self.asker.choices.get(probe.name, NO_CHOICES).for_cluster(self.scene.cluster),
        )


def _content(value: Any) -> Any:
    """What a variant or an edit does, by content where `repr` would give an address."""
    if isinstance(value, Variant):
        return [value.watch, *map(_content, value.edits)]
    if isinstance(value, ReplaceImage):
        return object_digest(value.pixels())
    if is_dataclass(value):
        return [type(value).__name__, *map(_content, vars(value).values())]
    return value
