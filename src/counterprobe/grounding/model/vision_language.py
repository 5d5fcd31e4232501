"""A loaded vision-language model, and the prompts that it is given."""

import copy
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import torch
from PIL import Image

from counterprobe.arrays import Integers
from counterprobe.errors import InputError
from counterprobe.grounding.data.shown import Clip, Shown
from counterprobe.grounding.data.unusable import Unusable
from counterprobe.grounding.method.edits import NoiseImage, image_marks
from counterprobe.grounding.method.spans import Tokens
from counterprobe.grounding.model.families.base import MARK, Inputs
from counterprobe.grounding.model.network import (
    device_of,
    dtype_of,
    family_of,
    load_network,
    precision_of,
)
from counterprobe.grounding.model.prompt import ImageTokens, Prompt, located, shares_of
from counterprobe.grounding.model.remembering import remembering, remembering_tiles
from counterprobe.grounding.settings import ModelSettings
from counterprobe.models.hub import ModelSource, loading_model
from counterprobe.models.loading import adapter_kinds, borrowing, lean_loading, unwrapped

LONGEST_PROMPT = 32_768
MOST_CHARACTERS_A_TOKEN = 16
"""A text that is longer than its limit of tokens allows is refused without being tokenised."""
_LONGEST_PADDED_SIDE = 10_000
# Image tokens past which a warning gives the cost, and the number that it suggests instead.
_MANY_TOKENS, _ENOUGH_TOKENS = 2048, 1024

_log = logging.getLogger("counterprobe")


@contextmanager
def open_model(
    model: Any, settings: ModelSettings, processor: Any = None
) -> Iterator["VisionLanguageModel"]:
    """Load a `ModelSource`, or borrow a model that is already loaded and leave it as it was."""
    family_of(model, settings, processor).require_support(())
    with nullcontext() if isinstance(model, ModelSource) else borrowing(model):
        yield VisionLanguageModel(model, settings, processor)


