"""A grounding run, written out under the names that VGMED's scripts use."""

import io
import textwrap
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure
from PIL import Image

from counterprobe.api import Run
from counterprobe.errors import say
from counterprobe.grounding.report.previews import Preview, stored_previews
from counterprobe.report.style import CONTROL, TARGET, plot_style
from counterprobe.runs.files import replacing, write_bytes


def write_means(run: Run, column: str, path: Path) -> None:
    means = _print_means(run, [column])
    _save(torch.tensor(means[column].to_numpy(), dtype=torch.float32), path)


def write_attention(run: Run, folder: Path, name: str) -> None:
    files = {"ratio": "ratios", "kl": "kl", "js": "js"}
    layers = len(_print_means(run, list(files)))
    table = run.table("attention", list(files))
    for column, word in files.items():
        # Tensors rather than NumPy arrays, which torch.load refuses by default.
        samples = torch.tensor(table[column].to_numpy()).reshape(-1, layers)
        _save(list(samples), folder / f"{name}_attention_{word}_normalized.pt")


def write_previews(run: Run, folder: Path) -> None:
    with plot_style():
        for sample, preview, image in stored_previews(run.path, run.table("samples")["sample"]):
            # Named by sample, since every SLAKE image is source.jpg.
            with replacing(folder / f"{sample:06d}.png") as scratch:
                _preview_figure(preview, image).savefig(scratch, format="png", dpi=100)


def _preview_figure(preview: Preview, image: Image.Image) -> Figure:
    """The target and its first control: on the image, or in brackets in the question."""
    figure, colours = Figure(figsize=(6, 4.6)), (TARGET, CONTROL)
    picture, text = figure.subplots(2, height_ratios=(4, 1))
    if example := preview.on_cells:
        image = preview.with_regions(image, dict(zip(colours, example.cells, strict=False)))
    picture.imshow(image)
    masks = zip(colours, preview.on_words.words, strict=False) if preview.on_words else [("k", ())]
    for height, (colour, stretches) in zip((1, 0.4), masks, strict=False):
        line = "".join(f"[{part}]" if hit else part for part, hit in preview.pieces(stretches))
        line = textwrap.fill(line, 80, max_lines=3)
        text.text(0.5, height, line, color=colour, ha="center", va="top")
    picture.set_axis_off()
    text.set_axis_off()
    return figure


def _print_means(run: Run, columns: list[str]) -> Any:
    means = run.table("means").pivot(index="layer", columns="measure", values="mean")[columns]
    say(f"Mean per layer\n{means.reset_index().to_string(index=False)}")
    return means


def _save(content: Any, path: Path) -> None:
    buffer = io.BytesIO()
    torch.save(content, buffer)
    write_bytes(path, buffer.getvalue())
    say(f"Wrote {path}")
