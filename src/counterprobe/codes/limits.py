"""The stated limits, each with its refusal."""

import math
from collections.abc import Sequence

from counterprobe.errors import InputError

# A code and a k-mer must fit in one 64-bit sorting key.
LARGEST_VOCABULARY = 1 << 24
MOST_KMERS = 1 << 32
MOST_LETTERS = 50_000_000
MOST_LEVELS = 256
MOST_FOLDS = 20
MOST_TWINS = 20
MOST_SHUFFLES = 9_999
MOST_LABEL_CLASSES = 64
# A compressed array cannot be mapped, so it has to fit in memory.
LARGEST_UNPACKED = 1 << 33


def require_within(name: str, value: int, least: int, most: int) -> None:
    if not least <= value <= most:
        raise InputError(f"{name} must be from {least} to the limit of {most:,}, not {value}.")


def require_levels(levels: Sequence[int]) -> None:
    if not levels or not all(2 <= level <= MOST_LEVELS for level in levels):
        raise InputError(
            f"levels needs a number from 2 to {MOST_LEVELS} for each dimension, as in 7,5,5,5,5, "
            f"not {','.join(map(str, levels))!r}."
        )
    if math.prod(levels) > LARGEST_VOCABULARY:
        raise InputError(
            f"These {len(levels)} levels give a vocabulary past the limit of "
            f"{LARGEST_VOCABULARY:,} codes. Use fewer dimensions or fewer levels."
        )
