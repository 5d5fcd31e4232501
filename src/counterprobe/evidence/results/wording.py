"""Words that the cards, the findings and the report share."""

import re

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


def value_name(output: str, value: str) -> str:
    name = "centred logit" if value == "centred" else value
    return f"predicted class's {name}" if output == "class" else "intensity"


def is_generated(sample_id: str) -> bool:
    """Whether the sample is one of the demo's."""
    return re.fullmatch(r"generated-\d+", sample_id) is not None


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
    generated = " The data are generated: noise, with the label planted in one short stretch."
    return (
        f"A model was given the {listed(run.recorded['modalities'])} of "
        f"{counted(len(predictions), 'sample')}, {', and '.join(tasks)}."
    ) + generated * all(map(is_generated, predictions.id))
