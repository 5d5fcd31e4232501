"""From each run's scores to a comparison's tables, findings and skips."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import pandas as pd

from counterprobe.comparisons.differences import difference, own_effects
from counterprobe.comparisons.findings import findings_of
from counterprobe.comparisons.matching import Matched, match
from counterprobe.comparisons.scores import Scores
from counterprobe.errors import InputError
from counterprobe.report import counted, listed
from counterprobe.runs import Finding, Outcome, Skip

_LEFT_OUT = "not_in_every_run"
_COLUMNS = ["measure", "run", "column", "depth", "layer"]


@dataclass(frozen=True)
class Comparison:
    outcome: Outcome
    skips: list[Skip]
    counts: dict[str, Any]
    measures: dict[str, dict[str, str]]
    """Each measure's title and axis."""


def compare_scores(runs: Mapping[str, Mapping[str, Scores]], seed: int) -> Comparison:
    """Hold each run against the first, on every measure that both have."""
    first = next(iter(runs))
    tables: dict[str, list[pd.DataFrame]] = defaultdict(list)
    findings: dict[str, Finding] = {}
    warnings, measures = [], {}
    for measure in dict.fromkeys(name for scores in runs.values() for name in scores):
        having = {name: scores[measure] for name, scores in runs.items() if measure in scores}
        if lacking := [name for name in runs if name not in having]:
            warnings.append(f"There is no {measure} result to compare in {listed(lacking)}.")
        if first not in having or len(having) < 2:
            continue
        matched = match(having)
        if disjoint := [name for name, run in matched.items() if run.common.empty]:
            raise InputError(
                f"Some of {listed(disjoint)} share samples, but no {having[first].noun} has a "
                f"{measure} result in all of them. Compare fewer at a time."
                + having[first].overlap_advice
            )
        measures[measure] = {"title": having[first].title, "axis": having[first].axis}
        warnings += _loss_warnings(measure, matched)
        own = {name: own_effects(run) for name, run in matched.items()}
        for name, run in matched.items():
            labels = {"measure": measure, "run": name}
            tables["effects"].append(own[name].assign(**labels))
            tables["samples"].append(run.scores.samples.assign(**labels, compared=run.kept))
            if name != first:
                rows = difference(run, matched[first], pd.concat([own[name], own[first]]), seed)
                tables["differences"].append(rows.assign(**labels, against=first))
                findings |= findings_of(measure, rows, matched, name, first)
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


def _keys_first(table: pd.DataFrame) -> pd.DataFrame:
    keys = [name for name in _COLUMNS if name in table]
    return table[[*keys, *table.columns.drop(keys)]]


def _counts(samples: pd.DataFrame) -> dict[str, Any]:
    """A sample counts once, however many runs have it."""
    shares = samples["compared"].groupby(level=0).mean()
    # Adding to a Counter drops its zeros.
    skipped, partly = (+Counter({_LEFT_OUT: int(n.sum())}) for n in (shares == 0, shares % 1 > 0))
    counts = {"total": len(shares), "done": int((shares > 0).sum()), "skipped": skipped}
    return counts | ({"partly_skipped": partly} if partly else {})


def _loss_warnings(measure: str, matched: Mapping[str, Matched]) -> list[str]:
    return [
        f"For {measure}, only {len(run.common):,} of the {counted(len(run.kept), run.scores.noun)} "
        f"in {name} are in every run on its data, and so compared.{run.scores.overlap_advice}"
        for name, run in matched.items()
        if run.kept.mean() < 0.8
    ]
