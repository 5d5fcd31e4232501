"""One embedding per frame from wav2vec 2.0 (Baevski et al. 2020), HuBERT, WavLM and their kin."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from counterprobe.arrays import Float32s
from counterprobe.codes.data.matching import with_rows
from counterprobe.codes.data.sequences import Entry, Sequences, sifted
from counterprobe.codes.model.network import Encoder, windows
from counterprobe.codes.settings import Codes
from counterprobe.errors import InputError
from counterprobe.inputs.audio import read_sound
from counterprobe.inputs.digests import content_digest, object_digest
from counterprobe.runs import Skip

_MOST_FRAMES = 30_000


class SpeechEncoder(Encoder):
    def __init__(self, settings: Codes) -> None:
        super().__init__(settings)
        config = self.config
        # These pool or shorten their frames again after the convolutions.
        shortens = getattr(config, "add_adapter", False) or hasattr(config, "squeeze_factor")
        if not self.hears or shortens:
            raise InputError(
                f"The records have no sequence, and {self.name} is no speech encoder of the "
                "wav2vec 2.0 kind (such as HuBERT or WavLM). Save its output, and use --embeddings."
            )
        # The samples from one frame to the next, and those that one frame is made from.
        self._hop, self._reach = 1, 1
        for kernel, stride in zip(config.conv_kernel, config.conv_stride, strict=True):
            self._reach += (kernel - 1) * self._hop
            self._hop *= stride
        self.processor = self._processor(settings.processor)
        self.window = self._window(settings.window, _MOST_FRAMES, "frames")
        self.rate = self.processor.sampling_rate / self._hop
        if settings.rate is not None and not math.isclose(settings.rate, self.rate, rel_tol=0.01):
            raise InputError(
                f"{self.name} gives {self.rate:g} rows a second, not {settings.rate:g}. Leave "
                "--rate out."
            )

    def listen(self, records: Sequences) -> Sequences:
        """The records whose recordings can be read, with a label for each of their frames."""
        results = [self._heard(entry, Path(records.source).parent) for entry in records.entries]
        records = sifted(records, results, "No recording can be read for")
        return with_rows(records, records.lengths.tolist(), self.rate, self.name)

    def _heard(self, entry: Entry, folder: Path) -> Entry | Skip:
        if entry.audio is None:
            detail = "The record has no audio. Name its sound or video file there."
            return entry.skipped("no_sound", detail)
        path = (folder / Path(entry.audio).expanduser()).resolve()
        try:
            # From here on, a change to the file stops the run.
            content_digest(path)
            sound = read_sound(path, self.processor.sampling_rate)
        except InputError as error:
            return entry.skipped("no_sound", str(error))
        frames = self._frames(len(sound))
        return replace(entry, audio=str(path), content=object_digest(sound), length=frames)

    def _frames(self, samples: int) -> int:
        return max(0, (samples - self._reach) // self._hop + 1)

    def embed(self, inputs: Sequence[str]) -> Float32s:
        rate, rows = self.processor.sampling_rate, []
        for path in inputs:
            sound = read_sound(Path(path), rate)
            # One at a time, since padding would change what the first layer normalises by.
            for start, central in windows(self._frames(len(sound)), self.window):
                heard = sound[start * self._hop :][: self.window * self._hop + self._reach - 1]
                made = self.processor(heard, sampling_rate=rate, return_tensors="pt")
                rows.append(self._states(input_values=made["input_values"])[0][central])
        return self._joined(rows)
