"""What is measured on each variant, and the table rows that one sample's measurements make."""

import json
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from itertools import combinations
from typing import Any

import numpy as np
import pyarrow as pa

from counterprobe.arrays import Bools, Floats
from counterprobe.grounding.data.questions import Question
from counterprobe.grounding.method.edits import Selection, Trial, Variant
from counterprobe.grounding.method.measures import (
    attention_scores,
    cosine_distance,
    relative_attention,
)
from counterprobe.grounding.method.sample import Layout
from counterprobe.grounding.tables import WINDOW, rows

Tables = dict[str, pa.Table]
CLEAN = Variant()


@dataclass
class Reading:
    """What an engine found in one pass. What was not asked for is `None`."""

    log_p: Floats = field(default_factory=lambda: np.zeros(0))
    """For each candidate answer, over all its tokens."""
    likeliest: Bools = field(default_factory=lambda: np.zeros(0, bool))
    """For each candidate, whether each of its tokens is the likeliest."""
    states: Any = None
    """The last prompt token's, as layers × width."""
    logits: Any = None
    attention: Any = None
    """The last prompt token's attention to the image: layers × heads × image tokens."""
    generated: tuple[int, ...] = ()
    token_log_p: Sequence[Floats] = ()
    """For each candidate, each of its tokens' own part of `log_p`."""
    answer_logits: Sequence[Floats] = ()
    """For each candidate, the logits that predict its tokens, as tokens × vocabulary."""
    head_effects: Any = None
    """Layers × heads: to first order, how a knockout in that one head would change the score."""

    @property
    def is_finite(self) -> bool:
        arrays = (self.log_p, self.states, self.logits, self.attention, self.head_effects)
        finite = all(np.isfinite(array).all() for array in arrays if array is not None)
        return finite and (self.states is None or bool(self.states.any(axis=-1).all()))


def score_rows(
    trials: Sequence[Trial], measure: Callable[[Variant], Mapping[str, Any]]
) -> Iterator[dict[str, Any]]:
    """A row for each variant of each trial, with the trial's labels and what `measure` gives."""
    seen: Counter[str] = Counter()
    for trial in trials:
        labels: dict[str, Any] = {key: trial.at.get(key) for key in WINDOW}
        others = {key: label for key, label in trial.at.items() if key not in ("path", *WINDOW)}
        labels["path"] = str(trial.at["path"]) if "path" in trial.at else None
        labels["at"] = json.dumps(others, sort_keys=True) if others else None
        column = repr(labels)
        labels |= {"trial": seen[column], "partner": trial.partner}
        seen[column] += 1
        variants = [
            ("target", None, trial.target),
            *(("control", draw, control) for draw, control in enumerate(trial.controls)),
            *((name, None, baseline) for name, baseline in trial.baselines.items()),
        ]
        for name, draw, variant in variants:
            which = {"variant": name, "draw": draw, "edited": bool(variant.edits)}
            yield labels | which | dict(measure(variant))


def state_rows(
    question: Question,
    probe: str,
    trial: Trial,
    states: Mapping[Variant, Any],
    first_token: Mapping[Variant, float],
) -> Tables:
    """How far the last token's state moves in each layer, and the score of the next token."""
    clean, target = states[CLEAN], states[trial.target]
    controls = np.stack([states[control] for control in trial.controls])
    chosen = [control.selection for control in trial.controls]
    from_clean, from_target = cosine_distance(clean, controls), cosine_distance(target, controls)
    count, layers = from_clean.shape
    return {
        "divergence": rows(
            question.sample,
            (layers,),
            image=question.image,
            label=question.label,
            probe=probe,
            layer=np.arange(1, layers + 1),
            controls=count,
            clean_vs_target=cosine_distance(clean, target),
            clean_vs_control=from_clean.mean(axis=0),
            target_vs_control=from_target.mean(axis=0),
            control_vs_control=_between_controls(chosen, controls),
            **_extent(trial),
        ),
        "controls": rows(
            question.sample,
            (count, layers),
            probe=probe,
            control=np.arange(count)[:, None],
            layer=np.arange(1, layers + 1),
            clean_vs_control=from_clean,
            target_vs_control=from_target,
            content=pa.array([c.content for c in chosen for _ in range(layers)], pa.bool_()),
            side=pa.array([c.side for c in chosen for _ in range(layers)], pa.string()),
        ),
        "answers": rows(
            question.sample,
            (1,),
            probe=probe,
            clean=first_token[CLEAN],
            target=first_token[trial.target],
            control=np.mean([first_token[control] for control in trial.controls]),
        ),
    }


