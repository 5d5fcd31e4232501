"""A job's stages as tasks, and how each worker starts."""

import gc
import pickle
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import pyarrow as pa

from counterprobe.errors import InputError
from counterprobe.grounding.data.screening import Scene
from counterprobe.grounding.dealing import numbers_of
from counterprobe.grounding.extension import Extension
from counterprobe.grounding.method.answers import KIND_NAMES
from counterprobe.grounding.method.halves import SURVEY, choices
from counterprobe.grounding.method.probe import (
    Description,
    Probe,
)
from counterprobe.grounding.method.runner import Model
from counterprobe.grounding.settings import Grounding
from counterprobe.grounding.worker import Block, Worker
from counterprobe.grounding.worker.survey import Surveyor
from counterprobe.inputs.digests import library_folders
from counterprobe.runs import REPLIES, SAMPLES, Result, Task, Work

# Scenes on which each worker's runner may check itself, in order.
_REHEARSED_SCENES = 10
_LEAD_IN_QUESTIONS = 3


def compute(
    settings: Grounding,
    model: Model,
    probes: Sequence[Probe],
    extension: Extension,
    readable: Sequence[Scene],
    work: Work,
) -> None:
    blocks, lacking = extension.left(work)
    model.require(settings, {need for probe in probes for need in Description.of(probe).takes})
    # A run begun on a GPU goes on in the same precision on a CPU. The records stay behind.
    dtype = work.recorded.get("dtype", settings.dtype)
    light = replace(settings, dtype=dtype, questions="", model="", probes=("crossed",))
    # In the records' order, since that of the blocks depends on the seed and the probes.
    scenes = sorted(
        (s for b in blocks for s in b.scenes if not s.only_lends),
        key=lambda s: s.samples[0].question.sample,
    )
    lead_ins = work.recorded.get("lead_ins") or _lead_ins(settings, readable)
    lead_ins = lead_ins if model.abilities.lead_in else {}

    surveying = [probe.name for probe in probes if Description.of(probe).surveys]
    surveyed = {result.key for result in work.results(SURVEY)}
    if work.recorded.get("surveying", []) != surveying or not surveyed <= extension.samples:
        work.forget(SURVEY)
        work.record(surveying=surveying)

    def run(stage: str, kind: type[Worker], own: Sequence[Block], label: str, *more: Any) -> None:
        first, found = scenes[:_REHEARSED_SCENES], work.recorded.get("lead_ins") or lead_ins
        start = partial(_start, kind, light, model, _Portable(probes), first, found, *more)
        tasks = [Task(numbers_of(b.scenes), b, [f for s in b.scenes for f in s.files]) for b in own]
        again = lacking if stage == SAMPLES else set()
        work.map(stage, tasks, start, label=label, threads=model.threads, again=again)
        # The worker's cycles would keep its model in memory.
        gc.collect()

    for stored in work.results(REPLIES):
        model.recall(dict(zip(*stored.tables[REPLIES].to_pydict().values(), strict=True)))
    try:
        if surveying:
            places = {n: moves for block in blocks for n, moves in block.places.items()}
            alone = [Block([s], {n: places.get(n, ()) for n in numbers_of([s])}) for s in scenes]
            run(SURVEY, Surveyor, alone, "Survey")
        chosen = choices(probes, work.results(SURVEY), settings.seed)
        run(SAMPLES, Worker, blocks, "Questions", chosen)
    except BaseException:
        work.record(**model.close())
        if replies := model.replies():
            table = pa.table({"request": [*replies], "reply": [*replies.values()]})
            work.store(REPLIES, Result(0, {REPLIES: table}))
        raise
    work.record(**model.close())
    work.forget(REPLIES)


def _lead_ins(settings: Grounding, scenes: Sequence[Scene]) -> dict[str, Any]:
    """For each kind of answer, the lead-in that was given or the first questions of that kind."""
    if settings.answer_prefix is not None:
        return dict.fromkeys(KIND_NAMES, settings.answer_prefix.strip())
    firsts: dict[str, list[Scene]] = defaultdict(list)
    asked = ((scene, sample) for scene in scenes for sample in scene.samples)
    for scene, sample in sorted(asked, key=lambda pair: pair[1].question.sample):
        if (kind := sample.question.kind) in KIND_NAMES and len(firsts[kind]) < _LEAD_IN_QUESTIONS:
            firsts[kind].append(replace(scene, samples=[sample]))
    return dict(firsts)


def _start(
    kind: type[Worker], settings: Grounding, model: Model, probes: Any, *others: Any
) -> Worker:
    try:
        probes = pickle.loads(probes) if isinstance(probes, bytes) else probes
    except ImportError as error:
        raise InputError(
            f"A worker cannot load your probe ({error}). Only the probe's own file is sent to "
            "workers, so install what it imports there, or move that code into the file."
        ) from None
    return kind(settings, model.open(settings), probes, *others)


class _Portable(list[Probe]):
    """Takes the code of the user's probes along to workers, which may not be able to import it.

    It arrives as bytes. Dask's scheduler would unpack anything else, and send on only its name.
    """

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[bytes]]:
        import cloudpickle

        names = {type(probe).__module__ for probe in self}
        files = {name: getattr(sys.modules.get(name), "__file__", None) for name in names}
        own = [
            sys.modules[name]
            for name, file in files.items()
            if file and not file.startswith(library_folders())
        ]
        for module in own:
            cloudpickle.register_pickle_by_value(module)
        try:
            return bytes, (cloudpickle.dumps(list(self)),)
        finally:
            for module in own:
                cloudpickle.unregister_pickle_by_value(module)
