"""Proof, on a user's own weights, that masks and geometry reach the model as they should."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
import torch
from PIL import Image, ImageDraw
from transformers import AttentionInterface

from counterprobe.errors import InputError
from counterprobe.grounding.data.unusable import Unusable
from counterprobe.grounding.method.edits import Ablate, Knockout, Patch, Variant
from counterprobe.grounding.method.measures import NOISE_FLOOR, cosine_distance
from counterprobe.grounding.method.regions import Grid
from counterprobe.grounding.method.runner import Reading
from counterprobe.grounding.model.engine.decoder_input import decoder_input
from counterprobe.grounding.model.engine.fast import FastEngine
from counterprobe.grounding.model.engine.passes import TOLERANCE, Pass, compare, to_array
from counterprobe.grounding.model.engine.plain import PlainEngine, UnfaithfulEdit
from counterprobe.grounding.model.prompt import Prompt
from counterprobe.grounding.model.vision_language import VisionLanguageModel
from counterprobe.grounding.settings import INSTRUCTIONS
from counterprobe.stats import random_stream

_QUESTION, _LABEL = "Is there a square in the image?", "square"
_WIDE, _TALL = (672, 336), (350, 560)


@dataclass(frozen=True)
class Check:
    name: str
    outcome: Literal["passed", "failed", "skipped"]
    detail: str


_GEOMETRY = "a painted patch changes the expected tokens"
_REPORT = "report it to us with the model's config.json"
_PRECISION = f"Try --dtype float32. If it still fails, trust no probe, and {_REPORT}."
_NO_CELLS = f"Use only the words, image and pixels probes, and {_REPORT}."


def run_checks(model: VisionLanguageModel) -> list[Check]:
    weights = f"{model.family.title}, {model.dtype}, on {model.device}"
    with torch.inference_mode(), model.reusing_image_work():
        try:
            checks = _Checks(model)
        except Unusable as fault:
            raise InputError(
                f"{model.family.source.name} cannot be asked a plain question about an image: "
                f"{fault.args[-1]} Check any --template, --min-pixels and --max-pixels."
            ) from None
        return [Check("no weights are missing", "passed", weights), *checks.all()]


class _Checks:
    def __init__(self, model: VisionLanguageModel) -> None:
        self._model, self._plain = model, PlainEngine(model)
        self._prompt = prompt = self._ask(_backdrop(_WIDE))
        image = prompt.image_tokens.tolist()
        masks = [
            prompt.tokens.of_label(_LABEL),
            *([image[len(image) // 2 :][:4]] if image else []),
        ]
        self._passes = [
            Pass(prompt, edits, states=True) for edits in [(), *((Ablate(m),) for m in masks)]
        ]

    @cached_property
    def _readings(self) -> list[Reading]:
        return self._plain.read(self._passes)

    def all(self) -> Iterator[Check]:
        has_tokens, has_grid = len(self._prompt.image_tokens) > 0, self._prompt.grid is not None
        slower, misplaced = f"That takes longer, so {_REPORT}.", "Boxes would mask other tokens."
        for name, check, applies, advice in (
            ("an empty mask changes nothing", self._empty_mask, True, _PRECISION),
            ("a mask changes the state", self._real_masks, True, _PRECISION),
            ("fast equals plain", self._engines_agree, True, slower),
            ("masking every image token hides the image", self._is_hidden, has_tokens, _NO_CELLS),
            (_GEOMETRY, self._geometry, has_grid, f"{misplaced} {_NO_CELLS}"),
        ):
            if not applies:
                yield Check(name, "skipped", "the image's layout is unknown; --probe words works")
                continue
            try:
                passed, detail = check()
            except UnfaithfulEdit as error:
                yield Check(name, "failed", str(error))
                continue
            # An unknown architecture can fail in any way, and the other checks still inform.
            except Exception as error:
                passed, detail = False, f"it raised {type(error).__name__}: {error}"[:300]
            if passed:
                yield Check(name, "passed", detail)
            else:
                yield Check(name, "failed", f"{detail.rstrip('.')}. {advice}")

    def _ask(self, image: Image.Image) -> Prompt:
        return self._model.prompt(image, _QUESTION, INSTRUCTIONS["localization"])

    def _empty_mask(self) -> tuple[Any, str]:
        """The engine itself stops at an edit that disturbs the model, as it does in a run."""
        layers = self._model.attention_layers
        edits = Ablate(()), Knockout((), None, layers), Patch((), layers, Variant())
        (found,) = self._plain.read([Pass(self._prompt, edits[: 3 if layers else 1], states=True)])
        moved = cosine_distance(self._readings[0].states, found.states).max()
        return moved <= TOLERANCE[self._model.precision], f"the state moved by {moved:.1e}"

    def _real_masks(self) -> tuple[Any, str]:
        states = np.stack([reading.states for reading in self._readings])
        moved = cosine_distance(states[0], states[1:]).max(axis=1).min()
        passed = moved > NOISE_FLOOR[self._model.precision]
        return passed, f"the state moved by at least {moved:.1e}"

    def _engines_agree(self) -> tuple[Any, str]:
        # A second image of another shape shows what a model keeps from the first.
        tall = self._ask(_backdrop(_TALL))
        label = tall.tokens.of_label(_LABEL)
        layers, other = self._model.attention_layers, Variant(Ablate(label))
        upper = layers[len(layers) // 2 :]
        wanted: dict[str, Any] = {"states": True, "candidates": [(1, 2)]}
        donors = {other: Pass(tall, (Ablate(label),))}
        cases = {
            "zeroed tokens": self._passes,
            "mean tokens": [
                Pass(tall, (Ablate(label, "mean"),), attention=bool(tall.grid), **wanted)
            ],
            "knockout": [
                Pass(tall, (Knockout(label, None, *where),), **wanted)
                for where in ([layers], [upper, [0]])
            ],
            "patching": [Pass(tall, (Patch(label, upper, other),), donors, **wanted)],
        }
        gaps = []
        for name, passes in cases.items():
            plain = self._readings if passes is self._passes else self._plain.read(passes)
            agreement = compare(FastEngine(self._model).read(passes), plain, self._model.precision)
            if agreement.fault:
                return False, f"with {name}, {agreement.fault}; runs fall back to plain"
            gaps.append(agreement.by_layer.max())
        return True, f"within {max(gaps):.1e}, for every kind of edit"

    def _is_hidden(self) -> tuple[Any, str]:
        other = self._ask(_backdrop(_WIDE).point(lambda level: 255 - level))
        everything = (Ablate(self._prompt.image_tokens.tolist()),)
        passes = [Pass(p, e, states=True) for p in (self._prompt, other) for e in ((), everything)]
        states = np.stack([reading.states for reading in self._plain.read(passes)])
        seen, hidden = cosine_distance(states[:2], states[2:]).max(axis=1)
        passed = hidden <= NOISE_FLOOR[self._model.precision] < seen
        return passed, f"two images differ by {seen:.1e}, and by {hidden:.1e} when masked"

    def _geometry(self) -> tuple[Any, str]:
        found = [self._painted_tokens(size) for size in (_WIDE, _TALL)]
        right, painted = np.sum(found, axis=0)
        return right == painted, f"{right} of {painted} painted tokens changed more than any other"

    def _painted_tokens(self, size: tuple[int, int]) -> tuple[int, int]:
        """How many tokens inside a painted patch change more than all outside it, of how many.

        A trained encoder spreads a change over the whole image. With its attention switched off,
        a token changes only if its own pixels do, so an error of one cell is plain to see.
        """
        image = _backdrop(size).transpose(Image.Transpose.ROTATE_180)
        before = self._ask(image)
        assert before.grid is not None
        cells, box = _corner_block(before.grid, size)
        image = image.copy()
        ImageDraw.Draw(image).rectangle(box, fill=(255, 0, 0))
        with _without_attention(self._model.network.config.vision_config):
            tokens = [
                to_array(decoder_input(self._model, prompt).features[0])[prompt.image_tokens]
                for prompt in (before, self._ask(image))
            ]
        change = np.linalg.norm(tokens[0] - tokens[1], axis=-1)
        share = before.shares[:, cells].sum(axis=1)
        inner = share > 0.99
        return int((change[inner] > change[share == 0].max()).sum()), int(inner.sum())


@contextmanager
def _without_attention(config: Any) -> Iterator[None]:
    """In the encoder with this config, each patch attends only to itself."""

    def own_value(_: Any, query: Any, __: Any, value: Any, *___: Any, **____: Any) -> Any:
        heads = value.repeat_interleave(query.shape[1] // value.shape[1], dim=1)
        return heads.transpose(1, 2).contiguous(), None

    AttentionInterface.register("counterprobe_own_value", own_value)
    previous, config._attn_implementation = config._attn_implementation, "counterprobe_own_value"
    try:
        yield
    finally:
        config._attn_implementation = previous


def _corner_block(grid: Grid, size: tuple[int, int]) -> tuple[list[int], tuple[float, ...]]:
    """Cells toward the top right, where a wrong crop, pad or order shows most, and their box."""
    rows, columns = (np.flatnonzero(grid.cells([(0, 0, *size)]).any(axis=axis)) for axis in (1, 0))
    rows = rows[len(rows) // 8 :][: max(1, len(rows) // 4)]
    columns = columns[: len(columns) - len(columns) // 8][-max(1, len(columns) // 4) :]
    cells = np.add.outer(rows * grid.columns, columns).ravel().tolist()
    first, last = np.array(grid.box(cells[0])), np.array(grid.box(cells[-1]))
    # Resizing blurs an edge, which would otherwise reach the next cell.
    margin = (first[2:] - first[:2]) / 10
    return cells, (*(first[:2] + margin), *(last[2:] - margin))


def _backdrop(size: tuple[int, int]) -> Image.Image:
    """A soft blue-green texture, against which a red patch stands out."""
    coarse = random_stream(0, "backdrop").integers((20, 90, 120), (70, 170, 220), (12, 12, 3))
    return Image.fromarray(coarse.astype(np.uint8)).resize(size, Image.Resampling.BICUBIC)
