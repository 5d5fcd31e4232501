"""How far rounding alone moves a half-precision model's states."""

from functools import partial
from typing import Any

import numpy as np
import torch

from counterprobe.arrays import Floats
from counterprobe.grounding.method.measures import cosine_distance
from counterprobe.grounding.model.engine.passes import Arguments, Pass, token_features
from counterprobe.grounding.model.engine.plain import PlainEngine
from counterprobe.grounding.model.prompt import Prompt
from counterprobe.grounding.model.vision_language import VisionLanguageModel
from counterprobe.stats import random_stream

_DRAWS = 2


def rounding_noise(model: VisionLanguageModel, prompt: Prompt) -> Floats:
    """By layer, the distance between two passes whose embeddings differ only in the last digit.

    Any mask makes later sums round differently, which adds about this much to its distance. Two
    engines cannot show it, because they round alike for as long as their inputs are equal.
    """
    engine, one = PlainEngine(model), Pass(prompt, states=True)
    clean, distances = engine.read([one])[0].states, []
    for draw in range(_DRAWS):
        hook = partial(_nudge, model, random_stream(0, "rounding noise", draw))
        with model.decoder.register_forward_pre_hook(hook, with_kwargs=True):
            distances.append(cosine_distance(clean, engine.read([one])[0].states))
    return np.mean(distances, axis=0)


def _nudge(
    model: VisionLanguageModel, rng: np.random.Generator, _: Any, args: Any, arguments: Arguments
) -> tuple[Any, Arguments]:
    given = token_features(model, arguments)[:1]
    steps = rng.integers(-1, 2, given.shape, dtype=np.int16)
    # As under a mask, the token that is read keeps its own embedding.
    steps[:, -1] = 0
    rounded = given.to(getattr(torch, model.precision))
    bits = rounded.view(torch.int16) + torch.from_numpy(steps).to(given.device)
    nudged = torch.where(rounded == 0, given, given - rounded + bits.view(rounded.dtype))
    return args, arguments | {"input_ids": None, "inputs_embeds": nudged}
