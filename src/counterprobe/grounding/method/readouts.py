"""What is measured on each variant, and the table rows that one sample's measurements make."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence, Set
from dataclasses import asdict, dataclass, field, replace
from itertools import combinations
from typing import Any, ClassVar, Literal

import numpy as np
import pyarrow as pa
from scipy.special import log_softmax

from counterprobe.arrays import Floats, as_floats
from counterprobe.grounding.data.question import Question
from counterprobe.grounding.method.answers import Expected, reworded
from counterprobe.grounding.method.edits import CLEAN, Bias, Selection, Trial, Variant
from counterprobe.grounding.method.letters import by_letter
from counterprobe.grounding.method.measures import (
    attention_scores,
    cosine_distance,
    relative_attention,
)
from counterprobe.grounding.method.runner import Layout, Reading, Signal
from counterprobe.grounding.method.trial_rows import Row, extent, labelled, roles
from counterprobe.grounding.tables import (
    ANSWER_SCORES,
    ATTENTION_SCORES,
    CHOICE_SCORES,
    DISTANCES,
    READOUT_SCORES,
    Tables,
    rows,
)

_LONGEST_UNMATCHED = 500

OwnFunction = Callable[[Any, Any], Any]
"""Of the last token's logits and its states by layer."""


@dataclass
class Kept:
    """What the readouts keep of one sample's readings, of which there may be thousands."""

    question: Question
    layout: Layout | None
    attention_layers: Sequence[int]
    per_head: bool
    curves: Set[Variant]
    """The variants of trials with no labels, whose layers get tables of their own."""
    values: dict["Readout", dict[Variant, Any]] = field(default_factory=lambda: defaultdict(dict))
    reference: Floats | None = None
    """The attention under a request to describe the image, as layers × heads × cells."""

    def on_cells(self, reading: Reading) -> Floats:
        attention = reading.attention.astype(float)
        return self.layout.by_cell(attention) if self.layout and self.layout.grid else attention


