"""Dealing scenes into the blocks that are computed together."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace

from counterprobe.errors import InputError
from counterprobe.grounding.data.screening import Scene, skip
from counterprobe.grounding.data.unusable import Unusable
from counterprobe.grounding.method.donors import by_count, in_parts
from counterprobe.grounding.method.probe import (
    Description,
)
from counterprobe.grounding.settings import Grounding
from counterprobe.grounding.worker import Block
from counterprobe.report import counted
from counterprobe.runs import Skip
from counterprobe.stats.donors import donor_blocks

_DESCRIBED_AT_ONCE = 16


def deal(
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


def of_kind(scenes: Sequence[Scene], *, long: bool) -> list[Scene]:
    """With only their requests for a description, or only their questions."""
    own = ([s for s in c.samples if (s.question.kind == "description") == long] for c in scenes)
    return [replace(scene, samples=kept) for scene, kept in zip(scenes, own, strict=True) if kept]


def batches(blocks: Sequence[Sequence[Scene]]) -> list[Block]:
    """Writing a token costs little more for several blocks' images than for one's."""
    batches: list[list[Sequence[Scene]]] = []
    for block in blocks:
        if not batches or sum(map(len, batches[-1])) >= _DESCRIBED_AT_ONCE:
            batches.append([])
        batches[-1].append(block)
    return [Block([scene for block in own for scene in block], described=own) for own in batches]


def numbers_of(scenes: Sequence[Scene]) -> list[int]:
    return [s.question.sample for scene in scenes if not scene.only_lends for s in scene.samples]
