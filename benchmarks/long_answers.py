"""Descriptions of several images in one batch, against one `generate` call an image.

python -m benchmarks.long_answers IMAGES [--count 16] [--tokens 256] [--no-tiling]
"""

import argparse
from pathlib import Path

from PIL import Image

from benchmarks.grounding_speed import seconds, timed
from counterprobe.grounding.model.engine.fast import FastEngine
from counterprobe.grounding.model.engine.passes import Pass
from counterprobe.grounding.model.engine.plain import PlainEngine
from counterprobe.grounding.model.vision_language import open_model
from counterprobe.grounding.settings import ModelSettings
from counterprobe.models.hub import locate_model


def main(arguments):
    settings = ModelSettings(dtype="float32", tiling=not arguments.no_tiling)
    paths = sorted(Path(arguments.images).glob("*.jpg"))[: arguments.count]
    with open_model(locate_model(arguments.model), settings) as model:
        images = (Image.open(path).convert("RGB") for path in paths)
        prompts = [model.prompt(image, "Describe this image in detail.", "") for image in images]
        passes = [Pass(prompt, generate=arguments.tokens) for prompt in prompts]
        with timed("batch"):
            ours = [reading.generated for reading in FastEngine(model).read(passes)]
        with timed("generate"):
            theirs = [r.generated for r in PlainEngine(model).read(passes[: arguments.compared])]
    # Scaled by images, so the lengths of both sets of texts are shown too.
    ordinary = seconds["generate"] * len(ours) / len(theirs)
    for name, texts in (("batch", ours), ("generate", theirs)):
        mean = sum(map(len, texts)) / len(texts)
        print(f"{name}: {len(texts)} images, {mean:.0f} tokens each, {seconds[name]:.1f} s")
    print(f"{sum(a == b for a, b in zip(ours, theirs, strict=False))} of {len(theirs)} texts equal")
    print(f"the batch is {ordinary / seconds['batch']:.1f} times as fast")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images")
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-500M-Instruct")
    parser.add_argument("--count", type=int, default=16)
    parser.add_argument("--compared", type=int, help="call generate on only the first so many")
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--no-tiling", action="store_true")
    main(parser.parse_args())
