"""Keeping the user's folders and secrets out of what is made to be shared.

A manifest, a summary, a skip and every text of a report pass through `public`.
"""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path, PureWindowsPath
from typing import Any, TypeVar

_T = TypeVar("_T")

_TO_THE_END = r"""[^\s"<>]*[^\s"'<>.,:;)\]”]"""
_LOGIN = re.compile(r"(?<=\w://)(?:[^\s/:]*:\S{0,500}@|[^\s/]*@)")
# After a URL, or after the file name that is all that was kept of one.
_QUERY = re.compile(rf"(\w://[^\s?#;]*|\.\w{{2,5}}(?=\?[\w%-]+=))[?#;]{_TO_THE_END}")

_START = r"""(?<![^\s"'`(\[{=,:“‘])"""
_WORD = r"""[^\s/\\"<>|]+"""
# A folder's name may have spaces, but not the end of a file's name or of a clause before one.
_FOLDER = rf"(?:(?!\S*(?:\.\w{{2,5}}|[.:;]) ){_WORD} (?!['“])){{0,5}}{_WORD}[/\\]+"
_PATH = re.compile(
    rf"{_START}(?P<root>(?:file://|~\w*|\.\.?)?/(?!/)|[A-Z]:[/\\]|\\\\)\\*"
    rf"""(?P<folders>(?:{_FOLDER})*)(?P<name>(?:[^\s/\\"<>|]*[^\s/\\"'<>|.,:;)\]”])?)"""
)
_FILE_NAME = re.compile(r".+\.[A-Za-z]\w*(:\w+)?")
_HIDDEN = "…"


def public(value: _T, paths: Sequence[str] = ()) -> _T:
    """Text, or JSON's values, with each path cut to its file's name and each URL's secrets gone.

    The `paths` of a run's inputs are found even where they are relative or oddly named.
    """
    if isinstance(value, Mapping):
        return {key: public(item, paths) for key, item in value.items()}  # type: ignore
    if isinstance(value, list | tuple):
        return [public(item, paths) for item in value]  # type: ignore
    if not isinstance(value, str) or not any(mark in value for mark in "/\\?"):
        return value
    text = _QUERY.sub(r"\1", _LOGIN.sub("", value))
    for path in (path for path in paths if path in text):
        whole = rf"{_START}{re.escape(path)}[/\\]?(?![\w/\\-]|\.\w)"
        text = re.sub(whole, _name(path).replace("\\", ""), text)
    for folder in (folder for folder in map(_above, paths) if folder and folder in text):
        after = r"(?![\w-])" if PureWindowsPath(folder).root else r"(?=[/\\])"
        text = re.sub(rf"{_START}{re.escape(folder)}{after}", f"~/{_HIDDEN}", text)
    return _PATH.sub(_without_folders, text)  # type: ignore


def paths_in(settings: Any) -> list[str]:
    """Each way to write the files and folders that these values name, the longest first."""
    forms = set()
    for text in _texts(settings):
        given = re.sub(r"(?<=\.py):\w+$", "", text)
        if os.path.exists(path := os.path.expanduser(given)):  # noqa: PTH110, PTH111
            forms |= {given, *map(str, (Path(path), Path(path).absolute(), Path(path).resolve()))}
    return longest_first(forms)


def longest_first(paths: Iterable[str]) -> list[str]:
    return sorted({path.rstrip("/\\") for path in paths} - {"", ".", ".."}, key=len, reverse=True)


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _texts(item)


def _name(path: str) -> str:
    # A home folder's name is its user's.
    is_home = path == str(Path.home()) or _above(path) in ("/home", "/Users")
    return "~" if is_home else PureWindowsPath(path).name


def _above(path: str) -> str:
    return re.sub(r"[/\\]*[^/\\]*$", "", path)


def _without_folders(found: re.Match[str]) -> str:
    root, folders, name = found.groups()
    is_file, top = _FILE_NAME.fullmatch(name), folders.partition("/")[0]
    # Labels such as /m/09x0r and sounds such as /a/ only look like paths.
    is_real = top in ("home", "Users") or os.path.isdir(f"/{top}")  # noqa: PTH112
    if root == "/" and not (folders and (is_file or is_real)):
        return found[0]
    if is_file:
        return name
    return _name(found[0]) if found[0] == found.string else _HIDDEN
