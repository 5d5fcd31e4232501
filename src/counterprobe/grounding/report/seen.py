"""What a look found, and its one picture."""

import io
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.offsetbox import AnchoredOffsetbox, HPacker, TextArea, VPacker
from matplotlib.patheffects import withStroke
from matplotlib.textpath import text_to_path
from PIL import Image
from scipy.special import expit

from counterprobe.arrays import Floats
from counterprobe.errors import printable
from counterprobe.grounding.method.looking import Measures, words_of
from counterprobe.report import percent, save_figure, shortened
from counterprobe.report.style import CONTROL, NEUTRAL, TARGET, plot_style
from counterprobe.runs.files import write_json

FILES = ("look.png", "look.pdf", "look.json")
NO_VERDICT = (
    "One image and one question give no verdict. To test what you see here against matched "
    "controls, run `counterprobe grounding` on many."
)
# In nats. A weaker map is drawn fainter, so that rounding noise never looks like a finding.
_FULL_STRENGTH = 0.5
_LONGEST_SIDE = 900
_WIDTH, _MARGIN, _GAP, _COLUMN = 9.6, 0.3, 0.4, 2.9
# In points.
_WORD_SIZE, _GAP_PER_POINT = 16, 7 / 16
_BY_WORD = (
    "Shaded where it is less likely with a grey image. The rest explains the word in bold below"
)
_KEY = "The answer needs the shaded words most. One nat is a factor of 2.7 in its {}."
_MAP_TITLES = {
    "tokens": "Bright where a part of the image, shown alone on grey, supports the {}",
    "pixels": "Bright where painting over a part of the image costs the {}",
}
Lines = list[list[tuple[str, float]]]
"""Each word with its punctuation, and its strength from 0 to 1."""


@dataclass(frozen=True, eq=False, repr=False)
class Seen(Measures):
    """What a model's answer to one question depends on. A notebook shows it as a picture."""

    def figure(self) -> Figure:
        with plot_style():
            return _figure(self)

    def save(self, folder: str | Path) -> None:
        """Write the picture as look.png and look.pdf, and its numbers as look.json."""
        numbers = {f.name: getattr(self, f.name) for f in fields(self) if f.name != "image"} | {
            "image_size": self.image.size,
            "cells": self.cells.tolist(),
            "attention": self.attention.tolist(),
            "words": [{"word": word, "lost": lost} for word, lost in self.words.items()],
            "layers": self.layers.to_dict("records"),
        }
        del numbers["answer_words"]
        if self.answer_words is not None:
            numbers |= {"format": 2, "answer_words": self.answer_words.to_dict("records")}
        write_json(Path(folder) / "look.json", {"format": 1, **numbers, "note": NO_VERDICT})
        with plot_style():
            save_figure(_figure(self), Path(folder) / "look")

    def __repr__(self) -> str:
        (rows, columns), peak = self.cells.shape, self.cells.max()
        row, column = divmod(int(self.cells.argmax()), columns)
        lines = [
            f"Question: {self.question}",
            f"Answer: {self.answer}" + ("" if self.is_own_answer else f" ({_own_answer(self)})"),
            *_by_word(self),
            f"Its probability is {_chance(self, self.score)}, and with a grey image "
            f"{_chance(self, self.grey_score)}.",
            f"Strongest cell: row {row + 1} of {rows}, column {column + 1} of {columns} "
            f"({_nats(peak)}).",
            f"Strongest word: {self.words.idxmax()} ({_nats(self.words.max())}).",
        ]
        if len(self.layers):
            first, last, lost = self.layers.iloc[int(self.layers["lost"].argmax())]
            lines.append(f"Strongest layers: {_span(first, last)} ({_nats(lost)}).")
        return "\n".join([*lines, NO_VERDICT])

    def _repr_png_(self) -> tuple[bytes, dict[str, int]]:
        with plot_style():
            _figure(self).savefig(buffer := io.BytesIO(), format="png", dpi=160)
        return buffer.getvalue(), {"width": round(_WIDTH * 90)}


