"""Reading a checkpoint with transformers, and borrowing a model that is already loaded."""

import pickle
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from traceback import walk_tb
from typing import Any

import torch
from safetensors import safe_open
from transformers import modeling_utils
from transformers.integrations import peft as peft_integration
from transformers.models.auto import auto_factory
from transformers.utils import logging

from counterprobe.errors import InputError
from counterprobe.models.devices import is_out_of_memory
from counterprobe.models.hub import ModelSource, loading_model, without_hub_kernels
from counterprobe.models.overriding import overriding

# These take a part out of the base weights, by a random draw or from data, which is not saved.
_UNREPEATABLE = ("pissa_niter", "corda", "lora_ga")


@contextmanager
def lean_loading() -> Iterator[None]:
    """Load without log noise, and without holding the whole file in memory beside the weights."""
    level, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    # Missing weights become an error, so transformers' table of them would only bury it.
    logging.set_verbosity_error()
    if not sys.stderr.isatty():
        logging.disable_progress_bar()
    try:
        with (
            overriding(modeling_utils, "safe_open", _read_instead_of_mapping),
            without_hub_kernels(),
        ):
            yield
    except RuntimeError as error:
        # transformers keeps the errors of converting weights in a report, and raises another.
        reports = (frame.f_locals.get("loading_info") for frame, _ in walk_tb(error.__traceback__))
        for report in reports:
            for cause in getattr(report, "conversion_errors", {}).values():
                if "MemoryError" in cause or is_out_of_memory(RuntimeError(cause)):
                    raise MemoryError(cause) from error
        raise
    finally:
        logging.set_verbosity(level)
        if had_bars:
            logging.enable_progress_bar()


@contextmanager
def ignoring_adapters() -> Iterator[None]:
    """transformers loads an adapter that it finds, and then reports no missing base weights."""
    none_found = "find_adapter_config_file", lambda *_, **__: None
    with overriding(peft_integration, *none_found), overriding(auto_factory, *none_found):
        yield


def add_adapter(network: Any, source: ModelSource) -> None:
    """Put the PEFT adapter of `source` into `network`, and refuse one that does not fit."""
    from peft import PeftConfig, load_peft_weights

    version: dict[str, Any] = {} if source.local else {"revision": source.revision}
    with loading_model(source.name), lean_loading():
        if source.local and not any(Path(source.name).glob("adapter_model.*")):
            raise InputError(f"{source.name} has no adapter_model.safetensors. Save it again.")
        try:
            config = PeftConfig.from_pretrained(source.name, **version)
            stored = load_peft_weights(source.name, "cpu", **version)
        except (KeyError, TypeError, EOFError, pickle.UnpicklingError) as error:
            raise InputError(
                f"peft cannot read the adapter in {source.name} ({error!r:.200}). Save it again, "
                "or upgrade peft if a later version made it."
            ) from None
        require_weight_adapter(source.name, config)
        if (start := str(getattr(config, "init_lora_weights", ""))).startswith(_UNREPEATABLE):
            raise InputError(
                f"The adapter in {source.name} was trained from {start!r}, which changed its base "
                "model in a way that cannot be repeated. Where it was trained, merge it with "
                "peft, or save it with path_initial_model_for_weight_conversion."
            )
        # transformers renames LoRA's matrices to where peft keeps them, but not DoRA's vector.
        weights = {
            re.sub(r"(lora_magnitude_vector)$", r"\1.weight", name): weight
            for name, weight in stored.items()
        }
        try:
            report = network.load_adapter(
                peft_config=config, adapter_state_dict=weights, ignore_mismatched_sizes=True
            )
            faults = {
                "have another shape": [name for name, *_ in report.mismatched_keys],
                "belong to no layer": report.unexpected_keys,
                "are missing": report.missing_keys,
            }
            fault = next(
                (f"{len(n)} of its weights {w}, such as {min(n)}" for w, n in faults.items() if n),
                None,
            )
        # peft's way of saying that the layers which the adapter names are not there.
        except ValueError as error:
            fault = str(error).partition(". ")[0][:300]
    if fault:
        raise InputError(
            f"The adapter in {source.name} does not fit {(source.base or source).name}: {fault}. "
            "Give the model that it was trained on as --base-model, or merge the adapter with "
            "peft and give the result as --model."
        )


