"""The grounding study's findings, from its stored tables.

A probe that needs a finding or a table of its own gets a function in `STEPS`, and its figure one
in `report.page.SECTIONS`. Each is given every probe, and passes over those that are not its own.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from counterprobe.grounding.method.probe import Description
from counterprobe.grounding.method.probes import stored_probes
from counterprobe.grounding.results import answers
from counterprobe.grounding.results.effects import LAYER_COLUMNS, effects
from counterprobe.grounding.results.findings import CONTROL_KINDS, finding, largest_effect
from counterprobe.grounding.results.heads import surveyed_heads
from counterprobe.grounding.results.leaks import blind_evidence, leaks, leaks_in_words
from counterprobe.grounding.results.mentions import conclude_mentions
from counterprobe.grounding.results.order import letter_rates, order_in_words
from counterprobe.grounding.results.repairs import judge_repair
from counterprobe.grounding.results.routes import route_summary
from counterprobe.grounding.results.series import Series, layer_ranges
from counterprobe.grounding.results.served import server_in_words, server_outcome
from counterprobe.grounding.results.stored import stored_samples, stored_series
from counterprobe.report import counted, percent
from counterprobe.runs import Finding, Outcome, StoredRun

# Findings come in the order of their units: right answers, confidence, and then the rest.
_LEADING_UNITS = "points", "nats"


class Draft:
    """A run's outcome, while the steps add to it."""

    def __init__(self, run: StoredRun) -> None:
        self.run, self.seed, self.samples = run, run.settings["seed"], stored_samples(run)
        self.groups = dict(sorted(self.samples.index.groupby(self.samples["group"]).items()))
        self.metrics, self.warnings = answers.answer_check(self.samples)
        self.findings: dict[str, Finding] = {}
        self.further: dict[str, Finding] = {}
        """Findings that come after all others."""
        self.tables: dict[str, list[pd.DataFrame]] = defaultdict(list)

    def add(self, table: str, rows: pd.DataFrame, **labels: str | None) -> None:
        columns = {name: pd.array([label] * len(rows), "str") for name, label in labels.items()}
        self.tables[table].append(rows.assign(**columns)[[*labels, *rows.columns]])

    def add_accuracies(self, series: Series | None) -> dict[str, float]:
        """The share of right answers under each variant, or with no edit."""
        if not len(right := answers.right_by_variant(series, self.samples)):
            return {}
        probe, clusters = series.probe.name if series else None, self.samples["cluster"]
        whole = answers.accuracies(right, clusters)
        self.add("accuracies", whole, probe=probe, group=None)
        for group, members in self.groups.items():
            if len(own := right.index.intersection(members)):
                # Each group has a majority answer of its own.
                majority = answers.is_majority(self.samples.loc[own]) * 1.0
                rows = answers.accuracies(right.loc[own].assign(majority=majority), clusters)
                self.add("accuracies", rows, probe=probe, group=group)
        return dict(zip(whole["variant"], whole["accuracy"], strict=True))

    def add_effects(self, series: Series, against: str = "") -> pd.DataFrame:
        """Test a series, whole and in each group, and return the whole's `effects`."""
        table, name = effects(series, self.seed), series.readout.effects_table
        probe = "_".join(filter(None, (series.probe.name, against)))
        labels = {"probe": probe, "path": series.path, "readout": series.readout.name}
        self.add(name, table, **labels)
        left_out = len(series.units) if self.groups else 0
        for group, members in self.groups.items():
            if (part := series.of_samples(members)).is_scored.any():
                self.add(f"{name}_by_group", effects(part, self.seed), **labels, group=group)
            left_out -= len(part.units)
        if left_out and series.units["partner"].notna().any():
            self.warnings.append(
                f"Of the {series.probe.name} probe's {counted(len(series.units) // 2, 'pair')}, "
                f"{left_out // 2:,} span two values of {self.run.settings['by']}, and are in no "
                "group. Give --by a field that is the same for all the questions on an image."
            )
        return table

    def add_summary(self, name: str, text: str) -> None:
        """Sentences that the terminal shows after the findings."""
        if text:
            self.metrics.setdefault("summaries", {})[name] = text


def conclude(run: StoredRun) -> Outcome:
    draft = Draft(run)
    draft.warnings += run.recorded.get("input_warnings", [])
    if fault := run.recorded.get("engine_fault"):
        draft.warnings.append(
            f"The fast engine did not match the plain one on this model ({fault}), so the "
            "plain engine computed this run."
        )
    served, warnings = server_outcome(run)
    draft.metrics |= served
    draft.warnings += warnings
    draft.add_summary("sample", run.recorded.get("sample", ""))
    draft.add_summary("server", server_in_words(run))
    draft.add_accuracies(None)
    draft.add_summary("answers", answers.in_words(draft.metrics))
    written = {*run.table("descriptions")["variant"]} if "descriptions" in run.tables else set()
    for probe in stored_probes(run):
        if probe.describes and "descriptions" in run.tables:
            conclude_mentions(draft, probe)
            continue
        series = list(stored_series(run, probe, draft.samples))
        before = len(draft.findings)
        others = judge_repair(draft, probe, series)
        for step in STEPS:
            step(draft, probe, others)
        if not series and len(draft.findings) == before and probe.name not in written:
            draft.warnings.append(
                f"The {probe.name} probe has no usable sample; the skips say why."
            )
    if "control_cells" in run.tables:
        totals = run.table("control_cells").groupby("probe", sort=False).sum()
        draft.metrics["controls_on_objects"] = (totals["on_objects"] / totals["cells"]).to_dict()
    tables = {name: pd.concat(parts, ignore_index=True) for name, parts in draft.tables.items()}
    tables["samples"] = draft.samples.reset_index()
    return Outcome(_in_order(draft), draft.metrics, tables, list(dict.fromkeys(draft.warnings)))


