"""One embedding per letter from any transformers encoder."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from counterprobe.arrays import Float32s, Integers
from counterprobe.codes.data.sequences import Sequences, as_sequences
from counterprobe.codes.model.network import (
    HiddenStates,
    Network,
    TooLargeError,
    find_network,
    windows,
)
from counterprobe.codes.model.spelling import Spelling, choose_spelling, tokenise
from counterprobe.codes.settings import AlphabetName, BatchTokens, Layers
from counterprobe.errors import InputError
from counterprobe.models.overriding import own_precision
from counterprobe.options import Device, checked


@dataclass(frozen=True)
class EncoderPlan:
    """An encoder that has been checked against the sequences."""

    network: Network
    spelling: Spelling
    layers: tuple[int, ...]
    window: int

    def start(self, device: str, batch_tokens: int, untrained_seed: int | None) -> "Encoder":
        return Encoder(self, device, batch_tokens, untrained_seed)


def plan_encoder(
    model: Any,
    sequences: Sequences,
    *,
    layer: int | Sequence[int] | str,
    window: int | None,
    check_alphabet: bool,
    processor: Any = None,
) -> EncoderPlan:
    network = find_network(model, processor)
    if network.hears or not sequences.has_letters:
        raise InputError(
            f"{network.name} needs {'recordings' if network.hears else 'sequences'} here. For "
            "speech, run Codes on records that have audio and labels, and no sequence."
        )
    tokenizer = network.processor()
    spelling = choose_spelling(
        tokenizer, network.name, sequences.texts, sequences.alphabet, check_alphabet=check_alphabet
    )
    # RoBERTa and ESM number their positions from 2.
    positions = getattr(network.config, "max_position_embeddings", None) or math.inf
    room = min(tokenizer.model_max_length, positions - 2) - tokenizer.num_special_tokens_to_add()
    return EncoderPlan(
        network, spelling, network.layers(layer), network.window(window, room, "letters")
    )


class Encoder:
    """A loaded encoder. With `untrained_seed` it has fresh random weights instead of its own."""

    def __init__(
        self, plan: EncoderPlan, device: str, batch_tokens: int, untrained_seed: int | None = None
    ) -> None:
        self._plan, self._batch_tokens = plan, batch_tokens
        self._tokenizer = plan.network.processor()
        self._states = HiddenStates(plan.network, plan.layers, device, untrained_seed)
        self.device = self._states.device

    def embed(self, texts: Sequence[str]) -> Float32s:
        """The sequences' rows one below the other, with the layers side by side."""
        size, pieces = self._plan.window, []
        for text in texts:
            for start, first, last in windows(len(text), size):
                ids, token = tokenise(
                    self._tokenizer, self._plan.spelling, text[start : start + size]
                )
                if (token < 0).any():
                    raise InputError(
                        f"The tokenizer of {self._plan.network.name} loses letters of the sequence "
                        f"that starts {text[:30]}. Remove it, or use --embeddings."
                    )
                pieces.append((ids, token[first - start : last - start]))
        # Neighbours in length waste least on padding.
        waiting = sorted(range(len(pieces)), key=lambda index: -len(pieces[index][0]))
        rows: dict[int, Float32s] = {}
        while waiting:
            batch = waiting[: max(1, self._batch_tokens // len(pieces[waiting[0]][0]))]
            try:
                found = self._forward([pieces[index] for index in batch])
            except TooLargeError:
                if len(batch) == 1:
                    raise
                self._batch_tokens //= 2
                continue
            rows.update(zip(batch, found, strict=True))
            del waiting[: len(batch)]
        return self._states.require_finite(np.concatenate([rows[n] for n in range(len(pieces))]))

    def _forward(self, pieces: Sequence[tuple[list[int], Integers]]) -> list[Float32s]:
        lengths = torch.tensor([len(ids) for ids, _ in pieces])
        ids = torch.nn.utils.rnn.pad_sequence(
            [torch.tensor(ids) for ids, _ in pieces],
            batch_first=True,
            padding_value=self._tokenizer.pad_token_id or 0,
        )
        mask = (torch.arange(ids.shape[1]) < lengths[:, None]).long()
        states = self._states(input_ids=ids, attention_mask=mask)
        return [state[token] for state, (_, token) in zip(states, pieces, strict=True)]


@checked
@own_precision()
def embed(
    sequences: Any,
    encoder: Any,
    *,
    processor: Any = None,
    alphabet: AlphabetName = "auto",
    layer: Layers = -1,
    window: int | None = None,
    check_alphabet: bool = True,
    batch_tokens: BatchTokens = 4096,
    device: Device = "auto",
) -> Float32s:
    """One row per letter, sequence after sequence, from a transformers encoder.

    The arguments are those of `Codes`. With a list of layers the result is layers × rows × width,
    in the list's order. It is held in memory; a run keeps it on disk.
    """
    found = as_sequences(sequences, alphabet)
    plan = plan_encoder(
        encoder,
        found,
        layer=layer,
        window=window,
        check_alphabet=check_alphabet,
        processor=processor,
    )
    x = Encoder(plan, device, batch_tokens).embed(found.texts)
    if isinstance(layer, int):
        return x
    named = plan.layers if isinstance(layer, str) else [plan.network.layers([n])[0] for n in layer]
    stacked = x.reshape(len(x), len(plan.layers), -1)
    return np.stack([stacked[:, plan.layers.index(number)] for number in named])
