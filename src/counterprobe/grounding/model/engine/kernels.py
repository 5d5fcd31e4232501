"""How both engines compute: attention under a mask, and products of the right precision."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch.backends.cpu import get_cpu_capability
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import sdpa_mask

from counterprobe.grounding.model.engine.passes import Arguments
from counterprobe.grounding.model.vision_language import VisionLanguageModel
from counterprobe.models.hub import without_hub_kernels
from counterprobe.models.overriding import overriding, own_precision

# cuDNN builds a plan for each new shape, and nearly every call here has one.
_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_HEAD_ROWS = 8192
_LARGE_WEIGHT = 1 << 18
_MANY_TOKENS = 256
# oneDNN keeps 0.6 MB for each shape that it meets, by default for 1,024. It reads these only once.
os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "32")
os.environ.setdefault("LRU_CACHE_CAPACITY", "32")


def attend(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    visible: torch.Tensor,
    options: Arguments,
) -> torch.Tensor:
    """As 1 × queries × heads × width. `visible` is queries × keys, perhaps for each head."""
    heads, shared, count = query.shape[1], key.shape[1], query.shape[2]
    if options.get("softcap") is None and options.get("s_aux") is None:
        # Heads that share their keys go as more queries of one head, so no key is copied.
        by_head = visible.expand(heads if visible.dim() == 3 else heads // shared, -1, -1)
        mask = by_head.reshape(1, -1, heads // shared * count, key.shape[2])
        grouped = query.reshape(1, shared, -1, query.shape[3])
        scale = options.get("scaling")
        output = scaled_dot_product_attention(grouped, key, value, mask, scale=scale)
    else:
        # No fused kernel of torch caps the scores, as Gemma 2 does, or has GPT-OSS's sinks.
        weights = attention_weights(query[0], key[0], visible, options).to(value.dtype)
        output = weights.reshape(shared, -1, key.shape[2]) @ value[0]
    return output.reshape(1, heads, count, -1).transpose(1, 2)


def attention_weights(
    queries: torch.Tensor, keys: torch.Tensor, visible: torch.Tensor, options: Arguments
) -> torch.Tensor:
    """Heads × queries × keys, in float32. Several heads of queries may share their keys."""
    grouped = queries.float().unflatten(0, (len(keys), -1))
    scale = options.get("scaling") or queries.shape[-1] ** -0.5
    scores = (scale * grouped @ keys.float().mT[:, None]).flatten(0, 1)
    if cap := options.get("softcap"):
        scores = cap * torch.tanh(scores / cap)
    scores = scores.masked_fill(~visible, -torch.inf)
    if (sinks := options.get("s_aux")) is not None:
        scores = torch.cat([scores, sinks.float()[:, None, None].expand(*scores.shape[:2], 1)], -1)
    # A token that sees nothing gets nothing, as in the fused kernels.
    return scores.softmax(dim=-1)[..., : keys.shape[1]].masked_fill(~visible, 0)


def attention_row(
    queries: torch.Tensor, keys: torch.Tensor, visible: torch.Tensor, index: int, options: Arguments
) -> torch.Tensor:
    """The attention of one of the queries, as heads × keys."""
    own = slice(index, index + 1)
    return attention_weights(queries[0, :, own], keys[0], visible[..., own, :], options)[:, 0]


def gated(output: torch.Tensor, blocked: torch.Tensor, gates: torch.Tensor) -> torch.Tensor:
    """The `output`, since gates are 0. A gate's gradient is its head's effect at going `blocked`.

    This is attribution patching (Syed et al. 2023).
    """
    return output + gates.to(output)[:, None] * (blocked - output).detach()


@contextmanager
def running(model: VisionLanguageModel, *, differentiated: bool) -> Iterator[None]:
    """Around every pass. A gradient is only ever taken of gates, never of weights."""
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(not differentiated))
        stack.enter_context(torch.no_grad())
        stack.enter_context(own_precision())
        stack.enter_context(without_hub_kernels())
        for weight in model.network.parameters() if differentiated else ():
            stack.callback(weight.requires_grad_, weight.requires_grad)
            weight.requires_grad_(False)
        yield


@contextmanager
def quick_products(model: VisionLanguageModel) -> Iterator[None]:
    """On a CPU with AVX-512, multiply by large float32 weights through oneDNN.

    PyTorch's default, MKL, leaves those instructions unused on AMD's CPUs. On Intel's it is the
    faster of the two for many tokens.
    """
    on_intel = hasattr(torch.cpu, "get_capabilities") and "Intel" in str(
        torch.cpu.get_capabilities().get("cpu_name")
    )

    def forward(layer: torch.nn.Linear, given: torch.Tensor) -> torch.Tensor:
        if given.requires_grad or (on_intel and given.numel() >= _MANY_TOKENS * layer.in_features):
            return torch.nn.functional.linear(given, layer.weight, layer.bias)
        # The public way, `to_mkldnn`, copies the input and the output.
        return torch.ops.mkldnn._linear_pointwise(given, layer.weight, layer.bias, "none", [], "")

    suits = hasattr(torch.ops.mkldnn, "_linear_pointwise") and get_cpu_capability() == "AVX512"
    with ExitStack() as stack:
        for layer in model.network.modules() if suits and model.dtype == "float32" else ():
            plain = type(layer) is torch.nn.Linear and "forward" not in vars(layer)
            if plain and layer.weight.is_cpu and layer.weight.numel() >= _LARGE_WEIGHT:
                stack.enter_context(overriding(layer, "forward", partial(forward, layer)))
        yield


@contextmanager
def float32_head(model: VisionLanguageModel) -> Iterator[None]:
    """Inside this the output head works in float32. In bfloat16, logits come in steps of 0.125."""

    def forward(linear: torch.nn.Linear, hidden: torch.Tensor) -> torch.Tensor:
        # In pieces, since the whole matrix in float32 can take gigabytes.
        pieces = [hidden.float() @ rows.float().T for rows in linear.weight.split(_HEAD_ROWS)]
        return torch.cat(pieces, dim=-1) + (0 if linear.bias is None else linear.bias.float())

    with ExitStack() as stack:
        # An adapter on the head wraps it, and has linear parts of its own.
        for part in model.network.get_output_embeddings().modules():
            if model.dtype != "float32" and type(part) is torch.nn.Linear:
                stack.enter_context(computing(part, partial(forward, part)))
        yield


def computing(module: Any, forward: Callable[..., Any]) -> Any:
    """Replace a module's `forward`. accelerate fetches the weights, then calls the other name."""
    return overriding(
        module, "_old_forward" if "_old_forward" in vars(module) else "forward", forward
    )


@contextmanager
def attending_with(decoder: Any, attend: Callable[..., Any], *, own_masks: bool) -> Iterator[None]:
    """Route the decoder's attention through `attend`. With `own_masks` it is given none."""
    name = "counterprobe_own_masks" if own_masks else "counterprobe"
    previous = decoder.config._attn_implementation
    token = _ATTEND.set(attend)
    decoder.config._attn_implementation = name
    try:
        with sdpa_kernel(_BACKENDS):
            yield
    finally:
        decoder.config._attn_implementation = previous
        _ATTEND.reset(token)


_ATTEND: ContextVar[Callable[..., Any]] = ContextVar("attend")


def _dispatch(*args: Any, **kwargs: Any) -> Any:
    return _ATTEND.get()(*args, **kwargs)


AttentionInterface.register("counterprobe", _dispatch)
AttentionMaskInterface.register("counterprobe", sdpa_mask)
# transformers builds no mask for an implementation that has no mask function.
AttentionInterface.register("counterprobe_own_masks", _dispatch)
