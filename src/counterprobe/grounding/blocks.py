"""Dealing scenes into the blocks that are computed together, and drawing `--sample` from them.

A sample consists of whole blocks of donors, dealt on the whole benchmark whichever probes run. So
every larger sample contains it, and a question has the same donors in a sample of any size.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from functools import partial

from counterprobe.errors import InputError
from counterprobe.grounding.data.question import Question
from counterprobe.grounding.data.screening import Assignment, Scene, Screened, skip
from counterprobe.grounding.data.unusable import Unusable
from counterprobe.grounding.method.donors import by_count, in_parts
from counterprobe.grounding.method.places import Move, borrowed_places
from counterprobe.grounding.method.probe import Description
from counterprobe.grounding.settings import Grounding
from counterprobe.report import counted
from counterprobe.runs import Skip
from counterprobe.stats import random_stream
from counterprobe.stats.donors import donor_blocks

_DESCRIBED_AT_ONCE = 16


@dataclass(frozen=True)
class Block:
    """Scenes that are computed together: one, or those that are one another's donors."""

    scenes: Sequence[Scene]
    places: Mapping[int, Sequence[Move]] = field(default_factory=dict)
    """By sample, from `borrowed_places`."""
    described: Sequence[Sequence[Scene]] = ()
    """Where the scenes are to be described in one batch: the blocks of donors that they form."""
    stored: Mapping[int, Sequence[str]] = field(default_factory=dict)
    """By sample, the probes whose results the folder already has."""

    @property
    def assignments(self) -> dict[int, Assignment]:
        asked = (scene for scene in self.scenes if not scene.only_lends)
        return {sample.question.sample: sample for scene in asked for sample in scene.samples}

    def with_places(self, places: Mapping[int, Sequence[Move]]) -> "Block":
        return replace(self, places={n: places[n] for n in self.assignments if n in places})


class Deal:
    """The blocks of a benchmark. Questions and requests for a description never share one."""

    def __init__(
        self,
        settings: Grounding,
        probes: Sequence[Description],
        questions: Sequence[Question],
        screened: Screened,
    ) -> None:
        self._settings = settings
        self.whole: list[Block] = []
        """Those of the whole benchmark."""
        self.blocks: list[Block] = []
        """Those of the sample, with the descriptions in batches."""
        self.samples: set[int] = set()
        """The numbers of the sample's questions, those that cannot be asked included."""
        self.skips: list[Skip] = []
        self.notes: list[str] = []
        takers = {probe.name for probe in probes if "donors" in probe.needs}
        uses_boxes = any(probe.uses_boxes for probe in probes)
        places = borrowed_places(screened.scenes) if uses_boxes else {}
        for long in (False, True):
            dealt = self._dealt(of_kind(screened.scenes, long=long), takers)
            if long:
                # A larger sample then only adds batches.
                dealt.sort(key=lambda scenes: self._rank(min(s.cluster for s in scenes)))
            blocks = [Block(scenes).with_places(places) for scenes in dealt]
            self.whole += blocks
            asked = [q for q in questions if (q.kind == "description") == long]
            samples = {question.sample for question in asked}
            if settings.sample is not None:
                samples = self._drawn(asked, of_kind(screened.readable, long=long), settings.sample)
                blocks = _within(blocks, samples, settings.previews)
            self.samples |= samples.union(*(block.assignments for block in blocks))
            self.blocks += _batches(blocks) if long else blocks

    def _dealt(self, scenes: Sequence[Scene], takers: set[str]) -> list[list[Scene]]:
        """In blocks of donors where one of the `takers` can use them, and else each alone."""
        dealt, notes = _donor_clusters(self._settings, scenes, partial(_is_taken_by, takers))
        self.notes += notes
        blocks = [part for clusters in dealt for part in in_parts(clusters)]
        in_blocks = {scene.digest for block in blocks for scene in block}
        detail = f"Its group has too few images for a block. {_remedy(self._settings)}"
        for scene in (scene for scene in scenes if scene.digest not in in_blocks):
            kept = []
            for sample in scene.samples:
                for name in sorted(takers.intersection(sample.probes)):
                    fault = Unusable("too_few_donors", detail)
                    self.skips.append(skip(sample.question, fault, name))
                others = tuple(name for name in sample.probes if name not in takers)
                # With a single image there is still its accuracy to give.
                if others or not sample.probes or not dealt:
                    kept.append(replace(sample, probes=others))
            if kept:
                blocks.append([replace(scene, samples=kept)])
        return blocks

    def _drawn(self, questions: Sequence[Question], scenes: Sequence[Scene], size: int) -> set[int]:
        """The questions of the first blocks in a random order, until these have `size` scenes.

        Unreadable records are drawn at the same rate, so that their skips are counted.
        """
        dealt, _ = _donor_clusters(self._settings, scenes, self._suits_the_image_probe)
        names = ([copies[0].cluster for copies in clusters] for clusters in dealt)
        block_of = {cluster: min(block) for block in names for cluster in block}
        unit_of = {question.sample: f"unread {question.image}" for question in questions}
        sizes = Counter[str]()
        for scene in scenes:
            unit = block_of.get(scene.cluster, scene.cluster)
            unit_of |= {sample.question.sample: unit for sample in scene.samples}
            sizes[unit] += 1
        chosen, count = set(), 0
        for unit in sorted(set(unit_of.values()), key=self._rank):
            if size <= count < len(scenes):
                break
            chosen.add(unit)
            count += sizes[unit]
        return {sample for sample, unit in unit_of.items() if unit in chosen}

    def _suits_the_image_probe(self, scene: Scene, sample: Assignment) -> bool:
        question = sample.question
        if question.kind == "description":
            return True
        if self._settings.require_boxes and (question.absent or question.boxes.fault(scene.size)):
            return False
        return bool(question.answers)

    def _rank(self, unit: str) -> float:
        return random_stream(self._settings.seed, "sample", unit).random()


