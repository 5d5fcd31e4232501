"""Results as a notebook shows them."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd
from markupsafe import escape

from counterprobe.report.html import CAPTIONS
from counterprobe.report.phrases import number, tally
from counterprobe.report.templates import render
from counterprobe.runs import Finding, StoredRun


def findings_html(findings: Mapping[str, Finding], warnings: Sequence[str]) -> str:
    return _view(findings=findings, warnings=warnings, run=None)


def tables_html(tables: Mapping[str, Any]) -> str:
    """Small tables by caption, each as anything that a DataFrame is made from."""
    return "".join(
        f"<p>{escape(caption)}</p>{pd.DataFrame(rows).to_html(index=False, float_format=number)}"
        for caption, rows in tables.items()
    )


def run_html(run: StoredRun) -> str:
    """The findings, and the figures that lead the report."""
    index = run.path / CAPTIONS
    captions = json.loads(index.read_bytes())["figures"] if index.exists() else []
    figures = [
        figure | {"png": path.read_bytes()}
        for figure in captions
        if figure["section"] == captions[0]["section"]
        and (path := index.with_name(f"{figure['name']}.png")).is_file()
    ]
    summary = run.summary
    return _view(
        findings=run.findings,
        warnings=summary["warnings"],
        run=run,
        tally=tally(summary),
        figures=figures,
    )


def _view(**values: Any) -> str:
    # Left as Markup, it would escape whatever a user joins to it.
    return str(render(__package__, "notebook.html.j2", **values))
