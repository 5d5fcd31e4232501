"""The regions probe's negative control: the same questions with their boxes moved at random.

python benchmarks/grounding_moved_boxes.py QUESTIONS.jsonl RUN
"""

import argparse
import json
from pathlib import Path

import numpy as np
from PIL import Image

import counterprobe
from counterprobe.grounding import Grounding

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("questions", type=Path, help="with original_bboxes, and images/ beside it")
parser.add_argument("out", type=Path)
parser.add_argument("--controls", type=int, default=4)
arguments = parser.parse_args()

images, rng = arguments.questions.parent / "images", np.random.default_rng(0)
lines = []
for record in map(json.loads, arguments.questions.read_text().splitlines()):
    boxes = np.array(record["original_bboxes"])
    room = np.maximum(Image.open(images / record["image"]).size - boxes[:, 2:], 0)
    boxes[:, :2] = rng.uniform(0, room)
    lines.append(json.dumps(record | {"original_bboxes": boxes.tolist()}))
arguments.out.mkdir(parents=True, exist_ok=True)
moved = arguments.out / "moved.jsonl"
moved.write_text("\n".join(lines))

study = Grounding(
    moved,
    "HuggingFaceTB/SmolVLM-500M-Instruct",
    images,
    probes=["regions", "attention"],
    controls=arguments.controls,
)
run = counterprobe.run(study, arguments.out)
print(run.table("layers").query("layer in (4, 12, 16, 20, 24)").to_string(index=False))
for finding in run.findings.values():
    print(finding.verdict, finding.text)
