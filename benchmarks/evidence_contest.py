"""`compat q3`, training included, on generated data in the contest's layout and at its size.

    python benchmarks/evidence_contest.py FOLDER

It also measures the memory for reading the 3 GB pickle.
"""

import os
import pickle
import subprocess
import sys
import time
from fractions import Fraction
from multiprocessing import get_context
from pathlib import Path

import av
import numpy as np
import pandas as pd

LABELLED = "附件2-数据集特征文件/unaligned_50.pkl"
TO_EXPLAIN = "附件4-可解释专项视频样本与特征文件/" * 2 + "未对齐版本"
SHAPES = {"text": (50, 768), "audio": (500, 74), "vision": (500, 35)}
COUNTS = {"train": 3395, "valid": 728, "test": 727}
FILLERS = ("the", "film", "was", "and", "i", "thought", "it", "plot", "really", "so", "that")
CUES = ("awful", "average", "wonderful")


def generate_split(count, shapes, tokenizer, rng):
    """Noise with the label planted in one word and a stretch of audio, and MMSA's traps."""
    fixed = np.random.default_rng(0)
    cues = {name: fixed.normal(size=(3, size)) for name, (_, size) in shapes.items()}
    labels = rng.integers(3, size=count)
    split = {
        "text": rng.standard_normal((count, *shapes["text"]), dtype=np.float32),
        "text_bert": np.zeros((count, 3, shapes["text"][0])),
        "raw_text": [],
        "id": [f"generated{n // 4}$_${n % 4}" for n in range(count)],
        "classification_labels": labels.astype(float),
        "regression_labels": 2.0 * (labels - 1) + rng.normal(0, 0.3, count).clip(-1, 1),
    }
    for name in ("audio", "vision"):
        split[name] = np.zeros((count, *shapes[name]))
        split[f"{name}_lengths"] = []
    for index, label in enumerate(labels):
        words = list(rng.choice(FILLERS, rng.integers(4, shapes["text"][0] - 1)))
        words[place := rng.integers(len(words))] = CUES[label]
        split["raw_text"].append(" ".join(words))
        ids = tokenizer(split["raw_text"][-1])["input_ids"]
        split["text_bert"][index, :2, : len(ids)] = ids, [1] * len(ids)
        split["text"][index, place + 1] += cues["text"][label]
        for name in ("audio", "vision"):
            rows, size = shapes[name]
            length = int(rng.integers(rows // 5, rows + 1))
            split[name][index, :length] = rng.normal(size=(length, size))
            too_short = name == "vision" and rng.random() < 0.18
            split[f"{name}_lengths"].append(length // 2 if too_short else length)
        length = split["audio_lengths"][-1]
        start = rng.integers(length - length // 8)
        split["audio"][index, start : start + length // 8] += cues["audio"][label] / 2
        split["audio"][index, rng.integers(length), 0] = -np.inf
    return split


def write_video(path, picture_seconds, sound_seconds):
    """Frame n, at ten a second, has the grey level 3n, so that a picture tells its own time."""
    with av.open(str(path), "w") as container:
        picture = container.add_stream("mpeg4", rate=10, width=64, height=48)
        picture.bit_rate = 400_000
        sound = container.add_stream("aac", rate=8000, layout="mono") if sound_seconds else None
        for number in range(10 * picture_seconds):
            grey = np.full((48, 64, 3), 3 * number, np.uint8)
            container.mux(picture.encode(av.VideoFrame.from_ndarray(grey)))
        container.mux(picture.encode())
        if sound:
            times = np.arange(8000 * sound_seconds) / 8000
            tone = (np.sin(2000 * times) * np.sin(3 * times) ** 2 / 2).astype(np.float32)
            frame = av.AudioFrame.from_ndarray(tone[None], format="fltp", layout="mono")
            frame.sample_rate, frame.pts, frame.time_base = 8000, 0, Fraction(1, 8000)
            container.mux([*sound.encode(frame), *sound.encode()])


def generate(root, counts=COUNTS, to_explain=20, shapes=SHAPES):
    from transformers import AutoTokenizer

    rng = np.random.default_rng(1)
    tokenizer = AutoTokenizer.from_pretrained("google-bert/bert-base-uncased")
    (root / LABELLED).parent.mkdir(parents=True)
    with (root / LABELLED).open("wb") as file:
        pickle.dump({n: generate_split(c, shapes, tokenizer, rng) for n, c in counts.items()}, file)
    (root / TO_EXPLAIN / "videos").mkdir(parents=True)
    split = generate_split(to_explain, shapes, tokenizer, rng)
    split["vision"][-1], split["vision_lengths"][-1] = 0, 1
    for index in range(to_explain):
        sample = {key: values[index] for key, values in split.items() if "labels" not in key}
        (root / TO_EXPLAIN / f"{index + 1:02}.pkl").write_bytes(pickle.dumps(sample))
        write_video(root / TO_EXPLAIN / "videos" / f"{index + 1:02}.mp4", 6, 4)


def measure(*arguments, **environment):
    """Run Python, and print what it took."""
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, *arguments], env=os.environ | environment)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{arguments} failed")
    print(
        f"{usage.ru_utime + usage.ru_stime:.0f} s CPU, {time.perf_counter() - start:.0f} s wall, "
        f"{usage.ru_maxrss * 1024 / 1e9:.2f} GB, load average {os.getloadavg()[1]:.1f}",
        flush=True,
    )


def main():
    root = Path(sys.argv[1])
    if not (root / LABELLED).exists():
        # A child inherits its parent's peak memory, so the parent must stay small.
        maker = get_context("spawn").Process(target=generate, args=(root,))
        maker.start()
        maker.join()
    print(f"Reading a pickle of {(root / LABELLED).stat().st_size / 1e9:.2f} GB", flush=True)
    reading = "import sys, counterprobe; counterprobe.evidence.read_dataset(sys.argv[1])"
    measure("-c", reading, root / LABELLED)
    command = ("-m", "counterprobe", "compat", "q3", "--output-dir", root / "out")
    measure(*command, FINAL_DATA_DIR=str(root))
    rows = pd.read_csv(root / "out/attachment4_predictions.csv", index_col="method")
    print(
        "E1 and E2 predict identically:",
        rows.loc["E1"].to_csv(index=False) == rows.loc["E2"].to_csv(index=False),
    )


if __name__ == "__main__":
    main()
