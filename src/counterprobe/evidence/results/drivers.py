"""The view across samples: for each class, the words and the times that drive it."""

from string import punctuation

import pandas as pd

from counterprobe.evidence.results.tester import Tester
from counterprobe.evidence.tables import first_output
from counterprobe.privacy import public
from counterprobe.stats.intervals import mean_interval
from counterprobe.stats.verdicts import ALPHA, FEWEST_CLUSTERS

MOST_CLASSES = 20
_WORDS = 8
_COLUMNS = "predicted modality word tenth start_s end_s samples mean low high"


def drivers(
    stretches: pd.DataFrame, predictions: pd.DataFrame, shapley: pd.DataFrame, tester: Tester
) -> pd.DataFrame:
    """By predicted class and modality: every tenth, and the words with the most support in all."""
    predicted = predictions.set_index("sample").predicted_name
    if predicted.isna().all():
        totals = first_output(shapley).groupby("sample").value.sum()
        predicted = (totals < 0).map({True: "a lower intensity", False: "a higher intensity"})
    spoken = stretches.word.map(public, "ignore").astype("string")
    words = spoken.str.casefold().str.strip(punctuation + "“”‘’。，")
    rows = stretches.assign(
        predicted=stretches["sample"].map(predicted),
        word=words.where(words != "", spoken),
        cluster=stretches["sample"].map(tester.clusters),
    )
    found = []
    for name in predicted.value_counts().index[:MOST_CLASSES]:
        for modality, own in rows[rows.predicted == name].groupby("modality", sort=False):
            for key in ("tenth", "word"):
                totals = own.groupby(key).score.sum()
                chosen = totals if key == "tenth" else totals[totals > 0].nlargest(_WORDS)
                # Corrected for all that might have been picked, so that luck does not show.
                tested = (own.groupby(key).cluster.nunique() >= FEWEST_CLUSTERS).sum()
                labels = {"predicted": name, "modality": modality}
                found += [
                    labels | {key: value} | _mean(own[own[key] == value], ALPHA / max(tested, 1))
                    for value in chosen.index
                ]
    # Before pandas 3, the type `str` would turn a missing word into the word "nan".
    types = {"word": "string", "tenth": "Int64"}
    return pd.DataFrame(found, columns=_COLUMNS.split()).astype(types)


def _mean(rows: pd.DataFrame, alpha: float) -> dict[str, float]:
    found = dict(rows[["start_s", "end_s"]].mean())
    found |= {"samples": rows["sample"].nunique(), "mean": rows.score.mean()}
    if rows.cluster.nunique() >= FEWEST_CLUSTERS:
        _, found["low"], found["high"] = mean_interval(rows.score, rows.cluster, alpha)
    return found