def _by_word(seen: Measures) -> list[str]:
    if seen.answer_words is None:
        return []
    most = seen.answer_words.nlargest(5, "dependence").itertuples()
    return [
        f"Most from the image: {', '.join(f'{w.word} ({_nats(w.dependence)})' for w in most)}.",
        f"The word that is mapped: {seen.explained}",
    ]


def _figure(seen: Measures) -> Figure:
    """Laid out in inches from the top left, since a photograph's shape decides the rest."""
    starts = [start for start, _ in words_of(seen.question)]
    lines = _lines(seen.question, starts, _strength(seen.words), _WORD_SIZE, 4)
    written = _answer_lines(seen)
    shape = seen.image.height / seen.image.width
    wide = _WIDTH - 2 * _MARGIN - _GAP - _COLUMN
    below = 0.38 * len(lines)
    paragraph = 0.6 + 0.27 * len(written) if written else 0
    top, high = 1.45 + below + paragraph, float(np.clip(wide * shape, 3.8, 5.2))
    figure = Figure((_WIDTH, top + high + 0.7), facecolor="white")
    figure.set_layout_engine("none")
    height = figure.get_figheight()

    def panel(left: float, above: float, across: float, down: float) -> Axes:
        box = left / _WIDTH, 1 - (above + down) / height, across / _WIDTH, down / height
        return figure.add_axes(box, anchor="NW")

    def write(left: float, baseline: float, text: str, size: float, **style: Any) -> None:
        figure.text(left / _WIDTH, 1 - baseline / height, text, size=size, **style)

    def heading(left: float, above: float, title: str, explanation: str) -> None:
        write(left, above - 0.28, title, 10.5, weight="bold")
        write(left, above - 0.11, explanation, 8.5, color=NEUTRAL)

    _draw_words(panel(_MARGIN, 0.2, _WIDTH - 2 * _MARGIN, below + 0.15), lines, _WORD_SIZE)
    if written:
        heading(_MARGIN, below + 0.7, "The answer, word by word", _BY_WORD)
        _draw_words(panel(_MARGIN, below + 0.7, _WIDTH - 2 * _MARGIN, paragraph), written, 10)
    what = "word" if written else "answer"
    answer = _fitted(printable(seen.explained), wide, 19, "bold")
    write(_MARGIN, top - 0.78, answer, 19, weight="bold", color=TARGET)
    if not seen.is_own_answer:
        write(_MARGIN, top - 0.58, _fitted(_own_answer(seen), wide, 8.5), 8.5, color=NEUTRAL)
    heading(_MARGIN, top, f"What the {what} depends on", _MAP_TITLES[seen.method].format(what))
    _draw_map(panel(_MARGIN, top, wide, high), seen)

    left, small = _WIDTH - _MARGIN - _COLUMN, high - 1.9
    write(left, top - 1.06, f"How likely this {what} is", 10.5, weight="bold")
    _draw_chances(panel(left + 1.15, top - 1, _COLUMN - 1.15, 0.42), seen)
    if seen.attention.size:
        heading(left, top, "Where attention goes", "It need not be what the answer uses")
        attention = seen.attention / (seen.attention.max() or 1)
        _light(panel(left, top, _COLUMN, small), seen, attention, CONTROL)
    if len(seen.layers):
        above = top + min(small, _COLUMN * shape) + 0.58
        heading(left, above, "When the image is read", "Nats lost when these layers cannot see it")
        _draw_layers(panel(left + 0.3, above, _COLUMN - 0.3, top + high - above - 0.34), seen)
    name = shortened(Path(seen.model).name, 50)
    key = _KEY.format("odds" if seen.is_yes_no else "probability")
    foot = f"{name}. {key}\n{NO_VERDICT}"
    write(_MARGIN, height - 0.2, foot.replace("`", ""), 8.5, color=NEUTRAL, linespacing=1.5)
    return figure


