"""Gemma 3 (and MedGemma), Gemma 4 and PaliGemma, in which some tokens also see later ones."""

from collections.abc import Sequence
from typing import Any

import torch
from PIL import Image

from counterprobe.arrays import Integers
from counterprobe.grounding.data.shown import Clip
from counterprobe.grounding.method.regions import Grid
from counterprobe.grounding.model.families.base import Family, Inputs
from counterprobe.grounding.model.families.square import Square


class Gemma3(Square):
    title = "Gemma 3"
    model_types = ("gemma3",)
    attends_both_ways_in_image = True


class Gemma4(Family):
    """The grid follows the image's shape. The small models tell each layer its token again."""

    title = "Gemma 4"
    model_types = ("gemma4",)
    two_way_in_windows_only = True

    def fit_processor(self, config: Any) -> None:
        self._text = config.text_config
        self.attends_both_ways_in_image = self._text.use_bidirectional_attention == "vision"

    def grid(self, size: tuple[int, int], inputs: Inputs, tokens: int) -> Grid:
        patches = inputs["image_position_ids"][0].amax(dim=0) + 1
        columns, rows = (patches // self.processor.image_processor.pooling_kernel_size).tolist()
        return Grid.stretched(rows, columns, size)

    def later_features(self, arguments: Inputs) -> list[torch.Tensor]:
        if (per_layer := arguments.get("per_layer_inputs")) is None:
            return []
        flat, width = per_layer[0].flatten(1), self._text.hidden_size
        return list(torch.nn.functional.pad(flat, (0, -flat.shape[1] % width)).split(width, dim=1))

    def later_text_features(self, decoder: Any, ids: torch.Tensor) -> list[torch.Tensor]:
        if not self._text.hidden_size_per_layer_input:
            return []
        per_layer = decoder.get_per_layer_inputs(ids[None], None)
        return self.later_features({"per_layer_inputs": per_layer})

    def last_start_layer(self, depth: int) -> int:
        """The top layers may take their keys and values from the last one of their kind below."""
        own = self._text.layer_types[: depth - self._text.num_kv_shared_layers]
        lenders = {kind: index for index, kind in enumerate(own)}
        return min(lenders.values()) if len(own) < depth else depth - 1

    def later_arguments(self, features: torch.Tensor) -> Inputs:
        if not len(features):
            return {}
        layers, width = self._text.num_hidden_layers, self._text.hidden_size_per_layer_input
        flat = features.transpose(0, 1).flatten(1)[:, : layers * width]
        return {"per_layer_inputs": flat.unflatten(1, (layers, width))[None]}


class PaliGemma(Square):
    """It has no chat template, and all of its prompt attends both ways."""

    title = "PaliGemma"
    model_types = ("paligemma",)
    answer_token_type = 1
    two_way_beyond_windows = True

    def template(self) -> str:
        return "<image>answer en {text}"

    def chat(self, text: str, shown: str | None = None) -> str:
        # The processor ends every prompt with a line break.
        return super().chat(text, shown).removesuffix("\n") + "\n"

    def inputs(self, shown: Sequence[Image.Image] | Clip, prompt: str) -> Inputs:
        if shown:
            return super().inputs(shown, prompt.removesuffix("\n"))
        tokenizer = self.processor.tokenizer
        ids = tokenizer.encode(tokenizer.bos_token + prompt, add_special_tokens=False)
        zeros = torch.zeros((1, len(ids)), dtype=torch.long)
        return {
            "input_ids": torch.tensor([ids]),
            "attention_mask": zeros + 1,
            "token_type_ids": zeros,
        }

    def two_way(self, inputs: Inputs, image_tokens: Integers) -> tuple[range, ...]:
        return (range(inputs["input_ids"].shape[1]),)
