"""From the scores of a text's tokens to those of its words, whatever the tokenizer."""

import unicodedata
from collections.abc import Sequence

import numpy as np
import pandas as pd

from counterprobe.arrays import Floats
from counterprobe.grounding.data.labels import joined


def word_scores(text: str, pieces: Sequence[str], own: Floats, others: Floats) -> pd.DataFrame:
    """Each word's `start`, `end`, `tokens`, `log_p`, and `dependence`: less its mean elsewhere.

    `pieces` spell the text but for white space. `own` has each one's log-probability, and `others`
    is images × pieces. A word is the fewest whole tokens that cut no word or character in two, so
    a script without spaces is cut where the tokenizer cuts it.
    """
    letters = [at for at, letter in enumerate(text) if not letter.isspace()]
    spelt = np.cumsum([len("".join(piece.split())) for piece in pieces]).clip(max=len(letters))
    cuts = [n for n in np.unique(spelt) if 0 < n < len(letters) and _parts(text, letters[n])]
    edges = np.array([0, *cuts, len(letters)])
    # A token with no letter of its own, such as half a character, belongs to what follows.
    word_of = np.searchsorted(cuts, np.append(0, spelt[:-1]), side="right")
    log_p, lost, tokens = (
        np.bincount(word_of, values, len(cuts) + 1)
        for values in (own, own - others.mean(axis=0), None)
    )
    starts, ends = np.take(letters, edges[:-1]), np.take(letters, edges[1:] - 1) + 1
    words = [text[start:end] for start, end in zip(starts, ends, strict=True)]
    places = {"word": words, "start": starts, "end": ends, "tokens": tokens}
    return pd.DataFrame(places | {"log_p": log_p, "dependence": lost})


def _parts(text: str, index: int) -> bool:
    return not joined(text, index) and unicodedata.category(text[index])[0] != "M"
