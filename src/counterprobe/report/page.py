"""What a study puts on its report. Every string is plain text, except in `Html`."""

from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd
from markupsafe import Markup
from matplotlib.figure import Figure


@dataclass(frozen=True)
class Text:
    text: str


@dataclass(frozen=True)
class Bullets:
    items: Sequence[str]


@dataclass(frozen=True)
class Table:
    rows: pd.DataFrame
    caption: str = ""
    folded: bool = False
    """Show only the caption until it is clicked."""


@dataclass(frozen=True)
class Plot:
    """A figure, which is also saved as `figures/NAME.png` and `.pdf`."""

    name: str
    figure: Figure
    caption: str


@dataclass(frozen=True)
class Html:
    """The output of a study's own template; see `templates.render`."""

    markup: Markup


Block = Text | Bullets | Table | Plot | Html


@dataclass(frozen=True)
class Section:
    title: str
    blocks: Sequence[Block]


@dataclass(frozen=True)
class Page:
    """The findings and warnings come first by themselves, and the skips after `sections`."""

    title: str
    subtitle: str
    sections: Sequence[Section]
    method: Sequence[str]
    caveats: Sequence[str]
    headlines: Sequence[str] = ()
    """The findings that lead the page; by default the first."""
