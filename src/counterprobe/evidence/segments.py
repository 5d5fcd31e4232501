"""The top-ranked bins, and the stretches that they form."""

from dataclasses import dataclass

import numpy as np

from counterprobe.arrays import Bools, Floats, Integers
from counterprobe.evidence.cells import Cells
from counterprobe.evidence.choices import Rank

TOP_PERCENT = 10


@dataclass(frozen=True)
class Segment:
    """Neighbouring top bins of one modality, from `first` to `last` inclusive."""

    modality: str
    first: int
    last: int
    peak: int
    score: float
    """The sum of its bins' scores, positive where it supports the prediction."""

    @property
    def direction(self) -> str:
        return "supporting" if self.score > 0 else "opposing" if self.score < 0 else "neutral"


def ranked(scores: Floats, seen: Integers, rank: Rank) -> Integers:
    """The cells `seen`, best first, with ties by position."""
    merit = np.abs(scores[seen]) if rank == "absolute" else scores[seen]
    return seen[np.argsort(-merit, kind="stable")]


def top_cells(scores: Floats, cells: Cells, rank: Rank, percent: int = TOP_PERCENT) -> Bools:
    """The top `percent` of each modality's visible bins, rounded up."""
    chosen = np.zeros_like(cells.visible)
    for seen in cells.seen.values():
        # In whole numbers, since 0.1 × 30 rounds up to 4.
        chosen[ranked(scores, seen, rank)[: -(-len(seen) * percent // 100)]] = True
    return chosen & (scores > 0) if rank == "signed" else chosen


def runs_of(chosen: Bools) -> Integers:
    """Runs × 2: the start of each stretch of true values, and the place after its end."""
    return np.flatnonzero(np.diff(chosen, prepend=False, append=False)).reshape(-1, 2)


def find_segments(scores: Floats, cells: Cells, rank: Rank) -> list[Segment]:
    """Each modality's segments, strongest first."""
    chosen = top_cells(scores, cells, rank)
    segments = []
    for name, part in cells.slices.items():
        own = scores[part]
        found = [
            Segment(name, a, b - 1, a + int(np.abs(own[a:b]).argmax()), float(own[a:b].sum()))
            for a, b in runs_of(chosen[part]).tolist()
        ]
        segments += sorted(found, key=lambda segment: -abs(segment.score))
    return segments
