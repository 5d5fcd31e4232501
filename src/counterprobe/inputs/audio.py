"""Opening a recording, and its sound as samples."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import av
import numpy as np

from counterprobe.arrays import Float32s
from counterprobe.errors import InputError

# In seconds. Time stamps are rounded, so a smaller step is no gap; a larger one is a clock's reset.
_SHORTEST_GAP, _LONGEST_GAP = 0.01, 600
_CANCELLED = 0.01


class Undecodable(InputError):
    """This one recording cannot be used, and the others can go on."""

    reason = "undecodable"


class TooLong(Undecodable):
    """It lasts longer than its reader allows."""

    reason = "too_long"


@contextmanager
def decoding(path: Path) -> Iterator[Any]:
    """The open recording. Whatever fails while it is decoded becomes `Undecodable`."""
    # A playlist under a recording's name could otherwise fetch from the network.
    options = {"protocol_whitelist": "file"}
    try:
        with av.open(str(path.resolve()), options=options, metadata_errors="replace") as container:
            yield container
    except InputError:
        raise
    except (av.FFmpegError, OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise Undecodable(
            f"The recording {path.name} cannot be read ({cause}). Check the path and the file."
        ) from None


def read_sound(path: Path, rate: int, longest: float = math.inf) -> Float32s:
    """The whole sound of a sound or video file, in mono at `rate` samples a second.

    Sample 0 is the file's start. Where the sound starts after the picture, or has a gap, silence
    is put in, so that a sample's number gives its time. A sound of more than `longest` seconds is
    refused on getting there, since not every file states its length.
    """
    sound, energy = _mixed(path, rate, slice(None), longest)
    # A balanced microphone on a stereo input gives two channels that cancel each other.
    is_cancelled = sound @ sound < _CANCELLED * energy
    return _mixed(path, rate, slice(1), longest)[0] if is_cancelled else sound


def _mixed(path: Path, rate: int, channels: slice, longest: float) -> tuple[Float32s, float]:
    """The mean of these channels, and the mean of their energies."""
    # The channels are averaged here, since FFmpeg's own mix can exceed full scale.
    resampler, pieces, end = av.AudioResampler("fltp", rate=rate), list[Float32s](), 0.0
    energies = []

    def add(frame: Any) -> None:
        for piece in resampler.resample(frame):
            values: Float32s = np.nan_to_num(piece.to_ndarray()[channels], posinf=0, neginf=0)
            pieces.append(values.mean(axis=0))
            energies.append(np.vdot(values, values) / len(values))

    with decoding(path) as container:
        zero, stream = (container.start_time or 0) / av.time_base, container.streams.best("audio")
        for frame in container.decode(stream) if stream else ():
            gap = 0 if frame.time is None else frame.time - zero - end
            if _SHORTEST_GAP < gap < _LONGEST_GAP:
                pieces.append(np.zeros(round(gap * rate), np.float32))
                end += gap
            if (end := end + frame.samples / frame.sample_rate) > longest:
                raise TooLong(f"{path.name} is past the limit of {longest:,.0f} s. Cut it up.")
            add(frame)
        add(None)
    if not pieces:
        raise Undecodable(f"{path.name} has no sound. Name a recording that has.")
    return np.concatenate(pieces, dtype=np.float32), float(np.sum(energies))
