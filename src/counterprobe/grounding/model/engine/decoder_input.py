"""What the decoder is given for a prompt, taken from the model's own code on its way there."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.functional import pad

from counterprobe.arrays import Integers
from counterprobe.grounding.model.engine.passes import Arguments, token_features
from counterprobe.grounding.model.prompt import Prompt
from counterprobe.grounding.model.vision_language import VisionLanguageModel


@dataclass(frozen=True)
class DecoderInput:
    features: torch.Tensor
    """Kinds of feature × tokens × width."""
    positions: torch.Tensor
    """Tokens last. Qwen has several numbers for each."""

    def __getitem__(self, tokens: slice) -> "DecoderInput":
        return DecoderInput(self.features[:, tokens], self.positions[..., tokens])

    @classmethod
    def joined(cls, parts: Sequence["DecoderInput"]) -> "DecoderInput":
        # Without an image Qwen has no later features, and may give a token only one number.
        kinds = max(len(part.features) for part in parts)
        padded = (pad(p.features, (0, 0, 0, 0, 0, kinds - len(p.features))) for p in parts)
        features = torch.cat(list(padded), dim=1)
        shape = torch.broadcast_shapes(*(part.positions.shape[:-1] for part in parts))
        return cls(features, torch.cat([p.positions.expand(*shape, -1) for p in parts], dim=-1))

    def followed_by(self, model: VisionLanguageModel, ids: Integers) -> "DecoderInput":
        """The input for text tokens that come after these."""
        tokens = torch.as_tensor(ids, device=self.features.device)
        features = self.features.new_zeros((len(self.features), len(ids), self.features.shape[2]))
        features[0] = model.network.get_input_embeddings()(tokens)
        for kind, later in enumerate(model.family.later_text_features(model.decoder, tokens), 1):
            features[kind] = later
        steps = torch.arange(1, len(ids) + 1, device=self.positions.device)
        return DecoderInput(features, self.positions[..., -1:] + steps)


class _Captured(Exception):
    """Leaves the model's forward pass once the decoder's inputs are known."""


def decoder_input(model: VisionLanguageModel, prompt: Prompt) -> DecoderInput:
    arguments: Arguments = {}

    def capture(_: Any, __: Any, given: Arguments) -> None:
        arguments.update(given)
        raise _Captured

    with model.decoder.register_forward_pre_hook(capture, with_kwargs=True), suppress(_Captured):
        model.network(**prompt.inputs, use_cache=False)
    features = token_features(model, arguments)
    positions = arguments.get("position_ids")
    if positions is None:
        positions = torch.arange(features.shape[1])[None]
    return DecoderInput(features, positions.to(features.device))
