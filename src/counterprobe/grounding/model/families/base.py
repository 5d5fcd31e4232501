"""Any transformers image-text model, which is enough for the words probe."""

import datetime
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch
from jinja2 import TemplateError
from PIL import Image
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
from transformers.video_utils import VideoMetadata

from counterprobe.arrays import Floats, Integers
from counterprobe.errors import InputError
from counterprobe.grounding.data.shown import Clip
from counterprobe.grounding.method.regions import Grid
from counterprobe.grounding.settings import ModelSettings
from counterprobe.models.hub import ModelSource, allows_hub_kernels
from counterprobe.models.loading import add_adapter, ignoring_adapters

Inputs = dict[str, Any]
State = tuple[torch.Tensor, ...]

MARK = "\ue000"
"""Stands for a text in a template, so that its position can be found."""

# Each image processor has its own name for cutting an image into tiles.
_TILING_SWITCHES = ("do_image_splitting", "do_pan_and_scan", "crop_to_patches")
# Some templates write today's date, which would change a resumed run.
_TODAY = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")
_FIXED_DATE = datetime.datetime(2025, 1, 1)
_END_OF_THOUGHT = "\n\n</think>\n\n"


@dataclass(frozen=True, eq=False)
class View:
    """Image tokens that lie over the image in rows and columns."""

    tokens: Integers
    """Rows × columns: each one's number among the image tokens."""
    row_edges: Floats
    column_edges: Floats

    @classmethod
    def of(cls, grid: Grid, first: int = 0) -> "View":
        left, top, right, bottom = grid.view
        return cls(
            first + np.arange(grid.rows * grid.columns).reshape(grid.rows, grid.columns),
            np.linspace(top, bottom, grid.rows + 1),
            np.linspace(left, right, grid.columns + 1),
        )


