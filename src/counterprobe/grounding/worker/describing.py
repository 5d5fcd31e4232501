"""The mentions probe's work: describe a batch of images, and score each text under its donors."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from counterprobe.grounding.data.screening import Assignment, Scene, skip
from counterprobe.grounding.data.unusable import Unusable
from counterprobe.grounding.method.answers import Expected
from counterprobe.grounding.method.dependence import word_scores
from counterprobe.grounding.method.donors import Loaded, donors_of
from counterprobe.grounding.method.edits import ReplaceImage
from counterprobe.grounding.method.probes.mentions import Mentions
from counterprobe.grounding.method.runner import Message, Reading, Request, Runner
from counterprobe.grounding.report.previews import preview_files
from counterprobe.grounding.tables import CLEAN_ANSWERS, rows
from counterprobe.grounding.worker.plan import Asker
from counterprobe.grounding.worker.rows import NOT_FINITE, OUT_OF_MEMORY, sample_row
from counterprobe.runs import Result

_ANY_TEXT = Expected("description", "")


class _Asked(NamedTuple):
    scene: Scene
    assignment: Assignment
    message: Message
    donors: Sequence[Loaded]


def describe(asker: Asker, blocks: Sequence[Sequence[Loaded]]) -> Iterator[Result]:
    probe = asker.probes[Mentions.name][0]
    assert isinstance(probe, Mentions)
    asked = [
        _Asked(scene, own, asker.message(shown, own.question), donors_of(scene, block))
        for block in blocks
        for scene, shown in block
        if not scene.only_lends
        for own in scene.samples
    ]
    requests = [Request(one.message, _ANY_TEXT, generate=probe.max_new_tokens) for one in asked]
    for one, written in zip(asked, _read(asker.runner, requests), strict=True):
        question = one.assignment.question
        if isinstance(written, Reading):
            result = _result(asker, one, written.text)
        else:
            result = Result(question.sample, skips=[skip(question, written)])
        yield replace(
            result, provisional=any(s.reason == OUT_OF_MEMORY.reason for s in result.skips)
        )


def _read(runner: Runner, requests: Sequence[Request]) -> list[Reading | Unusable]:
    try:
        return runner.read(requests)
    except MemoryError:
        if not (half := len(requests) // 2):
            return [OUT_OF_MEMORY]
    return [*_read(runner, requests[:half]), *_read(runner, requests[half:])]


def _result(asker: Asker, one: _Asked, text: str) -> Result:
    question, skips, files = one.assignment.question, [], {}
    sample, objects = question.sample, pa.array(question.answers, pa.string())
    answered = {"sample": sample, "kind": question.kind, "generated": text}
    tables = {
        "samples": sample_row(one.scene, one.assignment),
        "clean_answers": pa.Table.from_pylist(
            [answered | {"answer": ", ".join(question.answers)}], CLEAN_ANSWERS
        ),
        "descriptions": rows(sample, (1,), variant="clean", text=pa.array([text])),
        "annotated_objects": rows(sample, (len(objects),), object=objects),
    }
    try:
        if text and one.donors and asker.runner.scores_text:
            tables["description_words"] = _words(asker.runner, one, text)
    except Unusable as fault:
        skips.append(skip(question, fault, f"{Mentions.name} dependence"))
    if one.assignment.preview and (shown := one.message.shown.pixels()):
        files = preview_files(question, shown, None, {}, None)
    return Result(sample, tables, skips, files)


def _words(runner: Runner, one: _Asked, text: str) -> pa.Table:
    lent = (replace(one.message, shown=ReplaceImage(shown)) for _, shown in one.donors)
    expected, scores = Expected("description", text), []
    requests = [
        Request(message, expected, {"answer", "tokens"}, unedited=one.message)
        for message in (one.message, *lent)
    ]
    for reading in _read(runner, requests):
        if isinstance(reading, Unusable):
            raise reading
        if not np.isfinite(reading.token_log_p[0]).all():
            raise NOT_FINITE
        scores.append(reading.token_log_p[0])
        pieces = reading.pieces
    words = word_scores(text, pieces, scores[0], np.array(scores[1:]))
    columns = {name: pa.array(values.tolist()) for name, values in words.items()}
    return rows(one.assignment.question.sample, (len(words),), **columns)
