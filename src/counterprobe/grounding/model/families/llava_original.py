"""Checkpoints in LLaVA's original format, loaded into transformers' own LLaVA classes."""

import re
from collections.abc import Collection, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, ClassVar

import torch
import transformers
from PIL import Image

from counterprobe.errors import InputError
from counterprobe.grounding.data.shown import Clip
from counterprobe.grounding.model.families.base import Inputs
from counterprobe.grounding.model.families.llava import Llava
from counterprobe.grounding.model.families.llava_weights import OriginalCheckpoint

_IMAGE = "<image>"


class OriginalLlava(Llava):
    """LLaVA-1.5 as its authors saved it. The text on each side of the image is tokenized apart."""

    title: ClassVar[str] = "LLaVA, original format"
    model_types: ClassVar[tuple[str, ...]] = ("llava", "llava_llama")
    language_model: ClassVar[str] = "llama"
    tokenizer_class: ClassVar[str] = "LlamaTokenizer"
    starts_with_bos: ClassVar[bool] = True
    prompt: ClassVar[str] = (
        "A chat between a curious human and an artificial intelligence assistant. The assistant "
        "gives helpful, detailed, and polite answers to the human's questions. "
        "USER: <image>\n{text} ASSISTANT:"
    )

    @classmethod
    def recognises(cls, config: Mapping[str, Any]) -> bool:
        return config.get("model_type") in cls.model_types and "vision_config" not in config

    @property
    def pads(self) -> bool:
        aspect = self.source.config.get("image_aspect_ratio", "pad")
        return self.settings.pad_square or aspect == "pad"

    @property
    def takes_base_model(self) -> bool:
        return True

    def require_support(self, needs: Collection[str]) -> None:
        super().require_support(needs)
        config = self.source.config
        expected = {
            "mm_projector_type": ("mlp2x_gelu",),
            "image_aspect_ratio": ("pad", "square", None),
            "mm_vision_select_feature": ("patch",),
        }
        for key, allowed in expected.items():
            if config.get(key, allowed[0]) not in allowed:
                raise InputError(
                    f"{self.source.name} has {key} {config[key]!r}, and LLaVA's original format "
                    f"loads only with {allowed[0]!r}, so no probe works on it. Convert it to "
                    "transformers' format, on which --probe words works."
                )
        if _IMAGE not in (self.settings.template or _IMAGE).partition("{text}")[0]:
            raise InputError(f"--template needs {_IMAGE} before {{text}} for this model.")

    def load_processor(self) -> Any:
        self._checkpoint = checkpoint = OriginalCheckpoint(self.source)
        tokenizer = getattr(transformers, self.tokenizer_class).from_pretrained(
            checkpoint.tokenizer_folder
        )
        # The vocabulary may have no spare row, so a token that no prompt holds marks the image.
        spare = (tokenizer.unk_token_id, tokenizer.pad_token_id, tokenizer.eos_token_id)
        self._placeholder = next(token for token in spare if token is not None)
        self._config = config = checkpoint.config(self.language_model, self._placeholder)
        side = config.vision_config.image_size
        return SimpleNamespace(
            tokenizer=tokenizer,
            patch_size=config.vision_config.patch_size,
            image_processor=transformers.CLIPImageProcessor(
                size={"shortest_edge": side}, crop_size={"height": side, "width": side}
            ),
        )

    def weight_count(self) -> int:
        return sum(weight.numel() for weight in self._checkpoint.weights.values())

    def load_network(self, **placement: Any) -> tuple[Any, Sequence[str]]:
        weights, self._checkpoint.weights = self._checkpoint.weights, {}
        model, report = transformers.LlavaForConditionalGeneration.from_pretrained(
            None,
            config=self._config,
            state_dict=weights,
            output_loading_info=True,
            **placement,
        )
        return model, report["missing_keys"]

    def template(self) -> str:
        return self.prompt

    def inputs(self, shown: Sequence[Image.Image] | Clip, prompt: str) -> Inputs:
        tokenizer, pixels, cells = self.processor.tokenizer, {}, 0
        if images := list(shown.frames if isinstance(shown, Clip) else shown):
            pixels = dict(self.processor.image_processor(images, return_tensors="pt"))
            cells = (pixels["pixel_values"].shape[-1] // self.processor.patch_size) ** 2
        ids = [tokenizer.bos_token_id] if self.starts_with_bos else []
        for index, piece in enumerate(prompt.split(_IMAGE)):
            ids += [self._placeholder] * cells * bool(index)
            ids += tokenizer.encode(piece, add_special_tokens=False)
        input_ids = torch.tensor([ids])
        return {"input_ids": input_ids, "attention_mask": torch.ones_like(input_ids)} | pixels

    def text_tokens(self, prompt: str) -> tuple[list[int], list[tuple[int, int]]]:
        ids, offsets, cut = [], [], 0
        for piece in prompt.split(_IMAGE):
            own, characters = super().text_tokens(piece)
            ids += own
            offsets += [(start + cut, end + cut) for start, end in characters]
            cut += len(piece) + len(_IMAGE)
        return ids, offsets


class LlavaMed(OriginalLlava):
    title = "LLaVA-Med"
    model_types = ("llava_mistral",)
    language_model = "mistral"
    prompt = "[INST] <image>\n{text} [/INST]"


class HuatuoVision(OriginalLlava):
    title = "HuatuoGPT-Vision"
    model_types = ("llava_qwen2",)
    language_model = "qwen2"
    tokenizer_class = "Qwen2Tokenizer"
    starts_with_bos = False
    prompt = "<|user|>\n<image>\n{text}\n<|assistant|>\n"

    def clean_question(self, question: str) -> str:
        return re.sub(r"<image>|</?s>", "", question).strip()
