"""The router figure. It is laid out in inches, so that nothing moves with its content."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.patches import Patch
from matplotlib.textpath import text_to_path
from PIL.Image import Image

from counterprobe.arrays import Bools, Floats
from counterprobe.evidence.data.binning import Track
from counterprobe.evidence.data.samples import Sample
from counterprobe.evidence.data.transcript import Transcript
from counterprobe.evidence.data.video import (
    PICTURE_MODALITIES,
    SOUND_MODALITIES,
    Timeline,
    timelines,
)
from counterprobe.evidence.method.faithfulness import runs_of
from counterprobe.evidence.method.routing import expert_names, exposure_shares, router_utility
from counterprobe.evidence.report.card import HIDDEN
from counterprobe.inputs.audio import Undecodable
from counterprobe.inputs.video import Video
from counterprobe.report import number, percent, shortened
from counterprobe.report.style import NEUTRAL, TARGET

_FRAMES = 5
_WAVE_POINTS, _WAVE_RATE = 400, 8000
_WORD_SIZE = 6.5
_WORD_LINES = 4
# Keeps a word legible over the hatching.
_BACKING = {"facecolor": "white", "linewidth": 0, "pad": 0.3}

# Two panels make the width of a page, so that the type is printed at its own size.
_LABELS, _PANEL, _LANES, _SHARES = 0.8, 3.4, 2.62, 0.52
_TITLE, _LANE, _AXIS, _EXPERT, _FOOT = 0.62, 0.54, 0.36, 0.62, 0.55
_EXPERTS_IN_A_ROW = 8
_NORM = PowerNorm(0.5, 0, 1)
_SHADES = colormaps["Blues"]


@dataclass(frozen=True, eq=False)
class Lane:
    """What is drawn for one modality along progress 0 to 1: the first of these that it has."""

    words: Sequence[tuple[float, str]] = ()
    frames: Sequence[Image | None] = ()
    wave: Floats | None = None
    size: Floats | None = None
    """The root mean square of the scaled features in each bin."""

    @property
    def kind(self) -> str:
        kinds = {"words": self.words, "frames": any(self.frames), "waveform": self.wave is not None}
        fallback = "absent" if self.size is None else "feature size"
        return next((kind for kind, there in kinds.items() if there), fallback)

    def draw(self, axes: Axes, width: float, height: float) -> None:
        """`width` and `height` are those of `axes`, in inches."""
        if self.words:
            _draw_words(axes, self.words, 72 * width)
        elif any(self.frames):
            _draw_frames(axes, self.frames, width / len(self.frames) / height)
        elif self.wave is not None:
            reach = 0.45 * self.wave / (np.nanmax(self.wave, initial=0) or 1) + 0.005
            along = np.linspace(0, 1, len(reach))
            axes.fill_between(along, 0.5 - reach, 0.5 + reach, color=NEUTRAL, lw=0)
        elif self.size is not None:
            steps = 0.9 * self.size / (self.size.max() or 1)
            axes.stairs(steps, np.linspace(0, 1, len(steps) + 1), fill=True, color=NEUTRAL)
        axes.set(xlim=(0, 1), ylim=(0, 1), xticks=[], yticks=[])


Lanes = Mapping[str, Lane]


def lanes_of(
    sample: Sample,
    tracks: Mapping[str, Track],
    features: Mapping[str, Floats],
    transcript: Transcript,
    video: Video,
) -> Lanes:
    lanes = {}
    for name, line in timelines(sample, tracks, video).items():
        if not tracks[name].visible.any():
            lanes[name] = Lane()
            continue
        start, end = line.seconds[0, 0], line.seconds[-1, 1]
        moments = start + (np.arange(_FRAMES) + 0.5) / _FRAMES * (end - start)
        timed = line.timing != "unknown"
        lanes[name] = Lane(
            _words(transcript, tracks[name], line) if name == "text" else (),
            [video.frame(t) for t in moments if timed and name.lower() in PICTURE_MODALITIES],
            _wave(video, start, end) if timed and name.lower() in SOUND_MODALITIES else None,
            np.sqrt((features[name] ** 2).mean(axis=1)),
        )
    return lanes


def _words(transcript: Transcript, track: Track, line: Timeline) -> list[tuple[float, str]]:
    """Each word at the middle of the bins that its rows feed."""
    weights, words = track.weights.tocsc(), []
    rows = range(min(len(transcript.by_row), weights.shape[1]))
    for (low, high), group in groupby(rows, key=lambda row: tuple(transcript.by_row[row])):
        reach = weights[:, list(group)].sum(axis=1)
        if high > low and reach.any():
            middle = np.average(line.progress.mean(axis=1), weights=reach)
            words.append((float(middle), transcript.text[low:high]))
    return words


def _wave(video: Video, start: float, end: float) -> Floats | None:
    try:
        sound = video.sound(_WAVE_RATE)
    except Undecodable:
        video.notes.append("The video's sound is cut or damaged.")
        return None
    if sound is None:
        return None
    bounds = (np.linspace(start, end, _WAVE_POINTS + 1) * _WAVE_RATE).clip(0)
    pieces = np.split(np.abs(sound), bounds.astype(int))[1:-1]
    return np.array([piece.max() if len(piece) else np.nan for piece in pieces])


def _draw_words(axes: Axes, words: Sequence[tuple[float, str]], points: float) -> None:
    """Each word on the first line where it fits, or as a dot where none has room."""
    font, taken, placed = FontProperties(size=_WORD_SIZE), np.zeros(_WORD_LINES), []
    for middle, word in words:
        width = (text_to_path.get_text_width_height_descent(word, font, False)[0] + 2.5) / points
        left = min(max(middle - width / 2, 0), 1 - width)
        if len(free := np.flatnonzero(taken <= left)):
            taken[free[0]] = left + width
            placed.append((left + width / 2, free[0], word))
        else:
            axes.plot(middle, 0.04, ".", color=NEUTRAL, ms=1.5)
    lines = np.count_nonzero(taken)
    for middle, line, word in placed:
        height = 0.5 + ((lines - 1) / 2 - line) * 0.92 / _WORD_LINES
        axes.text(
            middle,
            height,
            word,
            ha="center",
            va="center_baseline",
            fontproperties=font,
            bbox=_BACKING,
        )


def _draw_frames(axes: Axes, frames: Sequence[Image | None], aspect: float) -> None:
    for index, frame in enumerate(frames):
        if frame is not None:
            own = frame.width / frame.height
            wide, high = min(own / aspect, 1) / len(frames) / 2, min(aspect / own, 1) / 2
            middle = (index + 0.5) / len(frames)
            extent = (middle - wide, middle + wide, 0.5 - high, 0.5 + high)
            axes.imshow(np.asarray(frame), extent=extent, aspect="auto")


@dataclass(frozen=True, eq=False)
class Routing:
    """The router's weights, bins × experts, for one sample under one condition."""

    id: str
    condition: str
    hidden: Mapping[str, slice]
    visible: Mapping[str, Bools]
    weights: Floats
    prediction: Mapping[str, str | float]

    @property
    def mean_weights(self) -> Floats:
        """Over the bins in which anything is visible, so that they sum to 1."""
        return self.weights.sum(axis=0) / max(np.count_nonzero(self.weights.any(axis=1)), 1)

    @property
    def exposure(self) -> Floats:
        return exposure_shares(router_utility(self.weights))


