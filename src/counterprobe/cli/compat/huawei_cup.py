"""counterprobe compat q3 and router-heatmaps: problem E of the 2026 Huawei Cup."""

import json
import os
from functools import partial
from pathlib import Path
from typing import Annotated, get_args

from typer import Option

from counterprobe.cli.options import command
from counterprobe.errors import InputError, say
from counterprobe.evidence.settings import NESTED_WIDTHS, Evidence, Model
from counterprobe.options import Device

_MODELS = get_args(Model)
_LABELLED = "附件2-数据集特征文件/unaligned_50.pkl"
_ATTACHMENT_4 = "附件4-可解释专项视频样本与特征文件"
_TO_EXPLAIN = f"{_ATTACHMENT_4}/{_ATTACHMENT_4}/未对齐版本"

OutputDir = Annotated[Path, Option(metavar="DIR", help="Where the files are written.")]
Checkpoints = Annotated[
    Path | None, Option(metavar="DIR", help="A folder that holds early-concat/ and mofe/.")
]


@command()
def q3(
    output_dir: OutputDir,
    device: Device = "auto",
    skip_validation: Annotated[
        bool, Option("--skip-validation", help="Leave out the validation_* files.")
    ] = False,
    no_frames: Annotated[bool, Option("--no-frames", help="Take no frames from videos.")] = False,
    resume: Annotated[bool, Option("--resume", help="Continue in a folder with files.")] = False,
    checkpoints: Checkpoints = None,
) -> None:
    """Train on $FINAL_DATA_DIR, and explain attachment 4 in three ways."""
    if output_dir.is_dir() and any(output_dir.iterdir()) and not resume:
        raise InputError(f"{output_dir} is not empty. Pass --resume, or choose another folder.")
    samples = _in_data(_TO_EXPLAIN)
    labelled = None if checkpoints and skip_validation else _in_data(_LABELLED)

    from counterprobe import evidence
    from counterprobe.api import run
    from counterprobe.cli.compat.q3_files import FILES, write_files
    from counterprobe.cli.terminal import plain_console, print_table
    from counterprobe.evidence import job
    from counterprobe.evidence.method.metrics import performance_table
    from counterprobe.runs.files import recording, require_ours
    from counterprobe.runs.manifest import require_room

    # A fault in these 20 small files should not wait for the end of training.
    evidence.read_dataset(samples)
    with recording(output_dir, "q3"):
        require_ours(output_dir, FILES)
    for earlier in (output_dir / "runs").glob("*"):
        if earlier.name.startswith(("attachment4-", "validation-")):
            require_room(earlier, job.FILES)
    folder = checkpoints or output_dir / "checkpoints"
    if labelled and not checkpoints:
        for model in _MODELS:
            evidence.train(labelled, folder / model, model=model, device=device)
    trained = {model: evidence.load_checkpoint(folder / model) for model in _MODELS}
    for model, checkpoint in trained.items():
        checkpoint.require_model(model)
    explained, validated = {}, {}
    as_scripted = partial(
        Evidence, value="logit", rank="absolute", widths=NESTED_WIDTHS, device=device
    )
    for model, checkpoint in trained.items():
        study = as_scripted(samples, checkpoint.path, split="all", frames=not no_frames)
        explained[model] = run(study, output_dir / "runs" / f"attachment4-{model}")
        if labelled and not skip_validation:
            study = as_scripted(labelled, checkpoint.path, split="valid")
            validated[model] = run(study, output_dir / "runs" / f"validation-{model}")
    with recording(output_dir, "q3"):
        sentence = write_files(output_dir, trained, explained, validated)
    for model, finished in validated.items():
        if found := finished.metrics["performance"]:
            print_table(performance_table(found), f"Validation, {model}")
    notes = {"training": trained["mofe"].training["notes"]}
    notes["attachment 4"] = explained["mofe"].summary["warnings"]
    for source, lines in notes.items():
        for line in lines:
            plain_console().print(f"Note on {source}: {line}", style="yellow")
    plain_console().print(sentence)
    say(f"Files: {output_dir}")


def router_heatmaps(output_dir: OutputDir, checkpoints: Checkpoints = None) -> None:
    """Draw mofe's router on samples 02 and 03 of attachment 4, with and without a gap."""
    samples = _in_data(_TO_EXPLAIN)
    mofe = checkpoints / "mofe" if checkpoints else _mofe_of_q3(output_dir)

    from counterprobe.evidence.router import Gap, draw_router
    from counterprobe.report.spreadsheet import write_csv
    from counterprobe.runs.files import require_writable, write_json

    gaps = [Gap("02", ("text", "audio")), Gap("03", ("vision",))]
    stem = "mofe_router_heatmap"
    endings = ("examples.png", "examples.pdf", "scores.csv", "summary.csv")
    names = [f"{stem}_{ending}" for ending in (*endings, "manifest.json")]
    require_writable(*(output_dir / name for name in names))
    view = draw_router(samples, mofe, gaps, output_dir / f"{stem}_examples")
    write_csv(output_dir / f"{stem}_scores.csv", [view.scores])
    write_csv(output_dir / f"{stem}_summary.csv", [view.summary])
    manifest = {
        "format": 1,
        "checkpoint": mofe.resolve(),
        "data": samples,
        "gaps": gaps,
        "colour_scale": "0 to 1, with square-root normalisation",
        "limits": "Router weights describe routing, not contribution.",
        "notes": view.notes,
        "files": [f"{stem}_{ending}" for ending in endings],
    }
    write_json(output_dir / f"{stem}_manifest.json", manifest)
    for note in view.notes:
        say(f"Note: {note}")
    say(f"Figure: {output_dir / stem}_examples.png")


def _in_data(relative: str) -> Path:
    if not (root := os.environ.get("FINAL_DATA_DIR")):
        raise InputError(f"FINAL_DATA_DIR is not set. Set it to the folder that holds {relative}.")
    if not (path := Path(root).expanduser() / relative).exists():
        raise InputError(
            f"{path} is missing. Set FINAL_DATA_DIR to the folder with the attachments."
        )
    return path


def _mofe_of_q3(output_dir: Path) -> Path:
    from counterprobe.cli.compat.q3_files import MANIFEST

    try:
        named = json.loads((output_dir / MANIFEST).read_bytes())["checkpoints"]["mofe"]["path"]
    except (OSError, ValueError, KeyError, TypeError):
        named = "checkpoints/mofe"
    if not (output_dir / named).is_dir():
        raise InputError(
            f"There is no checkpoint at {output_dir / named}. Run `counterprobe compat q3` with "
            "this --output-dir first, or pass --checkpoints."
        )
    return output_dir / named
