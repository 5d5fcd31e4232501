"""Does the model answer better with the question's own image than with another question's?"""

from collections.abc import Iterator, Mapping, Set
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from counterprobe.grounding import (
    Clip,
    ReplaceImage,
    ReplaceText,
    Sample,
    Trial,
    Variant,
    grey,
    rotations,
)
from counterprobe.stats import FEWEST_CLUSTERS

_MOST_SWAPPED_ALONE = 16
_REORDERINGS = 3
_ORDER = {
    "finding": "image_order",
    "title": "Does it tell the images apart?",
    "target": "the images in their order",
    "control": "the images exchanged",
    "above": "it tells them apart",
    "negligible": "their order is not needed",
}
_OF_CLIPS = {
    "video_order": {
        "finding": "video_order",
        "title": "Is the order of the frames used?",
        "target": "the frames in their order",
        "control": "shuffled frames",
        "above": "their order is used",
        "negligible": "shuffled frames are as good",
    },
    "video_frames": {
        "finding": "video_frames",
        "title": "Is more than one frame used?",
        "target": "all the frames",
        "control": "the middle frame repeated",
        "above": "that frame is not enough",
        "negligible": "one frame is as good",
    },
}


@dataclass(frozen=True)
class ImageAudit:
    name, version = "image", 1
    needs, readouts = ("donors",), ("answer",)
    target, control = "its own image", "someone else's"
    title = "Is the image used at all?"
    caveat = (
        "A donor image can have the same right answer, so even a model that reads images "
        "perfectly is often right with one."
    )

    def trials(self, sample: Sample, rng: np.random.Generator) -> Iterator[Trial]:
        # Only a blind answer that holds in every order shows that the text gives it away.
        blind, orders = ReplaceImage(None), enumerate(rotations(sample.choices), 1)
        rotated = {f"no_image_{n}": Variant(blind, ReplaceText(choices=own)) for n, own in orders}
        yield Trial(
            Variant(),
            [Variant(ReplaceImage(donor)) for donor in sample.donors],
            baselines={"grey": grey(sample.shown), "no_image": Variant(blind)} | rotated,
        )
        if len(sample.images) > 1:
            is_clip = isinstance(sample.shown, Clip)
            for path, shown in _of_frames(sample.shown, rng) if is_clip else _of_images(sample):
                controls = [Variant(ReplaceImage(other)) for other in shown]
                yield Trial(Variant(), controls, at={"path": path})


def _of_images(sample: Sample) -> Iterator[tuple[str, list[Any]]]:
    own = sample.images
    for n in range(min(len(own), _MOST_SWAPPED_ALONE)):
        yield str(n + 1), [(*own[:n], donor[n], *own[n + 1 :]) for donor in sample.donors]
    # A rotation moves every image.
    yield "order", [own[n:] + own[:n] for n in range(1, len(own))[:_REORDERINGS]]


def _of_frames(clip: Any, rng: np.random.Generator) -> Iterator[tuple[str, list[Any]]]:
    count, orders = len(clip.frames), list[list[int]]()
    while len(orders) < min(_REORDERINGS, count - 1):
        if (order := rng.permutation(count).tolist()) not in [*orders, sorted(order)]:
            orders.append(order)
    yield "video_order", [replace(clip, frames=[clip.frames[n] for n in own]) for own in orders]
    yield "video_frames", [replace(clip, frames=[clip.frames[count // 2]] * count)]


def wording_for(clusters: Mapping[int, Set[str]], noun: str, frames: int) -> dict[str, Any]:
    """What the audit's description gains from the records.

    `clusters` has those of each number of images, which is 0 for clips.
    """
    paths: dict[str, dict[str, str]] = {}
    method = ""
    if (most := min(max(clusters, default=0), _MOST_SWAPPED_ALONE)) > 1:
        having = {
            n: {name for count, own in clusters.items() if count >= max(n, 2) for name in own}
            for n in range(1, most + 1)
        }
        tests = sum(len(own) >= FEWEST_CLUSTERS for own in having.values())
        for n in having:
            paths[str(n)] = {
                "finding": f"image_{n}",
                "title": f"Is image {n} used?",
                "target": f"its own image {n}",
                "control": f"someone else's image {n}",
                "above": f"image {n} is used",
                "negligible": f"image {n} is not needed",
                "among": str(max(tests, 1)),
            }
        paths["order"] = _ORDER
        method += (
            "Where a question has several images, each was also swapped alone, and these verdicts "
            "are corrected for one another. The images were also exchanged among themselves, "
            "which costs nothing if a question treats them alike. "
        )
    if 0 in clusters:
        paths |= _OF_CLIPS if frames > 1 else {}
        method += f"A clip was shown as evenly spaced frames, {frames} in all."
    title = f"Is the {noun} used at all?"
    return {"target": f"its own {noun}", "title": title, "paths": paths, "method": method.strip()}
