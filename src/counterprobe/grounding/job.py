"""From the settings to tasks: everything that is read and checked before a model is loaded."""

import gc
import pickle
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from counterprobe.errors import InputError
from counterprobe.grounding.data.benchmark import Benchmark, read_benchmark
from counterprobe.grounding.data.fields import field_table
from counterprobe.grounding.data.object_names import read_synonyms
from counterprobe.grounding.data.question import Kind, Question, questions_digest
from counterprobe.grounding.data.screening import BY_DESIGN, Scene, screen, skip
from counterprobe.grounding.data.unusable import Unusable
from counterprobe.grounding.extension import Extension, contexts
from counterprobe.grounding.method.answers import KIND_NAMES, instruction_for
from counterprobe.grounding.method.donors import by_count, in_parts
from counterprobe.grounding.method.halves import SURVEY, choices
from counterprobe.grounding.method.places import borrowed_places
from counterprobe.grounding.method.probe import (
    NEEDS,
    Description,
    Probe,
    is_users,
    readouts_of,
    wish,
)
from counterprobe.grounding.method.probes import chosen_probes
from counterprobe.grounding.method.probes.image import ImageAudit, wording_for
from counterprobe.grounding.method.probes.vgrefine import VgRefine
from counterprobe.grounding.method.runner import Model
from counterprobe.grounding.model.local import LocalModel
from counterprobe.grounding.sampling import as_audited, drawn, in_drawn_order, within
from counterprobe.grounding.settings import Grounding
from counterprobe.grounding.worker import Block, Worker
from counterprobe.grounding.worker.survey import Surveyor
from counterprobe.inputs.digests import UNKNOWN, library_folders, object_digest
from counterprobe.report import counted
from counterprobe.runs import SAMPLES, Job, Skip, StoredRun, Task, Work
from counterprobe.runs.extending import sample_results
from counterprobe.stats.donors import donor_blocks

# Scenes on which each worker's runner may check itself, in order.
_REHEARSED_SCENES = 10
_LEAD_IN_QUESTIONS = 3
_DESCRIBED_AT_ONCE = 16


def model_of(settings: Grounding) -> Model:
    """The one place that tells the kinds of model apart."""
    if settings.server is not None:
        from counterprobe.grounding.served.runner import ServedModel

        return ServedModel(settings.server, str(settings.model), settings.concurrency)
    return LocalModel(settings.model)


def benchmark_of(settings: Grounding) -> Benchmark:
    """The questions, unless mentions is the only probe; and for that, requests to describe."""
    if "mentions" not in settings.probes:
        return _read(settings, described=False)
    layout, long, notes = _read(settings, described=True)
    _, short, warnings = _read(settings, described=False) if settings.probes[1:] else ("", [], [])
    questions = [replace(q, sample=sample) for sample, q in enumerate([*short, *long])]
    return Benchmark(layout, questions, [*warnings, *notes])


def _read(settings: Grounding, *, described: bool) -> Benchmark:
    return read_benchmark(
        settings.questions,
        layout=settings.layout,
        columns=dict(settings.columns),  # type: ignore[arg-type]
        images=settings.images,
        boxes=settings.boxes,
        masks=settings.masks,
        classes=settings.classes,
        question_type=settings.question_type,
        limit=settings.limit,
        described=described,
    )


def prepare(settings: Grounding) -> Job:
    return planned(settings, model_of(settings))[0]


