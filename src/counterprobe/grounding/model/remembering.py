"""Skipping a library's repeated work on one image, without knowing how it does that work."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from functools import wraps
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from PIL import Image
from transformers.modeling_outputs import BaseModelOutput

from counterprobe.models.overriding import overriding


@contextmanager
def remembering(owner: Any, method: str, calls: list[Any], most: int) -> Iterator[None]:
    """Answer a repeat of one of the last few `calls` to `method` from memory.

    A call that has tensors is known by them alone, since `generate` spells the rest differently.
    """
    if not hasattr(owner, method):
        yield
        return
    original = getattr(owner, method)

    # `generate` reads the signature to tell which inputs are the image's.
    @wraps(original)
    def remembered(*args: Any, **kwargs: Any) -> Any:
        tensors = [value for value in (*args, *kwargs.values()) if torch.is_tensor(value)]
        given = sorted(tensors, key=lambda tensor: tensor.shape) or (args, kwargs)
        known = (i for i in reversed(range(len(calls))) if same(calls[i][0], given))
        if (index := next(known, None)) is None:
            del calls[: len(calls) - most + 1 if len(calls) >= most else 0]
            calls.append((given, original(*args, **kwargs)))
        else:
            calls.append(calls.pop(index))
        # Callers pop entries from what they get.
        return copy.copy(calls[-1][1])

    with overriding(owner, method, remembered):
        yield


@contextmanager
def remembering_tiles(encoder: Any, calls: list[Any], images: int) -> Iterator[None]:
    """SmolVLM encodes each tile alone. Grey's are all alike, and so are a reordered clip's."""

    def encode(**given: Any) -> tuple[torch.Tensor]:
        return (whole(**given).last_hidden_state,)

    def by_tile(pixel_values: torch.Tensor, patch_attention_mask: torch.Tensor, **_: Any) -> Any:
        tiles = zip(pixel_values.split(1), patch_attention_mask.split(1), strict=True)
        with remembering(memory, "encode", calls, images * len(pixel_values)):
            parts = [memory.encode(pixel_values=p, patch_attention_mask=mask) for p, mask in tiles]
        return BaseModelOutput(torch.cat([part for (part,) in parts]))

    if encoder is None:
        yield
        return
    whole, memory = encoder.forward, SimpleNamespace(encode=encode)
    with overriding(encoder, "forward", by_tile):
        yield


def same(first: Any, second: Any) -> bool:
    if type(first) is not type(second):
        return False
    if isinstance(first, torch.Tensor):
        return first is second or torch.equal(first, second)
    if isinstance(first, dict):
        return same(list(first.items()), list(second.items()))
    if isinstance(first, list | tuple):
        return len(first) == len(second) and all(map(same, first, second))
    # Comparing two photographs takes longer than preparing one again.
    is_large = isinstance(first, np.ndarray | Image.Image)
    return first is second or (not is_large and bool(first == second))