def adapter_kinds(network: Any) -> list[str]:
    """The PEFT methods that are in force. A loaded model may hold others, switched off."""
    layers = (m for m in network.modules() if getattr(m, "disable_adapters", None) is False)
    active = {name for layer in layers for name in layer.active_adapters}
    configs = getattr(network, "peft_config", {})
    return sorted({config.peft_type.value for name, config in configs.items() if name in active})


def unwrapped(model: Any) -> Any:
    """The transformers model inside any wrappers. PEFT puts its adapters into that model."""
    while isinstance(model, torch.nn.Module):
        if isinstance(model, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
            model = model.module
        elif "_orig_mod" in model._modules:
            model = model._orig_mod
        elif hasattr(model, "get_base_model"):
            peft: Any = model
            require_weight_adapter(type(model).__name__, peft.active_peft_config)
            model = peft.get_base_model()
        else:
            break
    return model


def require_weight_adapter(name: str, config: Any) -> None:
    """Most PEFT methods change weights. The others act in a wrapper that probes go around."""
    if config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None):
        raise InputError(
            f"{name} has an adapter that adds prompt tokens or acts on only some tokens, so masks "
            "cannot be placed. Use an adapter that changes weights, such as a plain LoRA."
        )


def loaded_source(model: Any) -> ModelSource:
    """The name and config of a model that is already loaded, if it is fit to be probed."""
    network = unwrapped(model)
    if not isinstance(network, torch.nn.Module) or not hasattr(network, "get_decoder"):
        raise InputError(
            f"model is a {type(model).__name__}. Give a Hub name, a folder, or a model from "
            "transformers' from_pretrained."
        )
    loaded: Any = network
    if loaded.get_output_embeddings() is None:
        raise InputError(
            f"{type(network).__name__} has no output head, so it gives no answer. Load it with "
            "AutoModelForImageTextToText.from_pretrained."
        )
    require_eval_mode(network, "model")
    return ModelSource(
        loaded.name_or_path or type(network).__name__, "", loaded.config.to_dict(), True
    )


def require_eval_mode(network: torch.nn.Module, name: str) -> None:
    # Wrapping a model adds modules in train mode, most of which compute the same in both modes.
    training = (module for module in network.modules() if module.training)
    if network.training or any(map(_drops_out, training)):
        raise InputError(
            f"The {name} is in train mode, where dropout would make its results random. Call "
            "model.eval() first."
        )


def _drops_out(module: torch.nn.Module) -> bool:
    """transformers' attention has no module for its dropout, only a rate."""
    rates = (v for name, v in vars(module).items() if name == "p" or name.endswith("dropout"))
    return any(isinstance(rate, int | float) and rate > 0 for rate in rates)


@contextmanager
def borrowing(model: torch.nn.Module) -> Iterator[None]:
    """Run a user's model uncompiled and in its own dtype, then put its hooks and attributes back.

    A forward pass is enough to change them: transformers adds hooks that report hidden states,
    and Qwen keeps the last image's positions.
    """
    saved = [(vars(module), dict(vars(module))) for module in model.modules()]
    tables = [(t, dict(t)) for own, _ in saved for t in own.values() if isinstance(t, dict)]
    try:
        for own, _ in saved:
            # Training in mixed precision leaves accelerate's autocast around `forward`.
            if "_original_forward" in own:
                own["forward"] = own["_original_forward"]
        with torch.compiler.set_stance("force_eager"):
            yield
    finally:
        for table, entries in saved + tables:
            table.clear()
            table.update(entries)


def _read_instead_of_mapping(*args: Any, **options: Any) -> Any:
    # A mapped file stays resident until its last tensor is converted; there is no option for it.
    return safe_open(*args, **options | {"backend": "pread"})
