"""Where each bin of a sample lies, in progress and in seconds."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np

from counterprobe.arrays import Floats
from counterprobe.evidence.data.binning import Track, clock_span
from counterprobe.evidence.data.samples import Sample
from counterprobe.evidence.video import Video


@dataclass(frozen=True, eq=False)
class Timeline:
    """One modality's bins × 2, as starts and ends."""

    progress: Floats
    seconds: Floats
    timing: Literal["real", "estimated", "unknown"]


def timelines(sample: Sample, tracks: Mapping[str, Track], video: Video) -> dict[str, Timeline]:
    """Without real times, a time is progress × duration."""
    span, found = clock_span(sample.streams), {}
    for name, track in tracks.items():
        if track.timed and span:
            progress = (track.edges - span[0]) / (span[1] - span[0])
            found[name] = Timeline(progress, track.edges, "real")
        elif span:
            seconds = span[0] + track.edges * (span[1] - span[0])
            found[name] = Timeline(track.edges, seconds, "estimated")
        elif length := video.length_for(name) or sample.duration:
            found[name] = Timeline(track.edges, track.edges * length, "estimated")
        else:
            found[name] = Timeline(track.edges, np.full_like(track.edges, np.nan), "unknown")
    return found
