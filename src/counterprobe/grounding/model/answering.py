"""Answers as a model's own tokens."""

from functools import lru_cache, partial
from itertools import pairwise
from os.path import commonprefix
from typing import NamedTuple

import numpy as np

from counterprobe.grounding.data.unusable import Unusable
from counterprobe.grounding.method.answers import NO, YES, Expected
from counterprobe.grounding.model.engine.passes import TokenIds
from counterprobe.grounding.model.vision_language import (
    MOST_CHARACTERS_A_TOKEN,
    VisionLanguageModel,
)

LONGEST_ANSWER = 1024


class Candidates(NamedTuple):
    tokens: tuple[TokenIds, ...]
    right: int
    """How many of them, from the first, spell the right answer."""


class Speller:
    def __init__(self, model: VisionLanguageModel) -> None:
        self._model, self._prompt = model, model.family.chat("?")
        self.candidates = lru_cache(maxsize=256)(self._candidates)

    def lead_in(self, text: str) -> TokenIds:
        return self._after("", text) if text else ()

    def text(self, tokens: TokenIds) -> str:
        return self._model.tokenizer.decode(list(tokens), skip_special_tokens=True).strip()

    def pieces(self, tokens: TokenIds) -> list[str]:
        """What each token adds to the text. A character goes to the last token that it takes."""
        decode = partial(self._model.tokenizer.decode, clean_up_tokenization_spaces=False)
        whole, starts = decode(list(tokens)), (decode(list(tokens[:n])) for n in range(len(tokens)))
        edges = np.maximum.accumulate([len(commonprefix([whole, start])) for start in starts])  # noqa: RUF071
        return [whole[start:end] for start, end in pairwise([*edges, len(whole)])]

    def _candidates(self, expected: Expected, lead_in: str) -> Candidates:
        if not expected.answer:
            return Candidates((), 0)
        if expected.kind == "description":
            self._model.require_plain_text(expected.answer)
        too_long = f"The answer is past the limit of {LONGEST_ANSWER:,} tokens."
        if any(len(t) > LONGEST_ANSWER * MOST_CHARACTERS_A_TOKEN for t in expected.spellings[0]):
            raise Unusable("answer_too_long", too_long)
        right, wrong = (
            dict.fromkeys(self._spelt(lead_in, text, expected) for text in spellings)
            for spellings in expected.spellings
        )
        if max(map(len, right)) > LONGEST_ANSWER:
            raise Unusable("answer_too_long", too_long)
        if not all(right):
            raise Unusable("answer_unspellable", f"{expected.answer!r} makes no token.")
        # The probability of "red" already holds that of "red and white".
        kept = [long for long in right if not any(long[: len(t)] == t != long for t in right)]
        return Candidates((*kept, *wrong), len(kept))

    def _spelt(self, lead_in: str, text: str, expected: Expected) -> TokenIds:
        tokens = self._after(lead_in, text)
        if text not in (*YES, *NO) or expected.kind != "yes_no":
            return tokens
        # The first token tells yes from no, unless it is a lone space.
        return tuple(t for t in tokens if self._model.tokenizer.decode([t]).strip())[:1]

    def _after(self, lead_in: str, text: str) -> TokenIds:
        """The tokens with which the model would write `text`, after its prompt and `lead_in`."""
        gap = self._model.answer_gap
        before = self._prompt + (gap + lead_in if lead_in else "")
        if lead_in:
            opens = lead_in.endswith(("(", "[", "{", '"', "'", ">")) or not lead_in.strip("*")
            gap = "" if opens else " "
        asked, whole = (
            np.array(self._model.family.text_tokens(prompt)[0])
            for prompt in (before, before + gap + text)
        )
        shared = np.append(asked[: len(whole)] == whole[: len(asked)], False).argmin()
        return tuple(whole[shared:].tolist())
