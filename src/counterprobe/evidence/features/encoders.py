"""Words, sound and frames to rows of features."""

from collections.abc import Iterator
from itertools import islice, pairwise

import numpy as np
import torch
import transformers
from PIL.Image import Image
from transformers import audio_utils

from counterprobe.arrays import Floats
from counterprobe.errors import InputError
from counterprobe.evidence.data.transcript import word_ranges
from counterprobe.evidence.features.settings import SOUND_RATE
from counterprobe.models.hub import ModelSource
from counterprobe.models.pretrained import load_model, load_processor, most_tokens, quietly

# Attention's cost grows with the square of the length, and these models learnt on short clips.
_SAMPLES_AT_ONCE = 20 * SOUND_RATE
_FRAMES_AT_ONCE = 8
MEL_BANDS, MEL_HOP, _MEL_WINDOW = 80, 160, 400


class TextEncoder:
    """BERT (Devlin et al. 2019) or its like. A word's row is the mean of its tokens' last layer."""

    def __init__(self, source: ModelSource, device: torch.device) -> None:
        model = load_model(source, transformers.AutoModel)
        self.model = (model.get_encoder() if model.config.is_encoder_decoder else model).to(device)
        self._tokenizer = load_processor(source, "AutoTokenizer")
        self.most_tokens = most_tokens(source, self._tokenizer)

    @torch.inference_mode()
    def __call__(self, text: str) -> tuple[Floats, int]:
        """Words × features, and into how many pieces the model's limit cut the text."""
        with quietly():
            pieces = self._tokenizer(
                text,
                truncation=True,
                max_length=self.most_tokens,
                return_overflowing_tokens=True,
                return_offsets_mapping=True,
                split_special_tokens=True,
            )
        ranges, states, offsets = word_ranges(text), [], np.concatenate(pieces["offset_mapping"])
        for ids in pieces["input_ids"]:
            given = torch.tensor([ids], device=self.model.device)
            states.append(self.model(input_ids=given).last_hidden_state[0].cpu().numpy())
        # Special tokens stand for no character, and a token may start with the space before it.
        word = np.searchsorted(ranges[:, 1], offsets[:, 1] - 1, side="right")
        used = (offsets[:, 1] > offsets[:, 0]) & (word < len(ranges))
        rows = np.zeros((len(ranges), states[0].shape[1]), np.float32)
        np.add.at(rows, word[used], np.concatenate(states)[used])
        counts = np.bincount(word[used], minlength=len(ranges)).astype(np.float32)
        # A word that the tokenizer drops, such as a stray control character, has a missing row.
        return rows / np.where(counts, counts, np.float32("nan"))[:, None], len(states)


class SoundEncoder:
    """The last layer of wav2vec 2.0 (Baevski et al. 2020), or of HuBERT, WavLM and their like."""

    def __init__(self, source: ModelSource, device: torch.device) -> None:
        self.model = load_model(source, transformers.AutoModel).to(device)
        self._extractor = load_processor(source, "AutoFeatureExtractor")
        if self._extractor.sampling_rate != SOUND_RATE:
            raise InputError(f"{source.name} does not take sound at 16 kHz. Choose one that does.")
        strides, kernels = source.config["conv_stride"], source.config["conv_kernel"]
        steps = np.cumprod([1, *strides])
        self._hop, self._field = int(steps[-1]), int(1 + (np.array(kernels) - 1) @ steps[:-1])

    @torch.inference_mode()
    def __call__(self, sound: Floats) -> tuple[Floats, Floats]:
        """Rows × features, and each row's start and end."""
        sound = np.pad(sound, (0, max(self._field - len(sound), 0)))
        count = (len(sound) - self._field) // self._hop + 1
        cuts = np.linspace(0, count, 2 + len(sound) // _SAMPLES_AT_ONCE).astype(int)
        states = []
        for first, end in pairwise(cuts):
            # The last piece keeps the few samples that fill no row.
            stop = None if end == count else (end - 1) * self._hop + self._field
            given = self._extractor(
                sound[first * self._hop : stop], sampling_rate=SOUND_RATE, return_tensors="pt"
            )
            output = self.model(given.input_values.to(self.model.device))
            states.append(output.last_hidden_state[0].cpu().numpy())
        return np.concatenate(states), _row_times(count, self._hop, self._field)


def log_mel(sound: Floats) -> tuple[Floats, Floats]:
    """The log power in 80 mel bands, of 25 ms every 10 ms; and each row's start and end."""
    sound = np.pad(sound, (0, max(_MEL_WINDOW - len(sound), 0)))
    bands = audio_utils.mel_filter_bank(
        _MEL_WINDOW // 2 + 1, MEL_BANDS, 0, SOUND_RATE / 2, SOUND_RATE, "slaney", "slaney"
    )
    frames = np.lib.stride_tricks.sliding_window_view(sound, _MEL_WINDOW)[::MEL_HOP]
    window = np.hanning(_MEL_WINDOW + 1)[:-1]
    pieces = np.array_split(frames, 1 + len(sound) // _SAMPLES_AT_ONCE)
    power = np.concatenate([np.abs(np.fft.rfft(piece * window)) ** 2 @ bands for piece in pieces])
    rows = np.log(np.maximum(power, 1e-10)).astype(np.float32)
    return rows, _row_times(len(rows), MEL_HOP, _MEL_WINDOW)


def _row_times(count: int, hop: int, field: int) -> Floats:
    """A row stands for one hop, in the middle of the samples that it was made from."""
    return ((np.arange(count)[:, None] + np.arange(2)) * hop + (field - hop) / 2) / SOUND_RATE


class FrameEncoder:
    """DINOv2 (Oquab et al. 2024) or any image encoder. A row is a frame's pooled output."""

    def __init__(self, source: ModelSource, device: torch.device) -> None:
        model = load_model(source, transformers.AutoModel)
        # CLIP and SigLIP have a text tower too.
        self.model, self._device = getattr(model, "vision_model", model).to(device), device
        self._processor = load_processor(source, "AutoImageProcessor")

    @torch.inference_mode()
    def __call__(self, frames: Iterator[tuple[Image, float, float]]) -> tuple[Floats, Floats]:
        """Rows × features, and each row's start and end. Few frames are in memory at once."""
        rows, times = [], []
        while batch := list(islice(frames, _FRAMES_AT_ONCE)):
            pixels = self._processor(images=[image for image, *_ in batch], return_tensors="pt")
            output = self.model(pixel_values=pixels["pixel_values"].to(self._device))
            pooled = output.get("pooler_output")
            pooled = output.last_hidden_state[:, 0] if pooled is None else pooled.flatten(1)
            rows.append(pooled.cpu().numpy())
            times += [span for _, *span in batch]
        return np.concatenate(rows or [np.empty((0, 0), np.float32)]), np.reshape(times, (-1, 2))
