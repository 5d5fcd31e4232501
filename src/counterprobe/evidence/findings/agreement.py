"""Do the router's weights name the modalities that Shapley values do?"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from counterprobe.arrays import Bools, Integers
from counterprobe.evidence.correlation import spearman
from counterprobe.evidence.findings.draws import Tester
from counterprobe.report import counted, number, percent
from counterprobe.runs import Finding
from counterprobe.stats import random_stream

_PERMUTATIONS = 20


def agreement_findings(
    shapley: pd.DataFrame, router: pd.DataFrame, tester: Tester
) -> tuple[dict[str, Finding], dict[str, Any]]:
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
    permuted = tester.compare(samples, both[:, 0], both[:, 1:])
    # The commonest is picked by these same samples, so every guess is tested and corrected for.
    commonest, guesses = int(np.bincount(dominant).argmax()), np.eye(len(names))[dominant]
    guessed = tester.compare(samples, both[:, 0, 1:].repeat(len(names), axis=1), guesses[:, None])

    named = (
        "The router names the modality with the largest Shapley share in "
        f"{percent(permuted.target[1])} of {counted(len(samples), 'sample')}"
    )
    texts = (
        f"The rank correlation of a sample's exposure shares with its Shapley shares is "
        f"{number(permuted.target[0])}, against {number(permuted.control[0])} with the samples "
        f"permuted ({permuted.figures(0)}).",
        f"{named}, against {percent(permuted.control[1])} with the samples permuted "
        f"({permuted.figures(1)}).",
        f"{named}; always naming {names[commonest]} is right in "
        f"{percent(guessed.control[commonest])} ({guessed.figures(commonest)}).",
    )
    findings = {
        "router_correlation": Finding.of(permuted.result, 0, texts[0]),
        "router_agreement": Finding.of(permuted.result, 1, texts[1]),
        "router_over_commonest": Finding.of(guessed.result, commonest, texts[2]),
    }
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
    passed = (deletion == "above") + modalities
    failed = "are not" if deletion == "below" else "are not shown to be"
    verdict = (failed, "are only in part", "are, by these tests,")[passed]
    cost = {"above": "costs more", "below": "costs less", "unclear": "is not shown to cost more"}
    return (
        f"The router's weights {verdict} a faithful explanation: deleting the bins that they "
        f"favour {cost[deletion]} than deleting random spans, {'but' if passed == 1 else 'and'} "
        f"they {'name' if modalities else 'are not shown to name'} a sample's dominant modality "
        "more often than both permuted samples and a constant guess do."
    )
