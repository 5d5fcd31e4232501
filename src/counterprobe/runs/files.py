"""Writing files: never half of one, and never over one that someone else wrote.

Each folder that a command writes has a ledger, with a line for every version of every file that
was written there. A file may be replaced or removed only while it still has the content of one of
those lines. The line is stored before the file takes its name, so a kill at any moment leaves a
file that the ledger knows.
"""

import json
import os
import stat
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from filelock import FileLock, Timeout

from counterprobe.errors import InputError, RunError
from counterprobe.inputs.digests import LEDGER, as_json, content_digest
from counterprobe.privacy import public
from counterprobe.runs import migrate

LOCK = ".counterprobe.lock"

_FIRST_LINE = b'{"format": 1, "about": "What counterprobe wrote here, and so may replace."}'
_SCRATCH = f".counterprobe-{'[0-9a-f]' * 32}.part"
_BLOCK = 1 << 20


class _Version(NamedTuple):
    size: int
    modified: int
    start: str
    digest: str


class _Ledger:
    """What one kind of command wrote in one folder and below."""

    def __init__(self, folder: Path, writer: str) -> None:
        self.folder, self._writer = folder, writer
        self.versions: dict[str, list[_Version]] = {}
        path = folder / LEDGER
        if not os.path.lexists(path):
            return
        if path.is_symlink() or not path.is_file():
            refuse(path)
        content = path.read_bytes()
        # A full disk may have cut the first line, and a power cut may have left zeros.
        if not _FIRST_LINE.startswith(content.partition(b"\n")[0].rstrip(b"\r\0")):
            refuse(path)
        for line in content.splitlines()[1:]:
            with suppress(ValueError, TypeError):
                by, name, *entry = json.loads(line)
                if by == writer and migrate.is_certain(entry[4:]):
                    self.versions.setdefault(name, []).append(_Version(*entry[:4]))

    def add(self, path: Path, version: _Version) -> None:
        line = f"\n{json.dumps([self._writer, self.name(path), *version])}".encode()
        with writing(self.folder / LEDGER), (self.folder / LEDGER).open("ab") as file:
            file.write((b"" if file.tell() else _FIRST_LINE) + line)
            file.flush()
            os.fsync(file.fileno())
        self.of(path).append(version)

    def of(self, path: Path) -> list[_Version]:
        return self.versions.setdefault(self.name(path), [])

    def owns(self, path: Path, *, quickly: bool = False) -> bool:
        """`quickly` trusts an unchanged size and time, and lets a copy pass that may be cut."""
        versions = self.of(path)
        try:
            status, last = path.lstat(), versions[-1]
        except (OSError, IndexError):
            return False
        if not stat.S_ISREG(status.st_mode):
            return False
        alike = [version for version in versions if version.size == status.st_size]
        if quickly and any(version.modified == status.st_mtime_ns for version in alike):
            return True
        if alike and content_digest(path) in (version.digest for version in alike):
            return True
        return quickly and status.st_size < last.size and last.start.startswith(_start(path))

    def name(self, path: Path) -> str:
        # Not relative_to, which takes seconds for a large run's files.
        return "/".join(path.absolute().parts[len(self.folder.parts) :])


_open_ledgers: list[_Ledger] = []


@contextmanager
def recording(folder: Path, writer: str) -> Iterator[None]:
    """Keep one ledger in `folder` for all that is written in it and below.

    Outside such a block, a file's ledger lies beside it. One `writer` cannot replace the files of
    another.
    """
    with _writable(folder):
        folder.mkdir(parents=True, exist_ok=True)
        ledger = _Ledger(folder.absolute(), writer)
    _open_ledgers.append(ledger)
    try:
        yield
    finally:
        _open_ledgers.remove(ledger)


@contextmanager
def claimed(folder: Path, writer: str) -> Iterator[None]:
    """`recording`, with `folder` held against other processes. The lock dies with its holder."""
    path = folder / LOCK
    lock = FileLock(path, timeout=0)
    with _writable(folder):
        if os.path.lexists(path) and (not path.is_file() or path.lstat().st_size):
            refuse(path)
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except Timeout:
            raise InputError(
                f"Another process is writing to {folder}. Wait for it, or choose another --out."
            ) from None
    try:
        with recording(folder, writer):
            ledger = _ledger_of(path)
            for parent in {".", *(name.rpartition("/")[0] for name in ledger.versions)}:
                for left_by_a_kill in (folder / parent).glob(_SCRATCH):
                    left_by_a_kill.unlink(missing_ok=True)
            yield
    finally:
        lock.release()


