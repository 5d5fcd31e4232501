"""False positives, coverage and power of the three tests, on generated data.

python benchmarks/contrast_false_positives.py [--draws 400] [--only nulls skew ...]
"""

import argparse
from itertools import product

import numpy as np

from counterprobe.stats import contrast
from counterprobe.stats.donors import donor_contrast
from counterprobe.stats.student import unpaired

COLUMNS, CONTROLS, RESAMPLES = 32, 6, 399
EFFECTS = {
    "normal": (lambda rng, shape: rng.normal(1.5, 1, shape), 1.5),
    "log-normal": (lambda rng, shape: rng.lognormal(size=shape), np.exp(0.5)),
    "normal, mean 0": (lambda rng, shape: rng.normal(size=shape), 0),
    "log-normal, mean 0": (lambda rng, shape: rng.lognormal(size=shape) - np.exp(0.5), 0),
}


def paired(gains, rng, noise=0.1, **options):
    values = rng.normal(0, noise, (len(gains), 5, gains.shape[1]))
    target, controls = values[:, 0] + gains, values[:, 1:]
    return contrast(target, controls, scale="linear", resamples=RESAMPLES, **options)


def with_donors(gains, rng, noise=0.1, **options):
    own = np.arange(len(gains))
    shown = np.stack([own // 4 * 4 + (own + step) % 4 for step in range(4)], axis=1)
    scores = rng.normal(0, noise, shown.shape) + gains * [1, 0, 0, 0]
    return donor_contrast(scores, shown, resamples=RESAMPLES, **options)


def right_with_donors(gains, rng, noise=0, **options):
    """A cluster with a gain of 1 is right only with its own input, and with -1 only without."""
    own = np.arange(len(gains))
    shown = np.stack([own // 4 * 4 + (own + step) % 4 for step in range(4)], axis=1)
    return donor_contrast(gains * [1, -1, -1, -1] > 0, shown, resamples=RESAMPLES, **options)


def not_paired(gains, rng, noise=0.1, **options):
    others = rng.normal(0, noise, (100, gains.shape[1]))
    return unpaired(gains, np.arange(len(gains)), others, np.arange(100), **options)


def null(rng, clusters):
    """Log-normal values, correlated across columns and within clusters of 1 to 5 samples."""
    labels = np.repeat(np.arange(clusters), rng.integers(1, 6, clusters))
    shape = (len(labels), CONTROLS + 1)
    drift = rng.normal(size=(*shape, COLUMNS)).cumsum(axis=2) / np.arange(1, COLUMNS + 1) ** 0.5
    shared = rng.normal(size=(clusters, CONTROLS + 1, 1)) + rng.normal(size=(clusters, 1, 1))
    values = np.exp(0.8 * drift + 0.5 * shared[labels])
    return values[:, 0], values[:, 1:], labels


def nulls(draws):
    print("clusters  scale   false positives  finds 2× in one column")
    for clusters, scale in product((12, 30, 100), ("log", "linear")):
        rng, alarms, finds = np.random.default_rng(clusters), [], []
        for seed in range(draws):
            target, controls, labels = null(rng, clusters)
            options = {"clusters": labels, "scale": scale, "seed": seed, "resamples": RESAMPLES}
            alarms.append(contrast(target, controls, **options).p.min() <= 0.05)
            if seed % 2 == 0:
                target[:, 20] *= 2
                finds.append(contrast(target, controls, **options).verdict[20] == "above")
        print(f"{clusters:>8}  {scale:<6}{np.mean(alarms):>17.1%}{np.mean(finds):>24.1%}")


def skew(draws):
    print("coverage / any verdict, at 8 and 24 clusters")
    designs = (paired, 1), (paired, 8), (with_donors, 1), (not_paired, 1)
    for (test, columns), (name, (drawn, truth)) in product(designs, EFFECTS.items()):
        line = f"{test.__name__}, {columns} columns, {name}:"
        for clusters in (8, 24):
            rng = np.random.default_rng(clusters)
            studies = [test(drawn(rng, (clusters, columns)), rng) for _ in range(draws)]
            covered = np.mean([((s.low <= truth) & (truth <= s.high)).all() for s in studies])
            line += f"  {covered:.1%} / {np.mean([s.p.min() <= 0.05 for s in studies]):.1%}"
        print(line, flush=True)


def cancelling(draws):
    print("verdicts on right answers that cancel, at 8, 24 and 100 clusters")
    for changed in (0.1, 0.5):
        line, shares = f"{changed:.0%} changed:", [changed / 2, 1 - changed, changed / 2]
        for clusters in (8, 24, 100):
            rng = np.random.default_rng(clusters)
            gains = rng.choice([-1, 0, 1], (draws, clusters, 1), p=shares)
            found = [right_with_donors(own, rng, margin=0.05).p[0] <= 0.05 for own in gains]
            line += f"  {np.mean(found):.1%}"
        print(line, flush=True)


def margin(draws):
    print("share that is negligible by a margin of 0.05, at 80, 200 and 600 clusters")
    kinds = {
        "one in 20 has an effect of 1": lambda rng, shape: (rng.random(shape) < 0.05) * 1.0,
        "all have about 0.05": lambda rng, shape: rng.normal(0.05, 0.2, shape),
        "no effect, one in 20 differs": lambda rng, shape: rng.choice(
            [-1.0, 0, 1], shape, p=[0.025, 0.95, 0.025]
        ),
    }
    for test, (name, drawn) in product((paired, with_donors, not_paired), kinds.items()):
        line = f"{test.__name__}, {name}:"
        for clusters in (80, 200, 600):
            rng = np.random.default_rng(clusters)
            studies = (test(drawn(rng, (clusters, 1)), rng, 0, margin=0.05) for _ in range(draws))
            line += f"  {np.mean([s.verdict == ('negligible',) for s in studies]):.1%}"
        print(line, flush=True)


def more(draws):
    print("unclear studies of 8 and 24 clusters: the share that `more` settles, and its median")
    for helps, harms in ((0.2, 0.1), (0.3, 0), (0.05, 0), (0.02, 0.02), (0.1, 0.1), (0, 0)):
        line, shares = (
            f"{helps:.0%} helped and {harms:.0%} harmed:",
            [helps, 1 - helps - harms, harms],
        )
        for clusters in (8, 24):
            rng, settled, asked = np.random.default_rng(clusters), [], []
            for gains in rng.choice([1.0, 0, -1], (draws // 4, 6000, 1), p=shares):
                if extra := paired(gains[:clusters], rng, 0, margin=0.05).more[0]:
                    found = paired(gains[: clusters + extra], rng, 0, margin=0.05)
                    settled.append(found.verdict != ("unclear",))
                    asked.append(extra)
            line += f"  {np.mean(settled):.0%} ({np.median(asked):.0f})"
        print(line, flush=True)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (nulls, skew, cancelling, margin, more)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--draws", type=int, default=400)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    arguments = parser.parse_args()
    for chosen in arguments.only:
        parts[chosen](arguments.draws)
