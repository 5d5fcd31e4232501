"""Does the model answer better with the question's own image than with another question's?"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from counterprobe.grounding import (
    ReplaceImage,
    ReplaceText,
    Sample,
    Trial,
    Variant,
    grey,
    rotations,
)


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
