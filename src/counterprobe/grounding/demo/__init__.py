"""A real model on ten real photographs, which CREDITS.md lists."""

from pathlib import Path

from counterprobe.grounding.settings import Grounding

QUESTIONS = Path(__file__).with_name("questions.jsonl")
IMAGES = Path(__file__).with_name("images")


def demo_study(folder: Path, device: str) -> Grounding:
    return Grounding(
        QUESTIONS,
        "HuggingFaceTB/SmolVLM-500M-Instruct",
        probes=("image", "words", "regions", "attention"),
        controls=8,
        tiling=False,
        device=device,
    )
