"""The RNAQwen protocol for testing codes, with the `transfer` finding beside its rule."""

from pathlib import Path

import numpy as np
import torch

from counterprobe.arrays import Integers
from counterprobe.codes.data import arrays, layouts
from counterprobe.codes.data.matching import match
from counterprobe.codes.data.reading import from_records
from counterprobe.codes.data.sequences import Sequences, rows_of
from counterprobe.codes.method.design import Design, facts_of
from counterprobe.codes.method.measuring import measure
from counterprobe.codes.method.scoring import UNSEEN, Fold
from counterprobe.codes.method.splits import Split
from counterprobe.codes.model.quantisers import fit
from counterprobe.codes.results.summary import lift, summarise, usual_rule
from counterprobe.codes.settings import Training
from counterprobe.codes.tables import Candidate
from counterprobe.errors import InputError
from counterprobe.report import amount, number, percent

_SEQUENCES = 256
_K = 6
_SPLIT_SEED, _AUTOENCODER_SEED, _SHUFFLE_SEED = 7, 0, 99
_GLOBAL_SHUFFLES = 5
_TRANSFER_SHUFFLES = 20


def code_transfer(data: Path, embeddings: Path, device: str) -> tuple[dict[str, float], list[str]]:
    """The figures that the protocol writes to its file, and the lines to print."""
    x, sid = arrays.from_file(embeddings, "x")
    records, rows = match(pick_sequences(data), x, sid, str(embeddings), extras=(2,))
    arrays.require_finite(str(embeddings), x, rows, sid)
    ids, split = [entry.id for entry in records.entries], protocol_split(records)
    design = Design(ids, rows_of(records), {}, split, _K, _TRANSFER_SHUFFLES, seed=0)
    training = Training(standardise=False, starts=1)
    tokenizer = fit(x, rows[~design.held_out(0)], training, "fsq", _AUTOENCODER_SEED, device)
    codes = tokenizer.encode(x, rows)

    figures = protocol_figures(Fold(design, 0), codes, tokenizer.vocabulary)
    facts = facts_of(design, [Candidate()])
    transfer = summarise([measure(design, 0, codes, explain=False)], facts, 0).findings["transfer"]
    skips = [skip for skip in records.skips if not skip.part]
    acc, ctrl, base, cov = (amount(figures[key], "%") for key in ("acc", "ctrl", "base", "cov"))
    return figures, [
        *(f"Dropped sequence {skip.sample} ({skip.place}): {skip.detail}" for skip in skips),
        f"acc {acc}, ctrl {ctrl}, base {base}, cov {cov}, lift {number(figures['lift'])}",
        "U is read as U (the same letter as T). Figures that count U as A are not comparable.",
        f"Usual rule: {usual_rule(figures['acc'], figures['ctrl'], figures['base'])}",
        f"transfer: {transfer.verdict}. {transfer.text}",
        f"The protocol splits at random: {percent(facts['leakage'])} of the held-out sequences "
        "share a 20-mer with training. `counterprobe codes` keeps homologues on one side.",
    ]


def pick_sequences(data: Path) -> Sequences:
    """256 records, evenly spaced in order of length. `sid` counts these."""
    every = layouts.records_of(data, layouts.layout_of(data), {}, None)
    records = [record for record in every if record.fields.get("sequence")]
    if not records:
        raise InputError(f"{data} has no record with a sequence. The protocol needs RNAs.")
    records.sort(key=lambda record: len(str(record.fields["sequence"])))
    picks = [records[int(i * (len(records) - 1) / (_SEQUENCES - 1))] for i in range(_SEQUENCES)]
    return from_records(f"the protocol's selection from {data}", picks, "rna", [], {})


def protocol_split(sequences: Sequences) -> Split:
    count = len(sequences)
    order = torch.randperm(count, generator=torch.Generator().manual_seed(_SPLIT_SEED))
    fold = np.full(count, -1)
    fold[order[: max(1, count // 4)].numpy()] = 0
    # Relatives, and the copies that a short file yields, are not independent evidence.
    families = [entry.family for entry in sequences.entries]
    labels = families if all(families) else sequences.texts
    names, group = np.unique(np.array(labels, dtype=object), return_inverse=True)
    unit = "family" if all(families) else "sequence"
    return Split("random", unit, tuple(names), group, fold, 1, group)


def protocol_figures(fold: Fold, codes: Integers, vocabulary: int) -> dict[str, float]:
    """Unlike the study's, these accuracies are over covered rows, and `base` is in-sample."""
    train, test = (codes[fold.targeted][side] for side in (fold.train, fold.test))

    def covered_accuracy(train_codes: Integers) -> float:
        guesses = fold.table(train_codes, vocabulary)[test]
        return float((guesses == fold.kmers[fold.test]).sum() / max(1, (guesses != UNSEEN).sum()))

    generator = torch.Generator().manual_seed(_SHUFFLE_SEED)
    orders = (torch.randperm(len(train), generator=generator) for _ in range(_GLOBAL_SHUFFLES))
    accuracy = covered_accuracy(train)
    control = float(np.mean([covered_accuracy(train[order.numpy()]) for order in orders]))
    return {
        "vocab": vocabulary,
        "k": _K,
        "acc": accuracy,
        "ctrl": control,
        "base": float(np.bincount(fold.kmers[fold.train]).max() / len(train)),
        "cov": float(np.isin(test, train).mean()),
        "lift": lift(accuracy, control),
    }
