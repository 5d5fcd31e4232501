"""Exact Shapley values and pairwise interactions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import combinations, compress

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import comb

from counterprobe.arrays import Bools, Floats, Integers, as_floats
from counterprobe.errors import InputError
from counterprobe.options import checked

_MOST_PLAYERS = 16


@dataclass(frozen=True, eq=False)
class Shapley:
    """Arrays have one row per player, and a last axis of outputs if the game has one."""

    players: tuple[str, ...]
    values: Floats
    shares: Floats
    """|value| ÷ Σ|value|, and 0 where every value is 0."""
    interactions: Floats
    """Players × players: the Shapley interaction index (SII), with 0 on the diagonal."""
    residual: Floats
    """The value of all players, less that of none, less Σ values: rounding error alone."""


def all_coalitions(players: int) -> Bools:
    """Row `n` holds the players whose bit is set in `n`."""
    return ((np.arange(2**players)[:, None] >> np.arange(players)) & 1).astype(bool)


def coalition_name(players: Sequence[str], members: Bools) -> str:
    return " + ".join(compress(players, members))


@checked
def shapley(
    value: Callable[[Bools], ArrayLike], players: int | str | Sequence[str | int]
) -> Shapley:
    """Share out a game's value exactly, over all coalitions.

    Args:
        value: takes a boolean matrix of coalitions × players, and returns one number or one row
            of outputs per coalition. It is called once.
        players: their names, a string with a letter for each, or how many there are.

    Examples:
        Text is worth 1, and 1 more together with audio:

        >>> found = shapley(lambda shown: shown[:, 0] * (1 + shown[:, 1]), ["text", "audio"])
        >>> found.values.tolist(), found.shares.tolist()
        ([1.5, 0.5], [0.75, 0.25])
    """
    count = len(players) if isinstance(players, Sequence) else int(players)
    if not 1 <= count <= _MOST_PLAYERS:
        raise InputError(f"Exact Shapley values need 1 to {_MOST_PLAYERS} players, not {count}.")
    names = tuple(map(str, players if isinstance(players, Sequence) else range(count)))
    members = all_coalitions(count)
    worth = as_floats(value(members.copy()), "what value returns").astype(float)
    if worth.ndim not in (1, 2) or len(worth) != len(members) or not np.isfinite(worth).all():
        raise InputError(
            f"value must return a finite number or row for each of the {len(members)} "
            f"coalitions, but returned shape {worth.shape} with {(~np.isfinite(worth)).sum()} "
            "non-finite entries."
        )

    def index(*group: int) -> Floats:
        """The group's discrete derivative, averaged over coalitions of the others by size."""
        others = count - len(group)
        without = np.flatnonzero(~members[:, group].any(axis=1))

        def derivative(base: Integers, rest: tuple[int, ...]) -> Floats:
            if not rest:
                return worth[base]
            return derivative(base | 1 << rest[0], rest[1:]) - derivative(base, rest[1:])

        weights = 1 / ((others + 1) * comb(others, members[without].sum(axis=1)))
        return weights @ derivative(without, group)

    values = np.array([index(player) for player in range(count)])
    interactions = np.zeros((count, *values.shape))
    for first, second in combinations(range(count), 2):
        interactions[first, second] = interactions[second, first] = index(first, second)
    total = np.abs(values).sum(axis=0)
    shares = np.abs(values) / np.where(total > 0, total, 1)
    return Shapley(names, values, shares, interactions, worth[-1] - worth[0] - values.sum(axis=0))