@dataclass(frozen=True)
class Readout:
    """A measure of each variant. This one is a user's function; the built-in ones extend it."""

    name: str
    function: OwnFunction | None = field(default=None, hash=False)

    signals: ClassVar[frozenset[Signal]] = frozenset({"logits", "states"})
    watches: ClassVar[bool] = False
    """Whether it measures the image tokens that each variant names, against a reference prompt."""
    has_curve: ClassVar[bool] = False
    """Whether a trial with no labels goes to tables of its own, as a curve over the layers."""
    scale: ClassVar[Literal["linear", "log"]] = "linear"
    unit: ClassVar[str] = ""
    margin: ClassVar[float | None] = None
    """An effect within this is negligible. On the log scale, 0.1 is a factor of 1.1."""
    table: ClassVar[str] = "readout_scores"
    schema: ClassVar[pa.Schema] = READOUT_SCORES
    largest: ClassVar[float] = 1.0
    """With a margin, the effect that a rare image is taken to reach. For a ratio, its log."""
    rounds: ClassVar[bool] = False
    """Whether it has a noise floor that depends on the model's precision."""
    effects_table: ClassVar[str] = "readout_effects"
    curve_tables: ClassVar[tuple[str, ...]] = ()
    """The targets' and the controls'. `{probe}` stands for the probe's name."""
    measures: ClassVar[tuple[str, ...]] = ()
    """The columns of the first. The target's own value leads."""
    control_measure: ClassVar[str] = ""
    claim: ClassVar[str] = "{target} lowers {name} {how} than {control}"
    unedited_claim: ClassVar[str] = "{target} raises {name} {how} than {control}"
    """A finding's words, for a target with and without an edit. `how` is such as `more`."""
    subject: ClassVar[str] = ""
    """What an effect is on, in place of the name."""
    aspect: ClassVar[str] = "{name}"
    """What a finding's heading adds to its probe's."""
    method: ClassVar[str] = ""
    caveat: ClassVar[str] = ""

    def keep(self, kept: Kept, variant: Variant, reading: Reading, clean: Reading) -> Any:
        """What its rows will need of this reading."""
        assert self.function is not None
        values = as_floats(self.function(reading.logits.copy(), reading.states.copy()), self.name)
        if values.shape not in ((), (len(reading.states),)) or not np.isfinite(values).all():
            raise ValueError("it must give a finite number, or one per layer")
        return values

    def measure(self, kept: Kept, variant: Variant) -> list[Row]:
        """The variant's `score`, once or for each `layer`."""
        values = kept.values[self][variant]
        return _by_layer(values) if values.ndim else [{"score": float(values)}]

    def curve(self, kept: Kept, probe: str, trial: Trial) -> Tables:
        raise NotImplementedError

    def tables(
        self, kept: Kept, probe: str, trials: Sequence[Trial], notes: Callable[[Variant], Row]
    ) -> Iterator[Tables]:
        """One sample's rows. `notes` adds to those of a variant, such as its donor."""
        scores, places = self._first_rows(kept), []
        for labels, trial in labelled(trials):
            if self.has_curve and not trial.at:
                yield self.curve(kept, probe, trial)
            else:
                for which, variant in roles(trial.target, trial.controls, trial.baselines):
                    own = labels | which | notes(variant)
                    scores += [own | row for row in self.measure(kept, variant)]
            if trial.places is not None:
                for which, variant in roles(trial.target, trial.places, {}):
                    measured = self.measure(kept, variant)
                    if which["draw"] is not None:
                        measured = self._at_place(kept, variant, measured)
                    places += [labels | which | row for row in measured]
        whose = {"sample": kept.question.sample, "probe": probe, "readout": self.name}
        for name, found, schema in (
            (self.table, scores, self.schema),
            ("place_scores", places, READOUT_SCORES),
        ):
            if found:
                yield {name: pa.Table.from_pylist([row | whose for row in found], schema)}

    def _first_rows(self, kept: Kept) -> list[Row]:
        return []

    def _at_place(self, kept: Kept, place: Variant, own: list[Row]) -> list[Row]:
        """Only what the edit does counts, and not what the moving of words did before it."""
        if self.scale == "log" or not place.rewording or own[0]["score"] is None:
            return own
        before, clean = (self.measure(kept, v) for v in (Variant(place.rewording), CLEAN))
        return [
            {"layer": a.get("layer"), "score": a["score"] - b["score"] + c["score"]}
            for a, b, c in zip(own, before, clean, strict=True)
        ]


class Answer(Readout):
    """The expected answer's score, and whether the model gives it."""

    signals = frozenset({"answer"})
    # At even odds, 0.2 nats is five points, and 4 nats settles the answer.
    unit, margin, largest = "nats", 0.2, 4.0
    effects_table, subject, aspect = "answer_effects", "the expected answer", ""
    claim = "{target} hurts the expected answer {how} than {control}"
    unedited_claim = (
        "the model is {how} sure of the expected answer with {target} than with {control}"
    )
    method = (
        "The answer's score is in nats, and higher is better for the expected answer. {scores} An "
        "effect on the answer is a mean difference of scores, over questions."
    )
    table, schema = "answer_scores", ANSWER_SCORES

    def keep(self, kept: Kept, variant: Variant, reading: Reading, clean: Reading) -> Row:
        edit = variant.rewording
        expected = Expected.of(reworded(kept.question, edit) if edit else kept.question)
        names = expected.named(len(reading.log_p), reading.right)
        for bias in (dict(edit.nats) for edit in variant.edits if isinstance(edit, Bias) and names):
            reading = replace(reading, log_p=reading.log_p + [bias.get(a, 0) for a in names])
        letters = by_letter(expected, reading, kept.question.choices) if expected.answer else []
        return self._judged(expected, reading, clean) | {"letters": letters}

    def _judged(self, expected: Expected, reading: Reading, clean: Reading) -> Row:
        score = None
        if len(reading.log_p):
            score, correct = expected.score(reading.log_p, reading.likeliest, reading.right)
            if not reading.only_bounds:
                return {"score": score, "correct": correct}
        if reading.logits is not None and not expected.answer:
            own = clean.logits.argmax()
            score = float(log_softmax(reading.logits.astype(float))[own])
            return {"score": score, "correct": bool(reading.logits.argmax() == own)}
        right = expected.judge(reading.text) if expected.answer else reading.text == clean.text
        unmatched = reading.text[-_LONGEST_UNMATCHED:] if right is None else None
        return {"score": score, "correct": bool(right), "unmatched": unmatched}

    def measure(self, kept: Kept, variant: Variant) -> list[Row]:
        return [kept.values[self][variant]]

    def tables(
        self, kept: Kept, probe: str, trials: Sequence[Trial], notes: Callable[[Variant], Row]
    ) -> Iterator[Tables]:
        """Where the choices change, each letter gets a row. `no_image_1` and so on get no other."""
        letters = [
            {"sample": kept.question.sample, "probe": probe} | labels | which | row
            for labels, t in labelled(trials)
            if "no_image" in t.baselines or any(v.rewording for v in t.controls)
            for which, variant in roles(t.target, t.controls, t.baselines)
            for row in kept.values[self][variant]["letters"]
        ]
        if letters:
            yield {"choice_scores": pa.Table.from_pylist(letters, CHOICE_SCORES)}
        scored = (
            {name: v for name, v in t.baselines.items() if not name.startswith("no_image_")}
            for t in trials
        )
        trials = [replace(t, baselines=own) for t, own in zip(trials, scored, strict=True)]
        yield from super().tables(kept, probe, trials, notes)

    def _first_rows(self, kept: Kept) -> list[Row]:
        return [{"variant": "clean", "edited": False} | kept.values[self][CLEAN]]


