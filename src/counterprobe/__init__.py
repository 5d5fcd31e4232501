"""Find out what a model really uses, and whether the finding survives its control."""

__version__ = "0.1.0"
