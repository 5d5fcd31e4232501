"""Commands whose flags come from the options that the settings classes declare."""

import inspect
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import MISSING, fields, is_dataclass
from functools import wraps
from pathlib import Path
from typing import Annotated, Any, Literal, get_origin

import typer
from typer.core import TyperCommand

from counterprobe.errors import InputError
from counterprobe.options import (
    RUNNING,
    Option,
    Settings,
    Study,
    alternatives,
    declared,
    item_type,
)

Out = Annotated[Path, Option("The run folder. Repeating a command resumes it.", "RUN")]
Workers = Annotated[int | None, Option("Start N local Dask workers.", group=RUNNING)]
Scheduler = Annotated[str | None, Option("Use an existing Dask cluster.", "ADDRESS", group=RUNNING)]
KeepGoing = Annotated[
    bool,
    Option("Go on when most samples fail, and skip those too large for memory.", group=RUNNING),
]

Command = Callable[..., None]
_REQUIRED = inspect.Parameter.empty


class App(typer.Typer):
    """Its commands list their options in groups, and refuse a second value for one flag."""

    def command(self, *args: Any, **options: Any) -> Any:
        return super().command(*args, cls=_StrictCommand, **options)


class _StrictCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        given: list[Any] = self.make_parser(ctx).parse_args(list(args))[2]
        for option in given:
            if given.count(option) > 1 and not (option.multiple or option.is_flag):
                raise _given_twice(option.opts[0], "and run the command again for another value")
        return super().parse_args(ctx, args)

    def format_options(self, ctx: Any, formatter: Any) -> None:
        groups: dict[str, list[tuple[str, str]]] = {"Arguments": [], "Options": []}
        for parameter in self.get_params(ctx):
            if record := parameter.get_help_record(ctx):
                heading = getattr(parameter, "rich_help_panel", None)
                groups.setdefault(heading or f"{parameter.param_type_name.title()}s", []).append(
                    record
                )
        for heading in sorted(filter(groups.get, groups), key=lambda name: name == RUNNING):
            with formatter.section(heading):
                formatter.write_dl(groups[heading])


def _given_twice(flag: str, remedy: str) -> InputError:
    return InputError(
        f"{flag} takes one value, and was given more than once. Give it once, {remedy}."
    )


def command(
    settings: type[Settings] | None = None, *, only: Sequence[str] = ()
) -> Callable[[Command], Command]:
    """Make a command of a function whose arguments are annotated with `Option`.

    The flags of the class `settings`, or `only` these, are added and arrive as `**settings`.
    """

    def decorate(function: Command) -> Command:
        own = [
            p
            for p in inspect.signature(function).parameters.values()
            if p.kind is not p.VAR_KEYWORD
        ]
        known = declared(function)
        flags = [_Flag(p.name, *known[p.name], p.default) for p in own if known[p.name][1].help]
        taken = [flag for flag in _flags_of(settings) if not only or flag.name in only]
        parameters = [flag.parameter() for flag in taken + flags]
        parameters += [p.replace(kind=p.KEYWORD_ONLY) for p in own if not known[p.name][1].help]

        @wraps(function)
        def invoke(**typed: Any) -> None:
            typed |= {flag.name: flag.value(typed[flag.name]) for flag in taken + flags}
            function(**_nested(settings, typed))

        # What must be given is listed first.
        parameters.sort(key=lambda parameter: parameter.default is not _REQUIRED)
        invoke.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        invoke.__annotations__ = {p.name: p.annotation for p in parameters}
        return invoke

    return decorate


def study_command(study: type[Study]) -> Command:
    """The command that runs `study`. Its help is the first paragraph of the class's docstring."""

    def run_study(
        out: Out,
        workers: Workers = None,
        scheduler: Scheduler = None,
        keep_going: KeepGoing = False,
        **settings: Any,
    ) -> None:
        chosen = study(**settings)

        from counterprobe.api import run
        from counterprobe.cli.terminal import show

        show(run(chosen, out, workers=workers, scheduler=scheduler, keep_going=keep_going))

    run_study.__name__ = study.name
    run_study.__doc__ = inspect.cleandoc(study.__doc__ or "").partition("\n\n")[0]
    return command(study)(run_study)


