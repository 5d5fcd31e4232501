"""The image audit of a real model, on pairs of photographs or on clips.

    python -m benchmarks.several_real pairs DATA OUT [--count 24]
    python -m benchmarks.several_real clips DATA OUT [--frames 3]

DATA holds `objects/` (COCO) and `grid/clips/`. No photograph is in two pairs. The object that is
asked about is in exactly one of the two, so a model that cannot tell them apart is at chance.
"""

import argparse
import json
from collections import defaultdict
from pathlib import Path

import numpy as np

import counterprobe
from counterprobe.grounding import Grounding, Question

COLOURS = {"b": "blue", "g": "green", "r": "red", "w": "white"}


def pairs(folder, count):
    coco = json.loads((folder / "instances.json").read_text())
    names = {category["id"]: category["name"] for category in coco["categories"]}
    files = {i["id"]: next(folder.rglob(i["file_name"])) for i in coco["images"]}
    objects = defaultdict(list)
    for found in sorted(coco["annotations"], key=lambda a: -a["bbox"][2] * a["bbox"][3]):
        objects[found["image_id"]].append(names[found["category_id"]])
    left, questions = np.random.default_rng(0).permutation(sorted(objects)).tolist(), []
    while len(questions) < count:
        name = objects[one := left.pop()][0]
        left.remove(other := next(image for image in left if name not in objects[image]))
        is_second = len(questions) % 2
        shown = [files[other], files[one]][:: 1 if is_second else -1]
        text = f"Is there a{'n' * (name[0] in 'aeiou')} {name} in the second image?"
        questions.append(Question(shown, text, "yes" if is_second else "no"))
    return questions


def clips(folder):
    """Only the lips give the colour away, which is the second letter of a clip's name."""
    text, choices = "Which colour does the man say?", list(COLOURS.values())
    files = sorted(folder.glob("*.mp4"))
    return [Question((), text, COLOURS[f.name[1]], choices=choices, video=f) for f in files]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["pairs", "clips"])
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--count", type=int, default=24)
    parser.add_argument("--frames", type=int, default=3)
    given = parser.parse_args()
    if given.what == "pairs":
        model = "HuggingFaceTB/SmolVLM-256M-Instruct"
        study = Grounding(pairs(given.data / "objects", given.count), model, tiling=False)
    else:
        model = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
        questions = clips(given.data / "grid/clips")
        study = Grounding(questions, model, tiling=False, frames=given.frames)
    for name, found in counterprobe.run(study, given.out).findings.items():
        print(f"{name} ({found.verdict}, p = {found.p:.3f}): {found.text}")


if __name__ == "__main__":
    main()
