"""What a study hands to the run folder."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import pandas as pd
import pyarrow as pa

from counterprobe.stats import Contrast, Verdict


@dataclass(frozen=True)
class Skip:
    """A sample that was left out, and why."""

    sample: int
    reason: str
    """A short name to count by, such as `no_control`."""
    place: str = ""
    """Where the sample is in the input, such as `line 7`."""
    detail: str = ""
    part: str = ""
    """The one part of the study that was skipped, where the sample may have served others."""


@dataclass(frozen=True)
class Result:
    """The smallest piece of finished work, which is stored whole or not at all."""

    key: int
    """The sample, or in other stages any number that is unique within the stage."""
    tables: Mapping[str, pa.Table] = field(default_factory=dict)
    skips: Sequence[Skip] = ()
    files: Mapping[str, bytes] = field(default_factory=dict)
    """Contents by path inside the run folder."""
    recorded: Mapping[str, Any] = field(default_factory=dict)
    """Facts for the manifest, such as the device or the outcome of a self-check."""
    provisional: bool = False
    """The skips may not hold on another try, so they are stored only if the user accepts them."""


@dataclass(frozen=True)
class Finding:
    """An answer relative to a control. `low` and `high` are infinite where no test is possible."""

    verdict: Verdict
    effect: float
    low: float
    high: float
    p: float
    text: str = ""
    """Made from the other fields, by `report.stated`."""
    _: KW_ONLY
    claim: str = ""
    """The sentence that the text opens with, which has no figures."""
    unit: str = ""
    """Such as `nats`. `points` marks a difference of shares, and `×` a ratio."""
    target: str = ""
    control: str = ""
    """What was compared with what, in words."""
    where: str = ""
    """The column that the figures are of, where there were several: `layer 12`."""
    good: Verdict | None = None
    """The verdict that is good news, if any is."""
    margin: float | None = None
    """An effect is `negligible` when its whole interval lies within this of none."""
    clusters: int | None = None
    noun: str = "sample"
    """What one independent cluster is, such as `image`."""
    untested: str | None = None
    """Why no test was possible."""
    more: int | None = None
    """How many more clusters would probably settle an `unclear` verdict."""

    @classmethod
    def of(cls, result: Contrast, column: int, text: str = "", **fields: Any) -> "Finding":
        """The finding in one column of a contrast, with any further `fields`."""
        figures = (result.effect, result.low, result.high, result.p)
        effect, low, high, p = (float(values[column]) for values in figures)
        known = {"margin": result.margin, "clusters": result.clusters}
        fields = known | {"untested": result.reason[column], "more": result.more[column]} | fields
        return cls(result.verdict[column], effect, low, high, p, text, **fields)

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Finding":
        """JSON holds null for a number that is not finite."""
        unknown: dict[str, Any] = {"effect": math.nan, "low": -math.inf, "high": math.inf}
        return cls(**{**stored, **{k: v for k, v in unknown.items() if stored[k] is None}})


@dataclass(frozen=True)
class Outcome:
    """What a study concludes from its stored results. The first finding is the headline."""

    findings: Mapping[str, Finding]
    metrics: Mapping[str, Any] = field(default_factory=dict)
    tables: Mapping[str, pd.DataFrame] = field(default_factory=dict, repr=False)
    warnings: Sequence[str] = ()
