"""How many words of small print a model reads on generated pages, with tiles and without.

python -m benchmarks.small_text [--pages 12]
"""

import argparse

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from counterprobe.grounding.model.engine.fast import FastEngine
from counterprobe.grounding.model.engine.passes import Pass
from counterprobe.grounding.model.vision_language import open_model
from counterprobe.grounding.settings import ModelSettings
from counterprobe.models.hub import locate_model

WORDS = ["river", "candle", "window", "garden", "pencil", "market", "silver", "button", "forest"]


def page(word, rng):
    image = Image.new("RGB", (2048, 512), "white")
    place = rng.integers((50, 50), (1850, 450)).tolist()
    ImageDraw.Draw(image).text(place, word, "black", ImageFont.load_default(18))
    return image


def main(arguments):
    rng = np.random.default_rng(0)
    words = rng.choice(WORDS, arguments.pages).tolist()
    pages = [page(word, rng) for word in words]
    for tiling in (True, False):
        with open_model(locate_model(arguments.model), ModelSettings(tiling=tiling)) as model:
            prompts = [model.prompt(image, "Which word is written here?", "") for image in pages]
            with model.reusing_image_work():
                readings = FastEngine(model).read([Pass(p, generate=12) for p in prompts])
            texts = [model.tokenizer.decode(reading.generated).lower() for reading in readings]
        right = sum(word in text for word, text in zip(words, texts, strict=True))
        print(f"tiling={tiling}: {right} of {len(words)} words read")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--pages", type=int, default=12)
    main(parser.parse_args())
