"""The columns of the per-sample tables. docs/evidence.md says what they mean."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from scipy.cluster.hierarchy import DisjointSet

PERCENTS = (10, 20, 30, 40, 50, 60, 70)
MEASURES = ("comprehensiveness", "sufficiency", "deletion_auc")
RELIANCE = "reliance"
"""The stage that mixes samples with their donors."""
GROUPS = "groups"
"""The same within each group of `by`."""
CURVE = tuple(f"drop_{percent}" for percent in PERCENTS)

_COLUMNS = {
    "predictions": "id video split predicted predicted_name confidence label label_name intensity "
    "true_intensity dominant transcript notes card group",
    "coalitions": "visible predicted intensity",
    "shapley": "output modality value share present residual",
    "interactions": "output first second value",
    "local": "output modality bin width delta",
    "bins": "modality bin first_row last_row progress_start progress_end start_s end_s timing",
    "segments": "output modality rank first_bin last_bin peak_bin score direction first_row "
    "last_row start_s end_s peak_s timing words first_char last_char frame",
    "faithfulness": f"method output draw {' '.join(MEASURES + CURVE)}",
    "stability": "output first_width second_width spearman floor",
    "untrained": "draw similarity",
    "known_spans": "modality predictor hit chance",
    "span_bins": "modality bin inside top",
    "stretches": "modality word tenth bins start_s end_s score",
    "router": "modality exposure",
    "utility": "modality bin utility",
    "experts": "bin expert weight",
    "errors": "predicted label modality value share",
    "words": "output word first_bin last_bin first_char last_char score marked",
}
SWAPS = {
    "donors": ["modality", "donor", "score", "correct"],
    "additive": ["score", "additive_score", "correct", "additive_correct"],
}
_TEXT = (
    "id video split predicted_name label_name dominant transcript notes card visible output "
    "modality first second timing direction words frame method predictor expert word group"
)
_WHOLE = (
    "sample predicted label bin bins width first_row last_row rank first_bin last_bin peak_bin "
    "first_char last_char draw first_width second_width donor tenth"
)
_TYPES = dict.fromkeys(_TEXT.split(), pa.string()) | dict.fromkeys(_WHOLE.split(), pa.int64())
_TYPES |= dict.fromkeys(("present", "marked", "inside", "correct", "additive_correct"), pa.bool_())


def explanation_columns(class_names: Sequence[str] = ()) -> dict[str, list[str]]:
    chances = [f"probability_{name}" for name in class_names]
    columns = {table: names.split() for table, names in _COLUMNS.items()}
    return columns | {"predictions": columns["predictions"] + chances}


def first_output(rows: pd.DataFrame) -> pd.DataFrame:
    """The rows on the class, or on the intensity where there is no class."""
    return rows[rows.output == rows.output.iloc[0]]


def misclassified(predictions: pd.DataFrame) -> pd.Series:
    return predictions.label.notna() & (predictions.label != predictions.predicted)


def scored_by(predictions: pd.DataFrame) -> tuple[str, pd.Series]:
    """The output that is held against the labels, and which samples have such a label."""
    classes = predictions.label.notna()
    if classes.any():
        return "class", classes
    return "intensity", predictions.intensity.notna() & predictions.true_intensity.notna()


def clusters_of(stated: pd.Series, copies: Sequence[Sequence[int]] = ()) -> pd.Series:
    """By sample, a name that it shares with the samples of its `stated` cluster and its copies."""
    alone = "sample " + stated.index.to_series().astype(str)
    names = ("video " + stated).where(stated != "", alone)
    groups = DisjointSet([*names, *stated.index, *(n for pair in copies for n in pair)])
    for first, second in (*names.items(), *copies):
        groups.merge(first, second)
    return names.groupby([str(groups[sample]) for sample in stated.index]).transform("first")


class SampleTables:
    """One sample's rows. Every table is there even when empty, and always with the same types."""

    def __init__(self, sample: int, columns: Mapping[str, Sequence[str]]) -> None:
        self._sample = sample
        self._names = {table: ["sample", *names] for table, names in columns.items()}
        self._values: dict[tuple[str, str], list[Any]] = defaultdict(list)

    def add(self, table: str, /, **columns: Any) -> None:
        """Add rows. The columns are broadcast against one another, and absent ones are null."""
        given: dict[str, Any] = dict.fromkeys(self._names[table]) | columns
        given["sample"] = self._sample
        for name, values in zip(given, np.broadcast_arrays(*given.values()), strict=True):
            self._values[table, name] += values.ravel().tolist()

    def arrow(self) -> dict[str, pa.Table]:
        return {
            table: pa.table({name: self._column(table, name) for name in names})
            for table, names in self._names.items()
        }

    def _column(self, table: str, name: str) -> pa.Array:
        values = self._values[table, name]
        if name in _TEXT.split():
            # A file name can hold bytes that are not Unicode, which Arrow refuses.
            values = [text and text.encode(errors="replace") for text in values]
        return pa.array(values, _TYPES.get(name, pa.float64()))
