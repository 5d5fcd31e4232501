"""How often a look's peak lies in the object, and how long a look takes.

    python benchmarks/look.py peaks DATA --cache DIR [--dtype bfloat16] [--others N] [--pixels]
    python benchmarks/look.py time

DATA has coco/ and yolo/. Each question's maps are kept in DIR, so a run can be stopped and resumed.
"""

import argparse
import json
import time
from pathlib import Path

import numpy as np
import torch
import yaml
from PIL import Image
from scipy.stats import binomtest
from transformers import AutoModelForImageTextToText, AutoProcessor

from counterprobe.grounding import Knockout, Variant, look
from counterprobe.grounding.data.images import load_image
from counterprobe.grounding.demo import IMAGES
from counterprobe.grounding.method.edits import grey
from counterprobe.grounding.method.looking import painted_tiles
from counterprobe.grounding.method.regions import Grid
from counterprobe.grounding.model.engine.fast import FastEngine
from counterprobe.grounding.model.engine.passes import prompt_length
from counterprobe.grounding.model.looking import Viewing
from counterprobe.grounding.model.vision_language import open_model
from counterprobe.grounding.settings import SHORT_ANSWER, LookSettings
from counterprobe.models.hub import locate_model

MODEL = "HuggingFaceTB/SmolVLM-500M-Instruct"
CHOSEN_ON = [f"coco-{number}" for number in (0, 2, 4, 6, 8)]


def questions(data):
    """By name: an image, a question about one class of object in it, and that class's boxes."""
    found = {}
    for number, line in enumerate((data / "coco/questions.jsonl").read_text().splitlines()):
        record = json.loads(line)
        boxes = [(x, y, x + w, y + h) for x, y, w, h in record["original_bboxes"]]
        found[f"coco-{number}"] = data / "coco/images" / record["image"], record["question"], boxes
    names = yaml.safe_load((data / "yolo/data.yaml").read_text())["names"]
    for number, path in enumerate(sorted((data / "yolo/images/train").glob("*.jpg"))):
        labels = data / "yolo/labels/train" / f"{path.stem}.txt"
        if not labels.exists():
            continue
        rows = np.loadtxt(labels, ndmin=2)
        for kind in np.unique(rows[:, 0]).astype(int):
            centres, sizes = np.split(rows[rows[:, 0] == kind, 1:], 2, axis=1)
            with Image.open(path) as image:
                boxes = np.hstack([centres - sizes / 2, centres + sizes / 2]) * (image.size * 2)
            label = names[kind]
            question = f"Is there {'an' if label[0] in 'aeiou' else 'a'} {label} in the image?"
            found[f"yolo-{number}-{kind}"] = path, question, boxes.tolist()
    # The two sets take turns, so that a stopped run has some of each.
    return dict(sorted(found.items(), key=lambda item: int(item[0].split("-")[1])))


def measure(model, image, question, known, *, others, pixels):
    """Add the scores that `known` lacks."""
    viewing = Viewing(model, image, question, LookSettings(instruction=SHORT_ANSWER, answer="yes"))
    viewing.runner.engine = FastEngine(model)
    tokens = viewing.prompt.image_tokens.tolist()
    text = range(tokens[-1] + 1, prompt_length(viewing.prompt))
    wanted = {
        "clean": [Variant()],
        "all grey": [grey(image)],
        "alone on grey": [*viewing.cells_alone().values()],
    }
    if others:
        wanted["alone"] = [Variant(Knockout(set(tokens) - {t}, text)) for t in tokens]
    if pixels:
        wanted["painted"] = painted_tiles(image, 4)
    if wanted := {name: variants for name, variants in wanted.items() if name not in known}:
        known["attention"] = viewing.ask()[2].ravel().tolist()
        scores = iter(viewing.scores([v for variants in wanted.values() for v in variants]))
        known |= {name: [next(scores) for _ in variants] for name, variants in wanted.items()}


