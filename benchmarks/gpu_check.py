"""The speed and peak memory of every probe on a random model of Qwen2.5-VL-7B's shape.

    python -m benchmarks.gpu_check

It reads only files of this repository. Without a CUDA GPU it runs a small shape on the CPU.
"""

import os
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import transformers

from counterprobe.grounding import Ablate, Grounding
from counterprobe.grounding.demo import QUESTIONS
from counterprobe.grounding.job import model_of, planned
from counterprobe.grounding.model.engine.fast import FastEngine
from counterprobe.grounding.model.engine.passes import Pass
from counterprobe.grounding.model.local import LocalModel
from counterprobe.grounding.worker import Worker
from counterprobe.grounding.worker.asker import Asker
from tests.grounding.memory import peak_memory
from tests.grounding.scenes import picture
from tests.grounding.tiny_models import qwen25

PROBES = ("words", "regions", "attention", "image", "pixels", "crossed", "flow")
ON_GPU = torch.cuda.is_available()
IMAGES, IMAGE_TOKENS = (4, 576) if ON_GPU else (2, 64)


def random_model(folder):
    """The tiny checkpoint's tokenizer and image processor, around a model of the real shape."""
    qwen25(folder)
    config = transformers.AutoConfig.from_pretrained(folder).to_dict()
    if ON_GPU:
        config["text_config"] |= {
            "hidden_size": 3584,
            "intermediate_size": 18944,
            "num_hidden_layers": 28,
            "num_attention_heads": 28,
            "num_key_value_heads": 4,
            "head_dim": 128,
            "vocab_size": 152064,
            "layer_types": None,
            "initializer_range": 0.02,
        }
        config["text_config"]["rope_parameters"] |= {
            "rope_theta": 1e6,
            "mrope_section": [16, 24, 24],
        }
        config["vision_config"] |= {
            "depth": 32,
            "hidden_size": 1280,
            "intermediate_size": 3420,
            "num_heads": 16,
            "out_hidden_size": 3584,
            "fullatt_block_indexes": [7, 15, 23, 31],
        }
    with torch.device("cuda" if ON_GPU else "cpu"):
        model = transformers.AutoModelForImageTextToText.from_config(
            transformers.Qwen2_5_VLConfig(**config), dtype=torch.bfloat16
        )
    return model.eval(), transformers.AutoProcessor.from_pretrained(folder)


def measure(settings, model, probes, blocks):
    """The first block warms up and gives the peak memory. The others are timed."""
    asker = Asker(LocalModel(model).open(settings), settings, probes, {})
    worker = Worker(asker, blocks[0].scenes, {"yes_no": ""})
    with peak_memory(model.device) as peak:
        (first, *_) = worker(blocks[0])
    assert first.recorded.get("engine", "plain") == settings.engine, first.recorded
    clock = time.perf_counter if ON_GPU else time.process_time
    start = clock()
    questions = sum(bool(result.tables) for block in blocks[1:] for result in worker(block))
    return clock() - start, peak.bytes, questions, worker


def peak_by_variants(model, count):
    prompt = model.prompt(picture((1000, 1000)), "Is there a cat?", "")
    rng, image = np.random.default_rng(0), prompt.image_tokens
    masks = [[image[0], *rng.choice(image, 8)] for _ in range(count)]
    passes = [Pass(prompt, (Ablate(mask),), candidates=[(40,)], states=True) for mask in masks]
    # Ten variants already fill a batch of this size.
    with peak_memory(model.device) as peak:
        FastEngine(model, 5 * len(image)).read(passes)
    return peak.bytes


def main(folder):
    torch.manual_seed(0)
    network, processor = random_model(folder)
    where = torch.cuda.get_device_name() if ON_GPU else f"a CPU (load {os.getloadavg()[0]:.1f})"
    print(f"{network.num_parameters():,} random weights in bfloat16, on {where}")
    print(f"torch {torch.__version__}, transformers {transformers.__version__}")
    print(f"{'probe':<10}{'questions':>10}{'fast, s':>10}{'plain, s':>10}{'gain':>8}", end="")
    print(f"{'fast, MB':>10}{'plain, MB':>10}")
    pixels = dict.fromkeys(("min_pixels", "max_pixels"), IMAGE_TOKENS * 28 * 28)
    for probe in PROBES:
        settings = Grounding(QUESTIONS, folder, probes=[probe], previews=0, **pixels)
        _, probes, blocks = planned(settings, model_of(settings))
        blocks = blocks[: 2 if probe == "image" else 1 + IMAGES]
        (fast, fast_peak, questions, worker), (plain, plain_peak, *_) = (
            measure(replace(settings, engine=engine, processor=processor), network, probes, blocks)
            for engine in ("fast", "plain")
        )
        print(f"{probe:<10}{questions:>10}{fast:>10.2f}{plain:>10.2f}{plain / fast:>7.1f}×", end="")
        print(f"{fast_peak / 1e6:>10.1f}{plain_peak / 1e6:>10.1f}", flush=True)
    few, many = (peak_by_variants(worker.runner.model, count) / 1e6 for count in (10, 100))
    print(f"Peak memory beside the weights: {few:.2f} MB for 10 variants, {many:.2f} MB for 100")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
