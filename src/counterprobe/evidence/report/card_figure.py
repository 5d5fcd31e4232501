"""A card's heat map: as SVG for the card itself, and as a figure for a paper."""

from pathlib import Path

import numpy as np
import pandas as pd
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LinearSegmentedColormap, Normalize, to_hex
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from PIL import Image

from counterprobe.evidence.report.card import Card
from counterprobe.privacy import public
from counterprobe.report import Plot, Table, amount, render, shortened
from counterprobe.report.style import CONTROL, NEUTRAL, TARGET, can_wrap

HIDDEN = "#D9D9D9"
_SIDES = {"for": TARGET, "against": CONTROL, "": NEUTRAL}
# An odd number of shades, so that zero is exactly white.
_EVIDENCE = LinearSegmentedColormap.from_list("evidence", [CONTROL, "white", TARGET], N=101)
_SHADES = [to_hex(_EVIDENCE(shade)) for shade in range(_EVIDENCE.N)]


def heat_map(card: Card) -> Markup:
    colours = {"colour": _colour, "hidden": HIDDEN, "sides": _SIDES}
    return render(__package__, "heat_map.svg.j2", card=card, axis=_axis(card), **colours)


def _colour(strength: float) -> str:
    return _SHADES[round((strength + 1) / 2 * (len(_SHADES) - 1))]


def _axis(card: Card) -> tuple[str, list[tuple[float, str]]]:
    """Its label, and its ticks by progress."""
    start, end = card.clock or (0, 100)
    values = MaxNLocator(6, steps=[1, 2, 5, 10]).tick_values(start, end)
    ticks = [((value - start) / (end - start), f"{value:g}") for value in values]
    label = "time (s)" if card.clock else "progress through each modality (%)"
    return label, [tick for tick in ticks if -1e-6 <= tick[0] <= 1 + 1e-6]


def frames_in(folder: Path, card: Card) -> list[tuple[Path, str]]:
    """A run folder may be someone else's, so its tables may name only its own frames."""
    return [
        (folder / path, caption)
        for path, caption in card.frames()
        if Path(path).parent == Path("frames") and (folder / path).is_file()
    ]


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
    shares = pd.DataFrame({"modality": s.modality, "share": s.share} for s in card.strips)
    return Plot(
        name,
        card_figure(card, folder),
        f"The card of sample {card.prediction['id']} as a figure. Black outlines mark each "
        "modality's top 10 % of bins. The percentages are the modalities' shares, for or against "
        f"the prediction. {card.about_words}".strip(),
        [Table(bins, "each bin", units=units), Table(shares, "shares", units={"share": "%"})],
    )


def card_figure(card: Card, folder: Path | None) -> Figure:
    """The heat map with each modality's share and best words. Frames are read from `folder`."""
    frames = frames_in(folder, card) if folder else []
    heights = [1.3 + 0.5 * len(card.strips), *([1.7] if frames else [])]
    figure = Figure(figsize=(7.2, sum(heights)))
    grid = figure.add_gridspec(len(heights), max(len(frames), 1), height_ratios=heights)
    axes = figure.add_subplot(grid[0, :])
    _draw_map(axes, card)
    title = f"{shortened(public(card.prediction['id']), 30)}: {card.headline}"
    axes.set_title(title, fontsize=9, wrap=can_wrap(title))
    scale = ScalarMappable(Normalize(-card.largest, card.largest), _EVIDENCE)
    bar = figure.colorbar(scale, ax=axes, pad=0.02, aspect=12)
    bar.set_label("score\n(above 0 supports)", fontsize=8)
    for column, (path, caption) in enumerate(frames):
        axes = figure.add_subplot(grid[1, column])
        with Image.open(path) as image:
            axes.imshow(np.asarray(image))
        axes.set_title(caption.replace(", ", ",\n"), fontsize=8, loc="center")
        axes.set_axis_off()
    return figure


def _draw_map(axes: Axes, card: Card) -> None:
    labels = []
    for place, strip in enumerate(card.strips):
        axes.barh(place, 1, 0.6, color=HIDDEN)
        axes.barh(place, 1, 0.6, fill=False, ec=_SIDES[strip.side], lw=1, zorder=2, clip_on=False)
        size = f"{amount(strip.share, '%')} {strip.side}" if strip.bins else "absent"
        labels.append(f"{strip.modality}\n{size}")
        start, end, score = np.reshape(strip.bins, (-1, 3)).T
        shades = [_colour(strength) for strength in score / card.largest]
        axes.barh(place, end - start, 0.6, start, color=shades, antialiased=False)
        for low, high in strip.segments:
            axes.barh(place, high - low, 0.6, low, fill=False, lw=0.9, zorder=3, clip_on=False)
        if strip.moments and (best := strip.moments[0])["words"]:
            middle = sum(best["progress"]) / 2
            side = "left" if middle < 0.15 else "right" if middle > 0.85 else "center"
            at = {"left": best["progress"][0], "right": best["progress"][1]}.get(side, middle)
            words = shortened(public(best["words"]), 24)
            axes.text(at, place - 0.33, f"“{words}”", ha=side, va="bottom", fontsize=7.5)
    label, ticks = _axis(card)
    axes.set_xticks(*zip(*ticks, strict=True))
    axes.set_yticks(range(len(labels)), labels)
    axes.set(xlim=(0, 1), ylim=(len(labels) - 0.6, -0.7), xlabel=label)
    axes.spines["left"].set_visible(False)
    axes.tick_params(axis="y", length=0)
