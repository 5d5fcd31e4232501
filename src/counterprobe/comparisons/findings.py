"""A difference between two runs in one sentence."""

from typing import Any

import numpy as np
import pandas as pd

from counterprobe.comparisons.matching import Matched
from counterprobe.report import counted, interval, number, ranges
from counterprobe.runs import Finding

_SIZES = {"above": "larger", "below": "smaller", "unclear": "not shown to be larger or smaller"}


def findings_of(
    measure: str, rows: pd.DataFrame, runs: dict[str, Matched], name: str, first: str
) -> dict[str, Finding]:
    """One finding for a curve over depth, or one for each named column."""
    scores, count = runs[first].scores, len(runs[first].common)
    basis = f"paired on {counted(count, scores.noun)}"
    if runs[name].data_set != runs[first].data_set:
        basis = (
            f"not paired: {counted(len(runs[name].common), scores.noun)} against {count:,} others"
        )
    if scores.columns is None:
        return {f"{measure}:{name}": _over_depth(rows, scores.title, name, first, basis)}
    findings = {}
    for row in rows.itertuples():
        claim = f"{scores.title}, {row.column.replace('_auc', ' AUC')}:"
        text = (
            f"{claim} {name} and {first} are not tested ({row.untested})."
            if row.untested
            else f"{claim} it is {_SIZES[row.verdict]} in {name} than in {first} (difference "
            f"{number(row.effect)}, 95 % interval {interval(row.low, row.high)}; {basis})."
        )
        findings[f"{measure}_{row.column}:{name}"] = _finding(row, text)
    return findings


def _over_depth(rows: pd.DataFrame, title: str, name: str, first: str, basis: str) -> Finding:
    """It quotes the largest difference that has a verdict or, without one, the smallest p."""
    size = np.abs(np.log(rows["effect"])).where(rows["verdict"] != "unclear", 0)
    row = next(rows.assign(order=-size).sort_values(["untested", "order", "p"]).itertuples())
    if row.untested:
        return _finding(row, f"{title}: {name} and {first} are not tested ({row.untested}).")

    def depth(index: int) -> str:
        return f"{100 * rows['depth'][index]:.0f}"

    sides = [
        f"{_SIZES[side]} at {ranges(rows.index[rows['verdict'] == side], depth)} %"
        for side in ("above", "below")
        if (rows["verdict"] == side).any()
    ]
    claim = f"{' and '.join(sides)} of depth" if sides else "not shown to differ at any depth"
    return _finding(
        row,
        f"{title}: against {first}, the effect in {name} is {claim}. The "
        f"{'largest clear difference' if sides else 'closest'} is {number(row.effect)}× at "
        f"{depth(row.Index)} % (95 % interval {interval(row.low, row.high)}; {basis}).",
    )


def _finding(row: Any, text: str) -> Finding:
    return Finding(row.verdict, row.effect, row.low, row.high, row.p, text)
