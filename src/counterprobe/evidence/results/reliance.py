"""Does the predictor need each modality, and is its fusion more than a sum?"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from counterprobe.evidence.method.metrics import by_subset
from counterprobe.evidence.results.findings import untestable, worded
from counterprobe.evidence.results.tester import Compared, Tester
from counterprobe.evidence.tables import scored_by
from counterprobe.report import amount, number, stated
from counterprobe.runs import Finding
from counterprobe.stats.intervals import accuracy_interval, mean_interval
from counterprobe.stats.verdicts import FEWEST_CLUSTERS, columns_of

_NEEDS = {
    "above": "The predictor needs {0}: it does worse with another sample's.",
    "below": "The predictor is misled by {0}: it does better with another sample's.",
    "negligible": "The predictor does not need {0}: it does about as well with another sample's.",
    "unclear": "The predictor is not shown to need {0}.",
}
_FUSION = {
    "above": "The fusion is more than a sum: interactions between the modalities help.",
    "below": "Interactions between the modalities do harm: a plain sum of them does better.",
    "negligible": "The fusion is no more than a sum: a plain sum does about as well.",
    "unclear": "The fusion is not shown to be more than a sum of the modalities.",
}
_FIGURES = ("effect", "low", "high", "p", "verdict")
_SUBSETS = "visible samples accuracy low high mae mae_low mae_high"

Row = dict[str, Any]


@dataclass(frozen=True, eq=False)
class Reliance:
    """The findings on some labelled samples.

    For classes the log-probability shows an effect soonest, so it is what is tested. But an effect
    is negligible by the accuracy, and then that is the finding.
    """

    tester: Tester
    truth: pd.Series
    """By sample, its class or else its true intensity. Memorised samples are left out."""
    classes: bool
    margin: float

    @classmethod
    def of(
        cls, predictions: pd.DataFrame, tester: Tester, margin: float, memorised: Sequence[int]
    ) -> "Reliance":
        output, labelled = scored_by(predictions)
        rows = predictions[labelled & ~predictions["sample"].isin(memorised)].set_index("sample")
        truth = rows.label if output == "class" else rows.true_intensity
        return cls(tester, truth, output == "class", margin)

    def findings(
        self, swapped: Mapping[str, pd.DataFrame], modalities: Sequence[str], donors: int
    ) -> tuple[dict[str, Finding], pd.DataFrame]:
        """`needs_MODALITY`, the clearest need first, then `cross_modal`; and their table."""
        needs = [self.needs(swapped["donors"], name, len(modalities)) for name in modalities]
        fusion = [self.cross_modal(swapped["additive"], donors)] if len(modalities) > 1 else []
        ranked = sorted(
            needs, key=lambda pair: (pair[0].verdict != "above", -pair[1]["score_effect"])
        )
        findings = {row["finding"]: found for found, row in ranked + fusion}
        return findings, pd.DataFrame(row for _, row in needs + fusion)

    def needs(self, donors: pd.DataFrame, name: str, tests: int) -> tuple[Finding, Row]:
        """As one of so many `tests` that are corrected together."""
        rows = self.tester.with_donors(donors[donors.modality == name])
        score = accuracy = None
        if len(rows) and self.truth.nunique() > 1:
            score = self.tester.compare_donors(rows, "score", tests, **self._bounds(self.margin))
            if self.classes:
                accuracy = self.tester.compare_donors(rows, "correct", tests, margin=self.margin)
        sides = f"its own {name}", "another's"
        found, row = self._judged(score, accuracy, worded(_NEEDS, name), *sides)
        return replace(found, good="above"), {"finding": f"needs_{name}", "modality": name} | row

    def cross_modal(self, rows: pd.DataFrame, donors: int) -> tuple[Finding, Row]:
        def compare(column: str, **bounds: Any) -> Compared:
            own, summed = (rows[[f"{side}{column}"]].to_numpy(float) for side in ("", "additive_"))
            # As a difference, so that the spread of the scores themselves does not count as noise.
            nothing = np.zeros_like(own)[:, None]
            found = self.tester.compare(pd.Index(rows["sample"]), own - summed, nothing, **bounds)
            return Compared(found.result, own.mean(axis=0), summed.mean(axis=0))

        # A sum that is fitted on a few samples keeps the rest of each interaction.
        margin, score, accuracy = self.margin * (donors / (donors + 1)) ** 2, None, None
        if len(rows) and self.truth.nunique() > 1:
            score = compare("score", **self._bounds(margin))
            accuracy = compare("correct", margin=margin) if self.classes else None
        sides = "the predictor itself", "the nearest sum of one term for each modality"
        found, row = self._judged(score, accuracy, _FUSION, *sides)
        return found, {"finding": "cross_modal", "modality": None} | row

    def _bounds(self, margin: float) -> dict[str, float]:
        """An error is negligible within the same share of a constant guess's."""
        spread = (self.truth - self.truth.median()).abs().mean()
        return {} if self.classes else {"margin": margin * spread, "largest": spread}

    def _judged(
        self,
        score: Compared | None,
        accuracy: Compared | None,
        claims: dict[str, str],
        own: str,
        other: str,
    ) -> tuple[Finding, Row]:
        row: Row = dict.fromkeys(("accuracy", "control_accuracy", "score", "control_score"), np.nan)
        if score is None:
            found, detail = self._untestable(), ""
        else:
            found = score.finding(unit="nats" if self.classes else "")
            row |= {"score": score.target[0], "control_score": score.control[0]}
            detail = (
                f"The mean absolute error is {number(-row['score'])} with {own}, and "
                f"{number(-row['control_score'])} with {other}."
            )
        row |= {f"score_{name}": getattr(found, name) for name in _FIGURES}
        if accuracy is not None:
            row |= {"accuracy": accuracy.target[0], "control_accuracy": accuracy.control[0]}
            row |= {f"accuracy_{k}": values[0] for k, values in columns_of(accuracy.result).items()}
            detail = (
                f"The accuracy is {amount(row['accuracy'], '%')} with {own}, and "
                f"{amount(row['control_accuracy'], '%')} with {other}."
            )
            right = accuracy.finding(unit="points")
            if right.verdict == "negligible" or (found.untested and right.verdict == "unclear"):
                found = right
            else:
                if found.more and right.more:
                    found = replace(found, more=min(found.more, right.more))
                detail += (
                    f" The true class's log-probability, which is what is tested, is "
                    f"{number(row['score'])} against {number(row['control_score'])}."
                )
        row |= {name: getattr(found, name) for name in (*_FIGURES, "unit", "untested")}
        return stated(replace(found, target=own, control=other), claims, detail), row

    def _untestable(self) -> Finding:
        clusters = self.tester.clusters[self.truth.index].nunique()
        if not clusters:
            return untestable(clusters, "the predictor was trained on every one of these samples")
        if clusters < FEWEST_CLUSTERS:
            return untestable(clusters)
        if self.truth.nunique() == 1:
            return untestable(clusters, "every sample has the same label")
        return untestable(clusters, "no sample has a usable result with its donors")


