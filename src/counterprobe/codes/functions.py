"""The study as plain functions over arrays, with no run folder."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from counterprobe.arrays import Bools, as_array
from counterprobe.codes.data import arrays
from counterprobe.codes.data.matching import match
from counterprobe.codes.data.reading import as_sequences
from counterprobe.codes.data.sequences import rows_of
from counterprobe.codes.method.design import design_of, facts_of
from counterprobe.codes.method.measuring import measure
from counterprobe.codes.method.scoring import combined
from counterprobe.codes.method.splits import make_split
from counterprobe.codes.results.summary import summarise
from counterprobe.codes.settings import (
    AlphabetName,
    Codes,
    Folds,
    Rate,
    Shuffles,
    SpecialRow,
    SplitKind,
)
from counterprobe.codes.tables import codebook_candidates, joined
from counterprobe.errors import InputError
from counterprobe.options import Engine, Seed, checked
from counterprobe.report import findings_html
from counterprobe.runs import Outcome


class Transfer(Outcome):
    """What `transfer` found: `findings`, `metrics`, `tables` and `warnings`, as a run has them."""

    def _repr_html_(self) -> str:
        return findings_html(self.findings, self.warnings)


@checked
def transfer(
    codes: Any,
    sequences: Any = None,
    *,
    sid: Any = None,
    families: Any = None,
    labels: Mapping[str, Any] | None = None,
    rate: Rate = None,
    alphabet: AlphabetName = "auto",
    special_row: SpecialRow = None,
    k: int | None = None,
    split: SplitKind = "auto",
    folds: Folds = None,
    shuffles: Shuffles = 20,
    seed: Seed = 0,
    explain: bool = True,
    engine: Engine = "fast",
) -> Transfer:
    """Do the codes stand for the same k-mers and labels in records that they were not learnt on?

    Args:
        codes: an array or tensor per record, or a flat one with a code per letter or with `sid`.
            With several codebooks, each row has a column for each.
        sequences: strings, records, or what `read_sequences` returned. Without them, the codes
            are held against `labels` alone.
        sid: each code's record, counted from 0.
        families: each record's family or speaker.
        labels: by name, each record's classes per position, or its [start, end, label] intervals.
        rate: the rows per second, for intervals.
        alphabet: with strings, auto, rna, dna or protein.
        special_row: start or end, where each sequence has one code more than it has letters.
        k: the k-mer's length; 6 by default, and 3 for protein.
        split: auto, family, similarity or random.
        folds: how many quarters are held out in turn; 1, or 4 with under 24 groups.
        shuffles: the draws of each control.
        seed: fixes the split and the shuffles.
        explain: also find the bits at each offset, `letters_known` and the figures' tables.
        engine: fast, or plain for the simple reference.

    Examples:
        Codes that store their own letter and the next, in generated sequences:

        >>> letters = np.random.default_rng(0).integers(4, size=(32, 40))
        >>> sequences = ["".join("ACGU"[n] for n in row) for row in letters]
        >>> pairs = 4 * letters + np.roll(letters, -1, axis=1)
        >>> outcome = transfer(pairs, sequences, k=2, explain=False)
        >>> outcome.findings["transfer"].verdict, outcome.metrics["accuracy"]
        ('above', 1.0)
    """
    if isinstance(codes, Mapping):
        sid = codes.get("sid", sid)
    if sequences is None and sid is not None and labels:
        owners = arrays.whole_numbers(sid, "sid")
        labels = {name: _by_record(values, owners, name) for name, values in labels.items()}
    records = as_sequences(sequences, alphabet, families, labels)
    values, owners = arrays.from_memory(codes, sid, records, "codes")
    records, rows = match(records, values, owners, "codes", special_row, rate)
    settings = Codes(
        records, codes=values, k=k, split=split, folds=folds, shuffles=shuffles, seed=seed
    )
    design = replace(design_of(records, settings), engine=engine)
    chosen, candidates = arrays.checked_codes(values, rows, "codes"), codebook_candidates(values)
    frames = [
        joined(measure(design, fold, own, explain=explain) for fold in range(design.split.folds))
        for own in (combined(chosen[:, candidate.codebooks]) for candidate in candidates)
    ]
    outcome = summarise(frames, facts_of(design, candidates) | {"rate": rate}, seed)
    skips = (f"Left out {s.part or 'the sequence'} at {s.place}: {s.detail}" for s in records.skips)
    warnings = [*outcome.warnings, *records.warnings, *skips]
    return Transfer(outcome.findings, outcome.metrics, outcome.tables, warnings)


def _by_record(values: Any, sid: Any, name: str) -> Any:
    """Labels that are as flat as their codes, as a list for each record."""
    if not hasattr(values, "__len__") or len(values) != len(sid) or not len(sid) or sid.min() < 0:
        return values
    if len(np.unique(sid)) <= sid.max():
        raise InputError(
            f"sid reaches {sid.max():,} with only {len(np.unique(sid)):,} records. Count them from "
            "0, as numpy.unique(sid, return_inverse=True)[1] does."
        )
    # A masked label is a missing one.
    flat = values if isinstance(values, np.ma.MaskedArray) else as_array(values, name)
    ordered = flat[np.argsort(sid, kind="stable")]
    return np.split(ordered, np.cumsum(np.bincount(sid))[:-1])


@checked
def held_out(
    sequences: Any,
    *,
    families: Any = None,
    alphabet: AlphabetName = "auto",
    split: SplitKind = "auto",
    seed: Seed = 0,
) -> Bools:
    """For each letter, whether `transfer` with these settings holds it out in its first fold.

    Fit a tokenizer on the other rows, so that it has never seen the sequences it is judged on.
    With under 24 groups `transfer` holds out the others in turn too; a run then fits one for each.
    """
    records = as_sequences(sequences, alphabet, families)
    if not records.has_letters:
        raise InputError(
            "held_out needs sequences. For records with labels alone, run Codes(records, "
            "embeddings=x), which fits its tokenizer on the training rows."
        )
    rows = rows_of(records)
    return np.repeat(make_split(records, rows, split, 1, seed).fold == 0, rows.lengths)
