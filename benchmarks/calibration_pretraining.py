"""False-positive rate and power of the `pretraining` finding, by the number of baselines.

    python -m benchmarks.calibration_pretraining RECORDS.jsonl [--draws 1000] [--only TEXT]

RECORDS needs `sequence` and `family`. Pools of small random encoders are made once, each with a
tokenizer fitted on generated sequences. Every draw takes new families, a new split, and a target
and its baselines from the pools, and goes through the study's own scoring and finding. Where the
target comes from its baselines' pool, any verdict is a false positive.
"""

import functools
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from unittest.mock import patch

import numpy as np
import pandas as pd

from benchmarks.calibration_codes import arguments_and_families, next_letter
from counterprobe.codes import Codes, Training, fit_tokenizer
from counterprobe.codes.data.reading import as_sequences
from counterprobe.codes.method.design import design_of
from counterprobe.codes.method.scoring import Fold, looks_backwards
from counterprobe.codes.model.encoder import SequenceEncoder
from counterprobe.codes.results.comparisons import accuracies, comparisons_of
from counterprobe.stats import contrast, random_stream
from tests.codes import generated

POOL, PER_FAMILY, K, WIDTH = 60, 2, 3, 16
TWINS = (3, 5, 10)
TRAINING = Training((2,) * 6, hidden=32, steps=200, batch_rows=128)
FITTED_ON = generated.families(count=40, members=1)[0]


def quantised(embed, texts, seed):
    tokenizer = fit_tokenizer(embed(FITTED_ON), TRAINING, seed=seed)
    return tokenizer.encode(embed(texts))


@functools.cache
def transformers(texts):
    """Two-layer BERTs, made as a run makes its untrained encoders."""
    with tempfile.TemporaryDirectory() as folder:
        generated.bert_folder(folder, "ACGU")
        found = as_sequences(texts, "rna")
        encoder = SequenceEncoder(Codes(found, folder, batch_tokens=1024), found)
        return [quantised(encoder.started(n).embed, texts, n) for n in range(POOL)]


def mixers(weight):
    """A random vector for the letter, plus `weight` times one for each of the next two."""

    def embed(vectors, texts):
        rows = generated.rna_rows(texts)
        own, *ahead = (vectors[offset, rows.letters_at(offset)] for offset in range(K))
        return own + weight * sum(ahead)

    @functools.cache
    def pool(texts):
        drawn = random_stream(0, "mixers", str(weight)).normal(size=(POOL, K, 5, WIDTH))
        return [quantised(functools.partial(embed, v), texts, n) for n, v in enumerate(drawn)]

    return pool


@functools.cache
def sticking(texts):
    """The t test's hardest case: perfect codes, except that one fit in three loses a letter."""
    return [generated.knowing(texts, K - stuck) for stuck in (0, 0, 1)] * (POOL // 3)


def blurring(share):
    """Codes without a fit: the letter, and the next one at about this `share` of the rows."""

    @functools.cache
    def pool(texts):
        rng, rows = random_stream(0, "blurring", str(share)), generated.rna_rows(texts)
        return [next_letter(own)(rows, None, rng) for own in rng.normal(share, 0.05, POOL)]

    return pool


WEAK, MIDDLING, STRONG = mixers(0.3), mixers(0.6), mixers(1.0)


@dataclass(frozen=True)
class Case:
    name: str
    target: Callable
    twins: Callable
    families: int = 100
    stream: str = ""


CASES = [
    Case("random transformers", transformers, transformers),
    Case("random mixers", WEAK, WEAK),
    Case("one fit in three is stuck", sticking, sticking, 48, stream="one fit in three sticks"),
    Case("next letter at 50 against 30 %", blurring(0.5), blurring(0.3), families=48),
    Case("mixers at 0.6 against 0.3", MIDDLING, WEAK, families=48),
    Case("mixers at 1 against 0.3", STRONG, WEAK),
    Case("mixers at 1 against 0.3, less data", STRONG, WEAK, families=32),
]


def draw(case, texts, family, seed):
    """The tables `groups` and `controls` of one study, with the most baselines."""
    rng = random_stream(seed, "calibration", case.stream or case.name)
    kept = np.isin(family, rng.permutation(np.unique(family))[: case.families])
    rows = np.repeat(kept, [len(text) for text in texts])
    sequences = as_sequences(np.array(texts)[kept], "rna", family[kept])
    design = design_of(
        sequences, Codes(sequences, codes=[], k=K, folds=1, shuffles=max(TWINS), seed=seed)
    )

    def fold(codes):
        return Fold(design, 0, looks_backwards(design, 0, codes))

    target, *twins = rng.permutation(POOL)[: 1 + max(TWINS)]
    real, untrained = case.target(texts)[target][rows], [case.twins(texts)[n][rows] for n in twins]
    controls = [fold(codes).untrained(codes, n)["controls"] for n, codes in enumerate(untrained)]
    own = fold(real).score(real, [1])
    within = own["controls"].query("control == 'transfer'")
    return own["groups"], pd.concat([within, *controls]), rows.sum()


def verdicts(groups, controls, seed):
    """The two practices that the finding replaces, and then the finding."""
    drawn = accuracies({"groups": groups, "controls": controls})
    target, one = drawn["codes"][:, 0], drawn["pretraining"][:, :1]
    yield {1: "above", 0: "unclear", -1: "below"}[np.sign(target.mean() - one.mean())]
    yield contrast(target, one, scale="linear", seed=seed).verdict[0]
    for twins in TWINS:
        # Lifted, to show why the study refuses a verdict on fewer.
        with patch("counterprobe.stats.student.FEWEST_DRAWS", min(TWINS)):
            frames = {"groups": groups, "controls": controls[controls["draw"] < twins]}
            found = comparisons_of([frames], {"k": K, "alphabet": "rna", "labels": {}}, seed)
        yield found["pretraining"].result.verdict[0]


def main():
    arguments, by_family = arguments_and_families(__doc__)
    chosen = [(e.text, name) for name, own in by_family.items() for e in own[:PER_FAMILY]]
    texts, family = zip(*chosen, strict=True)

    columns = [
        "Higher than one baseline",
        "Families against one baseline",
        *(f"{n} baselines" for n in TWINS),
    ]
    print(f"Per cent of {arguments.draws} draws. Verdicts are above / below.\n")
    print(f"| Encoders | Letters | Target %, baselines % ± SD | {' | '.join(columns)} |")
    print("|---" * (3 + len(columns)) + "|")
    for case in (case for case in CASES if any(text in case.name for text in arguments.only)):
        tally, sizes = Counter(), []
        for seed in range(arguments.draws):
            groups, controls, letters = draw(case, texts, np.array(family), seed)
            tally.update(zip(columns, verdicts(groups, controls, seed), strict=True))
            drawn = accuracies({"groups": groups, "controls": controls})
            target, twins = drawn["codes"], drawn["pretraining"].mean(axis=0)
            sizes.append((letters, target.mean(), twins.mean(), twins.std(ddof=1)))
        letters, *shares = np.mean(sizes, axis=0)
        cells = [f"{letters:,.0f}", "{:.1f}, {:.1f} ± {:.1f}".format(*100 * np.array(shares))] + [
            " / ".join(f"{100 * tally[name, v] / arguments.draws:.1f}" for v in ("above", "below"))
            for name in columns
        ]
        print(f"| {case.name} | {' | '.join(cells)} |", flush=True)
    print(f"\n{time.process_time():.0f} s of CPU time")


if __name__ == "__main__":
    main()