class Accuracy(Answer):
    """The answer, judged only by whether it is right. Its margin is the run's own."""

    unit, largest, method = "points", 1.0, ""
    effects_table, subject, aspect = "accuracy_effects", "right answers", "right answers"
    claim = "{target} hurts the accuracy {how} than {control}"
    unedited_claim = "the model is right {how} often with {target} than with {control}"


class State(Readout):
    """How far the last token's state moves from the clean pass's, in each layer."""

    signals = frozenset({"states"})
    has_curve = True
    scale, unit, margin = "log", "×", 0.1
    rounds, aspect = True, "the hidden state"
    curve_tables = "divergence", "controls"
    measures, control_measure = DISTANCES, "clean_vs_control"
    claim = unedited_claim = "{target} moves the model's state {how} than {control}"
    method = (
        "The state is the last prompt token's hidden state after each decoder layer, and distance "
        "is 1 − cosine, raised to at least {floor:g}."
    )
    caveat = "A state that moves need not change the answer."

    def keep(self, kept: Kept, variant: Variant, reading: Reading, clean: Reading) -> Any:
        whole = reading.states.copy() if variant in kept.curves else None
        return cosine_distance(clean.states, reading.states), whole

    def measure(self, kept: Kept, variant: Variant) -> list[Row]:
        return _by_layer(kept.values[self][variant][0])

    def curve(self, kept: Kept, probe: str, trial: Trial) -> Tables:
        question, (to_target, target) = kept.question, kept.values[self][trial.target]
        found = (kept.values[self][control] for control in trial.controls)
        from_clean, controls = map(np.stack, zip(*found, strict=True))
        chosen = [control.selection for control in trial.controls]
        from_target = cosine_distance(target, controls)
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
                clean_vs_target=to_target,
                clean_vs_control=from_clean.mean(axis=0),
                target_vs_control=from_target.mean(axis=0),
                control_vs_control=_between_controls(chosen, controls),
                **extent(trial),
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
        }


