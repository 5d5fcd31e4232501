"""A comparison's first screen: the runs in one table, and which is better at what."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from counterprobe.comparisons.outcome import column_title
from counterprobe.report import Opening, Table, amount, listed, percent, sentences
from counterprobe.stats.verdicts import ALPHA

Measures = Mapping[str, Mapping[str, Any]]

PAIRED = (
    "On the same samples, what is easy or hard for both runs cancels, so a difference's interval "
    "can be narrower than either run's own."
)
_MOST_SAID, _MOST_SCORES = 4, 2


def has_depth(row: Any) -> bool:
    """One table holds the measures over depth and those with named columns."""
    return pd.notna(getattr(row, "depth", None))


def _is_clear(row: Any) -> bool:
    return row.verdict in ("above", "below")


def leading(quoted: Iterable[Any], measures: Measures) -> list[Any]:
    """The rows that the first screen speaks of: at most one for each measure and run."""

    def strength(row: Any) -> tuple[bool, bool, bool, float]:
        return _is_clear(row), not row.untested, row.verdict == "unclear", abs(row.effect)

    best = {(row.measure, row.run): row for row in sorted(quoted, key=strength)}
    rows = [row for name in measures for (measure, _), row in best.items() if measure == name]
    main = [row for row in rows if measures[row.measure]["leads"]] or rows
    clear = [*filter(_is_clear, main)] or [*filter(_is_clear, rows)]
    # The first measure is the one that people ask about, whatever its verdict.
    said = [row for row in rows if row in clear or row.measure == main[0].measure]
    kept = sorted(said, key=lambda row: row is not said[0] and not _is_clear(row))[:_MOST_SAID]
    return [row for row in said if row in kept]


def opening(
    runs: Mapping[str, Mapping[str, str]],
    measures: Measures,
    effects: pd.DataFrame,
    quoted: Sequence[Any],
) -> Opening:
    tested, said = [row for row in quoted if not row.untested], leading(quoted, measures)
    # A p holds within one run's measure. Among many of those, chance alone gives a clear one.
    families = len({(row.measure, row.run) for row in tested})
    is_firm = any(_is_clear(row) and row.p * families <= ALPHA for row in tested)
    is_same = all(row.verdict == "negligible" for row in quoted)
    if is_firm:
        lead = "Yes." if all(map(_is_clear, said)) else "Yes, in part."
    elif is_same:
        lead = "No: every difference is negligible."
    elif any(map(_is_clear, tested)):
        lead = "Perhaps: so many tests can give this by chance."
    elif tested:
        lead = "No difference is shown, which does not prove that there is none."
    else:
        lead = "No test is possible."
    first, about = next(iter(runs)), measures[said[0].measure]
    apart = list(dict.fromkeys(row.run for row in quoted if not row.paired))
    answer = [lead, *(_sentence(row, measures[row.measure], effects) for row in said)]
    if both := [name for name in apart if runs[name]["digest"] != runs[first]["digest"]]:
        answer.append(
            f"Both the model and the data differ between {first} and {listed(both)}, so a "
            "difference may come from either."
        )
    asked = about["asked"]
    return Opening(
        asked=f"In {first}, {asked[0].lower()}{asked[1:]}" if asked else "",
        example="",
        table=_runs(runs, measures, effects, quoted),
        did=sentences(
            f"We tested whether each run differs from {first} by more than chance.",
            PAIRED if len(apart) < len(runs) - 1 else "",
            f"The samples of {listed(apart)} are not those of {first}." if apart else "",
            about["meaning"] if about["unit"] != "%" else "",
        ),
        answer="\n".join(answer),
        news="neutral" if is_firm or is_same else "unsettled",
    )


def _subject(row: Any, about: Mapping[str, Any]) -> str:
    if has_depth(row):
        return f"{about['title'].rstrip('?')}, at {percent(row.depth)} of depth"
    return column_title(about["title"], row.column)


def _own(effects: pd.DataFrame, row: Any, run: str) -> float:
    """One run's own effect where this difference was taken."""
    own = effects[(effects["measure"] == row.measure) & (effects["run"] == run)]
    if has_depth(row) and len(own):
        return float(np.exp(np.interp(row.depth, own["depth"], np.log(own["effect"]))))
    if len(own) > 1:
        own = own[own["column"] == row.column]
    return float(own["effect"].mean())


def _sentence(row: Any, about: Mapping[str, Any], effects: pd.DataFrame) -> str:
    one, other = (row.against, row.run) if row.verdict == "below" else (row.run, row.against)
    sizes = " against ".join(amount(_own(effects, row, run), about["unit"]) for run in (one, other))
    if row.untested:
        claim = f"{one} against {other} is untested: {row.untested}"
    elif _is_clear(row):
        claim = f"{one} {about['more']} than {other}, with {sizes}"
    else:
        how = "hardly differs" if row.verdict == "negligible" else "is not shown to differ"
        claim = f"{one} {how} from {other}, with {sizes}"
    return f"{_subject(row, about)}: {claim}."


def _runs(
    runs: Mapping[str, Mapping[str, str]],
    measures: Measures,
    effects: pd.DataFrame,
    quoted: Sequence[Any],
) -> Table:
    rows = pd.DataFrame([{"run": name} | dict(own) for name, own in runs.items()])
    shown = {row.measure: row for row in quoted if measures[row.measure]["leads"]}
    shown |= {row.measure: row for row in leading(quoted, measures)}
    scored = [shown[name] for name in measures if name in shown][:_MOST_SCORES]
    sizes = effects[effects["measure"] == scored[0].measure].groupby("run")["samples"].first()
    units = {}
    rows[f"{measures[scored[0].measure]['noun']}s"] = rows["run"].map(sizes).astype("Int64")
    for row in scored:
        units[heading := _subject(row, measures[row.measure])] = measures[row.measure]["unit"]
        rows[heading] = [_own(effects, row, name) for name in runs]
    return Table(rows.drop(columns="digest"), units=units)
