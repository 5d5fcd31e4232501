"""The heads and the three repairs on real POPE-style questions.

    python -m benchmarks.repairs OBJECTS OUT [--images 16] [--controls 2]

OBJECTS holds `pope.jsonl`, `images/` and COCO's `instances.json`, from which the questions about
an object that is there get their boxes.
"""

import argparse
import json
from pathlib import Path

import counterprobe
from counterprobe.grounding import Grounding

MODEL = "HuggingFaceTB/SmolVLM-500M-Instruct"


def with_boxes(folder: Path, images: int) -> list[dict[str, object]]:
    coco = json.loads((folder / "instances.json").read_text())
    files = {image["id"]: Path(image["file_name"]).name for image in coco["images"]}
    names = {category["id"]: category["name"] for category in coco["categories"]}
    lines = [json.loads(line) for line in (folder / "pope.jsonl").read_text().splitlines()]
    first = list(dict.fromkeys(line["image"] for line in lines))[:images]
    records = []
    for line in (line for line in lines if line["image"] in first):
        boxes = [
            own["bbox"]
            for own in coco["annotations"]
            if files[own["image_id"]] == line["image"]
            and line["text"].split(" ", 3)[3] == f"{names[own['category_id']]} in the image?"
        ]
        record = {"image": line["image"], "question": line["text"], "answer": line["label"]}
        records.append(record | ({"bbox": boxes} if boxes else {}))
    return records


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("objects", type=Path)
    parser.add_argument("out")
    parser.add_argument("--images", type=int, default=16)
    parser.add_argument("--controls", type=int, default=2)
    given = parser.parse_args()
    study = Grounding(
        with_boxes(given.objects, given.images),
        MODEL,
        given.objects / "images",
        probes=["heads", "vgrefine", "vcd", "fastv"],
        controls=given.controls,
        tiling=False,
    )
    run = counterprobe.run(study, given.out, report=False)
    print(*run.metrics["summaries"].values(), sep="\n")
    print(*(f"{name}: {found.text}" for name, found in run.findings.items()), sep="\n")
    print(run.table("repairs").to_string())
