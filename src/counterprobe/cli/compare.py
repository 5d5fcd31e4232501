"""counterprobe compare"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from counterprobe.cli.options import Seed


def compare(
    runs: Annotated[
        list[Path],
        Argument(
            metavar="RUN", help="Two or more runs of one study. Each is held against the first."
        ),
    ],
    out: Annotated[Path, Option(metavar="DIR", help="The folder for the comparison.")],
    name: Annotated[
        list[str] | None,
        Option("--name", metavar="NAME", help="Repeat it for each run. [default: its folder's]"),
    ] = None,
    seed: Seed = 0,
) -> None:
    """Compare several models, data sets or seeds in one report."""
    from counterprobe import api
    from counterprobe.cli.terminal import show

    show(api.compare(runs, out, names=name or None, seed=seed))
