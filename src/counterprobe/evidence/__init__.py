"""Which modality, and which moment, drove a prediction, and is that explanation faithful?"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from counterprobe.evidence.coalitions import Shapley, shapley
    from counterprobe.evidence.data.reader import read_dataset
    from counterprobe.evidence.explanation import Explanation, explain, occlusion
    from counterprobe.evidence.predictors.checkpoint import Checkpoint, load_checkpoint
    from counterprobe.evidence.study import Evidence
    from counterprobe.evidence.training.train import train

__all__ = [
    "Checkpoint",
    "Evidence",
    "Explanation",
    "Shapley",
    "explain",
    "load_checkpoint",
    "occlusion",
    "read_dataset",
    "shapley",
    "train",
]

_HOMES = {
    "coalitions": ("Shapley", "shapley"),
    "data.reader": ("read_dataset",),
    "explanation": ("Explanation", "explain", "occlusion"),
    "predictors.checkpoint": ("Checkpoint", "load_checkpoint"),
    "study": ("Evidence",),
    "training.train": ("train",),
}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that neither --help nor writing a report needs torch.
    for module, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
