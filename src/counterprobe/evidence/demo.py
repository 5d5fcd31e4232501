"""Generated three-modality data with planted evidence, for `counterprobe demo evidence`."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from counterprobe.errors import say
from counterprobe.evidence.data.binning import bin_sample
from counterprobe.evidence.data.reader import read_dataset
from counterprobe.evidence.data.samples import Sample
from counterprobe.evidence.functions import occlusion
from counterprobe.evidence.method.learnt import inside_spans
from counterprobe.evidence.model.checkpoint import Checkpoint
from counterprobe.evidence.model.training import train
from counterprobe.evidence.settings import WIDTHS, Evidence
from counterprobe.runs.files import replacing
from counterprobe.stats import random_stream

_CLASSES = ("negative", "neutral", "positive")
_FILLERS = ("the", "film", "was", "and", "i", "thought", "it", "plot", "really", "so", "that", "a")
_CUES = ("simply", "awful", "fairly", "average", "truly", "wonderful")
# Rows per second, features a row, and the share of samples whose evidence it carries.
_STREAMS = {"text": (3, 16, 0.5), "audio": (20, 12, 0.3), "vision": (10, 8, 0.2)}
_LONGEST = 6
_SPAN_SECONDS = 0.7


def generate(path: Path, counts: dict[str, int], seed: int = 0) -> None:
    """Noise, but for one short span in one modality of each sample, which carries its label."""
    rng = random_stream(seed, "generated evidence")
    vocabulary = _FILLERS + _CUES
    embeddings = rng.normal(size=(len(vocabulary), _STREAMS["text"][1]))
    patterns = {name: rng.normal(size=(3, size)) for name, (_, size, _) in _STREAMS.items()}
    columns: dict[str, Any] = defaultdict(list)
    for index, split in enumerate(np.repeat(list(counts), list(counts.values()))):
        label, seconds = rng.integers(3), rng.integers(4, _LONGEST + 1)
        carrier = rng.choice(list(_STREAMS), p=[share for *_, share in _STREAMS.values()])
        for name, (rate, size, _) in _STREAMS.items():
            length, width = rate * seconds, round(_SPAN_SECONDS * rate)
            rows, start = rng.normal(size=(rate * _LONGEST, size)), rng.integers(length - width + 1)
            if name == "text":
                words = rng.integers(len(_FILLERS), size=length)
                if carrier == name:
                    words[start : start + width] = len(_FILLERS) + width * label + np.arange(width)
                rows[:length] = embeddings[words] + 0.1 * rows[:length]
                columns["raw_text"].append(" ".join(vocabulary[word] for word in words))
            elif carrier == name:
                rows[start : start + width] += 2 * patterns[name][label]
            rows[length:] = 0
            span = np.array([start, start + width]) / rate
            columns[name].append(rows.astype(np.float32))
            columns[f"{name}_lengths"].append(length)
            columns[f"{name}_rate"].append(rate)
            columns[f"{name}_spans"].append(span if carrier == name else [np.nan, np.nan])
        columns["id"].append(f"generated-{index:03d}")
        columns["split"].append(split)
        columns["classification_labels"].append(label)
        columns["regression_labels"].append(2 * (label - 1) + rng.normal(0, 0.2))
    with replacing(path) as scratch, scratch.open("wb") as file:
        np.savez(file, class_names=_CLASSES, **columns)


def demo_study(folder: Path, device: str) -> Evidence:
    """Train both predictors, say how often each finds the planted span, and return mofe's study."""
    data = folder / "generated.npz"
    say("The data are generated: noise, with each label planted in one span of one modality.")
    # Vision carries a fifth of the labels, and a verdict needs a dozen or more such samples.
    generate(data, {"train": 480, "valid": 48, "test": 96})
    samples = read_dataset(data, split="test").samples
    for model in ("early-concat", "mofe"):
        say(f"Training {model}.")
        out = folder / "checkpoints" / model
        checkpoint = train(data, out, model=model, epochs=8, device=device, progress=False)
        found = sum(_finds_span(checkpoint, sample) for sample in samples)
        say(
            f"Its strongest bin of all modalities lies in the planted span in {found} of "
            f"{len(samples)} test samples."
        )
    return Evidence(data, out, device=device)


def _finds_span(checkpoint: Checkpoint, sample: Sample) -> bool:
    """Whether the strongest bin of all modalities is a planted one."""
    deltas = occlusion(checkpoint.predictor, *checkpoint.inputs(sample), widths=WIDTHS)
    scores = {name: own[0, :, 0] for name, own in deltas.items()}
    name = max(scores, key=lambda name: scores[name].max())
    inside = inside_spans(sample.streams[name], bin_sample(sample, checkpoint.bins)[name])
    return inside is not None and bool(inside[scores[name].argmax()])
