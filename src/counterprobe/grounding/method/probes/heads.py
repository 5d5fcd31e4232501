"""Through which attention heads does the answer get the image?

Heads are ranked by attribution patching (Nanda 2023; Syed et al. 2023), a first-order estimate of
each one's knockout, and the best are then really blocked on other images.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from counterprobe import InputError
from counterprobe.grounding import Knockout, Sample, Trial, Variant


def first_of(values: NDArray[np.floating], count: int) -> NDArray[np.bool_]:
    """Marks the `count` largest values."""
    ranks = np.argsort(np.argsort(-values, axis=None, kind="stable"))
    return ranks.reshape(values.shape) < count


def random_like(chosen: NDArray[np.bool_], rng: np.random.Generator) -> NDArray[np.bool_]:
    """As many other heads in each layer. Chosen ones fill up where a layer has too few others."""
    ranks = (rng.random(chosen.shape) + chosen).argsort(axis=1).argsort(axis=1)
    return ranks < chosen.sum(axis=1, keepdims=True)


@dataclass(frozen=True)
class Heads:
    heads: float = 0.05
    """How many to block: a share of all, or from 1 on a number."""
    controls: int = 4

    name, version = "heads", 1
    needs, wants, readouts, edits = ("answer",), ("boxes",), ("answer",), (Knockout,)
    works_without_boxes = True
    target, control = "blocking the chosen heads", "blocking random heads of the same layers"
    title = "Which attention heads read the image?"
    method = (
        "One backward pass a question estimates, for every head, how far the answer's score would "
        "fall if in that head the text could not attend to the object or, with no box, to the "
        "image (attribution patching). The heads with the largest mean on one half of the images "
        "were then blocked on the other half, and the halves swapped. Each half's choice ties its "
        "result to the other's, so the interval is widened as if the two moved together entirely."
    )
    caveat = "Heads that stand in for one another can each have a small effect and yet be needed."
    paths: ClassVar = {"curve": {"title": "The first heads, less random ones"}}

    def count(self, total: int) -> int:
        return max(round(self.heads * total if self.heads < 1 else self.heads), 1)

    def survey(self, sample: Sample) -> dict[str, NDArray[np.floating]]:
        source = self._source(sample)
        effects = sample.head_effects(source)
        if self.count(effects.size) >= effects.size:
            raise InputError(f"The model has only {effects.size} heads. Give --heads fewer.")
        looks = sample.attention()[..., np.isin(sample.image_tokens, source)].sum(axis=-1)
        return {"effect": effects, "attention": looks, "layer": np.array(sample.attention_layers)}

    def choose(
        self, surveyed: Mapping[str, NDArray[np.floating]]
    ) -> tuple[NDArray[np.floating], NDArray[np.floating]]:
        return surveyed["effect"].mean(0, float), surveyed["attention"].mean(0, float)

    def trials(self, sample: Sample, rng: np.random.Generator) -> Iterator[Trial]:
        (effect, attention), source = sample.chosen, self._source(sample)

        def blocking(heads: NDArray[np.bool_]) -> Variant:
            by_layer = zip(sample.attention_layers, map(np.flatnonzero, heads), strict=True)
            text = sample.text_tokens
            return Variant(
                *(Knockout(source, text, [n], own.tolist()) for n, own in by_layer if own.size)
            )

        count = self.count(effect.size)
        chosen, looking = first_of(effect, count), first_of(attention, count)
        controls = [blocking(random_like(chosen, rng)) for _ in range(self.controls)]
        yield Trial(blocking(chosen), controls, baselines={"looking": blocking(looking)})
        for size in (2**power for power in range((count - 1).bit_length())):
            first, at = first_of(effect, size), {"path": "curve", "heads": size}
            yield Trial(blocking(first), [blocking(random_like(first, rng))], at)

    def _source(self, sample: Sample) -> Sequence[int]:
        if "boxes" in sample.has:
            with sample.optional("boxes"):
                return sample.object_tokens
        return sample.image_tokens
