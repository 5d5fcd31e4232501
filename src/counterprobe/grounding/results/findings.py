"""A series' finding: its fields, and the sentences that are made from them."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from counterprobe.grounding.results.effects import margin_of
from counterprobe.grounding.results.series import Series, where
from counterprobe.report import capitalised, counted, percent, stated
from counterprobe.runs import Finding

CONTROL_KINDS = {
    "content": "masking other content words",
    "before": "masking words before it",
    "after": "masking words after it",
}
# An effect on the answer is slight below this many nats, or this share of the largest beside it.
SLIGHT_NATS, _SLIGHT_SHARE = 0.1, 0.2
_OF_THE_IMAGE = {"above": "the {} is used", "negligible": "the {} is not needed"}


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
    if series.edits_target and not found.untested:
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
    if pd.isna(row.get("target_turns_wrong")):
        return ""
    right = "right answers"
    if pd.notna(count := row.get("right_answers")):
        right = counted(int(count), "right answer")
    return (
        f"It turns {percent(row['target_turns_wrong'])} of the {right} wrong, and the controls "
        f"{percent(row['controls_turn_wrong'])}."
    )


def _claim(series: Series, table: pd.DataFrame, found: Finding, largest: float) -> str:
    readout, several = series.readout, len(table) > 1
    pattern = readout.claim if series.edits_target else readout.unedited_claim

    def says(how: str) -> str:
        words = {"target": found.target, "control": found.control, "name": readout.name}
        return pattern.format(how=how, **words)

    anywhere = ", wherever it was measured" * several
    if found.verdict == "unclear":
        return f"It is not shown that {says('more or less')}{anywhere}."
    so = series.wording(found.verdict)
    if series.donors is not None and found.unit == "points":
        so = so or _OF_THE_IMAGE.get(found.verdict, "").format(series.noun)
    so = so and f", so {so}"
    if found.verdict == "negligible":
        return f"{capitalised(says('hardly more or less'))}{anywhere}{so}."
    slight = is_slight(series, table["effect"], largest)
    (words, rows), *others = (
        (words, rows)
        for side, word in (("above", "more"), ("below", "less"))
        for words, chosen in ((word, ~slight), (f"only slightly {word}", slight))
        if len(rows := table[table["verdict"].isin([side]) & chosen])
    )
    places = f" in {where(rows)}" * several
    further = "".join(f", and {words} in {where(rows)}" for words, rows in others)
    return f"{capitalised(says(words))}{places}{further}{so}."


def largest_effect(paths: Sequence[tuple[Series, pd.DataFrame]]) -> float:
    """On the answer, in one window. An edit that goes `onward` from its window is larger anyway."""
    own = (t for s, t in paths if s.readout.unit == "nats" and not s.wording("onward"))
    return max((table["effect"].abs().max() for table in own), default=0)


def is_slight(series: Series, effect: pd.Series, largest: float) -> pd.Series:
    small = effect.abs() < max(SLIGHT_NATS, _SLIGHT_SHARE * largest)
    return small & (series.readout.unit == "nats")
