"""False positives and power of the evidence study's `--by` and of its view across samples.

    python benchmarks/calibration_views.py groups|drivers [--draws N]

Each draw generates the per-sample tables of a study, and the study's own code concludes from them.

- `groups` has 3 groups of 24 samples. Both the commonest class and the level of audio differ by
  group, and the predictor uses audio and text. Within a group neither says anything about the
  label, unless audio is planted in the first.
- `drivers` has 48 samples of two classes, each with 6 of 10 words, which fill 1 to 3 bins. Every
  bin supports its sample's class, by a skewed amount that is scaled for each sample. If planted,
  one word and one tenth of the first class are worth one standard deviation more in each bin.
"""

import argparse
import time

import numpy as np
import pandas as pd
from scipy.special import log_expit

from counterprobe.evidence import Evidence
from counterprobe.evidence.method.reliance import dealt
from counterprobe.evidence.results.conclusion import by_group
from counterprobe.evidence.results.drivers import drivers
from counterprobe.evidence.results.tester import Tester
from counterprobe.stats import random_stream


def group_study(draw, planted):
    rng, groups = random_stream(0, "groups", draw, planted), np.arange(72) // 24
    labels = (rng.random(72) < 0.25 + groups / 4).astype(int)
    values = {"text": rng.normal(size=72), "audio": rng.normal(size=72) + groups - 1}
    values["audio"] += planted * (groups == 0) * (2 * labels - 1)
    clusters = pd.Series(range(72)).astype(str)
    own, lent = np.array(
        [
            (owner, donor)
            for _, part in clusters.groupby(groups)
            for members, owners in dealt(part, Evidence.donors, draw)
            for owner in owners
            for donor in members
        ]
    ).T
    donors, shares = [], []
    audio_share = rng.beta(1 + groups, 3)
    for name, other in (("text", "audio"), ("audio", "text")):
        lead = (values[name][lent] + values[other][own]) * (2 * labels[own] - 1)
        scores = {"score": log_expit(lead), "correct": lead > 0}
        donors.append(pd.DataFrame({"sample": own, "modality": name, "donor": lent, **scores}))
        share = audio_share if name == "audio" else 1 - audio_share
        shares.append(pd.DataFrame({"sample": range(72), "modality": name, "share": share}))
    predictions = pd.DataFrame({"sample": range(72), "group": groups, "label": labels})
    shapley, tester = pd.concat(shares).assign(output="class"), Tester(clusters, draw)
    tables = by_group(predictions, shapley, pd.concat(donors), tester, Evidence.margin, [])
    needs, means = (
        tables["reliance_by_group"],
        tables["shares_by_group"].query("modality == 'audio'"),
    )
    is_true = (needs.group == 0) & (needs.modality == "audio") & planted
    truth = (1 + means.group) / (4 + means.group)
    return {
        "any false need": needs.verdict[~is_true].isin(["above", "below"]).any(),
        "the planted need": (needs.verdict[is_true] == "above").any(),
        "coverage of the shares": truth.between(means.low, means.high).mean(),
    }


def drivers_study(draw, planted):
    rng, rows = random_stream(0, "drivers", draw, planted), []
    for sample in range(48):
        scale = rng.lognormal(0, 0.5)
        stretches = [("word", word, 1 + word % 3) for word in rng.permutation(10)[:6]]
        for kind, value, bins in stretches + [("tenth", tenth, 2) for tenth in range(10)]:
            extra = planted and sample % 2 == 0 and value == 1
            score = scale * (rng.exponential(size=bins) + extra).sum()
            label = f"w{value}" if kind == "word" else value
            rows.append({"sample": sample, kind: label, "bins": bins, "score": score})
    table = pd.DataFrame(rows).assign(modality="audio", start_s=np.nan, end_s=np.nan)
    samples = pd.Series(range(48))
    found, rates = drivers(table, (samples % 2).astype(str), samples.astype(str)), {}
    for kind, value in (("word", "w1"), ("tenth", 1)):
        own = found.dropna(subset=kind)
        is_true = (own.predicted == "0") & (own[kind] == value) & planted
        rates[f"any false {kind}"] = (own.low[~is_true] > 0).any()
        rates[f"the planted {kind}"] = (own.low[is_true] > 0).any()
        if not planted:
            rates[f"every {kind}'s interval holds 0"] = not ((own.low > 0) | (own.high < 0)).any()
    return rates


def main():
    studies = {"groups": group_study, "drivers": drivers_study}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=studies)
    parser.add_argument("--draws", type=int, default=100)
    options = parser.parse_args()
    for planted in (False, True):
        rates = pd.DataFrame(studies[options.part](n, planted) for n in range(options.draws)).mean()
        print(f"\n{'Planted' if planted else 'Nothing planted'}, {options.draws:,} draws")
        print(rates.map("{:.1%}".format).to_string())
        print(f"{time.process_time():.0f} s of CPU so far", flush=True)


if __name__ == "__main__":
    main()
