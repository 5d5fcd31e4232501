"""The names and columns of the study's tables. docs/grounding.md says what each one holds."""

from typing import Any

import numpy as np
import pyarrow as pa

DISTANCES = ("clean_vs_target", "clean_vs_control", "target_vs_control", "control_vs_control")
OVER_FLOOR = "target_vs_control_where_floor_exists"
ATTENTION_SCORES = ("ratio", "kl", "js", "control_ratio", "control_kl", "control_js")
WINDOW = ("first_layer", "last_layer")

Tables = dict[str, pa.Table]
Row = dict[str, Any]

ANSWER_SCORES = pa.schema(
    {
        "sample": pa.int64(),
        "probe": pa.string(),
        "path": pa.string(),
        "first_layer": pa.int64(),
        "last_layer": pa.int64(),
        "variant": pa.string(),
        "draw": pa.int64(),
        "donor": pa.int64(),
        "score": pa.float64(),
        "correct": pa.bool_(),
        # The trial's other labels as JSON, and its number among the sample's trials that have them.
        "at": pa.string(),
        "trial": pa.int64(),
        "edited": pa.bool_(),
        "partner": pa.int64(),
        "donor_cluster": pa.string(),
        # What was written, where it is none of the answers that can be given.
        "unmatched": pa.string(),
    }
)
READOUT_SCORES = pa.schema([*ANSWER_SCORES, ("readout", pa.string()), ("layer", pa.int64())])
"""Also of `place_scores`, whose controls are the trials' places."""
CLEAN_ANSWERS = pa.schema(
    {
        "sample": pa.int64(),
        "kind": pa.string(),
        "answer": pa.string(),
        "generated": pa.string(),
        "score": pa.float64(),
        "correct": pa.bool_(),
        "on_candidates": pa.float64(),
        "unmatched": pa.string(),
    }
)
CHOICE_SCORES = pa.schema(
    [ANSWER_SCORES.field(name) for name in ("sample", "probe", "trial", "variant", "draw")]
    + [("letter", pa.string()), ("choice", pa.string()), ("log_p", pa.float64())]
    + [("right", pa.bool_()), ("picked", pa.bool_())]
)
"""A `choice` is known by the letter that it was published under."""
FIELDS = pa.schema({"sample": pa.int64(), "field": pa.string(), "value": pa.string()})

# A probe's attention tables are named after it, and so are its figures.
RESERVED_NAMES = frozenset(
    """
    samples skipped divergence controls layers means heads layers_by_control
    layers_by_group clean_answers control_cells answer_scores answer_effects readout_scores
    readout_effects answer_effects_by_group readout_effects_by_group accuracies
    accuracy_effects accuracy_effects_by_group
    answered_without_image accuracy trial_digests place_scores choice_scores letters fields
    descriptions description_words annotated_objects absent_objects chair mentions_auroc
    repairs head_effects vgrefine_fit
    """.split()  # noqa: SIM905
)


def rows(sample: int, shape: tuple[int, ...], /, **columns: Any) -> pa.Table:
    """One row per entry of an array of `shape`, to which every column is broadcast."""

    def column(values: Any) -> pa.Array:
        if isinstance(values, pa.Array):
            return values
        if isinstance(values, str):
            return pa.repeat(values, int(np.prod(shape)))
        return pa.array(np.broadcast_to(values, shape).ravel(), from_pandas=True)

    return pa.table({name: column(v) for name, v in ({"sample": sample} | columns).items()})