def _in_order(draft: Draft) -> dict[str, Finding]:
    """What a model with one answer depends on is no good news, and it is told so first."""
    units = [*_LEADING_UNITS, None]
    ranks = {name: f.unit if f.unit in units else None for name, f in draft.findings.items()}
    findings = {
        name: draft.findings[name] for name in sorted(ranks, key=lambda n: units.index(ranks[n]))
    }
    findings |= draft.further
    if findings and (notice := draft.metrics.get("notice")):
        findings = {name: replace(found, good=None) for name, found in findings.items()}
        name, first = next(iter(findings.items()))
        findings[name] = replace(first, text=f"{notice} {first.text}")
    return findings


def _right_answers(draft: Draft, probe: Description, every: Sequence[Series]) -> None:
    """The accuracies under each variant. They are tested for donors, and where no score is."""
    for series in (series for series in every if series.correct is not None):
        shares, detail = {}, ""
        if len(series.columns) == 1 and series.path is None:
            shares = draft.add_accuracies(series)
        if shares and series.donors is not None:
            draft.metrics.setdefault("accuracies", {})[probe.name] = shares
            detail = answers.accuracies_in_words(series, shares)
        if "circular" in shares and "choice_scores" in draft.run.tables:
            rows = draft.run.table("choice_scores")
            letters = letter_rates(rows[rows["probe"] == probe.name], draft.samples["cluster"])
            draft.add("letters", letters, probe=probe.name)
            draft.metrics.setdefault("accuracies", {})[probe.name] = shares
            draft.add_summary(probe.name, order_in_words(shares, letters))
        if "no_image" in shares:
            found = leaks([blind_evidence(draft.run, draft.samples, probe.name)])
            asked = series.units["sample"].nunique()
            draft.metrics["leaks"] = leaks_in_words(found, asked, "this model")
            listed = answers.answered_without_image(series, draft.samples, found)
            draft.add("answered_without_image", listed, probe=probe.name)
        is_part = series.path is not None and "donors" in probe.needs
        if is_part and len(series.columns) == 1:
            means = answers.right_by_variant(series, draft.samples).mean()
            detail = (
                f"It is right {percent(means['target'])} of the time, against "
                f"{percent(means['control'])}."
            )
        if is_part or series.donors is not None or not series.with_every_score().is_scored.any():
            right = series.of_right_answers(draft.run.settings["margin"])
            table = draft.add_effects(right)
            if right.finding:
                draft.findings[right.finding] = finding(right, table, detail=detail)


def _curves(draft: Draft, probe: Description, every: Sequence[Series]) -> None:
    curves = [series for series in every if series.means]
    for series in curves:
        name, table = series.finding or probe.name, effects(series, draft.seed)
        # A probe that reads both states and attention has two curves, each under its finding.
        label = name if len(curves) > 1 else probe.name
        draft.findings[name] = finding(series, table)
        draft.add("layers", table[LAYER_COLUMNS], probe=label)
        means = pd.DataFrame(series.means).assign(layer=series.columns["layer"])
        draft.add("means", means.melt("layer", var_name="measure", value_name="mean"), probe=label)
        if (noisy := table["at_noise_floor"]).any():
            draft.warnings.append(
                f"At {layer_ranges(table['layer'][noisy])} the {probe.name} probe's distances are "
                f"at the noise floor of {series.recorded['dtype']}, so there is no verdict there."
                + " Use --dtype float32 to measure them."
                * bool(series.recorded.get("noise"))
            )
        for kind in series.kinds:
            table = effects(part := series.of_kind(kind), draft.seed)
            draft.further[f"{name}_{kind}"] = finding(part, table, control=CONTROL_KINDS[kind])
            draft.add("layers_by_control", table[LAYER_COLUMNS], probe=label, controls=kind)
        for group, members in draft.groups.items():
            if len((part := series.of_samples(members)).units):
                table = effects(part, draft.seed)
                draft.add("layers_by_group", table[LAYER_COLUMNS], probe=label, group=group)


def _paths(draft: Draft, probe: Description, every: Sequence[Series]) -> None:
    scored = (series.with_every_score() for series in every if not series.means)
    paths = [(s, draft.add_effects(s)) for s in scored if s.is_scored.any()]
    for series, table in paths:
        if name := series.finding:
            found = finding(series, table, largest=largest_effect(paths))
            on_accuracy = draft.findings.get(probe.finding("accuracy", series.path) or "")
            # Confidence that changes no answer is nothing to be glad of.
            if on_accuracy and on_accuracy.verdict != "above":
                found = replace(found, good=None)
            if probe.name == "order":
                found = replace(found, good="negligible")
            draft.findings[name + "_at" * (name in draft.findings)] = found
    draft.add_summary(probe.name, route_summary(paths))


def _heads(draft: Draft, probe: Description, every: Sequence[Series]) -> None:
    """Each head's geometric mean of the target's attention ratio over its controls'."""
    if (table := f"{probe.name}_heads") not in draft.run.tables:
        return
    totals: Any = None
    for rows in draft.run.table_in_batches(table, ["layer", "head", "effect"]):
        logs = np.log(rows["effect"]).groupby([rows["layer"], rows["head"]]).agg(["sum", "count"])
        totals = logs if totals is None else totals.add(logs, fill_value=0)
    heads = np.exp(totals["sum"] / totals["count"]).reset_index(name="effect")
    draft.add("heads", heads, probe=probe.name)


STEPS: tuple[Callable[[Draft, Description, Sequence[Series]], None], ...] = (
    _right_answers,
    _curves,
    _paths,
    _heads,
    surveyed_heads,
)
