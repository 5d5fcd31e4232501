"""counterprobe codes"""

import re
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from counterprobe.cli.options import Device, Engine, Limit, Out, Scheduler, Seed, Workers
from counterprobe.errors import InputError


def codes(
    sequences: Annotated[
        Path, Argument(metavar="SEQUENCES", help="FASTA, Stockholm, JSON Lines, JSON or CSV.")
    ],
    out: Out,
    encoder: Annotated[
        str | None, Option(metavar="MODEL", help="A transformers encoder: Hub name or folder.")
    ] = None,
    embeddings: Annotated[
        Path | None, Option(metavar="FILE", help=".pt, .npz or .safetensors with x and sid.")
    ] = None,
    codes: Annotated[
        Path | None, Option(metavar="FILE", help=".pt, .npz or .safetensors with codes and sid.")
    ] = None,
    alphabet: Annotated[
        Literal["auto", "rna", "dna", "protein"],
        Option(case_sensitive=False, help="With dna, k-mers are spelt with T."),
    ] = "auto",
    special_row: Annotated[
        Literal["start", "end"] | None,
        Option(help="Where the extra row is, if sequences have one more row than letters."),
    ] = None,
    label: Annotated[
        list[str] | None,
        Option(metavar="COLUMN", help="A column with a label per position. May be repeated."),
    ] = None,
    k: Annotated[
        int | None, Option("--k", "-k", help="The k-mer's length. [default: 6; 3 for protein]")
    ] = None,
    split: Annotated[
        Literal["auto", "family", "similarity", "random"],
        Option(help="auto is by family where given, else by similarity."),
    ] = "auto",
    folds: Annotated[int, Option(help="Hold out this many quarters in turn; 4 tests all.")] = 1,
    shuffles: Annotated[int, Option(help="The draws of each control.")] = 20,
    levels: Annotated[
        str | None,
        Option(metavar="N,N,...", help="FSQ levels of each dimension. [default: twelve 2s]"),
    ] = None,
    sweep: Annotated[
        str | None, Option(metavar="N,N,...", help="More vocabulary sizes, as in 64,256,1024.")
    ] = None,
    hidden: Annotated[int, Option(help="The width of the autoencoder's decoder.")] = 256,
    steps: Annotated[int, Option(help="The autoencoder's training steps.")] = 1500,
    batch_rows: Annotated[int, Option(help="The rows in each step.")] = 512,
    learning_rate: Annotated[float, Option(help="AdamW's learning rate.")] = 3e-3,
    standardise: Annotated[bool, Option(help="Centre and scale the embeddings first.")] = True,
    starts: Annotated[int, Option(help="Fit this many times; the best on training rows wins.")] = 1,
    layer: Annotated[int, Option(help="The encoder's layer: 0 is its input, -1 its output.")] = -1,
    window: Annotated[
        int | None,
        Option(metavar="N", help="Letters the encoder sees at once. [default: up to 1022]"),
    ] = None,
    twins: Annotated[
        int, Option(help="Untrained twins of the encoder. A verdict needs 5; 0 for none.")
    ] = 5,
    check_alphabet: Annotated[
        bool, Option(help="Refuse a protein or text encoder for nucleotides.")
    ] = True,
    batch_tokens: Annotated[int, Option(help="The tokens in one pass of the encoder.")] = 4096,
    seed: Seed = 0,
    device: Device = "auto",
    limit: Limit = None,
    engine: Engine = "fast",
    workers: Workers = None,
    scheduler: Scheduler = None,
) -> None:
    """Does a discrete code mean the same thing in sequences it has never seen?"""
    from counterprobe.api import run
    from counterprobe.cli.terminal import show
    from counterprobe.codes import Codes, Training

    training = Training(
        Training.levels if levels is None else _numbers("--levels", levels),
        hidden,
        steps,
        batch_rows,
        learning_rate,
        standardise,
        starts,
    )
    study = Codes(
        sequences,
        encoder=encoder,
        embeddings=embeddings,
        codes=codes,
        alphabet=alphabet,
        special_row=special_row,
        labels=tuple(label or ()),
        k=k,
        split=split,
        folds=folds,
        shuffles=shuffles,
        training=training,
        sweep=() if sweep is None else _numbers("--sweep", sweep),
        layer=layer,
        window=window,
        twins=twins,
        check_alphabet=check_alphabet,
        seed=seed,
        limit=limit,
        engine=engine,
        device=device,
        batch_tokens=batch_tokens,
    )
    show(run(study, out, workers=workers, scheduler=scheduler))


def _numbers(option: str, text: str) -> tuple[int, ...]:
    try:
        return tuple(int(word) for word in re.split(r"[\s,;x×]+", text.strip(" ,[]()")))
    except ValueError:
        raise InputError(f"{option} takes whole numbers between commas, not {text!r}.") from None
