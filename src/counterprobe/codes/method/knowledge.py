"""All that is measured on one set of codes, and what each code stands for."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import pandas as pd

from counterprobe.arrays import Floats, Integers
from counterprobe.codes.data.sequences import Label
from counterprobe.codes.method.bits import Bits, entropy
from counterprobe.codes.method.controls import pools_of
from counterprobe.codes.method.scoring import Design, Fold
from counterprobe.codes.method.splits import leaks
from counterprobe.codes.tables import ENDING, Candidate, Frames, joined

_CODES_SHOWN = 8
_EXAMPLES = 3
_LETTERS_AROUND, _ROWS_AROUND = 8, 200


def facts_of(
    design: Design, labels: Mapping[str, Label], candidates: Sequence[Candidate]
) -> dict[str, Any]:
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
        "labels": {name: _about_label(design, label) for name, label in labels.items()},
    }
    if design.k:
        inside = int((rows.lengths - design.k + 1).clip(0).sum())
        facts["ambiguous_windows"] = inside - int((rows.kmers(design.k) >= 0).sum())
        facts["leakage"] = float(leaks(rows, split).sum() / (split.fold >= 0).sum())
    return facts


def _about_label(design: Design, label: Label) -> dict[str, Any]:
    known = label.values >= 0
    # The controls move codes within these, and so cannot test a label that is constant there.
    within = np.arange(len(design.rows.lengths)) if design.k else pools_of(design.speakers, 2)
    group, values = design.per_row(within)[known], label.values[known]
    varies = len(np.unique(group * len(label.classes) + values)) > len(np.unique(group))
    about = {"classes": len(label.classes), "rows": len(values), "varies_in_groups": varies}
    return about | {"entropy": entropy(np.bincount(values))}


def measure(
    design: Design, number: int, codes: Integers, labels: Mapping[str, Label], *, explain: bool
) -> Frames:
    """One fold's counts for the findings, and with `explain` also those for the figures."""
    parts = [] if design.k else [_use_of_codes(design, number, codes)]
    for backwards in design.directions if design.k else ():
        fold, known = Fold(design, number, backwards), range(design.k + 1) if explain else [1]
        frames = {"codebook": codebook(fold, codes), "letter_hits": letter_hits(fold, known)}
        frames |= fold.score(codes)
        parts.append({name + ENDING * backwards: frame for name, frame in frames.items()})
    if explain or labels:
        bits = Bits(design, number, codes)
        parts.append(bits.about_labels(labels, explain=explain))
        parts.append(bits.about_letters() if explain and design.k else {})
    if explain and number == 0:
        places = _places_of_commonest(design, codes, labels)
        parts.append(
            {"examples": pd.DataFrame(_examples(design, places, labels))} if places else {}
        )
        parts.append({"logos": logo_counts(design, places)} if design.k else {})
    return joined(parts)


def _use_of_codes(design: Design, number: int, codes: Integers) -> Frames:
    """`groups` and `codebook` where there is no k-mer for a code to stand for."""
    held_out = design.held_out(number)
    used, rows = np.unique(codes[~held_out], return_counts=True)
    present, group = np.unique(design.per_row(design.split.group)[held_out], return_inverse=True)
    groups = {
        "fold": number,
        "group": np.array(design.split.names, dtype=object)[present],
        "rows": np.bincount(group),
        "covered": np.bincount(group[np.isin(codes[held_out], used)], minlength=len(present)),
    }
    return {
        "groups": pd.DataFrame(groups),
        "codebook": pd.DataFrame({"fold": number, "code": used, "rows": rows}),
    }


def letter_hits(fold: Fold, known: Iterable[int]) -> pd.DataFrame:
    """Each group's hits with codes that store exactly the first so many letters."""
    size, k = fold.design.rows.alphabet.size, fold.design.k
    about = {"fold": fold.number, "group": fold.groups, "rows": fold.rows}
    stored = {
        n: fold.kmers % size**n if fold.backwards else fold.kmers // size ** (k - n) for n in known
    }
    frames = (pd.DataFrame(about | {"letters": n, "hits": fold.hits(stored[n])}) for n in stored)
    return pd.concat(frames, ignore_index=True)


