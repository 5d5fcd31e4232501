"""What a run stores: its stages, their tables, and the sets of codes that they are about."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import pandas as pd
from scipy.special import entr

from counterprobe.arrays import Integers

Frames = dict[str, pd.DataFrame]
"""Tables by name."""

FOLDS = "folds"
SWEEP = "sweep"
UNTRAINED = "twin-{}"
LETTER = ""
"""Stands for the input's own letters where a label's name could stand."""
QUANTISERS = {"fsq": "FSQ", "kmeans": "k-means"}
ONE_SIDED = (
    "The label “{}” is on only one side of the split, so it cannot be scored. Label records of "
    "more groups, or use --folds 4."
)
STUCK = (
    "Even the best FSQ fit{} rebuilds many rows almost exactly and others badly, so the codes may "
    "know less than the embeddings do. Try more levels, more steps or more starts."
)


def joined(parts: Iterable[Mapping[str, pd.DataFrame]]) -> Frames:
    """Each table's pieces, one below the other."""
    pieces = defaultdict(list)
    for part in parts:
        for name, frame in part.items():
            pieces[name].append(frame)
    return {name: pd.concat(own, ignore_index=True) for name, own in pieces.items()}


def entropy(counts: Integers) -> float:
    """In bits."""
    return float(entr(counts / counts.sum()).sum() / math.log(2))


@dataclass(frozen=True)
class Candidate:
    """One of the sets of codes that a run judges: a layer and a quantiser, or some codebooks."""

    layer: int | None = None
    quantiser: str | None = None
    first_codebook: int | None = None
    last_codebook: int | None = None
    """Codebooks are counted from 1."""

    @property
    def codebooks(self) -> slice:
        """Its columns in rows × codebooks."""
        return slice((self.first_codebook or 1) - 1, self.last_codebook)

    @property
    def name(self) -> str:
        first, last = self.first_codebook, self.last_codebook
        if first is not None:
            return f"codebook {first}" if first == last else f"codebooks {first}–{last}"
        quantiser = QUANTISERS[self.quantiser or "fsq"]
        return quantiser if self.layer is None else f"layer {self.layer} with {quantiser}"


def codebook_candidates(codes: Integers) -> list[Candidate]:
    """Of rows × codebooks: each codebook alone, and then each prefix of them."""
    count = codes.shape[1]
    alone = [(number, number) for number in range(1, count + 1)]
    prefixes = [(1, last) for last in range(2, count + 1)]
    return [Candidate(first_codebook=first, last_codebook=last) for first, last in alone + prefixes]


def candidates_in(facts: Mapping[str, Any]) -> list[Candidate]:
    return [Candidate(**stored) for stored in facts["candidates"]]