def hits(values, boxes, size):
    """Whether the peak is in the object, and the chance of that, by two meanings of `in`."""
    side = round(len(values) ** 0.5)
    grid = Grid.stretched(side, side, size)
    centres = [np.reshape(grid.box(cell), (2, 2)).mean(axis=0) for cell in range(len(values))]
    inside = [any(a <= x <= c and b <= y <= d for a, b, c, d in boxes) for x, y in centres]
    peak, touches = np.argmax(values), grid.cells(boxes).ravel()
    return touches[peak], touches.mean(), inside[peak], np.mean(inside), peak == len(values) - 1


def peaks(arguments):
    asked, found = dict([*questions(arguments.data).items()][: arguments.first]), {}
    arguments.cache.mkdir(parents=True, exist_ok=True)
    settings = LookSettings(dtype=arguments.dtype)
    with open_model(locate_model(MODEL), settings) as model, model.reusing_image_work(2):
        for name, (path, question, _) in asked.items():
            file = arguments.cache / f"{name}.json"
            found[name] = json.loads(file.read_text()) if file.exists() else {}
            also = {"others": name in CHOSEN_ON[: arguments.others], "pixels": arguments.pixels}
            measure(model, load_image(path), question, found[name], **also)
            file.write_text(json.dumps(found[name]))
            print(name, question, f"{time.process_time():.0f} s", flush=True)
    print_rates(asked, found)


def print_rates(asked, found):
    def rated(name, method):
        path, _, boxes = asked[name]
        values = np.array(found[name][method])
        with Image.open(path) as image:
            return hits(-values if method == "painted" else values, boxes, image.size)

    right = [name for name, scores in found.items() if np.mean(scores["clean"]) > 0]
    print(f"{len(right)} of {len(found)} questions are answered right.")
    tested = [name for name in right if name not in CHOSEN_ON]
    groups = {"chosen on": [name for name in right if name in CHOSEN_ON], "tested on": tested}
    groups |= {kind: [name for name in tested if kind in name] for kind in ("coco", "yolo")}
    # No map can reach twice chance on an object that touches over half of the cells.
    groups["small"] = [name for name in tested if rated(name, "attention")[1] <= 0.5]
    for group, names in groups.items():
        for method in ("alone on grey", "alone", "painted", "attention"):
            rows = [rated(name, method) for name in names if method in found[name]]
            if rows:
                touch, touch_chance, centre, centre_chance, last = np.mean(rows, axis=0)
                low, high = binomtest(round(touch * len(rows)), len(rows)).proportion_ci()
                print(
                    f"{group:<10} {method:<14} n={len(rows):<3} cell touches a box {touch:.0%} "
                    f"({low:.0%}-{high:.0%}; chance {touch_chance:.0%}), centre in a box "
                    f"{centre:.0%} (chance {centre_chance:.0%}), last cell {last:.0%}"
                )


def timing(arguments):
    model = AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32).eval()
    processor = AutoProcessor.from_pretrained(MODEL)
    image, settings = load_image(arguments.image), LookSettings()
    with open_model(model, settings, processor) as opened:
        prompt = opened.prompt(image, arguments.question, SHORT_ANSWER)

    def plain():
        start = time.process_time()
        with torch.inference_mode():
            model(**prompt.inputs, logits_to_keep=1, use_cache=False)
        return time.process_time() - start

    _, before, start = plain(), plain(), time.process_time()
    seen = look(model, image, arguments.question, processor)
    took = time.process_time() - start
    one = (before + plain()) / 2
    print(f"{seen}\n{took:.1f} s of CPU: {took / one:.1f} plain passes of {one:.2f} s")
    if arguments.out:
        seen.save(arguments.out)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    first, second = commands.add_parser("peaks"), commands.add_parser("time")
    first.add_argument("data", type=Path)
    first.add_argument("--cache", type=Path, required=True)
    first.add_argument("--first", type=int, help="only so many questions")
    first.add_argument("--dtype", default="float32")
    first.add_argument("--others", type=int, default=0, help="on so many, also block the rest")
    first.add_argument("--pixels", action="store_true", help="also the pixel map")
    first.set_defaults(run=peaks)
    second.add_argument("--image", type=Path, default=IMAGES / "astronaut.jpg")
    second.add_argument("--question", default="Which country's flag is in the picture?")
    second.add_argument("--out", type=Path)
    second.set_defaults(run=timing)
    parsed = parser.parse_args()
    parsed.run(parsed)