def of_kind(scenes: Sequence[Scene], *, long: bool) -> list[Scene]:
    """With only their requests for a description, or only their questions."""
    kept = (
        replace(s, samples=[a for a in s.samples if (a.question.kind == "description") == long])
        for s in scenes
    )
    return [scene for scene in kept if scene.samples]


def _is_taken_by(probes: Set[str], scene: Scene, sample: Assignment) -> bool:
    return not probes.isdisjoint(sample.probes)


def _donor_clusters(
    settings: Grounding, scenes: Sequence[Scene], needs_donors: Callable[[Scene, Assignment], bool]
) -> tuple[list[list[list[Scene]]], list[str]]:
    """For each block, the scenes of each of its clusters; and what the user should know."""
    clusters: dict[str, list[Scene]] = defaultdict(list)
    values: dict[str, Counter[str | None]] = defaultdict(Counter)
    for scene in scenes:
        if asking := [sample for sample in scene.samples if needs_donors(scene, sample)]:
            clusters[scene.cluster].append(scene)
            values[scene.cluster].update(sample.donor_group for sample in asking)
    commonest = {name: max(sorted(n, key=str), key=n.__getitem__) for name, n in values.items()}
    groups = by_count(commonest, clusters, settings.donors)
    most, donors, notes = max(Counter(groups.values()).values(), default=0), settings.donors, []
    if groups and most <= donors:
        within = f" with one value of {settings.donors_by}" if settings.donors_by else ""
        if donors > Grounding.donors or (most == 1 and len(groups) > 1):
            raise InputError(
                f"A block of donors needs {donors + 1} different images, and there are only "
                f"{most}{within}. {_remedy(settings)}"
            )
        donors = most - 1
        notes.append(
            f"With only {counted(most, 'image')}{within}, each question has "
            f"{counted(donors, 'donor')}, not {settings.donors}."
        )
    if mixed := sum(len(counts) > 1 for counts in values.values()):
        notes.append(
            f"On {counted(mixed, 'image')} the records differ in {settings.donors_by}. Each took "
            "its donors from the group of its commonest value."
        )
    dealt = donor_blocks(groups, donors, settings.seed) if donors else []
    return [[clusters[name] for name in block] for block in dealt], notes


def _remedy(settings: Grounding) -> str:
    coarser = ", or a coarser --donors-by" if settings.donors_by else ""
    return f"Give more images or fewer --donors{coarser}."


def _within(blocks: Sequence[Block], samples: Set[int], previews: int) -> list[Block]:
    """The blocks that have one of these samples. Their first samples get the previews."""
    kept = [block for block in blocks if not samples.isdisjoint(block.assignments)]
    usable = {n for block in kept for n, sample in block.assignments.items() if sample.probes}
    shown = set(sorted(usable)[:previews])

    def marked(scene: Scene) -> Scene:
        samples = [replace(s, preview=s.question.sample in shown) for s in scene.samples]
        return replace(scene, samples=samples)

    return [replace(block, scenes=[*map(marked, block.scenes)]) for block in kept]


def _batches(blocks: Sequence[Block]) -> list[Block]:
    """Writing a token costs little more for several blocks' images than for one's."""
    batches: list[list[Sequence[Scene]]] = []
    for block in blocks:
        if not batches or sum(map(len, batches[-1])) >= _DESCRIBED_AT_ONCE:
            batches.append([])
        batches[-1].append(block.scenes)
    return [Block([s for scenes in batch for s in scenes], described=batch) for batch in batches]
