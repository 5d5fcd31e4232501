"""Where does a vision-language model come to rely on an object's name?

    python examples/grounding.py [FOLDER] [MODEL]

The pictures are generated: a coloured shape on a plain ground. With your own data, give
`Grounding` your questions file and your folder of images instead.
"""

import json
import sys
from dataclasses import replace
from itertools import product
from pathlib import Path

from PIL import Image, ImageDraw

import counterprobe
from counterprobe.grounding import Grounding

MODEL = "HuggingFaceTB/SmolVLM-500M-Instruct"
SHAPES = {"circle": 64, "square": 4, "triangle": 3}


def write_questions(folder):
    records = []
    for (shape, corners), colour in product(SHAPES.items(), ("red", "green", "blue")):
        picture = Image.new("RGB", (256, 256), "white")
        ImageDraw.Draw(picture).regular_polygon((128, 128, 80), corners, fill=colour)
        picture.save(folder / f"{colour}-{shape}.png")
        question = f"Can you see a {shape} anywhere in this image?"
        records.append({"image": f"{colour}-{shape}.png", "question": question, "label": shape})
    path = folder / "questions.jsonl"
    path.write_text("".join(f"{json.dumps(record)}\n" for record in records))
    return path


def main():
    folder = Path(sys.argv[1] if len(sys.argv) > 1 else "runs/example-grounding")
    folder.mkdir(parents=True, exist_ok=True)
    questions, model = write_questions(folder), sys.argv[2] if len(sys.argv) > 2 else MODEL

    study = Grounding(questions, model, probes=["words"], tiling=False)
    zeroed = counterprobe.run(study, folder / "zeroed")
    print(zeroed.findings["words"].text)
    print(zeroed.table("layers")[["layer", "effect", "low", "high", "verdict"]].tail().round(2))

    # A zero embedding is unlike any word. Does the answer hold with the average word instead?
    averaged = counterprobe.run(replace(study, mask="mean"), folder / "averaged")
    comparison = counterprobe.compare([zeroed, averaged], folder / "comparison")
    print(comparison.findings["words:averaged"].text)
    print(f"Report: {comparison.path / 'report.html'}")


if __name__ == "__main__":
    main()
