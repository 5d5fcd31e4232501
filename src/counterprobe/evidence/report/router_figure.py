"""The router figure: a sample's inputs, and under them each expert's weight, bin by bin."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.patches import Patch
from matplotlib.textpath import text_to_path

from counterprobe.arrays import Floats
from counterprobe.evidence.data.binning import Track
from counterprobe.evidence.data.samples import Sample
from counterprobe.evidence.data.transcript import Transcript
from counterprobe.evidence.data.video import PICTURE_MODALITIES, SOUND_MODALITIES, timelines
from counterprobe.evidence.method.faithfulness import runs_of
from counterprobe.evidence.method.routing import expert_names
from counterprobe.evidence.report.card_figure import HIDDEN
from counterprobe.evidence.results.wording import ROUTING
from counterprobe.inputs.audio import Undecodable
from counterprobe.inputs.video import Video
from counterprobe.report import number, percent, shortened
from counterprobe.report.style import NEUTRAL, TARGET

_FRAMES = 5
_WAVE_POINTS, _WAVE_RATE = 400, 8000
_WORD_LINES = 4
# In inches. Two panels make the width of a page, so that the type is printed at its own size.
_PAGE, _LANE_WIDTH, _LANE, _EXPERT = 7.6, 2.7, 0.5, 0.16
_NORM, _SHADES = PowerNorm(0.5, 0, 1), "Blues"
_GAP: dict[str, Any] = {"fc": (1, 1, 1, 0.55), "ec": TARGET, "hatch": "////", "lw": 0.8}


@dataclass(frozen=True, eq=False)
class Lanes:
    """A sample's modalities, each drawn in a box that runs from 0 to 1 both ways."""

    sample: Sample
    tracks: Mapping[str, Track]
    features: Mapping[str, Floats]
    transcript: Transcript
    video: Video

    def draw(self, axes: Axes, name: str) -> str:
        """Returns what was drawn."""
        if not self.tracks[name].visible.any():
            return "absent"
        if name == "text" and self._words(axes):
            return "words"
        start, end = timelines(self.sample, self.tracks, self.video)[name].seconds[[0, -1], [0, 1]]
        if name.lower() in PICTURE_MODALITIES and end > start and self._frames(axes, start, end):
            return "frames"
        if name.lower() in SOUND_MODALITIES and end > start and self._wave(axes, start, end):
            return "waveform"
        size = np.sqrt((self.features[name] ** 2).mean(axis=1))
        steps = 0.9 * size / (size.max() or 1)
        axes.stairs(steps, np.linspace(0, 1, len(steps) + 1), fill=True, color=NEUTRAL)
        return "feature size"

    def _words(self, axes: Axes) -> bool:
        """Each at the middle of its rows' bins, on the first line with room, or else as a dot."""
        weights, font = self.tracks["text"].weights.toarray(), FontProperties(size=6.5)
        ranges, word_of = self.transcript.words_by_row(np.flatnonzero(weights.any(axis=0)))
        weights, taken = weights[:, weights.any(axis=0)], np.zeros(_WORD_LINES)
        centres = (np.arange(len(weights)) + 0.5) / len(weights)
        for index, (low, high) in enumerate(ranges):
            word = self.transcript.text[low:high]
            middle = np.average(centres, weights=weights[:, word_of == index].sum(axis=1))
            points = text_to_path.get_text_width_height_descent(word, font, False)[0] + 2.5
            width = points / 72 / _LANE_WIDTH
            left = min(max(middle - width / 2, 0), 1 - width)
            if len(free := np.flatnonzero(taken <= left)):
                taken[free[0]] = left + width
                # The box keeps a word legible over the hatching.
                style: Any = {"va": "top", "bbox": {"fc": "white", "lw": 0, "pad": 0.3}}
                axes.text(left, 0.96 - 0.92 * free[0] / _WORD_LINES, word, font=font, **style)
            else:
                axes.plot(middle, 0.04, ".", color=NEUTRAL, ms=1.5)
        return len(ranges) > 0

    def _frames(self, axes: Axes, start: float, end: float) -> bool:
        for left in np.arange(_FRAMES) / _FRAMES:
            if frame := self.video.frame(start + (left + 0.5 / _FRAMES) * (end - start)):
                cell = axes.inset_axes((left, 0, 1 / _FRAMES, 1), zorder=1)
                cell.imshow(np.asarray(frame))
                cell.set_axis_off()
        return bool(axes.child_axes)

    def _wave(self, axes: Axes, start: float, end: float) -> bool:
        try:
            sound = self.video.sound(_WAVE_RATE)
        except Undecodable:
            self.video.notes.append("The video's sound is cut or damaged.")
            return False
        if sound is None:
            return False
        bounds = (np.linspace(start, end, _WAVE_POINTS + 1) * _WAVE_RATE).clip(0)
        pieces = np.split(np.abs(sound), bounds.astype(int))[1:-1]
        peaks = np.array([piece.max() if len(piece) else np.nan for piece in pieces])
        reach = 0.45 * peaks / (np.nanmax(peaks, initial=0) or 1) + 0.005
        along = np.linspace(0, 1, len(reach))
        axes.fill_between(along, 0.5 - reach, 0.5 + reach, color=NEUTRAL, lw=0)
        return True