class _Flag:
    """One option as the command line takes it."""

    def __init__(self, name: str, kind: Any, option: Option, default: Any) -> None:
        self.name, self.option, self.default = name, option, default
        self.flags = (option.flag or f"--{name.replace('_', '-')}").split()
        members = alternatives(kind)
        self.single = _typable(members)
        self.item = _typable([i for m in members for i in alternatives(item_type(m))])
        if self.item and option.parse:
            # One value or several: the flag may be repeated, and `parse` gets all its texts.
            self.single = None

    def parameter(self) -> inspect.Parameter:
        option, kind, default, flags = self.option, self.single, self.default, self.flags
        default_is = option.default_is
        if kind is None:
            kind = list[Path] if self.item is Path else list[str]
            if default is not _REQUIRED:
                default_is = default_is or ",".join(map(str, default or ()))
                default = None
        if kind is bool and default:
            flags = [f"{flag}/--no-{flag[2:]}" for flag in flags]
        shared: dict[str, Any] = {
            "help": option.help + (f"  [default: {default_is}]" if default_is else ""),
            "metavar": option.metavar or ("N" if kind is int else None),
            "show_default": not default_is,
            "case_sensitive": False,
            "rich_help_panel": option.group or None,
        }
        info = typer.Argument(**shared) if option.positional else typer.Option(*flags, **shared)
        annotation = Annotated[kind | None if default is None else kind, info]  # type: ignore[valid-type]
        return inspect.Parameter(
            self.name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation
        )

    def value(self, typed: Any) -> Any:
        if typed is None or typed == []:
            return self.default
        if self.option.parse:
            return self.option.parse(typed)
        if self.single is None and self.item is int:
            if len(typed) > 1:
                raise _given_twice(self.flags[0], "with all its numbers between commas")
            return _whole_numbers(self.flags[0], typed[0])
        return typed


def _typable(members: Sequence[Any]) -> Any:
    """The member of a union that can be typed. Text comes before a path, which would drop `./`."""
    choices = [member for member in members if get_origin(member) is Literal]
    plain = [kind for kind in (str, Path, float, int, bool) if kind in members]
    return next(iter(plain + choices), None)


def _flags_of(settings: Any, defaults: Any = None) -> Iterator[_Flag]:
    """A flag for each described field that can be typed, and for those of settings within."""
    for field in fields(settings) if settings else ():
        kind, option = declared(settings)[field.name]
        default = getattr(defaults, field.name, field.default)
        flag = _Flag(field.name, kind, option, _REQUIRED if default is MISSING else default)
        if is_dataclass(kind):
            yield from _flags_of(kind, default)
        elif option.help and (flag.single or flag.item):
            yield flag


def _nested(settings: Any, typed: Mapping[str, Any]) -> dict[str, Any]:
    """The values, with those of settings within gathered into their own class."""
    values = dict(typed)
    for field in fields(settings) if settings else ():
        kind = declared(settings)[field.name][0]
        names = [inner.name for inner in fields(kind)] if is_dataclass(kind) else []
        if given := {name: values.pop(name) for name in names if name in values}:
            values[field.name] = kind(**given)
    return values


def _whole_numbers(flag: str, text: str) -> tuple[int, ...]:
    if re.search(r"\d,0\d", text):
        raise InputError(f"Commas part the numbers of {flag}. Write {text!r} as in 1024,4096.")
    try:
        return tuple(int(word) for word in re.split(r"[\s,;x×]+", text.strip(" ,[]()")))
    except ValueError:
        raise InputError(f"{flag} takes whole numbers between commas, not {text!r}.") from None
