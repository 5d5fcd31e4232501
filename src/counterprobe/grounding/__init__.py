"""At which layers does a vision-language model rely on an object's name, and on its region?"""

import importlib
from typing import TYPE_CHECKING, Any

from counterprobe.grounding.measures import (
    AttentionScores,
    attention_scores,
    cosine_distance,
    relative_attention,
)
from counterprobe.grounding.settings import Grounding
from counterprobe.grounding.spans import find_label

if TYPE_CHECKING:
    from counterprobe.grounding.check import check_model

__all__ = [
    "AttentionScores",
    "Grounding",
    "attention_scores",
    "check_model",
    "cosine_distance",
    "find_label",
    "relative_attention",
]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that reports are written without torch.
    if name == "check_model":
        return importlib.import_module("counterprobe.grounding.check").check_model
    raise AttributeError(f"module 'counterprobe.grounding' has no attribute {name!r}")
