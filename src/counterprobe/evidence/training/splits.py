"""Which samples a predictor learns from, stops on, and is scored on."""

import numpy as np
from sklearn.model_selection import GroupShuffleSplit

from counterprobe.errors import InputError
from counterprobe.evidence.data.layouts import split_name
from counterprobe.evidence.data.samples import Dataset, Sample
from counterprobe.stats import random_stream

_HELD_OUT = 0.1


def split_for_training(
    data: Dataset, train_split: str, seed: int
) -> tuple[dict[str, list[Sample]], list[str]]:
    """The usable samples as `train`, `valid` and any further splits, and notes on the choice."""
    notes, parts = [], dict[str, list[Sample]]()
    unusable = {"have no label": list[str](), "have no observed row": list[str]()}
    for sample in data.samples:
        if sample.label is None and sample.intensity is None:
            unusable["have no label"].append(sample.id)
        elif sample.is_empty:
            unusable["have no observed row"].append(sample.id)
        else:
            parts.setdefault(sample.split_for_training, []).append(sample)
    if not parts:
        raise InputError(
            f"{data.path} has no labelled sample with data. Add classification_labels, "
            "regression_labels or both."
        )
    notes += [
        f"{len(ids):,} samples {fault} and were left out, such as {ids[0]!r}."
        for fault, ids in unusable.items()
        if ids
    ]
    if (chosen := split_name(train_split)) not in parts:
        raise InputError(
            f"{data.path} has no labelled split {train_split!r}. Choose one of "
            f"{', '.join(parts)} with --train-split."
        )
    train = parts.pop(chosen)
    parts.pop("train", None)
    if "valid" in parts:
        valid = parts.pop("valid")
    else:
        groups = [sample.video or f"#{index}" for index, sample in enumerate(train)]
        if len(set(groups)) < 2:
            raise InputError(f"{data.path} has too few videos to hold one out. Add a valid split.")
        state = int(random_stream(seed, "held out").integers(1 << 31))
        splitter = GroupShuffleSplit(1, test_size=_HELD_OUT, random_state=state)
        pieces = next(splitter.split(np.zeros(len(train)), groups=groups))
        train, valid = ([train[index] for index in piece] for piece in pieces)
        notes.append(f"{len(valid):,} samples of {chosen} were held out as the valid split.")
    for name in data.dimensions:
        if not any(sample.streams[name].observed.any() for sample in train):
            raise InputError(
                f"{data.path}: no sample of the split {chosen} has {name}. Leave it out with "
                "--modalities, or choose another --train-split."
            )
    return {"train": train, "valid": valid} | parts, notes
