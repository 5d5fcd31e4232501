"""Time and memory of whole grounding runs on a tiny random model, as the input grows.

    python -m benchmarks.grounding_scale records 14000 140000
    python -m benchmarks.grounding_scale prompt 1000 2000 4000 8000

Each run is the real command in a process of its own, on generated images and questions.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from tests.grounding.scenes import picture, write_lines

QUESTIONS_PER_IMAGE = 10
LABELS = ("cat", "dog", "square", "lung", "image")


@dataclass
class Cost:
    cpu: float
    gigabytes: float


def cost_of(*command, **environment):
    process = subprocess.Popen(
        [sys.executable, *map(str, command)],
        env=os.environ | environment,
        stdout=subprocess.DEVNULL,
    )
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, command
    cpu = usage.ru_utime + usage.ru_stime
    return Cost(cpu, usage.ru_maxrss * 1024 / 1e9)


def generated_questions(scratch, count, name, per_image=QUESTIONS_PER_IMAGE):
    records = []
    for index in range(count):
        image = f"{index // per_image}.png"
        if not (scratch / image).exists():
            picture((48, 48), index).save(scratch / image)
        label = LABELS[index % len(LABELS)]
        question = ("Is there a {}?", "Can you see this {}?")[index % 2].format(label)
        records.append({"image": image, "question": question, "label": label, "bbox": [9] * 4})
    return write_lines(scratch / f"{name}.jsonl", records)


def study(scratch, count, name, *flags):
    questions = generated_questions(scratch, count, name)
    where = ["--model", scratch / "model", "--out", scratch / name]
    return cost_of(
        "-m", "counterprobe", "grounding", questions, *where, *flags, OMP_NUM_THREADS="1"
    )


def records(scratch, sizes):
    fixed = study(scratch, 60, "start-up").cpu
    print(f"start-up and a small report: {fixed:.0f} s of CPU, left out of the time per record")
    for size in sizes:
        run = study(scratch, size, f"records-{size}")
        report = cost_of("-m", "counterprobe", "report", scratch / f"records-{size}")
        print(
            f"{size} records: {1000 * (run.cpu - fixed) / size:.2f} ms of CPU each, peak "
            f"{run.gigabytes:.2f} GB; the report takes {report.cpu:.1f} s of CPU",
            flush=True,
        )


def prompt(scratch, sizes):
    for size in sizes:
        # The tiny vocabulary has no token for two of these together.
        flags = ["--probe", "attention", "--instruction", "~" * size]
        print(f"{size} tokens: peak {study(scratch, 1, f'prompt-{size}', *flags).gigabytes:.3f} GB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["records", "prompt"])
    parser.add_argument("sizes", type=int, nargs="+")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        # Built apart, since a child's peak memory starts from its parent's.
        build = "import sys; from tests.grounding import tiny_models as t; t.smolvlm(sys.argv[1])"
        cost_of("-c", build, Path(folder, "model"))
        globals()[arguments.what](Path(folder), arguments.sizes)
