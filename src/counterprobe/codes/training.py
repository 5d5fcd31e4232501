"""The autoencoder's settings, apart from it so that they need no torch."""

import math
from dataclasses import dataclass

from counterprobe.codes.limits import LARGEST_VOCABULARY, require_levels, require_within
from counterprobe.errors import InputError

_SWEPT_LEVELS = (13, 11, 7, 5, 3, 2)


@dataclass(frozen=True)
class Training:
    """How `fit_tokenizer` builds and fits the autoencoder."""

    levels: tuple[int, ...] = (2,) * 12
    """The levels of each dimension. The vocabulary is their product."""
    hidden: int = 256
    steps: int = 1500
    batch_rows: int = 512
    learning_rate: float = 3e-3
    standardise: bool = True
    """Centre the embeddings and bring them to unit variance with one common factor."""
    starts: int = 1
    """Fit this many times, and keep the fit that rebuilds the training rows best."""

    def __post_init__(self) -> None:
        require_levels(self.levels)
        require_within("hidden", self.hidden, 1, 1 << 14)
        require_within("steps", self.steps, 1, 10_000_000)
        require_within("batch_rows", self.batch_rows, 1, 1 << 18)
        require_within("starts", self.starts, 1, 100)
        if not 0 < self.learning_rate < math.inf:
            raise InputError(f"learning_rate must be above 0, not {self.learning_rate}.")


def levels_for(vocabulary: int) -> tuple[int, ...]:
    """A vocabulary's prime factors as levels: 4,096 is twelve 2s, and 4,375 is 7,5,5,5,5."""
    require_within("A vocabulary in sweep", vocabulary, 2, LARGEST_VOCABULARY)
    levels, rest = [], vocabulary
    for level in _SWEPT_LEVELS:
        while rest % level == 0:
            levels.append(level)
            rest //= level
    if rest > 1:
        raise InputError(
            f"A vocabulary in sweep must be a product of levels up to {_SWEPT_LEVELS[0]}, and "
            f"{vocabulary} is not. Use sizes such as 256, 1000 or 4096."
        )
    return tuple(levels)
