"""Is the model right as often when the same choices come in another order?"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from string import ascii_lowercase

import numpy as np

from counterprobe.grounding import ReplaceText, Sample, Trial, Unusable, Variant

_AMOUNT = "none|no|not|all|both|neither|either|any|each|only|one|two|more|than"
_OTHERS = "above|below|these|those|them|foregoing|preceding|previous|others?|options?|choices?"
_OTHERS += "|answers?|statements?|alternatives?|correct|incorrect|apply"
_JOINS = "and|or|nor|but|as|&|,|/|和|与|或|、"
_FILLERS = "of|the|is|are|true|false|right|wrong|listed|given|mentioned|same|well|都对|均正确"
_ABOUT_OTHERS = re.compile(
    rf"(?:both|neither) |(?:{_AMOUNT}) (?=.*\b(?:{_OTHERS}) )"
    rf"(?:(?:{_AMOUNT}|{_OTHERS}|{_JOINS}|{_FILLERS}) )+|(?:以上|上述).*"
)
_OF_LETTERS = re.compile(rf"(?:(?:[a-z]|{_AMOUNT}|{_OTHERS}|{_JOINS}|{_FILLERS}) )+")


def rotations(choices: Sequence[str]) -> list[tuple[str, ...]]:
    """Every other rotation of these choices in which each keeps its meaning.

    A choice that speaks of others stays in its place. The rest move only among those that it
    treats alike, so no text has to change.

    >>> rotations(["cat", "dog", "cow", "Both A and B", "None of the above"])
    [('dog', 'cat', 'cow', 'Both A and B', 'None of the above')]
    """
    texts = ["".join(f"{word} " for word in _words(choice)) for choice in choices]
    named = [_letters(text, len(choices)) for text in texts]
    # Letters that name their own choice are marks in the picture.
    if any(place in letters for place, letters in enumerate(named)):
        named = [{} for _ in named]
    stays = [
        bool(letters or _ABOUT_OTHERS.fullmatch(text))
        or (text == f"{ascii_lowercase[place]} ")
        or (text in ("none ", "all ") and place == len(texts) - 1)
        for place, (text, letters) in enumerate(zip(texts, named, strict=True))
    ]
    rings = defaultdict(list)
    for place in (place for place, fixed in enumerate(stays) if not fixed):
        rings[sum(stays[:place]), *(letters.get(place) for letters in named)].append(place)
    orders = []
    for step in range(max(map(len, rings.values()), default=1)):
        moved = {
            p: ring[(i + step) % len(ring)] for ring in rings.values() for i, p in enumerate(ring)
        }
        orders.append(tuple(choices[moved.get(place, place)] for place in range(len(choices))))
    return list(dict.fromkeys(orders))[1:]


def _words(choice: str) -> list[str]:
    text = re.sub(r"['‘’\"“”()\[\]（）.。!:*]", " ", choice.casefold())
    return re.findall(r"[a-z]+|[和与或]|[^\W\da-z和与或]+|\S", text)


def _letters(text: str, count: int) -> dict[int, int]:
    """The places that a text such as `a and b but not c` names, each with its clause's number."""
    words = text.split()
    letters = {
        ascii_lowercase.index(word): words[:at].count("not")
        for at, word in enumerate(words)
        if re.fullmatch("[a-z]", word)
    }
    is_reference = _OF_LETTERS.fullmatch(text) and len(letters) < len(words)
    return letters if is_reference and max(letters, default=count) < count else {}


@dataclass(frozen=True)
class Order:
    name, version = "order", 1
    needs, readouts = ("choices",), ("accuracy",)
    target, control = "the published order of the choices", "the other orders"
    title = "Does the order of the choices matter?"
    method = (
        "Each question was asked under every rotation of its choices. The circular accuracy counts "
        "it as right only if it is right under all of them (Liu et al. 2024). A choice such as "
        "“both A and B” or “none of the above” stays in its place, and the others move only so "
        "that it keeps its meaning."
    )

    def trials(self, sample: Sample, rng: np.random.Generator) -> Iterator[Trial]:
        with sample.optional():
            if not (orders := rotations(sample.choices)):
                raise Unusable("one_order", "The question has no choices that can change places.")
            yield Trial(Variant(), [Variant(ReplaceText(choices=order)) for order in orders])
