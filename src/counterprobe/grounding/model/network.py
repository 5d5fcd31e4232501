"""Loading a family's network, or checking a user's own, and measuring how it rounds."""

from typing import Any

import torch

from counterprobe.errors import InputError, RunError
from counterprobe.grounding.method.measures import NOISE_FLOOR
from counterprobe.grounding.model.families import family_for
from counterprobe.grounding.model.families.base import Family
from counterprobe.grounding.settings import ModelSettings
from counterprobe.models.devices import is_out_of_memory, memory_of, resolve_device
from counterprobe.models.hub import (
    ModelSource,
    loading_model,
    require_all_weights,
    without_hub_kernels,
)
from counterprobe.models.loading import borrowing, lean_loading, loaded_source, unwrapped
from counterprobe.models.overriding import own_precision

# Past these shares of a state's size, its noise is that of the type.
_ROUGHNESS = {"bfloat16": 1.5e-3, "float16": 1e-4}


def family_of(model: Any, settings: ModelSettings, processor: Any) -> Family:
    if processor is not None and not all(
        hasattr(processor, part) for part in ("tokenizer", "image_processor")
    ):
        raise InputError(
            f"processor is a {type(processor).__name__}, which cannot prepare both text and "
            "images. Pass the result of AutoProcessor.from_pretrained(...)."
        )
    if isinstance(model, ModelSource):
        return family_for(model, settings)
    source = loaded_source(model)
    if processor is None:
        raise InputError(
            "A loaded model needs its processor. Add "
            f"processor=AutoProcessor.from_pretrained({source.name!r})."
        )
    _require_as_asked(unwrapped(model), settings)
    return family_for(source, settings)


def _require_as_asked(network: Any, settings: ModelSettings) -> None:
    """A loaded model is never moved or cast, so a setting that asks for that is refused."""
    dtype, device = dtype_of(network), device_of(network)
    if dtype not in NOISE_FLOOR:
        raise InputError(f"The model is in {dtype}. Cast it to one of {', '.join(NOISE_FLOOR)}.")
    asked = device if settings.device == "auto" else resolve_device(settings.device)
    contradicts = {
        "dtype": settings.dtype not in ("auto", dtype),
        "device": asked.type != device.type or asked.index not in (None, device.index or 0),
        "device_map": settings.device_map is not None,
        "base_model": settings.base_model is not None,
    }
    if name := next((name for name, wrong in contradicts.items() if wrong), None):
        raise InputError(
            f"A loaded model is used as it is, here in {dtype} on {device}, so "
            f"{name}={getattr(settings, name)!r} cannot apply. Leave it out, or load the model "
            "that way yourself."
        )


def load_network(family: Family) -> Any:
    source, settings = family.source, family.settings
    device = resolve_device(settings.device)
    dtype = _choose_dtype(settings.dtype, device, source)
    too_large = f"{source.name} does not fit on {device} in {dtype}"
    spread = "--device-map auto, " if device.type == "cuda" else ""
    smaller = "--dtype bfloat16, " if dtype == "float32" else ""
    remedy = f"use {spread}{smaller}a quantised checkpoint or a smaller model."
    try:
        with loading_model(source.name), lean_loading():
            size = family.weight_count() * getattr(torch, dtype).itemsize
            if (settings.device_map is None or device.type == "cpu") and size > memory_of(device):
                raise InputError(
                    f"{too_large}: its weights take {size / 1e9:.1f} GB, and this process may use "
                    f"{memory_of(device) / 1e9:.1f} GB. Give it more memory, or {remedy}"
                )
            placement = _placement(settings, device)
            # Left to itself, transformers downloads kernels for a GPU from the Hub and runs them.
            network, missing = family.load_network(
                dtype=getattr(torch, dtype), use_kernels=False, **placement
            )
        require_all_weights((source.base or source).name, missing)
        network = (network if placement else network.to(device)).eval()
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise RunError(f"{too_large}. Free some memory, or {remedy}") from None
    if settings.dtype not in ("auto", dtype_of(network)):
        raise InputError(
            f"{source.name} is quantised in a way that runs in {dtype_of(network)}, not in "
            f"{settings.dtype}. Leave out --dtype."
        )
    return network


def _placement(settings: ModelSettings, device: torch.device) -> dict[str, Any]:
    if settings.device_map is None:
        # Weights then go to the GPU one by one, and never lie in host memory all at once.
        return {"device_map": {"": device}} if device.type == "cuda" else {}
    if not isinstance(settings.device_map, str):
        return {"device_map": dict(settings.device_map)}
    if device.index is not None and torch.cuda.device_count() > 1:
        raise InputError(
            f"--device-map spreads the model over all visible GPUs, so --device {device} cannot "
            "apply. Leave out one of them, or choose GPUs with CUDA_VISIBLE_DEVICES."
        )
    return {"device_map": "cpu" if device.type == "cpu" else settings.device_map}


def dtype_of(network: Any) -> str:
    """That of the decoder's own weights: a quantised model's first parameter may have another."""
    return str(network.get_input_embeddings().weight.dtype).removeprefix("torch.")


def device_of(network: Any) -> torch.device:
    """Where inputs go. Weights that accelerate has offloaded are on no device until they run."""
    embed = network.get_input_embeddings()
    running = getattr(getattr(embed, "_hf_hook", None), "execution_device", None)
    return embed.weight.device if running is None else torch.device(running)


def _choose_dtype(asked: str, device: torch.device, source: ModelSource) -> str:
    if asked != "auto":
        return asked
    configs = (source.config, source.config.get("text_config") or {})
    stored = (config.get(key) for config in configs for key in ("dtype", "torch_dtype"))
    known = [name for name in stored if name in NOISE_FLOOR]
    # A quantised checkpoint keeps some of its weights in its own type, whatever is asked for.
    keeps = device.type != "cpu" or source.config.get("quantization_config")
    return known[0] if known and keeps else "float32"


def precision_of(network: Any, ids: torch.Tensor) -> str:
    """The type whose rounding the decoder shows on these tokens. Its weights' may be finer.

    Along four close points on a line a smooth function has no third difference, so what is left
    is noise (Moré and Wild 2011). It finds layers that compute in half precision, or quantise.
    """
    if (dtype := dtype_of(network)) != "float32":
        return dtype

    def along_a_line(_: Any, __: Any, embeddings: torch.Tensor) -> torch.Tensor:
        signs = torch.randn(embeddings.shape[1:], generator=torch.Generator().manual_seed(0)).sign()
        steps = torch.arange(4)[:, None, None] * signs * 2**-11
        return embeddings * (1 + steps.to(embeddings))

    device, embed = device_of(network), network.get_input_embeddings()
    # The tokens may be those of another model's processor, which is refused later.
    four_times = (ids % len(embed.weight)).to(device).repeat(4, 1)
    with torch.inference_mode(), borrowing(network), own_precision(), without_hub_kernels():
        embed.register_forward_hook(along_a_line)
        output = network.base_model(input_ids=four_times, use_cache=False)
    states = output.last_hidden_state.float().cpu()
    noise = states.diff(n=3, dim=0)[0].norm(dim=-1) / states[0].norm(dim=-1) / 20**0.5
    # The median, since a mixture of experts may send one token another way.
    return next((name for name, least in _ROUGHNESS.items() if noise.median() > least), dtype)
