"""One look for every figure. The colours are Okabe and Ito's colour-blind safe set.

matplotlib is imported on first use, so that a run starts half a second sooner.
"""

from __future__ import annotations

import io
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from counterprobe.arrays import Floats
from counterprobe.runs.files import write_bytes

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.axis import Axis
    from matplotlib.figure import Figure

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

# At this width, in inches, 8-point labels are 10 pixels high on a phone.
PHONE_WIDTH = 3.9


@contextmanager
def plot_style() -> Iterator[None]:
    """Build and save figures inside this. It leaves the user's own settings as they were."""
    import matplotlib
    from matplotlib import font_manager
    from matplotlib.rcsetup import cycler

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
    with matplotlib.rc_context(), warnings.catch_warnings():
        # It would print the control character itself, which a terminal obeys.
        warnings.filterwarnings("ignore", r"Glyph \d+ \([\x00-\x1f\x7f]")
        matplotlib.rcdefaults()
        matplotlib.rcParams.update(settings)
        yield


def can_wrap(text: str) -> bool:
    """Wrapping takes text between dollar signs for mathematics, whatever the settings say."""
    return text.count("$") < 2


def log_axis(axis: Axis, *, base: int = 10, suffix: str = "") -> None:
    """Label a logarithmic axis in plain text, since its own labels need mathematical text."""
    from matplotlib.ticker import LogLocator, NullLocator

    axis.set_major_locator(LogLocator(base=base))
    axis.set_major_formatter(lambda value, _: f"{value:.3g}{suffix}")
    axis.set_minor_locator(NullLocator())


def percent_axis(axis: Axis) -> None:
    """Label shares in per cent. The axis's own label gives the unit."""
    axis.set_major_formatter(lambda share, _: f"{100 * share:g}".replace("-", "−"))


def ratio_axis(axes: Axes, ratios: Floats) -> None:
    """A logarithmic y axis that shows 1× and all the finite `ratios`."""
    from matplotlib.ticker import MaxNLocator

    shown = np.append(ratios[np.isfinite(ratios) & (ratios > 0)], [0.9, 1.1])
    low, high = shown.min() / 1.1, shown.max() * 1.1
    axes.set(yscale="log", ylim=(low, high))
    log_axis(axes.yaxis, base=2 if high / low < 300 else 10, suffix="×")
    if high / low < 4:
        axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))


def save_figure(figure: Figure, stem: Path) -> dict[str, bytes]:
    """Write `stem.png` and `stem.pdf`, and return their contents by `png` and `pdf`."""
    engine = figure.get_layout_engine()
    contents = {"png": _drawn(figure, format="png")}
    # Laying the figure out takes as long as drawing it, and once is enough.
    figure.set_layout_engine("none")
    # Without a date, the same figure is the same file.
    contents["pdf"] = _drawn(figure, format="pdf", metadata={"CreationDate": None})
    figure.set_layout_engine(engine or "none")
    for kind, content in contents.items():
        write_bytes(stem.with_name(f"{stem.name}.{kind}"), content)
    return contents


def for_a_phone(figure: Figure) -> bytes | None:
    """A PNG with the panels below one another, or None if they do not fit. It spoils `figure`."""
    panels: dict[tuple[int, int], list[Axes]] = defaultdict(list)
    specs = {axes: spec for axes in figure.axes if (spec := axes.get_subplotspec())}
    if figure.subfigs or len({id(spec.get_gridspec()) for spec in specs.values()}) != 1:
        return None
    for axes, spec in specs.items():
        panels[spec.rowspan.start, spec.colspan.start].append(axes)
    _stack(figure, [panels[corner] for corner in sorted(panels)])
    with warnings.catch_warnings():
        # A layout that fails is found below.
        warnings.simplefilter("ignore")
        picture = _drawn(figure, format="png", dpi=200)
    return picture if _fits(figure) else None


def _stack(figure: Figure, panels: list[list[Axes]]) -> None:
    width, height = figure.get_size_inches()
    boxes = [group[0].get_position() for group in panels]
    columns = 2 if len(panels) > 2 and max(box.width for box in boxes) * width < 1.7 else 1
    heights = [box.height * height for box in boxes[::columns]]
    rows_before = len({round(box.y1, 2) for box in boxes})
    margin = 0.9 * max(len(heights) - rows_before, 0)
    figure.set_size_inches(
        PHONE_WIDTH, sum(heights) + max(height - sum(heights[:rows_before]), 0.6) + margin
    )
    grid = figure.add_gridspec(len(heights), columns, height_ratios=heights)
    for index, group in enumerate(panels):
        for axes in group:
            axes.set_subplotspec(grid[divmod(index, columns)])
        axes = group[0]
        siblings = axes.get_shared_y_axes().get_siblings(axes)
        if len(siblings) > 1 and index % columns == 0:
            axes.tick_params(labelleft=True)
            axes.set_ylabel(axes.get_ylabel() or max(other.get_ylabel() for other in siblings))
        title = axes.get_title("left")
        axes.set_title(title, loc="left", wrap=can_wrap(title))
        axes.xaxis.label.set_wrap(can_wrap(axes.get_xlabel()))
    for legend in list(figure.legends):
        labels = [text.get_text() for text in legend.get_texts()]
        handles = [handle for handle in legend.legend_handles if handle]
        legend.remove()
        columns = 2 if max(map(len, labels), default=0) <= 24 else 1
        figure.legend(handles, labels, loc="outside lower center", ncols=columns)
        figure.set_figheight(figure.get_figheight() + 0.12 * len(labels) / columns)


def _fits(figure: Figure) -> bool:
    drawn = figure.get_tightbbox()
    if drawn.x0 < -0.03 or drawn.x1 > PHONE_WIDTH + 0.03:
        return False
    for axes in (axes for axes in figure.axes if axes.get_subplotspec() and axes.axison):
        low, high = sorted(axes.get_xlim())
        labels = [label for label in axes.get_xticklabels() if label.get_text()]
        boxes = [t.get_window_extent() for t in labels if low <= t.get_position()[0] <= high]
        crowded = any(first.overlaps(second) for first, second in pairwise(boxes))
        if crowded or axes.get_position().width * PHONE_WIDTH < 1:
            return False
    return True


def _drawn(figure: Figure, **options: Any) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, **options)
    return buffer.getvalue()
