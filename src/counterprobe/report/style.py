"""One look for every figure. The colours are Okabe and Ito's colour-blind safe set."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import matplotlib
import numpy as np
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.rcsetup import cycler
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from counterprobe.arrays import Floats

TARGET = "#D55E00"
CONTROL = "#0072B2"
NEUTRAL = "#6B6B6B"
PALETTE = (TARGET, CONTROL, "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")

# matplotlib's own font has no Chinese, so the usual system fonts stand behind it.
_FONTS = (
    "DejaVu Sans",
    "Noto Sans CJK SC",
    "Noto Sans CJK JP",
    "PingFang SC",
    "Microsoft YaHei",
    "Arial Unicode MS",
)


@contextmanager
def plot_style() -> Iterator[None]:
    """Build and save figures inside this. It leaves the user's own settings as they were."""
    installed = set(font_manager.get_font_names())
    settings: Any = {
        "font.family": [font for font in _FONTS if font in installed],
        "font.size": 9,
        # Users' text may hold a dollar sign.
        "text.parse_math": False,
        "axes.prop_cycle": cycler(color=list(PALETTE)),
        "axes.spines.top": False,
        "axes.spines.right": False,
        "axes.titlelocation": "left",
        "axes.titlesize": 10,
        "figure.constrained_layout.use": True,
        "legend.frameon": False,
        "legend.fontsize": 8,
        "lines.linewidth": 1.5,
        "savefig.dpi": 200,
        # Journals refuse Type 3 fonts.
        "pdf.fonttype": 42,
    }
    with matplotlib.rc_context():
        matplotlib.rcdefaults()
        matplotlib.rcParams.update(settings)
        yield


def log_axis(axis: Axis, *, base: int = 10, suffix: str = "") -> None:
    """Label a logarithmic axis in plain text, since its own labels need mathematical text."""
    axis.set_major_locator(LogLocator(base=base))
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:.3g}{suffix}"))
    axis.set_minor_locator(NullLocator())


def ratio_axis(axes: Axes, ratios: Floats) -> None:
    """A logarithmic y axis that shows 1× and all the finite `ratios`."""
    shown = np.append(ratios[np.isfinite(ratios) & (ratios > 0)], [0.9, 1.1])
    low, high = shown.min() / 1.1, shown.max() * 1.1
    axes.set(yscale="log", ylim=(low, high))
    log_axis(axes.yaxis, base=2 if high / low < 300 else 10, suffix="×")
    if high / low < 4:
        axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
