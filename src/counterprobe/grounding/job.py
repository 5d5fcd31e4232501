"""From the settings to tasks: everything that is read and checked before a model is loaded."""

import gc
import pickle
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from counterprobe.errors import InputError
from counterprobe.grounding.data.questions import (
    Question,
    full_digest,
    read_questions,
)
from counterprobe.grounding.data.screening import Scene, screen, skip
from counterprobe.grounding.data.unusable import Unusable
from counterprobe.grounding.method.answers import KIND_INSTRUCTIONS, Expected, instruction_for
from counterprobe.grounding.method.probe import (
    NEEDS,
    Description,
    Probe,
    is_users,
    readouts_of,
    wish,
)
from counterprobe.grounding.method.probes import chosen_probes
from counterprobe.grounding.settings import Grounding
from counterprobe.inputs.digests import UNKNOWN, library_folders, object_digest
from counterprobe.models.hub import locate_model
from counterprobe.report import counted
from counterprobe.runs import SAMPLES, Job, Skip, StoredRun, Task, Work
from counterprobe.stats.donors import donor_blocks

# Scenes that each worker may try, in order, for the check of the fast engine.
_TRIAL_SCENES = 10
_LEAD_IN_QUESTIONS = 3


def prepare(settings: Grounding) -> Job:
    probes = chosen_probes(settings)
    described = [Description.of(probe) for probe in probes]
    _require_effect(settings, described)
    questions = read_questions(
        settings.questions,
        settings.question_type or "localization",
        settings.boxes,
        columns=dict(settings.columns),  # type: ignore[arg-type]
        masks=settings.masks,
        classes=settings.classes,
        limit=settings.limit,
    )
    expected = [Expected.of(q, settings.question_type) for q in questions if not q.fault]
    _require_answers(described, expected)
    screened = screen(
        settings.questions,
        questions,
        settings.images,
        needs=_needs(settings, described, questions),
        by=settings.by,
        donors_by=settings.donors_by,
        previews=settings.previews,
    )
    blocks, skips, notes = _blocks(settings, described, screened.scenes)
    model, inputs, facts = _model(settings)
    kinds = sorted({answer.kind for answer in expected})
    instructions = {kind: instruction_for(settings, kind) for kind in kinds}
    inputs |= {
        "questions": full_digest(questions, [settings.by, settings.donors_by]),
        "images": screened.digest_of_all,
        "instructions": object_digest(instructions),
        "probes": object_digest([_declared(probe) for probe in probes]),
    }
    facts |= {
        "instruction": instruction_for(settings, None),
        "instructions": instructions,
        "probes": [vars(description) for description in described],
        "probe_code": object_digest([probe for probe in probes if is_users(probe)]),
        "input_warnings": [*screened.warnings, *notes, *_notes(settings, described, questions)],
    }
    return Job(
        len(questions),
        inputs,
        partial(_compute, settings, model, probes, blocks),
        skips=[*screened.skips, *skips],
        recorded=facts,
        files=("previews/[0-9]*.jpg", "previews/[0-9]*.json"),
        verify=partial(_require_same_trials, settings, model, probes, blocks, facts["probe_code"]),
    )


def _declared(probe: Probe) -> list[Any]:
    """What must stay the same on a resume. A release may word its own probes anew."""
    own = Description.of(probe)
    words = vars(own) if is_users(probe) else None
    return [own.name, own.version, own.parameters, readouts_of(probe), words]


def _require_same_trials(
    settings: Grounding,
    model: Any,
    probes: Sequence[Probe],
    blocks: Sequence[Sequence[Scene]],
    code: str,
    run: StoredRun,
) -> None:
    """A user's probe may be repaired between runs, if it still asks what it asked before."""
    if code != UNKNOWN and code == run.recorded.get("probe_code", code):
        return
    from counterprobe.grounding.worker import Worker

    whole = run.tables if run.manifest["state"] == "complete" else []
    skips = list(run.table("skipped").itertuples()) if whole else []
    tables = [run.table("trial_digests")] if "trial_digests" in whole else []
    for result in run.results(SAMPLES):
        skips += result.skips
        tables += [t.to_pandas() for name, t in result.tables.items() if name == "trial_digests"]
    own = {probe.name for probe in probes if is_users(probe)}
    stored = {found.sample: "" for found in skips if found.part in own}
    stored |= {row.sample: row.digest for rows in tables for row in rows.itertuples()}
    worker = Worker(settings, model, probes, (), run.recorded.get("lead_ins", {}))
    for block in blocks:
        if (sample := worker.first_changed(block, stored)) is not None:
            raise InputError(
                f"{run.path} holds another run: the probe {' or '.join(sorted(own))} has changed, "
                f"and asks for other trials on sample {sample}. Restore it to resume, or choose "
                "another --out."
            )


