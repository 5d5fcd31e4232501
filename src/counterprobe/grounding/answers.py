"""The model's own answers, and whether it can do the task at all."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.special import log_softmax, logsumexp

from counterprobe.grounding.measures import Floats

# Below this share of right answers, what the model relies on says little about the task.
_PASS_MARK = 0.7


@dataclass(frozen=True)
class Scorer:
    yes: list[int]
    no: list[int]
    spell: Callable[[int], str]
    is_open: bool

    def scores(self, logits: NDArray[np.float32]) -> Floats:
        """Per pass, the yes − no margin, or the log-probability of the clean pass's answer."""
        if self.is_open:
            return log_softmax(logits.astype(float), axis=1)[:, logits[0].argmax()]
        yes, no = (logsumexp(logits[:, ids].astype(float), axis=1) for ids in (self.yes, self.no))
        return yes - no

    def first_token(self, logits: NDArray[np.float32]) -> str:
        return self.spell(int(logits[0].argmax()))


def answer_check(samples: pd.DataFrame, *, is_open: bool) -> tuple[dict[str, Any], list[str]]:
    """Metrics and warnings from the `samples` table."""
    said = samples["first_token"].str.casefold()
    if is_open:
        known = samples["expected"] != ""
        metrics = {"answer_log_probability": samples["clean_score"].mean()}
        if known.any():
            pairs = zip(samples["expected"][known], said[known], strict=True)
            metrics["accuracy"] = np.mean([bool(s) and e.startswith(s) for e, s in pairs])
        warnings = []
    else:
        says_yes = samples["clean_score"] > 0
        metrics = {
            "yes_rate": says_yes.mean(),
            "accuracy": (says_yes == (samples["expected"] != "no")).mean(),
            "yes_or_no_rate": said.isin(["yes", "no"]).mean(),
        }
        if len(absent := samples["absent_score"].dropna()):
            metrics["absent_yes_rate"] = (absent > 0).mean()
        warnings = _yes_or_no_warnings(metrics)
    if metrics.get("accuracy", 1) < _PASS_MARK:
        warnings.insert(
            0,
            f"The model fails the task: it answers only {_percent(metrics['accuracy'])} of the "
            "unmasked questions correctly, so what it relies on here is not how it succeeds.",
        )
    return metrics, warnings


def _yes_or_no_warnings(metrics: dict[str, Any]) -> list[str]:
    warnings = []
    if metrics.get("absent_yes_rate", 0) > 1 - _PASS_MARK:
        warnings.append(
            f"The model fails the task: it also says yes to {_percent(metrics['absent_yes_rate'])} "
            "of the questions about things that are not in the image."
        )
    if metrics["yes_or_no_rate"] < _PASS_MARK:
        warnings.append(
            f"Only {_percent(metrics['yes_or_no_rate'])} of the model's answers begin with yes or "
            "no. If the questions are open ones, use --question-type attribute."
        )
    return warnings


def _percent(share: float) -> str:
    return f"{100 * share:.0f} %"
