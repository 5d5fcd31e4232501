"""SIGKILL each study at random moments, repeat its command, and compare with an undisturbed run.

python -m benchmarks.kills [KILLS]
"""

import json
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np

from tests.runs.kills import assert_same_results, commands, execute


def phase(folder):
    manifest = folder / "manifest.json"
    if not manifest.exists():
        return "outside a run"
    return "complete" if json.loads(manifest.read_text())["state"] == "complete" else "computing"


def main(scratch, kills):
    from tests.grounding.tiny_models import smolvlm

    smolvlm(scratch / "model")
    studies, durations = commands(scratch, scratch / "model"), {}
    for name, command in studies.items():
        start = time.monotonic()
        assert execute([*command, "--out", scratch / name]) == 0
        durations[name] = time.monotonic() - start
    rng, survived, attempt = np.random.default_rng(0), Counter(), 0
    while survived.total() < kills:
        name, attempt = list(studies)[survived.total() % len(studies)], attempt + 1
        folder = scratch / f"killed-{attempt}"
        command = [*studies[name], "--out", folder]
        moment = time.monotonic() + rng.uniform(0, durations[name])
        if execute(command, lambda moment=moment: time.monotonic() > moment) == -9:
            survived[name, "training" if name == "train" else phase(folder)] += 1
            assert execute(command) == 0
            assert_same_results(folder, scratch / name)
    for (name, when), count in sorted(survived.items()):
        print(f"{name}: {count} kills while {when}, each resumed to identical results")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        main(Path(directory), int(sys.argv[1]) if sys.argv[1:] else 68)
