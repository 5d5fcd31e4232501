"""False positives and power of each evidence finding, beside the practice without a control.

    python benchmarks/calibration_evidence.py [--draws 1000] [--samples 24]

A draw is one study of generated samples: two modalities of 20 bins, and two clips to a video. The
predictor saturates in the sum of its visible bins' worth, which is skewed and is higher in one
planted span. A ranking is smooth noise plus `signal` times the truth, so at signal 0 every
finding is false. Spans, tests and findings are the study's own; only occlusion is replaced.
"""

import argparse
import os
from collections import Counter

import numpy as np
import pandas as pd
from scipy.ndimage import uniform_filter1d
from scipy.stats import binomtest, ttest_1samp

from counterprobe.evidence.cells import Cells
from counterprobe.evidence.faithfulness import MEASURES, deletion_tests
from counterprobe.evidence.findings.agreement import agreement_findings
from counterprobe.evidence.findings.deletion import deletion_findings
from counterprobe.evidence.findings.draws import Tester
from counterprobe.evidence.findings.learning import span_findings, untrained_findings
from counterprobe.evidence.learnt import map_similarity, top_bin_inside
from counterprobe.stats import random_stream

BINS, SPAN, CONTROLS = 20, 3, 10
NAMES = ("audio", "vision")
CELLS = Cells(dict.fromkeys(NAMES, np.ones(BINS, bool)))


def smooth_noise(rng):
    return np.sqrt(3) * uniform_filter1d(rng.normal(size=(2, BINS)), 3, mode="wrap").ravel()


def one_sample(rng, size, signal):
    """`size` is the scale of the predictor's output, which a video's clips share."""
    planted = np.roll(np.arange(BINS) < SPAN, rng.integers(BINS))
    worth = rng.exponential(0.02, 2 * BINS) + 0.2 * np.tile(planted, 2)
    scores = smooth_noise(rng) + signal * np.tile(planted, 2)

    def drops(masks):
        return size * (np.tanh(worth.sum() / 2) - np.tanh(masks @ worth / 2))

    tests = deletion_tests(drops, CELLS, scores, "absolute", CONTROLS, rng)
    untrained = smooth_noise(rng) + signal * np.tile(planted, 2)
    return {measure: getattr(tests, measure) for measure in MEASURES} | {
        "similarity": map_similarity(scores, untrained, CELLS, CONTROLS, rng),
        "hit": top_bin_inside(scores[:BINS], np.arange(BINS), planted, "absolute"),
        "whole": drops(np.zeros((1, 2 * BINS)))[0],
    }


def one_study(rng, samples, signal):
    """Whether each finding is made: with its control, and as it is often made without."""
    sizes = rng.lognormal(0, 0.5, samples // 2).repeat(2)
    found = [one_sample(rng, size, signal) for size in sizes]
    values = {key: np.array([sample[key] for sample in found]) for key in found[0]}
    numbers = np.arange(samples)
    tester = Tester(pd.Series(numbers // 2), int(rng.integers(1 << 30)))
    draws = pd.DataFrame({key: values[key].ravel() for key in (*MEASURES, "similarity")})
    draws = draws.assign(sample=numbers.repeat(CONTROLS + 1), method="occlusion", output="class")
    spans = pd.DataFrame({"sample": numbers, "hit": values["hit"], "chance": SPAN / BINS})
    # Audio usually dominates, for the router as for Shapley values.
    lean, noise = rng.normal(size=(2, samples))
    audio = 1 / (1 + np.exp(-0.7 - np.stack([lean, (noise + signal * lean) / np.hypot(1, signal)])))
    share, exposure = np.stack([audio, 1 - audio], axis=2).reshape(2, -1)
    pairs = pd.DataFrame({"sample": numbers.repeat(2), "modality": NAMES * samples})

    findings = deletion_findings(draws, tester, "logit")[0]
    findings |= span_findings(spans.assign(modality="audio", predictor="trained"), tester)[0]
    findings |= untrained_findings(draws, tester)[0]
    shapley, router = pairs.assign(share=share, present=True), pairs.assign(exposure=exposure)
    findings |= agreement_findings(shapley, router, tester)[0]
    controlled = {name: finding.verdict != "unclear" for name, finding in findings.items()}
    # This one's claim is one-sided: a router that knows nothing is truly below a constant guess.
    controlled["router_over_commonest"] = findings["router_over_commonest"].verdict == "above"

    def above_zero(differences):
        return ttest_1samp(differences, 0, alternative="greater").pvalue < 0.05

    agreed = int(((audio[0] > 0.5) == (audio[1] > 0.5)).sum())
    return controlled, {
        "comprehensiveness": above_zero(values["comprehensiveness"][:, 0]),
        "sufficiency": above_zero(values["whole"] - values["sufficiency"][:, 0]),
        "deletion_auc": above_zero(values["deletion_auc"][:, 0]),
        # Showing an example in which the top bin is the right one.
        "known_spans_audio": values["hit"].any(),
        "router_agreement": binomtest(agreed, samples, 0.5, "greater").pvalue < 0.05,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--draws", type=int, default=1000)
    parser.add_argument("--samples", type=int, nargs="+", default=[24])
    parser.add_argument("--signals", type=float, nargs="+", default=[0, 1])
    options = parser.parse_args()
    for samples in options.samples:
        for signal in options.signals:
            controlled, bare = Counter(), Counter()
            for draw in range(options.draws):
                rng = random_stream(0, "calibration", samples, str(signal), draw)
                for counter, made in zip(
                    (controlled, bare), one_study(rng, samples, signal), strict=True
                ):
                    counter.update({name: int(yes) for name, yes in made.items()})
            rates = pd.DataFrame({"counterprobe": controlled, "no control": bare}) / options.draws
            print(
                f"\n{samples} samples, signal {signal}: {'power' if signal else 'false positives'}"
            )
            print(rates.to_string(float_format="{:.1%}".format, na_rep="–"), flush=True)
    print(f"\n{options.draws:,} draws each; load average {os.getloadavg()[0]:.1f}")


if __name__ == "__main__":
    main()
