"""One card as a figure for a paper."""

from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from PIL import Image

from counterprobe.evidence.report.card import EVIDENCE, HIDDEN, Card
from counterprobe.privacy import public
from counterprobe.report import Plot, Table, amount, shortened
from counterprobe.report.style import can_wrap

_WIDTH = 7.2


def card_plot(name: str, card: Card, folder: Path) -> Plot:
    bins = pd.DataFrame(
        [(strip.modality, *bin_) for strip in card.strips for bin_ in strip.bins],
        columns=["modality", "from", "to", "score"],
    )
    units = {"from": "%", "to": "%", "score": card.explained}
    if card.clock:
        start, end = card.clock
        bins[["from", "to"]] = start + bins[["from", "to"]] * (end - start)
        units |= {"from": "s", "to": "s"}
    shares = pd.DataFrame(card.shapley[: len(card.strips)])[["modality", "share"]]
    return Plot(
        name,
        card_figure(card, folder),
        f"The card of sample {card.prediction['id']} as a figure. Black outlines mark each "
        "modality's top 10 % of bins. The percentages are the modalities' shares, for or against "
        f"the prediction.{card.about_words}",
        [Table(bins, "each bin", units=units), Table(shares, "shares", units={"share": "%"})],
    )


def card_figure(card: Card, folder: Path | None) -> Figure:
    """The heat map with each modality's share and best words. Frames are read from `folder`."""
    frames = [
        (folder / p, caption) for p, caption in card.frames() if folder and is_frame(folder, p)
    ]
    heights = [1.3 + 0.5 * len(card.strips), *([1.7] if frames else [])]
    figure = Figure(figsize=(_WIDTH, sum(heights)))
    grid = figure.add_gridspec(len(heights), max(len(frames), 1), height_ratios=heights)
    axes = figure.add_subplot(grid[0, :])
    _draw_map(axes, card)
    title = f"{shortened(public(card.prediction['id']), 30)}: {card.headline}"
    axes.set_title(title, fontsize=9, wrap=can_wrap(title))
    scale = ScalarMappable(Normalize(-card.largest, card.largest), EVIDENCE)
    bar = figure.colorbar(scale, ax=axes, pad=0.02, aspect=12)
    bar.set_label("score\n(above 0 supports)", fontsize=8)
    for column, (path, caption) in enumerate(frames):
        _draw_frame(figure.add_subplot(grid[1, column]), path, caption)
    return figure


def is_frame(folder: Path, path: str) -> bool:
    """A run folder may be someone else's, so its tables may name only its own frames."""
    return Path(path).parent == Path("frames") and (folder / path).is_file()


def _draw_map(axes: Axes, card: Card) -> None:
    labels = []
    for place, (strip, share) in enumerate(zip(card.strips, card.shapley, strict=False)):
        axes.barh(place, 1, 0.6, color=HIDDEN)
        axes.barh(place, 1, 0.6, fill=False, edgecolor=strip.colour, lw=1, zorder=2, clip_on=False)
        size = amount(share["share"], "%") if strip.bins else "absent"
        size += ("", " for", " against")[strip.side]
        labels.append(f"{strip.modality}\n{size}")
        if not strip.bins:
            continue
        start, end, score = np.array(strip.bins).T
        shades = EVIDENCE((score / card.largest + 1) / 2)
        axes.barh(place, end - start, 0.6, start, color=shades, antialiased=False)
        for low, high in strip.segments:
            axes.barh(place, high - low, 0.6, low, fill=False, lw=0.9, zorder=3, clip_on=False)
        if (best := card.best_of(strip)) and best["words"]:
            middle = np.mean(best["progress"])
            side = "left" if middle < 0.15 else "right" if middle > 0.85 else "center"
            at = {"left": best["progress"][0], "right": best["progress"][1]}.get(side, middle)
            words = shortened(public(best["words"]), 24)
            axes.text(float(at), place - 0.33, f"“{words}”", ha=side, va="bottom", fontsize=7.5)
    label, ticks = card.axis
    axes.set_xticks(*zip(*ticks, strict=True))
    axes.set_yticks(range(len(labels)), labels)
    axes.set(xlim=(0, 1), ylim=(len(labels) - 0.6, -0.7), xlabel=label)
    axes.spines["left"].set_visible(False)
    axes.tick_params(axis="y", length=0)


def _draw_frame(axes: Axes, path: Path, caption: str) -> None:
    with Image.open(path) as image:
        axes.imshow(np.asarray(image))
    axes.set_title(caption.replace(", ", ",\n"), fontsize=8, loc="center")
    axes.set_axis_off()
