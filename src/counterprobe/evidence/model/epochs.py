"""The training loop and its batches. A kill costs no more than one epoch."""

import json
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save
from torch import Tensor
from torch.nn.functional import cross_entropy, smooth_l1_loss

from counterprobe.arrays import Bools, Integers
from counterprobe.errors import RunError
from counterprobe.evidence.data.samples import Sample
from counterprobe.evidence.model.checkpoint import Checkpoint
from counterprobe.evidence.model.networks import Network
from counterprobe.evidence.model.predictor import seeded_torch
from counterprobe.runs.files import write_bytes
from counterprobe.stats import random_stream

_MODALITY_CHANCE = 0.15
_SPAN_CHANCE = 0.5
_LONGEST_SPAN = 0.3
_EVALUATED_AT_ONCE = 128

PROGRESS = "progress.safetensors"

_FORMAT = 2
_BATCH_SIZE = 32
_WEIGHT_DECAY = 0.05
# On an easy task the loss creeps towards 0 for ever.
_SMALLEST_GAIN = 0.005


class Examples:
    """`visible` is samples × modalities × bins. `labels` has each one's class and intensity."""

    def __init__(self, samples: Sequence[Sample], checkpoint: Checkpoint) -> None:
        count, bins, sizes = len(samples), checkpoint.bins, checkpoint.dimensions
        self.features = {name: torch.empty(count, bins, size) for name, size in sizes.items()}
        self.visible = np.empty((count, len(sizes), bins), dtype=bool)
        for index, sample in enumerate(samples):
            values, masks = checkpoint.inputs(sample)
            self.visible[index] = list(masks.values())
            for name, rows in values.items():
                self.features[name][index] = torch.from_numpy(rows)
        self.labels = np.array([(sample.label, sample.intensity) for sample in samples], float)

    def __len__(self) -> int:
        return len(self.visible)

    def in_order(self) -> list[Integers]:
        return np.array_split(np.arange(len(self)), -(-len(self) // _EVALUATED_AT_ONCE))

    def through(self, network: Network, chosen: Integers, visible: Bools) -> dict[str, Tensor]:
        """The network's outputs. It ignores whatever is hidden."""
        device = network.intensity_scale.device
        masks = torch.from_numpy(visible).to(device).unbind(dim=1)
        features = {name: values[chosen].to(device) for name, values in self.features.items()}
        return network(features, dict(zip(features, masks, strict=True)))


def randomly_masked(visible: Bools, rng: np.random.Generator) -> Bools:
    """Hide whole modalities and spans, as the explanation later will."""
    shape, bins = (*visible.shape[:2], 1), visible.shape[2]
    length = rng.integers(int(_LONGEST_SPAN * bins) + 1, size=shape)
    length *= rng.random(shape) < _SPAN_CHANCE
    offset = np.arange(bins) - rng.integers(bins - length + 1)
    return visible & (rng.random(shape) >= _MODALITY_CHANCE) & ((offset < 0) | (offset >= length))


def stored_progress(folder: Path) -> dict[str, Any] | None:
    """The settings and losses of an interrupted training. A damaged file counts as none."""
    try:
        with safe_open(folder / PROGRESS, "pt") as file:
            progress = json.loads(file.metadata()["progress"])
    except (OSError, SafetensorError, KeyError, TypeError, ValueError):
        return None
    return progress if progress["format"] == _FORMAT else None


class Trainer:
    def __init__(self, network: Network, settings: dict[str, Any], folder: Path) -> None:
        self._network, self._settings, self._folder = network, settings, folder
        self._device = network.intensity_scale.device
        self._optimiser = torch.optim.AdamW(
            network.parameters(), settings["learning_rate"], weight_decay=_WEIGHT_DECAY
        )
        self._best: dict[str, Tensor] = {}
        self.losses: list[dict[str, float]] = []
        if progress := stored_progress(folder):
            self._restore(progress)

    @property
    def best_epoch(self) -> int:
        best, lowest = 0, math.inf
        for epoch, loss in enumerate(self.losses, 1):
            if loss["valid"] < lowest - _SMALLEST_GAIN:
                best, lowest = epoch, loss["valid"]
        return best

    def fit(self, train: Examples, valid: Examples, say: Callable[[str], None]) -> None:
        """Leave the network with the weights of its best epoch."""
        epochs, patience = self._settings["epochs"], self._settings["patience"]
        if self.losses:
            say(f"Resuming after epoch {len(self.losses)}.")
        while len(self.losses) < min(epochs, self.best_epoch + patience):
            loss = {"train": self._learn(train), "valid": self._validate(valid)}
            if not math.isfinite(loss["train"] + loss["valid"]):
                raise RunError("Training diverged. Use a new --out and a lower --learning-rate.")
            self.losses.append(loss)
            if self.best_epoch == len(self.losses):
                self._best = {k: v.clone() for k, v in self._network.state_dict().items()}
            self._store()
            say(f"Epoch {len(self.losses)}: loss {loss['train']:.3f}, valid {loss['valid']:.3f}")
        self._network.load_state_dict(self._best)
        self._network.eval()

    def _learn(self, examples: Examples) -> float:
        # Each epoch has streams of its own, so a resumed one draws what it would have drawn.
        identity = self._settings["seed"], "epoch", len(self.losses)
        rng, total = random_stream(*identity), 0.0
        order = rng.permutation(len(examples))
        self._network.train()
        with seeded_torch(*identity):
            for chosen in np.array_split(order, -(-len(order) // _BATCH_SIZE)):
                loss = self._loss(examples, chosen, randomly_masked(examples.visible[chosen], rng))
                self._optimiser.zero_grad()
                (loss / len(chosen)).backward()
                torch.nn.utils.clip_grad_norm_(self._network.parameters(), 1.0)
                self._optimiser.step()
                total += loss.item()
        return total / len(examples)

    @torch.no_grad()
    def _validate(self, examples: Examples) -> float:
        self._network.eval()
        losses = [self._loss(examples, c, examples.visible[c]) for c in examples.in_order()]
        return float(sum(losses)) / len(examples)

    def _loss(self, examples: Examples, chosen: Integers, visible: Bools) -> Tensor:
        """Summed over the samples and over both heads."""
        outputs = examples.through(self._network, chosen, visible)
        label, intensity = torch.from_numpy(examples.labels[chosen]).float().to(self._device).T
        loss = torch.zeros((), device=self._device)
        if "logits" in outputs:
            known = label.isfinite()
            loss += cross_entropy(outputs["logits"][known], label[known].long(), reduction="sum")
        if "intensity" in outputs:
            known = intensity.isfinite()
            error = (outputs["intensity"] - intensity)[known] / self._network.intensity_scale[1]
            loss += smooth_l1_loss(error, torch.zeros_like(error), reduction="sum", beta=0.25)
        return loss

    def _store(self) -> None:
        groups = {"now": self._network.state_dict(), "best": self._best}
        groups |= self._optimiser.state_dict()["state"]
        tensors = {
            f"{group}/{name}": tensor.cpu().clone()
            for group, members in groups.items()
            for name, tensor in members.items()
        }
        progress = {"format": _FORMAT, "settings": self._settings, "losses": self.losses}
        write_bytes(self._folder / PROGRESS, save(tensors, {"progress": json.dumps(progress)}))

    def _restore(self, progress: dict[str, Any]) -> None:
        groups: dict[str, dict[str, Tensor]] = {}
        for key, tensor in load_file(self._folder / PROGRESS).items():
            group, name = key.split("/")
            groups.setdefault(group, {})[name] = tensor.clone()
        self._network.load_state_dict(groups.pop("now"))
        self._best, self.losses = groups.pop("best"), progress["losses"]
        moments = {int(index): members for index, members in groups.items()}
        self._optimiser.load_state_dict(self._optimiser.state_dict() | {"state": moments})
