"""One embedding per frame from wav2vec 2.0 (Baevski et al. 2020), HuBERT, WavLM and their kin."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from counterprobe.arrays import Float32s
from counterprobe.codes.data.sequences import Sequences, without
from counterprobe.codes.model.network import HiddenStates, Network, find_network, windows
from counterprobe.errors import InputError
from counterprobe.inputs.audio import read_sound
from counterprobe.inputs.digests import content_digest, object_digest
from counterprobe.runs import Skip

_MOST_FRAMES = 30_000


@dataclass(frozen=True)
class SpeechPlan:
    network: Network
    layers: tuple[int, ...]
    window: int
    sampling_rate: int
    hop: int
    """The samples from one frame to the next."""
    reach: int
    """The samples that one frame is made from."""

    @property
    def rate(self) -> float:
        return self.sampling_rate / self.hop

    def frames(self, samples: int) -> int:
        return max(0, (samples - self.reach) // self.hop + 1)

    def start(self, device: str, batch_tokens: int, untrained_seed: int | None) -> "SpeechEncoder":
        return SpeechEncoder(self, device)


def plan_speech(
    model: Any, *, layer: int | Sequence[int] | str, window: int | None, processor: Any
) -> SpeechPlan:
    network = find_network(model, processor)
    config = network.config
    # These pool or shorten their frames again after the convolutions.
    if (
        not network.hears
        or getattr(config, "add_adapter", False)
        or hasattr(config, "squeeze_factor")
    ):
        raise InputError(
            f"The records have no sequence, and {network.name} is no speech encoder of the wav2vec "
            "2.0 kind (such as HuBERT or WavLM). Save its output, and use --embeddings."
        )
    hop, reach = 1, 1
    for kernel, stride in zip(config.conv_kernel, config.conv_stride, strict=True):
        hop, reach = hop * stride, reach + (kernel - 1) * hop
    layers, window = network.layers(layer), network.window(window, _MOST_FRAMES, "frames")
    return SpeechPlan(network, layers, window, network.processor().sampling_rate, hop, reach)


def listen(
    records: Sequences, folder: Path, plan: SpeechPlan, rate: float | None
) -> tuple[Sequences, list[int]]:
    """The records whose recordings can be read, each with its sound's digest, and their frames."""
    if rate is not None and not math.isclose(rate, plan.rate, rel_tol=0.01):
        raise InputError(
            f"{plan.network.name} gives {plan.rate:g} rows a second, not {rate:g}. Leave --rate "
            "out."
        )
    entries, frames, skips = [], [], []
    for entry in records.entries:
        try:
            if entry.audio is None:
                raise InputError("The record has no audio. Name its sound or video file there.")
            path = folder / Path(entry.audio).expanduser()
            # From here on, a change to the file stops the run.
            content_digest(path.resolve())
            sound = read_sound(path, plan.sampling_rate)
        except InputError as error:
            skips.append(Skip(entry.sample, "no_sound", entry.place, str(error)))
        else:
            entries.append(replace(entry, audio=str(path.resolve()), content=object_digest(sound)))
            frames.append(plan.frames(len(sound)))
    if 2 * len(skips) > len(records):
        raise InputError(
            f"{records.source}: {len(skips):,} of the {len(records):,} records have no recording "
            f"that can be read. The first, {skips[0].place}: {skips[0].detail}"
        )
    return replace(without(records, skips), entries=tuple(entries)), frames


class SpeechEncoder:
    def __init__(self, plan: SpeechPlan, device: str) -> None:
        self._plan, self._extractor = plan, plan.network.processor()
        self._states = HiddenStates(plan.network, plan.layers, device, None)
        self.device = self._states.device

    def embed(self, recordings: Sequence[str]) -> Float32s:
        """The recordings' rows one below the other, with the layers side by side."""
        plan, rows = self._plan, []
        for path in recordings:
            sound = read_sound(Path(path), plan.sampling_rate)
            # One at a time, since padding would change what the first layer normalises by.
            for start, first, last in windows(plan.frames(len(sound)), plan.window):
                heard = sound[start * plan.hop : (start + plan.window) * plan.hop + plan.reach - 1]
                made = self._extractor(heard, sampling_rate=plan.sampling_rate, return_tensors="pt")
                states = self._states(input_values=made["input_values"])[0]
                rows.append(states[first - start : last - start])
        return self._states.require_finite(np.concatenate(rows))
