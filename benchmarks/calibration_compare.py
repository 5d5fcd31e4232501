"""How often `compare` finds a difference between two runs that have none, and one that is planted.

    python -m benchmarks.calibration_compare RUN [--draws 200] [--planted 2]

RUN is a finished grounding run of a real model. Two runs on other data are two sets of its
questions, drawn with replacement. Two runs on the same data are two draws of a target from the
same questions' controls. `--planted` multiplies one run's effect over the last third of the layers.
"""

import argparse
from functools import partial

import numpy as np
import pandas as pd

import counterprobe
from benchmarks.calibration_grounding import RESAMPLES, Design, findings_of
from counterprobe.comparisons import differences
from counterprobe.comparisons.scores import match
from counterprobe.grounding.results.scores import curve_scores
from counterprobe.stats import random_stream
from tests.grounding.series import curve

CASES = {"paired, 24": None, "not paired, 24 and 12": (24, 12), "not paired, 100 and 8": (100, 8)}


def two_runs(design, sizes, planted, rng):
    if sizes is None:
        values, labels = design.drawn(24, rng)
        enough = ~np.isnan(values[:, 2, 0])
        studies = [design.null(values[enough], labels[enough], rng) for _ in range(2)]
    else:
        studies = [design.drawn(size, rng) for size in sizes]
    studies[1][0][:, 0, -(len(design.truth) // 3) :] += np.log(planted)
    for number, (values, labels) in enumerate(studies):
        known_as = pd.Series(np.arange(len(labels)) + 10**6 * number * bool(sizes))
        yield curve_scores(curve(np.exp(values), labels), known_as, 0, {"noun": "question"})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=counterprobe.Run)
    parser.add_argument("--finding", default="words")
    parser.add_argument("--draws", type=int, default=200)
    parser.add_argument("--planted", type=float, default=1)
    options = parser.parse_args()
    differences.contrast = partial(differences.contrast, resamples=RESAMPLES)
    design = Design(dict(findings_of(options.run))[options.finding])
    quiet = pd.DataFrame({"at_noise_floor": np.zeros(2 * len(design.truth))})
    for name, sizes in CASES.items():
        found = 0
        for draw in range(options.draws):
            runs = two_runs(design, sizes, options.planted, random_stream(0, name, draw))
            first, second = match(dict(zip("ab", runs, strict=True))).values()
            found += differences.difference(second, first, quiet, draw)["p"].min() <= 0.05
        print(f"{name} images, planted {options.planted}×: {found / options.draws:.1%}", flush=True)


if __name__ == "__main__":
    main()
