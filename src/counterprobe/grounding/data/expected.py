"""A record's choices and its expected answer."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from string import ascii_uppercase as LETTERS
from typing import Any

from counterprobe.errors import InputError
from counterprobe.grounding.data.unusable import Unusable
from counterprobe.inputs.records import parsed

_QUOTED = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""", re.DOTALL)
_LETTERED = re.compile(r"\(?([A-Za-z])(?:[).:]+\s*(.*))?", re.DOTALL)
_NUMPY_SCALAR = re.compile(r"\bnp\.\w+\(([^()]*)\)")
_CHOICE_COLUMNS = (
    "{letter}",
    "op{letter}",
    "answer_{letter}",
    *(
        word + gap + mark
        for word in ("choice", "option")
        for gap in ("_", "")
        for mark in ("{letter}", "{number}")
    ),
)

Choices = dict[str, str]
"""The text under each letter as the record has it, where letters may be missing."""


def as_list(value: Any) -> list[Any] | None:
    """A list in any of its forms. Hugging Face stores a list of dicts as a dict of lists."""
    value = parsed(value)
    if isinstance(value, dict) and value and all(isinstance(v, list) for v in value.values()):
        return [dict(zip(value, row, strict=True)) for row in zip(*value.values(), strict=False)]
    return value if isinstance(value, list) else None


