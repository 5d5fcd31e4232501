"""Held-out groups against their controls, allowing for the table that they all share."""

import numpy as np

from counterprobe.arrays import Floats
from counterprobe.stats import Contrast, contrast
from counterprobe.stats.student import no_surer_than, spread


def compare(target: Floats, controls: Floats, seed: int, *, least_spread: float = 0.0) -> Contrast:
    """`contrast` of groups × columns with groups × draws × columns, made no surer than the draws.

    `contrast` takes the groups as independent, but one lucky table helps them all at once. The
    control draws show how much luck a table can have, so the effect must also exceed the spread
    of their means, by a t test. The larger p and the wider interval stand.
    """
    found = contrast(target, controls, scale="linear", seed=seed)
    return no_surer_than(found, np.maximum(spread(controls), least_spread), controls.shape[1])
