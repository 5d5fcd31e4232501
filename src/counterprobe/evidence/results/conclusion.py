"""What the stored tables say of the data set as a whole."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from counterprobe.evidence.data.samples import irregularity_notes
from counterprobe.evidence.method.metrics import performance_by_input
from counterprobe.evidence.results.drivers import drivers
from counterprobe.evidence.results.findings import (
    agreement_findings,
    deletion_curves,
    deletion_findings,
    span_findings,
    untrained_findings,
)
from counterprobe.evidence.results.reliance import Reliance, baseline_warnings, subsets
from counterprobe.evidence.results.tester import Tester
from counterprobe.evidence.results.wording import ALARMING_SIMILARITY
from counterprobe.evidence.tables import (
    GROUPS,
    RELIANCE,
    SampleTables,
    first_output,
    misclassified,
    scored_by,
)
from counterprobe.report import amount, counted, listed, number
from counterprobe.runs import Finding, Outcome, StoredRun


def conclude(run: StoredRun) -> Outcome:
    predictions, shapley, tester = run.table("predictions"), run.table("shapley"), Tester.of(run)
    blank = SampleTables(0).arrow()

    def table(name: str) -> pd.DataFrame:
        return run.table(name) if name in run.tables else blank[name].to_pandas()

    findings, measured, tests = all_findings(table, tester, run.settings["value"])
    shares = _mean_shares(shapley, tester)
    metrics: dict[str, Any] = {
        "shares": _by_output(shares),
        "largest_residual": shapley.residual.abs().max(),
        "performance": _performance(run, predictions),
        "typical_sample": _typical_sample(predictions, first_output(shapley)),
        "summaries": {"reading": run.recorded["reading"]},
    } | measured
    tables = {
        "shares": shares,
        "tests": tests,
        "curves": deletion_curves(run.table("faithfulness"), tester),
        "drivers": drivers(table("stretches"), predictions, shapley, tester),
    }
    warnings = _warnings(run, predictions, metrics)
    if scored_by(predictions)[1].any():
        tables["subsets"] = subsets(run.table("coalitions"), predictions, tester)
        warnings += baseline_warnings(tables["subsets"], predictions, tester)
        swapped = _swapped(run, RELIANCE)
        leading, tables["reliance"] = _reliance(run, swapped, predictions, tester)
        tables |= {name: rows for name, rows in swapped.items() if len(rows)}
        findings = leading | findings
    else:
        headline = findings["comprehensiveness"]
        findings["comprehensiveness"] = replace(headline, text=_leader(shares) + headline.text)
    if run.settings["by"]:
        tables |= _by_group(run, predictions, shapley, tester)
    return Outcome(findings, metrics, tables, warnings)


def all_findings(
    table: Callable[[str], pd.DataFrame], tester: Tester, value: str
) -> tuple[dict[str, Finding], dict[str, Any], pd.DataFrame]:
    """The findings, the metrics behind them, and the deletion tests as a table."""
    findings, tests = deletion_findings(table("faithfulness"), table("shapley"), tester, value)
    metrics: dict[str, Any] = {}
    for found, measured in (
        span_findings(table("known_spans"), table("span_bins"), tester),
        untrained_findings(table("untrained"), tester),
        agreement_findings(first_output(table("shapley")), table("router"), tester),
    ):
        findings |= found
        metrics |= measured
    return findings, metrics, tests


def _swapped(run: StoredRun, stage: str) -> dict[str, pd.DataFrame]:
    """The tables of a stage that swaps modalities. They are empty until it has begun."""
    parts = [SampleTables(0, stage=RELIANCE).arrow(), *(r.tables for r in run.results(stage))]
    return {name: pa.concat_tables(part[name] for part in parts).to_pandas() for name in parts[0]}


def _reliance(
    run: StoredRun, swapped: dict[str, pd.DataFrame], predictions: pd.DataFrame, tester: Tester
) -> tuple[dict[str, Finding], pd.DataFrame]:
    """`needs_MODALITY`, the clearest need first, then `cross_modal`; and the same as a table."""
    names, reliance = (
        run.recorded["modalities"],
        Reliance.of(predictions, tester, run.settings["margin"]),
    )
    tested = [reliance.needs(swapped["donors"], name, len(names)) for name in names]
    ordered = sorted(
        tested, key=lambda pair: (pair[0].verdict != "above", -pair[1]["score_effect"])
    )
    if len(names) > 1:
        tested.append(reliance.cross_modal(swapped["additive"], run.settings["donors"]))
    findings = {row["finding"]: found for found, row in ordered + tested[len(names) :]}
    return findings, pd.DataFrame(row for _, row in tested)


def _by_group(
    run: StoredRun, predictions: pd.DataFrame, shapley: pd.DataFrame, tester: Tester
) -> dict[str, pd.DataFrame]:
    """The needs of all groups and modalities are corrected together."""
    donors, names = _swapped(run, GROUPS)["donors"], run.recorded["modalities"]
    shares, needs, tests = [], [], len(names) * predictions.group.nunique()
    for group, rows in predictions.groupby("group"):
        labels = {"group": group, "samples": len(rows)}
        own = shapley[shapley["sample"].isin(rows["sample"])]
        shares.append(_mean_shares(own, tester).assign(**labels))
        if len((reliance := Reliance.of(rows, tester, run.settings["margin"])).truth):
            lent = donors[donors["sample"].isin(rows["sample"])]
            needs += [labels | reliance.needs(lent, name, tests)[1] for name in names]
    tables = {"shares_by_group": pd.concat(shares, ignore_index=True)}
    return tables | ({"reliance_by_group": pd.DataFrame(needs)} if needs else {})


def _by_output(shares: pd.DataFrame) -> dict[str, dict[str, float]]:
    return {
        output: dict(zip(rows.modality, rows["mean"], strict=True))
        for output, rows in shares.groupby("output", sort=False)
    }


def _mean_shares(shapley: pd.DataFrame, tester: Tester) -> pd.DataFrame:
    parts = []
    for output, rows in shapley.groupby("output", sort=False):
        wide = rows.pivot(index="sample", columns="modality", values="share")
        means = tester.means(wide[rows.modality.unique()])
        means = means.where(np.isfinite(means)).clip(0, 1)
        parts.append(means.reset_index().assign(output=output))
    return pd.concat(parts, ignore_index=True)[["output", "modality", "mean", "low", "high"]]


def _leader(shares: pd.DataFrame) -> str:
    own = first_output(shares).sort_values("mean", ascending=False)
    if len(own) < 2:
        return ""
    each = [f"{row.modality} {amount(row.mean, '%')}" for row in own.itertuples()]
    return f"The mean Shapley shares are {listed(each)}. "


def _performance(run: StoredRun, predictions: pd.DataFrame) -> dict[str, dict[str, float]]:
    labels = predictions[["sample", "label", "true_intensity"]]
    return performance_by_input(run.table("coalitions").merge(labels, on="sample"))


def _typical_sample(predictions: pd.DataFrame, shapley: pd.DataFrame) -> int:
    """The sample nearest the medians of shares and confidence: typical, never the best-looking."""
    rows = predictions.set_index("sample")
    traits = shapley.pivot(index="sample", columns="modality", values="share")
    distance = (traits - traits.median()).abs().sum(axis=1)
    distance += (rows.confidence - rows.confidence.median()).abs().fillna(0)
    return int(rows.index[np.lexsort([distance, misclassified(rows)])[0]])


def _warnings(run: StoredRun, predictions: pd.DataFrame, metrics: dict[str, Any]) -> list[str]:
    warnings = irregularity_notes(run.recorded["irregularities"])
    warnings += run.recorded["predictor_warnings"]
    notes = predictions.notes.str.split("\n").explode()
    notes = notes[(notes != "") & ~notes.str.contains("non-finite")]
    if len(notes):
        noted = counted(notes.index.nunique(), "card")
        warnings.append(f"There is a note on {noted}, most often this: {notes.mode()[0]}")
    if trained_on := run.recorded["from_training"]:
        source = "from the training data, so"
        if run.recorded["encoded_again"]:
            source = "in the split train. If the classifier learnt from it,"
        warnings.append(
            f"{trained_on:,} of these samples are {source} the metrics flatter the predictor. "
            "Keep others apart under the key split, and judge only those."
        )
    warnings += run.recorded["leaks"]
    if copies := {later for later, _ in run.recorded["copies"]}:
        warnings.append(
            f"{len(copies):,} of these samples repeat an earlier one: their features or their ids "
            "are identical. Copies are resampled together, so they count as one in every test."
        )
    if (similarity := metrics.get("untrained_similarity", 0)) > ALARMING_SIMILARITY:
        warnings.append(
            f"The maps correlate at {number(similarity)} with those of an untrained predictor. "
            "They show where the input is large more than what was learnt."
        )
    return warnings
