"""Findings on the explanation, from the per-sample tables, each against its control."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from counterprobe.arrays import Bools, Integers
from counterprobe.evidence.method.learnt import span_hits
from counterprobe.evidence.method.occlusion import spearman
from counterprobe.evidence.method.reliance import dealt
from counterprobe.evidence.results.tester import Compared, Tester
from counterprobe.evidence.results.wording import value_name
from counterprobe.evidence.tables import CURVE, MEASURES, PERCENTS, first_output
from counterprobe.report import amount, counted, number, stated
from counterprobe.runs import Finding
from counterprobe.stats import random_stream
from counterprobe.stats.verdicts import FEWEST_CLUSTERS, why_untestable

Measured = tuple[dict[str, Finding], dict[str, Any]]
"""Findings, and the metrics behind them."""

# Each margin with the largest effect that an unseen cluster is allowed. The deletion tests' are
# shares of all that the modalities do to the output, and the others are in their own units.
_DELETION_MARGIN, _LARGEST_DELETION = 0.01, 0.2
_SIMILARITY = {"margin": 0.2, "largest": 0.5}
_AGREEMENT = {"margin": 0.1}
_SPAN_DONORS = 7
_PERMUTATIONS = 20

_ACTIONS = {
    "comprehensiveness": "Hiding them",
    "sufficiency": "Keeping only them",
    "deletion_auc": "On average, hiding up to 70 % of the bins in that order",
}
_READINGS: Mapping[str, Mapping[str, str]] = {
    "comprehensiveness": {
        "above": "The predictor relies on {top} more than on random spans.",
        "below": "Hiding {top} costs the prediction less than hiding random spans.",
        "negligible": "Hiding {top} costs about as much as hiding random spans.",
        "unclear": "The predictor is not shown to rely on {top} more than on random spans.",
    },
    "sufficiency": {
        "above": "Alone, {top} keep less of the prediction than random spans do.",
        "below": "Alone, {top} keep more of the prediction than random spans do.",
        "negligible": "Alone, {top} keep about as much of the prediction as random spans.",
        "unclear": "Alone, {top} are not shown to keep more of the prediction than random spans.",
    },
    "deletion_auc": {
        "above": "Ranking by {ranking} beats random spans over the whole deletion curve.",
        "below": "Ranking by {ranking} does worse than random spans over the deletion curve.",
        "negligible": "Ranking by {ranking} does about as well as random spans.",
        "unclear": "Ranking by {ranking} is not shown to beat random spans.",
    },
}
_LIKENESS = {
    "above": "The maps resemble those of an untrained copy of the predictor more than chance "
    "would have it, so that part of them comes from the input and the architecture.",
    "below": "The maps resemble those of an untrained copy of the predictor less than chance.",
    "negligible": "The maps hardly resemble those of an untrained copy of the predictor.",
    "unclear": "The maps are not shown to resemble those of an untrained copy of the predictor.",
}
_SPANS = {
    "above": "The top bin of {} lies in the sample's own known span more often than in another's.",
    "below": "The top bin of {} lies in the sample's own known span less often than in another's.",
    "unclear": "The top bin of {} is not shown to lie in the sample's own known span more often "
    "than in another's.",
}
_ROUTER = {
    "above": "The router {} better than {}.",
    "below": "The router {} worse than {}.",
    "negligible": "The router {} about as well as {}.",
    "unclear": "It is not shown that the router {} better than {}.",
}
_COSTS = {
    "above": "costs more",
    "below": "costs less",
    "negligible": "costs hardly more or less",
    "unclear": "is not shown to cost more",
}


def worded(claims: Mapping[str, str], *parts: str, **named: str) -> dict[str, str]:
    return {verdict: claim.format(*parts, **named) for verdict, claim in claims.items()}


def explanation_findings(
    table: Callable[[str], pd.DataFrame], tester: Tester, value: str
) -> tuple[dict[str, Finding], dict[str, Any], pd.DataFrame]:
    """The findings, the metrics behind them, and the deletion tests as a table."""
    faithfulness, shapley = table("faithfulness"), table("shapley")
    findings, metrics, tests = {}, dict[str, Any](), []
    sizes = shapley.value.abs().groupby(shapley.output).sum() / shapley["sample"].nunique()
    for (method, output), rows in faithfulness.groupby(["method", "output"], sort=False):
        size = sizes[output]
        bounds = {"margin": _DELETION_MARGIN * size, "largest": _LARGEST_DELETION * size}
        compared = tester.compare_draws(rows, MEASURES, **bounds if size else {})
        prefix = "" if output == faithfulness.output.iloc[0] else f"{output}_"
        for measure in MEASURES:
            name = f"router_{measure}" if method == "router" else prefix + measure
            findings[name] = _deletion(compared, measure, method, output, value)
        tests.append(compared.rows(method=method, output=output, measure=MEASURES))
    for found, measured in (
        span_findings(table("known_spans"), table("span_bins"), tester),
        untrained_findings(table("untrained"), tester),
        agreement_findings(first_output(shapley), table("router"), tester),
    ):
        findings |= found
        metrics |= measured
    return findings, metrics, pd.concat(tests, ignore_index=True)


def deletion_curves(faithfulness: pd.DataFrame, tester: Tester) -> pd.DataFrame:
    groups = faithfulness.groupby(["method", "output"], sort=False)
    curves = [
        tester.compare_draws(rows, CURVE).rows(method=method, output=output, percent=PERCENTS)
        for (method, output), rows in groups
    ]
    return pd.concat(curves, ignore_index=True)


def _deletion(compared: Compared, measure: str, method: str, output: str, value: str) -> Finding:
    ranking = "router weight" if method == "router" else "occlusion score"
    top, column = f"the top 10 % of bins by {ranking}", MEASURES.index(measure)
    good = "below" if measure == "sufficiency" else "above"
    lowers, raises = ("lowers", "raises") if output == "class" else ("weakens", "strengthens")
    target, control = compared.target[column], compared.control[column]
    return stated(
        compared.finding(column, target=top, control="random spans", good=good),
        worded(_READINGS[measure], top=top, ranking=ranking),
        f"{_ACTIONS[measure]} {raises if target < 0 else lowers} the {value_name(output, value)} "
        f"by {number(abs(target))}. Doing the same with random spans "
        f"{raises if control < 0 else lowers} it by {number(abs(control))}.",
    )


def untrained_findings(untrained: pd.DataFrame, tester: Tester) -> Measured:
    """A sample with a flat map has no rank correlation."""
    rows = untrained[untrained.similarity.notna()]
    if rows.empty:
        return {}, {}
    compared = tester.compare_draws(rows, ["similarity"], **_SIMILARITY)
    finding = stated(
        compared.finding(target="the untrained map", control="that map rotated", good="negligible"),
        _LIKENESS,
        f"Their rank correlation is {number(compared.target[0])}, against "
        f"{number(compared.control[0])} with one map rotated in time.",
    )
    return {"untrained_similarity": finding}, {"untrained_similarity": compared.target[0]}


def span_findings(known_spans: pd.DataFrame, span_bins: pd.DataFrame, tester: Tester) -> Measured:
    """A finding for each modality with known spans. Position alone passes for none."""
    findings, metrics = {}, {}
    for name, rows in known_spans.groupby("modality", sort=False):
        rates = rows.groupby("predictor").hit.mean().to_dict() | {"chance": rows.chance.mean()}
        found = untestable(1)
        if compared := _against_other_spans(span_bins[span_bins.modality == name], tester):
            found, rates["others"] = compared.finding(), compared.control[0]
        if found.untested and (found.clusters or 0) >= FEWEST_CLUSTERS:
            found = replace(found, untested="the spans or the top bins keep to one position")
        detail = (
            f"It lies in its own in {amount(rates['trained'], '%')} of the "
            f"{counted(rows['sample'].nunique(), 'sample')} with one"
            + (f", and in another's in {amount(rates['others'], '%')}" if compared else "")
            + f". A random bin lies there in {amount(rates['chance'], '%')}"
        )
        if "untrained" in rates:
            detail += f", and an untrained model's top bin in {amount(rates['untrained'], '%')}"
        sides: dict[str, Any] = {"target": "its own span", "control": "other samples' spans"}
        found = replace(found, unit="points", good="above", **sides)
        findings[f"known_spans_{name}"] = stated(found, worded(_SPANS, name), f"{detail}.")
        metrics[name] = rates
    return findings, {"known_spans": metrics} if metrics else {}


def _against_other_spans(bins: pd.DataFrame, tester: Tester) -> Compared | None:
    """The least favourable of the ways to lay two samples together."""
    maps = {n: (own.top.to_numpy(), own.inside.to_numpy()) for n, own in bins.groupby("sample")}
    pairs = [
        (owner, donor, *span_hits(maps[owner][0], maps[donor][1]))
        for members, owners in dealt(tester.clusters.loc[list(maps)], _SPAN_DONORS, tester.seed)
        for owner in owners
        for donor in members
    ]
    if not pairs:
        return None
    ways = ["starts", "ends", "stretched"]
    rows = tester.with_donors(pd.DataFrame(pairs, columns=["sample", "donor", *ways]))
    tests = [tester.compare_donors(rows, way) for way in rows[ways].T.drop_duplicates().index]
    order = ("unclear", "below", "above")
    return min(tests, key=lambda t: (order.index(t.result.verdict[0]), abs(t.result.effect[0])))


def untestable(clusters: int, reason: str = "") -> Finding:
    """Without a `reason`, there are too few clusters."""
    more = None if reason else FEWEST_CLUSTERS - clusters
    untested = reason or why_untestable(clusters, False)
    return Finding(
        "unclear", np.nan, -np.inf, np.inf, 1, untested=untested, more=more, noun="cluster"
    )


def agreement_findings(shapley: pd.DataFrame, router: pd.DataFrame, tester: Tester) -> Measured:
    """`shapley` holds one output. Only samples with two modalities or more have a choice."""
    names = list(shapley.modality.unique())
    shape = -1, len(names)
    present = shapley.present.to_numpy(bool).reshape(shape)
    shares = shapley.share.to_numpy().reshape(shape)
    kept = (present.sum(axis=1) > 1) & shares.any(axis=1)
    if router.empty or not kept.any():
        return {}, {}
    samples = pd.Index(shapley["sample"].unique())[kept]
    exposure = router.exposure.to_numpy().reshape(shape)[kept]
    present, shares = present[kept], shares[kept]

    partners = _partners(present, random_stream(tester.seed, "permuted samples"))
    correlation = np.zeros(partners.shape)
    for pattern in np.unique(present, axis=0):
        # An absent modality is last in both orders, which is no agreement.
        group = (present == pattern).all(axis=1)
        own, paired = shares[group][:, None, pattern], exposure[partners[group]][..., pattern]
        correlation[group] = np.nan_to_num(spearman(own, paired))
    dominant = shares.argmax(axis=1)
    agrees = exposure.argmax(axis=1)[partners] == dominant[:, None]
    both = np.stack([correlation, agrees], axis=2)
    permuted = tester.compare(samples, both[:, 0], both[:, 1:], **_AGREEMENT)
    # The commonest is picked by these same samples, so every guess is tested and corrected for.
    commonest, guesses = int(np.bincount(dominant).argmax()), np.eye(len(names))[dominant]
    named = both[:, 0, 1:].repeat(len(names), axis=1)
    guessed = tester.compare(samples, named, guesses[:, None], **_AGREEMENT)

    findings, naming = {}, "names the modality with the largest Shapley share"
    for key, compared, column, does, control in (
        ("correlation", permuted, 0, "orders the modalities as their shares do", "chance"),
        ("agreement", permuted, 1, naming, "chance"),
        ("over_commonest", guessed, commonest, naming, f"always naming {names[commonest]}"),
    ):
        lead, unit = ("It is right in", "%") if does == naming else ("The rank correlation is", "")
        own, other = amount(compared.target[column], unit), amount(compared.control[column], unit)
        rival = "with the samples permuted" if compared is permuted else "for that guess"
        fields = {"unit": "points" if unit else "", "target": "the router", "control": control}
        findings[f"router_{key}"] = stated(
            compared.finding(column, good="above", **fields),
            worded(_ROUTER, does, control),
            f"{lead} {own}, against {other} {rival}.",
        )
    metrics = {
        "samples": len(samples),
        "exposure_shares": dict(zip(names, exposure.mean(axis=0), strict=True)),
        "correlation": permuted.target[0],
        "agreement": permuted.target[1],
    }
    return findings, {"router": metrics}


def _partners(present: Bools, rng: np.random.Generator) -> Integers:
    """Samples × (itself, then permutations among the samples that have the same modalities)."""
    partners = np.tile(np.arange(len(present))[:, None], 1 + _PERMUTATIONS)
    for pattern in np.unique(present, axis=0):
        group = (present == pattern).all(axis=1)
        partners[group, 1:] = rng.permuted(partners[group, 1:], axis=0)
    return partners


def router_sentence(findings: Mapping[str, Finding]) -> str:
    """Whether the router's weights are a faithful explanation, in time and across modalities."""
    deletion = findings["router_deletion_auc"].verdict
    names = ("router_agreement", "router_over_commonest")
    modalities = all(name in findings and findings[name].verdict == "above" for name in names)
    is_split = (deletion == "above") != modalities
    if deletion == "above" or modalities:
        verdict = "are only in part" if is_split else "are, by these tests,"
    else:
        verdict = "are not shown to be" if deletion == "unclear" else "are not"
    return (
        f"The router's weights {verdict} a faithful explanation: deleting the bins that they "
        f"favour {_COSTS[deletion]} than deleting random spans, {'but' if is_split else 'and'} "
        f"they {'name' if modalities else 'are not shown to name'} a sample's dominant modality "
        "more often than both permuted samples and a constant guess do."
    )
