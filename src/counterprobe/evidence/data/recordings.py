"""The recordings in a folder, and which of them a table's row names."""

import os
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath

import numpy as np

from counterprobe.errors import InputError
from counterprobe.evidence.data.columns import Block
from counterprobe.evidence.data.formats import natural_order
from counterprobe.evidence.data.independence import CLIP_MARK
from counterprobe.evidence.data.labels import whole_number
from counterprobe.evidence.data.reader import dataset_of
from counterprobe.evidence.data.samples import Dataset
from counterprobe.evidence.data.table import Fault, read_table
from counterprobe.evidence.data.video import find_video
from counterprobe.inputs.video import RECORDING_SUFFIXES


def read_recordings(
    folder: Path, labels: Path | None, chosen: Mapping[str, str], layout: str | None
) -> tuple[Dataset, list[Path | Fault], list[str]]:
    """A sample for each row of `labels`, or else for each recording; its file; the other files.

    A sample's id leads `--videos` to its file again.
    """
    files = _recordings_in(folder)
    names = [file.as_posix() for file in files]
    if labels is None and (chosen or layout):
        raise InputError("--column and --layout describe a table. Name it, or leave them out.")
    block = Block({"file": np.array(names)}, str(folder), layout="")
    faults: list[Fault | None] = [None] * len(files)
    if labels:
        block, faults = read_table(labels, "file", chosen, layout, ())
    names = [str(name) for name in block.columns["file"]]
    found = _matches(folder, files, names)
    paths = [f or _one_of(folder, own) for f, own in zip(faults, found, strict=True)]
    _require_some(folder, files, names, paths)
    if twice := [p for p, n in Counter(paths).items() if isinstance(p, Path) and n > 1]:
        raise InputError(f"{labels} has several rows for {twice[0].name}. Keep one.")
    block.columns.setdefault("id", block.columns["file"])
    data, samples = dataset_of(labels or folder, [block], ()), []
    for sample, path in zip(data.samples, paths, strict=True):
        if isinstance(path, Path):
            own = path.relative_to(folder)
            ids = (*[sample.id] * bool(labels), own.with_suffix("").as_posix(), own.as_posix())
            sample = replace(
                sample, id=next((i for i in ids if find_video(folder, i) == path), ids[-1])
            )
        samples.append(sample)
    used = {file for own in found for file in own}
    return replace(data, samples=samples), paths, [f.as_posix() for f in files if f not in used]


def find_files(folder: Path, names: Sequence[str]) -> list[Path | Fault]:
    """For each name, the file at that path or the one recording in the folder that it names."""
    # Unlike Path.is_file, this takes a name that is too long.
    direct = {name: folder / name for name in names if os.path.isfile(folder / name)}  # noqa: PTH113
    # A table of paths may lie in a folder that is far too large to search.
    files = _recordings_in(folder) if set(filter(None, names)) - set(direct) else []
    found = zip(names, _matches(folder, files, names), strict=True)
    paths = [direct.get(name) or _one_of(folder, own) for name, own in found]
    _require_some(folder, files, names, paths)
    return paths


def _one_of(folder: Path, found: Sequence[Path]) -> Path | Fault:
    if len(found) > 1:
        both = " and ".join(file.as_posix() for file in found[:2])
        return "several_files", f"It could be {both}. Write the file's whole name in the table."
    return folder / found[0] if found else ("no_file", "No recording has this name.")


def _require_some(
    folder: Path, files: Sequence[Path], names: Sequence[str], paths: Sequence[Path | Fault]
) -> None:
    if not any(isinstance(path, Path) for path in paths):
        has = f"files such as {files[0]}, and none called {names[0]!r}" if files else "none"
        raise InputError(
            f"No recording was found in {folder}: it holds {has}. Name the folder of the "
            "recordings, and the column of their names with --column file=NAME."
        )


def _recordings_in(folder: Path) -> list[Path]:
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder. Name the folder that holds the recordings.")
    seen, files = set(), list[Path]()
    for parent, folders, names in os.walk(folder, followlinks=True):
        # A link may lead back up.
        seen.add(Path(parent).resolve())
        folders[:] = [f for f in folders if f[0] != "." and Path(parent, f).resolve() not in seen]
        own = (n for n in names if n[0] != "." and n.lower().endswith(RECORDING_SUFFIXES))
        files += [Path(parent, name).relative_to(folder) for name in own]
    return sorted(files, key=lambda file: natural_order(file.as_posix()))


def _plain(name: str) -> str:
    """macOS stores accents apart from their letters, and Windows ignores case."""
    return unicodedata.normalize("NFC", name).casefold()


def _matches(folder: Path, files: Sequence[Path], names: Sequence[str]) -> list[list[Path]]:
    """A name may lack the suffix or the upper folders, or begin with the folder's own path."""
    by_name, top = defaultdict(list), _plain(folder.resolve().name)
    for file in files:
        for parts in (file.parts, file.with_suffix("").parts):
            for start in range(len(parts)):
                by_name[_plain("/".join(parts[start:]))].append(file)

    def named(name: str) -> Iterator[list[Path]]:
        parts = PurePosixPath(name.replace("\\", "/")).parts
        inside = ["/".join(parts[n + 1 :]) for n, part in enumerate(parts) if _plain(part) == top]
        for own in ("/".join(parts), name.replace(CLIP_MARK, "/"), *inside, whole_number(name)):
            found = by_name.get(_plain(own), [])
            yield [f for f in found if own in (f.as_posix(), f.with_suffix("").as_posix())] or found

    return [next(filter(None, named(name)), []) for name in names]
