"""Hiding the image tokens that the heads which find objects pass over, against a shifted mask.

Liu et al., "How Do Medical MLLMs Fail? A Study on Visual Grounding in Medical Images", arXiv
2603.14323.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from counterprobe.grounding import Knockout, Sample, Trial, Unusable, Variant, attention_scores

_GUARD = 1e-12
Head = tuple[int, int]


@dataclass(frozen=True)
class VgRefine:
    controls: int = 3
    heads_from: tuple[Head, ...] = ()
    """The layer and number of each head that an earlier run found."""
    best: int = 20
    percentile: float = 80

    name, version, repair = "vgrefine", 1, True
    readouts, edits, chooses_by_result = ("answer",), (Knockout,), False
    works_without_boxes = True
    target, control = "VGRefine's choice of cells", "the same mask shifted"
    title = "Attention refinement (VGRefine)"

    @property
    def surveys(self) -> bool:
        return not self.heads_from

    @property
    def wants(self) -> tuple[str, ...]:
        return () if self.heads_from else ("boxes",)

    @property
    def method(self) -> str:
        where = "in an earlier run" if self.heads_from else "on other images than those tested"
        return (
            "VGRefine (Liu et al., arXiv 2603.14323) divides each head's attention from the last "
            "token by its layer's mean under a request to describe the image, and averages the "
            f"{self.best} heads whose maps had the least KL divergence from the objects {where}. "
            f"In the middle layer the text cannot attend to cells under that map's percentile "
            f"{self.percentile:g}. A control shifts the mask, wrapping around the edges."
        )

    def survey(self, sample: Sample) -> dict[str, NDArray[np.floating]] | None:
        if "boxes" not in sample.has:
            return None
        # Not its tokens' cells, since a tile's token can reach into those around the object.
        region, maps = sample.object_tokens.cells, self._maps(sample)
        maps = maps.reshape(*maps.shape[:2], -1)
        kl = attention_scores(maps / maps.sum(axis=-1, keepdims=True), region).kl
        return {"kl": kl, "layer": np.array(sample.attention_layers)}

    def choose(self, surveyed: Mapping[str, NDArray[np.floating]]) -> list[Head]:
        kl = surveyed["kl"].mean(0, float)
        rows, heads = np.unravel_index(kl.argsort(None, "stable")[: self.best], kl.shape)
        return [(int(surveyed["layer"][0, r]), int(h)) for r, h in zip(rows, heads, strict=True)]

    def trials(self, sample: Sample, rng: np.random.Generator) -> Iterator[Trial]:
        heads, layers, maps = (
            self.heads_from or sample.chosen,
            sample.attention_layers,
            self._maps(sample),
        )
        mean = np.mean([maps[layers.index(layer), head] for layer, head in heads], axis=0)
        kept = mean >= np.percentile(mean, self.percentile)
        middle = [layers[(len(layers) - 1) // 2]]

        def masking(cells: NDArray[np.bool_]) -> Variant:
            shown = sample.region(np.flatnonzero(cells).tolist())
            if not (hidden := set(sample.image_tokens) - set(shown)):
                raise Unusable("no_control", "The map is even, so the mask hides nothing.")
            return Variant(Knockout(sorted(hidden), sample.text_tokens, middle), watch=shown)

        steps = (divmod(n, kept.shape[1]) for n in 1 + rng.permutation(kept.size - 1).astype(int))
        shifted = (own for step in steps if ((own := np.roll(kept, step, (0, 1))) != kept).any())
        yield Trial(masking(kept), [masking(own) for own in islice(shifted, self.controls)])

    def _maps(self, sample: Sample) -> NDArray[np.floating]:
        general = sample.on_grid(sample.attention(general=True)).mean(axis=1, keepdims=True)
        return (sample.on_grid(sample.attention()) + _GUARD) / (general + _GUARD)