def _inches(text: str, size: float, weight: str = "normal") -> float:
    """Counting letters will not do: a capital or a Chinese character is twice as wide as most."""
    font = FontProperties(size=size, weight=weight)
    return float(text_to_path.get_text_width_height_descent(text, font, ismath=False)[0]) / 72


def _fitted(text: str, inches: float, size: float, weight: str = "normal") -> str:
    shorter = (shortened(text, letters) for letters in range(100, 0, -1))
    return next(line for line in shorter if _inches(line, size, weight) <= inches)


def _answer_lines(seen: Measures) -> Lines:
    if (words := seen.answer_words) is None:
        return []
    text = seen.answer
    # Punctuation stays with its word.
    opens = [
        text[at - 1].isspace() or (text[at] > "~" and text[at].isalpha()) for at in words["start"]
    ]
    drawn = words.groupby(np.cumsum([True, *opens[1:]])).agg({"start": "min", "dependence": "max"})
    return _lines(text, list(drawn["start"]), _strength(drawn["dependence"]), 10, 30)


def _lines(text: str, starts: list[int], strengths: Floats, size: int, most: int) -> Lines:
    edges = [0, *starts[1:], len(text)]
    lines: Lines = [[]]
    # The last line keeps room for its dots.
    filled, room = 0.0, _WIDTH - 2 * _MARGIN - 0.3
    for start, end, strength in zip(edges, edges[1:], strengths, strict=False):
        word = _fitted(printable(" ".join(text[start:end].split())), room - 0.2, size)
        width = _inches(word, size) + size * _GAP_PER_POINT / 72
        if (filled := filled + width) > room:
            if len(lines) == most:
                lines[-1].append(("…", 0.0))
                break
            lines.append([])
            filled = width
        lines[-1].append((word, strength))
    return lines


def _draw_words(axes: Axes, lines: Lines, size: int) -> None:
    def word(text: str, strength: float) -> TextArea:
        box = {"boxstyle": "round,pad=0.14", "color": (*to_rgb(TARGET), 0.55 * strength), "lw": 0}
        return TextArea(text, textprops={"size": size, "bbox": box})

    gap = size * _GAP_PER_POINT
    rows: Any = [HPacker(children=[word(*one) for one in line], sep=gap, pad=0) for line in lines]
    text = VPacker(children=rows, sep=size * 13 / 16, pad=0)
    axes.add_artist(
        AnchoredOffsetbox("upper left", child=text, pad=0.2, borderpad=0, frameon=False)
    )
    axes.set_axis_off()


def _draw_map(axes: Axes, seen: Measures) -> None:
    _light(axes, seen, _strength(seen.cells), TARGET)
    (rows, columns), peak = seen.cells.shape, seen.cells.max()
    row, column = divmod(int(seen.cells.argmax()), columns)
    box = {"boxstyle": "round,pad=0.3", "facecolor": "white", "alpha": 0.9, "lw": 0}
    if peak < _FULL_STRENGTH / 5:
        words = f"No part matters much: at most {_nats(peak)}"
        axes.text(0.5, 0.5, words, transform=axes.transAxes, ha="center", bbox=box)
        return
    x, y = (column + 0.5) / columns, 1 - (row + 0.5) / rows
    # Above a flat image, the label would cover the heading.
    is_flat = seen.image.height < 0.3 * seen.image.width
    axes.annotate(
        _nats(peak),
        (x, y),
        (38 if x < 0.6 else -38, 34 if y < 0.7 and not is_flat else -34),
        xycoords="axes fraction",
        textcoords="offset points",
        ha="left" if x < 0.6 else "right",
        bbox=box,
        arrowprops={
            "arrowstyle": "-",
            "color": NEUTRAL if is_flat else "white",
            "shrinkB": 0,
            "lw": 1,
        },
    )


