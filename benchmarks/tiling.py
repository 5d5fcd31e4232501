"""What the image audit finds on generated pages of small print, with tiles and without.

python -m benchmarks.tiling [--pages 12] [--model NAME]
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

import counterprobe
from counterprobe.grounding import Grounding, Question


def page(rng):
    number, image = str(rng.integers(1000, 10000)), Image.new("RGB", (2048, 1024), "white")
    corner = tuple(rng.integers(50, (1700, 950)).tolist())
    font = ImageFont.load_default(14)
    ImageDraw.Draw(image).text(corner, f"Invoice number: {number}", "black", font)
    return Question(image, "What is the invoice number?", number)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pages", type=int, default=12)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    arguments, rng = parser.parse_args(), np.random.default_rng(0)
    questions = [page(rng) for _ in range(arguments.pages)]
    for tiling in (False, True):
        with tempfile.TemporaryDirectory() as folder:
            study = Grounding(questions, arguments.model, tiling=tiling, previews=0)
            run = counterprobe.run(study, Path(folder, "run"), report=False)
            print(f"tiling={tiling}: {run.findings['image_accuracy'].text}", flush=True)


if __name__ == "__main__":
    main()