def _extent(trial: Trial) -> dict[str, Any]:
    return {"tokens": len(trial.target.selection), "shifted": trial.target.selection.shifted}


def _between_controls(chosen: Sequence[Selection], states: Any) -> Floats:
    sets = [set(tokens) for tokens in chosen]
    pairs = [(a, b) for a, b in combinations(range(len(sets)), 2) if sets[a].isdisjoint(sets[b])]
    if not pairs:
        return np.full(states.shape[1], np.nan)
    by_layer = states.astype(float).swapaxes(0, 1)
    by_layer /= np.linalg.norm(by_layer, axis=-1, keepdims=True)
    # One product per layer instead of a difference per pair. Centring keeps the small digits.
    by_layer -= by_layer.mean(axis=1, keepdims=True)
    products = by_layer @ by_layer.swapaxes(1, 2)
    a, b = np.transpose(pairs)
    halved_chords = (products[:, a, a] + products[:, b, b]) / 2 - products[:, a, b]
    return np.maximum(halved_chords, 0).mean(axis=1)


@dataclass(frozen=True)
class AttentionMaps:
    """Each variant's attention and the reference prompt's, as layers × heads × cells."""

    own: Mapping[Variant, Floats]
    reference: Floats
    cells_of: Callable[[Selection], Sequence[int]]
    layers: Sequence[int]
    """Those that have attention, numbered from 1."""

    def relative(self, variant: Variant, *, per_head: bool = False) -> Floats:
        maps = self.own[variant], self.reference
        return relative_attention(*(maps if per_head else (m.mean(axis=1) for m in maps)))

    def for_preview(self) -> Floats:
        """The clean maps by layer number, with an even one for any layer that has no attention."""
        own = self.relative(CLEAN)
        maps = np.full((self.layers[-1], own.shape[1]), 1 / own.shape[1])
        maps[np.array(self.layers) - 1] = own
        return maps

    def scores(self, variant: Variant, *, per_head: bool = False) -> dict[str, Floats]:
        cells = self.cells_of(variant.selection)
        return asdict(attention_scores(self.relative(variant, per_head=per_head), cells))

    def rows(self, question: Question, probe: str, trial: Trial, *, per_head: bool) -> Tables:
        summary, controls = self._summary(trial, per_head=False)
        count, layer = len(trial.controls), np.array(self.layers)
        names = {"image": question.image, "label": question.label, "layer": layer}
        each = {"control": np.arange(count)[:, None], "layer": layer, **controls}
        tables = {
            probe: rows(
                question.sample, layer.shape, **names, controls=count, **summary, **_extent(trial)
            ),
            f"{probe}_controls": rows(question.sample, (count, len(layer)), **each),
        }
        if per_head:
            summary, controls = self._summary(trial, per_head=True)
            effect = summary["ratio"] / np.exp(np.log(controls["ratio"]).mean(axis=0))
            layers, heads = np.indices(effect.shape)
            where = {"layer": layer[layers], "head": heads}
            tables[f"{probe}_heads"] = rows(
                question.sample, effect.shape, **where, **summary, effect=effect
            )
        return tables

    def _summary(self, trial: Trial, *, per_head: bool) -> tuple[dict[str, Floats], ...]:
        """Each score for the target with the controls' mean, and for the controls one by one."""
        target, *others = (
            self.scores(variant, per_head=per_head) for variant in (trial.target, *trial.controls)
        )
        controls = {name: np.stack([other[name] for other in others]) for name in target}
        means = {f"control_{name}": values.mean(axis=0) for name, values in controls.items()}
        return target | means, controls


def cells_of(tokens: Selection, layout: Layout) -> Sequence[int]:
    """The cells that these tokens show or, with no grid, their numbers among the image's tokens."""
    if tokens.cells:
        return tokens.cells
    chosen = np.isin(layout.image_tokens, tokens)
    return np.flatnonzero(layout.by_cell(chosen) if layout.grid else chosen).tolist()


def control_cell_rows(sample: int, probe: str, trials: Sequence[Trial]) -> Tables:
    """How many of the control regions' cells lie on other annotated objects."""
    regions = {c.selection.cells: c.selection.on_objects for t in trials for c in t.controls}
    known = {cells: count for cells, count in regions.items() if count is not None}
    counts = {"cells": sum(map(len, known)), "on_objects": sum(known.values())}
    return {"control_cells": rows(sample, (1,), probe=probe, **counts)} if known else {}
