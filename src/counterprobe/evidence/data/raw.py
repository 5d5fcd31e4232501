"""Texts or recordings as samples without features, and the recording that each one names."""

import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from counterprobe.errors import InputError
from counterprobe.evidence.data.columns import Block, as_text, settled, whole_number
from counterprobe.evidence.data.formats import natural_order
from counterprobe.evidence.data.independence import CLIP_MARK
from counterprobe.evidence.data.layouts import ARRAY_LAYOUTS, IN_MEMORY, read_blocks, some
from counterprobe.evidence.data.reader import dataset_of
from counterprobe.evidence.data.samples import Dataset, Fault, Sample
from counterprobe.evidence.data.table import FILES, TEXTS, read_table
from counterprobe.evidence.data.video import find_video
from counterprobe.inputs.tables import parquet_files
from counterprobe.inputs.text import visible_files
from counterprobe.inputs.video import RECORDING_SUFFIXES
from counterprobe.options import named_columns

_OF_ARRAYS = (".npz", ".npy", ".pkl", ".pickle")
_SECOND_TEXT = re.compile(rf"({'|'.join(TEXTS)})_?(2|b|pair)|question|hypothesis")


def read_raw(
    source: str | Path | Mapping[str, Any],
    modality: str,
    videos: str | Path | None,
    columns: Mapping[str, str] | Sequence[str] | None = None,
    layout: str | None = None,
    classes: Sequence[str] = (),
) -> Dataset:
    """For a classifier. Each sample has its `transcript` or its `file`, or else a `fault`."""
    path = IN_MEMORY if isinstance(source, Mapping) else Path(source).expanduser()
    chosen, needed = named_columns(columns), "text" if modality == "text" else "file"
    is_folder = path.is_dir() and not parquet_files(path)
    if is_folder and needed == "file":
        return read_recordings(path, None, chosen, layout)[0]
    is_arrays = path is IN_MEMORY or is_folder or path.suffix.lower() in _OF_ARRAYS
    if layout in ARRAY_LAYOUTS or (is_arrays and not layout):
        arrays = source if isinstance(source, Mapping) else path
        blocks = [_with(needed, block) for block in read_blocks(arrays, (), chosen, layout)]
    else:
        blocks = [read_table(path, needed, chosen, layout, classes)]
    if needed == "file":
        return _Folder(Path(videos or path.parent).expanduser(), takes_paths=True).read(
            path, blocks
        )
    data = dataset_of(path, blocks, ())
    second = next(filter(_SECOND_TEXT.fullmatch, data.samples[0].fields), None)
    if second and "text" not in chosen:
        raise InputError(
            f"{path} seems to hold pairs of texts, since it also has {second}, and a classifier is "
            "given one text. If one alone is its input, name it with --column text=NAME."
        )
    return data


def read_recordings(
    folder: Path, labels: Path | None, chosen: Mapping[str, str], layout: str | None
) -> tuple[Dataset, list[str]]:
    """A sample for each row of `labels`, or else for each recording; and the other recordings."""
    recordings = _Folder(folder)
    if labels:
        block = read_table(labels, "file", chosen, layout, ())
    elif chosen or layout:
        raise InputError("--column and --layout describe a table. Name it, or leave them out.")
    else:
        block = Block({"file": np.array([f.as_posix() for f in recordings.files])}, str(folder), "")
    data = recordings.read(labels or folder, [block])
    for file, rows in Counter(sample.file for sample in data.samples).items():
        if file and rows > 1:
            raise InputError(f"{labels} has several rows for {file.name}. Keep one.")

    def findable(sample: Sample) -> Sample:
        """With an id that leads `--videos` to its file again."""
        if sample.file is None:
            return sample
        name = sample.file.relative_to(folder)
        ids = [sample.id] if labels else []
        ids += [name.with_suffix("").as_posix(), name.as_posix()]
        fitting = (id for id in ids if find_video(folder, id) == sample.file)
        return replace(sample, id=next(fitting, ids[-1]))

    strays = [file.as_posix() for file in recordings.files if file not in recordings.named]
    return replace(data, samples=[findable(sample) for sample in data.samples]), strays


