import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import numpy as np
import pandas as pd
import pytest
import torch
import typer
from typer.testing import CliRunner

from counterprobe import InputError
from counterprobe.cli.options import command
from counterprobe.options import (
    Device,
    Limit,
    Option,
    Seed,
    Settings,
    between_commas,
    binding_settings,
    checked,
)

if TYPE_CHECKING:
    import transformers


@dataclass(frozen=True)
class Fit(Settings):
    levels: Annotated[tuple[int, ...], Option("Levels.", "N,N,...", least=2, most=9)] = (2, 2)
    rate: Annotated[float, Option("The rate.")] = 0.1
    centre: Annotated[bool, Option("Centre first.")] = True


@dataclass(frozen=True)
class Toy(Settings):
    """A toy."""

    data: Annotated[
        str | Path | Sequence[Mapping[str, str]] | pd.DataFrame,
        Option("The data.", "DATA", positional=True, may_change=True),
    ] = "data.csv"
    model: Annotated["str | Path | transformers.PreTrainedModel | None", Option("A model.")] = None
    _: KW_ONLY
    processor: Annotated["transformers.ProcessorMixin | None", Option("Its processor.")] = None
    probes: Annotated[Sequence[str], Option("What to mask.", flag="--probe")] = ("words",)
    names: Annotated[Sequence[str] | None, Option("Names.", parse=between_commas)] = None
    dtype: Annotated[Literal["auto", "float16"], Option("The precision.")] = "auto"
    k: Annotated[int | None, Option("Letters.", flag="--k -k", default_is="6")] = None
    scale: Annotated[bool, Option("Scale.")] = False
    fit: Fit = field(default=Fit())
    seed: Seed = 0
    limit: Limit = None
    device: Device = "auto"


@pytest.mark.parametrize(
    ("name", "given", "taken"),
    [
        ("seed", np.int64(3), 3),
        ("seed", torch.tensor(3), 3),
        ("limit", 2.0, 2),
        ("scale", np.True_, True),
        ("device", torch.device("cuda:1"), "cuda:1"),
        ("dtype", torch.float16, "float16"),
        ("dtype", "AUTO", "auto"),
        ("probes", "regions", ("regions",)),
        ("probes", {"b", "a"}, ("a", "b")),
        ("probes", iter(["b", "a"]), ("b", "a")),
        ("names", np.array(["text", "audio"]), ("text", "audio")),
        ("names", pd.Series(["text"]), ("text",)),
        ("fit", {"rate": 1, "levels": [3]}, Fit((3,), 1.0)),
        ("data", [{"a": "b"}], ({"a": "b"},)),
    ],
)
def test_a_near_type_is_converted(name, given, taken):
    toy = Toy(**{name: given})
    assert repr(getattr(toy, name)) == repr(taken)
    assert replace(toy) == toy


@pytest.mark.parametrize(
    ("name", "given", "message"),
    [
        ("seed", None, "seed must be a whole number, not None"),
        ("seed", True, "whole number"),
        ("limit", 2.5, "a whole number or None, not 2.5"),
        ("limit", "5", "not '5'"),
        ("limit", 0, "at least 1"),
        ("scale", "no", "True or False, not 'no'"),
        ("dtype", "half", "'auto' or 'float16'"),
        ("device", ["cpu"], "must be text"),
        ("probes", [1], "each item text"),
        ("model", 7, "text, a path, an object of type PreTrainedModel or None"),
        ("fit", {"speed": 1}, "type Fit"),
        ("fit", {"levels": [1]}, "levels must be from 2"),
    ],
)
def test_a_wrong_type_is_an_input_error(name, given, message):
    with pytest.raises(InputError, match=message):
        Toy(**{name: given})


def test_loaded_objects_and_paths_stay_as_they_are():
    frame, model = pd.DataFrame({"a": [1]}), torch.nn.Sequential(torch.nn.ReLU())
    toy = Toy(frame, model)
    assert toy.data is frame and toy.model is model
    assert Path(Toy(Path("a")).data) == Path("a")


def test_functions_are_checked_like_settings():
    @checked
    def fit(x: np.ndarray, *, rate: float = 1.0, limit: Limit = None):
        return x, rate, limit

    assert fit([1], rate=np.float32(0.5), limit=np.int8(3)) == ([1], 0.5, 3)
    for wrong in ({"rate": float("nan")}, {"rate": "1"}, {"limit": 0}):
        with pytest.raises(InputError, match=next(iter(wrong))):
            fit([1], **wrong)


def test_one_declaration_serves_help_resume_and_the_command():
    assert "k: Letters. Default: 6." in Toy.__doc__
    assert {"data", "device"}.isdisjoint(binding_settings(Toy()))
    assert "seed" in binding_settings(Toy())
    app, made = typer.Typer(rich_markup_mode=None), []

    @app.command()
    @command(Toy)
    def toy(**settings):
        made.append(Toy(**settings))

    words = "./q --probe a --probe b --names x,y -k 3 --scale --levels 7,5 --no-centre"
    for typed in ([], words.split()):
        CliRunner().invoke(app, typed, catch_exceptions=False)
    fit = Fit((7, 5), centre=False)
    assert made == [
        Toy(),
        Toy("./q", probes=["a", "b"], names=["x", "y"], k=3, scale=True, fit=fit),
    ]
    shown = " ".join(CliRunner().invoke(app, ["--help"]).output.split())
    assert "What to mask. [default: words]" in shown
    assert "--processor" not in shown and "--no-scale" not in shown
    with pytest.raises(InputError, match="levels must be from 2 to the limit of 9, not 10"):
        CliRunner().invoke(app, ["--levels", "10"], catch_exceptions=False)


def test_the_mechanism_imports_nothing_heavy():
    code = "import sys, counterprobe.cli; sys.exit(bool({'numpy', 'pydantic'} & {*sys.modules}))"
    subprocess.run([sys.executable, "-c", code], check=True)
