"""Bytes on disk to lines of text."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from counterprobe.errors import InputError

LONGEST_LINE = 1 << 28
LARGEST_TEXT = 1 << 32

_UNDECODED = re.compile("[\ud800-\udfff]")


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn a failure to read `path` into a message with the mend."""
    try:
        yield
    except FileNotFoundError:
        raise InputError(f"{path}: no such file. Check the path.") from None
    except IsADirectoryError:
        raise InputError(f"{path} is a folder. Name the file inside it.") from None
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        raise InputError(f"{path} cannot be read ({error}). Copy or save it again.") from None


def read_lines(path: Path) -> Iterator[str]:
    """The lines of a text file, gzipped if named `.gz`, each ending in `\\n` but the last.

    Bytes that are not Unicode survive as escapes, so that the caller can say where they are.
    """
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    with reading(path), opener(path, "rb") as raw:
        text = io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4)), "surrogateescape")
        size = 0
        for number, line in enumerate(iter(lambda: text.readline(LONGEST_LINE + 1), ""), 1):
            size += len(line)
            if len(line) > LONGEST_LINE or size > LARGEST_TEXT:
                raise InputError(
                    f"{path}, line {number}: past the limit of {LONGEST_LINE:,} characters a line "
                    f"or {LARGEST_TEXT:,} a file. Split the file."
                )
            yield line


def require_unicode(text: str, path: Path, place: str) -> None:
    """Refuse text in a legacy encoding: which one it is cannot be told from the bytes."""
    if _UNDECODED.search(text):
        raise InputError(
            f"{path}, {place}: the text is not UTF-8. Save the file as UTF-8 "
            "(in a spreadsheet, 'CSV UTF-8')."
        )
