"""The command line. Modules here import the library inside their commands, to keep --help quick."""

import io
import os
import signal
import sys
import warnings
from types import FrameType
from typing import Annotated

import typer

from counterprobe import __version__
from counterprobe.cli import compat, evidence, grounding, shared
from counterprobe.cli.options import App, study_command
from counterprobe.codes.settings import Codes
from counterprobe.errors import InputError, RunError, printable, say
from counterprobe.evidence.settings import Evidence

app = App(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
app.command()(shared.demo)
app.command()(grounding.look)
app.command()(grounding.grounding)
app.command()(grounding.audit)
app.command()(grounding.check)

app.command()(study_command(Codes))

app.command()(evidence.features)
app.command()(evidence.text_features)
app.command()(evidence.train)
app.command()(study_command(Evidence))
app.command()(evidence.methods)
app.command()(evidence.router)

app.command()(shared.report)
app.command()(shared.compare)
app.add_typer(compat.app, name="compat")


def _show_version(wanted: bool) -> None:
    if wanted:
        say(f"counterprobe {__version__}")
        raise typer.Exit


@app.callback()
def _counterprobe(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Find out what a model really uses, and whether the finding survives its control."""


class _Stopped(BaseException):
    """Ctrl-C or SIGTERM. It is no KeyboardInterrupt, which typer would swallow."""


def _stop(number: int, _: FrameType | None) -> None:
    raise _Stopped(number)


def main() -> None:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A redirected Windows console has no ∞ or −, which must not cost the result.
        sys.stdout.reconfigure(errors="backslashreplace")
    # Libraries' warnings quote the user's text too.
    worded = warnings.formatwarning
    warnings.formatwarning = lambda *warning, **more: printable(worded(*warning, **more))
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _stop)
    try:
        app(prog_name="counterprobe")
    except (InputError, RunError) as error:
        say(f"Error: {error}", aside=True)
        sys.exit(2 if isinstance(error, InputError) else 1)
    except _Stopped as stop:
        say(
            "Stopped. Finished work is kept: repeat the command to resume. For a partial report "
            "of a study, run `counterprobe report` on its folder.",
            aside=True,
        )
        sys.exit(128 + stop.args[0])
