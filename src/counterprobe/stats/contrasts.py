"""Does the target differ from its own matched controls?"""

from dataclasses import replace
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from counterprobe.arrays import Bools, Floats, Integers, as_array, as_floats
from counterprobe.errors import InputError
from counterprobe.options import checked
from counterprobe.stats.clusters import Clusters
from counterprobe.stats.seeds import random_stream
from counterprobe.stats.student import skewed_student
from counterprobe.stats.verdicts import (
    ALPHA,
    FEWEST_CLUSTERS,
    Contrast,
    Test,
    judged,
    strictest,
    unanimous,
    why_untestable,
)

# Past this many, clusters are pooled for resampling: the reference no longer changes.
_MOST_RESAMPLED_CLUSTERS = 1024
_SAMPLES_AT_ONCE = 2048
# Stands in for an infinite t, so that products with a zero standard error stay finite.
_LARGEST_T = 1e6
_CHOICES_AT_ONCE = 1 << 20


@checked
def contrast(
    target: ArrayLike,
    controls: ArrayLike,
    *,
    clusters: ArrayLike | None = None,
    scale: Literal["log", "linear"] = "log",
    seed: int = 0,
    floor: float = 1e-12,
    resamples: int = 9999,
    alpha: float = ALPHA,
    margin: float | None = None,
    largest: float = 1.0,
) -> Contrast:
    """Compare each sample's target with that sample's controls.

    Args:
        target: samples × columns, or one value per sample.
        controls: samples × draws × columns, NaN or masked where a sample has fewer draws.
            Samples with no draw at all are left out, and counted in `without_controls`.
        clusters: a label per sample. Samples that share one are resampled together.
        scale: on `"log"` the effect is the geometric mean ratio of target to control; on
            `"linear"` it is the mean difference.
        seed: fixes the resampling.
        floor: on the log scale, smaller values are raised to this noise floor.
        resamples: the size of each reference distribution.
        alpha: the chance of a false verdict that is allowed. The interval covers 1 − `alpha`.
        margin: an effect whose whole interval lies within this of none is `negligible`. On the
            log scale 0.1 means from 1 / 1.1 to 1.1. Without one there are three verdicts.
        largest: with a margin, how large an effect a rare cluster might have, which the interval
            allows for even if none was seen. 1 suits shares. On the log scale it is a log ratio.

    The largest t over columns is held against two references, and must beat both. Flipping the
    signs of whole clusters allows for effects that a cluster shares. Swapping the target with
    its own controls allows for skew, which otherwise makes one draw look unlike an average.
    Student's t must agree too, with room for a few clusters that carry most of the effect.

    Examples:
        >>> controls = np.random.default_rng(0).normal(size=(40, 5))
        >>> contrast(controls[:, 0] + 2, controls[:, 1:], scale="linear").verdict
        ('above',)
        >>> contrast(controls[:, 0], controls[:, 1:], scale="linear").verdict
        ('unclear',)
    """
    if not floor > 0 or resamples < 99 or not 0 < alpha < 1:
        raise InputError("floor must be above 0, resamples at least 99, and alpha from 0 to 1.")
    if not largest > 0 or (margin is not None and not margin > 0):
        raise InputError("margin and largest must be above 0.")
    targets, draws = _as_arrays(target, controls)
    present = _present_draws(targets, draws, scale)
    kept = np.flatnonzero(present.any(axis=1))
    if not len(kept):
        raise InputError("controls holds no value: at least one sample needs a control.")
    cluster_of = _cluster_numbers(clusters, len(targets), kept)
    sizes = np.bincount(cluster_of).astype(float)
    rng = random_stream(seed, "contrast")
    pool_of = rng.permutation(len(sizes)) % _MOST_RESAMPLED_CLUSTERS

    def values_of(samples: Integers) -> Floats:
        """Each sample's target, then its controls, then NaN."""
        order = np.argsort(~present[samples], axis=1, kind="stable")
        packed = draws[samples[:, None], order]
        values = np.concatenate([targets[samples, None], packed], axis=1, dtype=float)
        return np.log(np.maximum(values, floor)) if scale == "log" else values

    chunks = np.array_split(np.arange(len(kept)), 1 + len(kept) // _SAMPLES_AT_ONCE)
    sums = np.zeros((len(sizes), targets.shape[1]))
    varies = np.zeros(targets.shape[1], dtype=bool)
    first = values_of(kept[:1])
    for chunk in chunks:
        values = values_of(kept[chunk])
        np.add.at(sums, cluster_of[chunk], _differences(values)[:, 0])
        varies |= (values[:, 0] != first[0, 0]).any(axis=0)
        varies |= (np.abs(values[:, 1:] - first[0, 1]) > 0).any(axis=(0, 1))
    effect = sums.sum(axis=0) / len(kept)

    constant = ~varies | ~sums.any(axis=0)
    reasons = [why_untestable(len(sizes), each and margin is None) for each in constant]
    tested = ~constant & (len(sizes) >= FEWEST_CLUSTERS)
    test = np.array(unanimous(effect, len(sizes), alpha))
    if tested.any():
        swaps = np.zeros((pool_of.max() + 1, draws.shape[1] + 1, len(effect)))
        for chunk in chunks:
            values = values_of(kept[chunk])
            # Without its effect, the target may stand in for a control.
            values[:, 0] -= effect
            np.add.at(swaps, pool_of[cluster_of[chunk]], _swapped_differences(values))
        varied = Clusters(sums[:, tested], sizes)
        test[:, tested] = strictest(
            _resampled(varied, swaps[..., tested], pool_of, resamples, alpha, rng),
            # On the side of a short tail, the resamples are enough.
            skewed_student(varied, varied.error, alpha, largest if margin else 0, 1e-3),
        )

    within = np.log1p(margin) if margin and scale == "log" else margin
    below, above, p = test
    found = judged(effect, below, above, p, reasons, Clusters(sums, sizes), within, largest, alpha)
    if scale == "log":
        with np.errstate(over="ignore"):
            effect, low, high = np.exp([found.effect, found.low, found.high])
        found = replace(found, effect=effect, low=low, high=high)
    for array in (found.effect, found.low, found.high, found.p):
        array.flags.writeable = False
    return replace(found, without_controls=len(targets) - len(kept), margin=margin)


def _resampled(
    data: Clusters,
    swaps: Floats,
    pool_of: Integers,
    resamples: int,
    alpha: float,
    rng: np.random.Generator,
) -> Test:
    """The largest t over columns, against flips of sign and against swaps."""
    sums, sizes, error = data.sums, data.sizes, data.error
    t = _studentise(sums.sum(axis=0), (sums**2).sum(axis=0), sizes @ sums, sizes)
    pooled_sizes = np.bincount(pool_of, weights=sizes).astype(float)
    pooled = np.zeros((len(pooled_sizes), sums.shape[1]))
    np.add.at(pooled, pool_of, sums)
    signs = _sign_choices(len(pooled), resamples, rng)
    smallest, largest = _extremes(np.stack([pooled, -pooled], axis=1), pooled_sizes, signs)
    flipped = np.maximum(-smallest, largest)
    stand_ins = rng.integers(swaps.shape[1], size=(resamples, len(pooled)))
    smallest, largest = _extremes(swaps, pooled_sizes, stand_ins)

    one_tail = np.where(t > 0, _tail_share(largest, t), _tail_share(-smallest, -t))
    p = np.minimum(np.maximum(_tail_share(flipped, np.abs(t)), 2 * one_tail), 1)
    either = _critical_value(flipped, alpha)
    # With a few clusters of discrete values, too many resamples may be unanimous to bound t.
    below, above = (
        critical * error if critical < _LARGEST_T / 2 else np.full_like(error, np.inf)
        for critical in (max(either, _critical_value(r, alpha / 2)) for r in (largest, -smallest))
    )
    return Test(below, above, p)


def _studentise(total: Floats, squares: Floats, weighted: Floats, sizes: Floats) -> Floats:
    """The t of a mean over samples, from its cluster sums S: ΣS, ΣS² and Σ(size · S)."""
    mean = total / sizes.sum()
    residual = squares - 2 * mean * weighted + mean**2 * (sizes @ sizes)
    variance = residual * len(sizes) / (len(sizes) - 1)
    smallest = np.maximum((total / _LARGEST_T) ** 2, np.finfo(float).tiny)
    return total / np.sqrt(np.maximum(variance, smallest))


def _extremes(options: Floats, sizes: Floats, choices: Integers) -> tuple[Floats, Floats]:
    """The smallest and the largest t over columns, for each row of `choices`.

    `options` is clusters × alternatives × columns of cluster sums, and each row of `choices`
    picks one alternative per cluster.
    """
    clusters, alternatives, _ = options.shape
    moments = np.concatenate([options, options**2, options * sizes[:, None, None]], axis=2)
    moments = moments.reshape(clusters * alternatives, -1)
    smallest, largest = [], []
    for chunk in np.array_split(choices, 1 + choices.size // _CHOICES_AT_ONCE):
        picked = (chunk + np.arange(clusters) * alternatives).ravel()
        row_starts = np.arange(0, picked.size + 1, clusters)
        picker = sparse.csr_array(
            (np.ones(picked.size), picked, row_starts), shape=(len(chunk), len(moments))
        )
        total, squares, weighted = np.split(picker @ moments, 3, axis=1)
        t = _studentise(total, squares, weighted, sizes)
        smallest.append(t.min(axis=1))
        largest.append(t.max(axis=1))
    return np.concatenate(smallest), np.concatenate(largest)


def _sign_choices(clusters: int, resamples: int, rng: np.random.Generator) -> Integers:
    """Every pattern of signs (0 keeps, 1 flips) but the observed one, or a draw from them.

    The observed pattern is the one that `_tail_share` adds, so enumeration gives exact p-values.
    """
    if 2 ** (clusters - 1) <= resamples + 1:
        # Flipping every sign changes nothing in a two-sided test, so the last sign stays fixed.
        return (np.arange(1, 2 ** (clusters - 1))[:, None] >> np.arange(clusters)) & 1
    return rng.integers(2, size=(resamples, clusters))


def _tail_share(reference: Floats, observed: Floats) -> Floats:
    """The plus-one share of `reference` that reaches each observed value."""
    # Equal statistics summed in another order differ in their last digits.
    below = np.searchsorted(np.sort(reference), observed - 1e-9 * np.abs(observed))
    return (len(reference) - below + 1) / (len(reference) + 1)


def _critical_value(reference: Floats, share: float) -> float:
    """The value past which `_tail_share` is at most `share`."""
    allowed = int(share * (len(reference) + 1) + 1e-9)
    return float(np.sort(reference)[-allowed]) if allowed else np.inf


def _differences(values: Floats) -> Floats:
    """Each value less the mean of the sample's other values."""
    # Measured from the target, equal values give an exact zero instead of rounding noise.
    centred = values - values[:, :1]
    count = (~np.isnan(values[:, :, :1])).sum(axis=1, keepdims=True)
    return centred - (np.nansum(centred, axis=1, keepdims=True) - centred) / (count - 1)


def _swapped_differences(values: Floats) -> Floats:
    """The difference with each value in turn as the target; short samples repeat theirs."""
    slots = values.shape[1]
    count = (~np.isnan(values[:, :, 0])).sum(axis=1, keepdims=True)
    stand_in = ((np.arange(slots) + 0.5) * count / slots).astype(int)
    swapped = np.take_along_axis(_differences(values), stand_in[:, :, None], axis=1)
    return swapped - swapped.mean(axis=1, keepdims=True)


def _as_arrays(target: ArrayLike, controls: ArrayLike) -> tuple[Floats, Floats]:
    targets = as_floats(target, "target")
    draws = as_floats(controls, "controls", masked_as_nan=True)
    shapes = targets.shape, draws.shape
    if (targets.ndim, draws.ndim) == (1, 2):
        targets, draws = targets[:, None], draws[:, :, None]
    if targets.ndim != 2 or draws.ndim != 3 or draws.shape[::2] != targets.shape or not draws.size:
        raise InputError(
            "target must be samples × columns and controls samples × draws × columns, neither "
            f"empty, but their shapes are {shapes[0]} and {shapes[1]}."
        )
    return targets, draws


def _present_draws(targets: Floats, draws: Floats, scale: str) -> Bools:
    absent = np.asarray(np.isnan(draws).all(axis=2))
    faults = {
        "target is not finite": ~np.isfinite(targets).all(axis=1),
        "controls is not finite (a missing draw is NaN in every column)": (
            ~(absent | np.isfinite(draws).all(axis=2)).all(axis=1)
        ),
    }
    if scale == "log":
        negative = (targets < 0).any(axis=1) | (draws < 0).any(axis=(1, 2))
        faults["a value is negative, which needs scale='linear'"] = negative
    for fault, samples in faults.items():
        if samples.any():
            raise InputError(f"At sample {samples.argmax()}, {fault}.")
    return ~absent


def _cluster_numbers(clusters: ArrayLike | None, samples: int, kept: Integers) -> Integers:
    if clusters is None:
        return np.arange(len(kept))
    labels = as_array(clusters, "clusters")
    if labels.shape != (samples,):
        raise InputError(f"clusters needs one label per sample ({samples}), not {labels.shape}.")
    missing = [
        str(label) in ("None", "nan", "<NA>") and not isinstance(label, str)
        for label in labels[kept]
    ]
    if any(missing):
        raise InputError(
            f"clusters has no label for sample {kept[missing.index(True)]}. Give each sample that "
            "stands alone a label of its own."
        )
    numbers: dict[str, int] = {}
    return np.array([numbers.setdefault(str(label), len(numbers)) for label in labels[kept]])
