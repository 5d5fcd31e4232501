"""False verdicts, coverage and power of `heads` and of the repairs, on generated arrays.

    python -m benchmarks.calibration_repairs [--draws 200]

Every draw makes the probe's own choice on each half of the images, and tests it on the other.
"""

import argparse
from dataclasses import replace

import numpy as np
import pandas as pd

from counterprobe.grounding.method.probe import Description
from counterprobe.grounding.method.probes.fastv import FastV
from counterprobe.grounding.method.probes.heads import Heads, first_of, random_like
from counterprobe.grounding.method.probes.vcd import Vcd, matching_bias
from counterprobe.grounding.method.readouts import ANSWER
from counterprobe.grounding.results.effects import effects
from counterprobe.grounding.results.repairs import against_plain
from counterprobe.grounding.results.series import LABELS, Series

ASKED = 4


def series_of(probe, scores, plain):
    samples = np.arange(len(scores))
    units = pd.DataFrame({"sample": samples, "cluster": samples // ASKED, "right": plain > 0})
    columns, scores = pd.DataFrame([dict.fromkeys(LABELS)]), scores[..., None]
    described = Description.of(probe)
    right, edited = (scores > 0) * 1.0, not described.repair
    return Series(described, ANSWER, units, columns, scores, edits_target=edited, correct=right)


def clustered(rng, images, *shape):
    """Half of the variance is the image's own."""
    shared = rng.normal(size=(images, *shape)).repeat(ASKED, axis=0)
    return (shared + rng.normal(size=shared.shape)) / 2**0.5


def heads(rng, images, planted, shape=(32, 15), factors=0):
    """With `factors`, heads rise and fall together, which ties the halves most."""
    worth = clustered(rng, images, *shape)
    if factors:
        loadings = rng.normal(size=(*shape, factors))
        worth = 0.2 * worth + np.einsum("lhf,qf->qlh", loadings, clustered(rng, images, factors))
    count, half = Heads().count(worth[0].size), np.arange(len(worth)) // ASKED % 2
    worth += planted * first_of(rng.random(shape), count)
    chosen = [first_of(worth[half != own].mean(axis=0), count) for own in (0, 1)]
    sets = ([chosen[own], *(random_like(chosen[own], rng) for _ in range(4))] for own in half)
    lost = np.array([[w[s].sum() for s in own] for w, own in zip(worth, sets, strict=True)])
    series = series_of(Heads(), -lost, np.ones(len(lost)))
    unwidened = replace(series, probe=replace(series.probe, chooses_by_result=False))
    return {"heads": series} | ({} if planted else {"not widened": unwidened})


def masks(rng, images, planted):
    """As `fastv` and `vgrefine`: every mask adds noise of its own to the plain score."""
    signal = 1 + clustered(rng, images)[:, None] + 0.7 * clustered(rng, images, 5)
    signal[:, 1] += planted
    series = series_of(FastV(), signal[:, 1:], signal[:, 0]).of_right_answers(0.05)
    return {"NAME": series, "NAME_vs_plain": against_plain(series)}


def shifts(rng, images, planted):
    """As `vcd`: a shift towards yes of a model that says no too often, which a bias does too."""
    sign, half = np.tile([1, -1], images * ASKED // 2), np.arange(images * ASKED) // ASKED % 2
    odds = sign - 0.8 + clustered(rng, images)[:, None].T + 0.4 * clustered(rng, images, 2).T
    plain, repaired = odds[0], odds[1] + 0.8 + planted * sign
    both = np.c_[np.zeros(len(plain)), plain]
    fitted = [matching_bias(both[half != own], repaired[half != own] > 0) for own in (0, 1)]
    control = plain + np.diff(fitted)[half, 0]
    series = series_of(Vcd(), sign[:, None] * np.c_[repaired, control], sign * plain)
    return {"vcd": series.of_right_answers(0.05)}


CASES = {
    "independent heads": (heads, {}, 0.6),
    "heads that move together": (heads, {"factors": 1}, 0.6),
    "masks": (masks, {}, 1.0),
    "a shift": (shifts, {}, 1.0),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--draws", type=int, default=200)
    draws = parser.parse_args().draws
    for case, (make, options, size) in CASES.items():
        for images in (16, 64):
            rng, rows = np.random.default_rng(images), []
            for seed, planted in enumerate([0] * draws + [size] * (draws // 4)):
                for name, series in make(rng, images, planted, **options).items():
                    row = effects(series, seed, resamples=1999).iloc[0]
                    found = row["verdict"] in (("above",) if planted else ("above", "below"))
                    rows.append((name, "power" if planted else "false", found))
                    if not planted:
                        rows.append((name, "covers", row["low"] <= 0 <= row["high"]))
            shares = pd.DataFrame(rows).groupby([0, 1])[2].mean().mul(100).round(1)
            print(case, images, shares.to_dict(), flush=True)
