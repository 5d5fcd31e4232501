"""A job's stages as tasks, and how each worker starts."""

import gc
import pickle
import sys
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import pyarrow as pa

from counterprobe.errors import InputError
from counterprobe.grounding.blocks import Block
from counterprobe.grounding.data.screening import Scene
from counterprobe.grounding.extension import Extension
from counterprobe.grounding.method.answers import KIND_NAMES
from counterprobe.grounding.method.halves import SURVEY, Choices, choices
from counterprobe.grounding.method.probe import ReadyProbe
from counterprobe.grounding.method.runner import Model
from counterprobe.grounding.settings import Grounding
from counterprobe.grounding.worker import LeadIns, Surveyor, Worker
from counterprobe.grounding.worker.asker import Asker
from counterprobe.inputs.digests import UNKNOWN, library_folders, object_digest
from counterprobe.runs import REPLIES, SAMPLES, Result, StoredRun, Task, Work
from counterprobe.runs.extending import sample_results

# Scenes on which each worker's runner may check itself, in order.
_REHEARSED_SCENES = 10
_LEAD_IN_QUESTIONS = 3


@dataclass
class Computation:
    settings: Grounding
    model: Model
    probes: Sequence[ReadyProbe]
    extension: Extension
    readable: Sequence[Scene]
    """Of the whole benchmark, whose first questions show the model's lead-ins."""
    only_surveyed: Sequence[Scene]
    """Scenes from elsewhere, on which a probe makes its choice."""

    @cached_property
    def users_code(self) -> str:
        """A digest of the user's own probes."""
        return object_digest([probe.code for probe in self.probes if probe.is_users])

    def run(self, work: Work) -> None:
        model = self.model
        blocks, lacking = self.extension.left(work)
        model.require(self.settings, {need for probe in self.probes for need in probe.takes})
        for stored in work.results(REPLIES):
            model.recall(dict(zip(*stored.tables[REPLIES].to_pydict().values(), strict=True)))
        try:
            self._survey(work, blocks)
            chosen = choices(self.probes, work.results(SURVEY), self.settings.seed)
            self._stage(work, SAMPLES, blocks, chosen, lacking)
        except BaseException:
            work.record(**model.close())
            if replies := model.replies():
                table = pa.table({"request": [*replies], "reply": [*replies.values()]})
                work.store(REPLIES, Result(0, {REPLIES: table}))
            raise
        work.record(**model.close())
        work.forget(REPLIES)

    def require_resumable(self, run: StoredRun) -> None:
        """A user's probe may be repaired between runs, if it still asks what it asked before."""
        self.model.resume(run.recorded)
        if run.recorded.get("probe_code") == self.users_code != UNKNOWN:
            return
        names = {probe.name for probe in self.probes if probe.is_users}
        digests: dict[int, dict[str, str]] = defaultdict(dict)
        for result in sample_results(run):
            for skip in (skip for skip in result.skips if skip.part in names):
                digests[result.key][skip.part] = ""
            if rows := result.tables.get("trial_digests"):
                digests[result.key] |= {row["probe"]: row["digest"] for row in rows.to_pylist()}
        if not (tried := names & {name for by_probe in digests.values() for name in by_probe}):
            return
        probes = [probe for probe in self.probes if probe.name in tried]
        chosen = choices(probes, run.results(SURVEY), self.settings.seed)
        lead_ins = run.recorded.get("lead_ins", {})
        worker = _start(Worker, self.settings, self.model, probes, chosen, (), lead_ins)
        for block in self.extension.blocks:
            if (sample := worker.first_changed(block, digests)) is not None:
                raise InputError(
                    f"{run.path} holds another run: the probe {' or '.join(sorted(tried))} has "
                    f"changed, and asks for other trials on sample {sample}. Restore it to resume, "
                    "or choose another --out."
                )

    def _survey(self, work: Work, blocks: Sequence[Block]) -> None:
        surveying = [probe.name for probe in self.probes if probe.surveys]
        places = {n: moves for block in blocks for n, moves in block.places.items()}
        scenes = (*self.only_surveyed, *self._scenes) if surveying else ()
        alone = [Block([scene]).with_places(places) for scene in scenes]
        wanted = {sample for block in alone for sample in block.assignments}
        surveyed = {result.key for result in work.results(SURVEY)}
        if work.recorded.get("surveying", []) != surveying or not surveyed <= wanted:
            work.forget(SURVEY)
            work.record(surveying=surveying)
        if surveying:
            self._stage(work, SURVEY, alone, {}, set())

    def _stage(
        self,
        work: Work,
        stage: str,
        blocks: Sequence[Block],
        chosen: Mapping[str, Choices],
        again: Set[int],
    ) -> None:
        kind, label = (Surveyor, "Survey") if stage == SURVEY else (Worker, "Questions")
        # A run begun on a GPU goes on in the same precision on a CPU.
        dtype = work.recorded.get("dtype", self.settings.dtype)
        # Workers get neither the records nor the probes from these. Any mask suits crossed.
        settings = replace(self.settings, dtype=dtype, questions="", model="", probes=["crossed"])
        first = self._scenes[:_REHEARSED_SCENES]
        lead_ins = work.recorded.get("lead_ins") or self._lead_ins()
        probes = _Portable(self.probes)
        start = partial(_start, kind, settings, self.model, probes, chosen, first, lead_ins)
        tasks = [Task([*b.assignments], b, [f for s in b.scenes for f in s.files]) for b in blocks]
        work.map(stage, tasks, start, label=label, threads=self.model.threads, again=again)
        # The worker's cycles would keep its model in memory.
        gc.collect()

    @cached_property
    def _scenes(self) -> list[Scene]:
        """In the records' order, since that of the blocks depends on the seed and the probes."""
        scenes = (s for block in self.extension.blocks for s in block.scenes if not s.only_lends)
        return sorted(scenes, key=lambda scene: scene.samples[0].question.sample)

    def _lead_ins(self) -> LeadIns:
        if not self.model.abilities.lead_in:
            return {}
        if self.settings.answer_prefix is not None:
            return dict.fromkeys(KIND_NAMES, self.settings.answer_prefix.strip())
        firsts: dict[str, list[Scene]] = defaultdict(list)
        asked = ((scene, sample) for scene in self.readable for sample in scene.samples)
        for scene, sample in sorted(asked, key=lambda pair: pair[1].question.sample):
            kind = sample.question.kind
            if kind in KIND_NAMES and len(firsts[kind]) < _LEAD_IN_QUESTIONS:
                firsts[kind].append(replace(scene, samples=[sample]))
        return dict(firsts)


