"""An append-only file of results, in which a damaged entry costs only itself."""

import json
import os
import struct
import time
import zlib
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa

from counterprobe.inputs.digests import as_json
from counterprobe.runs.files import refuse, writing
from counterprobe.runs.results import Result, Skip

_MARK = b"CPJ1"
# The mark, the sizes of the description and of the tables, and the checksum of both.
_FRAME = struct.Struct("<4sQQI")
_SECONDS_BETWEEN_SYNCS = 1.0


class Journal:
    """The results of one stage, by key."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._offsets: dict[int, int] = {}
        self._files: dict[int, dict[str, int]] = {}
        self._end = 0
        self._synced = time.monotonic()
        self.skips: dict[int, list[Skip]] = {}
        self.with_tables: set[int] = set()
        if path.is_file():
            with path.open("rb") as file:
                self._scan(file)

    def has(self, key: int, folder: Path) -> bool:
        """Whether the result is stored, and the files that came with it are still whole."""
        return key in self._offsets and all(
            (folder / name).is_file() and (folder / name).stat().st_size == size
            for name, size in self._files.get(key, {}).items()
        )

    def holds_work(self) -> bool:
        """Whether there is more here than skips."""
        return bool(self.with_tables or self._files)

    def append(self, result: Result) -> None:
        streams = {name: _to_stream(table) for name, table in result.tables.items()}
        description = {
            "key": result.key,
            "tables": {name: len(stream) for name, stream in streams.items()},
            "skips": [asdict(skip) for skip in result.skips],
            "files": {name: len(content) for name, content in result.files.items()},
        }
        description = as_json(description)
        head, body = json.dumps(description).encode(), b"".join(streams.values())
        frame = _FRAME.pack(_MARK, len(head), len(body), zlib.crc32(head + body))
        with writing(self._path):
            if not self._offsets:
                require_journal(self._path)
            self._path.parent.mkdir(exist_ok=True)
            with self._path.open("ab") as file:
                # Whatever follows the last whole entry is the stump of an interrupted write.
                file.truncate(self._end)
                file.write(frame + head + body)
                file.flush()
                if time.monotonic() - self._synced > _SECONDS_BETWEEN_SYNCS:
                    os.fsync(file.fileno())
                    self._synced = time.monotonic()
        self._index(description, self._end)
        self._end += len(frame) + len(head) + len(body)

    def __iter__(self) -> Iterator[Result]:
        """The results in order of key, one in memory at a time."""
        return map(self.read, sorted(self._offsets))

    def read(self, key: int) -> Result:
        with self._path.open("rb") as file:
            file.seek(self._offsets[key])
            _, head_size, _, _ = _FRAME.unpack(file.read(_FRAME.size))
            sizes = json.loads(file.read(head_size))["tables"]
            tables = {
                n: pa.ipc.open_stream(file.read(size)).read_all() for n, size in sizes.items()
            }
        return Result(key, tables, self.skips.get(key, ()))

    def _index(self, description: dict[str, Any], offset: int) -> None:
        key = description["key"]
        self._offsets[key] = offset
        if description["files"]:
            self._files[key] = description["files"]
        self.skips.pop(key, None)
        if description["skips"]:
            self.skips[key] = [Skip(**skip) for skip in description["skips"]]
        if description["tables"]:
            self.with_tables.add(key)

    def _scan(self, file: BinaryIO) -> None:
        size, offset = os.fstat(file.fileno()).st_size, 0
        while offset + _FRAME.size <= size:
            file.seek(offset)
            mark, head_size, body_size, checksum = _FRAME.unpack(file.read(_FRAME.size))
            end = offset + _FRAME.size + head_size + body_size
            if mark == _MARK and end <= size:
                content = file.read(head_size + body_size)
                if zlib.crc32(content) == checksum:
                    self._index(json.loads(content[:head_size]), offset)
                    offset = self._end = end
                    continue
            file.seek(offset + 1)
            window = file.read(1 << 16)
            found = window.find(_MARK)
            offset += 1 + (found if found >= 0 else len(window) - len(_MARK))


def is_journal(path: Path) -> bool:
    """A journal grows too often for the ledger, so it is known by its content, however damaged."""
    if path.is_symlink() or not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(len(_MARK))
    if _MARK.startswith(start) or any(True for _ in Journal(path)):
        return True
    # A power cut can leave a file of the right length and no content.
    return not any(start) and not path.read_bytes().strip(b"\0")


def require_journal(path: Path) -> None:
    if os.path.lexists(path) and not is_journal(path):
        refuse(path)


def _to_stream(table: pa.Table) -> bytes:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue().to_pybytes()