class Attention(Readout):
    """The share of the last token's attention that falls on the variant's image tokens."""

    signals = frozenset({"attention"})
    watches = has_curve = True
    scale, unit, margin = "log", "×", 0.1
    curve_tables, aspect = ("{probe}", "{probe}_controls"), ""
    measures, control_measure = ATTENTION_SCORES, "ratio"
    claim = unedited_claim = "the question draws attention to {target} {how} than to {control}"
    method = (
        "The attention map is the last prompt token's attention to the image, averaged over heads "
        "and divided cell by cell by the map for a request to describe the image. The ratio is a "
        "region's share of that map over its share of the cells."
    )

    def keep(self, kept: Kept, variant: Variant, reading: Reading, clean: Reading) -> Floats:
        return kept.on_cells(reading)

    def measure(self, kept: Kept, variant: Variant) -> list[Row]:
        return _by_layer(self._scores(kept, variant)["ratio"], kept.attention_layers)

    def curve(self, kept: Kept, probe: str, trial: Trial) -> Tables:
        summary, controls = self._summary(kept, trial, per_head=False)
        question, count, layer = kept.question, len(trial.controls), np.array(kept.attention_layers)
        names = {"image": question.image, "label": question.label, "layer": layer}
        each = {"control": np.arange(count)[:, None], "layer": layer, **controls}
        tables = {
            probe: rows(
                question.sample, layer.shape, **names, controls=count, **summary, **extent(trial)
            ),
            f"{probe}_controls": rows(question.sample, (count, len(layer)), **each),
        }
        if kept.per_head:
            summary, controls = self._summary(kept, trial, per_head=True)
            effect = summary["ratio"] / np.exp(np.log(controls["ratio"]).mean(axis=0))
            layers, heads = np.indices(effect.shape)
            where = {"layer": layer[layers], "head": heads}
            tables[f"{probe}_heads"] = rows(
                question.sample, effect.shape, **where, **summary, effect=effect
            )
        return tables

    def for_preview(self, kept: Kept) -> Floats | None:
        """The clean maps by layer number, with an even one for any layer that has no attention."""
        if kept.reference is None:
            return None
        own = self._relative(kept, CLEAN, per_head=False)
        maps = np.full((kept.attention_layers[-1], own.shape[1]), 1 / own.shape[1])
        maps[np.array(kept.attention_layers) - 1] = own
        return maps

    def _relative(self, kept: Kept, variant: Variant, *, per_head: bool) -> Floats:
        maps: Any = kept.values[self][variant], kept.reference
        return relative_attention(*(maps if per_head else (m.mean(axis=1) for m in maps)))

    def _scores(self, kept: Kept, variant: Variant, *, per_head: bool = False) -> dict[str, Floats]:
        assert kept.layout is not None
        cells = cells_of(variant.selection, kept.layout)
        return asdict(attention_scores(self._relative(kept, variant, per_head=per_head), cells))

    def _summary(
        self, kept: Kept, trial: Trial, *, per_head: bool
    ) -> tuple[dict[str, Floats], ...]:
        """Each score for the target with the controls' mean, and for the controls one by one."""
        target, *others = (
            self._scores(kept, v, per_head=per_head) for v in (trial.target, *trial.controls)
        )
        controls = {name: np.stack([other[name] for other in others]) for name in target}
        means = {f"control_{name}": values.mean(axis=0) for name, values in controls.items()}
        return target | means, controls


ACCURACY = Accuracy("accuracy")
ANSWER, STATE, ATTENTION = Answer("answer"), State("state"), Attention("attention")
READOUTS = {readout.name: readout for readout in (STATE, ANSWER, ACCURACY, ATTENTION)}


def readout_named(name: str) -> Readout:
    """For a stored run, which knows a user's function by its name alone."""
    return READOUTS.get(name) or Readout(name)


def readout_of(given: str | OwnFunction) -> Readout:
    if isinstance(given, str):
        return READOUTS[given]
    name = re.sub(r"\W", "", getattr(given, "__name__", type(given).__name__), flags=re.ASCII)
    return Readout(f"own_{name}" if name in READOUTS else name, given)


def _by_layer(values: Floats, layers: Sequence[int] = ()) -> list[Row]:
    numbered = zip(layers or range(1, len(values) + 1), values.tolist(), strict=True)
    return [{"layer": layer, "score": value} for layer, value in numbered]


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


def cells_of(tokens: Selection, layout: Layout) -> Sequence[int]:
    """The cells that these tokens show or, with no grid, their numbers among the image's tokens."""
    if tokens.cells:
        return tokens.cells
    chosen = np.isin(layout.image_tokens, tokens)
    return np.flatnonzero(layout.by_cell(chosen) if layout.grid else chosen).tolist()
