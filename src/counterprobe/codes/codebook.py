"""The codebook as description: what each code stands for, how much it is used, and its logo."""

import numpy as np
import pandas as pd
from scipy.stats import entropy

from counterprobe.arrays import Integers
from counterprobe.codes.scoring import Fold

_LOGOS = 8


def codebook(fold: Fold, codes: Integers) -> pd.DataFrame:
    """A row for each code that the training rows use."""
    used, numbers, rows = np.unique(
        codes[fold.targeted][fold.train], return_inverse=True, return_counts=True
    )
    table = fold.table(numbers, len(used))
    agreeing = np.bincount(numbers[table[numbers] == fold.kmers[fold.train]], minlength=len(used))
    kmers = fold.trial.rows.alphabet.spell(table, fold.trial.k)
    return pd.DataFrame(
        {"fold": fold.number, "code": used, "kmer": kmers, "rows": rows, "kmer_rows": agreeing}
    )


def usage(book: pd.DataFrame) -> dict[str, float]:
    """Codes in use and perplexity, in the first fold."""
    rows = book.loc[book["fold"] == 0, "rows"].to_numpy()
    return {"codes_used": len(rows), "perplexity": float(np.exp(entropy(rows)))}


def logo_counts(fold: Fold, codes: Integers) -> pd.DataFrame:
    """The letters around the most used codes. Held-out rows only, where a hash shows nothing."""
    trial = fold.trial
    held_out = np.flatnonzero(trial.per_row(trial.split.fold) == fold.number)
    used, counts = np.unique(codes[held_out], return_counts=True)
    chosen = used[np.argsort(-counts, kind="stable")[:_LOGOS]]
    places = {code: held_out[codes[held_out] == code] for code in chosen}
    alphabet, found = trial.rows.alphabet, []
    for offset in range(-trial.k, trial.k + 1):
        letters = trial.rows.letters_at(offset)
        for code, rows in places.items():
            tally = np.bincount(letters[rows] + 1, minlength=alphabet.size + 1)[1:]
            found += [(code, offset, *pair) for pair in zip(alphabet.letters, tally, strict=True)]
    return pd.DataFrame(found, columns=["code", "offset", "letter", "rows"])
