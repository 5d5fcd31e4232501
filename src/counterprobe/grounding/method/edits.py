"""What a probe can ask for: edits to a forward pass, and comparisons between edited passes.

Tokens are positions in the prompt, counted from 0. Layers are numbered from 1.
"""

import math
import operator
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import lru_cache, partial
from typing import Any, Literal

from PIL import Image

from counterprobe.grounding.data.shown import Clip, Shown, each_changed
from counterprobe.grounding.data.unusable import Unusable

Positions = tuple[int, ...]
GREY = (128, 128, 128)
_IMAGE_MARK = re.compile(r"<image[ _]?(\d{1,4})>", re.IGNORECASE)


class Selection(tuple[int, ...]):
    """Token positions, with what the tables and previews say about them."""

    cells: Positions = ()
    """For a region, its cells on the image's grid, in reading order."""
    shifted: bool = True
    """False where no shift of the target fits, and the controls only match its size."""
    content: bool | None = None
    """For a control span, whether it holds more than function words and punctuation."""
    side: str | None = None
    """For a control span, `before` or `after` the label."""
    on_objects: int | None = None
    """For a control region, how many of its cells lie on other annotated objects."""
    places: "Sequence[Selection | ReplaceText] | None" = None
    """For a matched target, what tells it from its position: its shape where other images have
    their object, or a question that has other words where the label was."""

    @classmethod
    def of(cls, positions: Iterable[int], **notes: Any) -> "Selection":
        selection = cls(positions)
        vars(selection).update(notes)
        return selection


@dataclass(frozen=True)
class Ablate:
    """Set these tokens' embeddings to `zero`, or to their `mean`.

    The mean is the vocabulary's for words, and the image's own for image tokens.
    """

    tokens: Sequence[int]
    fill: Literal["zero", "mean"] = "zero"

    def __post_init__(self) -> None:
        _tidy(self, "tokens")
        if self.fill not in ("zero", "mean"):
            raise ValueError(f"fill must be 'zero' or 'mean', not {self.fill!r}")


@dataclass(frozen=True)
class Knockout:
    """Keep the `destination` tokens from attending to the `source` tokens in these layers.

    Without a `destination`, `layers` or `heads`, all are meant. Heads are the query heads of each
    of those layers, numbered from 0. This is attention knockout (Geva et al. 2023).
    """

    source: Sequence[int]
    destination: Sequence[int] | None = None
    layers: Sequence[int] | None = None
    heads: Sequence[int] | None = None

    def __post_init__(self) -> None:
        _tidy(self, "source", "destination", "layers", "heads")


@dataclass(frozen=True)
class Patch:
    """Take these tokens' keys and values, in these layers, from the pass of the variant `donor`.

    `None` means every layer. This is activation patching (Meng et al. 2022).
    """

    tokens: Sequence[int]
    layers: Sequence[int] | None
    donor: "Variant"

    def __post_init__(self) -> None:
        _tidy(self, "tokens", "layers")
        if not isinstance(self.donor, Variant):
            raise TypeError(f"donor must be a Variant, not {type(self.donor).__name__}")


def image_marks(message: str, count: int) -> dict[int, tuple[int, int]]:
    """The characters of each image's first mark, such as `<image 2>`, by its index from 0."""
    marks: dict[int, tuple[int, int]] = {}
    for mark in _IMAGE_MARK.finditer(message) if count else ():
        if not 1 <= int(mark[1]) <= count:
            raise Unusable("missing_field", f"The text has {mark[0]}, but only {count} image(s).")
        marks.setdefault(int(mark[1]) - 1, mark.span())
    return marks


@dataclass(frozen=True, eq=False)
class ReplaceImage:
    """Show other pixels (an image, a list of them or a `Clip`), or with `None` no image at all.

    Among several, a lone image takes the place of `sample.image`, and the others stay.
    A function that returns the image is called only when it is needed, which saves memory.
    """

    image: Shown | Callable[[], Shown]

    def __post_init__(self) -> None:
        for image in self.image if isinstance(self.image, list | tuple) else [self.image]:
            if not (isinstance(image, Image.Image | Clip | None) or callable(image)):
                raise TypeError(f"image must be a PIL image, not {type(image).__name__}")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ReplaceImage) and other.image is self.image

    def __hash__(self) -> int:
        return id(self.image)

    def pixels(self) -> Shown:
        return self.image() if callable(self.image) else self.image


