"""A seeded sample of a benchmark's images, which every larger sample contains.

It is drawn in whole blocks of donors, dealt on the whole benchmark whichever probes run. So a
question has the same donors in a sample of any size.
"""

from collections import Counter
from collections.abc import Iterable, Sequence, Set
from dataclasses import replace
from functools import partial

from counterprobe.grounding.data.question import Question
from counterprobe.grounding.data.screening import Scene
from counterprobe.grounding.dealing import deal, numbers_of, of_kind
from counterprobe.grounding.method.probe import Description
from counterprobe.grounding.settings import Grounding
from counterprobe.grounding.worker import Block
from counterprobe.stats import random_stream


def sampled(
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
    lending, scenes = [Description("image", (), needs=["donors"])], of_kind(scenes, long=long)
    dealt = deal(settings, lending, [as_audited(settings, scene) for scene in scenes])[0]
    samples = drawn(settings, questions, scenes, dealt)
    blocks = within(blocks, samples, settings.previews)
    return blocks, samples.union(*(numbers_of(block.scenes) for block in blocks))


def as_audited(settings: Grounding, scene: Scene) -> Scene:
    """With the image probe assigned to each question that it could take."""

    def is_taken(question: Question) -> bool:
        if question.kind == "description":
            return True
        lacks_boxes = settings.require_boxes and (
            question.absent or question.boxes.fault(scene.size)
        )
        return bool(question.answers) and not lacks_boxes

    own = [replace(s, probes=("image",) * is_taken(s.question)) for s in scene.samples]
    return replace(scene, samples=own)


def drawn(
    settings: Grounding,
    questions: Sequence[Question],
    scenes: Sequence[Scene],
    blocks: Iterable[Sequence[Scene]],
) -> set[int]:
    """The questions of the first blocks in a random order, until these have enough scenes.

    Unreadable records are drawn at the same rate, so that their skips are counted.
    """
    first = {
        scene.cluster: min(own.cluster for own in block) for block in blocks for scene in block
    }
    units = {scene.digest: first.get(scene.cluster, scene.cluster) for scene in scenes}
    unit_of = {question.sample: f"unread {question.image}" for question in questions}
    unit_of |= {s.question.sample: units[scene.digest] for scene in scenes for s in scene.samples}
    sizes, chosen, count = Counter(units.values()), set(), 0
    for unit in sorted(set(unit_of.values()), key=partial(_rank, settings.seed)):
        if (settings.sample or len(scenes)) <= count < len(scenes):
            break
        chosen.add(unit)
        count += sizes[unit]
    return {sample for sample, unit in unit_of.items() if unit in chosen}


def in_drawn_order(blocks: Iterable[list[Scene]], seed: int) -> list[list[Scene]]:
    return sorted(blocks, key=lambda block: _rank(seed, min(scene.cluster for scene in block)))


def _rank(seed: int, unit: str) -> float:
    return random_stream(seed, "sample", unit).random()


def within(blocks: Iterable[Block], samples: Set[int], previews: int) -> list[Block]:
    """The blocks that have one of these samples. Their first samples get the previews."""
    kept = [b for b in blocks if not samples.isdisjoint(b.assignments)]
    usable = {sample for b in kept for sample, own in b.assignments.items() if own.probes}
    shown = set(sorted(usable)[:previews])

    def marked(scene: Scene) -> Scene:
        own = [replace(s, preview=s.question.sample in shown) for s in scene.samples]
        return replace(scene, samples=own)

    return [replace(block, scenes=[*map(marked, block.scenes)]) for block in kept]