def subsets(coalitions: pd.DataFrame, tester: Tester) -> pd.DataFrame:
    """The accuracy and the mean absolute error with each subset visible, fullest first."""
    found = []
    for visible, rows in by_subset(coalitions).items():
        correct = (rows.predicted == rows.label).astype(float).where(rows.label.notna())
        errors = (rows.intensity - rows.true_intensity).abs()
        clusters = rows["sample"].map(tester.clusters)
        accuracy, error = accuracy_interval(correct, clusters), mean_interval(errors, clusters)
        found.append(
            [visible, max(correct.count(), errors.count()), *accuracy, *np.maximum(error, 0)]
        )
    return pd.DataFrame(found, columns=_SUBSETS.split())


def baseline_warnings(table: pd.DataFrame, predictions: pd.DataFrame, tester: Tester) -> list[str]:
    """Whether the predictor, with everything visible, beats a constant guess."""
    output, labelled = scored_by(predictions)
    rows, whole = predictions[labelled], table.iloc[0]
    enough = tester.clusters[rows["sample"]].nunique() >= FEWEST_CLUSTERS
    if output == "class":
        baseline = rows.label.value_counts(normalize=True).max()
        better, shown = whole.accuracy > baseline, whole.low > baseline
        rival = "the majority class"
        figures = f"its accuracy is {amount(whole.accuracy, '%')}, against {amount(baseline, '%')}"
    else:
        baseline = (rows.true_intensity - rows.true_intensity.median()).abs().mean()
        better, shown = whole.mae < baseline, whole.mae_high < baseline
        rival = "a constant guess"
        figures = f"its mean absolute error is {number(whole.mae)}, against {number(baseline)}"
    if len(rows) < 2 or (better and (shown or not enough)):
        return []
    verdict = "is no better, as far as these samples can show," if better else "is no better"
    return [
        f"The predictor {verdict} than {rival}: {figures}. The explanations then describe a "
        "predictor that may have learnt nothing about the labels."
    ]