@dataclass(frozen=True)
class ReplaceText:
    """Ask with another `question`, other `choices`, or both. What is left out stays.

    The right answer follows its choice's text to that choice's new letter. Give the `answer`
    where the edit changes it: a letter, `yes`, `no` or any text, as the question's kind has it.
    """

    question: str | None = None
    choices: Sequence[str] | None = None
    answer: str | None = None

    def __post_init__(self) -> None:
        if isinstance(self.choices, str):
            raise TypeError("choices must be a list of texts, not one text")
        if self.choices is not None:
            object.__setattr__(self, "choices", tuple(self.choices))
        given = [text for text in (self.question, self.answer) if text is not None]
        if not all(isinstance(text, str) and text for text in (*given, *(self.choices or ()))):
            raise TypeError("the question, each choice and the answer must be text, not empty")


@dataclass(frozen=True)
class NoiseImage:
    """Noise the processor's pixel values as diffusion does at this `step` of 1,000, from 0.

    The schedule is that of visual contrastive decoding (Leng et al. 2024).
    """

    step: int = 500
    seed: int = 0

    def __post_init__(self) -> None:
        if not 0 <= operator.index(self.step) < 1000:
            raise ValueError(f"step must be from 0 to 999, not {self.step}")


@dataclass(frozen=True)
class Contrast:
    """At each token of the answer, use (1 + `alpha`) · logits − `alpha` · the `other` pass's.

    A token with less than `beta` of the top token's own probability ranks below all the rest.
    This is contrastive decoding (Li et al. 2023).
    """

    other: "Variant"
    alpha: float = 1.0
    beta: float = 0.1

    def __post_init__(self) -> None:
        if not isinstance(self.other, Variant):
            raise TypeError(f"other must be a Variant, not {type(self.other).__name__}")
        if any(isinstance(edit, Contrast) for edit in self.other.edits):
            raise ValueError("the other variant of a Contrast cannot hold one itself")
        if not 0 <= self.beta <= 1:
            raise ValueError(f"beta must be from 0 to 1, not {self.beta}")


@dataclass(frozen=True, init=False)
class Bias:
    """Add these nats to the scores of these answers: `yes`, `no` or a choice's letter."""

    nats: tuple[tuple[str, float], ...]

    def __init__(self, nats: Mapping[str, float]) -> None:
        if not all(re.fullmatch("yes|no|[A-Z]", a) and math.isfinite(n) for a, n in nats.items()):
            raise ValueError("a Bias gives yes, no or a capital letter a finite number")
        object.__setattr__(self, "nats", tuple(sorted((a, float(n)) for a, n in nats.items() if n)))


InnerEdit = Ablate | Knockout | Patch | NoiseImage | Contrast
"""Those that need the model's inside, which not every runner reaches."""
Edit = ReplaceImage | ReplaceText | Bias | InnerEdit


@dataclass(frozen=True, init=False)
class Variant:
    """One forward pass with these edits. With none, it is the clean pass.

    `watch` names the image tokens whose share of attention the `attention` readout measures.
    """

    edits: tuple[Edit, ...]
    watch: Sequence[int] | None = field(compare=False)

    def __init__(self, *edits: Edit, watch: Iterable[int] | None = None) -> None:
        if other := next((type(edit) for edit in edits if not isinstance(edit, Edit)), None):
            raise TypeError(f"a Variant takes edits, such as Ablate, not {other.__name__}")
        for kind in (ReplaceImage, ReplaceText, Contrast):
            if sum(isinstance(edit, kind) for edit in edits) > 1:
                raise ValueError(f"a Variant can hold only one {kind.__name__}")
        object.__setattr__(self, "edits", edits)
        object.__setattr__(self, "watch", watch)
        _tidy(self, "watch")

    @property
    def replacement(self) -> ReplaceImage | None:
        return next((edit for edit in self.edits if isinstance(edit, ReplaceImage)), None)

    @property
    def rewording(self) -> ReplaceText | None:
        return next((edit for edit in self.edits if isinstance(edit, ReplaceText)), None)

    @property
    def inner_edits(self) -> tuple[InnerEdit, ...]:
        return tuple(edit for edit in self.edits if isinstance(edit, InnerEdit))

    @property
    def selection(self) -> Selection:
        """The tokens that this variant is about: those it watches, or those of its first edit."""
        named = (getattr(edit, "tokens", getattr(edit, "source", ())) for edit in self.edits)
        tokens = self.watch or next(filter(None, named), ())
        return tokens if isinstance(tokens, Selection) else Selection(tokens)

    def at_place(self, place: Selection | ReplaceText) -> "Variant":
        """The same edits, at one of the `places` of its selection."""
        if isinstance(place, ReplaceText):
            return Variant(place, *(e for e in self.edits if not isinstance(e, ReplaceText)))
        own = self.selection
        inner: Iterable[Any] = self.inner_edits
        edits = (
            replace(edit, **{name: place for name, value in vars(edit).items() if value is own})
            for edit in inner
        )
        outer = (edit for edit in self.edits if not isinstance(edit, InnerEdit))
        return Variant(*outer, *edits, watch=place if self.watch else None)


