"""From bins and segments back to source rows, times, words and frames."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from counterprobe.evidence.data.binning import Track
from counterprobe.evidence.segments import Segment
from counterprobe.evidence.tables import SampleTables
from counterprobe.evidence.timeline import Timeline
from counterprobe.evidence.video import Video, as_jpeg
from counterprobe.evidence.words import Transcript

_FRAMES_PER_CARD = 4


def add_bins(
    tables: SampleTables, tracks: Mapping[str, Track], lines: Mapping[str, Timeline]
) -> None:
    for name, track in tracks.items():
        if not len(bins := np.flatnonzero(track.visible)):
            continue
        line, starts = lines[name], track.weights.indptr[bins]
        tables.add(
            "bins",
            modality=name,
            bin=bins,
            first_row=np.minimum.reduceat(track.weights.indices, starts),
            last_row=np.maximum.reduceat(track.weights.indices, starts),
            progress_start=line.progress[bins, 0],
            progress_end=line.progress[bins, 1],
            start_s=line.seconds[bins, 0],
            end_s=line.seconds[bins, 1],
            timing=line.timing,
        )


def trace_segments(
    segments: Sequence[Segment],
    tracks: Mapping[str, Track],
    lines: Mapping[str, Timeline],
    transcript: Transcript,
) -> list[dict[str, Any]]:
    """Rows of the table `segments`, without their output and frame."""
    rows: list[dict[str, Any]] = []
    for segment in segments:
        name, line = segment.modality, lines[segment.modality]
        source = tracks[name].source_rows(segment.first, segment.last)
        start, end = line.seconds[segment.first, 0], line.seconds[segment.last, 1]
        low, high = transcript.at_rows(source) if name == "text" else (0, 0)
        # An estimated time is too rough to name a word.
        if low == high and line.timing == "real":
            low, high = transcript.at_time(start, end)
        row = {
            "modality": name,
            "rank": 1 + sum(other["modality"] == name for other in rows),
            "first_bin": segment.first,
            "last_bin": segment.last,
            "peak_bin": segment.peak,
            "score": segment.score,
            "direction": segment.direction,
            "first_row": source[0],
            "last_row": source[-1],
            "start_s": start,
            "end_s": end,
            "peak_s": line.seconds[segment.peak].mean(),
            "timing": line.timing,
            "words": transcript.text[low:high],
            "first_char": low if high else None,
            "last_char": high - 1 if high else None,
            "frame": "",
        }
        rows.append(row)
    return rows


def take_frames(rows: Sequence[dict[str, Any]], video: Video, stem: str) -> dict[str, bytes]:
    """Frames at the peaks of each modality's best segment, then of the next strongest.

    Each frame's path in the run folder is entered in its row.
    """
    timed = [row for row in rows if row["score"] and row["timing"] != "unknown"]
    timed.sort(key=lambda row: (row["rank"] > 1, -abs(row["score"])))
    files = {}
    for number, row in enumerate(timed[:_FRAMES_PER_CARD], 1):
        if (image := video.frame(row["peak_s"])) is not None:
            row["frame"] = f"frames/{stem}-{number}.jpg"
            files[row["frame"]] = as_jpeg(image)
    return files
