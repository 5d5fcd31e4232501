"""What a run stores: its stages, their tables, and the sets of codes that they are about."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import pandas as pd

Frames = dict[str, pd.DataFrame]
"""Tables by name."""

FOLDS = "folds"
SWEEP = "sweep"
LETTER = ""
"""Stands for the input's own letters where a label's name could stand."""
ENDING = "_ending"
"""Ends the name of a frame about the k-mer that ends at a row, not the one that starts there."""
QUANTISERS = {"fsq": "FSQ", "kmeans": "k-means"}
ONE_SIDED = (
    "The label “{}” is on only one side of the split, so it cannot be scored. Label records of "
    "more groups, or use --folds 4."
)
STUCK = (
    "Even the best FSQ fit{} rebuilds many rows almost exactly and others badly, so the codes may "
    "know less than the embeddings do. Try more levels, more steps or more starts."
)


def untrained_stage(draw: int) -> str:
    return f"twin-{draw}"


def joined(parts: Iterable[Mapping[str, pd.DataFrame]]) -> Frames:
    """Each table's pieces, one below the other."""
    pieces: dict[str, list[pd.DataFrame]] = {}
    for part in parts:
        for name, frame in part.items():
            pieces.setdefault(name, []).append(frame)
    return {
        name: pd.concat(own, ignore_index=True) if len(own) > 1 else own[0].reset_index(drop=True)
        for name, own in pieces.items()
    }


def facing(frames: Frames, backwards: bool) -> Frames:
    """The frames under their plain names, for one direction of the k-mer."""
    turned = {n.removesuffix(ENDING): own for n, own in frames.items() if n.endswith(ENDING)}
    return frames | turned if backwards else frames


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


def codebook_candidates(count: int) -> list[Candidate]:
    """Each codebook alone, and then each prefix of them."""
    alone = [(number, number) for number in range(1, count + 1)]
    prefixes = [(1, last) for last in range(2, count + 1)]
    return [Candidate(first_codebook=first, last_codebook=last) for first, last in alone + prefixes]


def candidates_in(facts: Mapping[str, Any]) -> list[Candidate]:
    return [Candidate(**stored) for stored in facts["candidates"]]
