"""How often the autoencoder recovers a planted 6-mer, by the number of starts.

    python benchmarks/planted_codes.py RECORDS.jsonl [--starts N] [--fits 6]

Each fit gets the one-hots of the next six letters under a new random projection to 64 columns.
"""

import argparse
import warnings

import numpy as np

from counterprobe.codes import Training, fit_tokenizer, held_out, read_sequences, transfer
from counterprobe.codes.data.reading import as_sequences
from counterprobe.codes.data.sequences import rows_of
from counterprobe.stats import random_stream


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("records")
    parser.add_argument("--starts", type=int)
    parser.add_argument("--fits", type=int, default=6)
    arguments = parser.parse_args()
    entries = read_sequences(arguments.records).entries[::6]
    sequences = as_sequences([e.text for e in entries], "rna", [e.family for e in entries])
    rows, train = rows_of(sequences), ~held_out(sequences)
    one_hots = np.hstack([np.eye(4)[rows.letters_at(offset)] for offset in range(6)])
    training = Training(starts=arguments.starts)
    for seed in range(arguments.fits):
        x = one_hots @ random_stream(seed, "projection").normal(size=(24, 64))
        with warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always")
            tokenizer = fit_tokenizer(x, training, rows=train, seed=seed)
        outcome = transfer(tokenizer.encode(x), sequences, shuffles=1, explain=False)
        stuck = ", warned of as stuck" if any("stuck" in str(w.message) for w in warned) else ""
        print(f"Fit {seed}: {100 * outcome.metrics['accuracy']:.1f} % held out{stuck}", flush=True)


if __name__ == "__main__":
    main()
