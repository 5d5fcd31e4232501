"""Does a sample do better with its own input than with another sample's?

Clusters (images, or videos) are dealt into small blocks, and each sample is scored with the input
of every cluster in its block. If it does not matter whose input a sample gets, every way to pair
them within a block is as likely as the true one. So permuting the pairs is an exact test.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import replace
from itertools import permutations

import numpy as np
from numpy.typing import ArrayLike

from counterprobe.arrays import Floats
from counterprobe.errors import InputError
from counterprobe.stats.clusters import Clusters
from counterprobe.stats.seeds import random_stream
from counterprobe.stats.student import skewed_student, student
from counterprobe.stats.verdicts import ALPHA, Contrast, Test, judged, strictest, why_untestable


def donor_blocks(groups: Mapping[str, Hashable], donors: int, seed: int) -> list[list[str]]:
    """Deal clusters into blocks of `donors` + 1. `groups` gives each cluster's group.

    No block spans two groups, and a remainder joins its group's blocks. A group with too few
    clusters for one block is left out. The order of `groups` does not matter.
    """
    members = defaultdict(list)
    for cluster in sorted(groups):
        members[str(groups[cluster])].append(cluster)
    blocks = []
    for group, clusters in sorted(members.items()):
        if count := len(clusters) // (donors + 1):
            order = random_stream(seed, "donors", group).permutation(len(clusters))
            blocks += [[clusters[i] for i in part] for part in np.array_split(order, count)]
    return blocks


def donor_contrast(
    scores: ArrayLike,
    shown: ArrayLike,
    *,
    seed: int = 0,
    resamples: int = 9999,
    alpha: float = ALPHA,
    margin: float | None = None,
    largest: float = 1.0,
) -> Contrast:
    """The mean of each sample's own score less the mean of its donors', in one column.

    Args:
        scores: samples × inputs. Column 0 is the sample's own, and NaN pads a smaller block.
        shown: the same shape: the cluster whose input gave each score.
        seed: fixes the permutations, where there are too many to try them all.
        resamples: the most permutations.
        alpha, margin, largest: as in `contrast`, on the linear scale.

    The exact test says whether it matters whose input a sample gets. It may help some clusters and
    harm others, so Student's t over the clusters must also show that the mean is not zero.
    """
    values, labels = np.asarray(scores, dtype=float), np.asarray(shown, dtype=str)
    gains = values[:, 0] - np.nanmean(values[:, 1:], axis=1)
    effect, blocks = float(gains.mean()), _blocks(values, labels)
    data = _own_effects(blocks, effect)
    if np.isin(values[~np.isnan(values)], (0, 1)).all():
        # Right and wrong answers have no long tail, and keep their exact bounds.
        of_mean = student(data.mean, data.error, len(data.sizes) - 1, 1, alpha)
        data = Clusters.of(gains[:, None], labels[:, 0])
    else:
        of_mean = skewed_student(data, data.error, alpha, largest if margin else 0)
    # Where every sample of a block asks the same, no pairing differs but by rounding.
    constant = max(np.abs(block[0]).max() for block in blocks) <= 1e-5 * np.nanmax(np.abs(values))
    # A cluster that only lends its input is no evidence.
    owners = len(set(labels[:, 0]))
    reason = why_untestable(owners, constant and margin is None)
    test = Test(*np.array([[max(effect, 0)], [max(-effect, 0)], [1.0]]))
    if reason is None and not constant:
        rng = random_stream(seed, "donor test")
        if exact := _exact(effect, *_permuted(blocks, resamples, rng), alpha=alpha):
            test = strictest(exact, of_mean)
        else:
            reason = "too few ways to permute the donors; use more of them, or more clusters"
    found = judged(np.array([effect]), *test, (reason,), data, margin, largest, alpha)
    return replace(found, samples=len(values), clusters=owners)


def _exact(effect: float, lost: Floats, unpaired: Floats, *, alpha: float) -> Test | None:
    """Its interval holds every constant effect that it would not reject."""
    moved = unpaired > 1e-9
    # The effect at which each other pairing would do as well as the true one.
    ties = np.sort(lost[moved] / unpaired[moved])
    # Rounding must not break a tie.
    ties[np.abs(ties) < 1e-9 * np.abs(ties).max(initial=0)] = 0
    unmoved = len(moved) - len(ties)
    spare = int(alpha / 2 * len(moved) + 1e-9) - unmoved
    if spare < 0:
        return None
    p = min(1.0, 2 * (unmoved + min((ties <= 0).sum(), (ties >= 0).sum())) / len(moved))
    return Test(*np.array([[effect - ties[spare]], [ties[-1 - spare] - effect], [p]]))


def _blocks(values: Floats, labels: ArrayLike) -> list[Floats]:
    """For each block, two tables of owner × input: the effects, and those of a shift by 1."""
    tables: dict[tuple[str, ...], Floats] = {}
    for row, names in zip(values, np.asarray(labels), strict=True):
        present = ~np.isnan(row)
        members, columns = np.unique(names[present], return_inverse=True)
        size = len(members)
        if not present[0] or size < max(present.sum(), 2):
            raise InputError("Each sample needs its own score and donors from other clusters.")
        table = tables.setdefault(tuple(members), np.zeros((2, size, size)))
        # Measured from the sample's own score, equal values give an exact zero.
        centred = np.stack([row[present] - row[0], columns == columns[0]])
        table[:, columns[0], columns] += (centred.T - centred.mean(axis=1)).T * size / (size - 1)
    if sum(map(len, tables)) != len({name for members in tables for name in members}):
        raise InputError("Each sample must be scored with every input of its block.")
    # An input that raises every score favours no pairing, and must not count as noise either.
    return [table - table.mean(axis=1, keepdims=True) for _, table in sorted(tables.items())]


def _permuted(blocks: list[Floats], resamples: int, rng: np.random.Generator) -> Floats:
    """What each pairing, the true one included, loses of the two tables' totals."""
    ways = [math.factorial(block.shape[1]) for block in blocks]
    enumerated = sum(map(math.log, ways)) <= math.log(resamples + 1)
    count = math.prod(ways) if enumerated else resamples + 1
    every = np.unravel_index(np.arange(count), ways) if enumerated else ()
    lost = np.zeros((2, count))
    for index, (block, own_ways) in enumerate(zip(blocks, ways, strict=True)):
        owners = np.arange(block.shape[1])
        if own_ways <= count:
            pairings = np.array(list(permutations(owners.tolist())))
            chosen = every[index] if enumerated else np.r_[0, rng.choice(own_ways, count - 1)]
        else:
            drawn = rng.permuted(np.tile(owners, (count - 1, 1)), axis=1)
            pairings, chosen = np.vstack([owners, drawn]), np.arange(count)
        totals = block[:, owners, pairings].sum(axis=2)
        lost += totals[:, :1] - totals[:, chosen]
    return lost


def _own_effects(blocks: list[Floats], effect: float) -> Clusters:
    """Each cluster's own effect, without the level of its input."""
    residuals, sizes = [], []
    for effects, shifts in blocks:
        size = len(effects)
        # Taking out each input's level has also taken out this share of their variation.
        kept = ((size - 1) ** 2 + 1 / (size - 1)) / size**2
        residuals.append(np.diag(effects - effect * shifts) / math.sqrt(kept))
        sizes.append(np.diag(shifts))
    counts = np.concatenate(sizes)
    return Clusters((np.concatenate(residuals) + effect * counts)[:, None], counts)
