"""counterprobe demo"""

import importlib
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from counterprobe.cli.options import Device


def demo(
    study: Annotated[
        Literal["grounding", "codes", "evidence"], Argument(help="The study to show.")
    ] = "grounding",
    out: Annotated[
        Path | None, Option(metavar="RUN", help="The run folder. [default: runs/demo-STUDY]")
    ] = None,
    device: Device = "auto",
) -> None:
    """Run a small study on data that comes with the package."""
    from counterprobe.api import run
    from counterprobe.cli.terminal import show

    folder = out or Path("runs") / f"demo-{study}"
    settings = importlib.import_module(f"counterprobe.{study}.demo").demo_study(folder, device)
    show(run(settings, folder))
