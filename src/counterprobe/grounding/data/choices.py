"""A question's choices, wherever they are written, and which of them an answer names."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence, Set
from itertools import pairwise
from string import ascii_uppercase as LETTERS
from typing import Any, NamedTuple
from unicodedata import normalize

from counterprobe.errors import InputError
from counterprobe.grounding.data.expected import as_list, as_text, is_blank, text_of
from counterprobe.grounding.data.unusable import Unusable
from counterprobe.inputs.records import parsed

_LETTERED = re.compile(
    r"(?i:option |choice |answer: |the answer is )?[(\[（]?([A-Za-z])(?:[).:\]）]+\s*(.*))?",
    re.DOTALL,
)
_MARK = re.compile(
    r"(?<![^\s,;:?|，；：？。])((?:[Oo]ption |[(\[（])?)([A-Za-z])(\)[.:]?|[\]）.:：、]| [-–] )"
)
_HEADING = re.compile(
    r"(?:^|(?<=[\n?.!？。]))\s*(?:answer |the )?(?:options?|choices?|选项)(?: are)?\s*[:：]?\s*$",
    re.I,
)
_CLOSING = re.compile(r"\n|\s(?=(?:Answer|Please|Choose|Select|Reply|Respond)\b[ :])")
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

Choices = tuple[str, ...]
"""In the order of their letters. A letter that the record leaves out has an empty text."""


class Parts(NamedTuple):
    question: str
    choices: Choices
    closing: str = ""
    """What follows the choices."""


def choices_in(text: str) -> Parts:
    """Cut out choices that are written inside a question, as `A. red` or `(a) red`."""
    styles = defaultdict(list)
    for mark in _MARK.finditer(text[:100_000]):
        style = mark[1], mark[3], mark[2].isupper()
        styles[*style, False].append(mark)
        if not text[text.rfind("\n", 0, mark.start()) + 1 : mark.start()].strip():
            styles[*style, True].append(mark)
    # Marks at the starts of lines are surer than those within them.
    runs = [(style[-1], run) for style, marks in styles.items() if (run := _in_order(marks))]
    own_lines, run = max(runs, key=lambda r: (r[0], len(r[1]), r[1][0].start()), default=(0, []))
    head = text[: run[0].start()].rstrip() if run else ""
    if not head or not (own_lines or len(run) > 2 or head[-1] in "?:.？：。"):
        return Parts(text, ())
    last, *closing = _CLOSING.split(text[run[-1].end() :].strip(), maxsplit=1)
    texts = [text[one.end() : other.start()] for one, other in pairwise(run)]
    choices = _as_choices([choice.strip().rstrip(",;|，； ") for choice in (*texts, last)])
    if len(without_gaps(choices)) < 2:
        return Parts(text, ())
    return Parts(_HEADING.sub("", head) or head, choices, "".join(closing).strip())


def _in_order(marks: Sequence[re.Match[str]]) -> list[re.Match[str]]:
    """The marks from the last A that has a B after it, if each of their letters comes once."""
    letters = "".join(mark[2].upper() for mark in marks)
    start = letters.rfind("A", 0, max(letters.rfind("B"), 0))
    count = next((n for n, letter in enumerate(LETTERS) if letter not in letters[start:]), 26)
    run = [mark for mark in marks[start:] if mark[2].upper() in LETTERS[:count]]
    return run if start >= 0 and "".join(m[2].upper() for m in run) == LETTERS[:count] else []


def read_choices(fields: Mapping[str, Any], cell: Any) -> Choices:
    """From the `cell` that lists them, or else from one column for each."""
    items = _from_columns(fields) if is_blank(cell) else _listed_choices(cell)
    if isinstance(items, dict):
        by_letter = {str(key).upper(): text for key, text in items.items()}
        is_lettered = by_letter.keys() <= set(LETTERS)
        items = list(map(by_letter.get, LETTERS) if is_lettered else items.values())
    elif not isinstance(items, list):
        items = _split(str(items))
    if len(items) > len(LETTERS):
        detail = f"There are {len(items)} choices, and only {len(LETTERS)} letters."
        raise Unusable("choices_malformed", detail)
    if any(isinstance(item, dict | bytes) or hasattr(item, "getbands") for item in items):
        raise Unusable("choices_malformed", "The choices are not texts. Give a list of texts.")
    choices = _as_choices(items)
    if len(without_gaps(choices)) == 1:
        raise Unusable("choices_malformed", f"There is only one choice: {choices[-1]!r}.")
    unlettered = tuple(map(_after_its_letter, LETTERS, choices))
    return unlettered if len(without_gaps(unlettered)) == len(without_gaps(choices)) else choices


def without_gaps(choices: Choices) -> Choices:
    return tuple(filter(None, choices))


def _as_choices(items: Sequence[Any]) -> Choices:
    texts = ["" if is_blank(item) else as_text(item) for item in items]
    while texts and not texts[-1]:
        texts.pop()
    return tuple(texts)


def _after_its_letter(letter: str, choice: str) -> str:
    """The `dog` of `(B) dog`, or nothing if it does not begin with that letter."""
    parts = _LETTERED.fullmatch(choice)
    return parts[2] or "" if parts and parts[1].upper() == letter else ""


def _listed_choices(cell: Any) -> Any:
    """A list of texts, or a dict of them where the record gives each a key."""
    items = as_list(cell)
    if not items or not all(text_of(item) is not None for item in items):
        return parsed(cell) if items is None else items
    keys = [str(item.get("label", item.get("key", item.get("id")))) for item in items]
    texts = list(map(text_of, items))
    return dict(zip(keys, texts, strict=True)) if len(set(keys)) == len(keys) else texts


def _split(text: str) -> list[str]:
    """Choices typed into one cell."""
    if first := re.match(r"\(?[Aa][).:]", text):
        later = "B-J" if "A" in first[0] else "b-j"
        return re.split(rf"(?:[,;|]\s*|\s+)(?=\(?[{later}][).:])", text)
    return next((text.split(mark) for mark in "\n|;" if mark in text), [text])


def _from_columns(fields: Mapping[str, Any]) -> dict[str, Any]:
    if not any(len(name) == 1 or name.startswith(("op", "answer_", "choice")) for name in fields):
        return {}
    for pattern in _CHOICE_COLUMNS:
        first = 0 if pattern.format(letter="", number=0) in fields else 1
        choices: dict[str, Any] = {}
        for index, letter in enumerate(LETTERS):
            # One choice may be blank, but a column far down the alphabet is something else.
            if index > len(choices) + 1:
                break
            if (name := pattern.format(letter=letter.lower(), number=index + first)) in fields:
                choices[letter] = fields[name]
        if len(choices) > 1:
            return choices
    return {}


def keyed_answer(answer: str, cell: Any) -> str:
    """The letter for an answer that is a key of its choices, such as the 1 of `{"1": "cat"}`."""
    keyed = _listed_choices(cell)
    keys = list(map(str, keyed))[: len(LETTERS)] if isinstance(keyed, dict) else []
    if answer not in keys or answer.upper() in set(LETTERS):
        return answer
    place, texts = keys.index(answer), list(map(as_text, keyed.values()))
    if answer in texts and texts[place] != answer:
        detail = f"The answer {answer!r} is one choice's key and another's text. Give the letter."
        raise Unusable("answer_ambiguous", detail)
    return LETTERS[place]


class AnswerStyle(NamedTuple):
    """How a file names the right choice, for the answers that could be read in two ways."""

    ways: Set[str] = frozenset({"letter"})
    first: int | None = None
    """The index of the first choice, if that is known."""

    @classmethod
    def of(cls, source: str, column: str, answered: Sequence[tuple[str, Choices]]) -> "AnswerStyle":
        """The ways of those answers that have only one reading."""
        readings = [_readings(answer, choices, 0) for answer, choices in answered]
        ways = {way for reading in readings if len(reading) == 1 for way in reading}
        indices = [
            index
            for (answer, choices), reading in zip(answered, readings, strict=True)
            if (index := _index(answer)) is not None and index <= len(choices)
            if "text" not in reading or ways == {"index"}
        ]
        if 0 not in indices and len(indices) > len(answered) / 2:
            raise InputError(
                f"{source}: the answers are numbers and none is 0, so they may be counted from 1. "
                f"Add --column answer_from_1={column}, or --column answer_from_0={column} if the "
                "first choice is 0."
            )
        unsure = not ways and all("index" in reading for reading in readings)
        if column.endswith(("_idx", "_index")):
            ways.add("index")
        return cls(ways, 0 if 0 in indices or unsure else None)

    def letter(self, answer: str, choices: Choices) -> str:
        """The right choice's letter, once the choices are lettered without gaps."""
        readings = _readings(answer, choices, self.first)
        usual = {way: place for way, place in readings.items() if way in self.ways}
        places = set((usual or readings).values())
        shown = f"The answer {answer[:80]!r}"
        if not places:
            detail = f"{shown} is not a letter, an index or a text of {list(choices)}."
            raise Unusable("answer_not_in_choices", detail)
        if len(places) > 1:
            meanings = " or ".join(f"{LETTERS[at]} (by {way})" for way, at in readings.items())
            remedy = "Give the letter, or name a column of indices with --column answer_from_0=NAME"
            raise Unusable("answer_ambiguous", f"{shown} could mean {meanings}. {remedy}.")
        return LETTERS[len(without_gaps(choices[: places.pop()]))]


def names_a_choice(answer: str, choices: Choices) -> bool:
    return any(_readings(answer, choices, first) for first in (0, 1))


def _index(answer: str) -> int | None:
    match = re.fullmatch(r"(\d{1,2})(\.0)?", answer)
    return int(match[1]) if match else None


def _readings(answer: str, choices: Choices, first: int | None) -> dict[str, int]:
    """The place of the choice that the answer means as a letter, as an index and as a text."""

    def plain(text: str) -> str:
        return " ".join(normalize("NFC", text).casefold().split()).removesuffix(".0").rstrip(".")

    texts = {place: text for place, text in enumerate(choices) if text}
    readings = {}
    lettered, index = _LETTERED.fullmatch(answer), _index(answer)
    if lettered and (place := LETTERS.index(lettered[1].upper())) in texts:
        # "B. dog" is a letter, but "E. coli" is not.
        if not lettered[2] or plain(lettered[2]) == plain(texts[place]):
            readings["letter"] = place
    elif first is not None and index is not None and index - first in texts:
        readings["index"] = index - first
    same = [place for place, text in texts.items() if text == answer]
    same = same or [place for place, text in texts.items() if plain(text) == plain(answer)]
    return readings | dict(zip(("text", "text again"), same, strict=False))