def _light(axes: Axes, seen: Measures, strength: Floats, colour: str) -> None:
    """The photograph in the dark, lit where `strength` nears 1 and outlined where it is half."""
    photo = seen.image.copy()
    photo.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    smooth = Image.fromarray(strength.astype(np.float32)).resize(
        photo.size, Image.Resampling.BICUBIC
    )
    light = np.clip(np.asarray(smooth), 0, 1)
    dark = 0.3 * np.asarray(photo.convert("L"))[..., None] + 0.16 * np.asarray(photo) + (12, 15, 26)
    lit = np.minimum(1.4 * light, 1)[..., None]
    pixels = lit * np.asarray(photo) + (1 - lit) * dark
    width, height = seen.image.size
    axes.imshow(pixels.astype(np.uint8), extent=(0, width, height, 0))
    # An outline in two colours shows on any photograph, and on a dark object too.
    if min(light.shape) > 1 and light.min() < 0.5 < light.max():
        across, down = np.linspace(0, width, photo.width), np.linspace(0, height, photo.height)
        outline = axes.contour(across, down, light, [0.5], colors=colour, linewidths=1.5)
        outline.set_path_effects([withStroke(linewidth=3.2, foreground="white")])
    left, top, right, bottom = seen.view
    if left > 1 or top > 1:
        xs, ys = [left, right, right, left, left], [top, top, bottom, bottom, top]
        axes.plot(xs, ys, color="white", ls="--", lw=0.8, scalex=False, scaley=False)
        axes.text(left, bottom, " cropped here\n", color="white", size=7, clip_on=True)
    axes.set_axis_off()


def _draw_chances(axes: Axes, seen: Measures) -> None:
    scores = {"with this image": seen.score, "with a grey one": seen.grey_score}
    chances = [_probability(seen, score) for score in scores.values()]
    axes.barh([0, 1], 1, height=0.66, color="#ECECEC")
    axes.barh([0, 1], chances, height=0.66, color=[TARGET, NEUTRAL])
    for row, (name, score) in enumerate(scores.items()):
        axes.text(-0.04, row, name, ha="right", va="center", color=NEUTRAL)
        axes.text(1.04, row, _chance(seen, score), va="center")
    axes.set(xlim=(0, 1.36), ylim=(1.5, -0.5))
    axes.set_axis_off()


def _draw_layers(axes: Axes, seen: Measures) -> None:
    first, last, lost = (seen.layers[name].to_numpy() for name in seen.layers)
    axes.bar((first + last) / 2, lost, 0.9 * (last - first + 1), color=TARGET)
    axes.axhline(0, color="black", lw=0.8)
    axes.set_xticks([*first[::2], last[-1]])
    axes.set_xlabel("layer", size=8.5, labelpad=1)
    axes.set_ylim(min(1.1 * lost.min(), 0), max(1.1 * lost.max(), _FULL_STRENGTH))
    axes.locator_params("y", nbins=3, min_n_ticks=3)
    axes.tick_params(labelsize=8, length=2)
    axes.spines["bottom"].set_visible(False)


def _strength(effects: Any) -> Floats:
    return np.clip(np.asarray(effects) / max(np.max(effects), _FULL_STRENGTH), 0, 1)


def _probability(seen: Measures, score: float) -> float:
    return float(expit(score) if seen.is_yes_no else np.exp(min(score, 0)))


def _chance(seen: Measures, score: float) -> str:
    """An answer of several words is always unlikely, and its two chances must still differ."""
    share = _probability(seen, score)
    if share > 0.005:
        return percent(share)
    return f"{100 * share:.1g} %" if share >= 1e-5 else "<0.001 %"


def _own_answer(seen: Measures) -> str:
    return f"given by you; the model wrote {seen.generated!r}"


def _nats(effect: float) -> str:
    return f"{effect:+.2f} nats".replace("-", "−")


def _span(first: float, last: float) -> str:
    return f"{first:.0f}" if first == last else f"{first:.0f}–{last:.0f}"
