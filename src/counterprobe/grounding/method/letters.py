"""How the model takes each letter of a question with choices, in whatever order they come."""

from collections.abc import Sequence
from dataclasses import replace
from string import ascii_uppercase
from typing import Any

from counterprobe.grounding.method.answers import Expected
from counterprobe.grounding.method.runner import Reading


def by_letter(
    expected: Expected, reading: Reading, published: Sequence[str]
) -> list[dict[str, Any]]:
    """A row of `choice_scores` for each letter."""
    right, wrong = expected.spellings
    letters, log_p = [*right, *wrong], {}
    if len(reading.log_p) == len(letters) and not reading.only_bounds:
        log_p = dict(zip(letters, reading.log_p.tolist(), strict=True))
        picked = [max(log_p, key=log_p.__getitem__)]
    else:
        picked = [c for c in letters if replace(expected, answer=c, others=()).judge(reading.text)]
    first = dict(reversed([*zip(published, ascii_uppercase, strict=False)]))
    return [
        {"letter": c, "choice": first.get(text), "right": c in right}
        | {"picked": c in picked, "log_p": log_p.get(c)}
        for c, text in zip(ascii_uppercase, expected.choices, strict=False)
    ]
