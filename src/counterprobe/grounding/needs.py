"""What the probes need of the settings and the records, and what is refused without it."""

from collections.abc import Container, Sequence

from counterprobe.errors import InputError
from counterprobe.grounding.data.question import Question
from counterprobe.grounding.data.screening import Scene
from counterprobe.grounding.method.probe import (
    NEEDS,
    Description,
    Probe,
    is_users,
    readouts_of,
    wish,
)
from counterprobe.grounding.method.probes.vgrefine import VgRefine
from counterprobe.grounding.settings import Grounding
from counterprobe.runs import StoredRun


def needs_of(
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
    return dict(sorted(needs.items()))


def require_effect(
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


def require_heads(probes: Sequence[Probe], needs: Container[str]) -> None:
    refining = any(isinstance(probe, VgRefine) and probe.surveys for probe in probes)
    if refining and wish(VgRefine.name, "boxes") not in needs:
        raise InputError(
            "The vgrefine probe chooses the heads that find annotated objects, and no record has "
            "boxes. Run it on records that do, and then give that run here as --heads-from RUN."
        )


def require_answers(probes: Sequence[Description], questions: Sequence[Question]) -> None:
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


def earlier_heads(settings: Grounding, model: str | None, scenes: Sequence[Scene]) -> list[str]:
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