class Family:
    title: ClassVar[str] = "other"
    model_types: ClassVar[tuple[str, ...]] = ()
    own_settings: ClassVar[tuple[str, ...]] = ()
    """Which of `min_pixels` and `max_pixels` it honours."""
    plays_video: ClassVar[bool] = False
    """Whether a clip goes to its video processor, if it has one, and not as several images."""
    attends_both_ways_in_image = False
    two_way_in_windows_only: ClassVar[bool] = False
    """Whether layers without a sliding window stay causal in the two-way stretch."""
    two_way_beyond_windows: ClassVar[bool] = False
    """Whether a token of the two-way stretch sees all before it, whatever the sliding window."""
    answer_token_type: ClassVar[int] = 0
    """The token type of what follows the prompt."""

    processor: Any

    def __init__(self, source: ModelSource, settings: ModelSettings) -> None:
        self.source, self.settings = source, settings

    @classmethod
    def recognises(cls, config: Mapping[str, Any]) -> bool:
        return config.get("model_type") in cls.model_types

    @property
    def knows_geometry(self) -> bool:
        return type(self).grid is not Family.grid

    @property
    def pads(self) -> bool:
        """Whether images are padded to a square before the processor sees them."""
        return self.settings.pad_square

    def require_support(self, needs: Collection[str]) -> None:
        """Refuse what cannot work, from the config alone."""
        name, kind = self.source.name, self.source.config.get("model_type")
        if kind == "internvl_chat":
            raise InputError(
                f"{name} is InternVL in its original format, which runs only with its own code. "
                "Use the checkpoint whose name ends in -hf, such as OpenGVLab/InternVL3-8B-hf."
            )
        if type(self) is Family and (
            kind not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
            or self.source.config.get("is_encoder_decoder")
        ):
            raise InputError(
                f"{name} is a {kind!r} model, which transformers does not know as a decoder-only "
                "image-text model, so no probe works on it. Choose a vision-language model such "
                "as HuggingFaceTB/SmolVLM-500M-Instruct, or upgrade transformers."
            )
        if "grid" in needs and not self.knows_geometry:
            raise InputError(
                f"{name} is a {kind!r} model, and counterprobe does not know where its image "
                "tokens lie, which regions and attention need. --probe words still works, as "
                "does any probe that maps no box to image tokens."
            )
        for setting in ("min_pixels", "max_pixels"):
            if getattr(self.settings, setting) is not None and setting not in self.own_settings:
                flag = setting.replace("_", "-")
                raise InputError(f"--{flag} has no effect on {name} ({kind}). Leave it out.")
        assert (self.settings.base_model is None) or self.source.base, "locate it with its base"
        if self.settings.base_model is not None and not self.takes_base_model:
            raise InputError(
                f"--base-model has no effect on {name} ({kind}), which holds no adapter. Leave "
                "it out."
            )

    @property
    def takes_base_model(self) -> bool:
        return self.source.adapter

    def require_honoured(self) -> None:
        """Refuse a setting that this processor would pass over."""
        mark = getattr(self.processor, "boi_token", getattr(self.processor, "image_token", None))
        if mark and self.settings.template and not self.image_markup:
            raise InputError(f"--template needs this model's image token, {mark}. Add it.")

    def load_processor(self) -> Any:
        source = self.source
        # Trainers save a whole processor beside an adapter, or only a tokenizer, or nothing.
        if source.base is not None and not (
            source.has("tokenizer_config.json")
            and any(map(source.has, ("processor_config.json", "preprocessor_config.json")))
        ):
            source = source.base
        return AutoProcessor.from_pretrained(source.name, **source.pinned)

    def weight_count(self) -> int:
        """From the config alone. A quantised model's size does not follow from it, so 0."""
        source = self.source.base or self.source
        if source.config.get("quantization_config"):
            return 0
        config = AutoConfig.from_pretrained(source.name, **source.pinned)
        with torch.device("meta"):
            return AutoModelForImageTextToText.from_config(config).num_parameters()

    def load_network(self, **placement: Any) -> tuple[Any, Sequence[str]]:
        """The model, and the names of any weights that it lacks."""
        source = self.source.base or self.source
        stored = source.config.get("quantization_config") or {}
        if stored.get("quant_method") in ("fp8", "mxfp4") and not allows_hub_kernels():
            # Their products exist only as kernels on the Hub.
            placement["config"] = AutoConfig.from_pretrained(source.name, **source.pinned)
            placement["config"].quantization_config = stored | {"dequantize": True}
        with ignoring_adapters():
            model, report = AutoModelForImageTextToText.from_pretrained(
                source.name, output_loading_info=True, **source.pinned, **placement
            )
        if self.source.adapter:
            add_adapter(model, self.source)
        return model, report["missing_keys"]

    def fit_processor(self, config: Any) -> None:
        """Tell `processor`, which is our own copy, what it needs from the model's config."""

    def clean_question(self, question: str) -> str:
        return question

    def chat(self, text: str, shown: str | None = None) -> str:
        """The whole prompt, up to where the answer begins. `shown` replaces its image's markup."""
        if shown is not None and shown != self.image_markup:
            if not shown and self._renders_without_image:
                return self._asked(text, 0)
            return self.chat(MARK).replace(self.image_markup, shown).replace(MARK, text)
        if template := self.settings.template or self.template():
            return template.replace("{text}", text)
        return self._asked(text, 1)

    @cached_property
    def image_markup(self) -> str:
        """What a prompt holds for one image: what a second one would add, or else its token."""
        one = self.chat(MARK)
        if MARK not in one:
            raise InputError(self._template_fault("it leaves the question out"))
        if not (self.settings.template or self.template()):
            with suppress(InputError):
                two = self._asked(MARK, 2)
                same = next((i for i, own in enumerate(one) if own != two[i : i + 1]), 0)
                added = two[same:][: len(two) - len(one)]
                if added and one.replace(added, 2 * added) == two:
                    return added
        names = (getattr(self.processor, name, None) for name in ("boi_token", "image_token"))
        token = "|".join(re.escape(str(name)) for name in (*names, "<image>") if name)
        found = re.search(rf"(<\|vision_start\|>)?({token})(<\|vision_end\|>)?\n?", one)
        return found[0] if found else ""

    @property
    def video_markup(self) -> str | None:
        if not (self.plays_video and getattr(self.processor, "video_processor", None)):
            return None
        return self.image_markup.replace(self.processor.image_token, self.processor.video_token)

    @cached_property
    def _renders_without_image(self) -> bool:
        if not (self.settings.template or self.template()):
            with suppress(InputError):
                prompt = self._asked(MARK, 0)
                return MARK in prompt and self.image_markup.strip() not in prompt
        return False

    def _asked(self, text: str, images: int) -> str:
        prompt = self._render([_question(text, images)], add_generation_prompt=True)
        return prompt + self._before_answer[0]

    def answer_gap(self) -> str:
        """The white space between the prompt and the first word of an answer."""
        if self.settings.template or self.template():
            return "" if self.chat("?")[-1].isspace() else " "
        return self._before_answer[1]

    @cached_property
    def _before_answer(self) -> tuple[str, str]:
        """What the chat template puts between its prompt and an answer: markup, and then a gap."""
        question = _question("?", 1)
        prompt = self._render([question], add_generation_prompt=True)
        answer = {"role": "assistant", "content": [{"type": "text", "text": MARK}]}
        turn = answered = ""
        with suppress(InputError):
            turn, answered, _ = self._render([question, answer]).partition(MARK)
        if answered and turn.startswith(prompt):
            between = turn.removeprefix(prompt)
            markup = between.rstrip(" ") if between.strip() else ""
            if "</think>" in markup or not prompt.rstrip().endswith("<think>"):
                return markup, between.removeprefix(markup)
        # A thinking model would be read in the middle of its reasoning, not where it answers.
        if prompt.rstrip().endswith("<think>"):
            return _END_OF_THOUGHT.removeprefix(prompt.rpartition("<think>")[2]), ""
        # The larger Gemma 4 models have an empty thought in the prompt, but none in a past turn.
        spaced = (turn.endswith(" ") or not answered) and not prompt[-1].isspace()
        return "", " " * spaced

    def _render(self, turns: list[dict[str, Any]], **options: Any) -> str:
        template = self.processor.chat_template
        template = template["default"] if isinstance(template, dict) else template
        template = _TODAY.sub(lambda call: repr(_FIXED_DATE.strftime(call[2])), template)
        if "enable_thinking" in template:
            options["enable_thinking"] = False
        try:
            return self.processor.apply_chat_template(turns, chat_template=template, **options)
        # A template that expects other turns may also fail on a type or an index.
        except (TemplateError, TypeError, LookupError) as error:
            raise InputError(self._template_fault(str(error)[:200])) from None

    def _template_fault(self, fault: str) -> str:
        return (
            f"The chat template of {self.source.name} cannot ask about an image ({fault}). Give "
            "its prompt with --template, as in 'USER: <image>\\n{text} ASSISTANT:'."
        )

    def template(self) -> str | None:
        """The prompt of a checkpoint that brings no chat template."""
        if not self.processor.chat_template:
            raise InputError(
                f"{self.source.name} has no chat template. Give its prompt with --template, as "
                "in 'USER: <image>\\n{text} ASSISTANT:'."
            )
        return None

    def fewer_tokens(self, tokens: int) -> str:
        """Advice on how to bring an image down to about this many tokens, if a setting can."""
        return "--no-tiling may use fewer." if self._untiled and self.settings.tiling else ""

    @property
    def _untiled(self) -> dict[str, Any]:
        known = (name for name in _TILING_SWITCHES if hasattr(self.processor.image_processor, name))
        return dict.fromkeys(known, False)

    def image_options(self) -> dict[str, Any]:
        """Where the settings ask for something else than the processor would do by itself."""
        return {} if self.settings.tiling else self._untiled

    def video_options(self, frames: int) -> dict[str, Any]:
        return {}

    def inputs(self, shown: Sequence[Image.Image] | Clip, prompt: str) -> Inputs:
        given: dict[str, Any]
        if not isinstance(shown, Clip):
            given = {"images": [list(shown)], **self.image_options()} if shown else {}
        elif self.video_markup is None:
            given = {"images": [list(shown.frames)], **self.image_options() | self._untiled}
        else:
            # Each frame lies in the middle of its share of the time.
            count, seconds = len(shown.frames), shown.seconds or len(shown.frames)
            middles = list(range(1, 2 * count, 2))
            timing = VideoMetadata(
                2 * count, 2 * count / seconds, duration=seconds, frames_indices=middles
            )
            given = {"videos": [[list(shown.frames)]], "video_metadata": [timing]}
            given |= {"do_sample_frames": False} | self.video_options(count)
        # A template that writes the first token itself must not get a second one.
        first = self.processor.tokenizer.bos_token
        inputs = self.processor(
            text=[prompt],
            add_special_tokens=not (first and prompt.startswith(first)),
            return_tensors="pt",
            **given,
        )
        # PaliGemma's processor adds targets for training, with which the model computes a loss.
        return {name: value for name, value in inputs.items() if name != "labels"}

    def text_tokens(self, prompt: str) -> tuple[list[int], list[tuple[int, int]]]:
        """Token ids and their characters, for at least the part of the prompt with the question."""
        encoded = self.processor.tokenizer(
            prompt, add_special_tokens=False, return_offsets_mapping=True
        )
        return encoded["input_ids"], encoded["offset_mapping"]

    def grid(self, size: tuple[int, int], inputs: Inputs, tokens: int) -> Grid:
        """Where the `tokens` image tokens lie on the image that the processor was given."""
        raise NotImplementedError

    def views(self, grid: Grid, size: tuple[int, int], tokens: int) -> list[View]:
        """The grid's tokens, then any tiles that show the image again. None if they are unknown."""
        return [View.of(grid)] if grid.rows * grid.columns == tokens else []

    def tile_encoder(self, network: Any) -> Any:
        """The module whose work on each tile can be reused, if there is one."""
        return None

    def two_way(self, inputs: Inputs, image_tokens: Integers) -> tuple[range, ...]:
        """The stretches of positions that all see one another."""
        if not (self.attends_both_ways_in_image and len(image_tokens)):
            return ()
        runs = np.split(image_tokens, np.flatnonzero(np.diff(image_tokens) > 1) + 1)
        return tuple(range(run[0], run[-1] + 1) for run in runs)

    def later_features(self, arguments: Inputs) -> list[torch.Tensor]:
        """From the decoder's arguments, whatever else it adds per token: each tokens × width."""
        return []

    def later_text_features(self, decoder: Any, ids: torch.Tensor) -> list[torch.Tensor]:
        """The same for these text tokens, where it is not zero."""
        return []

    def last_start_layer(self, depth: int) -> int:
        """The highest layer, from 0, that needs nothing from below but the hidden states."""
        return depth - 1

    def recurrent_part(self, layer: Any) -> Any:
        """The module that mixes tokens in this layer, if it does so without attention."""
        return None

    def recur(
        self, module: Any, hidden: torch.Tensor, state: State | None
    ) -> tuple[torch.Tensor, State]:
        """Run that module on batch × tokens × width, on from `state`, and return its next one."""
        raise NotImplementedError

    def later_arguments(self, features: torch.Tensor) -> Inputs:
        """The decoder's arguments that add those features, given stacked."""
        return {}


def _question(text: str, images: int) -> dict[str, Any]:
    return {
        "role": "user",
        "content": [{"type": "image"}] * images + [{"type": "text", "text": text}],
    }
