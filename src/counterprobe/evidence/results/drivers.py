"""The view across samples: for each class, the words and the times that drive it.

Any part of a sample tends to support the class that the whole was given. So a word, or a tenth of
a modality, is held against as many bins of the same sample's other words or tenths.
"""

from string import punctuation

import pandas as pd

from counterprobe.privacy import public
from counterprobe.stats.intervals import mean_interval
from counterprobe.stats.verdicts import ALPHA, FEWEST_CLUSTERS

_MOST_CLASSES = 20
_WORDS = 8
_PANEL = ["predicted", "modality"]
_COLUMNS = "predicted modality word tenth start_s end_s samples mean control effect low high"


def drivers(stretches: pd.DataFrame, predicted: pd.Series, clusters: pd.Series) -> pd.DataFrame:
    """By predicted class and modality: every tenth, and the words that stand out most in all."""
    written = stretches.word.map(public, "ignore").astype("string")
    words = written.str.casefold().str.strip(punctuation + "“”‘’。，")
    stretches = stretches.assign(word=words.where(words != "", written))
    classes, found = predicted.value_counts().index[:_MOST_CLASSES], []
    for kind in ("tenth", "word"):
        rows = _with_controls(stretches.dropna(subset=kind))
        rows["cluster"] = rows["sample"].map(clusters)
        rows["predicted"] = pd.Categorical(
            rows["sample"].map(predicted[predicted.isin(classes)]), classes
        )
        # Corrected for all that might have been picked, so that luck does not show.
        counts = rows.groupby([*_PANEL, kind], observed=True).cluster.nunique()
        alpha = ALPHA / max((counts >= FEWEST_CLUSTERS).sum(), 1)
        in_order = rows.sort_values("predicted", kind="stable")
        for _, panel in in_order.groupby(_PANEL, observed=True, sort=False):
            totals = panel.groupby(kind).effect.sum()
            chosen = totals if kind == "tenth" else totals[totals > 0].nlargest(_WORDS)
            found += [_row(panel[panel[kind] == value], alpha) for value in chosen.index]
    # Before pandas 3, the type `str` would turn a missing word into the word "nan".
    types = {"word": "string", "tenth": "Int64"}
    return pd.DataFrame(found, columns=_COLUMNS.split()).astype(types)


def _with_controls(rows: pd.DataFrame) -> pd.DataFrame:
    own = rows[["score", "bins"]]
    others = rows.groupby(["sample", "modality"])[list(own)].transform("sum") - own
    control = (rows.bins * others.score / others.bins).fillna(0)
    return rows.assign(control=control, effect=rows.score - control)


def _row(rows: pd.DataFrame, alpha: float) -> dict[str, object]:
    row = dict(rows[[*_PANEL, "word", "tenth"]].iloc[0])
    row |= dict(rows[["start_s", "end_s", "control", "effect"]].mean())
    row |= {"samples": rows["sample"].nunique(), "mean": rows.score.mean()}
    if rows.cluster.nunique() >= FEWEST_CLUSTERS:
        _, row["low"], row["high"] = mean_interval(rows.effect, rows.cluster, alpha)
    return row
