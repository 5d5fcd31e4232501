"""counterprobe compat code-transfer"""

from pathlib import Path
from typing import Annotated

from typer import Option

from counterprobe.cli.options import command
from counterprobe.errors import say
from counterprobe.options import Device


@command()
def code_transfer(
    data: Annotated[Path, Option(metavar="RECORDS", help="JSON Lines with a sequence each.")],
    embeddings: Annotated[
        Path, Option(metavar="X.pt", help="x and sid for the protocol's 256 sequences.")
    ],
    out: Annotated[Path, Option(metavar="FILE.json", help="Where the figures are written.")],
    device: Device = "auto",
) -> None:
    """The RNAQwen code-to-6-mer test, with the transfer finding beside its rule."""
    from counterprobe.codes import compat
    from counterprobe.runs.files import require_writable, write_json

    require_writable(out)
    figures, lines = compat.code_transfer(data, embeddings, device)
    write_json(out, figures)
    for line in [*lines, f"Wrote {out}"]:
        say(line)
