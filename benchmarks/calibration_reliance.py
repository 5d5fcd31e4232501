"""False positives and power of `needs_MODALITY` and `cross_modal`, over whole studies.

    python benchmarks/calibration_reliance.py null|power|product [--draws N]

Each draw generates new samples, and the study's own code deals them into blocks, runs the
predictor on their mixtures and makes the findings. A sample's modality is one number. The label
follows `text` with noise, and in the power studies also `audio` and the product of the two.

Under the null the predictor uses `audio` as much as `text`, and has a small product of the two.
Neither says anything about the label, so both findings are false. The clips of one video have
nearly the same modalities and label noise.
"""

import argparse
import time
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd
import pyarrow as pa
import torch

from counterprobe.evidence import Evidence
from counterprobe.evidence.data.samples import Sample, Stream
from counterprobe.evidence.job import deal_mixes
from counterprobe.evidence.results.findings import Tester
from counterprobe.evidence.results.reliance import reliance_findings
from counterprobe.evidence.worker import Plan, Worker
from counterprobe.stats import random_stream

NAMES = ("text", "audio", "vision")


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
            streams = {
                name: Stream(np.full((1, 1), value, "f4"), np.ones(1, bool), 0, 1)
                for name, value in zip(NAMES, values, strict=False)
            }
            yield Sample("generated", streams, str(video), label=int(truth > 0), intensity=truth)


def study(case, draw):
    samples = list(generate(case, random_stream(0, "reliance", repr(case), draw)))
    settings = Evidence("generated", predictor(case), seed=draw)
    worker = Worker(Plan(settings, samples[0], None, {}, (), 2, None))
    clusters = pd.Series([sample.cluster for sample in samples])
    results = [
        r for mix in deal_mixes(settings, samples, clusters, case.output) for r in worker(mix)
    ]
    donors, additive = (
        pa.concat_tables(result.tables[name] for result in results).to_pandas()
        for name in ("donors", "additive")
    )
    donors = donors[donors.modality == "audio"]
    findings = reliance_findings(donors, additive, Tester(clusters, draw), case.output)[0]
    verdicts = ("above",) if case.signal else ("above", "below")
    return {name: finding.verdict in verdicts for name, finding in findings.items()}


NULL = Case(24)
PARTS = {
    "null": [NULL, replace(NULL, videos=12, most_clips=4, modalities=3, output="intensity")],
    "power": [Case(videos, signal=1) for videos in (12, 24, 64)],
    "product": [Case(12, signal=1, only_product=True)],
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=PARTS)
    parser.add_argument("--draws", type=int, default=1000)
    options = parser.parse_args()
    for case in PARTS[options.part]:
        rates = pd.DataFrame(study(case, draw) for draw in range(options.draws)).mean()
        print(f"\n{case}, {options.draws:,} draws\n{rates.map('{:.1%}'.format).to_string()}")
        print(f"{time.process_time():.0f} s of CPU so far", flush=True)


if __name__ == "__main__":
    main()
