"""early-concat and mofe. Each fuses the modalities bin by bin, then reads the bins with a BiGRU."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from counterprobe.evidence.routing import expert_members

WIDTH = 64

_DROPOUT = 0.2


class Network(nn.Module):
    """A predictor. `fuse` may look at no other bin: `SharedPasses` relies on that."""

    intensity_scale: Tensor

    def __init__(
        self, dimensions: Mapping[str, int], classes: int, intensity: bool, width: int, fused: int
    ) -> None:
        super().__init__()
        self.modalities = tuple(dimensions)
        self.projections = nn.ModuleList(nn.Linear(size, width) for size in dimensions.values())
        self.dropout = nn.Dropout(_DROPOUT)
        self.gru = nn.GRU(fused + len(dimensions), width, batch_first=True, bidirectional=True)
        self.class_head = nn.Linear(4 * width, classes) if classes else None
        self.intensity_head = nn.Linear(4 * width, 1) if intensity else None
        # The training labels' centre and spread, so that labels in any unit train alike.
        self.register_buffer("intensity_scale", torch.tensor([0.0, 1.0]))

    def forward(
        self, features: Mapping[str, Tensor], visible: Mapping[str, Tensor]
    ) -> dict[str, Tensor]:
        masks = torch.stack([visible[name] for name in self.modalities], dim=-1)
        fused, extras = self.fuse(self.project(features), masks)
        states, _ = self.gru(fused)
        return self.read_out(states.mean(dim=1), states.amax(dim=1)) | extras

    def project(self, features: Mapping[str, Tensor]) -> list[Tensor]:
        return [
            self.dropout(nn.functional.gelu(projection(features[name])))
            for name, projection in zip(self.modalities, self.projections, strict=True)
        ]

    def fuse(self, projected: Sequence[Tensor], masks: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """The GRU's input, and any further outputs. `masks` is B × T × modalities."""
        shown = [part * masks[..., index, None] for index, part in enumerate(projected)]
        return torch.cat([*shown, masks.to(shown[0].dtype)], dim=-1), {}

    def read_out(self, mean: Tensor, peak: Tensor) -> dict[str, Tensor]:
        # In the mean alone a short event is so faint that training stalls for many epochs.
        pooled = self.dropout(torch.cat([mean, peak], dim=1))
        outputs = {}
        if self.class_head is not None:
            outputs["logits"] = self.class_head(pooled)
        if self.intensity_head is not None:
            centre, spread = self.intensity_scale
            outputs["intensity"] = centre + spread * self.intensity_head(pooled)[:, 0]
        return outputs


class EarlyConcat(Network):
    """The modalities and their masks, side by side."""

    def __init__(
        self, dimensions: Mapping[str, int], classes: int, intensity: bool, width: int = WIDTH
    ) -> None:
        super().__init__(dimensions, classes, intensity, width, width * len(dimensions))


class Mofe(Network):
    """A mixture of fusion experts, one for each non-empty subset of the modalities."""

    members: Tensor

    def __init__(
        self, dimensions: Mapping[str, int], classes: int, intensity: bool, width: int = WIDTH
    ) -> None:
        super().__init__(dimensions, classes, intensity, width, width)
        members = torch.from_numpy(expert_members(len(dimensions)))
        self.register_buffer("members", members, persistent=False)
        self._subsets = [row.nonzero()[:, 0].tolist() for row in members]
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(width * len(subset), width), nn.GELU())
            for subset in self._subsets
        )
        self.router = nn.Sequential(
            nn.Linear((width + 1) * len(dimensions), width),
            nn.GELU(),
            nn.Linear(width, len(members)),
        )

    def fuse(self, projected: Sequence[Tensor], masks: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        joined, _ = super().fuse(projected, masks)
        usable = (masks[..., None, :] | ~self.members).all(dim=-1)
        # With -inf, a bin in which nothing is visible would give NaN instead of zeros.
        merit = self.router(joined).masked_fill(~usable, torch.finfo(joined.dtype).min)
        weights = merit.softmax(dim=-1) * usable
        terms = (
            weights[..., index, None] * expert(torch.cat([projected[m] for m in subset], dim=-1))
            for index, (expert, subset) in enumerate(zip(self.experts, self._subsets, strict=True))
        )
        mixture = sum(terms, start=joined.new_zeros(()))
        return torch.cat([mixture, masks.to(joined.dtype)], dim=-1), {"router": weights}


NETWORKS: dict[str, type[EarlyConcat | Mofe]] = {"early-concat": EarlyConcat, "mofe": Mofe}
