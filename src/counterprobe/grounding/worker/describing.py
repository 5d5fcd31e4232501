"""The mentions probe's work: describe a batch of images, and score each text under its donors."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from counterprobe.grounding.data.unusable import Unusable
from counterprobe.grounding.method.answers import Expected
from counterprobe.grounding.method.dependence import word_scores
from counterprobe.grounding.method.edits import ReplaceImage
from counterprobe.grounding.method.probes.mentions import Mentions
from counterprobe.grounding.method.runner import Reading, Request
from counterprobe.grounding.report.previews import preview_files
from counterprobe.grounding.tables import rows
from counterprobe.grounding.worker.plan import Plan
from counterprobe.grounding.worker.rows import sample_rows
from counterprobe.runs import Result


def describe(plans: Sequence[Plan]) -> Iterator[Result]:
    """A plan's trials are the repairs under which it is described again."""
    texts: dict[Plan, dict[str, str]] = {plan: {} for plan in plans}
    for name in ("clean", *sorted({name for plan in plans for name in plan.trials})):
        if batch := [p for p in plans if p.has_rows and name in ("clean", *p.trials)]:
            readings = batch[0].asker.read([_request(plan, name) for plan in batch])
            for plan, reading in zip(batch, readings, strict=True):
                if isinstance(reading, Reading):
                    texts[plan][name] = reading.text
                else:
                    plan.skip(reading, "" if name == "clean" else name)
    for plan, written in texts.items():
        if "clean" in written:
            yield _result(plan, written)
        else:
            yield Result(plan.question.sample, skips=plan.skips)


def _request(plan: Plan, name: str) -> Request:
    edits = plan.trials[name][0].target.inner_edits if name in plan.trials else ()
    most = plan.asker.probes[Mentions.name].code.max_new_tokens
    return Request(plan.message, Expected("description", ""), edits=edits, generate=most)


def _result(plan: Plan, texts: Mapping[str, str]) -> Result:
    question, text = plan.question, texts["clean"]
    tables = sample_rows(plan, answer=", ".join(question.answers), generated=text)
    written = {"variant": pa.array(list(texts)), "text": pa.array(list(texts.values()))}
    tables["descriptions"] = rows(question.sample, (len(texts),), **written)
    known = {"annotated_objects": question.answers, "absent_objects": question.origin.absent}
    for name, objects in known.items():
        if objects is not None:
            names = pa.array(objects, pa.string())
            tables[name] = rows(question.sample, (len(names),), object=names)
    try:
        if text and plan.donors and plan.asker.runner.scores_text:
            tables["description_words"] = _words(plan, text)
    except Unusable as fault:
        plan.skip(fault, f"{Mentions.name} dependence")
    files = preview_files(question, plan.shown, None, {}, None) if plan.assignment.preview else {}
    return Result(question.sample, tables, plan.skips, files)


def _words(plan: Plan, text: str) -> pa.Table:
    lent = (replace(plan.message, shown=ReplaceImage(shown)) for _, shown in plan.donors)
    requests = [
        Request(message, Expected("description", text), {"answer", "tokens"}, unedited=plan.message)
        for message in (plan.message, *lent)
    ]
    scores = []
    for reading in plan.asker.read(requests):
        if isinstance(reading, Unusable):
            raise Unusable(*reading.args)
        scores.append(reading.token_log_p[0])
        pieces = reading.pieces
    words = word_scores(text, pieces, scores[0], np.array(scores[1:]))
    columns = {name: pa.array(values.tolist()) for name, values in words.items()}
    return rows(plan.question.sample, (len(words),), **columns)
