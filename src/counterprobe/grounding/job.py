"""From the settings to tasks: everything that is read and checked before a model is loaded."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from counterprobe.errors import InputError
from counterprobe.grounding.computing import compute
from counterprobe.grounding.data.benchmark import Benchmark, read_benchmark
from counterprobe.grounding.data.fields import field_table
from counterprobe.grounding.data.object_names import read_synonyms
from counterprobe.grounding.data.question import Kind, Question, questions_digest
from counterprobe.grounding.data.screening import BY_DESIGN, Scene, screen
from counterprobe.grounding.dealing import batches, deal, numbers_of, of_kind
from counterprobe.grounding.extension import Extension, contexts
from counterprobe.grounding.method.answers import instruction_for
from counterprobe.grounding.method.halves import SURVEY, choices
from counterprobe.grounding.method.places import borrowed_places
from counterprobe.grounding.method.probe import (
    Description,
    Probe,
    is_users,
    readouts_of,
)
from counterprobe.grounding.method.probes import chosen_probes
from counterprobe.grounding.method.probes.image import ImageAudit, wording_for
from counterprobe.grounding.method.runner import Model
from counterprobe.grounding.model.local import LocalModel
from counterprobe.grounding.needs import (
    earlier_heads,
    needs_of,
    require_answers,
    require_effect,
    require_heads,
)
from counterprobe.grounding.sampling import in_drawn_order, sampled
from counterprobe.grounding.settings import Grounding
from counterprobe.grounding.worker import Block, Worker
from counterprobe.inputs.digests import UNKNOWN, object_digest
from counterprobe.runs import Job, StoredRun
from counterprobe.runs.extending import sample_results


def model_of(settings: Grounding) -> Model:
    """The one place that tells the kinds of model apart."""
    if settings.server is not None:
        from counterprobe.grounding.served.runner import ServedModel

        return ServedModel(settings.server, str(settings.model), settings.concurrency)
    return LocalModel(settings.model)


def benchmark_of(settings: Grounding) -> Benchmark:
    """The questions, unless mentions is the only probe; and for that, requests to describe."""
    if "mentions" not in settings.probes:
        return read_as(settings, described=False)
    layout, long, notes = read_as(settings, described=True)
    short, warnings = list[Question](), list[str]()
    if others := [probe for probe in settings.probes if probe != "mentions"]:
        # Annotated objects are enough to judge these by.
        by_chair = all(p in ("vcd", "fastv") for p in others) and any(q.answers for q in long)
        _, short, warnings = read_as(settings, described=False, may_lack_questions=by_chair)
        if by_chair and not any(question.answers for question in short):
            short, warnings = [], []
    questions = [replace(q, sample=sample) for sample, q in enumerate([*short, *long])]
    return Benchmark(layout, questions, [*warnings, *notes])


def read_as(settings: Grounding, *, described: bool, may_lack_questions: bool = False) -> Benchmark:
    return read_benchmark(
        settings.questions,
        layout=settings.layout,
        columns=dict(settings.columns),  # type: ignore[arg-type]
        images=settings.images,
        boxes=settings.boxes,
        shapes=settings.shapes,
        masks=settings.masks,
        classes=settings.classes,
        question_type=settings.question_type,
        limit=settings.limit,
        described=described,
        may_lack_questions=may_lack_questions,
    )


def prepare(settings: Grounding) -> Job:
    return planned(settings, model_of(settings))[0]


def planned(
    settings: Grounding, model: Model, *, reach: bool = True
) -> tuple[Job, list[Probe], list[Block]]:
    probes = chosen_probes(settings, model.abilities)
    described = [Description.of(probe) for probe in probes]
    require_effect(settings, probes, described)
    layout, questions, warnings = benchmark_of(settings)
    readable = [question for question in questions if not question.fault]
    require_answers(described, [q for q in readable if q.kind != "description"])
    if settings.frames != Grounding.frames and not any(question.video for question in questions):
        raise InputError("--frames has no effect, since no record has a video. Leave it out.")
    needs = needs_of(settings, described, questions)
    require_heads(probes, needs)
    # Only its trials show whether a user's probe must be refused before the first request.
    if reach and not any(map(is_users, probes)):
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
    dealt, skips, notes = deal(settings, described, of_kind(screened.scenes, long=False))
    to_describe, left_out, more = deal(settings, described, of_kind(screened.scenes, long=True))
    skips, notes = skips + left_out, notes + more
    noun, described = _worded(settings, probes, described, screened.scenes)
    uses_boxes = any("boxes" in needed for needed in needs.values())
    places = borrowed_places(screened.scenes) if uses_boxes else {}
    blocks = [Block(own, {n: places[n] for n in numbers_of(own) if n in places}) for own in dealt]
    to_write = [Block(own) for own in in_drawn_order(to_describe, settings.seed)]
    asked, samples = sampled(settings, questions, screened.readable, blocks, long=False)
    written, others = sampled(settings, questions, screened.readable, to_write, long=True)
    taken_from_others, note = contexts(described, [*blocks, *to_write], samples), ""
    blocks, samples = asked + batches([block.scenes for block in written]), samples | others
    if len(samples) < len(questions):
        note = f"This is a random sample of {len(samples):,} of the {len(questions):,} questions."
    extension = Extension(samples, taken_from_others, blocks)
    fields = field_table([q for q in questions if q.sample in samples], settings.by)
    identity = model.identify(settings)
    notes += earlier_heads(settings, identity.digests.get("model"), screened.scenes)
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
        partial(compute, settings, model, probes, extension, screened.readable),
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
            "input_warnings": [*warnings, *screened.warnings, *notes],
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
            shown = ((c, s) for c in of_kind(scenes, long=bool(long)) for s in c.samples)
            images = [(sample.question.sample, c.digest, c.cluster) for c, sample in shown]
            after = [text for kind, text in instructions.items() if (kind == "description") == long]
            digests[f"questions{name}"] = questions_digest(own, settings.donors_by)
            digests[f"images{name}"] = object_digest(sorted(images))
            digests[f"instructions{name}"] = object_digest(after)
    return digests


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
