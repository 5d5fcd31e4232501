"""How often the tests on descriptions give a verdict, on generated mentions.

python -m benchmarks.calibration_mentions [--draws 400] [--repairs]
"""

import argparse

import numpy as np
import pandas as pd

from counterprobe.grounding.method.hallucination import at_equal_position, at_equal_recall

CURVES = {
    "flat": lambda position: 0 * position + 2.0,
    "decay": lambda position: 8 * np.exp(-position / 30),
    "step": lambda position: 4.0 * (position < 60),
}


def generated_mentions(rng, images, curve="flat", effect=0.0):
    """Hallucinations come late, and an image shares some of its noise, which is skewed."""
    cluster = np.repeat(np.arange(images), rng.integers(1, 7, images))
    position = (180 * rng.random(len(cluster)) ** 1.5).astype(int)
    prone = rng.normal(size=images)[cluster]
    present = rng.logistic(size=len(cluster)) + prone > (position - 130) / 40
    noise = rng.gamma(2, 1, len(cluster)) + rng.normal(size=images)[cluster]
    dependence = CURVES[curve](position) + effect * present + noise
    columns = {"position": position, "present": present, "dependence": dependence}
    return pd.DataFrame({"sample": cluster, "cluster": cluster} | columns)


def generated_repair(rng, images, kind):
    """A repair that is `shorter`, writes `other` texts that are no better, or is `better`."""
    plain = generated_mentions(rng, images)
    other = plain if kind != "other" else generated_mentions(rng, images)
    kept = other["position"] < 110
    if kind == "better":
        kept = other["present"] | (rng.random(len(other)) < 0.4)
    return plain, other[kept], pd.Series(range(images))


def shares(verdicts):
    return " ".join(
        f"{v} {100 * verdicts.count(v) / len(verdicts):.1f} %" for v in ("above", "below")
    )


def main(draws, only_repairs):
    rng = np.random.default_rng(0)
    for images in (24, 66) if only_repairs else (24, 66, 300):
        for curve, effect in [] if only_repairs else [*((c, 0) for c in CURVES), ("decay", 2)]:
            rows = (generated_mentions(rng, images, curve, effect) for _ in range(draws))
            verdicts = [at_equal_position(own).verdict[0] for own in rows]
            print(f"mentions, {images} images, {curve}, {effect} nats: {shares(verdicts)}")
        for kind in ("shorter", "other", "better"):
            pairs = (generated_repair(rng, images, kind) for _ in range(draws // 2))
            verdicts = [at_equal_recall(*pair, 0, 0.05)[0].verdict[0] for pair in pairs]
            print(f"repair, {images} images, {kind}: {shares(verdicts)}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--draws", type=int, default=400)
    parser.add_argument("--repairs", action="store_true", help="only those, on the smaller sizes")
    arguments = parser.parse_args()
    main(arguments.draws, arguments.repairs)
