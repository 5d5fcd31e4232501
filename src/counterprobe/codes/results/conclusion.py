"""From a run's stored folds to its outcome, with what only a run has: fits and a sweep."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import pandas as pd

from counterprobe.codes.results.comparisons import comparisons_of
from counterprobe.codes.results.summary import summarise, usage
from counterprobe.codes.tables import FOLDS, STUCK, SWEEP, UNTRAINED, Frames, candidates_in, joined
from counterprobe.report import listed
from counterprobe.runs import Outcome, Result, StoredRun

_COLLAPSED = 0.01


def conclude(run: StoredRun) -> Outcome:
    settings, facts = run.settings, run.recorded
    folds, results = facts["folds"], list(run.results(FOLDS))
    for draw in range(settings["twins"]):
        # In a partial run, an untrained encoder or a size counts only once it has every fold.
        twin = list(run.results(UNTRAINED.format(draw)))
        results += twin if len(twin) == folds * len(facts["candidates"]) else []
    candidates = list(_by_task(results, folds).values())
    outcome = summarise(candidates, facts, settings["seed"])
    metrics, tables = dict(outcome.metrics), dict(outcome.tables)
    warnings = [*outcome.warnings, *facts["input_warnings"]]
    if (column := facts.get("grouped_by")) and facts["split"] == "family":
        metrics["summaries"] = {"split": f"Records with the same “{column}” stayed together."}
    if settings["codes"] is None:
        metrics["vocabulary"] = vocabulary = math.prod(settings["training"]["levels"])
        warnings += _fit_warnings(candidates, vocabulary, facts)
        if "fits" in candidates[0]:
            tables["fits"] = pd.concat([each["fits"] for each in candidates], ignore_index=True)
        if sizes := _by_task(run.results(SWEEP), folds):
            tables["sweep"] = _sweep(sizes | {vocabulary: candidates[0]}, facts, settings["seed"])
    return Outcome(outcome.findings, metrics, tables, warnings)


def _by_task(results: Iterable[Result], folds: int) -> dict[int, Frames]:
    """The frames of each candidate or size that has all its folds."""
    parts = defaultdict(list)
    for result in results:
        parts[result.key // folds].append({n: t.to_pandas() for n, t in result.tables.items()})
    return {task: joined(own) for task, own in parts.items() if len(own) >= folds}


def _sweep(sizes: dict[int, Frames], facts: Mapping[str, Any], seed: int) -> pd.DataFrame:
    """The headline's comparison at each size, corrected for looking at all of them."""
    order, measure = sorted(sizes), "accuracy" if facts["k"] else "bits"
    first = dict(itertools.islice(facts["labels"].items(), 0 if facts["k"] else 1))
    headline, *_ = comparisons_of(
        [sizes[n] for n in order], {**facts, "labels": first}, seed
    ).values()
    rows = pd.DataFrame({"vocabulary": size, **usage(sizes[size])} for size in order)
    return rows.join(headline.table(measure, f"control_{measure}"))


def _fit_warnings(
    candidates: Sequence[Frames], vocabulary: int, facts: Mapping[str, Any]
) -> Iterator[str]:
    def which(names: Iterable[str]) -> str:
        return f" ({listed(names)})" if len(candidates) > 1 else ""

    named = {each.name: own for each, own in zip(candidates_in(facts), candidates, strict=True)}
    used = {name: usage(frames)["codes_used"] for name, frames in named.items()}
    least = max(2, _COLLAPSED * min(vocabulary, facts["letters"]))
    if few := {name: count for name, count in used.items() if count < least}:
        yield (
            f"The quantiser uses only {max(few.values()):,} of its {vocabulary:,} codes"
            f"{which(few)}. Either the embeddings hold few distinct rows, or an FSQ fit collapsed: "
            "try a lower --learning-rate."
        )
    if stuck := [name for name, own in named.items() if "fits" in own and own["fits"].stuck.any()]:
        yield STUCK.format(which(stuck))
    has_kmeans = any(each.quantiser == "kmeans" for each in candidates_in(facts))
    if has_kmeans and vocabulary > facts["letters"] / 2:
        yield (
            f"There are too few rows ({facts['letters']:,}) for {vocabulary:,} k-means centres, so "
            "most codes stand for one training row. Choose a smaller vocabulary, such as --levels "
            "10,10 for 100."
        )
