"""Several runs of one study in one report. See docs/compare.md."""

from counterprobe.comparisons.scores import Origin, Scores, identities

__all__ = ["Origin", "Scores", "identities"]
