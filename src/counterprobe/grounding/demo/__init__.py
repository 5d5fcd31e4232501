"""A real model on ten real photographs, which CREDITS.md lists."""

from pathlib import Path

from counterprobe.grounding.settings import Grounding

QUESTIONS = Path(__file__).with_name("questions.jsonl")
CREDIT = (
    "The demo's labels and boxes are model-labelled. Photographs: NASA, SpaceX, the United States "
    "Navy, Brooklyn Museum, Lav Varshney, Stefan van der Walt, Rachel Michetti and Mikael "
    "Häggström (public domain or CC0); danielbuechele and vultilion on Flickr (CC BY 2.0), "
    "downsized."
)


def demo_study(folder: Path, device: str) -> Grounding:
    return Grounding(
        QUESTIONS,
        "HuggingFaceTB/SmolVLM-500M-Instruct",
        probes=("words", "regions", "attention"),
        controls=8,
        device=device,
    )
