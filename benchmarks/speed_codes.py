"""The tables against plain ways to make them, several layers, and ten times the rows.

    python benchmarks/speed_codes.py table
    python benchmarks/speed_codes.py labels
    python benchmarks/speed_codes.py layers            # downloads ESM-2 8M
    python benchmarks/speed_codes.py scale-labels SCRATCH
    python benchmarks/speed_codes.py scale SCRATCH     # needs 4 GB of disk, and Linux

All data but the demo's proteins are generated. Times are CPU times of this process, so set
OMP_NUM_THREADS=1.
"""

import argparse
import json
import os
import re
import tempfile
import threading
import time
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np

import counterprobe
from counterprobe.codes import Codes, Training, transfer
from counterprobe.codes.demo import demo_study
from counterprobe.codes.method.bits import LabelTable
from counterprobe.codes.method.controls import Donors, global_shuffles
from counterprobe.codes.method.scoring import UNSEEN, fast_table
from counterprobe.codes.worker import Worker

ROWS, VOCABULARY, WIDTH, LENGTH = 116_000, 4096, 768, 145


def loop_table(codes, kmers, vocabulary):
    table = np.full(vocabulary, UNSEEN)
    for code in range(vocabulary):
        if len(own := kmers[codes == code]):
            table[code] = np.bincount(own).argmax()
    return table


def seconds(action, times):
    start = time.process_time()
    for _ in range(times):
        action()
    return time.process_time() - start


def table():
    rng = np.random.default_rng(0)
    codes, kmers = rng.integers(VOCABULARY, size=(2, ROWS))
    assert (fast_table(codes, kmers, VOCABULARY) == loop_table(codes, kmers, VOCABULARY)).all()
    loop = seconds(lambda: loop_table(codes, kmers, VOCABULARY), 5) / 5
    fast = seconds(lambda: fast_table(codes, kmers, VOCABULARY), 500) / 500
    print(f"One table: loop {1e3 * loop:.0f} ms, sort {1e3 * fast:.2f} ms, {loop / fast:.0f}×")
    loop = seconds(lambda: loop_table(rng.permutation(codes), kmers, VOCABULARY), 5)
    shuffles = global_shuffles(codes, 999, rng)
    fast = seconds(lambda: fast_table(next(shuffles), kmers, VOCABULARY), 999)
    print(f"Global shuffles: 5 by the loop {loop:.2f} s, 999 by sorting {fast:.2f} s")


