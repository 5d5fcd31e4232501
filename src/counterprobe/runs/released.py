"""Telling our files from the user's, by their content, where a release kept no ledger."""

import base64
import csv
import io
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import pandas as pd

from counterprobe.errors import InputError
from counterprobe.runs.files import Certainty, inherit
from counterprobe.runs.folder import CAPTIONS, JOURNALS, MANIFEST, REPORT, SUMMARY, journals_in
from counterprobe.runs.journal import Journal

_Found = Iterator[tuple[Path, Certainty]]

_MARK_OF_A_REPORT = b"content=\"default-src 'none'; img-src data:; style-src 'unsafe-inline';"
_STARTS = {
    ".jpg": rb"\xff\xd8",
    ".json": rb"\{",
    ".md": rb"# ",
    ".npz": rb"PK",
    ".parquet": rb"PAR1",
    ".pt": rb"PK",
    ".safetensors": rb"(?s).{8}\{",
    ".svg": rb"<(svg|\?xml)",
    ".txt": rb"The router's",
}
# A command wrote its exports in one go, so one that is much newer than the rest was edited.
_SECONDS_TO_EXPORT = 300


def is_released(manifest: Mapping[str, Any]) -> bool:
    return manifest["format"] == 1


def misread(folder: Path, difference: str) -> InputError:
    """For work whose input has the same bytes, and is no longer read as it was."""
    return InputError(
        f"{folder} is from an earlier release, which read this input less correctly "
        f"({difference}). Choose another --out."
    )


def is_manifest(path: Path) -> bool:
    content = _json(path)
    # A newer format is refused as such when it is read.
    newer = isinstance(content.get("format"), int) and content["format"] > 1
    return {"format", "study", "state", "settings", "inputs"} <= content.keys() or newer


def recognise_run(folder: Path) -> dict[Path, Certainty]:
    if not is_manifest(folder / MANIFEST):
        return {}
    found = dict([*_results(folder), *_tables(folder), *_report(folder)])
    found[folder / MANIFEST] = "certain"
    return {path: how for path, how in found.items() if path.is_file() and not path.is_symlink()}


def inherit_exports(folder: Path, patterns: Sequence[str], *, run: Path | None = None) -> None:
    """Count as ours what an earlier release wrote outside its run folders, under these names.

    They must look as it wrote them, and lie beside its finished `run`, or else be all there.
    """
    matches = [[path for path in folder.glob(pattern) if _is_export(path)] for pattern in patterns]
    if run:
        manifest = _json(run / MANIFEST)
        vouched = manifest.get("state") == "complete" and is_released(manifest)
    else:
        vouched = all(matches)
    if vouched and (times := {path: path.stat().st_mtime for own in matches for path in own}):
        last = min(times.values()) + _SECONDS_TO_EXPORT
        # Tensors cannot be told from a user's, so they give way only to the same bytes.
        inherit(
            {
                path: "possible" if path.suffix == ".pt" else "likely"
                for path, time in times.items()
                if time <= last
            }
        )


def _is_export(path: Path) -> bool:
    if path.suffix not in (".csv", ".pdf", ".png") or not path.is_file():
        return _starts_well(path)
    content = path.read_bytes()
    if path.suffix != ".csv":
        return _is_our_pdf(content) if path.suffix == ".pdf" else b"Matplotlib" in content[:256]
    # An editor or a spreadsheet that saves a table leaves other quotes, line ends or rows.
    again = io.StringIO()
    with suppress(csv.Error, ValueError):
        rows = list(csv.reader(io.StringIO(content.decode("utf-8-sig"), newline="")))
        csv.writer(again, lineterminator=os.linesep).writerows(rows)
        return len(set(map(len, rows))) == 1 and again.getvalue().encode("utf-8-sig") == content
    return False


def _is_our_pdf(content: bytes) -> bool:
    # Matplotlib dates a figure unless told not to, and an editor that saves one does too.
    return b"Matplotlib" in content and b"Date" not in content and content.endswith(b"%%EOF\n")


def _results(folder: Path) -> _Found:
    if _json(folder / MANIFEST).get("state") != "running":
        return
    # A kill may have come between a file and its entry in the journal.
    for pattern in ("*.npz", "*.safetensors", "*/*.safetensors"):
        yield from ((path, "possible") for path in folder.glob(pattern) if _starts_well(path))
    numbered = folder.glob(f"*/{'[0-9]' * 5}*")
    yield from ((path, "likely") for path in numbered if _starts_well(path))
    yield from ((path, "certain") for path in (folder / JOURNALS).glob("encode*.float32"))
    for journal in map(Journal, journals_in(folder)):
        for name, size in journal.files():
            if _starts_well(path := folder / name) and path.stat().st_size <= size:
                yield path, "likely" if path.stat().st_size == size else "possible"


def _tables(folder: Path) -> _Found:
    if {"format", "study", "complete", "counts"} <= _json(folder / SUMMARY).keys():
        yield folder / SUMMARY, "certain"
    for path in filter(_starts_well, folder.glob("tables/*.parquet")):
        yield path, "certain" if path.stem == "skipped" else "likely"
        if (copy := path.with_suffix(".csv")).is_file():
            with suppress(ValueError, OSError):
                expected = pd.read_parquet(path).to_csv(index=False).encode("utf-8-sig")
                # A copy has a quote before text that would run as a formula.
                if copy.read_bytes().replace(b"'", b"") == expected.replace(b"'", b""):
                    yield copy, "certain"


def _report(folder: Path) -> _Found:
    page = (folder / REPORT).read_bytes() if (folder / REPORT).is_file() else b""
    if _MARK_OF_A_REPORT in page and page.rstrip().endswith(b"</html>"):
        yield folder / REPORT, "certain"
    if _json(folder / CAPTIONS).keys() == {"format", "figures"}:
        yield folder / CAPTIONS, "certain"
    listed = json.dumps(_json(folder / CAPTIONS))
    for png in folder.glob("figures/*.png"):
        image = png.read_bytes() if png.is_file() else b""
        drawn = b"Matplotlib" in image[:256]
        if drawn and base64.b64encode(image) in page:
            yield png, "certain"
        elif drawn and not page and f'"name": "{png.stem}"' in listed:
            yield png, "likely"
    for pdf in folder.glob("figures/*.pdf"):
        content = pdf.read_bytes() if pdf.is_file() and f'"name": "{pdf.stem}"' in listed else b""
        if _is_our_pdf(content):
            yield pdf, "certain"


def _starts_well(path: Path) -> bool:
    if path.suffix not in _STARTS or not path.is_file():
        return False
    with path.open("rb") as file:
        return re.match(_STARTS[path.suffix], file.read(16)) is not None


def _json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return content if isinstance(content, dict) else {}