def letters_known(by_letters: Floats, accuracy: float) -> float:
    """`accuracy` in letters, from that of codes that store 0, 1, … k. Each gains a like factor."""
    steps = np.maximum.accumulate(by_letters)
    reached = int((steps < accuracy).sum())
    if reached in (0, len(steps)):
        return float(min(reached, len(steps) - 1))
    below, above = steps[reached - 1 : reached + 1]
    step = np.log(accuracy / below) / np.log(above / below) if below else accuracy / above
    return float(reached - 1 + step)


def codebook(fold: Fold, codes: Integers) -> pd.DataFrame:
    """A row for each code that the training rows use."""
    used, numbers, rows = np.unique(
        codes[fold.targeted][fold.train], return_inverse=True, return_counts=True
    )
    table = fold.table(numbers, len(used))
    agreeing = np.bincount(numbers[table[numbers] == fold.kmers[fold.train]], minlength=len(used))
    kmers = fold.design.rows.alphabet.spell(table, fold.design.k)
    return pd.DataFrame(
        {"fold": fold.number, "code": used, "kmer": kmers, "rows": rows, "kmer_rows": agreeing}
    )


def usage(book: pd.DataFrame) -> dict[str, float]:
    """Codes in use, and how evenly, in the first fold."""
    rows = book.loc[book["fold"] == 0, "rows"].to_numpy()
    return {"codes_used": len(rows), "perplexity": 2 ** entropy(rows)}


def _places_of_commonest(
    design: Design, codes: Integers, labels: Mapping[str, Label]
) -> dict[int, Integers]:
    """The rows of the most used codes. Held-out rows only, where a hash shows nothing."""
    # In speech, the commonest codes of all are those of unlabelled silence.
    meant = True if design.k else np.any([label.values >= 0 for label in labels.values()], axis=0)
    held_out = np.flatnonzero(design.held_out(0) & meant)
    used, counts = np.unique(codes[held_out], return_counts=True)
    chosen = used[np.argsort(-counts, kind="stable")[:_CODES_SHOWN]]
    return {code: held_out[codes[held_out] == code] for code in chosen}


def _examples(
    design: Design, places: Mapping[int, Integers], labels: Mapping[str, Label]
) -> Iterator[dict[str, Any]]:
    """Evenly spaced uses of each code, amid the letters, or the first label's classes."""
    ends, letters = np.cumsum(design.rows.lengths), np.array([*design.rows.alphabet.letters, "?"])
    for code, rows in places.items():
        for row in np.unique(rows[(np.arange(_EXAMPLES) * 2 + 1) * len(rows) // (2 * _EXAMPLES)]):
            record = int(ends.searchsorted(row, side="right"))
            start = ends[record] - design.rows.lengths[record]
            own = slice(max(start, row - _ROWS_AROUND), min(ends[record], row + _ROWS_AROUND))
            at = row - own.start
            named = {n: np.array([*one.classes, "–"])[one.values[own]] for n, one in labels.items()}
            if design.k:
                text = "".join(letters[design.rows.letters[own]])
                before, after = text[:at][-_LETTERS_AROUND:], text[at + 1 :][:_LETTERS_AROUND]
                context = f"{before}[{text[at]}]{after}"
            else:
                first = next(iter(named.values()))
                before, after = (
                    "".join(side[side != first[at]][:1]) for side in (first[at::-1], first[at:])
                )
                context = f"{before} [{first[at]}] {after}".strip()
            classes = ", ".join(f"{name}: {each[at]}" for name, each in named.items())
            place = {"code": code, "id": design.ids[record], "position": row - start + 1}
            yield place | {
                "context": context,
                "labels": classes if design.k or len(named) > 1 else "",
            }


def logo_counts(design: Design, places: Mapping[int, Integers]) -> pd.DataFrame:
    """The letters around each code."""
    alphabet, found = design.rows.alphabet, []
    for offset in range(-design.k, design.k + 1):
        letters = design.rows.letters_at(offset)
        for code, rows in places.items():
            tally = np.bincount(letters[rows] + 1, minlength=alphabet.size + 1)[1:]
            found += [(code, offset, *pair) for pair in zip(alphabet.letters, tally, strict=True)]
    return pd.DataFrame(found, columns=["code", "offset", "letter", "rows"])
