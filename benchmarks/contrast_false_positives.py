"""How often `contrast` finds an effect that is not there, and one that is.

python benchmarks/contrast_false_positives.py
"""

import numpy as np

from counterprobe.stats import contrast

COLUMNS, DRAWS, SIMULATIONS = 32, 6, 1000


def null(rng, clusters):
    """Log-normal values, correlated across columns and within clusters of 1 to 5 samples."""
    labels = np.repeat(np.arange(clusters), rng.integers(1, 6, clusters))
    shape = (len(labels), DRAWS + 1)
    drift = rng.normal(size=(*shape, COLUMNS)).cumsum(axis=2) / np.arange(1, COLUMNS + 1) ** 0.5
    shared = rng.normal(size=(clusters, DRAWS + 1, 1)) + rng.normal(size=(clusters, 1, 1))
    values = np.exp(0.8 * drift + 0.5 * shared[labels])
    return values[:, 0], values[:, 1:], labels


print("clusters  scale   false positives  finds 2× in one column")
for clusters in (12, 30, 100):
    for scale in ("log", "linear"):
        rng, alarms, finds = np.random.default_rng(clusters), 0, 0
        for seed in range(SIMULATIONS):
            target, controls, labels = null(rng, clusters)
            options = {"clusters": labels, "scale": scale, "seed": seed, "resamples": 399}
            alarms += contrast(target, controls, **options).p.min() <= 0.05
            if seed % 5 == 0:
                target[:, 20] *= 2
                finds += 5 * (contrast(target, controls, **options).verdict[20] == "above")
        print(f"{clusters:>8}  {scale:<6}{alarms / SIMULATIONS:>17.1%}{finds / SIMULATIONS:>24.1%}")
