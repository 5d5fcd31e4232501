"""Writing `report.html` and the figure files."""

import io
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from counterprobe.report.page import Block, Bullets, Page, Plot, Section, Table, Text
from counterprobe.report.phrases import counted, number, p_value
from counterprobe.report.style import plot_style
from counterprobe.report.templates import render
from counterprobe.runs import StoredRun
from counterprobe.runs.files import write_bytes, write_json
from counterprobe.runs.folder import FORMAT

CAPTIONS = "figures/captions.json"

_SKIPS_SHOWN = 200


def write_report(run: StoredRun, describe: Callable[[StoredRun], Page]) -> Path:
    summary = run.summary
    with plot_style():
        if summary["counts"]["done"]:
            page = describe(run)
        else:
            page = Page(f"counterprobe {run.study}", "No sample has a result.", (), (), ())
        sections = [
            *page.sections,
            _skips(run),
            Section("Method", [Text(paragraph) for paragraph in page.method]),
            Section("Caveats", [Bullets(page.caveats)] if page.caveats else []),
            _provenance(run),
        ]
        findings = run.findings
        headlines = page.headlines or list(findings)[:1]
        html = render(
            "counterprobe.report",
            "report.html.j2",
            page=page,
            summary=summary,
            headlines={name: findings[name] for name in headlines},
            others={name: found for name, found in findings.items() if name not in headlines},
            sections=[section for section in sections if section.blocks],
            save=lambda plot: _save_plot(plot, run.path),
            cell=_cell,
            is_numeric=pd.api.types.is_numeric_dtype,
        )
    captions = [
        {
            "name": plot.name,
            "section": section.title,
            "caption": plot.caption,
            "inches": plot.figure.get_figwidth(),
        }
        for section in sections
        for plot in section.blocks
        if isinstance(plot, Plot)
    ]
    write_json(run.path / CAPTIONS, {"format": FORMAT, "figures": captions})
    path = run.path / "report.html"
    write_bytes(path, html.encode(errors="backslashreplace"))
    return path


def save_figure(figure: Figure, stem: Path) -> bytes:
    """Write `stem.png` and `stem.pdf`, and return the PNG."""
    contents = {}
    # Without a date, the same figure is the same file.
    for kind, metadata in (("png", {}), ("pdf", {"CreationDate": None})):
        buffer = io.BytesIO()
        figure.savefig(buffer, format=kind, metadata=metadata)
        contents[kind] = buffer.getvalue()
        write_bytes(stem.with_name(f"{stem.name}.{kind}"), contents[kind])
    return contents["png"]


def _save_plot(plot: Plot, folder: Path) -> bytes:
    return save_figure(plot.figure, folder / "figures" / plot.name)


def _cell(column: str, value: Any) -> str:
    if pd.api.types.is_scalar(value) and pd.isna(value):
        return "–"
    if pd.api.types.is_float(value):
        return p_value(value) if column == "p" else number(value)
    return str(value)


def _skips(run: StoredRun) -> Section:
    skipped, counts = run.table("skipped"), run.summary["counts"]
    used = f"{counts['done']:,} of {counted(counts['total'], 'sample')} gave a result."
    if skipped.empty:
        return Section("Skips", [Text(f"{used} None was skipped.")])
    skipped = skipped.loc[:, (skipped != "").any()]
    keys = [name for name in ("reason", "part") if name in skipped]
    caption = "Each skip"
    if len(skipped) > _SKIPS_SHOWN:
        caption = f"The first {_SKIPS_SHOWN} skips; tables/skipped.parquet has all"
    blocks: list[Block] = [
        Text(used),
        Table(skipped.groupby(keys).size().reset_index(name="samples")),
        Table(skipped.head(_SKIPS_SHOWN), caption, folded=len(skipped) > 10),
    ]
    return Section("Skips", blocks)


def _provenance(run: StoredRun) -> Section:
    def listed(key: str, caption: str) -> Table:
        rows = [(name, str(value)[:300]) for name, value in run.manifest[key].items()]
        return Table(pd.DataFrame(rows, columns=["name", "value"]), caption, folded=True)

    captions = {
        "settings": "Settings",
        "inputs": "Input digests and model revision",
        "recorded": "Recorded while running",
        "versions": "Library versions",
    }
    return Section("Provenance", [listed(key, caption) for key, caption in captions.items()])
