"""Findings on whether the maps show what was learnt."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import binomtest

from counterprobe.evidence.findings.draws import Compared, Tester
from counterprobe.report import counted, number, percent
from counterprobe.runs import Finding
from counterprobe.stats.contrasts import ALPHA

_SLOTS = 50
_LIKENESS = {
    "above": "The maps resemble those of the same predictor with fresh weights more than chance "
    "would have it, so that part of them comes from the input and the architecture.",
    "below": "The maps resemble those of the same predictor with fresh weights less than chance.",
    "unclear": "The maps are not shown to resemble those of the same predictor with fresh weights.",
}


def untrained_findings(
    untrained: pd.DataFrame, tester: Tester
) -> tuple[dict[str, Finding], dict[str, Any]]:
    """The finding and its metrics. A sample with a flat map has no rank correlation."""
    rows = untrained[untrained.similarity.notna()]
    if rows.empty:
        return {}, {}
    compared = tester.compare_draws(rows, ["similarity"])
    text = (
        f"{_LIKENESS[compared.result.verdict[0]]} Their rank correlation is "
        f"{number(compared.target[0])}, against {number(compared.control[0])} with one map "
        f"rotated in time ({compared.figures()})."
    )
    finding = Finding.of(compared.result, 0, text)
    return {"untrained_similarity": finding}, {"untrained_similarity": compared.target[0]}


def span_findings(
    known_spans: pd.DataFrame, tester: Tester
) -> tuple[dict[str, Finding], dict[str, Any]]:
    """A finding for each modality with known spans, and the rates behind them."""
    findings, metrics = {}, {}
    for name, rows in known_spans.groupby("modality", sort=False):
        rates = rows.groupby("predictor").hit.mean().to_dict() | {"chance": rows.chance.mean()}
        own = rows[rows.predictor == "trained"].set_index("sample")
        # The control is every visible bin: hits and misses in the proportion of chance.
        bins = (own[["chance"]].to_numpy() * _SLOTS - np.arange(_SLOTS)).clip(0, 1)
        compared = tester.compare(own.index, own[["hit"]].to_numpy(), bins[..., None])
        compared = _with_binomial_bounds(compared, len(own))
        text = (
            f"The top {name} bin lies in a known span in {percent(rates['trained'])} of the "
            f"{counted(len(own), 'sample')} with one, and a random bin in "
            f"{percent(rates['chance'])} ({compared.figures()})."
        )
        if "untrained" in rates:
            text += f" With fresh weights, the top bin does in {percent(rates['untrained'])}."
        findings[f"known_spans_{name}"] = Finding.of(compared.result, 0, text)
        metrics[name] = rates
    return findings, {"known_spans": metrics} if metrics else {}


def _with_binomial_bounds(compared: Compared, samples: int) -> Compared:
    """Widen a hit rate's interval and p-value to those of the exact binomial test.

    Twelve hits in twelve have no variance, so resampling alone would claim a rate near 100 %.
    """
    result, chance = compared.result, float(compared.control[0])
    if result.reason[0]:
        return compared
    hits = round(compared.target[0] * samples)
    low, high = np.array(binomtest(hits, samples).proportion_ci(1 - ALPHA)) - chance
    tails = (binomtest(hits, samples, chance, side).pvalue for side in ("less", "greater"))
    p = np.maximum(result.p, min(2 * min(tails), 1))
    widened = replace(
        result,
        low=np.minimum(result.low, low).clip(-chance),
        high=np.maximum(result.high, high).clip(max=1 - chance),
        p=p,
        verdict=result.verdict if p[0] <= ALPHA else ("unclear",),
    )
    return replace(compared, result=widened)
