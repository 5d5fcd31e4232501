"""The sentences that sum up a probe's paths."""

from collections.abc import Sequence

import pandas as pd

from counterprobe.grounding.results.findings import SLIGHT_NATS, is_slight, largest_effect
from counterprobe.grounding.results.series import Series, where
from counterprobe.report import amount, capitalised


def route_summary(paths: Sequence[tuple[Series, pd.DataFrame]]) -> str:
    """By which tokens and in which layers something is read, from every path that has a `route`."""
    paths = [
        (series, table)
        for series, table in paths
        if series.wording("route")
        and series.readout.unit == "nats"
        and table["untested"].isna().any()
    ]
    if not paths:
        return ""
    sentences, last = [], 0
    for series, table in paths:
        sure = table[table["low"] > 0]
        large = sure[~is_slight(series, sure["effect"], largest_effect(paths))]
        route, peak = series.wording("route"), amount(sure["effect"].max(), "nats")
        doubtful = table[~is_slight(series, table["effect"].clip(0), largest_effect(paths))]
        last = max([last, *sure["last_layer"][sure["effect"] >= SLIGHT_NATS].dropna()])
        if len(large) and series.wording("onward"):
            onward = table.loc[large.index[-1] :]
            first, *rest = onward["effect"]
            if max(rest, default=first) < first / 2:
                sentences.append(f"{route}{_in(onward[:1])}, and much less or not at all later")
            else:
                sentences.append(f"{route}{_in(onward, 'somewhere in')}")
        elif len(large):
            sentences.append(f"{route}{_in(large)} (up to {peak})")
        elif len(sure) and len(doubtful):
            sentences.append(
                f"{route} slightly{_in(sure)} (up to {peak}), and a larger effect{_in(doubtful)} "
                "is not clear"
            )
        elif len(sure):
            sentences.append(f"{route}, but only slightly (an estimated {peak} or less)")
        else:
            sentences.append(f"there is no clear sign that {route}")
    later = pd.concat(t[t["first_layer"].fillna(0) > last] for _, t in paths)
    if last and len(later):
        most = amount(max(later["effect"].max(), 0), "nats")
        sentences.append(
            f"after layer {last}, nothing that was blocked is estimated to cost over {most}"
        )
    return " ".join(f"{capitalised(sentence)}." for sentence in sentences)


def _in(columns: pd.DataFrame, preposition: str = "in") -> str:
    return f" {preposition} {place}" if (place := where(columns)) else ""
