"""The scores of one readout along one path of one probe, and the words for their columns."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from counterprobe.arrays import Bools, Floats
from counterprobe.grounding.method.measures import NOISE_FLOOR
from counterprobe.grounding.method.probe import Description
from counterprobe.grounding.method.readouts import ACCURACY, Readout
from counterprobe.grounding.tables import WINDOW
from counterprobe.report import ranges

LABELS = [*WINDOW, "at", "layer"]


@dataclass(frozen=True, eq=False)
class Series:
    """Its columns are judged together. A unit is one of a sample's trials in a column."""

    probe: Description
    readout: Readout
    units: pd.DataFrame
    """The `sample`, its `partner`, `cluster` and `group`, and whether it is `right` unedited."""
    columns: pd.DataFrame
    """Their `LABELS`."""
    scores: Floats
    """Units × variants × columns: the target, then its controls. NaN is no score."""
    path: str | None = None
    edits_target: bool = True
    correct: Floats | None = None
    """Like `scores`: 1 for a right answer and 0 for a wrong one."""
    places: Mapping[str, Floats] = field(default_factory=dict)
    """Units × places × columns, for `score` and for `correct`. Empty if the trials have none."""
    donors: NDArray[np.object_] | None = None
    """Units × variants: the cluster whose image was shown, where every control is a donor."""
    baselines: Mapping[str, Floats] = field(default_factory=dict)
    """For further variants, such as `no_image`: whether each unit's answer is right."""
    kinds: Mapping[str, Bools] = field(default_factory=dict)
    """Units × controls: those of each kind, such as `content`."""
    means: Mapping[str, Floats] = field(default_factory=dict)
    """Only a curve over the layers has them: each stored measure's mean over samples."""
    recorded: Mapping[str, Any] = field(default_factory=dict)
    """The run's facts, which say how exact its states are."""
    margin: float | None = None
    """In place of the readout's own."""

    @property
    def finding(self) -> str | None:
        return self.probe.finding(self.readout.name, self.path)

    @property
    def noun(self) -> str:
        """What a cluster is."""
        return str(self.recorded.get("cluster_noun", "image"))

    @property
    def is_ratio(self) -> bool:
        return self.readout.scale == "log"

    @property
    def floor(self) -> float:
        return NOISE_FLOOR[self.recorded["dtype"] if self.readout.rounds else "float32"]

    @cached_property
    def values(self) -> Floats:
        """The scores, signed so that a larger target means a greater dependence on it."""
        return -self.scores if self.edits_target and not self.is_ratio else self.scores

    @cached_property
    def is_scored(self) -> Bools:
        """Units × columns: whether there is a target and a control."""
        return ~np.isnan(self.scores[:, 0]) & ~np.isnan(self.scores[:, 1:]).all(axis=1)

    def wording(self, part: str) -> str:
        """The `target`, the `control` or the `route`, of this path where it has its own."""
        return self.probe.paths.get(self.path or "", {}).get(part) or getattr(self.probe, part, "")

    def of_units(self, chosen: Bools) -> "Series":
        """Without the columns that none of them has."""
        known = self.scores if self.correct is None else np.fmax(self.scores, self.correct)
        kept = ~np.isnan(known[chosen, 0]).all(axis=0)
        return replace(
            self,
            units=self.units[chosen].reset_index(drop=True),
            columns=self.columns[kept].reset_index(drop=True),
            scores=self.scores[chosen][..., kept],
            correct=None if self.correct is None else self.correct[chosen][..., kept],
            donors=None if self.donors is None else self.donors[chosen],
            places={name: own[chosen][..., kept] for name, own in self.places.items()},
            baselines={name: right[chosen] for name, right in self.baselines.items()},
            kinds={name: kind[chosen] for name, kind in self.kinds.items()},
            means={name: mean[kept] for name, mean in self.means.items()},
        )

    def of_samples(self, samples: Iterable[int]) -> "Series":
        """A trial whose partner's is not among them is left out, since the two count as one."""
        units = self.units
        chosen, partners = units["sample"].isin(samples), units["partner"].fillna(-1).astype(int)
        pairs = pd.MultiIndex.from_arrays([units["sample"], partners])
        whole = units["partner"].isna() | pairs.isin(pairs[chosen].swaplevel())
        return self.of_units((chosen & whole).to_numpy())

    def with_every_score(self) -> "Series":
        """Without the units that have an answer with no score, as a server may give."""
        if self.correct is None:
            return self
        lacking = (np.isnan(self.scores) & ~np.isnan(self.correct)).any(axis=(1, 2))
        samples = self.units["sample"]
        return self.of_samples({*samples} - {*samples[lacking]}) if lacking.any() else self

    def of_kind(self, kind: str) -> "Series":
        """With only these controls."""
        kept = np.c_[np.ones(len(self.units), bool), self.kinds[kind]]
        return replace(self, scores=np.where(kept[..., None], self.scores, np.nan), kinds={})

    def of_right_answers(self, margin: float) -> "Series":
        """The same comparison, as a share of right answers."""
        assert self.correct is not None
        places = {"score": self.places["correct"]} if self.places else {}
        return replace(self, readout=ACCURACY, scores=self.correct, places=places, margin=margin)

    def at_places(self) -> "Series":
        """The target against its places, which have its position but not its object."""
        target, places = self.scores[:, :1], self.places["score"]
        # With no place, nothing tells the target from its position.
        places = np.where(np.isnan(places).all(axis=1, keepdims=True), target, places)
        scores = np.concatenate([target, places], axis=1)
        return replace(self, scores=scores, places={}, donors=None)


def layer_ranges(layers: Iterable[int]) -> str:
    """`layer 3`, or `layers 1–5, 8 and 20–32`."""
    numbers = sorted(set(map(int, layers)))
    return f"layer{'s' if len(numbers) > 1 else ''} {ranges(numbers)}"


def column_names(columns: pd.DataFrame) -> list[str]:
    return [where(columns.iloc[[index]]) for index in range(len(columns))]


def where(columns: pd.DataFrame) -> str:
    """These columns in words, such as `layers 9–24`. It is empty for a column with no labels."""
    phrases = []
    for at, rows in columns.groupby("at", dropna=False, sort=False):
        words = [] if pd.isna(at) else [f"{key} {label}" for key, label in json.loads(at).items()]
        first, last = (
            rows[a].fillna(rows[b]).dropna().astype(int) for a, b in (WINDOW, WINDOW[::-1])
        )
        if len(first):
            words.append(
                layer_ranges(n for a, b in zip(first, last, strict=True) for n in range(a, b + 1))
            )
        if rows["layer"].notna().any():
            words.append(("read at " if words else "") + layer_ranges(rows["layer"].dropna()))
        phrases.append(", ".join(words))
    return "; ".join(phrases)
