"""The study as a plain function over arrays, with no run folder."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from counterprobe.arrays import Bools, Integers
from counterprobe.codes.alignment import align, checked_codes, whole_numbers
from counterprobe.codes.analysis import facts_of, joined, measure, summarise
from counterprobe.codes.knowledge import label_numbers
from counterprobe.codes.scoring import trial_of
from counterprobe.codes.sequences import Sequences, as_sequences, rows_of
from counterprobe.codes.splits import make_split
from counterprobe.errors import InputError
from counterprobe.report.notebook import findings_html
from counterprobe.runs import Outcome


class Transfer(Outcome):
    """What `transfer` found: `findings`, `metrics`, `tables` and `warnings`, as a run has them."""

    def _repr_html_(self) -> str:
        return findings_html(self.findings, self.warnings)


def transfer(
    codes: ArrayLike | Sequence[ArrayLike],
    sequences: Sequences | Iterable[str],
    *,
    sid: ArrayLike | None = None,
    families: Iterable[Any] | None = None,
    labels: Mapping[str, Iterable[Any]] | None = None,
    alphabet: str = "auto",
    special_row: str | None = None,
    k: int | None = None,
    split: str = "auto",
    folds: int = 1,
    shuffles: int = 20,
    seed: int = 0,
    explain: bool = True,
    engine: str = "fast",
) -> Transfer:
    """Do the codes stand for the same k-mers in sequences that the table has never seen?

    Args:
        codes: an array per sequence, or one flat array with a code per letter, or with `sid`.
        sequences: strings, or what `read_sequences` returned.
        sid: each code's sequence, counted from 0.
        families: with strings, each one's family.
        labels: with strings, per-position labels by name, such as `{"structure": [...]}`.
        alphabet: with strings, auto, rna, dna or protein.
        special_row: start or end, where each sequence has one code more than it has letters.
        k: the k-mer's length; 6 by default, and 3 for protein.
        split: auto, family, similarity or random.
        folds: how many quarters are held out in turn.
        shuffles: the draws of each control.
        seed: fixes the split and the shuffles.
        explain: also find the bits per offset and per label, the ladder and the logos.
        engine: fast, or plain for the simple reference.
    """
    found = as_sequences(sequences, alphabet, families, labels)
    flat, owners = _flat_codes(codes, sid, found)
    aligned = align(found, owners, special_row, "codes", found.total)
    kept = aligned.sequences
    chosen = checked_codes(flat, aligned.rows, "codes")
    trial = trial_of(kept, k, split, folds, shuffles, seed, engine)
    classes = label_numbers(kept) if explain else None
    frames = joined(measure(trial, fold, chosen, classes) for fold in range(folds))
    outcome = summarise(frames, facts_of(trial), seed)
    left_out = [f"Left out {s.part or 'the sequence'} at {s.place}: {s.detail}" for s in kept.skips]
    warnings = [*outcome.warnings, *aligned.warnings, *left_out]
    return Transfer(outcome.findings, outcome.metrics, outcome.tables, warnings)


def held_out(
    sequences: Sequences | Iterable[str],
    *,
    families: Iterable[Any] | None = None,
    alphabet: str = "auto",
    split: str = "auto",
    seed: int = 0,
) -> Bools:
    """For each letter, whether `transfer` with these settings and one fold holds it out.

    Fit a tokenizer on the other rows, so that it has never seen the sequences it is judged on.
    """
    found = as_sequences(sequences, alphabet, families)
    rows = rows_of(found)
    return np.repeat(make_split(found, rows, split, 1, seed).fold == 0, rows.lengths)


def _flat_codes(codes: Any, sid: Any, sequences: Sequences) -> tuple[Integers, Integers]:
    samples = [entry.sample for entry in sequences.entries]
    if sid is None and len(codes) == len(samples) and np.ndim(codes[0]) == 1:
        pieces = [whole_numbers(piece, f"codes[{index}]") for index, piece in enumerate(codes)]
        return np.concatenate(pieces), np.repeat(samples, [len(piece) for piece in pieces])
    if sid is None and len(codes) and np.ndim(codes[0]) == 1 and len(codes[0]) > 1:
        raise InputError(f"codes has {len(codes):,} arrays for {len(samples):,} sequences.")
    flat = whole_numbers(codes, "codes")
    if sid is None:
        owners = np.repeat(samples, [len(entry.text) for entry in sequences.entries])
    else:
        owners = whole_numbers(sid, "sid")
    if len(flat) != len(owners):
        raise InputError(
            f"There are {len(flat):,} codes for {len(owners):,} "
            f"{'letters' if sid is None else 'entries of sid'}. Where codes include special rows, "
            "give each one's sequence as sid."
        )
    return flat, owners
