"""SmolVLM and Idefics3: the image is stretched to a square."""

import math

from counterprobe.grounding.families.base import Family, Inputs
from counterprobe.grounding.regions import Grid


class SmolVLM(Family):
    title = "SmolVLM"
    model_types = ("idefics3", "smolvlm")

    def grid(self, size: tuple[int, int], inputs: Inputs, tokens: int) -> Grid:
        return Grid.stretched(math.isqrt(tokens), math.isqrt(tokens), size)
