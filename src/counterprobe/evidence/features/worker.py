"""From one recording to its rows."""

import io
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from counterprobe.arrays import Floats
from counterprobe.evidence.data.columns import USUAL_MODALITIES
from counterprobe.evidence.data.samples import Sample
from counterprobe.evidence.data.transcript import word_ranges
from counterprobe.evidence.features.encoders import FrameEncoder, SoundEncoder, TextEncoder, log_mel
from counterprobe.evidence.features.settings import (
    LOG_MEL,
    LONGEST_RECORDING,
    NONE,
    SOUND_RATE,
    Features,
)
from counterprobe.evidence.features.speech import Whisper
from counterprobe.inputs.audio import Undecodable
from counterprobe.inputs.video import Video, falls_short
from counterprobe.models.devices import resolve_device
from counterprobe.models.hub import ModelSource
from counterprobe.runs import Result, Skip

# About one step of 16-bit sound. A track that never exceeds it is empty.
_SILENCE = 1e-4


def part_name(key: int) -> str:
    return f"{key:016x}.npz"


class Worker:
    """Each model is loaded when the first recording needs it."""

    def __init__(self, settings: Features, models: Mapping[str, ModelSource]) -> None:
        self._settings, self._models = settings, models
        self._device = resolve_device(settings.device)

    def __call__(self, task: tuple[int, Sample]) -> Iterator[Result]:
        key, sample = task
        assert sample.file is not None
        try:
            arrays = self.encode(sample.file, sample.transcript)
        except Undecodable as error:
            yield Result(key, skips=[Skip(key, error.reason, detail=str(error))])
            return
        if arrays.keys().isdisjoint(USUAL_MODALITIES):
            detail = "It has no sound, picture or speech to encode."
            yield Result(key, skips=[Skip(key, "empty", detail=detail)])
        else:
            np.savez(content := io.BytesIO(), **arrays)
            yield Result(key, files={part_name(key): content.getvalue()})

    def encode(self, path: Path, text: str = "") -> dict[str, Any]:
        """Each modality that the recording has, with its `_times`, and the words."""
        settings, video, notes = self._settings, Video.at(path), list[str]()
        streams: dict[str, tuple[Floats, Floats]] = {}
        sound = video.sound(SOUND_RATE, LONGEST_RECORDING + 1)
        ends = {} if sound is None else {"sound": len(sound) / SOUND_RATE}
        if sound is not None and np.abs(sound).max() < _SILENCE:
            sound = None
        if settings.vision != NONE and video.has_picture:
            streams["vision"] = self.frames(video.frames(settings.frame_rate))
            ends["picture"] = streams["vision"][1].max(initial=0)
        if settings.audio != NONE and sound is not None:
            streams["audio"] = log_mel(sound) if settings.audio == LOG_MEL else self.sound(sound)
        if settings.text != NONE:
            times = np.full((len(word_ranges(text)), 2), np.nan)
            if sound is not None:
                text, times = self.speech(sound, text, notes)
            elif text:
                notes.append("It has no sound, so its words have no times.")
            if len(times):
                rows, pieces = self.text(text)
                streams["text"] = rows, times
                if pieces > 1:
                    notes.append(
                        f"Its text is past the limit of {self.text.most_tokens:,} tokens of "
                        f"the encoder, and was encoded in {pieces} pieces."
                    )
        for kind, stated in (("sound", video.sound_length), ("picture", video.picture_length)):
            slack = 1 / settings.frame_rate if kind == "picture" else 0
            if kind in ends and stated and falls_short(ends[kind] + slack, stated):
                notes.append(
                    f"Its {kind} ends at {ends[kind]:.1f} s, but the file says {stated:.1f} s, so "
                    "it may be cut short."
                )
        arrays: dict[str, Any] = {"raw_text": text, "notes": " ".join(notes)}
        for name, (rows, times) in streams.items():
            if len(rows):
                arrays |= {name: rows, f"{name}_times": times.astype(np.float32)}
        return arrays | {"duration": np.float32(max(ends.values(), default=0))}

    @cached_property
    def speech(self) -> Whisper:
        return Whisper(self._models["speech"], self._settings.language, self._device)

    @cached_property
    def text(self) -> TextEncoder:
        return TextEncoder(self._models["text"], self._device)

    @cached_property
    def sound(self) -> SoundEncoder:
        return SoundEncoder(self._models["audio"], self._device)

    @cached_property
    def frames(self) -> FrameEncoder:
        return FrameEncoder(self._models["vision"], self._device)