def require_ours(folder: Path, patterns: Iterable[str]) -> None:
    """Before any work, refuse a file in `folder` that is not ours and that a pattern matches."""
    ledger = _ledger_of(folder / LEDGER)
    for pattern in patterns:
        for parent in Path(pattern).parents:
            if os.path.lexists(folder / parent) and not (folder / parent).is_dir():
                refuse(folder / parent)
        # Not globbed, since a plain name would then miss a broken link.
        inner, _, name = pattern.rpartition("/")
        listed = (folder / inner).iterdir() if (folder / inner).is_dir() else ()
        for path in (path for path in listed if fnmatch(path.name, name)):
            if not ledger.owns(path, quickly=True):
                refuse(path)


def require_writable(*paths: Path) -> None:
    """Before any work, refuse if one of `paths` exists and is not ours."""
    for path in paths:
        if os.path.lexists(path) and not _ledger_of(path).owns(path, quickly=True):
            refuse(path)


def written(folder: Path) -> list[Path]:
    """Where files were written in `folder` and below, whatever is there now."""
    ledger = _ledger_of(folder / LEDGER)
    start = ledger.name(folder / LEDGER).removesuffix(LEDGER)
    names = (name for name, versions in ledger.versions.items() if versions)
    return [folder / name.removeprefix(start) for name in names if name.startswith(start)]


def listed(folder: Path, writer: str) -> set[str]:
    """The names under which `writer` wrote in `folder`, by the ledger there."""
    return set(_Ledger(folder.absolute(), writer).versions)


@contextmanager
def superseding(folder: Path) -> Iterator[None]:
    """At the end, remove those of our files in `folder` that the block did not write again."""
    before = {path: path.stat().st_ino for path in written(folder) if path.is_file()}
    yield
    remove(*(path for path in before if path.exists() and path.stat().st_ino == before[path]))


def remove(*paths: Path) -> None:
    """Remove those of `paths` that we wrote, and leave any other."""
    for path in paths:
        if _ledger_of(path).owns(path):
            with writing(path):
                path.unlink()


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path that becomes `path` once it is completely written."""
    scratch = path.with_name(f".counterprobe-{uuid.uuid4().hex}.part")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield scratch
            with scratch.open("rb+") as file:
                os.fsync(file.fileno())
            ledger = _ledger_of(path)
            if os.path.lexists(path) and not ledger.owns(path):
                if not path.is_file() or not _begins_with(scratch, path):
                    refuse(path)
                if path.stat().st_size == scratch.stat().st_size:
                    return
                if path.is_symlink():
                    refuse(path)
            status = scratch.stat()
            version = _Version(
                status.st_size, status.st_mtime_ns, _start(scratch), content_digest(scratch)
            )
            if not any(known[2:] == version[2:] for known in ledger.of(path)):
                ledger.add(path, version)
            scratch.replace(path)
        finally:
            scratch.unlink(missing_ok=True)


def write_bytes(path: Path, content: bytes) -> None:
    with replacing(path) as scratch:
        scratch.write_bytes(content)


def write_json(path: Path, value: Any) -> None:
    """Without the user's folders and secrets, since these files go along with a report."""
    text = json.dumps(public(as_json(value)), indent=2, ensure_ascii=False)
    write_bytes(path, f"{text}\n".encode(errors="backslashreplace"))


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a failure to write `path` into a message with the remedy."""
    try:
        yield
    except OSError as error:
        raise RunError(
            f"Cannot write {path}: {error.strerror or error}. Free some space or change the "
            "permissions, then repeat the command. Finished work is kept."
        ) from error


def refuse(path: Path) -> NoReturn:
    raise InputError(
        f"{path} was not written by this command, or has been changed since, and going on would "
        "overwrite it or mix it with the results. Move it away, or write somewhere else."
    )


@contextmanager
def _writable(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot write in {folder}: {error}. Choose another folder.") from None


def _ledger_of(path: Path) -> _Ledger:
    path = path.absolute()
    around = [ledger for ledger in _open_ledgers if path.is_relative_to(ledger.folder)]
    if not around:
        return _Ledger(path.parent, "file")
    return max(reversed(around), key=lambda ledger: len(ledger.folder.parts))


def _start(path: Path) -> str:
    with path.open("rb") as file:
        return file.read(8).hex()


def _begins_with(path: Path, start: Path) -> bool:
    """Then nothing is lost when `path` replaces `start`, which may be a copy that was cut."""
    with path.open("rb") as whole, start.open("rb") as part:
        return all(whole.read(len(b)) == b for b in iter(lambda: part.read(_BLOCK), b""))