def _require_effect(settings: Grounding, probes: Sequence[Description]) -> None:
    if settings.per_head and not any("attention" in probe.readouts for probe in probes):
        raise InputError("--per-head scores attention heads. Add --probe attention.")
    asks_for_donors = settings.donors_by is not None or settings.donors != Grounding.donors
    if asks_for_donors and not any("donors" in probe.needs for probe in probes):
        raise InputError("--donors and --donors-by have no effect here. Add --probe image.")


def _require_answers(probes: Sequence[Description], expected: Sequence[Expected]) -> None:
    needy = [probe.name for probe in probes if "answer" in probe.takes]
    if needy and expected and not any(answer.answer for answer in expected):
        raise InputError(
            f"The {needy[0]} probe needs the expected answers, since a model's own answer would "
            "favour its own image, and no record has one. Name their column with --column "
            "answer=NAME."
        )


def _needs(
    settings: Grounding, probes: Sequence[Description], questions: Sequence[Question]
) -> dict[str, set[str]]:
    """What each probe, and each part that a probe can do without, needs of a record."""
    offered = {"label"} if any(question.label for question in questions) else set()
    if any(q.boxes.written is not None or q.boxes.has_shape for q in questions):
        offered |= {"boxes", "pixels"}
    if any(Expected.of(question, settings.question_type).answer for question in questions):
        offered |= {"answer"}
    needs = {}
    for probe in probes:
        needs[probe.name] = probe.takes | ({"boxes"} if settings.require_boxes else set())
        for want in offered.intersection(probe.wants):
            needs[wish(probe.name, want)] = needs[probe.name] | NEEDS[want]
    for needed in needs.values():
        needed |= {"shape"} if settings.shapes and "boxes" in needed else set()
    return dict(sorted(needs.items()))


def _notes(
    settings: Grounding, probes: Sequence[Description], questions: Sequence[Question]
) -> list[str]:
    """What the user should know about how the records were taken."""
    notes, readable = [], [question for question in questions if not question.fault]
    if not any(question.answer or question.templated for question in readable):
        kinds = {Expected.of(question, settings.question_type).kind for question in readable}
        taken = "yes" if kinds == {"yes_no"} else "the first token that the model gives unmasked"
        notes.append(
            f"No answer column was found, so the expected answer is taken to be {taken}. If the "
            "records have one, name it with --column answer=NAME."
        )
    if any({"state", "attention"}.intersection(probe.readouts) for probe in probes):
        other = sum(
            question.basic_layout
            and instruction_for(settings, Expected.of(question, settings.question_type).kind)
            != instruction_for(settings, None)
            for question in readable
        )
        if other:
            notes.append(
                f"In {other:,} of the records the answer is neither yes nor no. Their answers are "
                "scored under the instruction for their kind, but states and attention are read "
                "under the yes-or-no one. For open questions, give --question-type attribute."
            )
    on_grid = any("boxes" in (*probe.needs, *probe.wants) for probe in probes)
    if on_grid and not settings.shapes and any(q.boxes.shape_is_optional for q in readable):
        notes.append(
            "The objects have polygons or masks as well as boxes, and their cells were taken from "
            "the boxes. Add --shapes to take them from the shapes."
        )
    return notes


