"""False-positive rate and power of `pretraining`, and of a label over layers, in whole runs.

    python -m benchmarks.calibration_encoders RECORDS.jsonl [--draws 1000] [--only TEXT]

RECORDS needs `sequence` and `family`. Every draw is a `counterprobe.run` without its report, on one
RNA from each of 32 families, with a new two-layer BERT, new quantisers and new untrained encoders.
A random BERT is made as the untrained ones are, and its label is generated without the sequence,
so any verdict on it is a false positive.
"""

import functools
import tempfile
import time
from collections import Counter
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from transformers import AutoConfig, AutoTokenizer, BertModel

import counterprobe
from benchmarks.calibration_codes import arguments_and_families
from counterprobe.codes import Codes, Training
from counterprobe.stats import random_stream
from tests.codes import generated

FAMILIES, LONGEST, LETTERS = 32, 100, "ACGU"
TRAINING = Training((2,) * 5, hidden=16, steps=60, batch_rows=128, learning_rate=0.02)


@functools.cache
def config_and_tokenizer():
    with tempfile.TemporaryDirectory() as folder:
        generated.bert_folder(folder, LETTERS)
        return AutoConfig.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)


def random_bert(seed):
    torch.manual_seed(seed)
    return BertModel(config_and_tokenizer()[0]).eval()


@functools.cache
def trained_bert():
    """Its last layer is trained, on random sequences, to name the current and the next letter."""
    model, head = random_bert(0), torch.nn.Linear(16, 16)
    tokenizer = config_and_tokenizer()[1]
    first = tokenizer.convert_tokens_to_ids(LETTERS[0])
    optimiser = torch.optim.Adam([*model.parameters(), *head.parameters()], 5e-3)
    for _ in range(1500):
        letters = torch.randint(4, (16, LONGEST))
        ids = torch.nn.functional.pad(letters + first, (1, 0), value=tokenizer.cls_token_id)
        logits = head(model(ids).last_hidden_state[:, 1:-1])
        pairs = 4 * letters[:, :-1] + letters[:, 1:]
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(logits.transpose(1, 2), pairs).backward()
        optimiser.step()
    return model


def label_of(text, rng, known):
    """Runs of two classes. At a share `known` of the rows: whether a purine comes next."""
    runs = (rng.integers(2) + np.cumsum(rng.random(len(text)) < 0.2)) % 2
    purine = np.isin(list(text[1:] + text[0]), ["A", "G"])
    return np.where(rng.random(len(text)) < known, purine, runs).tolist()


ONE, EVERY = {"quantiser": "fsq"}, {"quantiser": "kmeans", "layer": "all"}
CASES = {
    "random BERT, every layer, k-means": (random_bert, 0.0, EVERY),
    "random BERT, last layer, FSQ": (random_bert, 0.0, ONE),
    "trained BERT, every layer, k-means": (lambda seed: trained_bert(), 0.3, EVERY),
    "trained BERT, last layer, FSQ": (lambda seed: trained_bert(), 0.3, ONE),
}


def draw(name, families, seed):
    make, known, settings = CASES[name]
    rng = random_stream(seed, "calibration", name)
    chosen = {n: families[n] for n in rng.permutation(len(families))[:FAMILIES]}
    texts = {n: own[rng.integers(len(own))][:LONGEST] for n, own in chosen.items()}
    study = Codes(
        [{"sequence": t, "family": n, "kind": label_of(t, rng, known)} for n, t in texts.items()],
        make(int(rng.integers(1 << 31))),
        processor=config_and_tokenizer()[1],
        labels=["kind"],
        k=2,
        training=TRAINING,
        seed=seed,
        **settings,
    )
    with tempfile.TemporaryDirectory() as folder, patch.object(counterprobe.Run, "report"):
        return counterprobe.run(study, Path(folder), progress=False).findings


def main():
    arguments, by_family = arguments_and_families(__doc__)
    print(f"Per cent of {arguments.draws} runs. Verdicts are above / below.\n")
    print("| Encoder | `pretraining` | Label |\n|---|---|---|")
    for name in (name for name in CASES if any(text in name for text in arguments.only)):
        tally = Counter()
        for seed in range(arguments.draws):
            findings = draw(name, [[e.text for e in own] for own in by_family.values()], seed)
            tally.update((finding, found.verdict) for finding, found in findings.items())
        cells = [
            " / ".join(f"{100 * tally[kind, v] / arguments.draws:.1f}" for v in ("above", "below"))
            for kind in ("pretraining", "label_kind")
        ]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
    print(f"\n{time.process_time():.0f} s of CPU time")


if __name__ == "__main__":
    main()
