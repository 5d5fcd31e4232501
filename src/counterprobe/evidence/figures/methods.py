"""The comparison of explanation methods."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from counterprobe.report.style import CONTROL, NEUTRAL, TARGET

_TITLES = {
    "comprehensiveness": "Comprehensiveness\n(higher is better)",
    "sufficiency": "Sufficiency\n(lower is better)",
    "deletion_auc": "Deletion AUC\n(higher is better)",
}
_MARKS = {
    False: (TARGET, "o", "top bins less matched random spans"),
    True: ("black", "D", "paired difference of two methods"),
}


def methods_figure(table: pd.DataFrame, value: str) -> Figure:
    """E0 is ruled off, because its drops are in another predictor's units."""
    figure = Figure(figsize=(7.2, 3.1))
    panels = figure.subplots(1, len(_TITLES), sharey=True)
    for axes, (measure, title) in zip(panels, _TITLES.items(), strict=True):
        rows = table[table.measure == measure]
        rows = rows.replace([-np.inf, np.inf], np.nan).reset_index(drop=True)
        for paired, own in rows.groupby(rows.ranking == "both"):
            colour, marker, label = _MARKS[paired]
            axes.hlines(own.index, own.low, own.high, color=colour)
            axes.plot(own.effect, own.index, marker, color=colour, ms=4, label=label)
        axes.axvline(0, color=CONTROL, ls="--", lw=1, label="no difference")
        axes.axhline(0.5, color=NEUTRAL, ls=":", lw=0.8, label="E0 is in another predictor's units")
        axes.locator_params(axis="x", nbins=5)
        axes.set_title(title, fontsize=9)
        axes.margins(x=0.08)
    labels = [
        row.method if row.ranking == "both" else f"{row.method}: {row.predictor}, {row.ranking}"
        for row in rows.itertuples()
    ]
    panels[0].set_yticks(range(len(labels)), labels)
    panels[0].set_ylim(len(labels) - 0.5, -0.5)
    panels[1].set_xlabel(f"difference in the drop of the {value}, with its 95 % interval")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=2)
    return figure