def _blocks(
    settings: Grounding, probes: Sequence[Description], scenes: Sequence[Scene]
) -> tuple[list[list[Scene]], list[Skip], list[str]]:
    """The scenes that are computed together: each alone, or in blocks of donors."""
    takers = {probe.name for probe in probes if "donors" in probe.needs}
    copies: dict[str, list[Scene]] = defaultdict(list)
    groups: dict[str, Counter[str | None]] = defaultdict(Counter)
    for scene in scenes:
        if asking := [sample for sample in scene.samples if takers.intersection(sample.probes)]:
            copies[scene.cluster].append(scene)
            groups[scene.cluster].update(sample.donor_group for sample in asking)
    commonest = {
        name: max(sorted(own, key=str), key=own.__getitem__) for name, own in groups.items()
    }
    dealt = donor_blocks(commonest, settings.donors, settings.seed)
    remedy = "Give more images or fewer --donors" + (
        ", or a coarser --donors-by." if settings.donors_by else "."
    )
    if commonest and not dealt:
        within = f" with one value of {settings.donors_by}" if settings.donors_by else ""
        most = max(Counter(commonest.values()).values())
        raise InputError(
            f"A block of donors needs {settings.donors + 1} different images, and there are only "
            f"{most}{within}. {remedy}"
        )
    blocks = [[scene for cluster in block for scene in copies[cluster]] for block in dealt]
    in_blocks = {scene.digest for block in blocks for scene in block}
    fault = Unusable("too_few_donors", f"Its group has too few images for a block. {remedy}")
    skips, notes = [], []
    for scene in (scene for scene in scenes if scene.digest not in in_blocks):
        for sample in scene.samples:
            skips += [
                skip(sample.question, fault, name)
                for name in sorted(takers)
                if name in sample.probes
            ]
        left = (
            replace(s, probes=tuple(p for p in s.probes if p not in takers)) for s in scene.samples
        )
        if samples := [sample for sample in left if sample.probes]:
            blocks.append([replace(scene, samples=samples)])
    if mixed := sum(len(own) > 1 for own in groups.values()):
        notes.append(
            f"On {counted(mixed, 'image')} the records differ in {settings.donors_by}. Each took "
            "its donors from the group of its commonest value."
        )
    return blocks, skips, notes


def _model(settings: Grounding) -> tuple[Any, dict[str, str], dict[str, Any]]:
    """What a worker opens, with its digests for the manifest and what the report says of it."""
    if not isinstance(settings.model, str | Path):
        from counterprobe.grounding.model.vision_language import require_support
        from counterprobe.models.loading import loaded_source

        require_support(settings.model, settings, (), settings.processor)
        digest = object_digest(settings.model)
        facts = {"model_name": loaded_source(settings.model).name, "model_revision": digest}
        inputs = {"model": digest, "processor": object_digest(settings.processor)}
        return settings.model, inputs, facts
    source = locate_model(settings.model, settings.base_model)
    facts = {
        "model_name": str(settings.model),
        "model_revision": source.revision or source.identity,
    }
    return source, {"model": source.identity}, facts


def _compute(
    settings: Grounding,
    model: Any,
    probes: Sequence[Probe],
    blocks: Sequence[Sequence[Scene]],
    work: Work,
) -> None:
    from counterprobe.grounding.model.vision_language import require_support

    needs = {need for probe in probes for need in Description.of(probe).takes}
    require_support(model, settings, needs, settings.processor)
    # A run begun on a GPU goes on in the same precision on a CPU. The records stay behind.
    dtype = work.recorded.get("dtype", settings.dtype)
    for_workers = replace(settings, dtype=dtype, questions="", model="", probes=("words",))
    scenes = [scene for block in blocks for scene in block]
    lead_ins = work.recorded.get("lead_ins") or _lead_ins(settings, scenes)
    start = partial(_start, for_workers, model, _Portable(probes), scenes[:_TRIAL_SCENES], lead_ins)
    tasks = [
        Task([sample.question.sample for scene in block for sample in scene.samples], block)
        for block in blocks
    ]
    work.map(SAMPLES, tasks, start, label="Questions")
    # The worker's cycles would keep the model in memory while the report is drawn.
    gc.collect()


def _lead_ins(settings: Grounding, scenes: Sequence[Scene]) -> dict[str, Any]:
    """For each kind of answer, the lead-in that was given or the first questions of that kind."""
    if settings.answer_prefix is not None:
        return dict.fromkeys(KIND_INSTRUCTIONS, settings.answer_prefix.strip())
    firsts: dict[str, list[Scene]] = defaultdict(list)
    # In the records' order, since that of the scenes depends on the seed and the probes.
    asked = ((scene, sample) for scene in scenes for sample in scene.samples)
    for scene, sample in sorted(asked, key=lambda pair: pair[1].question.sample):
        kind = Expected.of(sample.question, settings.question_type).kind
        if len(firsts[kind]) < _LEAD_IN_QUESTIONS:
            firsts[kind].append(replace(scene, samples=[sample]))
    return dict(firsts)


def _start(settings: Grounding, model: Any, probes: Any, *others: Any) -> Any:
    from counterprobe.grounding.worker import Worker

    try:
        probes = pickle.loads(probes) if isinstance(probes, bytes) else probes
    except ImportError as error:
        raise InputError(
            f"A worker cannot load your probe ({error}). Only the probe's own file is sent to "
            "workers, so install what it imports there, or move that code into the file."
        ) from None
    return Worker(settings, model, probes, *others)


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
