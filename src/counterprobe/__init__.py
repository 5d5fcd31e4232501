"""Find out what a model really uses, and whether the finding survives its control."""

import importlib
from typing import TYPE_CHECKING, Any

from counterprobe.errors import InputError, RunError

if TYPE_CHECKING:
    from counterprobe.api import Run, compare, run

__version__ = "0.1.0"
__all__ = ["InputError", "Run", "RunError", "compare", "run"]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that the command line starts at once.
    if name in ("Run", "compare", "run"):
        return getattr(importlib.import_module("counterprobe.api"), name)
    if name in ("stats", "grounding", "codes", "evidence"):
        return importlib.import_module(f"counterprobe.{name}")
    raise AttributeError(f"module 'counterprobe' has no attribute {name!r}")
