"""Distrusting a predictor: the faults that would give numbers that look right."""

import numpy as np

from counterprobe.arrays import Floats
from counterprobe.errors import InputError
from counterprobe.evidence.game import Game

# Of the outputs' size. Repeats differ only where a GPU sums in another order, while another batch
# size can change the kernel, which half precision makes visible.
_REPEAT_TOLERANCE = 1e-4
_BATCH_TOLERANCE = 3e-2


def vet(game: Game) -> Floats:
    """Refuse a predictor that cannot be explained. Returns outputs by which to know it again."""
    everything = game.cells.visible
    half = everything & (np.cumsum(everything) % 2 == 1)
    masks = np.stack([everything, half, np.zeros_like(everything)])
    outputs = game.run_afresh(masks)
    size = np.abs(outputs).max()
    if (gap := np.abs(game.run_afresh(masks) - outputs).max()) > _REPEAT_TOLERANCE * size:
        raise InputError(
            f"The predictor is not deterministic: the same input gave outputs {gap:.3g} apart. "
            "Call .eval() on the model, and switch off any sampling."
        )
    alone = np.concatenate([game.run_afresh(mask[None]) for mask in masks])
    if (gap := np.abs(alone - outputs).max()) > _BATCH_TOLERANCE * size:
        raise InputError(
            f"The predictor's output for an input moves by {gap:.3g} with the rest of the batch. "
            "Call .eval() on the model, and check that nothing is pooled over the first axis."
        )
    if not np.ptp([*outputs, *game.run_afresh(masks, noise=1.0)], axis=0).any():
        raise InputError(
            "The predictor ignores its input: hiding everything and adding noise both leave its "
            "output as it was. Compute the output from the features that it is given."
        )
    return outputs


def same_predictor(outputs: Floats, earlier: Floats) -> bool:
    if outputs.shape != earlier.shape:
        return False
    return bool(np.abs(outputs - earlier).max() <= _BATCH_TOLERANCE * np.abs(earlier).max())
