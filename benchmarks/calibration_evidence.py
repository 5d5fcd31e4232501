"""False positives and power of each evidence finding, beside the practice without a control.

    python benchmarks/calibration_evidence.py null|power [--draws N]

A generated sample has three modalities of 20 bins. Each bin holds its worth to the predictor, its
worth to the untrained copy, and the router's score for it, all independent. The predictor
saturates in the sum of the visible worth, and loses confidence when much is hidden, wherever.

- Under a null the router's ranking is random, so its findings are false, as are those on known
  spans and on that copy. Occlusion does find the bins that matter, so its findings are left out.
  The worth is `symmetric`, or `skewed` and positive. In a `central` case the spans and the large
  worth both lie near the middle, and have nothing else to do with each other.
- For power, one span of three bins in each modality is raised in all three columns, and the router
  leans towards the modalities with more worth.

The study's own code explains a pool of videos, occlusion and random spans included. A draw takes
some of those videos and makes the study's findings from their tables.
"""

import argparse
import time
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from scipy.ndimage import uniform_filter1d
from scipy.stats import binomtest, ttest_1samp

from counterprobe.evidence import Evidence
from counterprobe.evidence.data.samples import Dataset, Sample, Stream
from counterprobe.evidence.results.findings import explanation_findings
from counterprobe.evidence.results.tester import Tester
from counterprobe.evidence.settings import WIDTHS
from counterprobe.evidence.tables import first_output
from counterprobe.evidence.worker import Explain, Worker
from counterprobe.evidence.worker.plan import Plan
from counterprobe.stats import random_stream

NAMES, BINS, SPAN = ("text", "audio", "vision"), 20, 3
TABLES = ("faithfulness", "shapley", "known_spans", "span_bins", "untrained", "router")
WORTH, UNTRAINED, ROUTER, SIZE = range(4)
SPREAD = 0.1


@dataclass(frozen=True)
class Case:
    worth: str
    clips: int
    """To a video. Its clips have the same spans, and nearly the same worth and router scores."""
    signal: float = 0
    """The planted spans' mean height, in standard deviations of a bin's noise."""
    central: bool = field(default=False, repr=False)


def predictor(column):
    def predict(features, visible):
        rows = torch.stack(list(features.values()), dim=2)
        total = rows[..., column].sum(dim=(1, 2))
        # A window of occlusion costs no confidence, so that the ranking sees only the worth.
        shown = sum(mask.sum(dim=1) for mask in visible.values())
        sure = 0.2 * shown.clamp(max=len(NAMES) * BINS - max(WIDTHS))
        size = rows[..., SIZE].amax(dim=(1, 2))
        logit = size * (sure + total.tanh())
        return {
            "logits": torch.stack([logit, -logit], dim=1),
            "intensity": -size * (sure + total),
            "router": torch.nn.functional.pad(rows[..., ROUTER].softmax(dim=2), (0, 4)),
        }

    return predict


def video(case, rng):
    starts = rng.integers(BINS - SPAN + 1, size=(len(NAMES), 1))
    starts = 7 + starts % 4 if case.central else starts
    inside = (np.arange(BINS) >= starts) & (np.arange(BINS) < starts + SPAN)
    planted = case.signal * rng.exponential(size=starts.shape) * inside
    known = {"audio": starts[NAMES.index("audio")] + np.array([[0, SPAN]])}
    common, size = rng.normal(size=(3, len(NAMES), BINS)), rng.lognormal(0, 0.5)
    for _ in range(case.clips):
        noise = 0.99 * common + np.sqrt(1 - 0.99**2) * rng.normal(size=common.shape)
        noise[ROUTER] = np.sqrt(3) * uniform_filter1d(noise[ROUTER], 3, mode="wrap")
        values = noise + planted
        values[ROUTER] += case.signal * np.sqrt(3) * values[WORTH].mean(axis=1, keepdims=True)
        values[WORTH] *= np.exp(-(((np.arange(BINS) - 9.5) / 3) ** 2) * case.central)
        worth = values[:ROUTER]
        values[:ROUTER] = SPREAD * (worth if case.worth == "symmetric" else np.exp(worth) / 8)
        rows = np.dstack([*values, np.full(inside.shape, size)])
        streams = {
            name: Stream(own, np.ones(BINS, bool), 0, BINS, spans=known.get(name))
            for name, own in zip(NAMES, rows, strict=True)
        }
        yield Sample("generated", streams)


