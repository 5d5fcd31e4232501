"""The options that every study takes."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Option

Out = Annotated[Path, Option(metavar="RUN", help="The run folder. Repeating a command resumes it.")]
Seed = Annotated[int, Option(help="Fixes every random draw.")]
Device = Annotated[str, Option(help="auto, cpu, cuda, cuda:N or mps.")]
Limit = Annotated[int | None, Option(metavar="N", help="Use only the first N samples.")]
Engine = Annotated[
    Literal["fast", "plain"], Option(help="The plain engine is the slow, simple reference.")
]
Workers = Annotated[int | None, Option(metavar="N", help="Start N local Dask workers.")]
Scheduler = Annotated[str | None, Option(metavar="ADDRESS", help="Use an existing Dask cluster.")]
KeepGoing = Annotated[
    bool,
    Option(
        "--keep-going", help="Go on when most samples fail, and skip those too large for memory."
    ),
]
