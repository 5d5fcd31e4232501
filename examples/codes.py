"""Two tokenizers that both pass the usual rule, of which only one is a vocabulary.

The sequences and the embeddings are generated, so this needs no download. With your own data,
start from `read_sequences(path)` and `embed(sequences, model)` instead.
"""

import numpy as np

from counterprobe.codes import Training, fit_tokenizer, held_out, transfer

rng = np.random.default_rng(0)
letters = rng.integers(4, size=(120, 100))
sequences = ["".join("ACGU"[letter] for letter in row) for row in letters]
training_rows = ~held_out(sequences)

for name, reach in (("own letter", 1), ("three letters", 3)):
    # One row per letter: one-hots of the letters that this encoder sees, and some noise.
    seen = np.stack([np.roll(letters, -offset, axis=1) for offset in range(reach)], axis=-1)
    x = np.eye(4)[seen].reshape(letters.size, -1)
    x += rng.normal(scale=0.05, size=x.shape)

    training = Training(levels=(2,) * 8, hidden=64, steps=300)
    tokenizer = fit_tokenizer(x, training, rows=training_rows)
    outcome = transfer(tokenizer.encode(x), sequences, k=3)
    print(
        f"{name}: accuracy {outcome.metrics['accuracy']:.1%}, "
        f"usual rule: {outcome.metrics['usual_rule']}, "
        f"transfer finding: {outcome.findings['transfer'].verdict}"
    )

print(outcome.findings["transfer"].text)
print(outcome.tables["offsets"][["offset", "bits", "control_bits", "verdict"]].round(2))
