"""Bytes on disk to lines of text."""

import gzip
import io
import json
import os
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from counterprobe.errors import InputError

LONGEST_LINE = 1 << 28
LARGEST_TEXT = 1 << 32

_UNDECODED = re.compile("[\ud800-\udfff]")
_OTHER_FILES = {
    rb"version https://git-lfs": "a Git LFS pointer. Fetch the real file with git lfs pull",
    rb"(?i)\s*<(!doctype )?html": "a web page, as a failed download leaves. Download it again",
    rb"PK\x03\x04": "a zip archive or an Excel workbook. Unpack it, or save it as CSV UTF-8",
    rb"\xd0\xcf\x11\xe0": "an old Office file. Save it as CSV UTF-8",
    rb"\x1f\x8b|BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd|Rar!|7z\xbc\xaf": "compressed. Unpack it",
    rb"PAR1\x15": "a Parquet table. Name it .parquet",
    rb"ARROW1|\xff{4}": "an Arrow table. Save it with to_parquet or to_csv",
    rb"\x80[\x02-\x05]": "a pickle, which could run code. Export its content",
    rb"\x89HDF|\x93NUMPY": "an array file. Export its content",
    rb"%PDF": "a PDF. Export the page as PNG",
    rb"(<\?xml.*)?<svg": "an SVG drawing. Export it as PNG",
    rb".{4}ftyp(hei|mif1|hev)": "a HEIC photograph. Convert it to JPEG or PNG",
    rb".{4}ftyp(?!avi)|\x1a\x45\xdf\xa3|RIFF.{4}AVI ": "a video. Export one frame as PNG",
    rb".{344}n[+i]1\0|NRRD000|ObjectType = ": "a medical volume. Export one slice as PNG",
}


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn a failure to read `path` into a message with the remedy."""
    try:
        yield
    except FileNotFoundError:
        raise InputError(f"{path}: no such file. Check the path.") from None
    except IsADirectoryError:
        raise InputError(f"{path} is a folder. Name the file inside it.") from None
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        raise InputError(f"{path} cannot be read ({error}). Copy or save it again.") from None


def is_packed(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


def open_text(path: Path, newline: str | None = None) -> io.TextIOWrapper:
    raw = gzip.open(path) if is_packed(path) else path.open("rb")  # noqa: SIM115
    return io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4)), "surrogateescape", newline)


def read_lines(path: Path) -> Iterator[str]:
    """The lines of a text file, gzipped if named `.gz`, each ending in `\\n` but the last.

    Bytes that are not Unicode survive as escapes, so that the caller can say where they are.
    """
    with reading(path), open_text(path) as text:
        size = 0
        for number, line in enumerate(iter(lambda: text.readline(LONGEST_LINE + 1), ""), 1):
            size += len(line)
            if len(line) > LONGEST_LINE or size > LARGEST_TEXT:
                raise InputError(
                    f"{path}, line {number}: past the limit of {LONGEST_LINE:,} characters a line "
                    f"or {LARGEST_TEXT:,} a file. Split the file."
                )
            yield line


def require_unicode(text: str, path: object, place: str) -> None:
    """Refuse text in a legacy encoding: which one it is cannot be told from the bytes."""
    if _UNDECODED.search(text):
        raise InputError(
            f"{path}, {place}: the text is not UTF-8. Save the file as UTF-8 "
            "(in a spreadsheet, 'CSV UTF-8')."
        )


def visible_files(folder: Path, suffixes: tuple[str, ...]) -> list[Path]:
    """Those at any depth. A name that starts with a dot is a system's own, as macOS leaves them."""
    paths = (path for path in files_below(folder, r"\.|__macosx") if path.name[0] != ".")
    return sorted(path for path in paths if path.name.lower().endswith(suffixes))


def files_below(top: Path, left_out: str) -> Iterator[Path]:
    """Those at any depth, but not in folders whose names begin with this pattern."""
    walked = set()
    for folder, inner, names in os.walk(top, followlinks=True):
        # A link may lead back up.
        walked.add(Path(folder).resolve())
        wanted = (name for name in sorted(inner) if not re.match(left_out, name, re.IGNORECASE))
        inner[:] = [name for name in wanted if Path(folder, name).resolve() not in walked]
        yield from (Path(folder, name) for name in sorted(names))


def other_file_kind(start: bytes) -> str | None:
    """What a file that could not be read is instead, and what to do, from its first 512 bytes."""
    kinds = (kind for pattern, kind in _OTHER_FILES.items() if re.match(pattern, start, re.DOTALL))
    return next(kinds, None)
