"""A transformers network by name, already loaded or untrained, and its hidden states."""

import copy
import importlib
import importlib.util
import itertools
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from counterprobe.arrays import Float32s
from counterprobe.errors import InputError, RunError
from counterprobe.inputs.digests import object_digest
from counterprobe.models.devices import is_out_of_memory, resolve_device
from counterprobe.models.hub import ModelSource, locate_model
from counterprobe.models.loading import borrowing, lean_loading, require_eval_mode, unwrapped
from counterprobe.models.pretrained import load_model, load_processor

_DEFAULT_WINDOW = 1022
_SHORTEST_WINDOW = 8


@dataclass(frozen=True, eq=False)
class Network:
    """An encoder whose config has been read. Unless it came loaded, its weights have not."""

    source: ModelSource
    config: Any
    loaded: Any = None
    given_processor: Any = None

    @property
    def name(self) -> str:
        return self.source.name

    @property
    def hears(self) -> bool:
        """Whether it takes a waveform through convolutions, as wav2vec 2.0 and its kin do."""
        return hasattr(self.config, "conv_stride") and hasattr(self.config, "conv_kernel")

    @property
    def identity(self) -> str:
        return self.source.identity if self.loaded is None else object_digest(self.loaded)

    def processor(self) -> Any:
        """Its tokenizer, or the feature extractor of one that `hears`."""
        auto = "AutoFeatureExtractor" if self.hears else "AutoTokenizer"
        remedy = f"Give processor={auto}.from_pretrained(...) as well."
        if (given := self.given_processor) is not None:
            given = getattr(given, "feature_extractor" if self.hears else "tokenizer", given)
            if not hasattr(given, "sampling_rate" if self.hears else "get_vocab"):
                raise InputError(f"processor is a {type(given).__name__}. {remedy}")
            return given
        if self.loaded is not None:
            raise InputError(f"A loaded encoder needs its processor. {remedy}")
        return load_processor(_known(self.source), auto)

    def layers(self, wanted: int | Sequence[int] | str) -> tuple[int, ...]:
        """One layer as it was named, or several in order and counted from the input."""
        depth = getattr(self.config, "num_hidden_layers", None)
        if depth is None and not isinstance(wanted, int):
            raise InputError(f"{self.name} does not say how many layers it has. Name only one.")
        if isinstance(wanted, str):
            return tuple(range(depth + 1))  # type: ignore[operator]
        for layer in [wanted] if isinstance(wanted, int) else wanted:
            if depth is not None and not -depth - 1 <= layer <= depth:
                raise InputError(
                    f"layer must be from 0 (the input embeddings) to {depth} for {self.name}, or "
                    f"negative to count from the end, not {layer}."
                )
        if isinstance(wanted, int):
            return (wanted,)
        if not wanted:
            raise InputError("layer is empty. Name one or more.")
        return tuple(sorted({layer % (depth + 1) for layer in wanted}))  # type: ignore[operator]

    def window(self, wanted: int | None, room: float, unit: str) -> int:
        if wanted is not None and not _SHORTEST_WINDOW <= wanted <= room:
            raise InputError(
                f"window must be from {_SHORTEST_WINDOW} to {room} {unit} for {self.name}, not "
                f"{wanted}."
            )
        return int(wanted or min(room, _DEFAULT_WINDOW))


def find_network(model: Any, processor: Any = None) -> Network:
    if isinstance(model, str | Path):
        if processor is not None:
            raise InputError("processor goes with a loaded encoder. Leave it out.")
        source = locate_model(model)
        if source.adapter:
            raise InputError(
                f"{source.name} holds a PEFT adapter. Load it with peft, and give that model as "
                "the encoder in Python, or merge it with merge_and_unload and save it."
            )
        return Network(source, load_processor(_known(source), "AutoConfig"))
    whole = unwrapped(model)
    if not isinstance(whole, transformers.PreTrainedModel):
        raise InputError(
            f"encoder is a {type(model).__name__}. Give a Hub name, a folder, or a model from "
            "transformers. For any other network, give its output as embeddings."
        )
    require_eval_mode(whole, "encoder")
    halved = getattr(whole.config, "is_encoder_decoder", False)
    body = whole.get_encoder() if halved else whole.base_model
    source = ModelSource(whole.name_or_path or type(whole).__name__, "", {}, True)
    return Network(source, whole.config, body, processor)


