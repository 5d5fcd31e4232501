"""Two single-thread Dask workers against one, and what the driver spends on each sample.

    python -m benchmarks.workers [--images 100]

The job is the words probe on generated images, through --workers. The scheduler shares the driver's
process, so its time counts as the driver's. Run this on an otherwise idle machine.
"""

import argparse
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import pandas as pd

import counterprobe
from benchmarks.grounding_scale import generated_questions
from counterprobe.grounding import Grounding
from counterprobe.runs import Work
from tests.grounding import tiny_models

TINY_RECORDS = 3_000


def timed(study, out, workers):
    """The run, and the seconds on the clock and of the driver's CPU that its samples took."""
    spent, original = [], Work.map

    def stopwatch(*arguments, **options):
        clock, cpu = time.perf_counter(), time.process_time()
        original(*arguments, **options)
        spent.extend([time.perf_counter() - clock, time.process_time() - cpu])

    # Workers share the cores evenly, so with as many cores as workers each has one thread.
    with patch("dask.system.CPU_COUNT", workers), patch.object(Work, "map", stopwatch):
        run = counterprobe.run(study, out, workers=workers, progress=False)
    return run, *spent


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=100)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder)
        study = Grounding(
            generated_questions(out, arguments.images, "real", 1),
            arguments.model,
            probes=["words"],
            tiling=False,
        )
        one, alone, _ = timed(study, out / "one", 1)
        two, together, driver = timed(study, out / "two", 2)
        for name in one.tables:
            pd.testing.assert_frame_equal(one.table(name), two.table(name), check_exact=True)
        done = two.summary["counts"]["done"]
        print(
            f"{done} samples, all start-up included: one worker {alone:.0f} s, two "
            f"{together:.0f} s, {alone / together:.2f} times as fast; the tables are equal. "
            f"A worker needs {alone / done:.2f} s a sample, and the driver, idle heartbeats "
            f"included, {1000 * driver / done:.0f} ms.",
            flush=True,
        )
        tiny_models.smolvlm(out / "model")
        questions = generated_questions(out, TINY_RECORDS, "tiny")
        _, _, driver = timed(
            Grounding(questions, out / "model", probes=["words"], tiling=False), out / "tiny", 2
        )
        each = driver / TINY_RECORDS
        print(
            f"Kept busy by a tiny model, the driver needs {1000 * each:.2f} ms of CPU a sample: "
            f"{1 / each:.0f} samples a second."
        )


if __name__ == "__main__":
    main()
