"""Weights that have learnt nothing."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from counterprobe.stats import random_stream


@contextmanager
def seeded_torch(seed: int, *identity: str | int) -> Iterator[None]:
    """Initialisers and dropout know only torch's global generator, so borrow it and put it back."""
    with torch.random.fork_rng(devices=range(torch.cuda.device_count())):
        torch.manual_seed(int(random_stream(seed, *identity).integers(1 << 62)))
        yield


def with_fresh_weights(predictor: object, seed: int) -> nn.Module | None:
    """A copy with every parameter drawn anew, if the predictor is a module that has any."""
    if not isinstance(predictor, nn.Module) or next(predictor.parameters(), None) is None:
        return None
    device = next(predictor.parameters()).device
    # Drawn on the CPU, so that the device makes no difference.
    fresh = copy.deepcopy(predictor).cpu()
    with seeded_torch(seed, "untrained"), torch.no_grad():
        for module in fresh.modules():
            for parameter in module.parameters(recurse=False):
                # Stands where a module has no initialiser, or one that skips this parameter.
                parameter.normal_(0, float(parameter.float().square().mean().sqrt()))
            if callable(reset := getattr(module, "reset_parameters", None)):
                reset()
    return fresh.to(device)
