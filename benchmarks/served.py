"""How well a served run fills a server, what it measures, and how often it is wrong.

    python -m benchmarks.served capacity POPE [--delay 0.5]
    python -m benchmarks.served nulls POPE [--studies 2000] [--whole 100]
    python -m benchmarks.served real POPE MODEL.gguf MMPROJ.gguf [--images 24]

POPE is a file in POPE's layout, beside its folder `images`. `real` needs `llama-server`, and the
files of SmolVLM-256M-Instruct.
"""

import argparse
import contextlib
import io
import json
import random
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections import defaultdict
from pathlib import Path
from unittest.mock import patch

import gguf
import numpy as np
import pandas as pd
import psutil
from PIL import Image
from scipy.special import expit
from scipy.stats import binomtest

import counterprobe
from counterprobe.grounding import Grounding, Question
from counterprobe.grounding.served.connection import Connection
from counterprobe.stats.donors import donor_blocks, donor_contrast
from tests.grounding.llama_server import llama_server
from tests.grounding.mock_server import MockServer, completion
from tests.grounding.toy import scene

SLOTS, MODEL = 32, "HuggingFaceTB/SmolVLM-256M-Instruct"
CHECKS = 11
"""The requests that a run sends before its questions."""


def capacity(given, folder):
    slots, starts = threading.Semaphore(SLOTS), []

    def answers(_):
        with slots:
            starts.append(time.monotonic())
            time.sleep(given.delay)
        return completion("Yes", {"Yes": 0.6, "No": 0.3})

    command = [sys.executable, "-m", "counterprobe", "grounding", given.pope, "--model", "toy"]
    command += ["--images", given.pope.parent / "images", "--concurrency", str(SLOTS)]
    with MockServer(answers, keep=False) as server:
        began = time.monotonic()
        subprocess.run([*command, "--server", server.url, "--out", folder], capture_output=True)
    span = starts[-1] + given.delay - starts[0]
    print(f"{len(starts)} requests in {span:.1f} s, from the first question to the last answer")
    print(f"capacity used: {len(starts) * given.delay / SLOTS / span:.1%}")
    later = starts[CHECKS:]
    used = len(later) * given.delay / SLOTS / (later[-1] + given.delay - later[0])
    print(f"once the checks are answered: {used:.1%}")
    print(f"first request after {server.first_page - began:.2f} s")
    print(f"first question after {starts[0] - began:.2f} s")


