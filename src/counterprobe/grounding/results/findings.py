"""A series' finding and its sentences, and the sentences that sum up a probe's paths."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from counterprobe.grounding.results.effects import margin_of
from counterprobe.grounding.results.series import Series, where
from counterprobe.report import amount, capitalised, counted, percent, stated
from counterprobe.runs import Finding

CONTROL_KINDS = {
    "content": "masking other content words",
    "before": "masking words before it",
    "after": "masking words after it",
}
# An effect on the answer is slight below this many nats, or this share of the largest beside it.
_SLIGHT_NATS, _SLIGHT_SHARE = 0.1, 0.2
_OF_THE_IMAGE = {"above": "the {} is used", "negligible": "the {} is not needed"}
Paths = Sequence[tuple[Series, pd.DataFrame]]
"""Each with its `effects`."""


def leading_row(table: pd.DataFrame) -> pd.DataFrame:
    """The `above` row with the largest effect or, without one, the row with the smallest p.

    A `negligible` row leads only if every tested row is, and then the one with the widest bound.
    """
    above = table[table["verdict"].isin(["above"])]
    if len(above):
        return above.sort_values("effect").iloc[-1:]
    marks = table.reindex(columns=["at_noise_floor", "untested"])
    untested = marks["at_noise_floor"].isin([True]) | marks["untested"].notna()
    small = table["verdict"].isin(["negligible"])
    if small.any() and (small | untested).all():
        bounds = table[small][["low", "high"]]
        bounds = np.log(bounds) if "at_noise_floor" in table else bounds
        return table.loc[[bounds.abs().max(axis=1).idxmax()]]
    # The p of strong effects ties at its smallest possible value.
    keys = table[["p", "effect"]].assign(untested=untested, small=small)
    return table.loc[keys.sort_values(["untested", "small", "p", "effect"]).index[:1]]


def finding(
    series: Series,
    table: pd.DataFrame,
    *,
    control: str | None = None,
    detail: str = "",
    largest: float = 0,
) -> Finding:
    """`table` is the series' `effects`, and `largest` the largest effect along any of its paths."""
    leading = leading_row(table)
    row = {
        key: None if pd.isna(cell) else cell for key, cell in leading.to_dict("records")[0].items()
    }
    found = Finding.from_json(
        {key: row[key] for key in ("verdict", "effect", "low", "high", "p", "untested", "more")}
        | {"unit": series.readout.unit, "margin": margin_of(series), "good": "above"}
        | {"target": series.wording("target"), "control": control or series.wording("control")}
        | {"where": where(leading), "clusters": row["images"], "noun": series.noun}
    )
    if series.edits_target and series.correct is not None and not found.untested:
        detail = detail or turned_wrong(leading.iloc[0])
    if found.verdict == "unclear" and len(rows := table[table["by_position"]]):
        detail = (
            f"It differs from these controls{f' in {where(rows)}' * (len(table) > 1)}, but these "
            f"data cannot tell that from the effect of its position alone. {detail}"
        ).strip()
    claim = _claim(series, table, found, largest)
    if series.path is not None and "target" not in series.probe.paths.get(series.path, {}):
        claim = f"Path {series.path}: {claim}"
    return stated(found, {found.verdict: claim}, detail)


def turned_wrong(row: pd.Series) -> str:
    if pd.isna(row["target_turns_wrong"]):
        return ""
    right = counted(int(row["right_answers"]), "right answer")
    return (
        f"It turns {percent(row['target_turns_wrong'])} of the {right} wrong, and the controls "
        f"{percent(row['controls_turn_wrong'])}."
    )


