"""A probe's `survey` of every question, and its choice on each half of the images for the other."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from counterprobe.arrays import Floats
from counterprobe.errors import InputError
from counterprobe.grounding.data.unusable import Unusable
from counterprobe.grounding.method.probe import ReadyProbe
from counterprobe.inputs.user_code import describe_failure
from counterprobe.runs import Result
from counterprobe.stats import random_stream

SURVEY = "survey"
"""The stage. Each result has a table for each probe that kept something of its sample."""

Surveyed = dict[str, Floats]
"""By the names that `survey` gave, each with the questions along a new first axis."""


@dataclass(frozen=True)
class Choices:
    first: frozenset[str]
    """The clusters of the first half. Any that were not surveyed count as the second's."""
    made: Sequence[Any]
    """On the first half and on the second: what was chosen, or why nothing was."""

    def for_cluster(self, cluster: str) -> Any:
        return self.made[1 if cluster in self.first else 0]


_NOTHING = Unusable("too_few_images", "The probe chooses on other images, and none can be used.")
NO_CHOICES = Choices(frozenset(), [_NOTHING, _NOTHING])


def survey_table(cluster: str, values: Mapping[str, Any]) -> pa.Table:
    arrays = [np.asarray(value, np.float32) for value in values.values()]
    return pa.table(
        {
            "cluster": [cluster] * len(arrays),
            "name": [str(name) for name in values],
            "shape": pa.array([array.shape for array in arrays], pa.list_(pa.int64())),
            "values": [array.ravel() for array in arrays],
        }
    )


def halves(probe: str, results: Iterable[Result], seed: int) -> tuple[set[str], list[Surveyed]]:
    """The clusters of the first half, and each half's values. Copies stay together."""
    found: dict[str, list[dict[str, Floats]]] = defaultdict(list)
    for table in (result.tables[probe] for result in results if probe in result.tables):
        rows = zip(*(table[column] for column in ("name", "shape", "values")), strict=True)
        own = {n.as_py(): v.values.to_numpy().reshape(shape.as_py()) for n, shape, v in rows}
        found[table["cluster"][0].as_py()].append(own)
    forms = {frozenset((n, v.shape) for n, v in own.items()) for c in found.values() for own in c}
    if len(forms) > 1:
        raise InputError(
            f"The survey of the probe {probe} must give the same names and shapes for every "
            "question, or None to leave one out."
        )
    order = sorted(found, key=lambda cluster: random_stream(seed, "halves", cluster).random())
    parts = ([own for cluster in order[half::2] for own in found[cluster]] for half in (0, 1))
    stacked = [{n: np.stack([own[n] for own in p]) for n in (p[0] if p else ())} for p in parts]
    return set(order[::2]), stacked


def choices(
    probes: Iterable[ReadyProbe], results: Iterable[Result], seed: int
) -> dict[str, Choices]:
    stored = list(results)
    return {p.name: _choices_of(p, stored, seed) for p in probes if p.surveys}


def _choices_of(probe: ReadyProbe, results: Sequence[Result], seed: int) -> Choices:
    first, parts = halves(probe.name, results, seed)
    fault = _NOTHING
    skips = (skip for result in results for skip in result.skips if skip.part == probe.name)
    if not parts[0] and (skip := next(skips, None)):
        fault = Unusable(skip.reason, skip.detail)
    try:
        return Choices(frozenset(first), [probe.code.choose(p) if p else fault for p in parts])
    except InputError:
        raise
    # The user's code can fail in any way.
    except Exception as error:
        problem = f"raised {describe_failure(error)}"
        raise InputError(f"In its choose(), the probe {probe.name} {problem}") from error