def nulls(given, folder):
    """A model that leans by question and by image, and whose every answer is a random draw."""
    records = pd.read_json(given.pope, lines=True)
    image, images = pd.factorize(records["image"])
    text, texts = pd.factorize(records["text"])
    wanted = (records["label"] == "yes").to_numpy()

    def study(seed, shared, planted):
        rng = np.random.default_rng(seed)
        blocks = donor_blocks(dict.fromkeys(map(str, range(len(images)))), 3, seed)
        others = {int(a): [int(b) for b in own if b != a] for own in blocks for a in own}
        shown = np.array([[own, *others[own], -1][:5] for own in image])
        odds = rng.normal(size=(len(texts), 1)) + rng.normal(size=len(images))
        draws = rng.random(odds.shape)[text[:, None], shown] if shared else rng.random(shown.shape)
        odds = odds[text[:, None], shown]
        odds[:, 0] += planted * np.where(wanted, 1, -1)
        right = (draws < expit(odds)) == wanted[:, None]
        scores = np.where(shown < 0, np.nan, right)
        return donor_contrast(scores, shown, seed=seed, resamples=999, margin=0.05).verdict[0]

    def whole(seed):
        rng = random.Random(seed)
        leaning = defaultdict(lambda: rng.gauss(0, 1))

        def answers(asked):
            is_yes = rng.random() < expit(leaning[asked.text] + leaning[asked.urls])
            return completion("Yes" if is_yes else "No")

        questions = [
            Question(scene(n), f"Is there a {thing}?", rng.choice(["yes", "no"]))
            for n in range(24)
            for thing in ("cat", "dog")
        ]
        with MockServer(answers, keep=False) as server, contextlib.redirect_stderr(io.StringIO()):
            settings = Grounding(questions, "toy", server=server.url, seed=seed, previews=0)
            run = counterprobe.run(settings, folder / str(seed), report=False)
        return run.findings["image_accuracy"].verdict

    for name, verdicts in {
        "null, one draw for equal requests": (study(n, True, 0) for n in range(given.studies)),
        "null, a draw for each": (study(n, False, 0) for n in range(given.studies)),
        "one nat planted": (study(n, True, 1) for n in range(given.studies // 10)),
        "null, whole runs through a mock": map(whole, range(given.whole)),
    }.items():
        found = [verdict in ("above", "below") for verdict in verdicts]
        low, high = binomtest(sum(found), len(found)).proportion_ci()
        print(f"{name}: {np.mean(found):.1%} of {len(found)} ({low:.1%} to {high:.1%})", flush=True)


def real(given, folder):
    records = pd.read_json(given.pope, lines=True)
    # At the encoder's own size, so that neither side resamples.
    images = {
        name: Image.open(given.pope.parent / "images" / name).convert("RGB").resize((512, 512))
        for name in records["image"].unique()[: given.images]
    }
    questions = [
        Question(images[r.image], r.text, r.label)
        for r in records.itertuples()
        if r.image in images
    ]
    local, served = local_run(questions, folder), served_run(given, questions, folder)
    a, b = (run.table("answer_scores").query("variant != 'clean'") for run in (served, local))
    for name, rows in {"own images": a["variant"] == "target", "all": a["variant"] != ""}.items():
        (x, y), same = (own["score"][rows] for own in (a, b)), a["correct"] == b["correct"]
        print(
            f"{name}: {rows.sum()} scores correlate {x.corr(y):.4f}, and differ by a median of "
            f"{(x - y).abs().median():.3f} nats; {same[rows].mean():.1%} of the answers agree"
        )
    for side, run in {"served": served, "local": local}.items():
        for name, f in run.findings.items():
            print(f"{side} {name}: {f.verdict}, {f.effect:.3f} ({f.low:.3f} to {f.high:.3f})")


def local_run(questions, folder):
    """With llama.cpp's prompt: a space before the image, and the image as a tile and whole."""
    from transformers import AutoModelForImageTextToText, AutoProcessor

    def twice(images, **_):
        return images[:, None].repeat(1, 2, 1, 1, 1), [1] * len(images), [1] * len(images)

    model = AutoModelForImageTextToText.from_pretrained(MODEL, dtype="float32")
    processor = AutoProcessor.from_pretrained(MODEL, size={"longest_edge": 512})
    processor.chat_template = processor.chat_template.replace("{{':'}}", "{{': '}}")
    with patch.object(type(processor.image_processor), "split_images", staticmethod(twice)):
        study = Grounding(questions, model, processor=processor, previews=0)
        run = counterprobe.run(study, folder / "local", report=False)
    print(f"local prompt: {run.recorded['prompt']!r}", flush=True)
    return run


def served_run(given, questions, folder):
    """With one slot and no second cache, as when a benchmark has more images than fit in it."""
    sent, send = [], Connection.send

    def recording(connection, path, body, *others, **options):
        sent.extend([body] if body else [])
        return send(connection, path, body, *others, **options)

    # One tile in place of sixteen.
    encoder = shutil.copy(given.mmproj, folder / "mmproj.gguf")
    side = gguf.GGUFReader(encoder, "r+").fields["clip.vision.preproc_image_size"]
    side.parts[side.data[0]][0] = 512
    options = "--mmproj", encoder, "-np", 1, "-c", 1024, "--cache-ram", 0, "--alias", "smol"
    with llama_server(given.model, *options) as (address, process):
        spent = psutil.Process(process.pid).cpu_times
        with patch.object(Connection, "send", recording):
            study = Grounding(questions, "smol", server=address, previews=4)
            run = counterprobe.run(study, folder / "served")
        ordered, connection = sum(spent()[:2]), Connection(address)
        for body in random.Random(0).sample(sent, given.shuffled):
            connection.send("chat/completions", body, json.loads)
        shuffled = (sum(spent()[:2]) - ordered) / given.shuffled
    print(run.metrics["summaries"]["server"])
    print(
        f"The server's CPU time a request: {ordered / len(sent):.2f} s in the run, "
        f"{shuffled:.2f} s for the first {given.shuffled} in random order: "
        f"{shuffled * len(sent) / ordered:.1f}×"
    )
    return run


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["capacity", "nulls", "real"])
    parser.add_argument("pope", type=Path)
    parser.add_argument("model", nargs="?")
    parser.add_argument("mmproj", nargs="?")
    parser.add_argument("--out", type=Path, help="Keep the runs here.")
    defaults = {"delay": 0.5, "studies": 2000, "whole": 100, "images": 24, "shuffled": 20}
    for option, default in defaults.items():
        parser.add_argument(f"--{option}", type=type(default), default=default)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        globals()[arguments.what](arguments, arguments.out or Path(scratch))
