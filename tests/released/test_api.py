"""What a released manual shows keeps working. A break needs its upgrade step in CHANGELOG.md."""

import dataclasses
import inspect
import json
from pathlib import Path

import typer

import counterprobe
from counterprobe.cli import app

RELEASED = json.loads((Path(__file__).parent / "api.json").read_bytes())
PACKAGES = ("stats", "grounding", "codes", "evidence")
KINDS = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


def python_api():
    """Each public name's positional arguments in order, and then its other arguments or fields."""
    found = {}
    for package in (counterprobe, *(getattr(counterprobe, name) for name in PACKAGES)):
        for name in package.__all__:
            value = getattr(package, name)
            takes = inspect.isfunction(value) or dataclasses.is_dataclass(value)
            arguments = inspect.signature(value).parameters.values() if takes else ()
            by_kind = ([a.name for a in arguments if a.kind is kind] for kind in KINDS)
            found[f"{package.__name__}.{name}"] = [" ".join(names) for names in by_kind]
    return found


def flags(command, name="counterprobe"):
    found = {name: " ".join(o for p in command.params for o in (*p.opts, *p.secondary_opts))}
    for child, inner in getattr(command, "commands", {}).items():
        found |= flags(inner, f"{name} {child}")
    return found


def test_the_python_api_still_takes_what_it_took():
    now = python_api()
    for name, (positional, by_keyword) in RELEASED["python"].items():
        assert now[name][0].split()[: len(positional.split())] == positional.split(), name
        assert set(by_keyword.split()) <= set(" ".join(now[name]).split()), name


def test_every_command_still_takes_its_flags():
    now = flags(typer.main.get_command(app))
    for name, released in RELEASED["commands"].items():
        assert set(released.split()) <= set(now[name].split()), name
