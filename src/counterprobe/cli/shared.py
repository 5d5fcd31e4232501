"""The commands that serve every study: demo, report and compare."""

import importlib
from pathlib import Path
from typing import Annotated, Literal

from counterprobe.cli.options import command
from counterprobe.options import Device, Option, Seed


@command()
def demo(
    study: Annotated[
        Literal["grounding", "codes", "evidence"], Option("The study to show.", positional=True)
    ] = "grounding",
    out: Annotated[
        Path | None, Option("The run folder.", "RUN", default_is="runs/demo-STUDY")
    ] = None,
    device: Device = "auto",
) -> None:
    """Run a small study on data that comes with the package."""
    from counterprobe.api import run
    from counterprobe.cli.terminal import show
    from counterprobe.runs.manifest import require_room

    folder = out or Path("runs") / f"demo-{study}"
    # A demo may train a model before its run begins.
    require_room(folder, ["cards/[0-9]*"])
    settings = importlib.import_module(f"counterprobe.{study}.demo").demo_study(folder, device)
    show(run(settings, folder))


@command()
def report(
    folder: Annotated[Path, Option("A run folder, finished or not.", "RUN", positional=True)],
    csv: Annotated[bool, Option("Also write each table as CSV.")] = False,
    by: Annotated[str | None, Option("Break a grounding run down by this field.", "FIELD")] = None,
) -> None:
    """Write a run's HTML report and figures again."""
    from counterprobe.api import Run
    from counterprobe.cli.terminal import show

    run = Run(folder)
    run.report(csv=csv, by=by)
    show(run)


@command()
def compare(
    runs: Annotated[
        list[Path],
        Option(
            "Two or more runs of one study. Each is held against the first.", "RUN", positional=True
        ),
    ],
    out: Annotated[Path, Option("The folder for the comparison.", "DIR")],
    names: Annotated[
        list[str] | None,
        Option("Repeat it for each run.", "NAME", flag="--name", default_is="its folder's"),
    ] = None,
    seed: Seed = 0,
) -> None:
    """Compare several models, data sets or seeds in one report."""
    from counterprobe import api
    from counterprobe.cli.terminal import show

    show(api.compare(runs, out, names=names, seed=seed))
