"""What a linear probe reads from the embeddings before they are quantised."""

import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

from counterprobe.arrays import Bools, Floats, Integers
from counterprobe.codes.data.arrays import finite_blocks, take_rows
from counterprobe.codes.method.bits import HELD_OUT, sides
from counterprobe.codes.method.design import Design, Groups
from counterprobe.codes.tables import Frames
from counterprobe.stats import random_stream

_MOST_ROWS = 20_000
_MOST_SCORES = 1 << 22
_STRENGTHS = 10.0 ** np.arange(-3, 3)
# The probe is mixed with so much of the classes' shares, so that one error costs finite bits.
_DOUBTS = np.array([1e-4, 1e-3, 0.01, 0.03, 0.1, 0.3, 0.6, 1])


def probe_bits(design: Design, fold: int, x: Any, rows: Integers) -> Iterator[Frames]:
    """The frame `probe`, laid out as `bits` is. `rows` has the row of `x` for each of ours."""
    side = sides(design, fold)
    for name, label in design.labels.items():
        train = np.flatnonzero((label.values >= 0) & (side != HELD_OUT))
        test = np.flatnonzero((label.values >= 0) & (side == HELD_OUT))
        if not len(train) or not len(test):
            continue
        counts = np.bincount(label.values[train], minlength=len(label.classes)) + 1
        most, shares = min(_MOST_ROWS, _MOST_SCORES // len(counts)), counts / counts.sum()
        train = np.sort(random_stream(design.seed, "probe").permutation(train)[:most])
        scaler, values, bits = StandardScaler(), label.values[test], np.zeros(len(test))
        scaled = scaler.fit_transform(take_rows(x, rows[train]))
        probe, doubt = _fit(scaled, label.values[train], side[train] == 0, shares)
        done = 0
        for block in finite_blocks(x, rows[test]) if doubt < 1 else ():
            own, done = slice(done, done + len(block)), done + len(block)
            ratios = _ratios(probe, scaler.transform(block), values[own], shares)
            bits[own] = np.log2((1 - doubt) * ratios + doubt)
        yield {"probe": Groups(design, test).sums("bits", [bits], first=-1).assign(label=name)}


def _fit(x: Floats, values: Integers, half: Bools, shares: Floats) -> tuple[Any, float]:
    """One `half` of the training groups learns, and the other chooses the penalty and the doubt."""
    if len(set(values[half])) < 2 or half.all():
        return None, 1
    probe, best, chosen, doubt = LogisticRegression(warm_start=True, tol=1e-3), -np.inf, 1, 1
    with warnings.catch_warnings(action="ignore"):
        for strength in _STRENGTHS:
            probe.set_params(C=strength).fit(x[half], values[half])
            ratios = _ratios(probe, x[~half], values[~half], shares)
            scores = np.log(np.outer(1 - _DOUBTS, ratios) + _DOUBTS[:, None]).mean(axis=1)
            if scores.max() < best:
                break
            best, chosen, doubt = scores.max(), strength, _DOUBTS[scores.argmax()]
        return probe.set_params(C=chosen, warm_start=False).fit(x, values), doubt


def _ratios(probe: Any, x: Floats, values: Integers, shares: Floats) -> Floats:
    """p(class | x) ÷ p(class), of each row's own class."""
    own = (probe.predict_proba(x) * (probe.classes_ == values[:, None])).sum(axis=1)
    return np.asarray(own / shares[values])
