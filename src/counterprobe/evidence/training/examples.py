"""Samples as tensors, and the random masking that they are trained with."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from counterprobe.arrays import Bools, Integers
from counterprobe.evidence.data.samples import Sample
from counterprobe.evidence.predictors.checkpoint import Checkpoint

_MODALITY_CHANCE = 0.15
_SPAN_CHANCE = 0.5
_LONGEST_SPAN = 0.3
_EVALUATED_AT_ONCE = 128


@dataclass(frozen=True)
class Examples:
    features: dict[str, Tensor]
    visible: Bools
    """Samples × modalities × bins."""
    labels: Tensor
    """Samples × 2: the class and the intensity, NaN where unknown."""

    @classmethod
    def of(cls, samples: Sequence[Sample], checkpoint: Checkpoint) -> "Examples":
        shape = len(samples), checkpoint.bins
        features = {name: torch.empty(*shape, size) for name, size in checkpoint.dimensions.items()}
        visible = np.empty((len(samples), len(features), checkpoint.bins), dtype=bool)
        for index, sample in enumerate(samples):
            values, masks = checkpoint.inputs(sample)
            visible[index] = list(masks.values())
            for name, rows in values.items():
                features[name][index] = torch.from_numpy(rows)
        labels = np.array([(sample.label, sample.intensity) for sample in samples], dtype=float)
        return cls(features, visible, torch.from_numpy(labels))

    def __len__(self) -> int:
        return len(self.visible)

    def in_order(self) -> list[Integers]:
        return np.array_split(np.arange(len(self)), -(-len(self) // _EVALUATED_AT_ONCE))

    def batch(
        self, chosen: Integers, visible: Bools, device: torch.device
    ) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """A predictor's arguments. The built-in ones ignore whatever is hidden."""
        masks = torch.from_numpy(visible).to(device).unbind(dim=1)
        features = {name: values[chosen].to(device) for name, values in self.features.items()}
        return features, dict(zip(features, masks, strict=True))


def randomly_masked(visible: Bools, rng: np.random.Generator) -> Bools:
    """Hide whole modalities and spans, as the explanation later will."""
    shape, bins = (*visible.shape[:2], 1), visible.shape[2]
    length = rng.integers(int(_LONGEST_SPAN * bins) + 1, size=shape)
    length *= rng.random(shape) < _SPAN_CHANCE
    offset = np.arange(bins) - rng.integers(bins - length + 1)
    return visible & (rng.random(shape) >= _MODALITY_CHANCE) & ((offset < 0) | (offset >= length))
