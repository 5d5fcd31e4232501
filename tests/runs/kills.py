"""Small real commands for each study, and a way to kill them at any moment."""

import multiprocessing
import os
import signal
import sys
import time
from contextlib import redirect_stderr
from io import StringIO

import numpy as np
import pandas as pd

# Children are forked from a server that has done the slow imports once.
_PROCESSES = multiprocessing.get_context("forkserver")
_PROCESSES.set_forkserver_preload(["tests.runs.preloaded"])


def commands(folder, model):
    """Each study's command without `--out`, on generated data."""
    from counterprobe.evidence.demo import generate
    from tests.grounding.scenes import write_lines, write_scenes

    write_lines(folder / "questions.jsonl", write_scenes(folder) * 4)
    rng = np.random.default_rng(0)
    letters = rng.integers(4, size=(160, 60))
    sequences = ("".join(np.array(list("ACGU"))[row]) for row in letters)
    records = [{"sequence": text, "family": f"f{i % 32}"} for i, text in enumerate(sequences)]
    write_lines(folder / "rna.jsonl", records)
    x = np.eye(4, dtype=np.float32)[np.stack([letters, np.roll(letters, -1, 1)], 2)].reshape(-1, 8)
    np.savez(folder / "x.npz", x=x, sid=np.repeat(np.arange(160), 60))
    generate(folder / "clips.npz", {"train": 48, "valid": 12, "test": 16})
    train = ["train", folder / "clips.npz", "--model", "early-concat", "--epochs", 6, "--bins", 12]
    assert execute([*train, "--out", folder / "checkpoint"]) == 0
    return {
        "grounding": [
            *("grounding", folder / "questions.jsonl", "--model", model, "--previews", 4),
            *("--probe", "regions", "--no-tiling"),
        ],
        "codes": [
            *("codes", folder / "rna.jsonl", "--embeddings", folder / "x.npz"),
            *("--steps", 40, "--folds", 4, "--k", 2),
        ],
        "evidence": ["evidence", folder / "clips.npz", "--predictor", folder / "checkpoint"],
        "train": train,
    }


def command_line(arguments):
    from counterprobe import Run
    from counterprobe.cli import main

    # Figures are drawn last, from finished tables, and would take most of each run's time.
    Run.report = lambda self: None
    sys.argv = ["counterprobe", *arguments]
    with open(os.devnull, "w") as nowhere:  # noqa: PTH123
        sys.stdout = nowhere
        main()


def status_and_message(arguments):
    """For a process of its own: the command's exit status, and its last line of errors."""
    with redirect_stderr(StringIO()) as errors:
        try:
            command_line([*map(str, arguments)])
        except SystemExit as stop:
            return stop.code, "".join(errors.getvalue().strip().splitlines()[-1:])


def execute(arguments, stop_when=None, stop_with=signal.SIGKILL):
    """The command's exit status, negative for a signal that it did not catch."""
    process = _PROCESSES.Process(target=command_line, args=(list(map(str, arguments)),))
    process.start()
    while stop_when and process.is_alive():
        if stop_when():
            os.kill(process.pid, stop_with)
            break
        time.sleep(0.002)
    process.join()
    return process.exitcode


def assert_same_results(folder, expected):
    def stored(root):
        found = [*root.glob("tables/*.parquet"), *root.glob("*.safetensors")]
        return sorted(path.relative_to(root) for path in [*found, *root.glob("summary.json")])

    assert stored(folder) == stored(expected) != []
    for name in stored(folder):
        if name.suffix == ".parquet":
            frames = (pd.read_parquet(root / name) for root in (folder, expected))
            pd.testing.assert_frame_equal(*frames, check_exact=True)
        else:
            assert (folder / name).read_bytes() == (expected / name).read_bytes()
