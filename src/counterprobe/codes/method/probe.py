"""What a linear probe reads from the embeddings before they are quantised."""

import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from sklearn.linear_model import LogisticRegression

from counterprobe.arrays import Floats, Integers
from counterprobe.codes.data.arrays import finite_blocks, take_rows
from counterprobe.codes.data.sequences import Label
from counterprobe.codes.method.bits import HELD_OUT, group_sums, sides
from counterprobe.codes.method.scoring import Design
from counterprobe.codes.tables import Frames, joined
from counterprobe.stats import random_stream

_MOST_ROWS = 20_000
_MOST_SCORES = 1 << 22
_STRENGTHS = 10.0 ** np.arange(-3, 3)
_DOUBTS = np.array([1e-4, 1e-3, 0.01, 0.03, 0.1, 0.3, 0.6, 1])


def probe_bits(
    design: Design, fold: int, labels: Mapping[str, Label], x: Any, rows: Integers
) -> Frames:
    """The frame `probe`, laid out as `bits` is. `rows` has the row of `x` for each of ours."""
    side, parts = sides(design, fold), []
    for name, label in labels.items():
        train, test = (
            np.flatnonzero((label.values >= 0) & ((side == HELD_OUT) == held))
            for held in (False, True)
        )
        if len(train) and len(test):
            counts = np.bincount(label.values[train], minlength=len(label.classes)) + 1
            most = min(_MOST_ROWS, _MOST_SCORES // len(counts))
            train = np.sort(random_stream(design.seed, "probe").permutation(train)[:most])
            probe = _Probe(take_rows(x, rows[train]), label.values[train], counts / counts.sum())
            probe.fit(side[train] == 0)
            bits = np.concatenate([*probe.bits(finite_blocks(x, rows[test]), label.values[test])])
            parts.append({"probe": group_sums(design, test, [bits]).assign(label=name)})
    return joined(parts)


class _Probe:
    """Logistic regression, mixed with the classes' shares so that one error costs finite bits."""

    def __init__(self, x: Floats, values: Integers, shares: Floats) -> None:
        self._centre, self._scale = x.mean(axis=0), np.where(np.ptp(x, axis=0), x.std(axis=0), 1)
        self._x, self._values, self._shares = x, values, shares
        self._model, self._doubt = LogisticRegression(warm_start=True, tol=1e-3), 1.0

    def fit(self, half: Any) -> None:
        """One `half` of the training groups learns, and the other chooses the penalty and mix."""
        best, chosen = -np.inf, None
        can_choose = len(set(self._values[half])) > 1 and not half.all()
        for strength in _STRENGTHS if can_choose else ():
            self._learn(half, strength)
            ratios = self._ratios(self._x[~half], self._values[~half])
            scores = np.log(np.outer(1 - _DOUBTS, ratios) + _DOUBTS[:, None]).mean(axis=1)
            if scores.max() < best:
                break
            best, chosen, self._doubt = scores.max(), strength, _DOUBTS[scores.argmax()]
        if chosen is not None:
            self._model.set_params(warm_start=False)
            self._learn(slice(None), chosen)

    def bits(self, blocks: Iterator[Floats], values: Integers) -> Iterator[Floats]:
        for x in blocks:
            own, values = values[: len(x)], values[len(x) :]
            ratios = self._ratios(x, own) if self._doubt < 1 else np.ones(len(x))
            yield np.log2((1 - self._doubt) * ratios + self._doubt)

    def _learn(self, rows: Any, strength: float) -> None:
        with warnings.catch_warnings(action="ignore"):
            x = (self._x[rows] - self._centre) / self._scale
            self._model.set_params(C=strength).fit(x, self._values[rows])

    def _ratios(self, x: Floats, values: Integers) -> Floats:
        """p(class | x) ÷ p(class), of each row's own class."""
        chances = self._model.predict_proba((x - self._centre) / self._scale)
        own = (chances * (self._model.classes_ == values[:, None])).sum(axis=1)
        return np.asarray(own / self._shares[values])
