"""Contrasts between a target and its matched controls, and reproducible random streams."""

from counterprobe.stats.contrasts import Contrast, Verdict, contrast
from counterprobe.stats.seeds import random_stream

__all__ = ["Contrast", "Verdict", "contrast", "random_stream"]
