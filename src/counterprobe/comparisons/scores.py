"""What a study hands over so that its runs can be compared."""

from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass

import numpy as np
import pandas as pd

from counterprobe.arrays import Bools, Floats


@dataclass(frozen=True, eq=False, kw_only=True)
class Scores:
    """One measure in one run: how far each sample's target lies from its own controls."""

    title: str
    axis: str
    """The quantity, as a figure's axis names it."""
    noun: str
    """What a sample is, such as `question`."""
    samples: pd.DataFrame
    """The run's own `sample` number and its `cluster`, indexed by `identities`."""
    effects: Floats
    """Samples × columns. For a ratio, its logarithm."""
    test: Callable[[Bools], pd.DataFrame]
    """The study's own test of the chosen samples: `effect`, `low`, `high`, `p`, `verdict`."""
    columns: Sequence[str] | None = None
    """Without names the columns are layers, and the effects are ratios."""
    scales: Set[str] = frozenset({""})
    """Names for the effects' scale. A difference is tested only between runs that share one."""
    other_scale: str = ""
    """Why a run on another scale cannot be compared."""
    overlap_advice: str = ""
    """How to make runs share more samples."""
    luck: Floats | None = None
    """Samples × draws × columns of controls, where one fit's luck moves all samples at once."""

    @property
    def depths(self) -> Floats:
        layers = self.effects.shape[1]
        return np.arange(1, layers + 1) / layers


def identities(content: pd.DataFrame) -> pd.Index:
    """A hash of each row, which is indexed by sample. Equal rows are told apart by that number."""
    place = content.index.to_series().where(content.duplicated(keep=False), -1)
    return pd.Index(pd.util.hash_pandas_object(content.assign(_place=place), index=False))