@dataclass(frozen=True)
class Trial:
    """One comparison of a target with its controls.

    Args:
        target: the variant that is asked about.
        controls: variants that differ from it only in what should not matter.
        at: labels for the comparison's column, such as `first_layer` and `last_layer`. Verdicts
            are corrected across columns, and each `path` is judged by itself.
        baselines: further variants by name, which are scored and shown but not tested.
        partner: the `number` of another sample that makes the mirror trial. The two count as one.
        places: variants that have the target's position without its object. A verdict must hold
            against them too. With `matched_regions` and `matched_words` they come by themselves.
    """

    target: Variant
    controls: Sequence[Variant]
    at: Mapping[str, str | int | float] = field(default_factory=dict)
    _: KW_ONLY
    baselines: Mapping[str, Variant] = field(default_factory=dict)
    partner: int | None = None
    places: Sequence[Variant] | None = None

    def __post_init__(self) -> None:
        given = [self.controls] if isinstance(self.controls, Variant) else self.controls
        object.__setattr__(self, "controls", tuple(given))
        if not all(isinstance(variant, Variant) for variant in self.variants):
            raise TypeError("a Trial compares Variants; write Variant(edit) around each edit")
        labels = {str(k): v.item() if hasattr(v, "item") else v for k, v in dict(self.at).items()}
        if not all(isinstance(label, str | int | float) for label in labels.values()):
            raise TypeError("the labels in `at` must be numbers or text")
        object.__setattr__(self, "at", labels)
        if not all(isinstance(name, str) for name in self.baselines):
            raise TypeError("the names of baselines must be text")
        if self.partner is not None:
            object.__setattr__(self, "partner", operator.index(self.partner))
        places, first = self.target.selection.places, (*self.controls, CLEAN)[0].selection
        # Only a control that lies elsewhere can differ from the target by its position.
        if self.places is None and places is not None and first not in ((), self.target.selection):
            object.__setattr__(self, "places", tuple(map(self.target.at_place, places)))

    @property
    def variants(self) -> tuple[Variant, ...]:
        return (self.target, *self.controls, *self.baselines.values(), *(self.places or ()))


def masked(tokens: Sequence[int], mask: str) -> Variant:
    """The variant that masks these tokens: with `zero`, their `mean`, or by `knockout`."""
    if mask == "knockout":
        return Variant(Knockout(tokens))
    return Variant(Ablate(tokens, "mean" if mask == "mean" else "zero"))


def grey(image: Shown) -> Variant:
    """The variant that shows plain grey, at the size of this image, or of each of several."""
    if isinstance(image, Image.Image):
        return Variant(ReplaceImage(_grey_of(image.size)))
    return Variant(ReplaceImage(partial(each_changed, image, lambda own: _grey_of(own.size)())))


@lru_cache(maxsize=64)
def _grey_of(size: tuple[int, int]) -> Callable[[], Image.Image]:
    """One function for each size, so that questions share their grey image."""
    return partial(Image.new, "RGB", size, GREY)


def _tidy(owner: object, *names: str) -> None:
    """Whole numbers in order, so that equal edits compare equal."""
    for name in names:
        value = getattr(owner, name)
        if value is None and name in ("tokens", "source"):
            raise TypeError(f"{type(owner).__name__} needs its {name}, not None")
        if value is not None and not isinstance(value, Selection):
            given = value.tolist() if hasattr(value, "tolist") else value
            numbers = list(given) if isinstance(given, Iterable) else [given]
            # A mask would pass for the positions 0 and 1.
            if any(isinstance(number, bool) for number in numbers):
                raise TypeError(f"{name} must be numbers, not a mask; use numpy.flatnonzero")
            object.__setattr__(owner, name, tuple(sorted(set(map(operator.index, numbers)))))


CLEAN = Variant()
