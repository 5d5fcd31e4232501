"""A network of one's own on GRID, and both built-in predictors on GRID, ICT-MMMO and CMU-MOSI.

    python benchmarks/evidence_real_data.py DATA FOLDER [own] [grid] [mmmo] [mosi]

DATA holds grid/features.npz, grid/clips/, sentiment/mosi.npz and sentiment/mmmo.npz. Repeating the
command resumes it.
"""

import sys
import time
from pathlib import Path

import numpy as np
import torch
from sklearn.linear_model import RidgeCV

import counterprobe
from counterprobe.evidence import Evidence, train
from counterprobe.evidence.model.text_features import add_text_features


def write_grid(source, path):
    """The label is the sentence's colour word, whose time is where the evidence truly is."""
    grid = np.load(source / "features.npz")
    split = np.repeat(["train", "valid", "test"], [7, 1, 2])
    split = split[np.random.default_rng(0).permutation(1000) % 10]
    split[np.isin(grid["id"], [clip.stem for clip in source.glob("clips/*.mp4")])] = "clips"
    np.savez(
        path,
        id=grid["id"],
        split=split,
        classification_labels=grid["words"][:, 1],
        words=grid["words"],
        word_times=grid["word_times"],
        audio=grid["audio"],
        audio_lengths=grid["audio_lengths"],
        audio_rate=50,
        vision=grid["vision"].reshape(1000, 75, -1).astype(np.float16),
        vision_lengths=grid["vision_lengths"],
        vision_rate=25,
        audio_spans=grid["word_times"][:, 1],
        vision_spans=grid["word_times"][:, 1],
    )


class OwnNetwork(torch.nn.Module):
    """As a user would write it: it takes raw log-mel and pixels, and knows nothing of masks."""

    def __init__(self, audio, vision):
        super().__init__()
        self.scales = [(rows.mean(dim=(0, 1)), rows.std(dim=(0, 1))) for rows in (audio, vision)]
        self.filters = torch.nn.ModuleList(
            torch.nn.Conv1d(rows.shape[2], size, 5) for rows, size in ((audio, 32), (vision, 8))
        )
        self.head = torch.nn.Linear(40, 4)

    def forward(self, audio, vision):
        pooled = [
            layer(((rows - mean) / spread).transpose(1, 2)).relu().amax(dim=2)
            for layer, rows, (mean, spread) in zip(
                self.filters, (audio, vision), self.scales, strict=True
            )
        ]
        return self.head(torch.cat(pooled, dim=1))


def own_network(path):
    data = np.load(path)
    seen = data["split"] == "train"
    audio, vision = (torch.tensor(data[name][seen]).float() for name in ("audio", "vision"))
    labels = torch.tensor(np.unique(data["classification_labels"], return_inverse=True)[1][seen])
    torch.manual_seed(0)
    network = OwnNetwork(audio, vision)
    optimiser = torch.optim.AdamW(network.parameters(), 3e-3)
    for _ in range(30):
        for batch in torch.randperm(len(labels)).split(32):
            optimiser.zero_grad()
            logits = network(audio[batch], vision[batch])
            torch.nn.functional.cross_entropy(logits, labels[batch]).backward()
            optimiser.step()
    return network.eval()


def ridge_acc2(path):
    """Ridge regression on each transcript's mean BERT row, with its penalty chosen on train."""
    data = np.load(path)
    means = data["text"].sum(axis=1) / data["text_lengths"][:, None]
    labels, seen = data["regression_labels"], data["split"] == "train"
    ridge = RidgeCV(np.logspace(-1, 4, 11)).fit(means[seen], labels[seen])
    scored = (data["split"] == "test") & (labels != 0)
    return np.mean((ridge.predict(means[scored]) > 0) == (labels[scored] > 0))


def rounded(value):
    if isinstance(value, dict):
        return {key: rounded(item) for key, item in value.items()}
    return value if value is None else round(value, 3)


def explain(name, settings, folder):
    run = counterprobe.run(settings, folder / "runs" / name, progress=False, report=False)
    performance = run.metrics["performance"]
    print(f"{name}, {run.summary['counts']}")
    print("  complete input:", rounded(next(iter(performance.values()))))
    print("  baseline:", rounded(performance["majority baseline"]))
    for key in ("shares", "known_spans", "untrained_similarity"):
        if key in run.metrics:
            print(f"  {key}:", rounded(run.metrics[key]))
    swapped = run.table("reliance").set_index("finding").control_accuracy.dropna()
    print("  accuracy after the change:", rounded(swapped.to_dict()))
    print("  verdicts:", {key: found.verdict for key, found in run.findings.items()})
    print(f"  {time.process_time():.0f} s of CPU so far", flush=True)


def built_in(name, data, folder, **training):
    for model in ("early-concat", "mofe"):
        out = folder / "checkpoints" / f"{name}-{model}"
        checkpoint = train(data, out, model=model, progress=False, **training)
        explain(f"{name}-{model}", Evidence(data, checkpoint), folder)


def main():
    source, folder = map(Path, sys.argv[1:3])
    parts = sys.argv[3:] or ["own", "grid", "mmmo", "mosi"]
    folder.mkdir(parents=True, exist_ok=True)
    if not (grid := folder / "grid.npz").exists():
        write_grid(source / "grid", grid)
    if "own" in parts:
        network = own_network(grid)
        explain("grid-own", Evidence(grid, network), folder)
        explain("grid-own-zeros", Evidence(grid, network, fill="zero"), folder)
    if "grid" in parts:
        built_in("grid", grid, folder)
    if "mmmo" in parts:
        # Its train split has no text.
        mmmo = source / "sentiment/mmmo.npz"
        built_in("mmmo", mmmo, folder, modalities=["audio", "vision"], bins=20)
    if "mosi" in parts:
        if not (mosi := folder / "mosi.npz").exists():
            add_text_features(source / "sentiment/mosi.npz", mosi)
        print(f"mosi, ridge regression: Acc-2 without zeros {ridge_acc2(mosi):.3f}")
        built_in("mosi", mosi, folder, modalities=["text", "audio"])


if __name__ == "__main__":
    main()
