"""One worker's job: put each block's questions to its runner, under every variant."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain, islice

from PIL.Image import Image

from counterprobe.errors import InputError
from counterprobe.grounding.data.screening import Scene, skip
from counterprobe.grounding.data.unusable import Unusable
from counterprobe.grounding.method.answers import Expected, shared_lead_in
from counterprobe.grounding.method.donors import Loaded
from counterprobe.grounding.method.edits import ReplaceImage, Variant
from counterprobe.grounding.method.halves import Choices
from counterprobe.grounding.method.probe import Probe
from counterprobe.grounding.method.runner import (
    ImageRefused,
    Message,
    Reading,
    Request,
    Runner,
    Unsupported,
)
from counterprobe.grounding.settings import Grounding
from counterprobe.grounding.worker.describing import describe
from counterprobe.grounding.worker.plan import MOST_GENERATED, Asker, Block, Plan
from counterprobe.grounding.worker.rows import OUT_OF_MEMORY, Rows
from counterprobe.runs import Result

__all__ = ["Block", "Worker"]

# Bounds the states, logits and images in memory, however many variants a block has.
_VARIANTS_AT_ONCE = 256
_VARIANTS_PER_IMAGE = 16
_REHEARSED_PER_IMAGE = 8

Step = tuple[Rows, Variant]


class Worker:
    def __init__(
        self,
        settings: Grounding,
        runner: Runner,
        probes: Sequence[Probe],
        first: Sequence[Scene],
        lead_ins: Mapping[str, str | Sequence[Scene]],
        choices: Mapping[str, Choices] | None = None,
    ) -> None:
        """Every worker checks its runner on the `first` scenes, so that all come to the same.

        `lead_ins` has each kind of answer's lead-in, or the scenes to find it from.
        """
        self.runner, self._asker = runner, Asker(runner, settings, probes)
        self._first, self._lead_ins = first, lead_ins
        self._asker.choices = choices or {}

    def __call__(self, block: Block) -> Iterator[Result]:
        facts = self.runner.facts
        with self.runner.working_on(len(block.scenes)):
            if "lead_ins" in facts:
                self.runner.check(self._rehearsals(block.scenes))
            else:
                self._start([*self._first, *block.scenes])
            while True:
                with suppress(ImageRefused):
                    for result in self._examine(block):
                        yield replace(result, recorded=facts)
                    return

    def first_changed(self, block: Block, digests: Mapping[int, Mapping[str, str]]) -> int | None:
        """The first of these samples of which the user's probes now ask something else."""
        if not any(s.question.sample in digests for scene in block.scenes for s in scene.samples):
            return None
        with self.runner.working_on(len(block.scenes)):
            self._asker.lead_ins = self._found_lead_ins()
            for plan in self._plans(list(self._loaded(block.scenes)), block):
                before, now = digests.get(plan.question.sample, {}), plan.digests
                if any(now.get(name, "") != digest for name, digest in before.items()):
                    return plan.question.sample
        return None

    def _start(self, scenes: Sequence[Scene]) -> None:
        rehearsals = self._rehearsals(scenes)
        # Planning one refuses a probe that asks for too much, before the model is asked anything.
        first = list(islice(rehearsals, 1))
        self.runner.check(chain(first, rehearsals))
        self._asker.lead_ins = self.runner.facts["lead_ins"] = self._found_lead_ins()
        for scene, image in islice(self._loaded(scenes), 1):
            message = self._asker.message(image, scene.samples[0].question)
            self.runner.facts["prompt"] = self.runner.prompt_text(message)

    def _load(self, scene: Scene) -> Loaded:
        image = scene.image()
        if any("donors" in described.needs for _, described in self._asker.probes.values()):
            # An image that the processor refuses must not spoil the others of its block.
            self.runner.layout(Message(ReplaceImage(image), "?"))
        return scene, image

    def _loaded(self, scenes: Iterable[Scene]) -> Iterator[Loaded]:
        for scene in scenes:
            with suppress(Unusable):
                yield self._load(scene)

    def _plans(self, loaded: Sequence[Loaded], block: Block) -> Iterator[Plan]:
        for own in (own for own in loaded if not own[0].only_lends):
            for assignment in own[0].samples:
                stored = block.stored.get(assignment.question.sample, ())
                yield Plan(self._asker, own, assignment, loaded, block.places, stored)

    def _rehearsals(self, scenes: Iterable[Scene]) -> Iterator[list[Request]]:
        for own in self._loaded(scenes):
            plans = []
            for assignment in own[0].samples[:_REHEARSED_PER_IMAGE]:
                try:
                    plans.append(Plan(self._asker, own, assignment, (), {}))
                except Unsupported:
                    raise
                # A probe's mistake is reported when its sample's turn comes.
                except InputError:
                    continue
            if usable := [plan for plan in plans if plan.wanted]:
                # The sample that serves the most probes tests the most.
                yield max(usable, key=lambda plan: len(plan.trials)).rehearsal()

    def _found_lead_ins(self) -> dict[str, str]:
        return {
            kind: given if isinstance(given, str) else self._lead_in(given)
            for kind, given in self._lead_ins.items()
        }

    def _lead_in(self, scenes: Sequence[Scene]) -> str:
        """What the model writes before its answer. Each scene has one question, all of one kind."""
        kind = scenes[0].samples[0].question.kind
        messages = (self._asker.message(i, s.samples[0].question) for s, i in self._loaded(scenes))
        requests = [Request(m, Expected(kind, ""), generate=MOST_GENERATED[True]) for m in messages]
        with suppress(MemoryError):
            readings = self.runner.read(requests)
            return shared_lead_in(kind, [r.text for r in readings if isinstance(r, Reading)])
        return ""

    def _examine(self, block: Block) -> Iterator[Result]:
        loaded = []
        for scene in block.scenes:
            try:
                loaded.append(self._load(scene))
            except Unusable as fault:
                questions = (sample.question for sample in scene.samples if not scene.only_lends)
                yield from (Result(q.sample, skips=[skip(q, fault)]) for q in questions)
        if block.described:
            blocks = [[own for own in loaded if own[0] in scenes] for scenes in block.described]
            yield from describe([plan for own in blocks for plan in self._plans(own, block)])
            return
        waiting: list[Step] = []
        plans = self._plans(loaded, block)
        while True:
            try:
                plan = next(plans, None)
            except InputError:
                yield from self._measure(waiting)
                raise
            if plan is None:
                break
            if not plan.served:
                yield Result(plan.question.sample, skips=plan.skips)
                continue
            rows = Rows(plan)
            steps = [(rows, variant) for variant in plan.wanted]
            if _weight([*waiting, *steps]) <= _VARIANTS_AT_ONCE:
                waiting += steps
            else:
                *full, waiting = waiting, *_portions(steps)
                for portion in full:
                    yield from self._measure(portion)
        yield from self._measure(waiting)

    def _measure(self, steps: Sequence[Step]) -> Iterator[Result]:
        steps = [(rows, variant) for rows, variant in steps if rows.pending]
        asked = [(r, v, *named) for r, v in steps for named in r.plan.requests(v).items()]
        samples, readings = list(dict.fromkeys(rows for rows, _ in steps)), None
        with suppress(MemoryError):
            readings = self.runner.read([request for *_, request in asked])
        if readings is not None:
            for (rows, variant, role, _), reading in zip(asked, readings, strict=True):
                rows.take(variant, role, reading)
            for rows, _ in steps:
                rows.pending -= 1
            yield from (rows.result() for rows in samples if not rows.pending)
        elif len(steps) > 1:
            del asked
            # Between samples where there are several, so that each is as it would be alone.
            middle = [rows for rows, _ in steps].index(samples[len(samples) // 2])
            yield from self._measure(steps[: middle or len(steps) // 2])
            yield from self._measure(steps[middle or len(steps) // 2 :])
        else:
            yield replace(samples[0].abandoned(OUT_OF_MEMORY), provisional=True)


def _weight(steps: Sequence[Step]) -> int:
    """A variant counts once, and an image that has to be made for it much more."""
    shown = {variant.replacement for _, variant in steps if variant.replacement}
    made = [own for own in shown if not isinstance(own.image, Image | None)]
    return len(steps) + _VARIANTS_PER_IMAGE * len(made)


def _portions(steps: Sequence[Step]) -> Iterator[list[Step]]:
    count = -(-_weight(steps) // _VARIANTS_AT_ONCE)
    size = -(-len(steps) // count)
    return (list(steps[start : start + size]) for start in range(0, len(steps), size))
