"""The commands around the evidence study: features, text-features, train, methods and router."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from counterprobe.cli.options import Scheduler, Workers, command
from counterprobe.errors import say
from counterprobe.evidence.features.settings import Features
from counterprobe.evidence.settings import TOKENIZER, Evidence, Training
from counterprobe.options import Device, Option, between_commas


@command(Features)
def features(
    out: Annotated[Path, Option("The .npz to write. Repeating a command resumes it.", "FILE")],
    workers: Workers = None,
    scheduler: Scheduler = None,
    **settings: Any,
) -> None:
    """Turn videos or sound files into timed text, audio and vision features."""
    chosen = Features(**settings)

    from counterprobe.evidence import extract_features

    say(extract_features(chosen, out, workers=workers, scheduler=scheduler))


@command()
def text_features(
    data: Annotated[Path, Option("An .npz with raw_text.", "DATA", positional=True)],
    out: Annotated[Path, Option("The copy to write, with the new text.", "FILE")],
    encoder: Annotated[str, Option("A Hub name or a folder.", "MODEL")] = TOKENIZER,
    tokens: Annotated[int, Option("Rows per transcript. Longer ones are cut.", "N")] = 50,
    device: Device = "auto",
) -> None:
    """Make BERT features from transcripts, as the modality text."""
    from counterprobe.evidence.model.text_features import add_text_features

    made = add_text_features(data, out, encoder=encoder, tokens=tokens, device=device)
    say(f"Wrote {out}, with text of {' × '.join(map(str, made['text'].shape))}.")
    if cut := made["text_cut"].sum():
        say(f"Transcripts cut to {tokens} tokens: {cut:,}. Raise --tokens to keep them whole.")


@command(Training)
def train(
    out: Annotated[Path, Option("Its folder. Repeating a command resumes it.", "CHECKPOINT")],
    **settings: Any,
) -> None:
    """Train a predictor for the evidence study."""
    from counterprobe import evidence
    from counterprobe.cli.terminal import plain_console, print_table
    from counterprobe.evidence.method.metrics import explained, performance_table
    from counterprobe.report.phrases import counted

    checkpoint = evidence.train(out=out, **settings)
    console, record = plain_console(), checkpoint.training
    for split, found in record["metrics"].items():
        if found:
            size = counted(record["samples"][split], "sample")
            print_table(performance_table(found), f"{split}: {size}")
    if found := record["metrics"]["valid"]:
        console.print(explained(performance_table(found)))
    for note in record["notes"]:
        console.print(f"Note: {note}", style="yellow")
    console.print(f"Checkpoint, from epoch {record['best_epoch']}: {out}", soft_wrap=True)


_SAMPLES = ("data", "split", "columns", "layout", "videos", "tokenizer")


@command(Evidence, only=(*_SAMPLES, "value", "rank", "widths", "frames", "seed", "device", "limit"))
def methods(
    early_concat: Annotated[Path, Option("For E0.", "CHECKPOINT")],
    mofe: Annotated[Path, Option("For E1 and E2.", "CHECKPOINT")],
    out: Annotated[Path, Option("For both runs, the table and the figure.", "DIR")],
    workers: Workers = None,
    scheduler: Scheduler = None,
    **settings: Any,
) -> None:
    """Compare occlusion (E0, E2) with the router's weights (E1) as explanations."""
    first = Evidence(predictor=early_concat, **settings)

    from counterprobe.api import run
    from counterprobe.cli.terminal import plain_console, print_table
    from counterprobe.evidence import job, load_checkpoint
    from counterprobe.evidence.report.methods import FILES, compare_methods
    from counterprobe.runs.files import require_writable
    from counterprobe.runs.manifest import require_room

    require_writable(*(out / name for name in FILES))
    checkpoints = {"early-concat": early_concat, "mofe": mofe}
    for model, path in checkpoints.items():
        load_checkpoint(path).require_model(model)
        require_room(out / model, job.FILES)
    runs = [
        run(replace(first, predictor=path), out / model, workers=workers, scheduler=scheduler)
        for model, path in checkpoints.items()
    ]
    found = compare_methods(runs[0], runs[1], out)
    shown = found.table[["method", "measure", "effect", "low", "high", "verdict"]]
    print_table(shown, "Top bins less random spans, with 95 % intervals")
    plain_console().print(found.sentence)
    say(f"Table and figure: {out / 'methods'}.csv, .png and .pdf")


@command(Evidence, only=_SAMPLES)
def router(
    predictor: Annotated[Path, Option("A mofe checkpoint.", "CHECKPOINT")],
    sample: Annotated[str, Option("The sample's id, or its position from 0.", "ID")],
    hide: Annotated[
        list[str], Option("The modalities with the gap.", "A,B,...", parse=between_commas)
    ],
    out: Annotated[Path, Option("For the figure and its data.", "DIR")],
    fraction: Annotated[float, Option("The gap's share of the bins.")] = 0.3,
    start: Annotated[float | None, Option("From 0 to 1.", default_is="centred")] = None,
    **settings: Any,
) -> None:
    """Draw how mofe's router weighs one sample, complete and with a gap."""
    from counterprobe.evidence.router import Gap, draw_router
    from counterprobe.report.spreadsheet import write_csv
    from counterprobe.runs.files import require_writable

    names = [f"router{ending}" for ending in (".png", ".pdf", "_scores.csv", "_summary.csv")]
    require_writable(*(out / name for name in names))
    gaps = [Gap(sample, hide, fraction, start)]
    view = draw_router(checkpoint=predictor, gaps=gaps, out=out / "router", **settings)
    write_csv(out / "router_scores.csv", [view.scores])
    write_csv(out / "router_summary.csv", [view.summary])
    for note in view.notes:
        say(f"Note: {note}")
    say(f"Figure: {out / 'router'}.png and .pdf, with its data beside it")
