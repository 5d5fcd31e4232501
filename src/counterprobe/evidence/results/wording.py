"""Words that the cards, the findings and the report share."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pandas as pd

from counterprobe.report import counted, listed, shortened
from counterprobe.runs import StoredRun

ALARMING_SIMILARITY = 0.5

NOT_CAUSES = (
    "These numbers show how this predictor responds when parts of its input are hidden. They are "
    "not causes of the true label, and an input with hidden parts may be unlike the training data."
)
ROUTING = "Router weights describe routing, not contribution."
CONTEXT = (
    "If the text's rows come from an encoder that reads the whole sentence, hiding a word's row "
    "leaves that word in its neighbours' rows, so it can matter more than its score says."
)
ESTIMATED_TIMES = "Where the data give no times, a time is an estimate: progress × duration."
CAVEATS = (NOT_CAUSES, ROUTING, CONTEXT, ESTIMATED_TIMES)
_FILLS = {
    "zero": "zeros",
    "mean": "each feature's mean",
    "donor": "the rows of samples from other clusters, and the values are averaged over them",
}


def value_name(output: str, value: str) -> str:
    name = "centred logit" if value == "centred" else value
    return f"predicted class's {name}" if output == "class" else "intensity"


def are_generated(ids: Iterable[str]) -> bool:
    """Whether the samples are the demo's."""
    return all(re.fullmatch(r"generated-\d+", sample) for sample in ids)


def caveats_for(
    segments: Sequence[Mapping[str, Any]], ids: Iterable[str], recorded: Mapping[str, Any]
) -> list[str]:
    """Those that apply to a card, or to all of a run's."""
    caveats = [NOT_CAUSES]
    is_worded = any(row["words"] and row["modality"] == "text" for row in segments)
    if is_worded and not (recorded["encoded_again"] or are_generated(ids)):
        caveats.append(CONTEXT)
    if any(row["timing"] == "estimated" for row in segments):
        caveats.append(ESTIMATED_TIMES)
    return caveats


def fill_sentence(run: StoredRun) -> str:
    if run.recorded["encoded_again"]:
        return "A hidden word is deleted, or a hidden slice silenced, and the input encoded again."
    fill = run.settings["fill"]
    if run.recorded["obeys_visible"]:
        return f"This predictor ignores hidden rows, so their fill ({fill}) makes no difference."
    return f"Hidden rows were marked as not visible and filled with {_FILLS[fill]} (--fill {fill})."


def asked(run: StoredRun, predictions: pd.DataFrame) -> str:
    """What the predictor does, for a reader from another field."""
    names, tasks = run.recorded["class_names"], []
    if names:
        classes = f"one of {len(names):,} classes"
        if len(names) <= 4 and not all(map(str.isdecimal, names)):
            classes = " or ".join(", ".join(shortened(n, 20) for n in names).rsplit(", ", 1))
        tasks.append(f"to label each as {classes}")
    if "intensity" in run.recorded["outputs"]:
        tasks.append("to give each a number, its intensity")
    text = (
        f"A model was given the {listed(run.recorded['modalities'])} of "
        f"{counted(len(predictions), 'sample')}, {', and '.join(tasks)}."
    )
    if are_generated(predictions.id):
        text += " The data are generated: noise, with the label planted in one short stretch."
    return text
