"""The grounding study's findings, from its stored tables."""

from collections.abc import Sequence
from dataclasses import replace

import pandas as pd

from counterprobe.grounding.method.probe import Description
from counterprobe.grounding.method.probes import stored_probes
from counterprobe.grounding.results import answers
from counterprobe.grounding.results.accuracies import add_accuracies, judge_right_answers
from counterprobe.grounding.results.draft import Draft
from counterprobe.grounding.results.effects import LAYER_COLUMNS, effects
from counterprobe.grounding.results.findings import (
    CONTROL_KINDS,
    finding,
    largest_effect,
    route_summary,
)
from counterprobe.grounding.results.heads import add_attention_by_head, add_surveyed_heads
from counterprobe.grounding.results.mentions import judge_mentions
from counterprobe.grounding.results.repairs import judge_repair
from counterprobe.grounding.results.series import Series, layer_ranges
from counterprobe.grounding.results.served import add_server_notes
from counterprobe.grounding.results.stored import stored_rows, stored_series
from counterprobe.runs import Finding, Outcome, StoredRun

# Findings come in the order of their units: right answers, confidence, and then the rest.
_UNIT_ORDER = {"points": 0, "nats": 1}


def conclude(run: StoredRun) -> Outcome:
    draft = Draft(run)
    draft.metrics, draft.warnings = answers.answer_check(draft.samples)
    draft.warnings += run.recorded.get("input_warnings", [])
    if fault := run.recorded.get("engine_fault"):
        draft.warnings.append(
            f"The fast engine did not match the plain one on this model ({fault}), so the "
            "plain engine computed this run."
        )
    draft.add_summary("sample", run.recorded.get("sample"))
    if "server" in run.recorded:
        add_server_notes(draft)
    add_accuracies(draft, None)
    draft.add_summary("answers", answers.in_words(draft.metrics))
    for probe in stored_probes(run):
        if probe.describes and "descriptions" in run.tables:
            judge_mentions(draft, probe)
        else:
            _judge(draft, probe)
    if "control_cells" in run.tables:
        totals = run.table("control_cells").groupby("probe", sort=False).sum()
        draft.metrics["controls_on_objects"] = (totals["on_objects"] / totals["cells"]).to_dict()
    tables = {name: pd.concat(parts, ignore_index=True) for name, parts in draft.tables.items()}
    tables["samples"] = draft.samples.reset_index()
    return Outcome(_in_order(draft), draft.metrics, tables, list(dict.fromkeys(draft.warnings)))


def _in_order(draft: Draft) -> dict[str, Finding]:
    by_unit = sorted(draft.findings.items(), key=lambda item: _UNIT_ORDER.get(item[1].unit, 2))
    findings = dict(by_unit) | draft.further
    # What a model with one answer depends on is no good news, and the reader is told so first.
    if findings and (notice := draft.metrics.get("notice")):
        findings = {name: replace(found, good=None) for name, found in findings.items()}
        name, first = next(iter(findings.items()))
        findings[name] = replace(first, text=f"{notice} {first.text}")
    return findings


def _judge(draft: Draft, probe: Description) -> None:
    every = list(stored_series(draft.run, probe, draft.samples))
    # A repair may have served only while the model described images.
    if not every and stored_rows(draft.run, "descriptions", variant=probe.name).empty:
        draft.warnings.append(f"The {probe.name} probe has no usable sample; the skips say why.")
    others = judge_repair(draft, probe, every) if probe.repair else every
    for series in others:
        if series.correct is not None:
            judge_right_answers(draft, series)
    curves = [series for series in others if series.means]
    for curve in curves:
        # A probe that reads both states and attention has two curves, each under its finding.
        _judge_curve(draft, curve, curve.finding if len(curves) > 1 else probe.name)
    _judge_paths(draft, probe, [series for series in others if not series.means])
    add_attention_by_head(draft, probe)
    add_surveyed_heads(draft, probe)


def _judge_curve(draft: Draft, series: Series, label: str | None) -> None:
    name, table = series.finding or series.probe.name, effects(series, draft.seed)
    draft.findings[name] = finding(series, table)
    draft.add("layers", table[LAYER_COLUMNS], probe=label)
    means = pd.DataFrame(series.means).assign(layer=series.columns["layer"])
    draft.add("means", means.melt("layer", var_name="measure", value_name="mean"), probe=label)
    if len(noisy := table["layer"][table["at_noise_floor"]]):
        remedy = " Use --dtype float32 to measure them." if series.recorded.get("noise") else ""
        draft.warnings.append(
            f"At {layer_ranges(noisy)} the {series.probe.name} probe's distances are at the noise "
            f"floor of {series.recorded['dtype']}, so there is no verdict there.{remedy}"
        )
    for kind in series.kinds:
        part = series.of_kind(kind)
        table = effects(part, draft.seed)
        draft.further[f"{name}_{kind}"] = finding(part, table, control=CONTROL_KINDS[kind])
        draft.add("layers_by_control", table[LAYER_COLUMNS], probe=label, controls=kind)
    for group, members in draft.groups.items():
        if len((part := series.of_samples(members)).units):
            table = effects(part, draft.seed)
            draft.add("layers_by_group", table[LAYER_COLUMNS], probe=label, group=group)


def _judge_paths(draft: Draft, probe: Description, every: Sequence[Series]) -> None:
    scored = (series.with_every_score() for series in every)
    paths = [(series, draft.add_effects(series)) for series in scored if series.is_scored.any()]
    for series, table in paths:
        if not (name := series.finding):
            continue
        found = finding(series, table, largest=largest_effect(paths))
        on_accuracy = draft.findings.get(probe.finding("accuracy", series.path) or "")
        # Confidence that changes no answer is nothing to be glad of.
        if on_accuracy and on_accuracy.verdict != "above":
            found = replace(found, good=None)
        if probe.name == "order":
            found = replace(found, good="negligible")
        # A readout's curve has the plain name, and its labelled trials this one.
        draft.findings[f"{name}_at" if name in draft.findings else name] = found
    draft.add_summary(probe.name, route_summary(paths))
