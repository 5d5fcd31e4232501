"""Commands that take other projects' flags and write their file names."""

import typer

app = typer.Typer(
    no_args_is_help=True,
    rich_markup_mode=None,
    help="Run a study with the flags and output files of existing scripts.",
)
