"""The mentions probe's work: describe a batch of images, and score each text under its donors."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from counterprobe.grounding.data.screening import skip
from counterprobe.grounding.data.unusable import Unusable
from counterprobe.grounding.method.answers import Expected
from counterprobe.grounding.method.dependence import word_scores
from counterprobe.grounding.method.edits import ReplaceImage
from counterprobe.grounding.method.probes.mentions import Mentions
from counterprobe.grounding.method.runner import Reading, Request, Runner
from counterprobe.grounding.report.previews import preview_files
from counterprobe.grounding.tables import CLEAN_ANSWERS, rows
from counterprobe.grounding.worker.plan import Plan
from counterprobe.grounding.worker.rows import NOT_FINITE, OUT_OF_MEMORY, sample_row
from counterprobe.runs import Result

_ANY_TEXT = Expected("description", "")


def describe(plans: Sequence[Plan]) -> Iterator[Result]:
    """A plan's trials are the repairs under which it is described again."""
    yield from (Result(p.question.sample, skips=p.skips) for p in plans if not p.served)
    texts: dict[Plan, dict[str, str]] = {plan: {} for plan in plans if plan.served}
    for name in ("clean", *sorted({name for plan in texts for name in plan.trials})):
        if own := [plan for plan in texts if name in ("clean", *plan.trials)]:
            readings = _read(own[0].asker.runner, [_request(plan, name) for plan in own])
            for plan, reading in zip(own, readings, strict=True):
                if isinstance(reading, Reading):
                    texts[plan][name] = reading.text
                else:
                    plan.skips.append(skip(plan.question, reading, name * (name != "clean")))
    for plan, written in texts.items():
        result = Result(plan.question.sample)
        result = _result(plan, written) if "clean" in written else result
        may_fit_later = any(own.reason == OUT_OF_MEMORY.reason for own in plan.skips)
        yield replace(result, skips=plan.skips, provisional=may_fit_later)


def _request(plan: Plan, name: str) -> Request:
    edits = plan.trials[name][0].target.inner_edits if name in plan.trials else ()
    most = plan.asker.probes[Mentions.name][1].parameters["max_new_tokens"]
    return Request(plan.message, _ANY_TEXT, edits=edits, generate=most)


def _read(runner: Runner, requests: Sequence[Request]) -> list[Reading | Unusable]:
    try:
        return runner.read(requests)
    except MemoryError:
        if not (half := len(requests) // 2):
            return [OUT_OF_MEMORY]
    return [*_read(runner, requests[:half]), *_read(runner, requests[half:])]


def _result(plan: Plan, texts: Mapping[str, str]) -> Result:
    question, text = plan.question, texts["clean"]
    sample, objects = question.sample, pa.array(question.answers, pa.string())
    answered = {"sample": sample, "kind": question.kind, "generated": text}
    answered["answer"] = ", ".join(question.answers)
    written = {"variant": pa.array(list(texts)), "text": pa.array(list(texts.values()))}
    tables = {
        "samples": sample_row(plan.scene, plan.assignment),
        "clean_answers": pa.Table.from_pylist([answered], CLEAN_ANSWERS),
        "descriptions": rows(sample, (len(texts),), **written),
        "annotated_objects": rows(sample, (len(objects),), object=objects),
    }
    if (absent := question.origin.absent) is not None:
        tables["absent_objects"] = rows(
            sample, (len(absent),), object=pa.array(absent, pa.string())
        )
    try:
        if text and plan.donors and plan.asker.runner.scores_text:
            tables["description_words"] = _words(plan, text)
    except Unusable as fault:
        plan.skips.append(skip(question, fault, f"{Mentions.name} dependence"))
    files = preview_files(question, plan.shown, None, {}, None) if plan.assignment.preview else {}
    return Result(sample, tables, files=files)


def _words(plan: Plan, text: str) -> pa.Table:
    lent = (replace(plan.message, shown=ReplaceImage(shown)) for _, shown in plan.donors)
    expected, scores = Expected("description", text), []
    requests = [
        Request(message, expected, {"answer", "tokens"}, unedited=plan.message)
        for message in (plan.message, *lent)
    ]
    for reading in _read(plan.asker.runner, requests):
        if isinstance(reading, Unusable):
            raise reading
        if not np.isfinite(reading.token_log_p[0]).all():
            raise NOT_FINITE
        scores.append(reading.token_log_p[0])
        pieces = reading.pieces
    words = word_scores(text, pieces, scores[0], np.array(scores[1:]))
    columns = {name: pa.array(values.tolist()) for name, values in words.items()}
    return rows(plan.question.sample, (len(words),), **columns)
