"""The top-ranked bins, and whether the predictor needs them more than random ones.

Comprehensiveness and sufficiency are those of DeYoung et al. 2020.
"""

from dataclasses import dataclass

import numpy as np

from counterprobe.arrays import Bools, Floats, Integers
from counterprobe.evidence.method.occlusion import Cells, Drops
from counterprobe.evidence.settings import Rank
from counterprobe.evidence.tables import PERCENTS

TOP_PERCENT = 10


@dataclass(frozen=True)
class Segment:
    """Neighbouring top bins of one modality, from `first` to `last` inclusive."""

    modality: str
    first: int
    last: int
    peak: int
    score: float
    """What the prediction loses when the segment is hidden, so positive for support."""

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
    """Runs × 2: the start of each stretch of true values, and the index after its end."""
    return np.flatnonzero(np.diff(chosen, prepend=False, append=False)).reshape(-1, 2)


def find_segments(drops: Drops, cells: Cells, scores: Floats, rank: Rank) -> list[Segment]:
    """Each modality's segments, strongest first. `drops` returns one number per mask."""
    chosen = top_cells(scores, cells, rank)
    places = [
        (name, start, stop)
        for name, part in cells.slices.items()
        for start, stop in runs_of(chosen[part]).tolist()
    ]
    parts = [cells.slices[name].start + np.arange(start, stop) for name, start, stop in places]
    found = [
        Segment(name, start, stop - 1, start + int(np.abs(scores[part]).argmax()), fall)
        for (name, start, stop), part, fall in zip(
            places, parts, drops(cells.without(parts)).tolist(), strict=True
        )
    ]
    return sorted(found, key=lambda one: (list(cells.slices).index(one.modality), -abs(one.score)))


@dataclass(frozen=True, eq=False)
class Faithfulness:
    """Row 0 is the ranking under test, and each further row a draw of matched random spans."""

    curve: Floats
    """The drop in value with 10, 20, … 70 % of the bins deleted."""
    sufficiency: Floats
    """The drop with only the top 10 % kept. Smaller is better."""

    @property
    def comprehensiveness(self) -> Floats:
        """The drop with the top 10 % deleted."""
        return self.curve[:, PERCENTS.index(TOP_PERCENT)]

    @property
    def deletion_auc(self) -> Floats:
        """The mean drop from 0 to 70 % deleted, by trapezoid."""
        from_zero = np.pad(self.curve, ((0, 0), (1, 0)))
        return np.asarray(np.trapezoid(from_zero, (0, *PERCENTS), axis=1)) / PERCENTS[-1]


def matched_spans(chosen: Bools, cells: Cells, draws: int, rng: np.random.Generator) -> Bools:
    """Draws × cells: in each modality, the chosen stretches moved to random visible places.

    Every arrangement in which they do not touch is equally likely, the chosen one included. A
    ranking that knows nothing is therefore just one more draw, which makes the test exact.
    """
    masks = np.zeros((draws, len(chosen)), dtype=bool)
    draw = np.arange(draws)[:, None]
    for seen in cells.seen.values():
        lengths = np.diff(runs_of(chosen[seen]))[:, 0]
        gaps = len(seen) - lengths.sum() + 1
        slots = np.sort(rng.random((draws, gaps)).argsort(axis=1)[:, : len(lengths)], axis=1)
        shuffled = rng.permuted(np.tile(lengths, (draws, 1)), axis=1)
        ends = slots + shuffled.cumsum(axis=1)
        steps = np.zeros((draws, len(seen) + 1), dtype=int)
        steps[draw, ends - shuffled], steps[draw, ends] = 1, -1
        masks[:, seen] = steps.cumsum(axis=1)[:, :-1] > 0
    return masks


def deletion_tests(
    drops: Drops, cells: Cells, scores: Floats, rank: Rank, draws: int, rng: np.random.Generator
) -> Faithfulness:
    """Test the ranking by `scores`. `drops` returns one number per mask."""
    tops = [top_cells(scores, cells, rank, percent) for percent in PERCENTS]
    spans = np.array([[top, *matched_spans(top, cells, draws, rng)] for top in tops])
    masks = np.concatenate([cells.visible & ~spans, spans[PERCENTS.index(TOP_PERCENT)][None]])
    found = drops(masks.reshape(-1, len(scores))).reshape(len(masks), -1)
    return Faithfulness(found[:-1].T, found[-1])
