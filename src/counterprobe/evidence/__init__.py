"""Which modality, and which moment, drove a prediction, and is that explanation faithful?"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from counterprobe.evidence.coalitions import Shapley, shapley
    from counterprobe.evidence.data.reader import read_dataset
    from counterprobe.evidence.data.samples import Dataset
    from counterprobe.evidence.explanation import Explanation, explain, occlusion
    from counterprobe.evidence.gaps import Gap, draw_router
    from counterprobe.evidence.methods import compare_methods
    from counterprobe.evidence.predictors.checkpoint import Checkpoint, load_checkpoint
    from counterprobe.evidence.predictors.interface import Predictor
    from counterprobe.evidence.study import Evidence
    from counterprobe.evidence.text_features import encode_text
    from counterprobe.evidence.training.train import train

__all__ = [
    "Checkpoint",
    "Dataset",
    "Evidence",
    "Explanation",
    "Gap",
    "Predictor",
    "Shapley",
    "compare_methods",
    "draw_router",
    "encode_text",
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
    "data.samples": ("Dataset",),
    "explanation": ("Explanation", "explain", "occlusion"),
    "gaps": ("Gap", "draw_router"),
    "methods": ("compare_methods",),
    "predictors.checkpoint": ("Checkpoint", "load_checkpoint"),
    "predictors.interface": ("Predictor",),
    "study": ("Evidence",),
    "text_features": ("encode_text",),
    "training.train": ("train",),
}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that writing a report needs no torch.
    for module, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
