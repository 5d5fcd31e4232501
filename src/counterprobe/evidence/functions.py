"""The study as plain functions: explaining one sample, and drawing its router."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike
from scipy.special import softmax

from counterprobe.arrays import Bools, Floats, as_floats
from counterprobe.errors import InputError
from counterprobe.evidence.data.binning import bin_sample
from counterprobe.evidence.data.reader import read_dataset
from counterprobe.evidence.data.samples import Dataset, Sample, as_float32
from counterprobe.evidence.data.transcript import read_transcript
from counterprobe.evidence.data.video import video_folder, video_of
from counterprobe.evidence.method.coalitions import Shapley, shapley
from counterprobe.evidence.method.faithfulness import (
    Faithfulness,
    Segment,
    deletion_tests,
    find_segments,
)
from counterprobe.evidence.method.occlusion import occlude
from counterprobe.evidence.method.routing import expert_names
from counterprobe.evidence.model.checkpoint import Checkpoint, load_checkpoint
from counterprobe.evidence.model.game import Game, ignores_hidden_rows
from counterprobe.evidence.model.predictor import Caller, Predictor, device_of
from counterprobe.evidence.model.text_features import tokenizer_for
from counterprobe.evidence.model.vetting import vet, vet_for_occlusion
from counterprobe.evidence.report.router_figure import Routing, lanes_of, router_figure
from counterprobe.evidence.settings import (
    MOST_MODALITIES,
    NESTED_WIDTHS,
    TOKENIZER,
    WIDTHS,
    Layout,
    Rank,
    Value,
    require_bins,
    require_controls,
    require_odd,
    require_widths,
)
from counterprobe.evidence.tables import MEASURES
from counterprobe.options import Engine, checked
from counterprobe.report import percent, save_figure, tables_html
from counterprobe.report.style import plot_style
from counterprobe.stats import random_stream

# In standard deviations of a feature, which take this many rows to tell.
_LARGE_OFFSET, _ROWS_TO_TELL = 2, 8


@dataclass(frozen=True, eq=False)
class Explanation:
    """One sample's explanation. The last axis of the arrays follows `outputs`."""

    outputs: tuple[str, ...]
    """`class`, `intensity` or both."""
    logits: Floats | None
    intensity: float | None
    shapley: Shapley
    local: Mapping[str, Floats]
    """By modality, widths × bins × outputs: the drop when the window is hidden."""
    segments: Mapping[str, Sequence[Segment]]
    """By output."""
    faithfulness: Mapping[str, Faithfulness]
    """By output."""

    def _repr_html_(self) -> str:
        output, players = self.outputs[0], self.shapley.players
        shares = {"modality": players, "value": self.shapley.values[:, 0]}
        segments = [asdict(one) | {"direction": one.direction} for one in self.segments[output]]
        drops = np.array([getattr(self.faithfulness[output], measure) for measure in MEASURES])
        tests = {"test": MEASURES, "top bins": drops[:, 0], "random": drops[:, 1:].mean(axis=1)}
        return tables_html(
            {
                f"Shapley values of the {output}": shares | {"share": self.shapley.shares[:, 0]},
                "Segments": segments,
                "Drop in its value": tests,
            }
        )


@checked
def explain(
    predictor: Predictor,
    features: Mapping[str, ArrayLike],
    visible: "Mapping[str, ArrayLike] | Any | None" = None,
    *,
    value: Value = "centred",
    rank: Rank = "signed",
    widths: Sequence[int] = WIDTHS,
    fill: Mapping[str, ArrayLike] | None = None,
    controls: int = 10,
    seed: int = 0,
    engine: Engine = "fast",
) -> Explanation:
    """Explain one sample, and test the explanation against random spans.

    Args:
        predictor: takes features (B × T × D) and visibility (B × T), each a dict by modality, and
            returns a mapping with `logits` (B × C), `intensity` (B) or both. Or it has an argument
            named after each modality, and may then return one tensor.
        features: by modality, T × D.
        visible: by modality, T booleans that are false for padding. By default all is visible.
        value: what is explained of the predicted class: its logit less the mean logit
            (`centred`), its raw `logit`, its `margin` over the best other class, or its
            `probability`.
        rank: order the bins by `signed` score, which keeps support only, or by `absolute` score.
        widths: the windows that are hidden, as odd numbers of bins. A score is their mean.
        fill: by modality, what hidden rows hold: D numbers, or T × D. Give each feature's mean over
            your data. Without it features must be centred on 0, which then fills the rows.
        controls: how many sets of matched random spans are drawn.
        seed: fixes those draws.
        engine: `plain` is the slow reference.
    """
    require_controls(controls)
    require_widths(widths)
    game = _game(predictor, features, visible, fill, value, engine, vet)
    return explain_game(game, rank, widths, controls, random_stream(seed, "spans"))


@checked
def occlusion(
    predictor: Predictor,
    features: Mapping[str, ArrayLike],
    visible: "Mapping[str, ArrayLike] | Any | None" = None,
    *,
    widths: Sequence[int] = NESTED_WIDTHS,
    fill: Mapping[str, ArrayLike] | None = None,
    value: Value = "centred",
    engine: Engine = "fast",
) -> dict[str, Floats]:
    """Only the local step of `explain`: by modality, widths × bins × outputs.

    Each entry is the full value less the value with a window hidden around that bin. The outputs
    are the class and then the intensity, as far as the predictor has them.
    """
    require_odd(widths)
    game = _game(predictor, features, visible, fill, value, engine, vet_for_occlusion)
    deltas = occlude(game.drops, game.cells, widths)
    return {name: deltas[:, part] for name, part in game.cells.slices.items()}


