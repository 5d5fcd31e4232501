"""counterprobe report"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option


def report(
    folder: Annotated[Path, Argument(metavar="RUN", help="A run folder, finished or not.")],
    csv: Annotated[bool, Option("--csv", help="Also write each table as CSV.")] = False,
) -> None:
    """Write a run's HTML report and figures again."""
    from counterprobe.api import Run
    from counterprobe.cli.terminal import show

    run = Run(folder)
    run.report(csv=csv)
    show(run)
