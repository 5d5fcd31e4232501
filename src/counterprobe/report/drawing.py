"""What many figures have: effects with their intervals, the controls' line, and one legend.

Rows of effects have the columns `effect`, `low`, `high`, `p` and `verdict`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from counterprobe.report.page import is_tested
from counterprobe.report.style import CONTROL, NEUTRAL, TARGET

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_INTERVAL, _ESTIMATE, _UNTESTED = "95 % interval", "estimate, with no test", "untested"
# Each verdict's marker, its face and its edge.
_MARKS = {
    "above": ("^", TARGET, TARGET),
    "below": ("v", TARGET, TARGET),
    "negligible": ("o", TARGET, TARGET),
    "unclear": ("o", "white", TARGET),
    _ESTIMATE: ("s", TARGET, TARGET),
}
_NO_VERDICT = "x", NEUTRAL, NEUTRAL


def draw_controls(axes: Axes, at: float = 0, *, across: bool = True) -> None:
    """The line of no effect. `across` says that effects lie along the x axis."""
    line = axes.axvline if across else axes.axhline
    line(at, color=CONTROL, linestyle="--", linewidth=1.2, label="controls")


def draw_intervals(
    axes: Axes, places: ArrayLike, rows: pd.DataFrame, colour: str = TARGET, *, across: bool = True
) -> None:
    """A line from `low` to `high` for each row that has bounds."""
    bounded = np.isfinite(rows["high"]).to_numpy()
    low, high = rows["low"][bounded], rows["high"][bounded]
    lines = axes.hlines if across else axes.vlines
    if bounded.any():
        lines(np.asarray(places)[bounded], low, high, color=colour, linewidth=1.2, label=_INTERVAL)


def draw_band(axes: Axes, x: ArrayLike, rows: pd.DataFrame, colour: str = TARGET) -> None:
    """The area from `low` to `high` along a curve, wherever it has bounds."""
    if (bounded := np.isfinite(rows["high"])).any():
        low, high = rows["low"].where(bounded), rows["high"].where(bounded)
        axes.fill_between(x, low, high, color=colour, alpha=0.18, lw=0, label=_INTERVAL)


def draw_verdicts(
    axes: Axes, places: ArrayLike, rows: pd.DataFrame, *, across: bool = True
) -> None:
    """Each `effect` as a point whose mark is its verdict. Any other word for one gets a cross."""
    # A bare point among intervals would pass for the most certain of them.
    verdicts = rows["verdict"].fillna(_ESTIMATE).where(is_tested(rows), _UNTESTED)
    for verdict in verdicts.unique():
        marker, face, edge = _MARKS.get(verdict, _NO_VERDICT)
        chosen = (verdicts == verdict).to_numpy(bool)
        effect, place = rows["effect"][chosen], np.asarray(places)[chosen]
        x, y = (effect, place) if across else (place, effect)
        axes.plot(x, y, marker, mfc=face, mec=edge, ms=4.5, label=verdict)


def name_rows(axes: Axes, names: Sequence[str]) -> None:
    """Label the places 0, 1, … of the y axis, from the top."""
    axes.set_yticks(range(len(names)), names)
    axes.set_ylim(len(names) - 0.5, -0.5)


def draw_effects(axes: Axes, rows: pd.DataFrame, names: Sequence[str]) -> None:
    """A named line for each row, with its interval and verdict, against the controls at 0."""
    draw_controls(axes)
    draw_intervals(axes, range(len(rows)), rows)
    draw_verdicts(axes, range(len(rows)), rows)
    name_rows(axes, names)


def legend_below(figure: Figure, columns: int = 5) -> None:
    """One legend for all the panels, with each label once."""
    entries = {
        label: handle
        for axes in figure.axes
        for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    figure.legend(
        entries.values(), entries, loc="outside lower center", ncols=columns, columnspacing=1.2
    )
