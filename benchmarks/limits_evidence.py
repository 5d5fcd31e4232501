"""Commands that each pass one of the evidence study's limits, for `benchmarks.limits`."""

import numpy as np

PREDICTOR = """
def load():
    return lambda features, visible: {"logits": features["m0"].sum(dim=1)}
"""


def cases(at):
    (at / "predictor.py").write_text(PREDICTOR)

    def data(name, shape=(20, 3, 2), modalities=2, classes=2):
        arrays = {f"m{i}": np.ones(shape, np.float16) for i in range(modalities)}
        np.savez(at / f"{name}.npz", **arrays, classification_labels=np.arange(shape[0]) % classes)
        return at / f"{name}.npz"

    def explaining(path, *flags):
        return ["evidence", path, "--predictor", f"{at / 'predictor.py'}:load", *flags]

    def training(path, *flags):
        return ["train", path, "--model", "mofe", *flags]

    return {
        "modalities to explain": explaining(data("nine", modalities=9)),
        "modalities to train": training(data("six", modalities=6)),
        "bins to explain": explaining(data("small"), "--bins", 10**9),
        "unbinned rows": explaining(data("long", (2, 100_000, 2))),
        "features a row": explaining(data("wide", (2, 1, 300_000))),
        "labelled classes": training(data("labels", (1001, 3, 2), classes=1001)),
        "predicted classes": explaining(data("logits", (2, 3, 1001))),
        "random spans": explaining(data("small"), "--controls", 10**9),
        "binned size": training(data("pooled", (20, 1, 250_000)), "--bins", 2048),
    }
