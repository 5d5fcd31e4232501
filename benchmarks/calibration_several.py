"""False positives, coverage and power of the findings on several images and on clips.

    python -m benchmarks.calibration_several [--draws 200] [--clusters 24] [--effect 0.5]

An image is a number here: how much it raises any score. A score is the sum of those shown, the
question's own level and noise, and the answer is right above 0. Donors are dealt as in a study.
"""

import argparse
from dataclasses import replace
from types import SimpleNamespace

import numpy as np

from counterprobe.grounding.method.donors import donors_of
from counterprobe.grounding.method.probes.image import wording_for
from counterprobe.grounding.results.effects import _tests
from counterprobe.stats.donors import donor_blocks
from counterprobe.stats.verdicts import columns_of
from tests.grounding.series import series_of

NOISE = 0.7


def scenes_of(count, most, clusters, rng):
    """A cluster has up to `most` records, which share their first image."""
    return {
        str(cluster): [
            (
                SimpleNamespace(cluster=str(cluster), digest=n, count=count),
                (first, *rng.normal(size=count - 1)),
            )
            for n in range(rng.integers(most) + 1)
        ]
        for cluster, first in enumerate(rng.normal(size=clusters))
    }


def single_images(count, most, clusters, effect, rng):
    """For each image's path, its scores and whose images they are of. The last has the effect."""
    scenes, scores, names = scenes_of(count, most, clusters, rng), [], []
    for dealt in donor_blocks(dict.fromkeys(scenes), 3, int(rng.integers(1e9))):
        block = [loaded for name in dealt for loaded in scenes[name]]
        gains = dict(zip(dealt, effect * rng.exponential(size=len(dealt)), strict=True))
        for scene, own in block:
            lent = [(scene, own), *donors_of(scene, block)]
            changes = np.array([shown for _, shown in lent]).T - np.array(own)[:, None]
            changes[-1, 1:] -= gains[scene.cluster]
            noise = rng.normal(0, NOISE, changes.shape)
            noise[:, 0] = noise[0, 0]
            scores.append(rng.normal() + sum(own) + changes + noise)
            names.append([other.cluster for other, _ in lent])
    names, scores = np.array(names, object), np.array(scores)
    return {str(n + 1): (scores[:, n], names[:, 0], names) for n in range(count)}


def rearranged(path, controls, clusters, effect, rng):
    """A cluster has up to three questions, which share each arrangement's own level."""
    owners = np.repeat(np.arange(clusters), rng.integers(1, 4, clusters))
    levels = rng.normal(0, NOISE, (clusters, 1 + controls))
    levels[:, 1:] -= effect * rng.exponential(size=(clusters, 1))
    scores = levels[owners] + rng.normal(0, NOISE / 2, (len(owners), 1 + controls))
    return {path: (scores + rng.normal(size=(len(owners), 1)), owners, None)}


CASES = {
    "image_N, 2 images": lambda *rest: single_images(2, 1, *rest),
    "image_N, 4 images": lambda *rest: single_images(4, 1, *rest),
    "image_N, 2, shared by 1-4 records": lambda *rest: single_images(2, 4, *rest),
    "image_order, video_frames": lambda *rest: rearranged("order", 1, *rest),
    "video_order": lambda *rest: rearranged("video_order", 3, *rest),
}


def tested(paths, seed, only_last):
    """For nats and for right answers, each path's row."""
    every = {str(n) for n in range(99)}
    wording = wording_for({0: every, max(len(paths), 2): every}, "image", 8)
    found = {"nats": [], "points": []}
    for path, (scores, clusters, donors) in [*paths.items()][-1 if only_last else 0 :]:
        scores = scores[..., None]
        fields = {"path": path, "donors": donors, "edits_target": False}
        series = series_of("image", "answer", scores, clusters, **fields)
        series = replace(series, probe=replace(series.probe, **wording), correct=(scores > 0) * 1.0)
        for unit, own in (("nats", series), ("points", series.of_right_answers(0.05))):
            columns = columns_of(*_tests(own, seed, 399))
            found[unit].append(SimpleNamespace(**{k: v[0] for k, v in columns.items()}))
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--draws", type=int, default=200)
    parser.add_argument("--clusters", type=int, default=24, help="over 72: no false positives")
    parser.add_argument("--effect", type=float, default=0.5, help="in nats; the margin is 0.2")
    given, rng = parser.parse_args(), np.random.default_rng(0)
    print(
        "case | unit | true effect | false positives | coverage | power | negligible at the margin"
    )
    for name, case in CASES.items():
        null, planted = (
            [tested(case(given.clusters, effect, rng), n, effect) for n in range(draws)]
            for effect, draws in (
                (0, given.draws * (given.clusters <= 72)),
                (given.effect, given.draws),
            )
        )
        for unit in ("nats", "points"):
            rows = [draw[unit][-1] for draw in planted]
            truth = given.effect if unit == "nats" else np.mean([row.effect for row in rows])
            outcomes = (
                [any(row.verdict in ("above", "below") for row in draw[unit]) for draw in null],
                [row.low <= truth <= row.high for row in rows],
                [row.verdict == "above" for row in rows],
                # As if the margin were the true effect.
                [max(row.high, -row.low) <= truth for row in rows],
            )
            shares = (f"{np.mean(own):.1%}" if own else "" for own in outcomes)
            print(name, unit, f"{truth:.3f}", *shares, sep=" | ", flush=True)


if __name__ == "__main__":
    main()
