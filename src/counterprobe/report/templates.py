"""Jinja templates that escape everything they are given, and the one way to show a table."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import jinja2
import pandas as pd
from markupsafe import Markup

from counterprobe.privacy import public
from counterprobe.report import phrases
from counterprobe.report.page import Table, is_tested

_HEADINGS = {"low": "95 % interval, low", "high": "95 % interval, high"}
_MEDIA = {"pdf": "application/pdf", "csv": "text/csv"}
# Longer words, such as paths and digests, may break anywhere.
_LONGEST_WORD = 28
# The letters that fit across a phone, and across a sheet of paper.
_WIDTHS = {"too-wide-for-phones": 42, "too-wide-for-paper": 112}


def render(package: str, template: str, **values: Any) -> Markup:
    """Fill the template that lies in `package`'s own folder. It may call `table(Table)`."""
    return Markup(_environment(package).get_template(template).render(**values))


def in_units(table: Table) -> pd.DataFrame:
    """The rows as a reader gets them: in their units, under headings that name those."""
    units = dict.fromkeys(("low", "high"), table.units.get("effect", "")) | dict(table.units)
    headings = _HEADINGS | dict(table.headings)
    rows, columns = table.rows, {}
    if {"verdict", "p", "high"} <= set(rows) and (rows["verdict"] == "unclear").any():
        # “Unclear, p = 1” would read as the result of a test.
        none = rows["verdict"].isin(["unclear"]) & ~is_tested(rows)
        rows = rows.assign(verdict=rows["verdict"].mask(none, "untested"), p=rows["p"].mask(none))
    for name, values in rows.items():
        unit, heading = units.get(name, ""), headings.get(name, str(name))
        heading += f" ({unit})" if unit else ""
        while heading in columns:
            heading += " "
        scale = phrases.scale_of(unit)
        columns[heading] = values if scale == 1 else values.astype(float) * scale
    return pd.DataFrame({heading: v.reset_index(drop=True) for heading, v in columns.items()})


@dataclass(frozen=True)
class Column:
    """One column of a table, as text."""

    heading: str
    cells: Sequence[str]
    values: Sequence[Any]
    is_numeric: bool

    @cached_property
    def longest_word(self) -> int:
        words = self.cells if self._is_short else " ".join(self.cells).split()
        return max(map(len, [*self.heading.split(), *words]), default=0)

    @cached_property
    def _is_short(self) -> bool:
        """Such cells, like `6.90 %`, stay on one line."""
        return all(len(cell) <= 9 for cell in self.cells)

    @property
    def style(self) -> str:
        if self.is_numeric:
            return "number"
        return "long" if self.longest_word > _LONGEST_WORD else "short" if self._is_short else ""


def columns_of(table: Table) -> list[Column]:
    shown = in_units(table)
    return [
        Column(
            heading,
            [_cell(name, value) for value in values],
            values.tolist(),
            values.infer_objects().dtype.kind in "iuf",
        )
        for name, (heading, values) in zip(table.rows.columns, shown.items(), strict=True)
    ]


def _cell(column: str, value: Any) -> str:
    if pd.api.types.is_scalar(value) and pd.isna(value):
        return "–"
    if pd.api.types.is_bool(value):
        return "yes" if value else "no"
    if pd.api.types.is_float(value):
        return phrases.p_value(value) if column == "p" else phrases.number(value)
    return str(value)


def _too_wide(columns: Sequence[Column]) -> str:
    """The style classes for where this table must be shown as one block per row."""
    letters = sum(2 + (16 if column.style == "long" else column.longest_word) for column in columns)
    return " ".join(name for name, fitting in _WIDTHS.items() if letters > fitting)


def _table(table: Table) -> Markup:
    return render(__package__, "table.html.j2", columns=columns_of(table))


@cache
def _environment(package: str) -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(package, "."),
        autoescape=True,
        finalize=_as_shown,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "number": phrases.number,
        "percent": phrases.percent,
        "p_value": phrases.p_value,
        "data_uri": _data_uri,
        "too_wide": _too_wide,
    }
    environment.globals |= {
        "interval": phrases.interval,
        "counted": phrases.counted,
        "table": _table,
    }
    return environment


def _as_shown(value: object) -> object:
    """Every value passes through here, so that no page holds a folder's name or a secret."""
    if isinstance(value, Markup) or (text := str(value)).startswith("data:"):
        return value
    return public(text)


def _data_uri(content: bytes, kind: str) -> str:
    return f"data:{_MEDIA.get(kind, f'image/{kind}')};base64,{base64.b64encode(content).decode()}"
