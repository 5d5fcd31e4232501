"""A sample's modalities as a person knows them: words, a waveform and frames."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np
from matplotlib.axes import Axes
from matplotlib.font_manager import FontProperties
from matplotlib.textpath import text_to_path
from PIL.Image import Image

from counterprobe.arrays import Floats
from counterprobe.evidence.data.binning import Track
from counterprobe.evidence.data.samples import Sample
from counterprobe.evidence.timeline import Timeline, timelines
from counterprobe.evidence.video import PICTURE_MODALITIES, SOUND_MODALITIES, Video
from counterprobe.evidence.words import Transcript
from counterprobe.report.style import NEUTRAL

_FRAMES = 5
_WAVE_POINTS = 400
_WORD_SIZE = 6.5
_WORD_LINES = 4
# Keeps a word legible over the hatching.
_BACKING = {"facecolor": "white", "linewidth": 0, "pad": 0.3}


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


@dataclass(frozen=True)
class Scene:
    lanes: Mapping[str, Lane]

    @classmethod
    def of(
        cls,
        sample: Sample,
        tracks: Mapping[str, Track],
        features: Mapping[str, Floats],
        transcript: Transcript,
        video: Video,
    ) -> "Scene":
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
        return cls(lanes)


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
    if (sound := video.sound()) is None or not video.sound_length:
        return None
    bounds = (np.linspace(start, end, _WAVE_POINTS + 1) / video.sound_length * len(sound)).clip(0)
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
    for place, frame in enumerate(frames):
        if frame is not None:
            own = frame.width / frame.height
            wide, high = min(own / aspect, 1) / len(frames) / 2, min(aspect / own, 1) / 2
            middle = (place + 0.5) / len(frames)
            extent = (middle - wide, middle + wide, 0.5 - high, 0.5 + high)
            axes.imshow(np.asarray(frame), extent=extent, aspect="auto")
