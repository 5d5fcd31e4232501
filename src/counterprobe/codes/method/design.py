"""All that the study needs except the codes: the rows, their labels, and who is held out."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from counterprobe.arrays import Array, Bools, Integers
from counterprobe.codes.data.alphabets import Rows
from counterprobe.codes.data.sequences import Label, Sequences, labels_of, rows_of
from counterprobe.codes.method.controls import Clock, Shuffler, clocks_of, pools_of
from counterprobe.codes.method.splits import Split, leaks, make_split
from counterprobe.codes.settings import Codes
from counterprobe.codes.tables import ONE_SIDED, Candidate, entropy
from counterprobe.errors import InputError
from counterprobe.options import require_within
from counterprobe.stats import random_stream


@dataclass(frozen=True, eq=False)
class Design:
    ids: Sequence[str]
    rows: Rows
    labels: Mapping[str, Label]
    split: Split
    k: int
    """0 where the records have no letters."""
    shuffles: int
    seed: int
    engine: str = "fast"

    def per_row(self, values: Integers) -> Integers:
        return np.repeat(values, self.rows.lengths)

    def held_out(self, fold: int) -> Bools:
        return self.per_row(self.split.fold) == fold

    def shuffler(self, chosen: Bools | slice) -> Shuffler:
        """Permutes values of the `chosen` rows among those of one sequence and one letter."""
        strata = self.rows.sequence * (self.rows.alphabet.size + 1) + self.rows.letters + 1
        return Shuffler(strata[chosen])

    @cached_property
    def clocks(self) -> list[Clock]:
        return self._clocks(self.rows.letters + 1 if self.k else 0)

    @cached_property
    def bare_clocks(self) -> list[Clock]:
        """Without regard to the letter, a row finds an exact equal even in little data."""
        return self._clocks(0) if self.k else []

    def _clocks(self, letters: Any) -> list[Clock]:
        # Homologues agree in far more than position, so a pool has one member of each family.
        members = pd.Series(self.split.group).groupby(self.split.group).cumcount().to_numpy()
        pools = members if self.k else pools_of(self.split.speakers)
        return clocks_of(self.rows.lengths, pools, letters, random_stream(self.seed, "clocks"))


def design_of(records: Sequences, settings: Codes) -> Design:
    alphabet, rows = records.alphabet, rows_of(records)
    k = alphabet.default_k if settings.k is None else settings.k
    if records.has_letters:
        require_within(f"For {alphabet.name}, k", k, 1, alphabet.longest_k)
    elif k:
        raise InputError("--k is for sequences, and these records have none. Leave it out.")
    split = make_split(records, rows, settings.split, settings.folds, settings.seed)
    fold, labels = np.repeat(split.fold, rows.lengths), labels_of(records)
    with_kmers = set(np.unique(fold[rows.kmers(k) >= 0]))
    if len(with_kmers) < 2 or not with_kmers.issuperset(range(split.folds)):
        raise InputError(
            f"No sequence on one side of the split has {k} unambiguous letters in a row. Use "
            "longer sequences or a smaller k."
        )
    for name, label in labels.items():
        # Beside letters there is something else to find, and this is only a warning.
        if not k and len(np.unique(fold[label.values >= 0])) < 2:
            raise InputError(ONE_SIDED.format(name))
    ids = [entry.id for entry in records.entries]
    return Design(ids, rows, labels, split, k, settings.shuffles, settings.seed, settings.engine)


def facts_of(design: Design, candidates: Sequence[Candidate]) -> dict[str, Any]:
    """What the conclusion needs to know of the input and its split."""
    rows, split = design.rows, design.split
    facts: dict[str, Any] = {
        "alphabet": rows.alphabet.name,
        "k": design.k,
        "split": split.kind,
        "unit": split.unit,
        "folds": split.folds,
        "letters": len(rows),
        "candidates": [asdict(candidate) for candidate in candidates],
        "joined_by_copies": split.joined,
        "labels": {name: _about_label(design, label) for name, label in design.labels.items()},
    }
    if design.k:
        inside = int((rows.lengths - design.k + 1).clip(0).sum())
        facts["ambiguous_windows"] = inside - int((rows.kmers(design.k) >= 0).sum())
        facts["leakage"] = float(leaks(rows, split).sum() / (split.fold >= 0).sum())
    return facts


def _about_label(design: Design, label: Label) -> dict[str, Any]:
    known = label.values >= 0
    # The controls move codes within these, and so cannot test a label that is constant there.
    within = np.arange(len(design.ids)) if design.k else pools_of(design.split.speakers, 2)
    group, values = design.per_row(within)[known], label.values[known]
    varies = len(np.unique(group * len(label.classes) + values)) > len(np.unique(group))
    about = {"classes": len(label.classes), "rows": len(values), "varies_in_groups": varies}
    return about | {"entropy": entropy(np.bincount(values))}


class Groups:
    """The groups of some held-out rows. Whatever is measured on the rows is summed in these."""

    def __init__(self, design: Design, rows: Integers) -> None:
        present, self._of_row = np.unique(
            design.per_row(design.split.group)[rows], return_inverse=True
        )
        names = np.array(design.split.names, dtype=object)[present]
        self.table = pd.DataFrame({"group": names, "rows": np.bincount(self._of_row)})

    def sum(self, values: Array) -> Array:
        if values.dtype == bool:
            return np.bincount(self._of_row[values], minlength=len(self.table))
        return np.bincount(self._of_row, values)

    def sums(self, name: str, draws: Iterable[Array], first: int = 0) -> pd.DataFrame:
        """A row for each draw and group, with its sum under `name`. Draws count from `first`."""
        sums, count = np.concatenate([self.sum(values) for values in draws]), len(self.table)
        draw, group = np.divmod(np.arange(len(sums)), count)
        return self.table.iloc[group].assign(draw=draw + first, **{name: sums})
