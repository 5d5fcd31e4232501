"""False positives, power and coverage of the codes findings.

    python benchmarks/calibration_codes.py RFAM.jsonl GRID.npz [--draws 1000] [--only TEXT ...]

RFAM needs `sequence`, `family` and `structure`, and GRID `words` and `word_times`. Every draw is a
whole study through the public `transfer`, with new records, codes, split and controls. Coverage is
that of the mean effect over all draws. "By position" is how often position became the control.
"""

import argparse
import time
from collections import defaultdict
from functools import partial

import numpy as np

from counterprobe.codes import read_sequences, transfer
from counterprobe.codes.data.alphabets import ALPHABETS, Rows
from counterprobe.codes.results.findings import BY_POSITION
from counterprobe.stats import random_stream

RATE, FRAMES = 50, 150
VERDICTS = ("above", "below", "negligible")
VOCABULARY = 4096


def noise(rows, family, rng):
    return rng.integers(VOCABULARY, size=len(rows))


def own_letter(rows, family, rng):
    return rows.letters.astype(int) + 1


def letter_and_composition(rows, family, rng):
    gc = np.bincount(rows.sequence, np.isin(rows.letters, (1, 2))) / rows.lengths
    return own_letter(rows, family, rng) * 21 + (20 * gc).astype(int)[rows.sequence]


def letter_and_noise(rows, family, rng):
    return own_letter(rows, family, rng) * 16 + rng.integers(16, size=len(rows))


def family_and_position(rows, family, rng):
    """A hash: it never sees a letter."""
    slots = rng.integers(VOCABULARY, size=(family.max() + 1, rows.lengths.max()))
    return slots[family[rows.sequence], rows.position]


def first(letters):
    return lambda rows, family, rng: rows.kmers(letters) + 1


def last(letters):
    return lambda rows, family, rng: np.roll(rows.kmers(letters), letters - 1) + 1


def letter_and_position(rows, family, rng):
    return own_letter(rows, family, rng) + 5 * rows.position.clip(max=40)


def blurred(values, share, rng):
    """Right at a `share` of the rows, and otherwise noise."""
    guesses = rng.integers(values.max() + 1, size=len(values))
    return np.where(rng.random(len(values)) < share, values, guesses)


def next_letter(share, offset=1):
    def codes(rows, family, rng):
        return 4 * (rows.letters + 1) + blurred(rows.letters_at(offset).clip(0), share, rng)

    return codes


def rna_study(data, rng, seed, make, *, count=48, k=3, folds=1, lead=0, structure=None):
    """One RNA from each of `count` families.

    With a `lead`, each begins with so many letters that mostly follow one motif. With `structure`,
    the codes also know at that share of the rows whether the letter is paired, which is the label.
    """
    chosen = (data["families"][n] for n in rng.permutation(len(data["families"]))[:count])
    entries, motif = [own[rng.integers(len(own))] for own in chosen], rng.integers(4, size=lead)
    leads = ("".join("ACGU"[n] for n in blurred(motif, 0.7, rng)) if lead else "" for _ in entries)
    texts = [start + entry.text for start, entry in zip(leads, entries, strict=True)]
    codes, labels = make(Rows.of(texts, ALPHABETS["rna"]), np.arange(count), rng), None
    if structure is not None:
        labels = {"structure": [entry.labels["structure"] for entry in entries]}
        paired = (np.concatenate(labels["structure"]) == "paired").astype(int)
        codes = 2 * codes + blurred(paired, structure, rng)
    settings = {"k": k, "folds": folds, "seed": seed, "explain": False, "labels": labels}
    return transfer(codes, texts, families=[entry.family for entry in entries], **settings)


