"""Dropping the image tokens that get least attention, against dropping as many at random.

Chen et al. 2024, "An Image is Worth 1/2 Tokens After Layer 2: Plug-and-Play Inference Acceleration
for Large Vision-Language Models".
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from math import isqrt

import numpy as np
from numpy.typing import NDArray

from counterprobe import InputError
from counterprobe.grounding import Knockout, Sample, Trial, Unusable, Variant


def evenly(count: int, columns: int) -> NDArray[np.floating]:
    """A rank for each token, such that the highest of any number lie evenly (ordered dithering)."""
    row, column = np.divmod(np.arange(count), columns)
    digits = [2 * ((row ^ column) >> bit & 1) + (row >> bit & 1) for bit in range(8)]
    return -(0.25 ** np.arange(8)) @ digits


@dataclass(frozen=True)
class FastV:
    keep: Sequence[float] = (0.25,)
    controls: int = 3
    layer: int = 2

    name, version, repair = "fastv", 1, True
    readouts, edits = ("answer",), (Knockout,)
    target, control = "FastV's choice of image tokens", "as many random tokens"
    title = "Token pruning (FastV)"
    caveat = "FastV is meant to save time, so for it no loss against the plain model is a success."

    @property
    def method(self) -> str:
        shares = " or ".join(f"{100 * share:g} %" for share in self.keep)
        return (
            f"After layer {self.layer}, FastV (Chen et al. 2024) keeps the {shares} of the image "
            "tokens that the last prompt token attends to most in that layer, averaged over heads. "
            "No token can attend to the others from then on, which is the same as dropping them."
        )

    def while_writing(self, sample: Sample) -> Variant:
        """At the first share to `keep`."""
        return next(self.trials(sample, np.random.default_rng(0))).target

    def trials(self, sample: Sample, rng: np.random.Generator) -> Iterator[Trial]:
        tokens, later = np.array(sample.image_tokens), sample.layers[self.layer :]
        if not later or not {self.layer, *later} <= {*sample.attention_layers}:
            raise InputError(
                f"fastv needs attention in layer {self.layer} and in every layer after it, which "
                "this model lacks. Leave the probe out."
            )
        attention = sample.attention()[sample.attention_layers.index(self.layer)].mean(axis=0)
        columns = isqrt(len(tokens))
        with suppress(Unusable):
            columns = sample.on_grid(attention).shape[1]
        orders = attention, evenly(len(tokens), columns), *rng.random((self.controls, len(tokens)))
        ranked = [tokens[np.argsort(-order, kind="stable")].tolist() for order in orders]
        for share in dict.fromkeys(self.keep):
            kept = min(max(round(share * len(tokens)), 1), len(tokens) - 1)
            target, grid, *controls = (
                Variant(Knockout(own[kept:], None, later), watch=own[:kept]) for own in ranked
            )
            at = {"keep": share} if len(self.keep) > 1 else {}
            yield Trial(target, controls, at, baselines={"grid": grid})
