"""counterprobe grounding, look, audit and check"""

from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any

from typer import Exit

from counterprobe.cli.options import KeepGoing, Scheduler, Workers, command
from counterprobe.errors import InputError, say
from counterprobe.grounding.settings import Grounding, LookSettings, ModelSettings
from counterprobe.options import Option

_MODEL = "A transformers image-text model, by Hub name or folder."
DryRun = Annotated[
    bool, Option("Show a prompt, the skips, the cost and the interval to expect, and ask nothing.")
]


@command(Grounding)
def grounding(
    out: Annotated[
        Path | None, Option("The run folder. Repeating a command resumes it.", "RUN")
    ] = None,
    dry_run: DryRun = False,
    workers: Workers = None,
    scheduler: Scheduler = None,
    keep_going: KeepGoing = False,
    **settings: Any,
) -> None:
    """Does a vision-language model's answer depend on the image, on an object or on a word?"""
    study = Grounding(**settings)
    if dry_run:
        from counterprobe.grounding import outline

        say(outline.dry_run(study))
    elif out is None:
        raise InputError("Give --out the run folder, or add --dry-run.")
    else:
        from counterprobe.api import run
        from counterprobe.cli.terminal import show

        show(run(study, out, workers=workers, scheduler=scheduler, keep_going=keep_going))


@command(LookSettings)
def look(
    image: Annotated[Path, Option("An image file.", "IMAGE", positional=True)],
    question: Annotated[str, Option("In quotation marks.", "QUESTION", positional=True)],
    model: Annotated[str, Option(f"{_MODEL[:-1]}; or its name on the --server.", "MODEL")],
    out: Annotated[Path, Option("The folder for the picture and its numbers.", "DIR")],
    **settings: Any,
) -> None:
    """Draw what a model's answer to one question about one image depends on."""
    from counterprobe.grounding import functions

    say(functions.look(model, image, question, out=out, **settings))
    say(f"Picture: {out / 'look.png'}")


_SHARED = [f.name for f in fields(Grounding) if f.name not in ("questions", "model", "images")]


@command(Grounding, only=_SHARED)
def audit(
    benchmarks: Annotated[
        list[Path], Option("Files or folders of questions.", "BENCHMARK...", positional=True)
    ],
    models: Annotated[
        list[str],
        Option("A Hub name, a folder, or a name on the --server. Repeat it.", "MODEL", "--model"),
    ],
    out: Annotated[Path, Option("The folder. Repeating a command resumes it.", "DIR")],
    images: Annotated[
        list[Path] | None,
        Option("Give it once, or once for each benchmark.", "DIR", default_is="beside BENCHMARK"),
    ] = None,
    export: Annotated[
        bool, Option("Write each benchmark without the questions that need no image.")
    ] = False,
    dry_run: DryRun = False,
    workers: Workers = None,
    scheduler: Scheduler = None,
    keep_going: KeepGoing = False,
    **settings: Any,
) -> None:
    """Find how much of each model's score on each benchmark is due to the image."""
    from counterprobe import auditing
    from counterprobe.api import Run
    from counterprobe.cli.terminal import show

    settings |= {"workers": workers, "scheduler": scheduler, "keep_going": keep_going}
    settings |= {"images": images or (), "export": export, "dry_run": dry_run}
    try:
        if finished := auditing.audit(benchmarks, models, out, **settings):
            show(finished)
    except auditing.Unfinished:
        show(Run(out))
        raise


@command(ModelSettings)
def check(model: Annotated[str, Option(_MODEL, "MODEL", positional=True)], **settings: Any) -> None:
    """Prove that masks and image geometry work on a vision-language model."""
    from counterprobe.grounding.functions import check_model

    checks = check_model(model, **settings)
    for result in checks:
        say(f"{result.outcome:<8} {result.name}: {result.detail}")
    if any(result.outcome == "failed" for result in checks):
        raise Exit(1)
