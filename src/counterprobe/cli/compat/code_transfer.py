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
    from counterprobe.report import number, percent
    from counterprobe.runs.files import require_writable, write_json

    require_writable(out)
    found = compat.code_transfer(data, embeddings, device)
    write_json(out, found.figures)
    for skip in found.skips:
        say(f"Dropped sequence {skip.sample} ({skip.place}): {skip.detail}")
    acc, ctrl, base, cov = (
        percent(found.figures[key], precise=True) for key in ("acc", "ctrl", "base", "cov")
    )
    say(f"acc {acc}, ctrl {ctrl}, base {base}, cov {cov}, lift {number(found.figures['lift'])}")
    say("U is read as U (the same letter as T). Figures that count U as A are not comparable.")
    say(f"Usual rule: {found.rule}")
    say(f"transfer: {found.finding.verdict}. {found.finding.text}")
    say(
        f"The protocol splits at random: {percent(found.leakage)} of the held-out sequences share "
        "a 20-mer with training. `counterprobe codes` keeps homologues on one side."
    )
    say(f"Wrote {out}")