def _claim(series: Series, table: pd.DataFrame, found: Finding, largest: float) -> str:
    readout, several = series.readout, len(table) > 1
    pattern = readout.claim if series.edits_target else readout.unedited_claim
    words = {"target": found.target, "control": found.control, "name": readout.name}
    if found.verdict == "unclear":
        return f"It is not shown that {pattern.format(how='more', **words)}, nor the reverse."
    so = series.wording(found.verdict)
    if series.donors is not None and found.unit == "points":
        so = so or _OF_THE_IMAGE.get(found.verdict, "").format(series.noun)
    ending = f", so {so}." if so else "."
    if found.verdict == "negligible":
        pattern = pattern.replace("{how} than", "{how} much than").replace(" than ", " as ")
        anywhere = ", wherever it was measured" if several else ""
        return capitalised(pattern.format(how="about as", **words)) + anywhere + ending
    slight = _is_slight(series, table["effect"], largest)
    above, below = table["verdict"].isin(["above"]), table["verdict"].isin(["below"])
    sides = {"more": above & ~slight, "only slightly more": above & slight}
    sides |= {"less": below & ~slight, "only slightly less": below & slight}
    first, *others = (how for how, chosen in sides.items() if chosen.any())
    claim = capitalised(pattern.format(how=first, **words))
    claim += _in(table[sides[first]]) if several else ""
    return claim + "".join(f", and {how}{_in(table[sides[how]])}" for how in others) + ending


def largest_effect(paths: Paths) -> float:
    """On the answer, in one window. An edit that goes `onward` from its window is larger anyway."""
    tables = (t for s, t in paths if s.readout.unit == "nats" and not s.wording("onward"))
    return max((table["effect"].abs().max() for table in tables), default=0)


def _is_slight(series: Series, effect: pd.Series, largest: float) -> pd.Series:
    small = effect.abs() < max(_SLIGHT_NATS, _SLIGHT_SHARE * largest)
    return small & (series.readout.unit == "nats")


def route_summary(paths: Paths) -> str:
    """By which tokens and in which layers something is read, from every path that has a `route`."""
    paths = [(s, t) for s, t in paths if s.wording("route") and s.readout.unit == "nats"]
    paths = [(series, table) for series, table in paths if table["untested"].isna().any()]
    if not paths:
        return ""
    told = [_route(series, table, largest_effect(paths)) for series, table in paths]
    rows = pd.concat(table for _, table in paths)
    needed = rows["last_layer"][(rows["low"] > 0) & (rows["effect"] >= _SLIGHT_NATS)].dropna()
    if len(needed) and len(later := rows[rows["first_layer"].fillna(0) > needed.max()]):
        most = amount(max(later["effect"].max(), 0), "nats")
        told.append(
            f"after layer {needed.max()}, nothing that was blocked is estimated to cost over {most}"
        )
    return " ".join(f"{capitalised(sentence)}." for sentence in told)


def _route(series: Series, table: pd.DataFrame, largest: float) -> str:
    # An interval above zero is not enough where the position alone may explain it.
    sure = table[(table["low"] > 0) & ~table["verdict"].isin(["unclear"])]
    route, peak = series.wording("route"), amount(sure["effect"].max(), "nats")
    if sure.empty:
        return f"there is no clear sign that {route}"
    large = sure[~_is_slight(series, sure["effect"], largest)]
    if len(large) and series.wording("onward"):
        onward = table.loc[large.index[-1] :]
        first, *rest = onward["effect"]
        if max(rest, default=first) < first / 2:
            return f"{route}{_in(onward[:1])}, and much less or not at all later"
        return f"{route}{_in(onward, 'somewhere in')}"
    if len(large):
        return f"{route}{_in(large)} (up to {peak})"
    if len(doubtful := table[~_is_slight(series, table["effect"].clip(0), largest)]):
        larger = f"a larger effect{_in(doubtful)} is not clear"
        return f"{route} slightly{_in(sure)} (up to {peak}), and {larger}"
    return f"{route}, but only slightly (an estimated {peak} or less)"


def _in(columns: pd.DataFrame, preposition: str = "in") -> str:
    return f" {preposition} {place}" if (place := where(columns)) else ""
