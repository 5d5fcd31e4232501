"""From one sample's readings to its rows in the run's tables."""

from collections import defaultdict
from typing import Any

import numpy as np
import pyarrow as pa
from scipy.special import logsumexp

from counterprobe.grounding.data.screening import Assignment, Scene, skip
from counterprobe.grounding.data.unusable import Unusable
from counterprobe.grounding.method.edits import CLEAN, Bias, Variant
from counterprobe.grounding.method.probe import readouts_of
from counterprobe.grounding.method.readouts import ANSWER, ATTENTION, Kept
from counterprobe.grounding.method.runner import NO_SCORES, Reading
from counterprobe.grounding.method.trial_rows import Tables, control_cell_rows
from counterprobe.grounding.report.previews import preview_files
from counterprobe.grounding.tables import CLEAN_ANSWERS, rows
from counterprobe.grounding.worker.plan import Plan
from counterprobe.inputs.user_code import describe_failure
from counterprobe.runs import Result

NOT_FINITE = Unusable(
    "non_finite", "A state is NaN, infinite or zero. Try --dtype float32 or bfloat16."
)
OUT_OF_MEMORY = Unusable(
    "out_of_memory", "Even one pass does not fit in memory. Free some, or use a larger device."
)


def sample_row(scene: Scene, assignment: Assignment) -> pa.Table:
    question = assignment.question
    return rows(
        question.sample,
        (1,),
        image=question.image,
        label=question.label,
        question=question.text,
        cluster=scene.cluster,
        # The conclusion fills it in from the table `fields`.
        group=pa.nulls(1, pa.string()),
        id=question.id,
    )


class Rows:
    """Takes a sample's readings as they come, and makes its result of them."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self.pending = plan, len(plan.wanted)
        runner, trials = plan.asker.runner, (t for own in plan.trials.values() for t in own)
        self._kept = Kept(
            plan.question,
            runner.layout(plan.message),
            runner.attention_layers,
            plan.asker.settings.per_head,
            {v for t in trials if not t.at for v in (t.target, *t.controls)},
        )
        self._unedited: dict[Variant, Reading] = {}
        self._generated = ""
        self._faults: dict[Variant, Unusable] = {}

    def take(self, variant: Variant, role: str, reading: Reading | Unusable) -> None:
        plan, kept = self.plan, self._kept
        base = plan.held_against.get(variant, CLEAN)
        if isinstance(reading, Unusable):
            self._faults[variant] = reading
        elif not reading.is_finite:
            self._faults[CLEAN] = NOT_FINITE
        elif role == "generated":
            self._generated = reading.text
        elif role == "reference":
            kept.reference = kept.on_cells(reading)
        elif fault := self._faults.get(CLEAN) or self._faults.get(base):
            self._faults[variant] = fault
        elif self._cannot_shift(variant, reading):
            self._faults[variant] = NO_SCORES
        else:
            clean = self._unedited.setdefault(base, reading)
            for readout, probe in plan.wanted[variant].items():
                try:
                    kept.values[readout][variant] = readout.keep(kept, variant, reading, clean)
                # The user's code can fail in any way.
                except Exception as error:
                    if readout.function is None:
                        raise
                    problem = f"has a readout, {readout.name}, that raised"
                    raise plan.failure(probe, f"{problem} {describe_failure(error)}") from error

    def _cannot_shift(self, variant: Variant, reading: Reading) -> bool:
        shifts = any(isinstance(edit, Bias) and edit.nats for edit in variant.edits)
        return shifts and self.plan.question.kind != "open" and not reading.has_scores

    def abandoned(self, fault: Unusable) -> Result:
        self.pending = 0
        return Result(self.plan.question.sample, skips=[skip(self.plan.question, fault)])

    def result(self) -> Result:
        plan, question = self.plan, self.plan.question
        if fault := self._faults.get(CLEAN):
            return self.abandoned(fault)
        parts, skips, done = [self._about()], list(plan.skips), {}
        for name, trials in plan.trials.items():
            faults = (self._faults.get(variant) for trial in trials for variant in trial.variants)
            if fault := next(filter(None, faults), None):
                skips.append(skip(question, fault, name))
                continue
            done[name] = trials
            if name in plan.stored:
                continue
            for readout in readouts_of(plan.asker.probes[name][0]):
                parts += readout.tables(self._kept, name, trials, self._donor)
            parts.append(control_cell_rows(question.sample, name, trials))
        if plan.trials and not done:
            return Result(question.sample, skips=skips)
        for name, digest in plan.digests.items():
            parts.append({"trial_digests": rows(question.sample, (1,), probe=name, digest=digest)})
        tables = defaultdict(list)
        for table, piece in (item for part in parts for item in part.items()):
            tables[table].append(piece)
        files = {}
        if plan.assignment.preview:
            maps = ATTENTION.for_preview(self._kept)
            files = preview_files(question, plan.shown, self._kept.layout, done, maps)
        joined = {name: pa.concat_tables(pieces) for name, pieces in tables.items()}
        return Result(question.sample, joined, skips, files)

    def _about(self) -> Tables:
        plan, question, log_p = self.plan, self.plan.question, self._unedited[CLEAN].log_p
        closed = question.kind != "open" and len(log_p)
        answered = self._kept.values[ANSWER][CLEAN] | {
            "sample": question.sample,
            "kind": question.kind,
            "answer": plan.expected.answer,
            "generated": self._generated,
            "on_candidates": np.exp(logsumexp(log_p)) if closed else None,
        }
        if not plan.expected.answer:
            answered["correct"] = None
        return {
            "samples": sample_row(plan.scene, plan.assignment),
            "clean_answers": pa.Table.from_pylist([answered], CLEAN_ANSWERS),
        }

    def _donor(self, variant: Variant) -> dict[str, Any]:
        if scene := self.plan.donor_in(variant):
            return {"donor": scene.samples[0].question.sample, "donor_cluster": scene.cluster}
        return {}
