"""Declare an option once, for the settings class, `help()` and the command, and check its value.

    controls: Annotated[int, Option("The most controls per question.", least=1)] = 16

`--help` imports this module and each study's settings, so they import nothing heavy.
"""

import importlib
import inspect
import math
import numbers
import operator
import os
import reprlib
import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass, fields, is_dataclass
from functools import cache, partial, reduce, wraps
from pathlib import Path
from types import NoneType, UnionType
from typing import (
    TYPE_CHECKING,
    Annotated,
    Any,
    ClassVar,
    Literal,
    ParamSpec,
    TypeVar,
    Union,
    get_args,
    get_origin,
    get_type_hints,
)

from counterprobe.errors import InputError

if TYPE_CHECKING:
    from pydantic import TypeAdapter

    from counterprobe.runs import Job

_P = ParamSpec("_P")
_R = TypeVar("_R")


@dataclass(frozen=True, repr=False)
class Option:
    """What an annotation says about a setting or an argument, besides its type."""

    help: str = ""
    metavar: str | None = None
    flag: str | None = None
    """Where it is not the setting's name: `--probe`, or several such as `--k -k`."""
    positional: bool = False
    default_is: str | None = None
    """The default in words, where its value says little: `6; 3 for protein`."""
    parse: Callable[[Any], Any] | None = None
    """Turns what the command line gave (text, or a list of texts) into the value."""
    least: float | None = None
    most: float | None = None
    may_change: bool = False
    """On resume. It suits what cannot change a result, and paths, whose content is digested."""
    group: str = ""
    """Its heading in `--help`. Options without one, those of a first run, come on top."""

    def __repr__(self) -> str:
        return "Option(...)"


VERDICTS = "Verdicts"
RUNNING = "Running"
"""The last group of options: how the work is done, rather than what is asked."""

Seed = Annotated[int, Option("Fixes every random draw.", "N", group=RUNNING)]
Device = Annotated[
    str, Option("auto, cpu, cuda, cuda:N or mps.", "DEVICE", may_change=True, group=RUNNING)
]
Limit = Annotated[int | None, Option("Use only the first N samples.", "N", least=1)]
Margin = Annotated[
    float,
    Option(
        "A difference in accuracy within this share is negligible: 0.05 is five points.",
        "SHARE",
        group=VERDICTS,
        least=0.001,
        most=0.5,
    ),
]
Engine = Annotated[
    Literal["fast", "plain"],
    Option("The plain engine is the slow, simple reference.", group=RUNNING),
]


def between_commas(texts: Sequence[str]) -> list[str]:
    """A `parse` for names that are given by repeating the flag, or once with commas."""
    names = (name.strip() for text in texts for name in text.replace("，", ",").split(","))
    return [name for name in names if name]


def named_columns(pairs: Mapping[str, str] | Sequence[str] | None) -> dict[str, str]:
    """A `parse` for `--column FIELD=NAME`."""
    if pairs is None or isinstance(pairs, Mapping):
        return dict(pairs or {})
    if wrong := [pair for pair in pairs if not all(pair.partition("="))]:
        raise InputError(f"--column takes FIELD=NAME, as in id=name, not {wrong[0]!r}.")
    return dict(pair.split("=", 1) for pair in pairs)


@dataclass(frozen=True)
class Settings:
    """Frozen settings that are checked and converted as their annotations say.

    A subclass with rules of its own calls `super().__post_init__()` first.
    """

    def __init_subclass__(cls) -> None:
        described = [
            textwrap.fill(f"{name}: {line}", 96, initial_indent=" " * 4, subsequent_indent=" " * 8)
            for name, (kind, option) in declared(cls).items()
            if (line := _described(kind, option))
        ]
        if described and cls.__doc__:
            cls.__doc__ = "\n".join([inspect.cleandoc(cls.__doc__), "", "Args:", *described])

    def __post_init__(self) -> None:
        known = declared(type(self))
        for field in fields(self):
            # A default needs no check, which spares --help the import of pydantic.
            if (value := getattr(self, field.name)) is not field.default:
                object.__setattr__(
                    self, field.name, _accepted(field.name, value, *known[field.name])
                )


