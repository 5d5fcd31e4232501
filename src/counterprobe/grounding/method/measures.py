"""The numbers that the probes report, as plain functions over arrays."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import rel_entr

from counterprobe.arrays import Bools, Floats, as_array, as_floats
from counterprobe.errors import InputError

NOISE_FLOOR = {"float32": 1e-12, "float16": 2e-8, "bfloat16": 1e-6}
"""The cosine distance that rounding to each type can make by itself."""

_ATTENTION_GUARD = 1e-12
# A typical distance within this factor of the rounding noise is not a measurement.
_NOISE_MARGIN = 2
_MOST_INFLATION = 1.2
# A distance at or under the noise counts as 30 times too large, as one-cell masks can be.
_MOST_NOISE_SHARE = 29 / 30


@dataclass(frozen=True)
class AttentionScores:
    ratio: Floats
    """The region's share of the map over its share of the cells. Chance is 1."""
    kl: Floats
    js: Floats


def cosine_distance(first: ArrayLike, second: ArrayLike) -> Floats:
    """1 − cosine along the last axis, in float64.

    Examples:
        >>> cosine_distance([1, 0], [[2, 0], [0, 1], [-1, 0]]).tolist()
        [0.0, 1.0, 2.0]
    """
    first, second = _paired(first=first, second=second)
    # Half the squared chord is the same number, but loses no digits near 0 and is never negative.
    return ((_unit(first) - _unit(second)) ** 2).sum(axis=-1) / 2


def between_disjoint(masks: Sequence[Sequence[int]], states: NDArray[Any]) -> Floats:
    """By layer, the mean distance between the states of masks that share no token."""
    sets = [set(tokens) for tokens in masks]
    pairs = [(a, b) for a, b in combinations(range(len(sets)), 2) if sets[a].isdisjoint(sets[b])]
    if not pairs:
        return np.full(states.shape[1], np.nan)
    by_layer = _unit(states.astype(float).swapaxes(0, 1))
    # One product per layer instead of a difference per pair. Centring keeps the small digits.
    by_layer -= by_layer.mean(axis=1, keepdims=True)
    products = by_layer @ by_layer.swapaxes(1, 2)
    a, b = np.transpose(pairs)
    halved_chords = (products[:, a, a] + products[:, b, b]) / 2 - products[:, a, b]
    return np.maximum(halved_chords, 0).mean(axis=1)


def at_floor(target: NDArray[Any], controls: NDArray[Any], noise: ArrayLike) -> Bools:
    """For each column, whether the target's or the controls' typical distance is mere noise."""
    columns = range(target.shape[-1])
    typical = [min(np.nanmedian(target[..., i]), np.nanmedian(controls[..., i])) for i in columns]
    return np.array(typical) < _NOISE_MARGIN * np.asarray(noise)


def swamped(distances: Floats, noise: ArrayLike) -> Bools:
    """For each column, whether rounding may inflate the distances' geometric mean by over 20 %.

    A measured distance is about the true one plus the noise. NaN stands for no distance.
    """
    values = np.maximum(distances.reshape(-1, distances.shape[-1]), np.finfo(np.float32).tiny)
    share = np.minimum(np.asarray(noise, dtype=float) / values, _MOST_NOISE_SHARE)
    inflation = np.ma.masked_invalid(-np.log1p(-share)).mean(axis=0)
    return np.ma.filled(inflation, 0) > np.log(_MOST_INFLATION)


def relative_attention(attention: ArrayLike, reference: ArrayLike) -> Floats:
    """`attention` over `reference`, cell by cell along the last axis, normalised to sum to 1."""
    own, other = _paired(attention=attention, reference=reference)
    ratio = (own + _ATTENTION_GUARD) / (other + _ATTENTION_GUARD)
    return ratio / ratio.sum(axis=-1, keepdims=True)


def attention_scores(attention: ArrayLike, cells: ArrayLike) -> AttentionScores:
    """How well maps that sum to 1 along their last axis fit the region with these cell numbers."""
    p, given = as_floats(attention, "attention").astype(float), as_array(cells, "cells")
    if given.shape == p.shape[-1:] and given.size > 2 and np.isin(given, (0, 1)).all():
        # A 0 or 1 for every cell is a mask, not the first two cells named again and again.
        given = given.astype(bool)
    try:
        # Overlapping boxes name a cell twice, and its attention counts once.
        region = np.unique(np.arange(p.shape[-1])[given])
    except IndexError as error:
        raise InputError(f"cells must be numbers of the map's cells ({error}).") from None
    uniform = np.zeros(p.shape[-1])
    uniform[region] = 1
    share = uniform.mean()
    uniform /= uniform.sum()
    middle = (p + uniform) / 2
    return AttentionScores(
        ratio=p[..., region].sum(axis=-1) / share,
        kl=rel_entr(uniform, p).sum(axis=-1),
        js=(rel_entr(p, middle) + rel_entr(uniform, middle)).sum(axis=-1) / 2,
    )


def _paired(**given: ArrayLike) -> tuple[Floats, Floats]:
    first, second = (np.asarray(as_floats(v, name), np.float64) for name, v in given.items())
    try:
        np.broadcast_shapes(first.shape, second.shape)
    except ValueError:
        raise InputError(
            f"{' and '.join(given)} have the shapes {first.shape} and {second.shape}, which do "
            "not match."
        ) from None
    return first, second


def _unit(values: Floats) -> Floats:
    return values / np.linalg.norm(values, axis=-1, keepdims=True)
