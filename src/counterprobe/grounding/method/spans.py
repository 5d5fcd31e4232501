"""The label's tokens, and other spans of the same shape."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from counterprobe.grounding.data.labels import Characters, find_label, fold
from counterprobe.grounding.data.unusable import Unusable
from counterprobe.grounding.method.edits import Positions, Selection
from counterprobe.grounding.method.regions import draw

_FUNCTION_WORDS = """
    a an the this that these those some any each every all both either neither no not
    i me my you your he him his she her it its we us our they them their there here
    what which who whom whose where when why how whether
    am is are was were be been being do does did have has had s t
    can could may might must shall should will would
    of in on at to from by with without for into onto within about as than
    and or but nor if so then
"""


@dataclass(frozen=True)
class Tokens:
    """The prompt's tokens that touch the question, each with its characters in the question."""

    question: str
    offsets: Mapping[int, Characters]

    def of_label(self, label: str) -> Positions:
        if not (tokens := self.touching(find_label(self.question, label))):
            raise Unusable("label_not_found", f"{label!r} is not in {self.question!r}.")
        return tokens

    def touching(self, stretches: Sequence[Characters]) -> Positions:
        return tuple(
            position
            for position, (start, end) in sorted(self.offsets.items())
            if any(start < last and first < end for first, last in stretches)
        )

    def characters(self, positions: Sequence[int]) -> list[Characters]:
        """The stretches of the question that these tokens cover."""
        covered = np.zeros(len(self.question) + 2, dtype=bool)
        for position in positions:
            start, end = self.offsets[position]
            covered[1 + max(start, 0) : 1 + min(end, len(self.question))] = True
        edges = np.flatnonzero(covered[1:] != covered[:-1]).tolist()
        # A token takes the space before its word along, which a reader would not mark.
        return [
            (start + (end - start > 1 and self.question[start] == " "), end)
            for start, end in zip(edges[::2], edges[1::2], strict=True)
        ]


def exchanged(
    tokens: Tokens, target: Sequence[int], control: Sequence[int]
) -> tuple[str, list[Characters]] | None:
    """The question with the two spans in each other's place, and where the control now is."""
    ours, theirs = tokens.characters(target), tokens.characters(control)
    if len(ours) != len(theirs):
        return None
    partner = dict(zip([*ours, *theirs], [*theirs, *ours], strict=True))
    text, done, moved = "", 0, []
    for own in sorted(partner):
        text += tokens.question[done : own[0]]
        other = tokens.question[slice(*partner[own])]
        if own in ours:
            moved.append((len(text), len(text) + len(other)))
        text, done = text + other, own[1]
    return text + tokens.question[done:], moved


def matched_spans(
    tokens: Tokens, label: str, cap: int, rng: np.random.Generator
) -> tuple[Selection, list[Selection]]:
    """The label's tokens, and every shift of them that stays in the question and off the label.

    Where no shift fits, a control is as many of the other tokens, one after another.
    """
    question, target = tokens.question, tokens.of_label(label)
    free = [
        position
        for position, (start, end) in sorted(tokens.offsets.items())
        if start >= 0 and end <= len(question) and position not in target
    ]
    moved = (tuple(p + first - target[0] for p in target) for first in free)
    shifted = list(filter(set(free).issuperset, moved))
    size = len(target)
    candidates = shifted or [tuple(free[i : i + size]) for i in range(len(free) - size + 1)]
    if not candidates:
        raise Unusable("no_control", f"{question!r} has fewer other tokens than the label has.")
    function_words = set(_FUNCTION_WORDS.split())
    words = re.finditer(r"[^\W_]+", question)
    content = set(tokens.touching([w.span() for w in words if fold(w[0]) not in function_words]))
    return Selection.of(target, shifted=bool(shifted)), [
        Selection.of(
            positions,
            content=not content.isdisjoint(positions),
            side="before" if positions[0] < target[0] else "after",
        )
        for positions in draw(candidates, cap, rng)
    ]