class VisionLanguageModel:
    def __init__(self, model: Any, settings: ModelSettings, processor: Any = None) -> None:
        self.family = family = family_of(model, settings, processor)
        if isinstance(model, ModelSource):
            with loading_model(model.name), lean_loading():
                family.processor = family.load_processor()
        if processor is not None:
            family.processor = copy.copy(processor)
            family.processor.image_processor = copy.copy(processor.image_processor)
        family.require_honoured()
        self.network = load_network(family) if isinstance(model, ModelSource) else unwrapped(model)
        family.fit_processor(self.network.config)
        self.decoder = self.network.get_decoder()
        layers = enumerate(getattr(self.decoder, "layers", ()), 1)
        self.attention_layers = [n for n, layer in layers if family.recurrent_part(layer) is None]
        """Those that have keys and values, numbered from 1."""
        self.tokenizer = family.processor.tokenizer
        self.heads: int = self.decoder.config.num_attention_heads
        self.dtype, self.device = dtype_of(self.network), device_of(self.network)
        self.precision = precision_of(self.network, family.inputs([], "Is it a cat?")["input_ids"])
        """The type that it rounds like, by measurement."""
        self.verified: set[str] = set()
        """The kinds of edit that were shown to change nothing when they are empty."""
        self.answer_gap = family.answer_gap()
        """The text between the prompt and the first word of the model's answer."""
        self._has_told_cost = False
        self._image_work: tuple[list[Any], ...] = [], [], [], []
        self._shares = lru_cache(maxsize=64)(lambda *at: shares_of(family.views(*at), at[-1]))
        self._alone = lru_cache(maxsize=64)(self._shown_alone)
        added = self.tokenizer.added_tokens_decoder.values()
        self._control_tokens = ["<image>", *(token.content for token in added if token.special)]

    @property
    def facts(self) -> dict[str, Any]:
        """What was loaded, for the manifest."""
        stored = self.network.config.to_dict().get("quantization_config") or {}
        method = getattr(stored.get("quant_method"), "value", stored.get("quant_method"))
        bits = 4 if stored.get("load_in_4bit") else 8 if stored.get("load_in_8bit") else None
        bits = stored.get("bits") or bits
        kinds = adapter_kinds(self.network)
        return {
            "family": self.family.title,
            "device": str(self.device),
            "dtype": self.dtype,
            "precision": self.precision,
            "attention_implementation": self.decoder.config._attn_implementation,
            "quantisation": method and (f"{method}, {bits} bits" if bits else method),
            "adapter": ", ".join(kinds) or ("LORA" if self.family.source.adapter else None),
        }

    def prompt(self, shown: Shown, question: str, instruction: str) -> Prompt:
        """Each image stands at its mark, such as `<image 2>`, or else before the text."""
        family, question = self.family, self.family.clean_question(question)
        message = f"{question}\n{instruction}" if instruction else question
        if len(message) > LONGEST_PROMPT * MOST_CHARACTERS_A_TOKEN:
            detail = f"The text is past the limit of {LONGEST_PROMPT:,} tokens. Shorten it."
            raise Unusable("prompt_too_long", detail)
        self.require_plain_text(message)
        given: Sequence[Image.Image] | Clip
        if isinstance(shown, Clip):
            images, marks, order = [], {}, []
            given = replace(shown, frames=[self._padded(frame)[0] for frame in shown.frames])
            before = family.video_markup or family.image_markup * len(shown.frames)
        else:
            images = [shown] if isinstance(shown, Image.Image) else list(shown or ())
            marks = image_marks(message, len(images))
            order = [index for index in range(len(images)) if index not in marks] + list(marks)
            given = [self._padded(images[index])[0] for index in order]
            before = family.image_markup * (len(images) - len(marks))
        edges = [0, *(edge for span in marks.values() for edge in span), len(message)]
        pieces = [message[a:b] for a, b in zip(edges[::2], edges[1::2], strict=True)]
        while len(pieces) > 1 and not pieces[0]:
            before, pieces, edges = before + family.image_markup, pieces[1:], edges[2:]
        text = family.chat(family.image_markup.join(pieces), before)
        inputs, image_tokens = self._processed(given, text)
        ids = inputs["input_ids"][0].numpy()

        offsets: dict[int, tuple[int, int]] = {}
        start, plain = family.chat(MARK, before).index(MARK), family.text_tokens(text)
        for piece, first in zip(pieces, edges[::2], strict=True):
            own = piece[: max(len(question) - first, 0)]
            if own.strip() and text.startswith(own, start):
                stretch = range(start + len(own) - len(own.lstrip()), start + len(own.rstrip()))
                found, shift = located(stretch, *plain, ids), first - start
                offsets |= {at: (a + shift, b + shift) for at, (a, b) in found.items()}
            start += len(piece) + len(family.image_markup)
        if not offsets and not marks:
            detail = "The model's template or processor alters the question."
            raise Unusable("question_altered", detail)

        whole, each = ImageTokens(image_tokens), [ImageTokens(image_tokens)] * bool(given)
        if len(images) == 1:
            each = [whole := self._geometry(images[0].size, inputs, image_tokens)]
        elif images:
            placed = self._each_image([images[index].size for index in order], image_tokens)
            each = [placed[place] for place in np.argsort(order)]
        on_device = {
            name: self._placed(value) if isinstance(value, torch.Tensor) else value
            for name, value in inputs.items()
        }
        two_way = family.two_way(inputs, image_tokens)
        return Prompt(on_device, text, Tokens(question, offsets), two_way, tuple(each), *whole)

    def noised(self, prompt: Prompt, edit: NoiseImage) -> Prompt:
        pixels = (name for name in prompt.inputs if name.startswith("pixel_values"))
        noised = {name: _noised(prompt.inputs[name], edit) for name in pixels}
        return replace(prompt, inputs=prompt.inputs | noised)

    def require_plain_text(self, text: str) -> None:
        if reserved := next((token for token in self._control_tokens if token in text), None):
            raise Unusable("special_token", f"The text holds the model's own token {reserved}.")

    @contextmanager
    def reusing_image_work(self, images: int = 1) -> Iterator[None]:
        """Inside this, the last few `images` are not preprocessed or encoded a second time."""
        padded, prepared, encoded, tiles = self._image_work
        processor, network = self.family.processor, self.network.base_model
        with (
            remembering(self, "_padded", padded, images),
            remembering(processor.image_processor, "preprocess", prepared, images),
            remembering(
                getattr(processor, "video_processor", None), "preprocess", prepared, images
            ),
            remembering(network, "get_image_features", encoded, images),
            remembering(network, "get_video_features", encoded, images),
            remembering_tiles(self.family.tile_encoder(network), tiles, images),
        ):
            yield

    @cached_property
    def mean_embedding(self) -> torch.Tensor:
        """The vocabulary's mean. The module is called, since Gemma scales its rows in it."""
        embed = self.network.get_input_embeddings()
        vocabulary = torch.arange(len(embed.weight), device=self.device)
        with torch.inference_mode():
            sums = [embed(ids).float().sum(dim=0) for ids in vocabulary.split(4096)]
        return torch.stack(sums).sum(dim=0) / len(vocabulary)

    def _tell_cost(self, tokens: int) -> None:
        if tokens <= _MANY_TOKENS or self._has_told_cost or self.family.settings.max_pixels:
            return
        self._has_told_cost = True
        if advice := self.family.fewer_tokens(_ENOUGH_TOKENS):
            _log.warning(
                f"An image is {tokens:,} tokens. Encoding it, and each pass that masks a part of "
                f"it, takes at least {tokens / _ENOUGH_TOKENS:.0f} times the time and working "
                f"memory that {_ENOUGH_TOKENS:,} tokens would. {advice}"
            )

    def _placed(self, value: torch.Tensor) -> torch.Tensor:
        dtype = getattr(torch, self.dtype) if value.is_floating_point() else value.dtype
        return value.to(self.device, dtype)

    def _padded(self, image: Image.Image) -> tuple[Image.Image]:
        """In a tuple, so that a remembered image comes back as the same object."""
        side = max(image.size)
        if not self.family.pads or image.width == image.height:
            return (image,)
        if side > _LONGEST_PADDED_SIDE:
            detail = f"Padding works up to a side of {_LONGEST_PADDED_SIDE:,} pixels. Downsize it."
            raise Unusable("image_too_large", detail)
        mean = self.family.processor.image_processor.image_mean
        square = Image.new("RGB", (side, side), tuple(int(255 * level) for level in mean))
        square.paste(image, ((side - image.width) // 2, (side - image.height) // 2))
        return (square,)

    def _processed(self, shown: Sequence[Image.Image] | Clip, text: str) -> tuple[Inputs, Integers]:
        """The model's inputs, and the positions of its image tokens."""
        try:
            inputs = self.family.inputs(shown, text)
        except ValueError as error:
            raise Unusable("processor_refused", str(error)) from None
        ids, config = inputs["input_ids"][0].numpy(), self.network.config
        visual = [getattr(config, f"{kind}_token_id", None) for kind in ("image", "video")]
        image_tokens = np.flatnonzero(np.isin(ids, [id for id in visual if id is not None]))
        if len(ids) > LONGEST_PROMPT:
            detail = f"The prompt has {len(ids):,} tokens, past the limit of {LONGEST_PROMPT:,}."
            mostly_text = len(image_tokens) < len(ids) / 2
            advice = "Shorten it." if mostly_text else self.family.fewer_tokens(_ENOUGH_TOKENS)
            raise Unusable("prompt_too_long", f"{detail} {advice}".strip())
        if shown and not len(image_tokens) and self.family.knows_geometry:
            raise InputError(
                f"The {type(self.family.processor).__name__} puts none of the image tokens of "
                f"{self.family.source.name} into the prompt. Use the model's own processor, and "
                "a template that holds its image token."
            )
        self._tell_cost(len(image_tokens))
        return inputs, image_tokens

    def _geometry(self, size: tuple[int, int], inputs: Inputs, tokens: Integers) -> ImageTokens:
        if not self.family.knows_geometry:
            return ImageTokens(tokens)
        seen = (max(size), max(size)) if self.family.pads else size
        grid = self.family.grid(seen, inputs, len(tokens))
        if (shares := self._shares(grid, seen, len(tokens))) is None:
            return ImageTokens(tokens)
        left, top, right, bottom = grid.view
        x, y = (seen[0] - size[0]) // 2, (seen[1] - size[1]) // 2
        in_original = replace(grid, view=(left - x, top - y, right - x, bottom - y))
        return ImageTokens(tokens, in_original, shares)

    def _shown_alone(self, size: tuple[int, int]) -> ImageTokens:
        image = self._padded(Image.new("RGB", size))[0]
        return self._geometry(size, *self._processed([image], self.family.chat("?")))

    def _each_image(self, sizes: list[tuple[int, int]], tokens: Integers) -> list[ImageTokens]:
        """An image takes the tokens that it would alone, or else all take as many."""
        alone = [self._alone(size) for size in sizes]
        ends = np.cumsum([len(one.image_tokens) for one in alone])
        if ends[-1] != len(tokens):
            return [ImageTokens(own) for own in np.array_split(tokens, len(sizes))]
        parts = zip(alone, np.split(tokens, ends[:-1]), strict=True)
        return [one._replace(image_tokens=own) for one, own in parts]


def _noised(pixels: torch.Tensor, edit: NoiseImage) -> torch.Tensor:
    variances = torch.linspace(-6, 6, 1000).sigmoid() * (0.005 - 1e-5) + 1e-5
    kept = float((1 - variances).cumprod(dim=0)[edit.step])
    # Drawn on the CPU, so that every device has the same noise.
    noise = torch.randn(pixels.shape, generator=torch.Generator().manual_seed(edit.seed))
    return (kept**0.5 * pixels.float() + (1 - kept) ** 0.5 * noise.to(pixels.device)).to(pixels)
