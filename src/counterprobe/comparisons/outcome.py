"""From each run's scores to a comparison's tables, findings and skips."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from counterprobe.comparisons.differences import difference, margin_of, own_effects
from counterprobe.comparisons.scores import Matched, Scores, match
from counterprobe.errors import InputError
from counterprobe.report import counted, listed, percent, ranges, stated
from counterprobe.runs import Finding, Outcome, Skip

_LEFT_OUT = "not_in_every_run"
_SIZES = {
    "above": "higher",
    "below": "lower",
    "negligible": "hardly higher or lower",
    "unclear": "not shown to be higher or lower",
}
_ABOUT = ("title", "axis", "unit", "asked", "meaning", "more", "leads", "noun")
_ONLY_COLUMNS = ("effect", "unmasked", "accuracy", "bits")
_COLUMNS = ["measure", "run", "column", "depth", "layer"]


@dataclass(frozen=True)
class Comparison:
    outcome: Outcome
    skips: list[Skip]
    counts: dict[str, Any]
    measures: dict[str, dict[str, Any]]
    """The words that describe each measure."""


def compare_scores(runs: Mapping[str, Mapping[str, Scores]], seed: int) -> Comparison:
    """Hold each run against the first, on every measure that both have."""
    first = next(iter(runs))
    tables: dict[str, list[pd.DataFrame]] = defaultdict(list)
    findings: dict[str, Finding] = {}
    measures = {}
    # The titles of the measures that each warning is about.
    notes: dict[str, list[str]] = defaultdict(list)
    for measure in dict.fromkeys(name for scores in runs.values() for name in scores):
        having = {name: scores[measure] for name, scores in runs.items() if measure in scores}
        title = f"“{next(iter(having.values())).title}”"
        if lacking := [name for name in runs if name not in having]:
            notes[f"Not measured in {listed(lacking)}, and so not compared there"].append(title)
        if first not in having or len(having) < 2:
            continue
        matched = match(having)
        if disjoint := [name for name, run in matched.items() if run.common.empty]:
            raise InputError(
                f"Some of {listed(disjoint)} share samples, but no {having[first].noun} has a "
                f"result for {title} in all of them. Compare fewer at a time."
                + having[first].overlap_advice
            )
        measures[measure] = {key: getattr(having[first], key) for key in _ABOUT}
        for loss in _losses(matched):
            notes[loss].append(title)
        own = {name: own_effects(run) for name, run in matched.items()}
        for name, run in matched.items():
            labels = {"measure": measure, "run": name}
            tables["effects"].append(own[name].assign(**labels))
            tables["samples"].append(run.scores.samples.assign(**labels, compared=run.kept))
            if name != first:
                rows = difference(run, matched[first], pd.concat([own[name], own[first]]), seed)
                if rows.empty:
                    flag = "--layer or codebooks" if run.scores.alternatives else "--window"
                    note = f"Not compared, since {name} and {first} were run with another {flag}"
                    notes[note].append(title)
                tables["differences"].append(rows.assign(**labels, against=first))
                findings |= _findings_of(measure, rows, matched, name, first)
    warnings = [f"{note}: {listed(titles)}." for note, titles in notes.items()]
    if not findings:
        raise InputError(
            f"No other run has a result of the same kind as {first}. {' '.join(warnings)} "
            "Run them with the same probes or outputs."
        )
    samples = pd.concat(tables["samples"])
    joined = {
        name: _keys_first(pd.concat(parts, ignore_index=True)) for name, parts in tables.items()
    }
    skips = [
        Skip(row.sample, _LEFT_OUT, row.run, "Another run on the same data lacks it.", row.measure)
        for row in samples[~samples["compared"]].itertuples()
    ]
    return Comparison(Outcome(findings, {}, joined, warnings), skips, _counts(samples), measures)


def difference_unit(unit: str) -> str:
    return "points" if unit == "%" else unit


def column_name(column: str) -> str:
    return column.replace("_auc", " AUC")


def column_title(title: str, column: str) -> str:
    return title if column in _ONLY_COLUMNS else f"{title}, {column_name(column)}"


def _keys_first(table: pd.DataFrame) -> pd.DataFrame:
    keys = [name for name in _COLUMNS if name in table]
    return table[[*keys, *table.columns.drop(keys)]]


def _counts(samples: pd.DataFrame) -> dict[str, Any]:
    """A sample counts once, however many runs have it."""
    # Measures may know one sample by different identities, and any that two runs share joins them.
    own, known_as = samples.groupby(["run", "sample"]).ngroup(), pd.factorize(samples.index)[0]
    links = sparse.csr_array((np.ones(len(samples)), (own, known_as)))
    same = connected_components(links @ links.T)[1]
    shares = samples["compared"].groupby(same[own]).mean()
    counts: dict[str, Any] = {"total": len(shares), "done": int((shares > 0).sum()), "skipped": {}}
    for key, lacking in (("skipped", shares == 0), ("partly_skipped", shares % 1 > 0)):
        if lacking.any():
            counts[key] = {_LEFT_OUT: int(lacking.sum())}
    return counts


def _losses(matched: Mapping[str, Matched]) -> list[str]:
    return [
        f"Only {len(run.common):,} of the {counted(len(run.kept), run.scores.noun)} in {name} are "
        f"in every run on its data.{run.scores.overlap_advice} Compared on just those"
        for name, run in matched.items()
        if run.kept.mean() < 0.8
    ]


def finding_name(measure: str, column: str, run: str) -> str:
    """A measure whose one column is just its `effect` needs no more name."""
    return f"{measure}:{run}" if column == "effect" else f"{measure}_{column}:{run}"


def _findings_of(
    measure: str, rows: pd.DataFrame, runs: dict[str, Matched], name: str, first: str
) -> dict[str, Finding]:
    """One finding for a curve over depth, or one for each named column."""
    scores, count = runs[first].scores, len(runs[first].common)
    basis = f"They are paired on {counted(count, scores.noun)}."
    if runs[name].data_set != runs[first].data_set:
        own = counted(len(runs[name].common), scores.noun)
        basis = f"They are not paired: {own} against {count:,} others."
    shared = {"target": name, "control": first, "noun": scores.cluster or scores.noun}

    def finding(row: pd.Series, title: str, size: str, **fields: Any) -> Finding:
        fields |= row[["verdict", "effect", "low", "high", "p"]].to_dict() | shared
        more = None if pd.isna(row["more"]) else int(row["more"])
        found = Finding(**fields, untested=row["untested"] or None, more=more)
        claim = f"{title}: against {first}, {name} is {size}."
        return stated(found, {found.verdict: claim}, basis)

    margin, unit = margin_of(scores), difference_unit(scores.unit)
    if scores.columns is None:
        row, size = _over_depth(rows)
        where = f"the layer at {percent(row['depth'])} of depth"
        about = {"unit": "×", "margin": margin and float(np.expm1(margin)), "where": where}
        return {f"{measure}:{name}": finding(row, scores.title, size, **about)}
    findings = {}
    for _, row in rows.iterrows():
        title, size = column_title(scores.title, row["column"]), _SIZES[row["verdict"]]
        key = finding_name(measure, row["column"], name)
        findings[key] = finding(row, title, size, unit=unit, margin=margin)
    return findings


def _over_depth(rows: pd.DataFrame) -> tuple[pd.Series, str]:
    """The largest clear difference or, without one, the least settled; and all in words."""
    clear, small = rows["verdict"].isin(["above", "below"]), rows["verdict"] == "negligible"
    size = np.abs(np.log(rows["effect"])).where(clear, 0)
    size = size.where(~small, np.maximum(rows["high"], 1 / rows["low"]))
    keys = ["untested", "small", "order", "p"]
    row = rows.assign(small=small, order=-size).sort_values(keys).iloc[0]

    def depth(index: int) -> str:
        return f"{100 * rows['depth'][index]:.0f}"

    sides = " and ".join(
        f"{_SIZES[side]} at {ranges(rows.index[rows['verdict'] == side], depth)} %"
        for side in ("above", "below")
        if (rows["verdict"] == side).any()
    )
    return row, f"{sides} of depth" if sides else f"{_SIZES[row['verdict']]} at any depth"
