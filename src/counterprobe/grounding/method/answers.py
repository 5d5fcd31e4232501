"""What kind of answer a question expects, how it is asked, and how an answer is scored."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from string import ascii_uppercase
from typing import Literal

import numpy as np

from counterprobe.arrays import Bools, Floats
from counterprobe.grounding.data.questions import Question
from counterprobe.grounding.settings import INSTRUCTIONS, SHORT_ANSWER, Grounding

Kind = Literal["yes_no", "choice", "open"]
KIND_INSTRUCTIONS: dict[Kind, str] = {
    "yes_no": SHORT_ANSWER,
    "choice": "Answer with the option's letter from the given choices directly.",
    "open": SHORT_ANSWER,
}
KIND_NAMES = {"yes_no": "yes-or-no", "choice": "multiple-choice", "open": "open"}
YES, NO = ("Yes", "yes"), ("No", "no")

_PLAIN = {"yes": True, "true": True, "no": False, "false": False}
# These also answer "how many?" and "present or absent?".
_DOUBTFUL = {"y": True, "1": True, "present": True, "n": False, "0": False, "absent": False}
_CLOSED_QUESTION = re.compile(
    r"(^|[.:!\n]\s*)\W*(is|are|was|were|do|does|did|can|could|has|have|will|would|should)\b"
    r"(?!.*\b(or|how|what|which|count)\b)",
    re.IGNORECASE,
)
_BEFORE_THE_ANSWER: dict[Kind, str] = {
    "yes_no": r"(.*?)\b(?i:yes|no)\b\s*(?:[^\w\s]|$)",
    "choice": r"(.*?)\b[A-Z]\b\s*(?:[^\w\s]|$)",
    "open": r"(\W+|\D*?(?::|(?i:\banswer is\b))\W*|)\w",
}


@dataclass(frozen=True)
class Expected:
    kind: Kind
    answer: str
    """`yes`, `no`, a letter or any text. It is empty where the model's own answer stands in."""
    options: int = 0

    @classmethod
    def of(cls, question: Question, question_type: str | None) -> "Expected":
        if question.choices:
            return cls("choice", question.answer, len(question.choices))
        # A record with a label and no answer asks about something that is there.
        if not question.answer and question.label and question_type != "attribute":
            return cls("yes_no", "yes")
        if (yes := means_yes(question.answer, question.text)) is not None:
            return cls("yes_no", "yes" if yes else "no")
        return cls("open", " ".join(question.answer.split()))

    @property
    def spellings(self) -> tuple[Sequence[str], Sequence[str]]:
        """The right answer's, and those of the wrong answers that it is held against."""
        answer = self.answer
        if self.kind == "yes_no":
            return (YES, NO) if answer == "yes" else (NO, YES)
        if self.kind == "choice":
            return [answer], [c for c in ascii_uppercase[: self.options] if c != answer]
        return list(dict.fromkeys([answer, answer.lower(), answer[:1].upper() + answer[1:]])), []

    def score(self, log_p: Floats, likeliest: Bools, right: int) -> tuple[float, bool]:
        """The score in nats, and whether it is a right answer. The `right` ones come first."""
        score = float(np.logaddexp.reduce(log_p[:right]))
        if self.kind == "open":
            return score, bool(likeliest.any())
        margin = score - float(np.logaddexp.reduce(log_p[right:]))
        return margin, margin > 0 if self.kind == "yes_no" else int(np.argmax(log_p)) < right


def means_yes(answer: str, question: str = "") -> bool | None:
    """Whether the answer is a yes or a no. "No, there is not" is one, and "no fracture" is not."""
    # Nor is -1, with which some label sets mark a doubtful case.
    found = re.match(r"\W*(?!(?<=[-−.<>])\d)(\w+)\s*(?:[,.!;](?!\d)|\W*$)", answer.casefold())
    known = _PLAIN | _DOUBTFUL if not question or _CLOSED_QUESTION.search(question) else _PLAIN
    return known.get(found[1]) if found else None


def instruction_for(settings: Grounding, kind: Kind | None) -> str:
    """The one that was asked for, or else the one for this kind of answer."""
    if settings.instruction is not None:
        return settings.instruction
    if settings.question_type:
        return INSTRUCTIONS[settings.question_type]
    return KIND_INSTRUCTIONS[kind or "open"]


def after_question(question: Question, instruction: str) -> str:
    """What follows the question in its prompt: any hint, the choices, and the instruction."""
    choices = (f"{c}. {text}" for c, text in zip(ascii_uppercase, question.choices, strict=False))
    return "\n".join(filter(None, [question.hint, *choices, instruction]))


def shared_lead_in(kind: Kind, generated: Sequence[str]) -> str:
    """What most of these answers put before the answer itself, such as `Answer:`."""
    matches = (re.match(_BEFORE_THE_ANSWER[kind], text.strip(), re.DOTALL) for text in generated)
    counts = Counter(match[1].rstrip() for match in matches if match)
    return next((text for text, count in counts.items() if count > len(generated) / 2), "")
