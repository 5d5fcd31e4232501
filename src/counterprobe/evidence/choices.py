"""The settings that are one of a few words."""

from typing import Literal

Value = Literal["logit", "margin", "probability"]
Rank = Literal["absolute", "signed"]
Engine = Literal["fast", "plain"]