def explain_game(
    game: Game, rank: Rank, widths: Sequence[int], controls: int, rng: np.random.Generator
) -> Explanation:
    cells = game.cells
    game.expect_coalitions()
    deltas = occlude(game.drops, cells, widths)
    segments, tests = {}, {}
    for column, output in enumerate(game.outputs):
        scores = game.orientation[column] * deltas[..., column].mean(axis=0)
        segments[output] = find_segments(game.support(column), cells, scores, rank)
        tests[output] = deletion_tests(game.support(column), cells, scores, rank, controls, rng)
    full = game.full
    return Explanation(
        game.outputs,
        full["logits"][0] if "logits" in full else None,
        float(full["intensity"][0]) if "intensity" in full else None,
        shapley(lambda _: game.worth, list(cells.slices)),
        {name: deltas[:, part] for name, part in cells.slices.items()},
        segments,
        tests,
    )


def _game(
    predictor: Predictor,
    features: Mapping[str, ArrayLike],
    visible: Mapping[str, ArrayLike] | None,
    fill: Mapping[str, ArrayLike] | None,
    value: Value,
    engine: Engine,
    check: Callable[[Game], object],
) -> Game:
    if not features or not all(isinstance(name, str) for name in features):
        raise InputError("features must be a dict from each modality's name to its T × D array.")
    if visible is not None and not isinstance(visible, Mapping):
        example = ", ".join(f'"{name}": mask' for name in features)
        raise InputError(
            f"visible must be a dict by modality, such as {{{example}}}, not a "
            f"{type(visible).__name__}."
        )
    for argument, given in (("visible", visible), ("fill", fill)):
        if strays := [name for name in given or () if name not in features]:
            raise InputError(f"{argument} names {strays[0]!r}, which features does not.")
    if len(features) > MOST_MODALITIES:
        raise InputError(
            f"features has {len(features)} modalities, past the limit of {MOST_MODALITIES}. "
            "Join some of them."
        )
    arrays, masks = {}, {}
    for name, rows in features.items():
        arrays[name], masks[name] = _rows(name, rows, (visible or {}).get(name))
    if not any(mask.any() for mask in masks.values()):
        raise InputError("Nothing is visible, so there is nothing to explain.")
    fills = {name: _fill(name, (fill or {}).get(name, 0), rows) for name, rows in arrays.items()}
    tensors = [v for v in features.values() if torch.is_tensor(v) and v.is_floating_point()]
    caller = Caller(predictor, list(arrays), tensors[0].dtype if tensors else None)
    device = device_of(predictor)
    filled = partial(Game, caller, arrays, masks, value=value, engine=engine, device=device)
    check(game := filled(fills=[fills] if fill else []))
    for name, seen in game.cells.seen.items():
        rows = arrays[name][masks[name]]
        if name in (fill or ()) or ignores_hidden_rows(predictor) or not _has_offset(rows):
            continue
        hidden, other = game.cells.without([seen[::2]]), filled(fills=[fills | {name: rows[0]}])
        if not np.allclose(game.drops(hidden), other.drops(hidden), 1e-3, 1e-5):
            raise InputError(
                f"{name} lies far from 0, so hiding it with zeros would measure that offset, and "
                "one sample does not tell what is usual. Give each feature's mean over your data, "
                f"as fill={{{name!r}: means}}, or fill={{{name!r}: 0}} if zero does mean absent."
            )
    return game


def _has_offset(rows: Floats) -> bool:
    spread = rows.std(axis=0)
    far = (np.abs(rows.mean(axis=0)) > _LARGE_OFFSET * spread) & (np.ptp(rows, axis=0) > 0)
    return len(rows) >= _ROWS_TO_TELL and bool(far.mean() >= 0.5)


def _rows(name: str, features: ArrayLike, visible: ArrayLike | None) -> tuple[Floats, Bools]:
    """One modality with zeros for its padding. A masked array's masked rows are padding too."""
    rows = as_float32(as_floats(features, name, masked_as_nan=True))
    mask = np.ones(rows.shape[:1]) if visible is None else as_floats(visible, f"visible[{name!r}]")
    if rows.ndim != 2 or mask.shape != rows.shape[:1] or not rows.shape[1]:
        raise InputError(
            f"{name} has features of shape {rows.shape} and visibility of shape {mask.shape}. "
            "Give one sample: T × D and T."
        )
    if not np.isin(mask, (0, 1)).all():
        raise InputError(f"visible[{name!r}] must hold only true and false, or 1 and 0.")
    require_bins(len(rows))
    shown = mask.astype(bool)
    if isinstance(features, np.ma.MaskedArray):
        shown &= ~np.ma.getmaskarray(features).all(axis=1)
    if not np.isfinite(rows[shown]).all():
        raise InputError(
            f"{name} has visible values that are masked or not finite. Hide or fill them."
        )
    return np.where(shown[:, None], rows, np.float32(0)), shown


def _fill(name: str, given: ArrayLike, rows: Floats) -> Floats:
    fill = as_floats(given, f"fill[{name!r}]")
    if fill.shape not in ((), rows.shape[1:], rows.shape) or not np.isfinite(fill).all():
        raise InputError(
            f"fill[{name!r}] must be finite and of shape {rows.shape[1:]} or {rows.shape}, not "
            f"{fill.shape}."
        )
    return fill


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
    if not gaps:
        raise InputError("gaps is empty. Give at least one Gap.")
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
