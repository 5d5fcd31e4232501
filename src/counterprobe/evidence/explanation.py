"""Explaining one sample, from its modalities down to its bins."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, get_args

import numpy as np
import torch
from numpy.typing import ArrayLike

from counterprobe.arrays import Floats
from counterprobe.errors import InputError
from counterprobe.evidence.choices import Engine, Rank, Value
from counterprobe.evidence.coalitions import Shapley, shapley
from counterprobe.evidence.data.binning import require_bins
from counterprobe.evidence.faithfulness import (
    MEASURES,
    Faithfulness,
    deletion_tests,
    require_controls,
)
from counterprobe.evidence.game import Game
from counterprobe.evidence.limits import MOST_MODALITIES
from counterprobe.evidence.predictors.interface import Predictor, device_of
from counterprobe.evidence.predictors.vetting import vet
from counterprobe.evidence.segments import Segment, find_segments
from counterprobe.evidence.windows import WIDTHS, occlude
from counterprobe.report.notebook import tables_html
from counterprobe.stats import random_stream


@dataclass(frozen=True, eq=False)
class Explanation:
    """One sample's explanation. The last axis of the arrays follows `outputs`."""

    outputs: tuple[str, ...]
    """`class`, `intensity` or both."""
    logits: Floats | None
    intensity: float | None
    shapley: Shapley
    local: Mapping[str, Floats]
    """By modality, widths (1, 3, 5) × bins × outputs: the drop when the window is hidden."""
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


def explain(
    predictor: Predictor,
    features: Mapping[str, ArrayLike],
    visible: Mapping[str, ArrayLike] | None = None,
    *,
    value: Value = "logit",
    rank: Rank = "absolute",
    controls: int = 10,
    seed: int = 0,
    engine: Engine = "fast",
) -> Explanation:
    """Explain one sample, and test the explanation against random spans.

    Args:
        predictor: takes features (B × T × D) and visibility (B × T), each a dict by modality, and
            returns a mapping with `logits` (B × C), `intensity` (B) or both.
        features: by modality, T × D.
        visible: by modality, T booleans that are false for padding. By default all is visible.
        value: what is explained of the predicted class: its `logit`, its `margin` over the best
            other class, or its `probability`.
        rank: order the bins by `absolute` score, or by `signed` score to keep support only.
        controls: how many sets of matched random spans are drawn.
        seed: fixes those draws.
        engine: `plain` is the slow reference.
    """
    if rank not in get_args(Rank):
        raise InputError(f"rank must be 'absolute' or 'signed', not {rank!r}.")
    require_controls(controls)
    game = _game(predictor, features, visible, value, engine)
    vet(game)
    return explain_game(game, rank, controls, random_stream(seed, "spans"))


def occlusion(
    predictor: Predictor,
    features: Mapping[str, ArrayLike],
    visible: Mapping[str, ArrayLike] | None = None,
    *,
    widths: Sequence[int] = WIDTHS,
    value: Value = "logit",
    engine: Engine = "fast",
) -> dict[str, Floats]:
    """Only the local step of `explain`: by modality, widths × bins × outputs.

    Each entry is the full value less the value with a window hidden around that bin. The outputs
    are the class and then the intensity, as far as the predictor has them.
    """
    if not len(widths) or any(width < 1 or width % 2 != 1 for width in widths):
        raise InputError(f"widths must be odd, so that each window has a centre, not {widths}.")
    game = _game(predictor, features, visible, value, engine)
    deltas = occlude(game.drops, game.cells, widths)
    return {name: deltas[:, part] for name, part in game.cells.slices.items()}


def explain_game(game: Game, rank: Rank, controls: int, rng: np.random.Generator) -> Explanation:
    cells = game.cells
    worth = game.values(game.coalitions)
    deltas = occlude(game.drops, cells)
    segments, tests = {}, {}
    for column, output in enumerate(game.outputs):
        scores = game.orientation[column] * deltas[..., column].mean(axis=0)
        segments[output] = find_segments(scores, cells, rank)
        tests[output] = deletion_tests(game.support(column), cells, scores, rank, controls, rng)
    full = game.full
    return Explanation(
        game.outputs,
        full["logits"][0] if "logits" in full else None,
        float(full["intensity"][0]) if "intensity" in full else None,
        shapley(lambda _: worth, list(cells.slices)),
        {name: deltas[:, part] for name, part in cells.slices.items()},
        segments,
        tests,
    )


def _game(
    predictor: Predictor,
    features: Mapping[str, ArrayLike],
    visible: Mapping[str, ArrayLike] | None,
    value: Value,
    engine: Engine,
) -> Game:
    if value not in get_args(Value) or engine not in get_args(Engine):
        raise InputError(f"value must be one of {get_args(Value)}, engine of {get_args(Engine)}.")
    if strays := set(visible or ()) - set(features):
        raise InputError(f"visible names {min(strays)!r}, which features does not.")
    if len(features) > MOST_MODALITIES:
        raise InputError(
            f"features has {len(features)} modalities, past the limit of {MOST_MODALITIES}. "
            "Join some of them."
        )
    arrays, masks = {}, {}
    for name, given in features.items():
        rows = _as_array(given, np.float32)
        mask = _as_array((visible or {}).get(name, np.ones(rows.shape[:1])), bool)
        if rows.ndim != 2 or mask.shape != rows.shape[:1]:
            raise InputError(
                f"{name} has features of shape {rows.shape} and visibility of shape {mask.shape}. "
                "Give one sample: T × D and T."
            )
        require_bins(len(rows))
        arrays[name], masks[name] = np.where(mask[:, None], rows, np.float32(0)), mask
        if not np.isfinite(arrays[name]).all():
            raise InputError(f"{name} has visible values that are not finite. Hide or fill them.")
    if not any(mask.any() for mask in masks.values()):
        raise InputError("Nothing is visible, so there is nothing to explain.")
    return Game(predictor, arrays, masks, value=value, engine=engine, device=device_of(predictor))


def _as_array(values: Any, dtype: Any) -> Any:
    return np.asarray(values.detach().cpu() if isinstance(values, torch.Tensor) else values, dtype)
