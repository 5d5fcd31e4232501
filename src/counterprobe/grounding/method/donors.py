"""Who lends what to whom, when records differ in their number of images or share some."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import cycle, islice

from counterprobe.grounding.data.screening import Scene
from counterprobe.grounding.data.shown import Shown, images_of

Loaded = tuple[Scene, Shown]

# A cluster can link any number of scenes, and a block's images are all in memory at once.
_SCENES_AT_ONCE = 8


def by_count(
    groups: Mapping[str, Hashable], scenes: Mapping[str, Sequence[Scene]], donors: int
) -> dict[str, Hashable]:
    """Split the clusters' groups by their number of images, as far as whole blocks remain.

    A number that is too rare for a block joins the next. Clips never mix with images.
    """
    counts = {name: max(scene.count for scene in own) for name, own in scenes.items()}
    kinds = {name: (group, not counts[name]) for name, group in groups.items()}
    sizes = Counter((counts[name], kind) for name, kind in kinds.items())
    left, filled, pools = Counter(kinds.values()), Counter[Hashable](), {}
    pool: dict[Hashable, int] = {}
    for count, kind in sorted(sizes, key=lambda key: -key[0]):
        if min(filled[kind], left[kind]) > donors:
            pool[kind], filled[kind] = count, 0
        pools[count, kind] = pool.setdefault(kind, count)
        filled[kind] += sizes[count, kind]
        left[kind] -= sizes[count, kind]
    # A group of single images keeps its name, by which its blocks are drawn.
    return {
        name: kind[0] if (count := pools[counts[name], kind]) == 1 else (kind[0], count)
        for name, kind in kinds.items()
    }


def in_parts(clusters: Sequence[Sequence[Scene]]) -> Iterator[list[Scene]]:
    """A block's scenes, a few of each cluster at a time. One that has run out still lends."""
    clusters = [sorted(own, key=lambda scene: (scene.count, scene.digest)) for own in clusters]
    for start in range(0, max(map(len, clusters)), _SCENES_AT_ONCE):
        yield [
            scene
            for own in clusters
            for scene in own[start : start + _SCENES_AT_ONCE]
            or [replace(scene, only_lends=True) for scene in own[:_SCENES_AT_ONCE]]
        ]


def donors_of(scene: Scene, block: Sequence[Loaded]) -> list[Loaded]:
    """One scene from each other cluster of the block, with as many images as this one.

    A cluster's second scene borrows the second of each other. Were it always the first, only the
    own images would vary within a cluster, and the test of donors would take that for an effect.
    """
    clusters = defaultdict(list)
    for loaded in block:
        clusters[loaded[0].cluster].append(loaded)
    own = [
        other.digest for other, _ in clusters.pop(scene.cluster, ()) if other.count == scene.count
    ]
    donors = []
    for _, others in sorted(clusters.items()):
        nearest = min((other.count for other, _ in others), key=lambda n: abs(n - scene.count))
        fitting = [loaded for loaded in others if loaded[0].count == nearest]
        donor, shown = fitting[own.index(scene.digest) % len(fitting)]
        if nearest != scene.count:
            images = tuple(islice(cycle(images_of(shown)), scene.count))
            shown = images if scene.count > 1 else images[0]
        donors.append((donor, shown))
    return donors