class TooLargeError(RunError):
    """The pass ran out of memory. A caller with a batch may try a smaller one."""


class HiddenStates:
    """A network, ready to run. With `untrained_seed` it has fresh random weights."""

    def __init__(
        self, network: Network, layers: Sequence[int], device: str, untrained_seed: int | None
    ) -> None:
        self._name, self._layers, loaded = network.name, layers, network.loaded
        self._borrowed = loaded is not None and untrained_seed is None
        self.device = resolve_device(device) if loaded is None else loaded.device
        self._model = loaded if self._borrowed else _load(network, untrained_seed).to(self.device)

    def __call__(self, **inputs: torch.Tensor) -> Float32s:
        """Batch × positions × the layers side by side, from one pass."""
        model, only_output = self._model, tuple(self._layers) == (-1,)
        placed = {
            name: value.to(self.device, model.dtype if value.is_floating_point() else None)
            for name, value in inputs.items()
        }
        try:
            # Inference mode would leave its tensors in a borrowed model's caches.
            with borrowing(model) if self._borrowed else nullcontext(), torch.no_grad():
                output = model(**placed, output_hidden_states=not only_output, return_dict=True)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            raise TooLargeError(
                f"One window does not fit in the memory of {self.device}. Use a smaller --window "
                "or another device."
            ) from None
        states = (
            [output.last_hidden_state]
            if only_output
            else [output.hidden_states[n] for n in self._layers]
        )
        if len({state.shape for state in states}) > 1:
            raise InputError(f"The layers of {self._name} differ in shape. Make a run for each.")
        return torch.cat(states, dim=-1).float().cpu().numpy()

    def require_finite(self, x: Float32s) -> Float32s:
        if not np.isfinite(x).all():
            raise InputError(
                f"{self._name} gives embeddings that are not finite. Check its weights, and run "
                "it in float32."
            )
        return x


def windows(length: int, size: int) -> list[tuple[int, int, int]]:
    """Windows that overlap by half: each one's start, and the stretch in which it is central."""
    if length <= size:
        return [(0, 0, length)]
    starts = [*range(0, length - size, size // 2), length - size]
    cuts = [0, *((left + right + size) // 2 for left, right in itertools.pairwise(starts)), length]
    return [(start, *kept) for start, kept in zip(starts, itertools.pairwise(cuts), strict=True)]


def _load(network: Network, untrained_seed: int | None) -> Any:
    config, loaded = copy.deepcopy(network.config), network.loaded
    source = _known(network.source) if loaded is None else network.source
    # ProtT5 and Ankh are the encoder halves of T5 models.
    halved = getattr(config, "is_encoder_decoder", False)
    auto = transformers.AutoModelForTextEncoding if halved else transformers.AutoModel
    with torch.random.fork_rng(devices=[]), lean_loading():
        if untrained_seed is None:
            return load_model(source, auto)
        torch.default_generator.manual_seed(untrained_seed)
        if loaded is not None and not halved:
            return type(loaded)._from_config(config, dtype=torch.float32).eval()
        return auto.from_config(config, dtype=torch.float32, trust_remote_code=False).eval()


def _known(source: ModelSource) -> ModelSource:
    """The source, once transformers knows its type."""
    kind = source.config.get("model_type")
    if kind not in transformers.CONFIG_MAPPING and importlib.util.find_spec("multimolecule"):
        # Importing it registers its RNA and DNA encoders with transformers.
        importlib.import_module("multimolecule")
    if kind not in transformers.CONFIG_MAPPING:
        raise InputError(
            f"transformers does not know the model type {kind!r} of {source.name}. For RNA "
            "encoders such as ERNIE-RNA and RNA-FM, run `pip install multimolecule`. For a model "
            "that brings its own code, save its embeddings and use --embeddings."
        )
    return source