def _start(
    kind: type[Worker],
    settings: Grounding,
    model: Model,
    probes: Sequence[ReadyProbe] | bytes,
    chosen: Mapping[str, Choices],
    first: Sequence[Scene],
    lead_ins: LeadIns,
) -> Worker:
    try:
        unpacked = pickle.loads(probes) if isinstance(probes, bytes) else probes
    except ImportError as error:
        raise InputError(
            f"A worker cannot load your probe ({error}). Only the probe's own file is sent to "
            "workers, so install what it imports there, or move that code into the file."
        ) from None
    return kind(Asker(model.open(settings), settings, unpacked, chosen), first, lead_ins)


class _Portable(list[ReadyProbe]):
    """Takes the code of the user's probes along to workers, which may not be able to import it.

    It arrives as bytes. Dask's scheduler would unpack anything else, and send on only its name.
    """

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[bytes]]:
        import cloudpickle

        names = {type(probe.code).__module__ for probe in self}
        files = {name: getattr(sys.modules.get(name), "__file__", None) for name in names}
        modules = [
            sys.modules[name]
            for name, file in files.items()
            if file and not file.startswith(library_folders())
        ]
        for module in modules:
            cloudpickle.register_pickle_by_value(module)
        try:
            return bytes, (cloudpickle.dumps(list(self)),)
        finally:
            for module in modules:
                cloudpickle.unregister_pickle_by_value(module)
