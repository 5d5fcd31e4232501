"""How often the finding `order` and the rule for leaks are right, on generated answers.

python -m benchmarks.calibration_audit [--draws 40]
"""

import argparse

import numpy as np
import pandas as pd

from counterprobe.grounding.results.leaks import leaks, of_choices, of_yes_or_no
from counterprobe.stats import contrast


def blind_model(rng, answers, leaking, size, *, leaning=2.0, noise=1.0, cue=5.0, scored=True):
    """The evidence of a model that leans to the first letter, or to No, and reads the leaks.

    `size` is the number of choices, or 0 for yes or no. Its guess follows a choice's text.
    """
    count, options = len(answers), size or 2
    liking = rng.normal(0, noise / np.sqrt(2), (count, options))
    liking[np.arange(count), answers] += cue * leaking
    if not size:
        score = (liking[:, 1] - liking[:, 0] - leaning) * np.where(answers, 1, -1)
        rows = {"sample": range(count), "answer": np.where(answers, "yes", "no")}
        return of_yes_or_no(
            pd.DataFrame(rows | {"score": score if scored else np.nan, "correct": score > 0})
        )
    shown = (np.arange(size)[:, None] + np.arange(size)) % size
    logits = liking[:, shown] + leaning * (np.arange(size) == 0)
    rows = {
        "sample": np.arange(count).repeat(size**2),
        "choice": np.tile(shown.ravel(), count),
        "right": (shown == answers[:, None, None]).ravel(),
        "picked": (logits == logits.max(axis=2, keepdims=True)).ravel(),
        "log_p": logits.ravel() if scored else np.nan,
    }
    return of_choices(pd.DataFrame(rows), size)


def dropped(seed, size, share, *, count=200, models=1, yes=0.5, **model):
    """The shares of the leaks and of the sound questions that go."""
    rng = np.random.default_rng(seed)
    answers = rng.integers(size, size=count) if size else (rng.random(count) < yes) * 1
    leaking = np.arange(count) < share * count
    found = leaks([blind_model(rng, answers, leaking, size, **model) for _ in range(models)])
    gone = found["leak"].to_numpy()
    return gone[leaking].sum() / max(leaking.sum(), 1), gone[~leaking].mean()


def order_verdict(seed, images, size, gain):
    """Three questions an image, of a model that leans to A and gains in the published order."""
    rng = np.random.default_rng(seed)
    clusters = np.arange(images).repeat(3)
    skill = rng.normal(0.5, 1, images)[clusters] + rng.normal(0, 1, len(clusters))
    letter = (rng.integers(size, size=(len(clusters), 1)) - np.arange(size)) % size
    pull = skill[:, None] + (letter == 0) + gain * (np.arange(size) == 0)
    right = (pull + rng.logistic(size=pull.shape) > 0) * 1.0
    options = {"scale": "linear", "margin": 0.05, "resamples": 999, "seed": seed}
    return contrast(right[:, 0], right[:, 1:], clusters=clusters, **options).verdict[0]


def main(draws):
    for size in (2, 4):
        for gain in (0, 1):
            found = [order_verdict(seed, 50, size, gain) for seed in range(5 * draws)]
            share = np.isin(found, ["above", "below"]).mean()
            print(f"order, {size} choices, gain {gain}: a verdict in {share:.1%}")
    cases = {
        "one model": {},
        "a weak cue": {"cue": 3},
        "a weak cue, three models": {"cue": 3, "models": 3},
        "text only": {"scored": False},
    }
    for name, options in cases.items():
        for size in (0, 2, 3, 4):
            planted, absent = (
                np.array([dropped(seed, size, share, **options) for seed in range(draws)])
                for share in (0.2, 0)
            )
            print(
                f"{name}, {size or 'yes or no'}: {planted[:, 0].mean():.1%} of leaks and "
                f"{planted[:, 1].mean():.1%} of sound questions go; with no leak, "
                f"{absent[:, 1].mean():.2%}, and any in {(absent[:, 1] > 0).mean():.0%} of studies"
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--draws", type=int, default=40)
    main(parser.parse_args().draws)
