"""Does the model answer better with the question's own image than with another question's?"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from counterprobe.grounding import (
    ReplaceImage,
    Sample,
    Trial,
    Variant,
    grey,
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
        yield Trial(
            Variant(),
            [Variant(ReplaceImage(donor)) for donor in sample.donors],
            baselines={"grey": grey(sample.image), "no_image": Variant(ReplaceImage(None))},
        )
