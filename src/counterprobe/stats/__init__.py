"""Contrasts between a target and its matched controls, and reproducible random streams."""

from counterprobe.stats.contrasts import contrast
from counterprobe.stats.seeds import random_stream
from counterprobe.stats.verdicts import FEWEST_CLUSTERS, Contrast, Verdict

__all__ = ["FEWEST_CLUSTERS", "Contrast", "Verdict", "contrast", "random_stream"]