def planned(settings: Grounding, model: Model) -> tuple[Job, list[Probe], list[Block]]:
    probes = chosen_probes(settings, model.abilities)
    described = [Description.of(probe) for probe in probes]
    _require_effect(settings, probes, described)
    layout, questions, warnings = benchmark_of(settings)
    readable = [question for question in questions if not question.fault]
    _require_answers(described, [q for q in readable if q.kind != "description"])
    if settings.frames != Grounding.frames and not any(question.video for question in questions):
        raise InputError("--frames has no effect, since no record has a video. Leave it out.")
    needs = _needs(settings, described, questions)
    _require_heads(probes, needs)
    # Only its trials show whether a user's probe must be refused before the first request.
    if not any(map(is_users, probes)):
        model.reach()
    screened = screen(
        settings.questions,
        questions,
        settings.images,
        needs=needs,
        by=settings.by,
        donors_by=settings.donors_by,
        previews=settings.previews,
        frames=settings.frames,
    )
    dealt, skips, notes = _deal(settings, described, _of_kind(screened.scenes, long=False))
    to_describe, left_out, more = _deal(settings, described, _of_kind(screened.scenes, long=True))
    skips, notes = skips + left_out, notes + more
    noun, described = _worded(settings, probes, described, screened.scenes)
    uses_boxes = any("boxes" in needed for needed in needs.values())
    places = borrowed_places(screened.scenes) if uses_boxes else {}
    blocks = [Block(own, {n: places[n] for n in _numbers(own) if n in places}) for own in dealt]
    to_write = [Block(own) for own in in_drawn_order(to_describe, settings.seed)]
    asked, samples = _sampled(settings, questions, screened.readable, blocks, long=False)
    written, others = _sampled(settings, questions, screened.readable, to_write, long=True)
    taken_from_others, note = contexts(described, [*blocks, *to_write], samples), ""
    blocks, samples = asked + _batches([block.scenes for block in written]), samples | others
    if len(samples) < len(questions):
        note = f"This is a random sample of {len(samples):,} of the {len(questions):,} questions."
    extension = Extension(samples, taken_from_others, blocks)
    fields = field_table([q for q in questions if q.sample in samples], settings.by)
    identity = model.identify(settings)
    notes += _earlier_heads(settings, identity.digests.get("model"), screened.scenes)
    objects = _object_names(settings, readable)
    kinds = sorted({question.kind for question in readable})
    instructions = {kind: instruction_for(settings, Question(kind=kind)) for kind in kinds}
    code = object_digest([probe for probe in probes if is_users(probe)])
    job = Job(
        len(samples),
        {
            **identity.digests,
            **_digests(settings, questions, screened.readable, instructions),
            **({"boxes": screened.images_digest} if uses_boxes else {}),
            "fields": object_digest(fields.to_pydict()),
            "probes": object_digest([probe.name for probe in probes]),
            **{f"probe {p.name}": object_digest(_declared(settings, p)) for p in probes},
            **({"objects": object_digest(objects)} if objects else {}),
        },
        partial(_compute, settings, model, probes, extension, screened.readable),
        skips=[skip for skip in (*screened.skips, *skips) if skip.sample in samples],
        tables={"fields": fields},
        extension=extension,
        recorded={
            **identity.facts,
            **objects,
            "layout": layout,
            "cluster_noun": noun,
            "instructions": instructions,
            "probes": [vars(description) for description in described],
            "probe_code": code,
            "contexts": taken_from_others,
            "sample": note,
            "input_warnings": [
                *warnings,
                *screened.warnings,
                *notes,
                *_notes(settings, described, readable),
            ],
        },
        reads=identity.files,
        by_design=BY_DESIGN,
        files=("previews/[0-9]*.jpg", "previews/[0-9]*.json"),
        verify=partial(_require_same_trials, settings, model, probes, blocks, code),
    )
    return job, probes, blocks


def _digests(
    settings: Grounding,
    questions: Sequence[Question],
    scenes: Sequence[Scene],
    instructions: Mapping[Kind, str],
) -> dict[str, str]:
    """The requests for descriptions have their own, so that mentions can be added to a run."""
    digests = {}
    for long, name in enumerate(("", " to describe")):
        if own := [q for q in questions if (q.kind == "description") == long]:
            shown = ((c, s) for c in _of_kind(scenes, long=bool(long)) for s in c.samples)
            images = [(sample.question.sample, c.digest, c.cluster) for c, sample in shown]
            after = [text for kind, text in instructions.items() if (kind == "description") == long]
            digests[f"questions{name}"] = questions_digest(own, settings.donors_by)
            digests[f"images{name}"] = object_digest(sorted(images))
            digests[f"instructions{name}"] = object_digest(after)
    return digests


def _sampled(
    settings: Grounding,
    questions: Sequence[Question],
    scenes: Sequence[Scene],
    blocks: list[Block],
    *,
    long: bool,
) -> tuple[list[Block], set[int]]:
    """The blocks and the questions of `--sample`, which is dealt as the image probe would be."""
    questions = [q for q in questions if (q.kind == "description") == long]
    if settings.sample is None:
        return blocks, {question.sample for question in questions}
    lending, scenes = [Description("image", (), needs=["donors"])], _of_kind(scenes, long=long)
    dealt = _deal(settings, lending, [as_audited(settings, scene) for scene in scenes])[0]
    samples = drawn(settings, questions, scenes, dealt)
    blocks = within(blocks, samples, settings.previews)
    return blocks, samples.union(*(_numbers(block.scenes) for block in blocks))


def _object_names(settings: Grounding, questions: Sequence[Question]) -> dict[str, Any]:
    """What `ObjectNames` is made of, if there are descriptions to find annotated objects in."""
    classes = list(next((q.origin.classes for q in questions if q.origin.classes), ()))
    if settings.synonyms and not classes:
        raise InputError(
            "--synonyms has no effect without --probe mentions and annotated objects. Give COCO, "
            "VOC or YOLO annotations, or records with a column 'objects'."
        )
    synonyms = read_synonyms(settings.synonyms, classes) if settings.synonyms else []
    return {"classes": classes, "synonyms": synonyms} if classes else {}