def router_figure(rows: Sequence[tuple[Lanes, Sequence[Routing]]]) -> Figure:
    first = rows[0][1][0]
    expert_rows = -(-first.weights.shape[1] // _EXPERTS_IN_A_ROW)
    height = _TITLE + _LANE * len(first.visible) + _AXIS + _EXPERT * expert_rows
    figure = Figure(figsize=(_LABELS + 2 * _PANEL, height * len(rows) + _FOOT))
    figure.set_layout_engine("none")
    for down, (lanes, routings) in enumerate(rows):
        top, experts_top = down * height, (down + 1) * height - _EXPERT * expert_rows
        _draw_labels(figure, lanes, top + _TITLE, experts_top)
        for across, routing in enumerate(routings):
            left = _LABELS + across * _PANEL
            _draw_title(figure, routing, chr(ord("a") + 2 * down + across), left, top)
            _draw_inputs(figure, lanes, routing, left, top + _TITLE)
            _draw_experts(figure, routing, left, experts_top)
    _draw_key(figure, height * len(rows))
    return figure


def _axes(figure: Figure, left: float, top: float, width: float, height: float) -> Axes:
    wide, high = figure.get_size_inches()
    axes = figure.add_axes((left / wide, 1 - (top + height) / high, width / wide, height / high))
    axes.spines[:].set(visible=True, color="#999999", linewidth=0.5)
    axes.tick_params(labelsize=7, length=2, width=0.5, pad=1.5)
    return axes


def _write(figure: Figure, left: float, top: float, text: str, size: float, side: str) -> None:
    wide, high = figure.get_size_inches()
    figure.text(left / wide, 1 - top / high, text, fontsize=size, ha=side, va="center")


def _draw_title(figure: Figure, routing: Routing, letter: str, left: float, top: float) -> None:
    said = routing.prediction
    parts = [f"intensity {number(float(said['intensity']))}"] if "intensity" in said else []
    if "predicted" in said:
        sure = percent(float(said["confidence"]))
        parts.insert(0, f"predicted {shortened(str(said['predicted']), 18)} ({sure})")
    _write(figure, left, top + 0.17, f"({letter}) Sample {shortened(routing.id, 30)}", 9, "left")
    _write(figure, left, top + 0.35, shortened(routing.condition, 56), 7.5, "left")
    _write(figure, left, top + 0.5, ", ".join(parts), 7.5, "left")


def _draw_labels(figure: Figure, lanes: Lanes, top: float, experts_top: float) -> None:
    """Once for both panels. A modality's initial is the name of its own expert."""
    right, experts = _LABELS - 0.05, expert_names(list(lanes))
    for index, (name, lane) in enumerate(lanes.items()):
        middle = top + (index + 0.45) * _LANE
        label = name if experts[index] == name else f"{shortened(name, 8)} ({experts[index]})"
        _write(figure, right, middle - 0.07, shortened(label, 12), 8, "right")
        _write(figure, right, middle + 0.08, lane.kind, 7, "right")
    _write(figure, right, experts_top + 0.16, "expert and\nmean weight", 7, "right")
    _write(figure, right, experts_top + 0.44, "weight by bin", 7, "right")


def _draw_inputs(figure: Figure, lanes: Lanes, routing: Routing, left: float, top: float) -> None:
    bins, height = len(routing.weights), _LANE - 0.05
    for index, (name, lane) in enumerate(lanes.items()):
        axes = _axes(figure, left, top + index * _LANE, _LANES, height)
        lane.draw(axes, _LANES, height)
        gap = np.zeros(bins, dtype=bool)
        gap[routing.hidden.get(name, slice(0))] = True
        for start, stop in runs_of(~routing.visible[name] & ~gap) / bins:
            axes.axvspan(start, stop, color=HIDDEN, alpha=0.75, lw=0, zorder=2)
        for start, stop in runs_of(gap) / bins:
            axes.axvspan(start, stop, fc=(1, 1, 1, 0.55), ec=TARGET, hatch="////", lw=0.8, zorder=2)
    ticks = np.unique(np.linspace(0, bins, 6).round())
    axes.set_xticks(ticks / bins, [f"{tick:.0f}" for tick in ticks])
    axes.set_xlabel("bin", fontsize=7.5, labelpad=0)

    shares, count = routing.exposure, len(lanes)
    axes = _axes(figure, left + _LANES + 0.1, top, _SHARES, count * _LANE - 0.05)
    axes.barh(range(count), shares, 0.22, color=_SHADES(0.75))
    for index, share in enumerate(shares):
        axes.text(0.06, index - 0.15, percent(share), fontsize=7, va="bottom")
    axes.set(xlim=(0, 1), ylim=(count - 0.55, -0.45), xticks=[], yticks=[])
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("exposure\nshare", fontsize=7.5, labelpad=2)


def _draw_experts(figure: Figure, routing: Routing, left: float, top: float) -> None:
    names = expert_names(list(routing.visible))
    columns = min(len(names), _EXPERTS_IN_A_ROW)
    step = (_LANES + 0.1 + _SHARES + 0.04) / columns
    for index, (name, mean) in enumerate(zip(names, routing.mean_weights, strict=True)):
        x, y = left + index % columns * step, top + index // columns * _EXPERT
        box = _axes(figure, x, y, step - 0.04, 0.32)
        box.set(facecolor=_SHADES(_NORM(mean)), xticks=[], yticks=[])
        ink, size = "white" if mean > 0.4 else "black", min(7.5, 105 * step / len(name))
        box.text(0.5, 0.7, name, color=ink, fontsize=size, ha="center", va="center")
        box.text(0.5, 0.27, f"{mean:.2f}", color=ink, fontsize=7.5, ha="center", va="center")
        strip = _axes(figure, x, y + 0.35, step - 0.04, 0.18)
        weights = routing.weights[None, :, index]
        strip.imshow(weights, cmap=_SHADES, norm=_NORM, aspect="auto", interpolation="none")
        strip.set(xticks=[], yticks=[])


def _draw_key(figure: Figure, top: float) -> None:
    bar = _axes(figure, _LABELS, top + 0.08, 2.0, 0.1)
    scale = figure.colorbar(ScalarMappable(_NORM, _SHADES), cax=bar, orientation="horizontal")
    scale.set_ticks([0, 0.05, 0.25, 0.5, 1], labels=["0", "0.05", "0.25", "0.5", "1"])
    scale.set_label("router weight (square-root scale)", fontsize=7.5, labelpad=1)
    marks = [
        Patch(fc="white", ec=TARGET, hatch="////", label="hidden"),
        Patch(fc=HIDDEN, label="not observed"),
    ]
    wide, high = figure.get_size_inches()
    anchor = (2.9 / wide, 1 - (top + 0.2) / high)
    figure.legend(handles=marks, loc="center left", bbox_to_anchor=anchor, ncols=2, fontsize=7.5)
    _write(
        figure,
        wide - 0.16,
        top + 0.2,
        "Router weights describe\nrouting, not contribution.",
        7.5,
        "right",
    )