def explained_pool(case, size):
    rng = random_stream(0, "pool", repr(case))
    samples = [sample for _ in range(size // case.clips) for sample in video(case, rng)]
    study = Evidence("generated", predictor(WORTH), untrained=predictor(UNTRAINED), fill="zero")
    worker = Worker(Plan(study, Dataset(Path("generated"), samples[:1], {})))
    tables = defaultdict(list)
    for index, sample in enumerate(samples):
        made = worker.measure(Explain(index, sample), worker.untrained).tables.arrow()
        for name in TABLES:
            tables[name].append(made[name])
    pool = {name: pa.concat_tables(parts).to_pandas() for name, parts in tables.items()}
    if not case.signal:
        pool["faithfulness"] = pool["faithfulness"].query("method == 'router'")
    return pool


def uncontrolled(tables):
    """Whether each claim would be made without a control, and with every clip independent."""
    drops, shapley, tests, spans = {}, *map(tables.get, ("shapley", "faithfulness", "known_spans"))
    for (method, output), rows in tests[tests.draw == 0].groupby(["method", "output"]):
        prefix = "router_" if method == "router" else "intensity_" * (output == "intensity")
        whole = shapley[shapley.output == output].groupby("sample").value.sum().abs()
        drops[f"{prefix}comprehensiveness"] = rows.comprehensiveness
        drops[f"{prefix}sufficiency"] = whole.to_numpy() - rows.sufficiency
        drops[f"{prefix}deletion_auc"] = rows.deletion_auc
    p = ttest_1samp(np.column_stack(list(drops.values())), 0, alternative="greater").pvalue
    made = dict(zip(drops, p < 0.05, strict=True))
    # Showing an example in which the top bin is the right one.
    made["known_spans_audio"] = spans.hit[spans.predictor == "trained"].any()
    named, dominant = (
        values.to_numpy().reshape(-1, len(NAMES)).argmax(axis=1)
        for values in (tables["router"].exposure, first_output(shapley).share)
    )
    agreed = binomtest((named == dominant).sum(), len(named), 1 / len(NAMES), "greater")
    return made | {"router_agreement": agreed.pvalue < 0.05}


def rates(case, pool, samples, draws):
    """For power a verdict counts only in the true direction, and under a null in either."""
    videos = pool["router"]["sample"].max() // case.clips + 1
    controlled, bare, figures = [], [], []
    for draw in range(draws):
        rng = random_stream(0, "draw", repr(case), samples, draw)
        chosen = rng.choice(videos, samples // case.clips, replace=False)
        numbers = (case.clips * chosen[:, None] + np.arange(case.clips)).ravel()
        tables = {name: rows[rows["sample"].isin(numbers)] for name, rows in pool.items()}
        tester = Tester(pd.Series(numbers // case.clips, numbers).astype(str), draw)
        findings = explanation_findings(tables.get, tester, "logit")[0]
        made = {}
        for name, finding in findings.items():
            true = "below" if name.endswith("sufficiency") else "above"
            made[name] = finding.verdict in ((true,) if case.signal else ("above", "below"))
        controlled.append(made)
        bare.append(uncontrolled(tables))
        figures += [(name, one.effect, one.low, one.high) for name, one in findings.items()]
    rows = pd.DataFrame(figures, columns=["name", "effect", "low", "high"]).set_index("name")
    truth = rows.effect.groupby("name").transform("mean") * bool(case.signal)
    found = {
        "counterprobe": pd.DataFrame(controlled).mean(),
        "no control": pd.DataFrame(bare).mean(),
    }
    found["coverage"] = truth.between(rows.low, rows.high).groupby("name").mean()
    return pd.DataFrame(found | {"mean effect": rows.effect.groupby("name").mean()})


PARTS = {
    "null": {Case("symmetric", 1, central=True): [24], Case("skewed", 2): [24]},
    "power": {Case("symmetric", 1, signal=0.6): [24, 50]},
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=PARTS)
    parser.add_argument("--draws", type=int, default=100)
    options = parser.parse_args()
    formats = dict.fromkeys(("counterprobe", "no control", "coverage"), "{:.1%}".format)
    for case, sizes in PARTS[options.part].items():
        # Far larger than a draw, so that the pool's own chance effect hardly shows in one.
        pool = explained_pool(case, 20 * max(sizes))
        for samples in sizes:
            found = rates(case, pool, samples, options.draws)
            print(f"\n{case}, {samples} samples, {options.draws:,} draws")
            print(found.to_string(formatters=formats, float_format="{:.3f}".format, na_rep="–"))
            print(f"{time.process_time():.0f} s of CPU so far", flush=True)


if __name__ == "__main__":
    main()
