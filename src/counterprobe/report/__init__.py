"""One self-contained HTML page from findings, tables and figures, and the shared plot style."""

from counterprobe.report.page import Bullets, Html, Page, Plot, Section, Table, Text
from counterprobe.report.phrases import (
    counted,
    interval,
    listed,
    number,
    p_value,
    percent,
    ranges,
    shortened,
)

__all__ = [
    "Bullets",
    "Html",
    "Page",
    "Plot",
    "Section",
    "Table",
    "Text",
    "counted",
    "interval",
    "listed",
    "number",
    "p_value",
    "percent",
    "ranges",
    "shortened",
]
