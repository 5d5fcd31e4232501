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


def methods_figure(table: pd.DataFrame, value: str) -> Figure:
    """E0 is ruled off, because its drops are in another predictor's units."""
    figure = Figure(figsize=(7.2, 2.9))
    panels = figure.subplots(1, len(_TITLES), sharey=True)
    for axes, (measure, title) in zip(panels, _TITLES.items(), strict=True):
        rows = table[table.measure == measure]
        axes.axvline(0, color=CONTROL, ls="--", lw=1, label="no better than the control")
        axes.axhline(0.5, color=NEUTRAL, ls=":", lw=0.8)
        bounds = rows[["low", "high"]].replace([-np.inf, np.inf], np.nan)
        axes.hlines(range(len(rows)), bounds.low, bounds.high, color=TARGET, label="95 % interval")
        axes.plot(rows.effect, range(len(rows)), "o", color=TARGET, ms=4)
        axes.set_title(title, fontsize=9)
        axes.margins(x=0.08)
    labels = [
        row.method if row.ranking == "both" else f"{row.method}: {row.predictor}, {row.ranking}"
        for row in rows.itertuples()
    ]
    panels[0].set_yticks(range(len(labels)), labels)
    panels[0].set_ylim(len(labels) - 0.5, -0.5)
    panels[1].set_xlabel(f"drop in the {value}: top bins less random spans")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=2)
    return figure
