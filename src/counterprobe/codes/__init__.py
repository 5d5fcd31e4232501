"""Is a discrete tokenizer a vocabulary or a hash? See docs/codes.md."""

import importlib
from typing import TYPE_CHECKING, Any

from counterprobe.codes.arrays import held_out, transfer
from counterprobe.codes.sequences import Sequences, read_sequences
from counterprobe.codes.study import Codes
from counterprobe.codes.training import Training

if TYPE_CHECKING:
    from counterprobe.codes.encoder import embed
    from counterprobe.codes.fsq import Tokenizer, fit_tokenizer

__all__ = [
    "Codes",
    "Sequences",
    "Tokenizer",
    "Training",
    "embed",
    "fit_tokenizer",
    "held_out",
    "read_sequences",
    "transfer",
]

_NEED_TORCH = {"embed": "encoder", "Tokenizer": "fsq", "fit_tokenizer": "fsq"}


def __getattr__(name: str) -> Any:
    if name in _NEED_TORCH:
        return getattr(importlib.import_module(f"{__name__}.{_NEED_TORCH[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
