"""The RNAQwen protocol for testing codes, with the `transfer` finding beside its rule."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from counterprobe.arrays import Integers
from counterprobe.codes.data import layouts
from counterprobe.codes.data.alignment import align
from counterprobe.codes.data.arrays import open_embeddings, require_finite
from counterprobe.codes.data.sequences import Sequences, from_records, rows_of
from counterprobe.codes.method.knowledge import facts_of, measure
from counterprobe.codes.method.scoring import UNSEEN, Design, Fold
from counterprobe.codes.method.splits import Split
from counterprobe.codes.model.quantisers import fit
from counterprobe.codes.results.conclusion import summarise
from counterprobe.codes.results.findings import lift, usual_rule
from counterprobe.codes.settings import Training
from counterprobe.codes.tables import Candidate
from counterprobe.errors import InputError
from counterprobe.runs import Finding, Skip

_SEQUENCES = 256
_K = 6
_SPLIT_SEED, _AUTOENCODER_SEED, _SHUFFLE_SEED = 7, 0, 99
_GLOBAL_SHUFFLES = 5
_TRANSFER_SHUFFLES = 20


@dataclass(frozen=True)
class CodeTransfer:
    figures: dict[str, float]
    """What the protocol writes to its file."""
    rule: str
    finding: Finding
    leakage: float
    skips: tuple[Skip, ...]


def code_transfer(data: Path, embeddings: Path, device: str) -> CodeTransfer:
    x, sid = open_embeddings(embeddings)
    picked = pick_sequences(data)
    aligned = align(picked, sid, None, str(embeddings), picked.total, special_rows=(2,))
    require_finite(str(embeddings), x, aligned.rows, sid[aligned.rows])
    rows = rows_of(aligned.sequences)
    design = Design(rows, protocol_split(aligned.sequences), _K, _TRANSFER_SHUFFLES, seed=0)
    train = aligned.rows[design.per_row(design.split.fold) < 0]
    training = Training(standardise=False, starts=1)
    tokenizer = fit(x, train, training, "fsq", _AUTOENCODER_SEED, device)
    codes = tokenizer.encode(x, aligned.rows)

    figures = protocol_figures(Fold(design, 0), codes, tokenizer.vocabulary)
    facts = facts_of(design, {}, [Candidate()])
    found = summarise([measure(design, 0, codes, {}, explain=False)], facts, 0).findings
    rule = usual_rule(figures["acc"], figures["ctrl"], figures["base"])
    skips = tuple(skip for skip in aligned.sequences.skips if not skip.part)
    return CodeTransfer(figures, rule, found["transfer"], facts["leakage"], skips)


def pick_sequences(data: Path) -> Sequences:
    """256 records, evenly spaced in order of length. `sid` counts these."""
    layout = layouts.layout_of(data)
    read = layouts.table(data, {}, None) if layout == "table" else layouts.READERS[layout](data)
    records = [record for record in read if "sequence" in record.fields]
    if not records:
        raise InputError(f"{data} has no record with a sequence. The protocol needs RNAs.")
    records.sort(key=lambda record: len(str(record.fields["sequence"])))
    picks = [int(i * (len(records) - 1) / (_SEQUENCES - 1)) for i in range(_SEQUENCES)]
    found = from_records(str(data), [records[pick] for pick in picks], "rna")
    return replace(found, source=f"the protocol's selection from {data}")


def protocol_split(sequences: Sequences) -> Split:
    count = len(sequences)
    order = torch.randperm(count, generator=torch.Generator().manual_seed(_SPLIT_SEED))
    fold = np.full(count, -1)
    fold[order[: max(1, count // 4)].numpy()] = 0
    # Relatives, and the copies that a short file yields, are not independent evidence.
    families = [entry.family for entry in sequences.entries]
    labels = families if all(families) else sequences.texts
    names, group = np.unique(np.array(labels, dtype=object), return_inverse=True)
    return Split("random", "family" if all(families) else "sequence", tuple(names), group, fold, 1)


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
