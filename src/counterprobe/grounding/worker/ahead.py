"""The passes that probes read before they choose their trials."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from counterprobe.grounding.data.question import Question
from counterprobe.grounding.data.shown import Shown
from counterprobe.grounding.data.unusable import Unusable
from counterprobe.grounding.method.answers import Expected
from counterprobe.grounding.method.donors import Loaded
from counterprobe.grounding.method.edits import Knockout
from counterprobe.grounding.method.runner import Message, Reading, Request, Runner
from counterprobe.grounding.method.sample import Ask

REFERENCE_QUESTION = "Write a general description of the image."
_QUESTIONS_AT_ONCE = 16

Found = dict[tuple[int, Ask], Reading | Unusable]


class Ahead:
    """What the first question on an image asks is read for the next ones too, to share its work."""

    def __init__(self, runner: Runner, message: Callable[[Shown, Question], Message]) -> None:
        self._runner, self._message = runner, message
        self._latest: tuple[Any, int, Found] = None, 0, {}
        self.requests: list[Request] = []
        """Those that were made for the latest questions."""

    def read(self, loaded: Loaded, own: Question, ask: Ask) -> Reading:
        (scene, shown), latest = loaded, self._latest
        place = [sample.question.sample for sample in scene.samples].index(own.sample)
        end = place + _QUESTIONS_AT_ONCE - place % _QUESTIONS_AT_ONCE
        if latest[0] is not shown or latest[1] != end:
            latest = shown, end, {}
            self._latest, self.requests = latest, []
        found, key = latest[2], (own.sample, ask)
        leads = ask.is_shared and all(sample >= own.sample for sample, _ in found)
        later = [sample.question for sample in scene.samples[place:end]]
        for questions in (later if leads else [own], [own]):
            with suppress(MemoryError):
                found |= {} if key in found else self._readings(shown, questions, ask)
        reading = found.get(key) or Unusable("out_of_memory", "Even one pass does not fit.")
        if isinstance(reading, Unusable):
            raise reading
        if not reading.is_finite:
            raise Unusable("non_finite", "A pass gives NaN or infinity. Try --dtype float32.")
        return reading

    def request(self, shown: Shown, question: Question, ask: Ask) -> Request:
        message, expected = self._message(shown, question), Expected.of(question)
        if ask.general:
            general = self._message(shown, Question(text=REFERENCE_QUESTION))
            message = replace(general, lead_in="", focus=message.focus)
        edited = replace(message, shown=ask.variant.replacement or message.shown)
        request = Request(edited, expected, {ask.signal}, ask.variant.inner_edits, message)
        if ask.blocked is None or (layout := self._runner.layout(message)) is None:
            return request
        image_tokens, last = layout.image_tokens, self._runner.answer_tokens(message, expected)[-1]
        text = range(image_tokens[-1] + 1, last + 1)
        return replace(request, attribute=Knockout(ask.blocked or image_tokens.tolist(), text))

    def _readings(self, shown: Shown, questions: Sequence[Question], ask: Ask) -> Found:
        found: Found = {}
        requests = {}
        for question in questions:
            try:
                requests[question.sample, ask] = self.request(shown, question, ask)
            except Unusable as fault:
                found[question.sample, ask] = fault
        found |= zip(requests, self._runner.read(list(requests.values())), strict=True)
        self.requests += requests.values()
        return found
