"""Grounding as plain functions, over a model's name or a model that is already loaded."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from PIL import Image

from counterprobe.errors import InputError, RunError
from counterprobe.grounding.data.embedded import Embedded, ImageStore
from counterprobe.grounding.data.images import load_image
from counterprobe.grounding.data.screening import LONGEST_QUESTION
from counterprobe.grounding.data.unusable import Unusable
from counterprobe.grounding.method.looking import Measures, asks_for_more, words_of
from counterprobe.grounding.report.seen import FILES, Seen
from counterprobe.grounding.served.looking import look_at
from counterprobe.grounding.settings import SHORT_ANSWER, LookSettings, Model, ModelSettings
from counterprobe.models.hub import locate_model
from counterprobe.options import checked
from counterprobe.runs.files import claimed, require_ours

if TYPE_CHECKING:
    from transformers import ProcessorMixin

    from counterprobe.grounding.model.checks import Check

# Each word costs a pass over the rest of the question.
_MOST_WORDS = 200


@checked
def look(
    model: Model,
    image: Any,
    question: str,
    processor: "ProcessorMixin | None" = None,
    answer: str | None = None,
    *,
    out: Path | None = None,
    **options: Any,
) -> Seen:
    """Ask one question about one image, and find what the answer depends on.

    Args:
        model: a Hub name, a folder, or a loaded model, which is left as it was found.
        image: a path, a PIL image or an array of pixels.
        question: of at most 200 words.
        processor: that of a loaded model.
        answer: the answer to explain, in place of the model's own.
        out: a folder in which to save the picture and its numbers.
        options: `word` of a long answer, `max_new_tokens`, `method="pixels"` with `tiles`,
            `instruction`, `engine`, and `Grounding`'s own for the model, such as `server`.
    """
    settings = LookSettings(answer=answer, **options)
    if len(question) > LONGEST_QUESTION:
        raise InputError(
            f"The question has {len(question):,} characters, past the limit of "
            f"{LONGEST_QUESTION:,}. Shorten it."
        )
    if not (words := len(words_of(question))):
        raise InputError("The question is empty. Ask something, such as 'Is there a cat?'.")
    if words > _MOST_WORDS:
        raise InputError(
            f"The question has {words:,} words, past the limit of {_MOST_WORDS}. Shorten it, or "
            "move the words that need no score to --instruction."
        )
    if settings.instruction is None:
        wants_more = settings.word or asks_for_more(question)
        settings = replace(settings, instruction="" if wants_more else SHORT_ANSWER)
    with ExitStack() as stack:
        try:
            pixels, question = _upright(image), question.strip()
            if settings.server is None:
                model = _located(model, settings)
                _require_grid(model, settings, processor)
            if out is not None:
                stack.enter_context(claimed(out, "look"))
                require_ours(out, FILES)
            if settings.server is None:
                measures = _look_inside(model, pixels, question, settings, processor)
            else:
                measures = look_at(str(model), pixels, question, settings)
        except Unusable as fault:
            raise InputError(fault.detail) from None
        seen = Seen(**vars(measures))
        if out is not None:
            seen.save(out)
    return seen


def _look_inside(
    source: Any, image: Image.Image, question: str, settings: LookSettings, processor: Any
) -> Measures:
    # These import torch, which a look at a served model does without.
    from counterprobe.grounding.model.looking import Viewing
    from counterprobe.grounding.model.vision_language import open_model
    from counterprobe.models.devices import is_out_of_memory

    try:
        with open_model(source, settings, processor) as opened, opened.reusing_image_work(2):
            return Viewing(opened, image, question, settings).measure()
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise RunError(
            "One pass over this image does not fit in memory. Free some, or use a smaller "
            "image or a larger device."
        ) from None


def check_model(model: Any, *, processor: Any = None, **options: Any) -> "list[Check]":
    """Open a model as `Grounding` would with these options, and test what the probes rely on.

    `model` is a Hub name, a folder, or a loaded model given with its `processor`. The options are
    `Grounding`'s own for the model: `device`, `dtype`, `pad_square` and so on. A checkpoint with
    missing weights raises `InputError`, as it does in a study.
    """
    from counterprobe.grounding.model.checks import run_checks
    from counterprobe.grounding.model.vision_language import open_model

    settings = ModelSettings(**options)
    with open_model(_located(model, settings), settings, processor) as opened:
        return run_checks(opened)


def _located(model: Any, settings: ModelSettings) -> Any:
    return locate_model(model, settings.base_model) if isinstance(model, str | Path) else model


def _upright(image: Any) -> Image.Image:
    found = ImageStore().take(image)
    if isinstance(found, Unusable):
        raise found
    if isinstance(found, Embedded):
        return load_image(found)
    if not isinstance(found, str | Path):
        raise InputError(f"image is a {type(image).__name__}. Give a path or a PIL image.")
    if "://" in str(found) or str(found).startswith(("http:", "https:")):
        raise InputError(f"{found} is a web address. Download the image, and give its path.")
    if not (path := Path(found).expanduser()).is_file():
        fault = "is a folder" if path.is_dir() else "does not exist"
        raise InputError(f"{path} {fault}. Give the path of one image.")
    return load_image(path)


def _require_grid(source: Any, settings: LookSettings, processor: Any) -> None:
    from counterprobe.grounding.model.network import family_of

    family = family_of(source, settings, processor)
    family.require_support(())
    if not family.knows_geometry:
        raise InputError(
            "counterprobe does not know the grid on which this model's image tokens lie, so it "
            "cannot draw a map. Choose a family that docs/models.md lists with its grid, such as "
            "HuggingFaceTB/SmolVLM-500M-Instruct."
        )
