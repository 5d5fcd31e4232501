"""One way to put a question, and the pass that asks it under each variant."""

from dataclasses import dataclass
from typing import Any

from PIL import Image

from counterprobe.grounding.data.shown import Shown, each_changed
from counterprobe.grounding.data.unusable import Unusable
from counterprobe.grounding.method.edits import Contrast, NoiseImage, Patch, ReplaceImage, Variant
from counterprobe.grounding.model.engine.passes import Pass, TokenEdit, TokenIds, prompt_length
from counterprobe.grounding.model.prompt import Prompt
from counterprobe.grounding.model.vision_language import VisionLanguageModel


@dataclass(frozen=True)
class Wording:
    """One way to put a question."""

    question: str
    after: str
    prompt: Prompt
    lead_in: TokenIds = ()


class Prompts:
    """The prompts on other images that some passes need, each made once."""

    def __init__(self, model: VisionLanguageModel) -> None:
        self._model = model
        self._shown: dict[ReplaceImage, Shown] = {}
        self._prompts: dict[tuple[Any, ...], Prompt] = {}

    def pass_of(self, variant: Variant, wording: Wording, **wanted: Any) -> Pass:
        prompt = self._replaced(variant.replacement, wording)
        for noise in (edit for edit in variant.edits if isinstance(edit, NoiseImage)):
            if (prompt, noise) not in self._prompts:
                self._prompts[prompt, noise] = self._model.noised(prompt, noise)
            prompt = self._prompts[prompt, noise]
        edits = tuple(edit for edit in variant.edits if isinstance(edit, TokenEdit))
        donors = {e.donor: self.pass_of(e.donor, wording) for e in edits if isinstance(e, Patch)}
        located = [*(one.prompt for one in donors.values()), *([prompt] if edits else [])]
        if any(prompt_length(other) != prompt_length(wording.prompt) for other in located):
            raise Unusable(
                "image_size_differs",
                "The other image takes another number of tokens, so an edit's positions do not "
                "apply to it. Resize it to the question's own image.",
            )
        for edit in (edit for edit in variant.edits if isinstance(edit, Contrast)):
            wanted["contrast"] = edit, self.pass_of(edit.other, wording)
        return Pass(prompt, edits, donors, wording.lead_in, **wanted)

    def _replaced(self, other: ReplaceImage | None, wording: Wording) -> Prompt:
        if other is None:
            return wording.prompt
        if other not in self._shown:
            self._shown[other] = each_changed(other.pixels(), _in_colour)
        key = other, wording.question, wording.after
        if key not in self._prompts:
            self._prompts[key] = self._model.prompt(self._shown[other], *key[1:])
        return self._prompts[key]


def _in_colour(image: Image.Image) -> Image.Image:
    return image if image.mode == "RGB" else image.convert("RGB")
