"""Deleting and keeping the top evidence, beside random spans of the same shape."""

from dataclasses import dataclass

import numpy as np

from counterprobe.arrays import Bools, Floats
from counterprobe.errors import InputError
from counterprobe.evidence.cells import Cells, Drops
from counterprobe.evidence.choices import Rank
from counterprobe.evidence.limits import MOST_CONTROLS
from counterprobe.evidence.segments import TOP_PERCENT, runs_of, top_cells

PERCENTS = (10, 20, 30, 40, 50, 60, 70)
MEASURES = ("comprehensiveness", "sufficiency", "deletion_auc")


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


def require_controls(controls: int) -> None:
    if not 1 <= controls <= MOST_CONTROLS:
        raise InputError(f"controls must be from 1 to {MOST_CONTROLS:,}, not {controls:,}.")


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
