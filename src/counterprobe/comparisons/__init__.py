"""Several runs of one study in one report. See docs/compare.md."""

from counterprobe.comparisons.scores import Scores, identities

__all__ = ["Scores", "identities"]