def _of_kind(scenes: Sequence[Scene], *, long: bool) -> list[Scene]:
    """With only their requests for a description, or only their questions."""
    own = ([s for s in c.samples if (s.question.kind == "description") == long] for c in scenes)
    return [replace(scene, samples=kept) for scene, kept in zip(scenes, own, strict=True) if kept]


def _batches(blocks: Sequence[Sequence[Scene]]) -> list[Block]:
    """Writing a token costs little more for several blocks' images than for one's."""
    batches: list[list[Sequence[Scene]]] = []
    for block in blocks:
        if not batches or sum(map(len, batches[-1])) >= _DESCRIBED_AT_ONCE:
            batches.append([])
        batches[-1].append(block)
    return [Block([scene for block in own for scene in block], described=own) for own in batches]


def _numbers(scenes: Sequence[Scene]) -> list[int]:
    return [s.question.sample for scene in scenes if not scene.only_lends for s in scene.samples]


def _worded(
    settings: Grounding,
    probes: Sequence[Probe],
    described: Sequence[Description],
    scenes: Sequence[Scene],
) -> tuple[str, list[Description]]:
    """What a cluster is called, and the descriptions with the image audit's fitted to the data."""
    clusters = defaultdict(set)
    for scene in scenes:
        clusters[scene.count].add(scene.cluster)
    noun = {(): "image", (0,): "clip", (1,): "image"}.get(tuple(clusters), "image set")
    wording = wording_for(clusters, noun, settings.frames)
    pairs = zip(probes, described, strict=True)
    return noun, [replace(own, **wording) if type(p) is ImageAudit else own for p, own in pairs]


def _declared(settings: Grounding, probe: Probe) -> list[Any]:
    """What must stay the same on a resume. A release may word its own probes anew."""
    own = Description.of(probe)
    words = vars(own) if is_users(probe) else None
    functions = [readout.function or readout.name for readout in readouts_of(probe)]
    if is_users(probe) and own.surveys:
        functions.append(getattr(type(probe), "survey"))  # noqa: B009
    controls = settings.controls if is_users(probe) or own.takes & {"label", "boxes"} else None
    per_head = settings.per_head and any(readout.watches for readout in readouts_of(probe))
    return [own.name, own.version, own.parameters, functions, words, controls, per_head]


def _require_same_trials(
    settings: Grounding,
    model: Model,
    probes: Sequence[Probe],
    blocks: Sequence[Block],
    code: str,
    run: StoredRun,
) -> None:
    """A user's probe may be repaired between runs, if it still asks what it asked before."""
    model.resume(run.recorded)
    if code != UNKNOWN and code == run.recorded.get("probe_code", code):
        return
    own = {probe.name for probe in probes if is_users(probe)}
    stored: dict[int, dict[str, str]] = {}
    for result in sample_results(run):
        digests = {found.part: "" for found in result.skips if found.part in own}
        if rows := result.tables.get("trial_digests"):
            digests |= {row["probe"]: row["digest"] for row in rows.to_pylist()}
        stored |= {result.key: digests} if digests else {}
    if not (own := own.intersection(name for digests in stored.values() for name in digests)):
        return
    probes = [probe for probe in probes if probe.name in own]
    chosen = choices(probes, run.results(SURVEY), settings.seed)
    lead_ins = run.recorded.get("lead_ins", {})
    worker = Worker(settings, model.open(settings), probes, (), lead_ins, chosen)
    for block in blocks:
        if (sample := worker.first_changed(block, stored)) is not None:
            raise InputError(
                f"{run.path} holds another run: the probe {' or '.join(sorted(own))} has changed, "
                f"and asks for other trials on sample {sample}. Restore it to resume, or choose "
                "another --out."
            )


def _require_effect(
    settings: Grounding, given: Sequence[Probe], probes: Sequence[Description]
) -> None:
    if (
        settings.paint
        and not any("pixels" in probe.needs for probe in probes)
        and not any(map(is_users, given))
    ):
        raise InputError("--paint has no effect here. Add --probe pixels, or --mask paint.")
    if settings.per_head and not any(r.watches for probe in given for r in readouts_of(probe)):
        raise InputError("--per-head scores attention heads. Add --probe attention.")
    asks_for_donors = settings.donors_by is not None or settings.donors != Grounding.donors
    if asks_for_donors and not any("donors" in probe.needs for probe in probes):
        raise InputError("--donors and --donors-by have no effect here. Add --probe image.")


def _require_heads(probes: Sequence[Probe], needs: Container[str]) -> None:
    refining = any(isinstance(probe, VgRefine) and probe.surveys for probe in probes)
    if refining and wish(VgRefine.name, "boxes") not in needs:
        raise InputError(
            "The vgrefine probe chooses the heads that find annotated objects, and no record has "
            "boxes. Run it on records that do, and then give that run here as --heads-from RUN."
        )


