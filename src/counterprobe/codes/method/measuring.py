"""All that is measured on one set of codes, and the commonest codes in their context."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

from counterprobe.arrays import Integers
from counterprobe.codes.method.bits import Bits
from counterprobe.codes.method.design import Design
from counterprobe.codes.method.scoring import Fold, looks_backwards
from counterprobe.codes.tables import Frames, joined

_CODES_SHOWN = 8
_EXAMPLES = 3
_LETTERS_AROUND, _ROWS_AROUND = 8, 200


def measure(design: Design, number: int, codes: Integers, *, explain: bool) -> Frames:
    """One fold's counts for the findings, and with `explain` also those for the figures."""
    fold = Fold(design, number, looks_backwards(design, number, codes))
    parts = [fold.score(codes, range(design.k + 1) if explain else [1])]
    if explain or design.labels:
        bits = Bits(design, number, codes)
        parts += bits.about_labels(explain=explain)
        parts += bits.about_letters() if explain and design.k else []
    if explain and number == 0 and (places := _places_of_commonest(design, codes)):
        parts.append({"examples": pd.DataFrame(_examples(design, places))})
        if design.k:
            parts.append({"logos": _logo_counts(design, places)})
    return joined(parts)


def _places_of_commonest(design: Design, codes: Integers) -> dict[int, Integers]:
    """The rows of the most used codes. Held-out rows only, where a hash shows nothing."""
    wanted = design.held_out(0)
    if not design.k:
        # In speech, the commonest codes of all are those of unlabelled silence.
        wanted &= np.any([label.values >= 0 for label in design.labels.values()], axis=0)
    used, counts = np.unique(codes[wanted], return_counts=True)
    chosen = used[np.argsort(-counts, kind="stable")[:_CODES_SHOWN]]
    return {code: np.flatnonzero(wanted & (codes == code)) for code in chosen}


def _examples(design: Design, places: Mapping[int, Integers]) -> Iterator[dict[str, Any]]:
    """Evenly spaced uses of each code, amid the letters, or the first label's classes."""
    ends, letters = np.cumsum(design.rows.lengths), np.array([*design.rows.alphabet.letters, "?"])
    for code, rows in places.items():
        for row in np.unique(rows[(np.arange(_EXAMPLES) * 2 + 1) * len(rows) // (2 * _EXAMPLES)]):
            record = int(ends.searchsorted(row, side="right"))
            start = ends[record] - design.rows.lengths[record]
            near = slice(max(start, row - _ROWS_AROUND), min(ends[record], row + _ROWS_AROUND))
            at = row - near.start
            classes = {
                name: np.array([*label.classes, "–"])[label.values[near]]
                for name, label in design.labels.items()
            }
            if design.k:
                text = "".join(letters[design.rows.letters[near]])
                before, after = text[:at][-_LETTERS_AROUND:], text[at + 1 :][:_LETTERS_AROUND]
                context = f"{before}[{text[at]}]{after}"
            else:
                first = next(iter(classes.values()))
                before, after = (
                    "".join(side[side != first[at]][:1]) for side in (first[at::-1], first[at:])
                )
                context = f"{before} [{first[at]}] {after}".strip()
            labels = ", ".join(f"{name}: {each[at]}" for name, each in classes.items())
            place = {"code": code, "id": design.ids[record], "position": row - start + 1}
            is_in_context = not design.k and len(classes) == 1
            yield place | {"context": context, "labels": "" if is_in_context else labels}


def _logo_counts(design: Design, places: Mapping[int, Integers]) -> pd.DataFrame:
    """The letters around each code."""
    alphabet, counts = design.rows.alphabet, []
    for offset in range(-design.k, design.k + 1):
        letters = design.rows.letters_at(offset)
        for code, rows in places.items():
            tally = np.bincount(letters[rows] + 1, minlength=alphabet.size + 1)[1:]
            counts += [(code, offset, *pair) for pair in zip(alphabet.letters, tally, strict=True)]
    return pd.DataFrame(counts, columns=["code", "offset", "letter", "rows"])
