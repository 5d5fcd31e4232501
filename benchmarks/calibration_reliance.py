"""False positives and power of `needs_MODALITY` and `cross_modal`, over whole studies.

    python benchmarks/calibration_reliance.py null|power|product|margin [--draws N]

Each draw generates new samples, and the study's own code deals them into blocks, runs the
predictor on their mixtures and makes the findings. A sample's modality is one number. The label
follows `text` with noise, and in the power studies also `audio` and the product of the two.

Under the null the predictor uses `audio` as much as `text`, and has a small product of the two.
Neither says anything about the label, so both findings are false. The clips of one video have
nearly the same modalities and label noise. With 8 modalities the labels are coin flips, and any
verdict on any modality counts. For `margin` the predictor is right where audio is loud and says
nothing elsewhere, so that audio is worth exactly the margin of 5 points.
"""

import argparse
import time
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import torch

from counterprobe.evidence import Evidence
from counterprobe.evidence.data.samples import Dataset, Sample, Stream
from counterprobe.evidence.method.reliance import dealt
from counterprobe.evidence.results.reliance import Reliance
from counterprobe.evidence.results.tester import Tester
from counterprobe.evidence.worker import Mix, Worker
from counterprobe.evidence.worker.plan import Plan
from counterprobe.stats import random_stream

NAMES = ("text", "audio", "vision", *"abcde")


@dataclass(frozen=True)
class Case:
    videos: int
    most_clips: int = 1
    modalities: int = 2
    output: str = "class"
    signal: float = 0
    """The weight of audio, and of the product, in the label. Text's and the noise's are 1."""
    only_product: bool = field(default=False, repr=False)
    """The label and the predictor are the product alone, without noise."""


def predictor(case):
    weight, product = (case.signal, case.signal) if case.signal else (1, 0.05)

    def predict(features, visible):
        text, audio, *rest = (rows[:, 0, 0] for rows in features.values())
        total = text + weight * audio + product * text * audio + sum(rest) / 4
        total = text * audio if case.only_product else total
        return {"logits": torch.stack([-total, total], dim=1), "intensity": total}

    predict.obeys_visible = True
    return predict


def generate(case, rng):
    for video in range(case.videos):
        common = rng.normal(size=case.modalities + 1)
        for _ in range(rng.integers(1, case.most_clips + 1)):
            noise, *values = 0.9 * common + np.sqrt(1 - 0.9**2) * rng.normal(size=len(common))
            truth = values[0] + case.signal * values[1] * (1 + values[0]) + noise
            truth = values[0] * values[1] if case.only_product else truth
            truth = noise if case.modalities == len(NAMES) else truth
            streams = {
                name: Stream(np.full((1, 1), value, "f4"), np.ones(1, bool), 0, 1)
                for name, value in zip(NAMES, values, strict=False)
            }
            yield Sample("generated", streams, str(video), label=int(truth > 0), intensity=truth)


def study(case, draw):
    samples = list(generate(case, random_stream(0, "reliance", repr(case), draw)))
    settings = Evidence("generated", predictor(case), seed=draw)
    worker = Worker(Plan(settings, Dataset(Path("generated"), samples[:1], {}), 2))
    clusters = pd.Series([sample.cluster for sample in samples])
    mixes = (
        Mix({n: samples[n] for n in members}, owners, case.output)
        for members, owners in dealt(clusters, settings.donors, draw)
    )
    results = [result for mix in mixes for result in worker(mix)]
    donors, additive = (
        pa.concat_tables(result.tables[name] for result in results).to_pandas()
        for name in ("donors", "additive")
    )
    classes = case.output == "class"
    truth = pd.Series([sample.label if classes else sample.intensity for sample in samples])
    reliance = Reliance(Tester(clusters, draw), truth, classes, settings.margin)
    verdicts = ("above",) if case.signal else ("above", "below")
    if case.modalities == len(NAMES):
        found = (reliance.needs(donors, name, len(NAMES))[0] for name in NAMES)
        return {"any needs_": any(finding.verdict in verdicts for finding in found)}
    tested = reliance.needs(donors, "audio", case.modalities), reliance.cross_modal(additive, 7)
    made = {row["finding"]: finding.verdict in verdicts for finding, row in tested}
    return made | {key: tested[0][1][f"score_{key}"] for key in ("effect", "low", "high")}


def at_margin(draw, count=400):
    rng, clusters = random_stream(0, "margin", draw), pd.Series(range(count)).astype(str)
    labels, loud = rng.integers(2, size=count), rng.random(count) < 2 * Evidence.margin
    guesses = rng.integers(2, size=count)
    pairs = [
        (n, d) for members, owners in dealt(clusters, 7, draw) for n in owners for d in members
    ]
    own, lent = np.array(pairs).T
    right = np.where(loud[lent], labels[lent], guesses[own]) == labels[own]
    donors = pd.DataFrame({"sample": own, "donor": lent, "correct": right, "score": right - 1.0})
    reliance = Reliance(Tester(clusters, draw), pd.Series(labels), True, Evidence.margin)
    finding, row = reliance.needs(donors.assign(modality="audio"), "audio", 1)
    covered = row["accuracy_low"] <= Evidence.margin <= row["accuracy_high"]
    return {"negligible": finding.verdict == "negligible", "coverage": covered}


NULL = Case(24)
PARTS = {
    "null": [
        NULL,
        replace(NULL, videos=12, most_clips=4, modalities=3, output="intensity"),
        Case(16, modalities=len(NAMES)),
    ],
    "power": [Case(videos, signal=1) for videos in (12, 24, 64)],
    "product": [Case(12, signal=1, only_product=True)],
    "margin": [None],
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=PARTS)
    parser.add_argument("--draws", type=int, default=100)
    options = parser.parse_args()
    for case in PARTS[options.part]:
        rows = pd.DataFrame(study(case, n) if case else at_margin(n) for n in range(options.draws))
        if "effect" in rows:
            truth = rows.pop("effect").mean() * bool(case.signal)
            rows["coverage of needs_audio"] = (rows.pop("low") <= truth) & (
                truth <= rows.pop("high")
            )
        rates = rows.mean()
        print(f"\n{case}, {options.draws:,} draws\n{rates.map('{:.1%}'.format).to_string()}")
        print(f"{time.process_time():.0f} s of CPU so far", flush=True)


if __name__ == "__main__":
    main()
