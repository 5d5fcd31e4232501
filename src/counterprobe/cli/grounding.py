"""counterprobe look and counterprobe check"""

from pathlib import Path
from typing import Annotated, Any

from typer import Exit

from counterprobe.cli.options import command
from counterprobe.errors import say
from counterprobe.grounding.settings import LookSettings, ModelSettings
from counterprobe.options import Option

_MODEL = "A transformers image-text model, by Hub name or folder."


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


@command(ModelSettings)
def check(model: Annotated[str, Option(_MODEL, "MODEL", positional=True)], **settings: Any) -> None:
    """Prove that masks and image geometry work on a vision-language model."""
    from counterprobe.grounding.functions import check_model

    checks = check_model(model, **settings)
    for result in checks:
        say(f"{result.outcome:<8} {result.name}: {result.detail}")
    if any(result.outcome == "failed" for result in checks):
        raise Exit(1)