def _earlier_heads(settings: Grounding, model: str | None, scenes: Sequence[Scene]) -> list[str]:
    if settings.heads_from is None:
        return []
    run = StoredRun(settings.heads_from)
    if model and run.manifest["inputs"].get("model") != model:
        raise InputError(
            f"{run.path} is a run of another model, whose heads say nothing of this one's. Give "
            "--heads-from a run of the same model."
        )
    both = {scene.cluster for scene in scenes}.intersection(run.table("samples")["cluster"])
    note = f"The heads of vgrefine were chosen in a run that had {len(both):,} of these images."
    return [note] if both else []


def _require_answers(probes: Sequence[Description], questions: Sequence[Question]) -> None:
    needy = [probe.name for probe in probes if "answer" in probe.takes]
    if needy and questions and not any(question.answers for question in questions):
        raise InputError(
            f"The {needy[0]} probe needs the expected answers, since a model's own answer would "
            "favour its own image, and no record has one. Name their column with --column "
            "answer=NAME."
        )
    needy = [probe.name for probe in probes if "choices" in probe.takes]
    if needy and questions and not any(question.choices for question in questions):
        raise InputError(
            f"The {needy[0]} probe needs questions with choices, and no record has any. Name their "
            "column with --column choices=NAME, or leave the probe out."
        )


def _needs(
    settings: Grounding, probes: Sequence[Description], questions: Sequence[Question]
) -> dict[str, set[str]]:
    """What each probe, and each part that a probe can do without, needs of a record."""
    offered = {"label"} if any(question.label for question in questions) else set()
    if any(q.boxes.written is not None or q.boxes.has_shape for q in questions):
        offered |= {"boxes", "pixels"}
    if any(question.answers for question in questions):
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
    on_grid = any("boxes" in (*probe.needs, *probe.wants) for probe in probes)
    if on_grid and not settings.shapes and any(q.boxes.shape_is_optional for q in questions):
        return [
            "The objects have polygons or masks as well as boxes, and their cells were taken from "
            "the boxes. Add --shapes to take them from the shapes."
        ]
    return []


def _deal(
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
    commonest: Mapping[str, Hashable] = {
        name: max(sorted(own, key=str), key=own.__getitem__) for name, own in groups.items()
    }
    commonest = by_count(commonest, copies, settings.donors)
    most, donors, notes = max(Counter(commonest.values()).values(), default=0), settings.donors, []
    within = f" with one value of {settings.donors_by}" if settings.donors_by else ""
    remedy = "Give more images or fewer --donors" + (
        ", or a coarser --donors-by." if settings.donors_by else "."
    )
    if commonest and most <= donors:
        if donors > Grounding.donors or (most == 1 and len(commonest) > 1):
            raise InputError(
                f"A block of donors needs {donors + 1} different images, and there are only "
                f"{most}{within}. {remedy}"
            )
        donors = most - 1
        notes.append(
            f"With only {counted(most, 'image')}{within}, each question has "
            f"{counted(donors, 'donor')}, not {settings.donors}."
        )
    dealt = donor_blocks(commonest, donors, settings.seed) if donors else []
    blocks = [part for block in dealt for part in in_parts([copies[name] for name in block])]
    in_blocks = {scene.digest for block in blocks for scene in block}
    fault = Unusable("too_few_donors", f"Its group has too few images for a block. {remedy}")
    skips = []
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
        # With a single image there is still its accuracy to give.
        kept = zip(left, scene.samples, strict=True)
        if samples := [s for s, was in kept if s.probes or not (was.probes and donors)]:
            blocks.append([replace(scene, samples=samples)])
    if mixed := sum(len(own) > 1 for own in groups.values()):
        notes.append(
            f"On {counted(mixed, 'image')} the records differ in {settings.donors_by}. Each took "
            "its donors from the group of its commonest value."
        )
    return blocks, skips, notes


def _compute(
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
        tasks = [Task(_numbers(b.scenes), b, [f for s in b.scenes for f in s.files]) for b in own]
        again = lacking if stage == SAMPLES else set()
        work.map(stage, tasks, start, label=label, threads=model.threads, again=again)
        # The worker's cycles would keep its model in memory.
        gc.collect()

    try:
        if surveying:
            places = {n: moves for block in blocks for n, moves in block.places.items()}
            alone = [Block([s], {n: places.get(n, ()) for n in _numbers([s])}) for s in scenes]
            run(SURVEY, Surveyor, alone, "Survey")
        chosen = choices(probes, work.results(SURVEY), settings.seed)
        run(SAMPLES, Worker, blocks, "Questions", chosen)
    finally:
        work.record(**model.close())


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
