"""One image and one question: the cells and words that a look scores, and the edits that do it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
from PIL import Image

from counterprobe.arrays import Floats, Integers
from counterprobe.grounding.data.boxes import Box
from counterprobe.grounding.data.labels import Characters
from counterprobe.grounding.method.edits import CLEAN, GREY, Patch, ReplaceImage, Variant, grey
from counterprobe.grounding.method.matching import said_first
from counterprobe.grounding.method.regions import Grid
from counterprobe.grounding.settings import MOST_CELLS_A_SIDE

# Chinese and Japanese put no space between words, so there each character counts as one.
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED}]|[^\s{_UNSPACED}]+")
_LONG = re.compile(
    r"(?:^\W*|[.?!] |please |you )(?:describe|explain|write|summari[sz]e|narrate|tell me about"
    r"|caption)\b|\bin (?:\w+ )?detail|\bdescription\b|描述|詳しく",
    re.IGNORECASE,
)
# An answer of more words is too unlikely as a whole for its probability to say anything.
_MOST_WORDS_AS_ONE = 8
_PUNCTUATION = "?!.,;:\"'()[]¿¡“”‘’«»？！。，、"


@dataclass(frozen=True, eq=False, repr=False)
class Measures:
    """What a look measures. Scores and effects are in nats."""

    model: str
    image: Image.Image
    """Upright, as the model was given it."""
    view: Box
    """The part of the image that the model sees, in pixels."""
    question: str
    generated: str
    """All that the model wrote."""
    answer: str
    """The answer that is explained: the model's own, or the one that was asked for."""
    is_own_answer: bool
    is_yes_no: bool
    """Then a score is the margin over the other answer, and otherwise a log-probability."""
    score: float
    grey_score: float
    """The score with a plain grey image in place of this one."""
    method: str
    cells: Floats
    """Rows × columns over the whole image, higher where the answer depends on it more."""
    attention: Floats
    """Rows × columns: each cell's share of the last prompt token's attention to the image."""
    words: "pd.Series[float]"
    """By word, in the question's order: the score that is lost without it."""
    layers: pd.DataFrame
    """The score `lost` when the text cannot attend to the image, `first_layer` to `last_layer`."""
    answer_words: pd.DataFrame | None = None
    """Of a long answer: each `word`, its `start` and `end`, its `log_p`, and its `dependence`,
    which is what it loses with a grey image. The other scores are of those that are `mapped`."""

    @property
    def explained(self) -> str:
        """The answer or, of a long one, the word that is mapped."""
        if self.answer_words is None:
            return self.answer
        own = self.answer_words[self.answer_words["mapped"]]
        return self.answer[own["start"].min() : own["end"].max()]


def asks_for_more(question: str) -> bool:
    """Than a word or a phrase."""
    return bool(_LONG.search(question))


def is_long(answer: str) -> bool:
    """A yes or a no is explained as that, whatever follows it."""
    return len(words_of(answer)) > _MOST_WORDS_AS_ONE and not said_first(answer, "yes_no")


@dataclass(frozen=True)
class Pooling:
    """A map's cells, which divide the whole image evenly, and the model's cells in each."""

    shape: tuple[int, int]
    owners: Integers
    """For each cell of the model's grid, the map's cell that has it. It is −1 in padding."""

    @classmethod
    def of(cls, grid: Grid, size: tuple[int, int]) -> "Pooling":
        left, top, right, bottom = grid.view
        rows, down = _pooled(np.linspace(top, bottom, grid.rows + 1), size[1])
        columns, across = _pooled(np.linspace(left, right, grid.columns + 1), size[0])
        inside = np.outer(down >= 0, across >= 0)
        return cls((rows, columns), np.where(inside, down[:, None] * columns + across, -1).ravel())

    @property
    def members(self) -> dict[int, list[int]]:
        """A map's cell that a crop removes has none, and is left out."""
        found = np.unique(self.owners[self.owners >= 0]).tolist()
        return {cell: np.flatnonzero(self.owners == cell).tolist() for cell in found}

    def shares(self, values: Floats) -> Floats:
        """The map of values over the model's cells, as shares of their total on the image."""
        sums = np.bincount(self.owners + 1, values, self.shape[0] * self.shape[1] + 1)[1:]
        return (sums / (sums.sum() or 1)).reshape(self.shape)


def _pooled(edges: Floats, length: int) -> tuple[int, Integers]:
    """Along one side: how many cells the map has, and in which each of the model's is centred."""
    across = max(round(length / (edges[1] - edges[0])), 1)
    # A whole number of tokens to a cell, since a cell with more of them would score higher.
    count = -(-across // -(-across // MOST_CELLS_A_SIDE))
    centres = (edges[:-1] + edges[1:]) / 2
    owners = np.clip(centres * count // length, 0, count - 1).astype(int)
    return count, np.where((edges[1:] > 1e-6) & (edges[:-1] < length - 1e-6), owners, -1)


def alone_on_grey(
    tokens: Sequence[int], image_tokens: Sequence[int], image: Image.Image
) -> Variant:
    """The text reads these tokens from the image, and all the others from a grey image.

    Hiding the others instead would favour the tokens that matter whatever they show.
    """
    others = set(image_tokens).difference(tokens)
    return Variant(Patch(tuple(others), None, grey(image)), Patch(tokens, None, CLEAN))


def painted_tiles(image: Image.Image, tiles: int) -> list[Variant]:
    """The image with each of its tiles painted grey in turn, in reading order."""

    def painted(tile: int) -> Image.Image:
        left, top, right, bottom = map(round, Grid.stretched(tiles, tiles, image.size).box(tile))
        copy = image.copy()
        copy.paste(GREY, (left, top, right, bottom))
        return copy

    return [Variant(ReplaceImage(partial(painted, tile))) for tile in range(tiles * tiles)]


def words_of(question: str) -> list[Characters]:
    """Where each word is, without the punctuation around it."""
    stretches = []
    for word in _WORD.finditer(question):
        bare = word[0].strip(_PUNCTUATION) or word[0]
        start = word.start() + word[0].index(bare)
        stretches.append((start, start + len(bare)))
    return stretches
