"""Which annotated classes a description mentions, under any of their names."""

import json
import re
from collections.abc import Collection, Iterable, Sequence
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

from counterprobe.errors import InputError
from counterprobe.grounding.data.labels import endings_of, fold, joined
from counterprobe.inputs.text import read_lines

Synonyms = Sequence[Sequence[str]]
"""Each line is a class, or its spellings joined by `=`, and then its other names."""

_GAP = r"[\s_-]+"
_IRREGULAR = {"child": "children", "mouse": "mice", "goose": "geese", "ox": "oxen"}
_IRREGULAR |= {"person": "people", "foot": "feet", "tooth": "teeth"}
_DENIED = re.compile(
    r"(?:\bno|\bwithout|\bnor|\b(?:absence|free|devoid|lack) of|(?:\bnot|n't)(?: \w+){1,2} any)"
    r"(?: (?:an?|any|other|visible|(?:signs?|trace|evidence|presence) of))*"
    r"(?:(?: [\w-]+){1,2},)*(?:(?: [\w-]+){0,2} n?or)?(?: (?:an?|any|other|visible))* $"
)
# These are adjectives too, and name a thing only where they end a noun phrase.
_AMBIGUOUS = {"orange", "remote", "individual", "baseball", "football", "basketball"}
_OPENS_PHRASE = re.compile(r"\b(?:an?|one|the|single|whole|half|sliced|peeled|fresh|ripe) $")
_ENDS_PHRASE = re.compile(
    r"\s*(?:$|[.;:)]|(?:,|,? and|,? or) (?:an?|the|some|two|several|which)\b"
    r"|(?:is|has|sits|lies|in|on|at|with|that|which|next|near|beside|placed|to)\b)"
)
# After a motorcycle, "the bike" is that motorcycle.
_SHORT_FOR = {"bike": "motorcycle", "bear": "teddy bear", "bowl": "toilet"}
_REFERS_BACK = re.compile(
    r"\b(?:(?:the|this|these|each|its|his|her|their)(?: [\w-]+)?"
    r"|with a|to be a(?: [\w-]+,?){0,3}) $"
)
_AS_VERB = re.compile(r" (?:the|an?|its|no|some)\b")


class Mention(NamedTuple):
    object: str
    start: int
    end: int


def read_synonyms(path: str | Path, classes: Iterable[str]) -> list[list[str]]:
    """A line for each class as in Rohrbach et al.'s list, or JSON with a list for each class."""
    text = "".join(read_lines(path := Path(path).expanduser()))
    try:
        given = json.loads(text).items() if text.lstrip().startswith("{") else None
        lines = [[a, *(_cells(b) if isinstance(b, str) else b)] for a, b in given or ()]
        lines = [list(map(_key, line)) for line in lines] if given else _lines(text)
    except (ValueError, TypeError) as error:
        raise InputError(f'{path} is no JSON like {{"dog": ["puppy"]}}: {error}.') from None
    known = set(map(_squeezed, classes))
    if not any(known.intersection(map(_squeezed, line[0].split("="))) for line in lines):
        raise InputError(
            f"No line of {path} begins with an annotated class. Write a line for each class, as "
            "in: dog, puppy, hound."
        )
    return lines


def _lines(text: str) -> list[list[str]]:
    # As in YAML, a dash goes on with the line before.
    text = re.sub(r"\n\s*- ", ",", text)
    return [cells for line in text.splitlines() if (cells := _cells(line.partition("#")[0]))]


def _cells(line: str) -> list[str]:
    return [name for cell in re.split("[,;:|\t、]", fold(line)) if (name := _key(cell))]


def _key(name: str) -> str:
    return re.sub(_GAP, " ", fold(name)).strip(" \"'[]")


def _squeezed(name: str) -> str:
    """VOC writes `pottedplant`."""
    return _key(name).replace(" ", "")


def _built_in() -> list[list[str]]:
    return _lines(files(__package__).joinpath("synonyms.txt").read_text("utf-8"))


def one_spelling(names: Collection[str]) -> dict[str, str]:
    """Each name's class, where records write one in several ways: Teddy_Bears, teddy bear."""
    coco = [_key(first.partition("=")[0]) for first, *_ in _built_in()]
    singular = {_squeezed(form): name for name in coco for form in _forms(name)}
    # Any other plural may be a thing of its own, as glasses are.
    singular = {f"{_squeezed(name)}s": _key(name) for name in names} | singular
    spelt = {_squeezed(name): name for name in sorted(names)}
    keys = {name: singular.get(_squeezed(name), name) for name in names}
    return {name: spelt.get(_squeezed(key), key) for name, key in keys.items()}


class ObjectNames:
    """Finds the classes' names, the longest first, so that a teddy bear is not a bear."""

    def __init__(self, classes: Sequence[str], synonyms: Synonyms = ()) -> None:
        known = {_squeezed(name): name for name in classes}
        # A name of no class stands for nothing, and still hides the shorter names inside it.
        names: dict[str, str | None] = {}
        for first, *others in (*_built_in(), *synonyms):
            spellings = list(map(_key, first.split("=")))
            own = next(filter(None, (known.get(_squeezed(name)) for name in spellings)), None)
            names |= dict.fromkeys([*spellings, *others], own)
        # LVIS writes `mouse_(computer_equipment)`.
        names |= {_key(name.partition("(")[0]): name for name in classes}
        self._objects = {form: own for name, own in names.items() for form in _forms(name)} | names
        longest_first = sorted(filter(None, self._objects), key=len, reverse=True)
        self._by_letter: dict[str, list[str]] = {}
        for name in longest_first:
            self._by_letter.setdefault(name[0], []).append(name)

    def find(self, text: str) -> list[Mention]:
        """In order. What is denied, as in "there are no people", is not mentioned."""
        pieces = [" " if re.match(_GAP, letter) else fold(letter) for letter in text]
        folded = "".join(pieces)
        place = [at for at, piece in enumerate(pieces) for _ in piece] + [len(text)]
        found: list[Mention] = []
        end = 0
        for start in (at for at in range(len(folded)) if not joined(folded, at)):
            names = self._by_letter.get(folded[start], ()) if start >= end else ()
            fitting = (n for n in names if folded.startswith(n, start))
            if name := next((n for n in fitting if not joined(folded, start + len(n))), None):
                end = start + len(name)
                before, after = folded[max(start - 120, 0) : start], folded[end : end + 30]
                own = self._class_of(name, before, {mention.object for mention in found})
                if own and _is_meant(before, name, after):
                    found.append(Mention(own, place[start], place[end]))
        return found

    def _class_of(self, name: str, before: str, named: Collection[str]) -> str | None:
        own, other = self._objects[name], self._objects.get(_SHORT_FOR.get(name.rstrip("s"), ""))
        return other if other in named and own not in named and _REFERS_BACK.search(before) else own


def _is_meant(before: str, name: str, after: str) -> bool:
    if _DENIED.search(before):
        return False
    if name in ("bear", "bears"):
        return not _AS_VERB.match(after)
    if name in _AMBIGUOUS:
        return bool(_OPENS_PHRASE.search(before) and _ENDS_PHRASE.match(after))
    return True


def _forms(name: str) -> list[str]:
    """The name, and its plurals."""
    start, _, last = name.rpartition(" ")
    endings = [*endings_of(last), _IRREGULAR.get(last, last)]
    return [f"{start} {ending}".strip() for ending in endings]