def grid_study(data, rng, seed, *, count=48, speaker=1, known=0.0, labels=1, trait=False):
    """The codes are the words of sentences that are not in the study, and the time.

    So they come in runs and keep their slots as the labels do, yet know nothing of them. A share
    `known` of the sentences get their own words instead. With `trait`, each `speaker` has habits
    in the words, and the codes say which.
    """
    picked = data["words"][rng.permutation(len(data["words"]))[: count * (1 + labels)]]
    others, *said = picked.reshape(1 + labels, count, FRAMES)
    if trait:
        habit = np.repeat(rng.integers(2, size=count // speaker), speaker)[:, None]
        said, others = [said[0] // 2 * 2 + habit], 0 * others + habit
    others = np.where(rng.random((count, 1)) < known, said[0], others)
    lengths = rng.integers(100, FRAMES + 1, size=count)
    codes, *said = (
        [own[:n] for own, n in zip(rows, lengths, strict=True)]
        for rows in (3 * others + np.arange(FRAMES) // 50, *said)
    )
    named = {f"word{n or ''}": own for n, own in enumerate(said)}
    families, folds = np.arange(count) // speaker, 4 if count // speaker < 24 else 1
    return transfer(codes, labels=named, families=families, folds=folds, seed=seed, explain=False)


def clock_study(data, rng, seed):
    """GRID's sentences at uneven speeds, with codes that know one of four clocks."""
    lengths = rng.integers(60, 240, size=48)
    picked = data["words"][rng.permutation(len(data["words"]))[:48]]
    words = [own[FRAMES * np.arange(n) // n] for own, n in zip(picked, lengths, strict=True)]
    clock = [
        lambda t, n: 32 * t // n,
        lambda t, n: (n - t) // 4,
        lambda t, n: 8 * (t // 10) + n // 30,
        lambda t, n: 2 * (8 * t // n) + rng.integers(2, size=n),
    ][seed % 4]
    codes = [clock(np.arange(n), n) for n in lengths]
    return transfer(codes, labels={"word": words}, seed=seed, explain=False)


def rna(make, **settings):
    return partial(rna_study, make=make, **settings)


CASES = {
    # With k = 3 there are hundreds of hits, so a test that is too bold has the chance to show it.
    "letter and noise": rna(letter_and_noise, structure=0),
    "letter and noise, in 4 folds of 16 families": rna(letter_and_noise, count=16, folds=4),
    "letter and position, in a motif": rna(letter_and_position, lead=40),
    "letter and position, in a short motif": rna(letter_and_position, lead=5),
    "first 2 letters, k = 6": rna(first(2), count=100, k=6),
    "last 2 letters, k = 6": rna(last(2), count=100, k=6),
    "last 2 letters, k = 6, in 4 folds": rna(last(2), count=48, k=6, folds=4),
    "last letter at 20 %": rna(next_letter(0.2, -1)),
    "next letter and structure at 30 %": rna(next_letter(0.3), structure=0.3),
    "both at their margins": rna(next_letter(0.075), count=100, folds=4, structure=0.175),
    "neither, with much data": rna(next_letter(0), count=100, folds=4, structure=0),
    "GRID: other sentences' words": grid_study,
    "GRID: the same, 12 sentences": partial(grid_study, count=12),
    "GRID: the same, any of 4 labels": partial(grid_study, labels=4),
    "GRID: a clock": clock_study,
    "GRID: a speaker's trait": partial(grid_study, count=96, speaker=2, trait=True),
    "GRID: own words in 80 %": partial(grid_study, known=0.8),
}


def frame_words(path):
    """Sentences × frames of word numbers, with 0 for silence."""
    grid, middles = np.load(path), (np.arange(FRAMES) + 0.5) / RATE
    numbers = 1 + np.unique(grid["words"], return_inverse=True)[1].reshape(-1, 6, 1)
    starts, ends = np.moveaxis(grid["word_times"], -1, 0)[..., None]
    return (numbers * ((middles >= starts) & (middles < ends))).max(axis=1)


def arguments_and_families(description, *more):
    """The command line, and the records of its file by family."""
    parser = argparse.ArgumentParser(description=description.splitlines()[0])
    for name in ("records", *more):
        parser.add_argument(name)
    parser.add_argument("--draws", type=int, default=1000)
    parser.add_argument("--only", nargs="+", default=[""], help="run the cases with these texts")
    arguments = parser.parse_args()
    by_family = defaultdict(list)
    for entry in read_sequences(arguments.records).entries:
        by_family[entry.family].append(entry)
    return arguments, by_family


def main():
    arguments, by_family = arguments_and_families(__doc__, "grid")
    data = {"families": list(by_family.values()), "words": frame_words(arguments.grid)}
    print(f"Per cent of {arguments.draws} studies.\n")
    print(f"| Codes | Finding | {' | '.join(VERDICTS)} | Coverage | By position | Effect |")
    print(f"{'|---' * 8}|")
    for case in (case for text in arguments.only for case in CASES if text in case):
        found = defaultdict(list)
        for seed in range(arguments.draws):
            findings = CASES[case](data, random_stream(seed, "calibration", case), seed).findings
            for name, each in findings.items():
                found["label" if name.startswith("label") else name].append(each)
        for name, own in found.items():
            # A study with several labels counts if any of them has the verdict.
            verdicts = np.reshape([each.verdict for each in own], (arguments.draws, -1))
            mean = np.mean([each.effect for each in own])
            shares = [(verdicts == verdict).any(axis=1).mean() for verdict in VERDICTS]
            shares.append(np.mean([each.low <= mean <= each.high for each in own]))
            shares.append(np.mean([each.control == BY_POSITION for each in own]))
            cells = " | ".join(f"{100 * share:.1f}" for share in shares)
            print(f"| {case} | {name} | {cells} | {mean:.3g} |", flush=True)
    print(f"\n{time.process_time():.0f} s of CPU time")


if __name__ == "__main__":
    main()