def as_text(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    # A column of whole numbers with a gap in it comes back from pandas as floats.
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()


def is_blank(value: Any) -> bool:
    # Benchmarks that went through pandas have this text in their empty cells.
    return value is None or as_text(value) in ("", "nan")


def commonest_answer(value: Any, *, of_choices: bool = False) -> Any:
    """Of several people's answers the one given most often, and the first of those."""
    listed = [value] if isinstance(value, dict) and not as_list(value) else as_list(value)
    if listed is None or (
        isinstance(value, str) and any(type(v) is not str and not _text_of(v, "") for v in listed)
    ):
        listed = [value]
    answers = [_text_of(item) if isinstance(item, dict) else item for item in listed]
    # MMMU's test split hides its answers behind a question mark.
    answers = [answer for answer in answers if not is_blank(answer) and answer != "?"]
    counts = Counter(as_text(answer).casefold() for answer in answers)
    if of_choices and len(counts) == len(answers) > 1:
        # Not several people's, but several right choices.
        return " and ".join(map(as_text, answers))
    return max(answers, key=lambda answer: counts[as_text(answer).casefold()], default=None)


def _text_of(item: Any, otherwise: Any = None) -> Any:
    """What an answer or a choice says, where it is a dict with more in it."""
    names = ("answer", "text", "value", "content") if isinstance(item, dict) else ()
    return next((item[name] for name in names if name in item), otherwise)


def _listed_choices(listed: Any) -> Any:
    """A list of texts, or a dict of them where the record gives each a key."""
    items = as_list(listed)
    if not items or not all(_text_of(item) is not None for item in items):
        return parsed(listed) if items is None else items
    keys = [str(item.get("label", item.get("key", item.get("id")))) for item in items]
    texts = list(map(_text_of, items))
    return dict(zip(keys, texts, strict=True)) if len(set(keys)) == len(keys) else texts


def keyed_answer(answer: Any, listed: Any) -> Any:
    """The letter for an answer that is a key of its choices, such as the 1 of `{"1": "cat"}`."""
    keyed, text = _listed_choices(listed), as_text(answer)
    keys = list(map(str, keyed))[: len(LETTERS)] if isinstance(keyed, dict) else []
    if text not in keys or text.upper() in set(LETTERS):
        return answer
    place, texts = keys.index(text), list(map(as_text, keyed.values()))
    if text in texts and texts[place] != text:
        detail = f"The answer {text!r} is one choice's key and another's text. Give the letter."
        raise Unusable("answer_ambiguous", detail)
    return LETTERS[place]


def read_choices(fields: Mapping[str, Any], listed: Any) -> Choices:
    """From the `listed` choices, or else from one column for each."""
    listed = None if is_blank(listed) else _listed_choices(listed)
    if isinstance(listed, dict):
        lettered = all(str(key).upper() in set(LETTERS) for key in listed)
        items = [listed[key] for key in listed]
        choices = dict(zip(map(str.upper, listed) if lettered else LETTERS, items, strict=False))
    elif listed is not None:
        items = listed if isinstance(listed, list) else _split(listed)
        if len(items) > len(LETTERS):
            detail = f"There are {len(items)} choices, and only {len(LETTERS)} letters."
            raise Unusable("choices_malformed", detail)
        choices = dict(zip(LETTERS, items, strict=False))
    else:
        choices = _from_columns(fields)
    if any(isinstance(c, dict | bytes) or hasattr(c, "getbands") for c in choices.values()):
        raise Unusable("choices_malformed", "The choices are not texts. Give a list of texts.")
    texts = {k: as_text(v) for k, v in sorted(choices.items()) if not is_blank(v)}
    if len(texts) == 1:
        raise Unusable("choices_malformed", f"There is only one choice: {texts}.")
    parts = {letter: _LETTERED.fullmatch(text) for letter, text in texts.items()}
    if all(part and part[2] and part[1].upper() == letter for letter, part in parts.items()):
        return {letter: part[2] for letter, part in parts.items() if part}
    return texts


def _split(listed: Any) -> list[Any]:
    """Choices typed into one cell."""
    text = str(listed)
    if first := re.match(r"\(?[Aa][).:]", text):
        later = "B-J" if "A" in first[0] else "b-j"
        return re.split(rf"(?:[,;|]\s*|\s+)(?=\(?[{later}][).:])", text)
    return next((text.split(mark) for mark in "\n|;" if mark in text), [listed])


def _from_columns(fields: Mapping[str, Any]) -> dict[str, Any]:
    for pattern in _CHOICE_COLUMNS:
        first = 0 if pattern.format(letter="", number=0) in fields else 1
        choices: dict[str, Any] = {}
        for index, letter in enumerate(LETTERS):
            name = pattern.format(letter=letter.lower(), number=index + first)
            # One choice may be blank, but a column far down the alphabet is something else.
            if name in fields and index <= len(choices) + 1:
                choices[letter] = fields[name]
        if len(choices) > 1:
            return choices
    return {}


@dataclass(frozen=True)
class AnswerStyle:
    """How a file names the right choice, for the answers that could be read in two ways."""

    kinds: frozenset[str]
    doubt: str = ""

    @classmethod
    def of(cls, source: object, answered: Sequence[tuple[Any, Choices]]) -> "AnswerStyle":
        readings = [_readings(answer, choices) for answer, choices in answered]
        kinds = Counter(kind for found in readings if len(found) == 1 for kind in found)
        numbers = [
            (number, len(choices))
            for (answer, choices), found in zip(answered, readings, strict=True)
            if (number := _index(answer)) is not None and "text" not in found
        ]
        doubt = ""
        if not {"index", "text"} & set(kinds) and any(
            "index" in found and len(set(found.values())) > 1 for found in readings
        ):
            doubt = (
                "Answers that are numbers were read as indices from 0, not as the choices' texts."
            )
        if numbers and all(number for number, _ in numbers):
            past_the_end = sum(number == count for number, count in numbers)
            remedy = "Indices count from 0: subtract 1, or give the letter or the choice's text."
            if past_the_end >= 2:
                raise InputError(
                    f"{source}: no answer is 0, and {past_the_end} equal their number of choices, "
                    f"so they look counted from 1. {remedy}"
                )
            if past_the_end or len(numbers) >= 12:
                doubt = f"No answer is 0, so they may be counted from 1. {remedy}"
        return cls(frozenset(kinds), doubt)

    def letter(self, answer: Any, choices: Choices) -> str:
        """The right choice's letter, once the choices are lettered without gaps."""
        found = _readings(answer, choices)
        usual = {kind: letter for kind, letter in found.items() if kind in self.kinds}
        letters = set((usual or found).values())
        # A number that is not in quotes, beside choices that are, is an index.
        if len(letters) > 1 and "index" in found and not isinstance(answer, str):
            letters = {found["index"]}
        shown = f"The answer {as_text(answer)[:80]!r}"
        if not letters:
            detail = f"{shown} is not a letter, an index from 0 or a text of {choices}."
            raise Unusable("answer_not_in_choices", detail)
        if len(letters) > 1:
            meanings = " or ".join(f"{letter} (by {kind})" for kind, letter in found.items())
            raise Unusable("answer_ambiguous", f"{shown} could mean {meanings}. Give the letter.")
        return LETTERS[list(choices).index(letters.pop())]


def names_a_choice(answer: Any, choices: Choices) -> bool:
    return bool(_readings(answer, choices))


def _index(answer: Any) -> int | None:
    match = re.fullmatch(r"(\d{1,2})(\.0)?", as_text(answer))
    return int(match[1]) if match else None


def _readings(answer: Any, choices: Choices) -> dict[str, str]:
    """The letter that the answer means as a letter, as an index and as a choice's text."""

    def plain(text: str) -> str:
        return " ".join(text.casefold().split()).rstrip(".")

    text, found = as_text(answer), {}
    lettered = _LETTERED.fullmatch(text)
    if lettered and (letter := lettered[1].upper()) in choices:
        # "B. dog" is a letter, but "E. coli" is not.
        if not lettered[2] or plain(lettered[2]) == plain(choices[letter]):
            found["letter"] = letter
    elif (index := _index(answer)) is not None and LETTERS[index : index + 1] in choices:
        found["index"] = LETTERS[index]
    spellings = {plain(text), plain(str(answer))}
    same = [letter for letter, choice in choices.items() if choice == text]
    same = same or [letter for letter, choice in choices.items() if plain(choice) in spellings]
    return found | {"text" + " again" * bool(n): letter for n, letter in enumerate(same[:2])}