@dataclass(frozen=True, eq=False)
class Routing:
    """One sample under one condition, with its rows of the figure's two tables."""

    lanes: Lanes
    hidden: Mapping[str, range]
    scores: pd.DataFrame
    summary: Mapping[str, Any]


def router_figure(panels: Sequence[Routing]) -> Figure:
    """Two panels to a row: a complete sample, and the same with its gap."""
    modalities = len(panels[0].lanes.tracks)
    heights = [_LANE] * modalities + [_EXPERT * (2**modalities - 1)]
    rows = len(panels) // 2
    figure = Figure(figsize=(_PAGE, (sum(heights) + 1.3) * rows + 0.7))
    grid = figure.subplots(len(heights) * rows + 1, 2, height_ratios=[*heights * rows, 0.1])
    for index, routing in enumerate(panels):
        *lanes, experts = np.split(grid[:-1, index % 2], rows)[index // 2]
        lanes[0].set_title(f"({chr(ord('a') + index)}) {_title(routing.summary)}", size=7.5)
        _draw_inputs(lanes, routing)
        _draw_experts(experts, routing)
    scale, key = grid[-1]
    figure.colorbar(ScalarMappable(_NORM, _SHADES), scale, orientation="horizontal")
    scale.set_xticks([0, 0.05, 0.25, 0.5, 1], ["0", "0.05", "0.25", "0.5", "1"], size=7)
    scale.set_xlabel("router weight (square-root scale)", size=8)
    key.set_axis_off()
    marks = [Patch(label="hidden", **_GAP), Patch(fc=HIDDEN, label="not observed")]
    figure.legend(handles=marks, loc="lower right", ncols=2, title=ROUTING, title_fontsize=7.5)
    return figure


def _title(summary: Mapping[str, Any]) -> str:
    said = []
    if "predicted" in summary:
        sure = percent(summary["confidence"])
        said.append(f"predicted {shortened(summary['predicted'], 14)} ({sure})")
    if "intensity" in summary:
        said.append(f"intensity {number(summary['intensity'])}")
    lines = f"Sample {shortened(summary['id'], 30)}", shortened(summary["condition"], 44)
    return "\n".join([*lines, ", ".join(said)])


def _draw_inputs(column: Sequence[Axes], routing: Routing) -> None:
    names, bins = list(routing.lanes.tracks), len(routing.scores)
    # A modality's initial is the name of its own expert.
    for axes, name, expert in zip(column, names, expert_names(names), strict=False):
        label = shortened(name, 12) if expert == name else f"{shortened(name, 8)} ({expert})"
        drawn, share = routing.lanes.draw(axes, name), percent(routing.summary[f"exposure_{name}"])
        axes.set_ylabel(
            f"{label}\n{drawn}\n{share} exposure", rotation=0, ha="right", va="center", size=7
        )
        axes.set(xlim=(0, 1), ylim=(0, 1), xticks=[], yticks=[])
        axes.spines[:].set(visible=True, color="#999999", linewidth=0.5)
        for start, stop in runs_of(~routing.lanes.tracks[name].visible) / bins:
            axes.axvspan(start, stop, color=HIDDEN, alpha=0.75, lw=0, zorder=2)
        if gap := routing.hidden.get(name):
            axes.axvspan(gap.start / bins, gap.stop / bins, zorder=2, **_GAP)


def _draw_experts(axes: Axes, routing: Routing) -> None:
    names = expert_names(list(routing.lanes.tracks))
    weights = routing.scores[[f"weight_{name}" for name in names]].T
    axes.pcolormesh(weights, cmap=_SHADES, norm=_NORM, rasterized=True)
    means = [f"{shortened(n, 14)}  {routing.summary[f'mean_weight_{n}']:.2f}" for n in names]
    axes.set_yticks(np.arange(len(names)) + 0.5, means)
    axes.set_xlabel("bin", size=8)
    axes.locator_params(axis="x", integer=True, nbins=5)
    axes.set_ylabel("expert and\nmean weight", size=7)
    axes.invert_yaxis()
    axes.tick_params(labelsize=7, length=2)