def checked(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Check and convert a public function's arguments, in the way that `Settings` does."""
    signature = inspect.signature(function)
    gathering = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)

    @wraps(function)
    def checking(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        given, known = signature.bind(*args, **kwargs), declared(function)
        for name, value in given.arguments.items():
            if name in known and signature.parameters[name].kind not in gathering:
                given.arguments[name] = _accepted(name, value, *known[name])
        return function(*given.args, **given.kwargs)

    return checking


class _Unimported(type):
    """Stands for a name that is imported only for type checkers, such as `torch.nn.Module`."""

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return _Unimported(name, (), {})

    def __getitem__(cls, _: object) -> Any:
        return cls


def declared(owner: Any) -> Mapping[str, tuple[Any, Option]]:
    """The type and the `Option` of each annotated field of a class, or argument of a function."""
    return _declared(owner)


@cache
def _declared(owner: Any) -> Mapping[str, tuple[Any, Option]]:
    unimported: dict[str, type] = {}
    while True:
        try:
            hints = get_type_hints(owner, localns=unimported, include_extras=True)
        except NameError as error:
            unimported[str(error.name)] = _Unimported(str(error.name), (), {})
        else:
            return {name: _split(hint) for name, hint in hints.items() if name != "return"}


def _split(hint: Any) -> tuple[Any, Option]:
    if get_origin(hint) is not Annotated:
        return hint, Option()
    kind, *notes = get_args(hint)
    # The last one wins, so that a shared option can be annotated again with other words.
    return kind, next((n for n in reversed(notes) if isinstance(n, Option)), Option())


def alternatives(kind: Any) -> list[Any]:
    """The members of a union, or the one type."""
    kind = _split(kind)[0]
    if get_origin(kind) not in (Union, UnionType):
        return [kind]
    return [inner for member in get_args(kind) for inner in alternatives(member)]


def item_type(kind: Any) -> Any:
    """The type of a list's items, or None if `kind` is no list of any length."""
    origin, inner = get_origin(kind), get_args(kind)
    is_list = origin in (Sequence, Iterable, list) or (origin is tuple and inner[-1:] == (...,))
    return inner[0] if is_list and inner else None


def _described(kind: Any, option: Option) -> str:
    choices = [_wanted(each) for each in alternatives(kind) if get_origin(each) is Literal]
    parts = [option.help, *(f"It is {words}." for words in choices)]
    if option.default_is:
        parts.append(f"Default: {option.default_is}.")
    return " ".join(parts) if option.help else ""


def _accepted(name: str, value: Any, kind: Any, option: Option) -> Any:
    if isinstance(value, Iterator) and any(map(item_type, alternatives(kind))):
        value = list(value)
    is_nested = isinstance(kind, type) and is_dataclass(kind) and isinstance(value, Mapping)
    if is_nested and value.keys() <= declared(kind).keys():
        # As a run folder stores it.
        return kind(**value)
    try:
        value = _converted(kind, value)
    except ValueError:
        raise InputError(f"{name} must be {_wanted(kind)}, not {_shown(value)}.") from None
    for number in value if isinstance(value, tuple | list) else [value]:
        if isinstance(number, int | float):
            require_within(name, number, option.least, option.most)
    return value


def require_within(name: str, value: float, least: float | None, most: float | None) -> None:
    if (least is None or value >= least) and (most is None or value <= most):
        return
    if most is None:
        raise InputError(f"{name} must be at least {least}, not {value}.")
    span = "at most" if least is None else f"from {least} to the limit of"
    raise InputError(f"{name} must be {span} {most:,}, not {value}.")


_SCALARS = (NoneType, numbers.Number, str, bytes, os.PathLike)
_WORDS = {
    NoneType: "None",
    bool: "True or False",
    int: "a whole number",
    float: "a number",
    str: "text",
    Path: "a path",
    Mapping: "a dictionary",
    dict: "a dictionary",
    Callable: "a function",
}


def _converted(kind: Any, value: Any) -> Any:
    for member in alternatives(kind):
        if type(value) is member and member is not float:
            return value
        # A loaded model or an array must not be taken apart because a list is allowed too.
        with suppress(TypeError):
            is_converted = member in (int, float, str) or item_type(member)
            if not is_converted and isinstance(value, get_origin(member) or member):
                return value
    return _adapter(kind).validate_python(value)


@cache
def _adapter(kind: Any) -> "TypeAdapter[Any]":
    """pydantic's rules, but text is never read as a number, nor a number as text or as True."""
    from pydantic import BeforeValidator, Field, InstanceOf, TypeAdapter

    def rule(member: Any) -> Any:
        base, first = get_origin(member) or member, _plain
        if (inner := item_type(member)) is not None:
            item = Annotated[Any, BeforeValidator(partial(_converted, inner))]
            member, first = list[item] if base is list else tuple[item, ...], _items
        elif base is Literal:
            first = partial(_choice, get_args(member))
        elif _is_opaque(member):
            # Only a class rules out a number or a text; `Any` and aliases do not.
            is_class = member is not Any and isinstance(base, type)
            member, first = Any, partial(_unless, _SCALARS if is_class else ())
        elif member in (int, float, bool):
            first = partial(_number, member)
        elif member not in (str, Path):
            member = InstanceOf[base]  # type: ignore[misc, valid-type]
        return Annotated[member, BeforeValidator(first)]

    # What cannot be checked accepts almost anything, and a list accepts its one item.
    members = sorted(alternatives(kind), key=lambda m: (_is_opaque(m), bool(item_type(m))))
    either: Any = reduce(operator.or_, map(rule, members))
    in_order: Any = Annotated[either, Field(union_mode="left_to_right")]
    return TypeAdapter(in_order if members[1:] else either)


def _plain(value: Any) -> Any:
    """Python's own value for one of numpy's or torch's."""
    if getattr(value, "shape", None) == () and hasattr(value, "item"):
        return value.item()
    if type(value).__module__ == "torch" and type(value).__name__ in ("device", "dtype"):
        return str(value).removeprefix("torch.")
    return os.fspath(value) if isinstance(value, os.PathLike) else _unless(bytes, value)


def _unless(refused: Any, value: Any) -> Any:
    if isinstance(value, refused):
        raise ValueError
    return value


def _number(kind: type, value: Any) -> Any:
    value = _unless(str if kind is bool else str | bool, _plain(value))
    return None if isinstance(value, float) and math.isnan(value) else value


def _choice(choices: Sequence[Any], value: Any) -> Any:
    value = _plain(value)
    return next(
        (c for c in choices if isinstance(value, str) and str(c).lower() == value.lower()), value
    )


def _items(value: Any) -> Any:
    if isinstance(value, Mapping | None) or hasattr(value, "columns"):
        raise ValueError
    if isinstance(one := _plain(value), _SCALARS) or not isinstance(one, Iterable):
        return [value]
    # A set's order changes from one process to the next. A dictionary's keys keep theirs.
    return sorted(value, key=str) if isinstance(value, set | frozenset) else list(value)


def _is_opaque(kind: Any) -> bool:
    """Other libraries' models and arrays, and protocols, are checked by the code that uses them."""
    base = get_origin(kind) or kind
    is_ours = type(base) is type and base.__module__.startswith("counterprobe.")
    return not (
        base in _WORDS or base is Literal or item_type(kind) or is_dataclass(kind) or is_ours
    )


def _wanted(kind: Any) -> str:
    members = alternatives(kind)
    if len(members) > 1:
        *others, last = dict.fromkeys(map(_wanted, members))
        return f"{', '.join(others)} or {last}" if others else last
    (kind,) = members
    if get_origin(kind) is Literal:
        choices = get_args(kind)
        if len(choices) > 2:
            return f"one of {', '.join(map(str, choices))}"
        return " or ".join(map(repr, choices))
    if (inner := item_type(kind)) is not None:
        return f"a list (each item {_wanted(inner)})"
    base = get_origin(kind) or kind
    return _WORDS.get(base) or f"an object of type {getattr(base, '__name__', base)}"


def _shown(value: Any) -> str:
    if isinstance(value, (*_SCALARS, Sequence, Set)):
        return reprlib.repr(value)
    return f"a value of type {type(value).__name__}"


@dataclass(frozen=True)
class Study(Settings):
    """The base of each study's settings, which `counterprobe.run` executes."""

    name: ClassVar[str]

    def prepare(self) -> "Job":
        """Read and check the whole input, raising `InputError` before any long work."""
        # By name, because a study's job imports its settings and much that is slow to import.
        return importlib.import_module(f"counterprobe.{self.name}.job").prepare(self)


def binding_settings(study: Settings) -> list[str]:
    """The settings that a resumed run must share."""
    known = declared(type(study))
    return [field.name for field in fields(study) if not known[field.name][1].may_change]