def sentences(rows):
    """Records of 100 to 200 rows, each row's word out of 40, and codes out of 500 that know it."""
    rng = np.random.default_rng(0)
    lengths = rng.integers(100, 201, size=rows // 150)
    words = np.repeat(rng.integers(40, size=lengths.sum() // 10 + 1), 10)[: lengths.sum()]
    return lengths, words, 12 * words + rng.integers(32, size=len(words))


def labels():
    from sklearn.metrics.cluster import contingency_matrix

    lengths, words, codes = sentences(1_000_000)
    rng, by_record = np.random.default_rng(0), np.split(words, np.cumsum(lengths)[:-1])
    side = np.repeat(rng.integers(3, size=len(lengths)), lengths)

    def tables():
        table = LabelTable(words, side, 500)
        table.counts(codes)
        for drawn in Donors(lengths, 0 * lengths, rng).draws(codes.astype(np.uint16), 999, rng):
            table.counts(drawn)

    def single():
        return seconds(lambda: contingency_matrix(words, codes), 5) / 5

    halves = LabelTable(words, side, 500).counts(codes)[2].sum(axis=0)
    assert (halves.reshape(40, 500) == contingency_matrix(words[side < 2], codes[side < 2])).all()
    for name, action in {
        "The table and 999 controls, drawn and counted": tables,
        "The whole finding, from lists to sentence": lambda: transfer(
            codes, labels={"word": by_record}, shuffles=999
        ),
    }.items():
        before, taken, after = single(), seconds(action, 1), single()
        print(
            f"{name}: {taken:.1f} s, or {2 * taken / (before + after):.0f} single tables of "
            f"{500 * (before + after):.0f} ms"
        )


def layers():
    """The run's own encoding stage, with its journal and the file that it maps."""

    class Encoded(Exception):
        pass

    def encode(layer):
        study = replace(demo_study(Path(), "cpu"), layer=layer, limit=100, twins=0)
        with (
            tempfile.TemporaryDirectory() as folder,
            patch.object(Worker, "__call__", side_effect=Encoded),
            suppress(Encoded),
        ):
            counterprobe.run(study, folder, progress=False)

    encode(6)
    times = np.array(
        [[seconds(partial(encode, n), 1) for n in (6, [3, 4, 5, 6])] for _ in range(2)]
    )
    one, four = times.mean(axis=0)
    print(f"One layer {one:.1f} s, four layers {four:.1f} s: {four / one:.2f}×")


def write_labelled(folder, rows):
    lengths, words, codes = sentences(rows)
    with (folder / "records.jsonl").open("w") as file:
        for own in np.split(words, np.cumsum(lengths)[:-1]):
            print(json.dumps({"word": [f"w{word}" for word in own]}), file=file)
    np.savez(folder / "codes.npz", codes=codes, sid=np.repeat(np.arange(len(lengths)), lengths))
    return Codes(folder / "records.jsonl", codes=folder / "codes.npz")


def write_embeddings(folder, rows, steps):
    rng = np.random.default_rng(0)
    letters = rng.integers(4, size=(rows // LENGTH, LENGTH))
    lines = [f"F{n % 100},{''.join('ACGU'[i] for i in row)}" for n, row in enumerate(letters)]
    (folder / "sequences.csv").write_text("\n".join(["family,sequence", *lines]))
    # Rows are looked up rather than drawn, which is far quicker and no cheaper to process.
    pool = rng.standard_normal((VOCABULARY, WIDTH), dtype=np.float32)
    x = pool[rng.integers(VOCABULARY, size=letters.size)]
    np.savez(folder / "x.npz", x=x, sid=np.arange(letters.size) // LENGTH)
    return Codes(
        folder / "sequences.csv", embeddings=folder / "x.npz", training=Training(steps=steps)
    )


def watch_memory(peaks, done):
    """Anonymous memory, which leaves out the pages of mapped files."""
    while not done.wait(0.02):
        peaks.append(int(re.search(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[1]))


def scale(scratch, write, fewest):
    times = []
    for rows in (fewest, 10 * fewest):
        with tempfile.TemporaryDirectory(dir=scratch) as name:
            folder = Path(name)
            study = write(folder, rows)
            peaks, done = [], threading.Event()
            threading.Thread(target=watch_memory, args=(peaks, done)).start()
            start = time.process_time()
            counterprobe.run(study, folder / "run", progress=False)
            times.append(time.process_time() - start)
            done.set()
        peak = max(peaks) * 1024 / 1e9
        print(f"{rows:,} rows: {times[-1]:.0f} s, {peak:.2f} GB beyond the mapped file", flush=True)
    print(f"Ten times the rows take {times[1] / times[0]:.1f}× the time")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("part", choices=["table", "labels", "layers", "scale", "scale-labels"])
    parser.add_argument("scratch", nargs="?")
    parser.add_argument("--steps", type=int, default=1500, help="the autoencoder's fixed cost")
    parser.add_argument("--rows", type=int, default=1_000_000, help="the fewer, for scale-labels")
    arguments = parser.parse_args()
    if arguments.part == "scale":
        # Importing torch belongs to neither size.
        counterprobe.codes.fit_tokenizer(np.eye(2), Training(steps=1))
        scale(arguments.scratch, partial(write_embeddings, steps=arguments.steps), ROWS)
    elif arguments.part == "scale-labels":
        scale(arguments.scratch, write_labelled, arguments.rows)
    else:
        {"table": table, "labels": labels, "layers": layers}[arguments.part]()
    print(f"Load average {os.getloadavg()[0]:.1f}")
