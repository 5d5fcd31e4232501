"""How mofe's router weighs a sample, complete and with a gap."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import softmax

from counterprobe.errors import InputError
from counterprobe.evidence.data.binning import bin_sample
from counterprobe.evidence.data.reader import read_dataset
from counterprobe.evidence.data.samples import Dataset, Sample
from counterprobe.evidence.data.transcript import read_transcript
from counterprobe.evidence.data.video import video_folder, video_of
from counterprobe.evidence.method.routing import expert_names
from counterprobe.evidence.model.checkpoint import Checkpoint, load_checkpoint
from counterprobe.evidence.model.game import Game
from counterprobe.evidence.model.text_features import tokenizer_for
from counterprobe.evidence.report.router_figure import Routing, lanes_of, router_figure
from counterprobe.evidence.settings import (
    TOKENIZER,
    Layout,
)
from counterprobe.models.overriding import own_precision
from counterprobe.report import percent, save_figure
from counterprobe.report.style import plot_style


@dataclass(frozen=True)
class Gap:
    """A stretch of bins to hide in some modalities of one sample."""

    sample: str | int
    """Its id, or else its position in the data."""
    modalities: Sequence[str]
    fraction: float = 0.3
    start: float | None = None
    """As progress from 0 to 1. By default the gap is centred."""


@dataclass(frozen=True, eq=False)
class RouterView:
    scores: pd.DataFrame
    """By sample, condition and bin: each expert's weight and each modality's visibility."""
    summary: pd.DataFrame
    """By sample and condition: the prediction, the exposure shares and the mean weights."""
    notes: Sequence[str]


@own_precision()
def draw_router(
    data: str | Path,
    checkpoint: Checkpoint | str | Path,
    gaps: Sequence[Gap],
    out: str | Path,
    *,
    split: str | None = None,
    columns: Mapping[str, str] | Sequence[str] | None = None,
    layout: Layout | None = None,
    videos: str | Path | None = None,
    tokenizer: str = TOKENIZER,
) -> RouterView:
    """Draw each gap beside its complete sample, as `OUT.png` and `OUT.pdf`, and return the data."""
    if not isinstance(checkpoint, Checkpoint):
        checkpoint = load_checkpoint(checkpoint)
    checkpoint.require_model("mofe")
    dataset = read_dataset(
        data,
        split=None if split == "all" else split,
        modalities=list(checkpoint.dimensions),
        columns=columns,
        layout=layout,
    )
    checkpoint.require_fit(dataset)
    folder, rows, notes = video_folder(videos, dataset.path), [], []
    for gap in gaps:
        sample = _find(dataset, gap.sample)
        tracks, video = bin_sample(sample, checkpoint.bins), video_of(folder, sample.id)
        needed = tokenizer_for(tokenizer) if sample.token_ids is not None else None
        transcript = read_transcript(sample, needed)
        lanes = lanes_of(sample, tracks, checkpoint.scaled(tracks), transcript, video)
        conditions: dict[str, dict[str, slice]] = {"complete": {}}
        conditions |= _hidden_bins(gap, checkpoint)
        rows.append((lanes, [_route(checkpoint, sample, *pair) for pair in conditions.items()]))
        notes += [f"{sample.id}: {note}" for note in (transcript.note, *video.notes) if note]
    with plot_style():
        save_figure(router_figure(rows), Path(out).expanduser())
    routings = [routing for _, pair in rows for routing in pair]
    scores = pd.concat([_scores(routing) for routing in routings], ignore_index=True)
    return RouterView(scores, pd.DataFrame(map(_summary, routings)), list(dict.fromkeys(notes)))


def _find(data: Dataset, wanted: str | int) -> Sample:
    found = [sample for sample in data.samples if sample.id == wanted]
    if not found and str(wanted).isdecimal() and str(wanted) == str(int(wanted)):
        found = list(data.samples[int(wanted) :][:1])
    if len(found) != 1 or found[0].is_empty:
        raise InputError(
            f"{data.path} has no single sample {wanted!r} with data. Give an id such as "
            f"{data.samples[0].id!r}, or a position from 0 to {len(data.samples) - 1}."
        )
    return found[0]


def _hidden_bins(gap: Gap, checkpoint: Checkpoint) -> dict[str, dict[str, slice]]:
    """The condition's name, and what it hides."""
    if not gap.modalities or set(gap.modalities) - set(checkpoint.dimensions):
        raise InputError(
            f"A gap can hide {', '.join(checkpoint.dimensions)}, not {gap.modalities}."
        )
    start = (1 - gap.fraction) / 2 if gap.start is None else gap.start
    if not (0 < gap.fraction <= 1 and 0 <= start <= 1 - gap.fraction + 1e-9):
        raise InputError("A gap's fraction must be above 0, and with its start within 0 to 1.")
    length = max(round(gap.fraction * checkpoint.bins), 1)
    first = min(int(start * checkpoint.bins + 1e-9), checkpoint.bins - length)
    name = f"{percent(length / checkpoint.bins)} of {' and '.join(gap.modalities)} hidden"
    return {name: dict.fromkeys(gap.modalities, slice(first, first + length))}


def _route(
    checkpoint: Checkpoint, sample: Sample, condition: str, hidden: Mapping[str, slice]
) -> Routing:
    features, visible = checkpoint.inputs(sample)
    for name, bins in hidden.items():
        visible[name][bins] = False
    game = Game(checkpoint.predictor, features, visible, engine="plain")
    prediction: dict[str, str | float] = {}
    if "logits" in game.full:
        prediction["predicted"] = checkpoint.class_names[game.explained_class]
        prediction["confidence"] = float(softmax(game.full["logits"]).max())
    if "intensity" in game.full:
        prediction["intensity"] = float(game.full["intensity"][0])
    assert game.router is not None
    return Routing(sample.id, condition, hidden, visible, game.router, prediction)


def _scores(routing: Routing) -> pd.DataFrame:
    names = [f"weight_{name}" for name in expert_names(list(routing.visible))]
    labels = {
        "id": routing.id,
        "condition": routing.condition,
        "bin": np.arange(len(routing.weights)),
    }
    visible = {f"visible_{name}": mask for name, mask in routing.visible.items()}
    return pd.DataFrame(labels | dict(zip(names, routing.weights.T, strict=True)) | visible)


def _summary(routing: Routing) -> dict[str, object]:
    names = list(routing.visible)
    shares = zip(names, routing.exposure, strict=True)
    means = zip(expert_names(names), routing.mean_weights, strict=True)
    return {
        "id": routing.id,
        "condition": routing.condition,
        **routing.prediction,
        **{f"exposure_{name}": share for name, share in shares},
        **{f"mean_weight_{name}": mean for name, mean in means},
    }
