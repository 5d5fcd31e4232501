"""A sample's video: where it lies, and when each bin is on screen."""

import io
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
from PIL.Image import Image

from counterprobe.arrays import Floats
from counterprobe.errors import InputError
from counterprobe.evidence.data.binning import Track, clock_span
from counterprobe.evidence.data.independence import CLIP_MARK
from counterprobe.evidence.data.samples import Sample
from counterprobe.inputs.audio import Undecodable
from counterprobe.inputs.video import RECORDING_SUFFIXES, Video

PICTURE_MODALITIES = ("vision", "video", "visual", "face")
SOUND_MODALITIES = ("audio", "sound", "speech", "acoustic")


def video_of(folder: Path | None, sample_id: str) -> Video:
    """The video `ID.mp4` or, for MMSA's ids, `VIDEO/CLIP.mp4`, under any usual suffix."""
    if folder is None:
        return Video()
    if (path := find_video(folder, sample_id)) is None:
        return Video(notes=["No video was found for this sample."])
    try:
        return Video.at(path)
    except Undecodable as error:
        return Video(notes=[str(error)])


def video_folder(given: str | Path | None, data: Path) -> Path | None:
    """The folder that was named, or else the one inside a folder of samples."""
    if given is None:
        return (data / "videos").resolve() if (data / "videos").is_dir() else None
    if not (folder := Path(given).expanduser()).is_dir():
        raise InputError(f"{folder} is not a folder. Give --videos the folder that holds them.")
    return folder.resolve()


def as_jpeg(image: Image) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "jpeg", quality=82)
    return buffer.getvalue()


def find_video(folder: Path, sample_id: str) -> Path | None:
    suffixes = ("", *RECORDING_SUFFIXES, *(suffix.upper() for suffix in RECORDING_SUFFIXES))
    for stem in (sample_id, sample_id.replace(CLIP_MARK, "/")):
        # An id is text from a data file, and must not lead out of the folder.
        if Path(stem).anchor or ".." in Path(stem).parts:
            continue
        for suffix in suffixes:
            try:
                path = folder / f"{stem}{suffix}"
                if path.suffix.lower() in RECORDING_SUFFIXES and path.is_file():
                    return path
            except OSError:
                return None
    return None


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
        elif length := _length_for(video, name) or sample.duration:
            found[name] = Timeline(track.edges, track.edges * length, "estimated")
        else:
            found[name] = Timeline(track.edges, np.full_like(track.edges, np.nan), "unknown")
    return found


def _length_for(video: Video, modality: str) -> float | None:
    """Picture and sound can differ by seconds, and all but the picture follows the sound."""
    if modality.lower() in PICTURE_MODALITIES:
        return video.picture_length or video.sound_length
    return video.sound_length or video.picture_length
