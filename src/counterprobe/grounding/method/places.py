"""Where other images have their object, which is the control for position.

Matched controls avoid the object, so they lie elsewhere, and a model may simply care more about
some positions. Moving each object's shape to other objects' places keeps the positions as they
are in the data, and takes away only the object.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from counterprobe.arrays import Floats
from counterprobe.grounding.data.question import boxes_identity
from counterprobe.grounding.data.screening import Scene

Move = tuple[int, int]
"""Pixels across and down."""

MOST_PLACES = 4
_LOOKED_AT = 32


class _Object(NamedTuple):
    share: float
    digest: str
    identity: str
    label: str
    cluster: str
    room: Floats
    """How far it could move in all, across and down."""
    place: Floats
    """How much of that room lies before it, from 0 to 1."""
    samples: list[int]


def borrowed_places(scenes: Iterable[Scene]) -> dict[int, list[Move]]:
    """For each sample with an object, the moves that take it to the places of others.

    They are objects of the same name, since a name can draw the model to a position by itself,
    and of about the same size. Names that only one image has stand in for one another.
    """
    objects = sorted(_objects(scenes), key=lambda found: found[:4])
    images = Counter(label for label, _ in {(found.label, found.cluster) for found in objects})
    groups = defaultdict(list)
    for found in objects:
        groups[found.label if images[found.label] > 1 else None].append(found)
    moves: dict[int, list[Move]] = {}
    for group in groups.values():
        for index, own in enumerate(group):
            others = (other for other in _around(group, index) if other.cluster != own.cluster)
            steps = [(other.place - own.place) * own.room for other in islice(others, MOST_PLACES)]
            moves |= {sample: [(round(x), round(y)) for x, y in steps] for sample in own.samples}
    return moves


def _around(group: Sequence[_Object], index: int) -> Iterable[_Object]:
    """The next, the one before, and so on in a ring, so that all lend as often as they borrow."""
    steps = (sign * step for step in range(1, _LOOKED_AT) for sign in (1, -1))
    return (group[i] for i in dict.fromkeys((index + step) % len(group) for step in steps))


def _objects(scenes: Iterable[Scene]) -> Iterable[_Object]:
    found: dict[tuple[str, str, str], _Object] = {}
    for scene in scenes:
        for question in (sample.question for sample in scene.samples):
            if not question.boxes.is_given or question.boxes.fault(scene.size):
                continue
            label = (question.label or question.text).casefold()
            if (key := (scene.digest, boxes_identity(question.boxes), label)) not in found:
                edges = np.array(question.boxes.within(scene.size))
                start, end = edges[:, :2].min(axis=0), edges[:, 2:].max(axis=0)
                room = np.maximum(scene.size - (end - start), 0)
                place = np.divide(start, room, out=np.full(2, 0.5), where=room > 0)
                share = float(np.prod((end - start) / scene.size))
                found[key] = _Object(share, *key, scene.cluster, room, place, [])
            found[key].samples.append(question.sample)
    return found.values()