def _with(needed: str, block: Block) -> Block:
    """The block with its texts or files under `needed`, and without what goes with features."""
    names = TEXTS if needed == "text" else (*FILES, "id")
    kept = {k: a for k, a in block.columns.items() if a.ndim < 2 or "label" in k or k == "id"}
    strings = {k: a for k, a in kept.items() if a.ndim == 1 and a.dtype.kind in "SUO"}
    cells = settled(Block(strings, block.place), {}, {needed: names}).columns.get(needed)
    if cells is None:
        raise InputError(
            f"{block.place} has no {needed} for the classifier, only {some(list(block.columns))}. "
            f"Name a key with one string for each sample, as in --column {needed}=NAME."
        )
    cells = np.array([as_text(cell).strip() for cell in cells], object)
    faults = {n: ("empty", f"Its {needed} is empty.") for n, cell in enumerate(cells) if not cell}
    key = "raw_text" if needed == "text" else "file"
    return replace(block, columns=kept | {key: cells}, faults=faults)


class _Folder:
    """The recordings under a folder, which is searched only when a name calls for it.

    With `takes_paths`, a name that is a file's path from there needs no search: a table of paths
    may lie in a folder that is far too large for one.
    """

    def __init__(self, path: Path, takes_paths: bool = False) -> None:
        if not path.is_dir():
            raise InputError(f"{path} is not a folder. Name the folder that holds the recordings.")
        self._path, self._takes_paths = path, takes_paths
        self.named: set[Path] = set()

    @cached_property
    def files(self) -> list[Path]:
        files = [f.relative_to(self._path) for f in visible_files(self._path, RECORDING_SUFFIXES)]
        return sorted(files, key=lambda file: natural_order(file.as_posix()))

    def read(self, source: Path, blocks: Sequence[Block]) -> Dataset:
        """The blocks' samples, each with the recording that its `file` names."""
        names = [as_text(cell) for block in blocks for cell in block.columns["file"]]
        found = [self._find(name) if name else None for name in names]
        if not any(isinstance(file, Path) for file in found):
            held = "none"
            if self.files:
                held = f"files such as {self.files[0]}, and none called {names[0]!r}"
            raise InputError(
                f"No recording was found in {self._path}: it holds {held}. Name the folder of the "
                "recordings, and the column of their names with --column file=NAME."
            )
        blocks = [replace(b, columns={"id": b.columns["file"]} | b.columns) for b in blocks]
        data = dataset_of(source, blocks, ())
        samples = [
            replace(s, file=file) if isinstance(file, Path) else replace(s, fault=file or s.fault)
            for s, file in zip(data.samples, found, strict=True)
        ]
        return replace(data, samples=samples)

    def _find(self, name: str) -> Path | Fault:
        # Unlike Path.is_file, this takes a name that is too long.
        if self._takes_paths and os.path.isfile(self._path / name):  # noqa: PTH113
            return self._path / name
        self.named.update(files := self._matches(name))
        if len(files) > 1:
            both = " and ".join(file.as_posix() for file in files[:2])
            return "several_files", f"It could be {both}. Write the file's whole name in the table."
        return self._path / files[0] if files else ("no_file", "No recording has this name.")

    def _matches(self, name: str) -> list[Path]:
        """A name may lack the suffix or the upper folders, or begin with the folder's own path."""
        parts, top = PurePosixPath(name.replace("\\", "/")).parts, _plain(self._path.resolve().name)
        inside = ["/".join(parts[n + 1 :]) for n, part in enumerate(parts) if _plain(part) == top]
        for end in ("/".join(parts), name.replace(CLIP_MARK, "/"), *inside, whole_number(name)):
            if files := self._by_end.get(_plain(end)):
                exact = [f for f in files if end in (f.as_posix(), f.with_suffix("").as_posix())]
                return exact or files
        return []

    @cached_property
    def _by_end(self) -> dict[str, list[Path]]:
        by_end = defaultdict(list)
        for file in self.files:
            for parts in (file.parts, file.with_suffix("").parts):
                for start in range(len(parts)):
                    by_end[_plain("/".join(parts[start:]))].append(file)
        return by_end


def _plain(name: str) -> str:
    """macOS stores accents apart from their letters, and Windows ignores case."""
    return unicodedata.normalize("NFC", name).casefold()
