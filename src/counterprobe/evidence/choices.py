"""The words that a setting may be. The command line reads this, so it imports nothing heavy."""

from typing import Literal

Value = Literal["logit", "margin", "probability"]
Rank = Literal["absolute", "signed"]
Engine = Literal["fast", "plain"]
Model = Literal["early-concat", "mofe"]

TOKENIZER = "google-bert/bert-base-uncased"
