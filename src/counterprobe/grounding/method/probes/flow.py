"""In which layers, and by which tokens, is the image read?

Attention is blocked along one path in one window of layers at a time (attention knockout: Geva
et al. 2023, "Dissecting Recall of Factual Associations in Auto-Regressive Language Models").
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from counterprobe import InputError
from counterprobe.grounding import Knockout, Patch, Sample, Trial, Variant, grey

_NEEDED = {"object>text": "boxes", "label>answer": "label"}


def windows_of(layers: Sequence[int], width: int | None = None) -> list[Sequence[int]]:
    width = width or -(-len(layers) // 8)
    return [layers[first : first + width] for first in range(0, len(layers), width)]


@dataclass(frozen=True)
class Flow:
    window: int | None = None
    """Layers in a window; by default an eighth of the depth, rounded up."""
    controls: int = 4
    flow_paths: Sequence[str] | None = None
    """By default, every path that the records allow."""
    avoid_annotations: bool = False

    name, version = "flow", 1
    readouts, edits = ("answer",), (Knockout, Patch)
    title = "In which layers, and by which tokens, is the image read?"
    caveat = (
        "Blocking one window shows what is needed there. What later layers can read instead "
        "does not show, so the windows do not add up to the whole."
    )
    paths: ClassVar = {
        "object>text": {
            "finding": "flow_object",
            "title": "Object to text (object>text), less its controls",
            "target": "blocking the text's attention to the object",
            "control": "blocking matched regions elsewhere",
            "route": "the question's tokens read the object",
        },
        "label>answer": {
            "finding": "flow_label",
            "title": "Label to answer (label>answer), less its controls",
            "target": "blocking the answer's attention to the label",
            "control": "blocking other words of the question",
            "route": "the answer reads the object's name",
        },
        "image>text": {
            "title": "Whole image to text (image>text)",
            "route": "the question's tokens read the image",
        },
        "image>answer": {
            "title": "Whole image to answer (image>answer)",
            "route": "the answer reads the image directly",
        },
        "grey_from": {
            "title": "A grey image from the window's first layer on (grey_from)",
            "route": "the image is still needed",
            "onward": "yes",
        },
    }

    @property
    def needs(self) -> list[str]:
        return [_NEEDED[path] for path in self.flow_paths or () if path in _NEEDED]

    @property
    def wants(self) -> list[str]:
        return [] if self.flow_paths else list(_NEEDED.values())

    @property
    def method(self) -> str:
        return (
            "Attention was blocked along one path in one window of layers at a time. Text is "
            "every token after the image, and answer is the last prompt token with the answer's "
            f"own tokens. The object and the label each have up to {self.controls} matched "
            "controls, and a verdict must also hold against their position alone. For grey_from, "
            "the image's keys and values were those of a grey image from the window's first "
            "layer on."
        )

    def trials(self, sample: Sample, rng: np.random.Generator) -> Iterator[Trial]:
        depth = len(sample.layers)
        if self.window and self.window > depth:
            raise InputError(
                f"--window is {self.window}, but the model has only {depth} layers. Give at most "
                f"{depth}, or leave it out."
            )
        windows = windows_of(sample.layers, self.window)
        # A stream each, so that a path's controls are the same whichever others are run.
        for path, own_rng in zip(self.paths, rng.spawn(len(self.paths)), strict=True):
            allowed = path not in _NEEDED or _NEEDED[path] in sample.has
            if path in self.flow_paths if self.flow_paths else allowed:
                with sample.optional(path):
                    rows = self._variants(path, sample, windows, own_rng)
                    for window, (target, *controls) in zip(windows, rows, strict=True):
                        at = {"path": path, "first_layer": window[0], "last_layer": window[-1]}
                        yield Trial(target, controls or [Variant()], at)  # type: ignore[arg-type]

    def _variants(
        self, path: str, sample: Sample, windows: Sequence[Sequence[int]], rng: np.random.Generator
    ) -> list[list[Variant]]:
        """For each window, the target and then any controls."""
        if path == "grey_from":
            donor, image = grey(sample.image), sample.image_tokens
            return [[Variant(Patch(image, sample.layers[w[0] - 1 :], donor))] for w in windows]
        source, _, destination = path.partition(">")
        target: Sequence[int]
        others: Sequence[Sequence[int]]
        if source == "object":
            avoid = self.avoid_annotations
            target, others = sample.matched_regions(rng, self.controls, avoid_annotations=avoid)
        elif source == "label":
            target, others = sample.matched_words(rng, self.controls)
        else:
            target, others = sample.image_tokens, []
        readers = sample.text_tokens if destination == "text" else sample.answer_tokens
        return [[Variant(Knockout(t, readers, w)) for t in (target, *others)] for w in windows]
