"""From a task to rows: the predictor is loaded once, then explained on sample after sample."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from counterprobe.arrays import Bools, Floats
from counterprobe.errors import InputError, RunError
from counterprobe.evidence.data.binning import Scaler, bin_sample
from counterprobe.evidence.data.samples import Sample
from counterprobe.evidence.data.transcript import read_transcript
from counterprobe.evidence.data.video import timelines, video_of
from counterprobe.evidence.functions import explain_game
from counterprobe.evidence.method.reliance import (
    additive_projection,
    label_score,
    mixtures,
    rounding_of,
    rows_of,
    swaps,
    unless_rounding,
)
from counterprobe.evidence.model.checkpoint import load_checkpoint
from counterprobe.evidence.model.game import (
    Batches,
    Features,
    Game,
    encodes_again,
    ignores_hidden_rows,
    output_shapes,
    respond_to_mixtures,
)
from counterprobe.evidence.model.predictor import (
    LOG_OF_ZERO,
    Caller,
    Predictor,
    device_of,
    load_predictor,
    seeded_torch,
    split_reference,
    with_fresh_weights,
)
from counterprobe.evidence.model.text_features import tokenizer_for
from counterprobe.evidence.model.vetting import is_half_precision, vet
from counterprobe.evidence.report.card import Card, card_stem
from counterprobe.evidence.report.markdown import card_files
from counterprobe.evidence.settings import Evidence
from counterprobe.evidence.tables import RELIANCE, SampleTables
from counterprobe.evidence.worker.rows import Rows, Tracks, add_bins, take_frames, trace_segments
from counterprobe.inputs.digests import object_digest
from counterprobe.inputs.user_code import describe_failure
from counterprobe.models.devices import is_out_of_memory, resolve_device
from counterprobe.report import shortened
from counterprobe.runs import Result, Skip
from counterprobe.stats import random_stream

_SATURATED = "A probability of exactly 0 has no logit. Return the values from before the softmax."
_TOO_LARGE = "Even one masked input does not fit in memory. Free some, or use a larger device."


@dataclass(frozen=True)
class Plan:
    """What a worker must know of the data, besides each sample."""

    study: Evidence
    first: Sample
    """The sample on which the predictor is vetted."""
    bins: int | None
    scalers: Mapping[str, Scaler]
    class_names: Sequence[str]
    labelled_classes: int
    videos: Path | None
    classes_sorted: bool = False
    means: Mapping[str, Floats] = field(default_factory=dict)
    """Each feature's mean as the predictor sees it. A built-in predictor needs none."""
    has_intensities: bool = False


@dataclass(frozen=True)
class Explain:
    """The task of explaining one sample."""

    index: int
    sample: Sample
    donors: Sequence[Sample] = ()
    """Those whose rows fill the hidden ones, under `fill="donor"`."""


@dataclass(frozen=True)
class Mix:
    """The task of mixing the modalities of a few samples, each from another cluster."""

    samples: Mapping[int, Sample]
    owners: Sequence[int]
    """The samples that get a result. The others only lend their modalities."""
    scored: str
    """The output that is held against the labels."""


class Worker:
    def __init__(self, plan: Plan) -> None:
        self._plan, self._study = plan, plan.study
        self._predictor, self._device = _open(self._study.predictor, self._study.device)
        name = "predictor" if callable(self._study.predictor) else self._study.predictor
        where = f"{name}, on the first sample ({plan.first.id})"
        try:
            self._caller = Caller(self._predictor, list(plan.first.streams))
            game = self.game(Explain(0, plan.first))
            vetted = vet(game)
            # With one modality there is one expert, and nothing to route.
            self._has_router = len(plan.first.streams) > 1 and game.router is not None
        except InputError as error:
            raise InputError(f"{where}: {error}") from error
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            raise RunError(f"{where}: {_TOO_LARGE}") from error
        self.outputs, self._shapes = vetted.outputs, output_shapes(game.full)
        self._warnings = _label_warnings(game.outputs, plan)
        self._class_names, self._labels_fit = self._classes(game)
        self.untrained_digest = "none"
        # Sums of counts fit half precision too, without having been rounded.
        counts = all(
            (rows % 1 == 0).all()
            for rows in self._features(bin_sample(plan.first, plan.bins)).values()
        )
        self.facts: dict[str, Any] = {
            "device": str(self._device),
            "outputs": game.outputs,
            "class_names": self._class_names,
            "has_router": self._has_router,
            "first_outputs": self.outputs,
            "weights": object_digest(vetted.weights),
            "half_precision": any(w.element_size() < 4 for w in vetted.weights)
            or (is_half_precision(self.outputs) and not counts),
            "gives_probabilities": self._caller.gives_probabilities,
            "obeys_visible": ignores_hidden_rows(self._predictor),
        }

    def __call__(self, task: Explain | Mix) -> Iterator[Result]:
        if isinstance(task, Mix):
            yield from self._mix(task)
            return
        # Outside the `try`: a faulty --untrained is bad input, not a bad sample.
        index, sample, untrained = task.index, task.sample, self.untrained
        try:
            result = self._describe(self.measure(task, untrained))
        except InputError as error:
            result = Result(index, skips=[Skip(index, "predictor_failed", sample.id, str(error))])
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            skip = Skip(index, "out_of_memory", sample.id, _TOO_LARGE)
            result = Result(index, skips=[skip], provisional=True)
        yield result

    def measure(self, task: Explain, untrained: Caller | None) -> Rows:
        """Every number behind the findings. The rest of a sample's work is its card."""
        study, index = self._study, task.index
        sample = task.sample if self._labels_fit else replace(task.sample, label=None)
        tracks = bin_sample(sample, self._plan.bins)
        fills = self._fills(tracks, task.donors)
        game = self._game(self._caller, tracks, fills)
        rng = random_stream(study.seed, "spans", index)
        found = explain_game(game, study.rank, study.window_widths, study.controls, rng)
        if output_shapes(game.full) != self._shapes or (self._has_router and game.router is None):
            raise InputError("The predictor returned other outputs than for the first sample.")
        rows = Rows(
            SampleTables(index, self._class_names), index, sample, tracks, game, found, study
        )
        rows.add_modalities()
        rows.add_local()
        if self._has_router:
            rows.add_router()
        held = game.explained_class if self._class_names else None
        rows.add_learnt(None if untrained is None else self._game(untrained, tracks, fills, held))
        return rows

    def game(self, task: Explain, caller: Caller | None = None) -> Game:
        tracks = bin_sample(task.sample, self._plan.bins)
        return self._game(caller or self._caller, tracks, self._fills(tracks, task.donors))

    def _mix(self, task: Mix) -> Iterator[Result]:
        tables = {index: SampleTables(index, stage=RELIANCE) for index in task.owners}
        skips: dict[int, list[Skip]] = {index: [] for index in task.owners}
        try:
            for n in self._add_donors(task, tables):
                skips[n] = [Skip(n, "saturated", task.samples[n].id, _SATURATED, "cross_modal")]
        except (InputError, RuntimeError, MemoryError) as error:
            if not isinstance(error, InputError) and not is_out_of_memory(error):
                raise
            for n in task.owners:
                skips[n] = [Skip(n, "donors_failed", task.samples[n].id, str(error), "donors")]
        for index, own in tables.items():
            yield Result(index, own.arrow(), skips[index])

    def _add_donors(self, task: Mix, tables: Mapping[int, SampleTables]) -> list[int]:
        """Returns the samples for which the nearest sum cannot be known."""
        tracks = {n: bin_sample(sample, self._plan.bins) for n, sample in task.samples.items()}
        study, members, names = self._study, list(tracks), list(self._plan.first.streams)
        inputs = [(self._features(own), _visible(own)) for own in tracks.values()]
        mixed = mixtures(len(members), len(names), random_stream(study.seed, "mixtures", *members))
        batches = Batches(inputs[0][0], study.engine, study.batch_size)
        response = respond_to_mixtures(self._caller, inputs, mixed, batches, self._device)
        classes = task.scored == "class"
        outputs = response["logits"] if classes else response["intensity"][:, None]
        rounding = rounding_of(outputs, half_precision=self.facts["half_precision"])
        # The floor under a probability's log would pass for an interaction.
        known = outputs.min(axis=1) > (LOG_OF_ZERO if self._caller.gives_probabilities else -np.inf)
        if classes:
            # A shift of all the logits, as log_softmax makes, is no interaction.
            outputs = outputs - outputs.mean(axis=1, keepdims=True)
        additive, unknown = additive_projection(outputs, mixed, known), []
        swapped = rows_of(swaps(len(members), len(names)), mixed)
        rows = swapped[:, 0].diagonal()
        # If any swap of a modality moves the output, its small moves are real too.
        every = unless_rounding(outputs[swapped], outputs[rows, None, None], rounding, (0, 2, 3))
        for index, row, lent in zip(members, rows, every, strict=True):
            if index not in tables:
                continue
            sample = task.samples[index]
            truth = sample.label if classes else sample.intensity
            assert truth is not None
            tables[index].add(
                "donors",
                modality=np.array(names)[:, None],
                donor=members,
                score=label_score(lent, truth),
                correct=lent.argmax(axis=-1) == truth if classes else None,
            )
            if len(names) > 1 and not (known[row] and known.mean() > 0.5):
                unknown.append(index)
            elif len(names) > 1:
                both = np.stack(
                    [outputs[row], unless_rounding(additive[row], outputs[row], rounding)]
                )
                scores = label_score(both, truth)
                right = both.argmax(axis=-1) == truth if classes else (None, None)
                columns = {"score": scores[0], "correct": right[0]}
                tables[index].add(
                    "additive", **columns, additive_score=scores[1], additive_correct=right[1]
                )
        return unknown

    def _describe(self, rows: Rows) -> Result:
        sample, tracks, tables = rows.sample, rows.tracks, rows.tables
        stem, video = card_stem(rows.index, sample.id), video_of(self._plan.videos, sample.id)
        transcript = read_transcript(
            sample, self._tokenizer if sample.token_ids is not None else None
        )
        lines, files = timelines(sample, tracks, video), {}
        add_bins(tables, tracks, lines)
        rows.add_words(transcript)
        rows.add_stretches(transcript, lines)
        for output, segments in rows.explanation.segments.items():
            traced = trace_segments(segments, tracks, lines, transcript)
            if self._study.frames and output == rows.game.outputs[0]:
                files = take_frames(traced, video, stem)
            for row in traced:
                tables.add("segments", output=output, **row)
        notes = [*filter(None, [transcript.note]), *dict.fromkeys(video.notes)]
        notes += [
            f"{stream.non_finite:,} non-finite values of {name} were treated as missing."
            for name, stream in sample.streams.items()
            if stream.non_finite
        ]
        notes += [
            f"There is only one row of {name}, so its map does not say when anything happened."
            for name, stream in sample.streams.items()
            if stream.observed.sum() == 1 and tracks[name].visible.sum() > 1
        ]
        rows = replace(rows, sample=replace(sample, transcript=transcript.text))
        rows.add_prediction(self._class_names, notes, f"cards/{stem}.md")
        made = tables.arrow()
        listed = {name: made[name].to_pylist() for name in Card.TABLES}
        card = Card.of(listed, self._study.value, {"encoded_again": encodes_again(self._predictor)})
        facts = self.facts | {"predictor_warnings": self._warnings}
        return Result(rows.index, made, rows.skips, files | card_files(card), facts)

    def _features(self, tracks: Tracks) -> dict[str, Floats]:
        features = {}
        for name, track in tracks.items():
            features[name] = self._plan.scalers.get(name, np.nan_to_num)(track.values)
            if self._study.fill != "zero" and name in self._plan.means:
                # Zero is no more neutral for a missing value than for a hidden one.
                missing = np.isnan(track.values) & track.visible[:, None]
                np.copyto(features[name], self._plan.means[name], where=missing)
        return features

    def _fills(self, tracks: Tracks, donors: Sequence[Sample]) -> list[Features]:
        """What hidden rows hold. A donor's rows are stretched over the sample's visible ones."""
        if self._study.fill == "zero" or ignores_hidden_rows(self._predictor):
            return []
        fills: list[Features] = []
        for donor in (bin_sample(sample, self._plan.bins) for sample in donors):
            fill = dict(self._plan.means)
            for name, values in self._features(donor).items():
                rows, own = values[donor[name].visible], tracks[name].visible
                if len(rows) and own.any():
                    progress = (np.cumsum(own) - 0.5).clip(0) / own.sum()
                    fill[name] = rows[(progress * len(rows)).astype(int)]
            fills.append(fill)
        return fills or [self._plan.means]

    def _game(
        self, caller: Caller, tracks: Tracks, fills: Sequence[Features], held: int | None = None
    ) -> Game:
        return Game(
            caller,
            self._features(tracks),
            _visible(tracks),
            value=self._study.value,
            engine=self._study.engine,
            device=self._device,
            batch_size=self._study.batch_size,
            explained_class=held,
            fills=fills,
        )

    def _classes(self, game: Game) -> tuple[list[str], bool]:
        """The names of the predictor's classes, and whether the data's labels are those classes."""
        count = game.full["logits"].shape[1] if "class" in game.outputs else 0
        names, labelled = list(self._plan.class_names), self._plan.labelled_classes
        if len(names) == count:
            if self._plan.classes_sorted:
                self._warnings.append(
                    f"The predictor's logits were taken to be {shortened(', '.join(names), 80)}, "
                    "in sorted order. If theirs is another, the class names and the metrics are "
                    "wrong. Give each label as its logit's number, from 0, or as a name with their "
                    "order under the key class_names."
                )
            return names, True
        if count and names and all(map(str.isdecimal, names)):
            raise InputError(
                f"The labels are {shortened(', '.join(names), 80)}, but the predictor has {count} "
                "classes. If they count from 0, name their column with --column class=NAME."
            )
        fit = not names and labelled <= count
        if count and labelled and not fit:
            self._warnings.append(
                f"The predictor has {count} classes and the data {len(names) or labelled}, so the "
                "class labels were not used."
            )
        return [str(number) for number in range(count)], fit

    @cached_property
    def untrained(self) -> Caller | None:
        """If nobody asked for it and it cannot be made, only its own check is lost."""
        study = self._study
        if study.untrained is not None:
            try:
                # Seeded, so that every worker and every resume builds the same fresh weights.
                with seeded_torch(study.seed, "untrained"):
                    given = _open(study.untrained, study.device)[0]
                self.untrained_digest = object_digest(given)
                return self._vetted_untrained(given)
            except InputError as error:
                raise InputError(f"--untrained: {error}") from error
        try:
            if (fresh := with_fresh_weights(self._predictor, study.seed)) is not None:
                return self._vetted_untrained(fresh)
            cause = "it is not a torch module with parameters"
        except Exception as error:
            cause = f"its untrained copy failed ({describe_failure(error)})"
        self._warnings.append(
            f"The predictor was not compared with fresh weights, because {cause}. Untrained "
            "networks pass the deletion tests too, so give one with --untrained."
        )
        return None

    def _vetted_untrained(self, predictor: Predictor) -> Caller:
        caller = Caller(predictor, list(self._plan.first.streams))
        outputs = vet(self.game(Explain(0, self._plan.first), caller)).outputs
        if outputs.shape != self.outputs.shape or (outputs == self.outputs).all():
            raise InputError(
                "It must return the same outputs as the predictor, with other values. Build the "
                "same model without loading its weights."
            )
        return caller

    @cached_property
    def _tokenizer(self) -> Any:
        return tokenizer_for(self._study.tokenizer)


def _open(source: Any, device: str) -> tuple[Predictor, torch.device]:
    """With `auto`, a user's predictor stays where its author put it."""
    borrowed = callable(source)
    if reference := split_reference(source):
        source = load_predictor(*reference)
    elif not borrowed:
        source = load_checkpoint(source).predictor.to(resolve_device(device))
    if device == "auto":
        return source, device_of(source)
    wanted = torch.empty(0, device=resolve_device(device)).device
    if isinstance(source, torch.nn.Module) and device_of(source) != wanted:
        # Moving a module changes it, and a loaded one must be left as it was found.
        source = (copy.deepcopy(source) if borrowed else source).to(wanted)
    return source, wanted


def _visible(tracks: Tracks) -> dict[str, Bools]:
    return {name: track.visible for name, track in tracks.items()}


def _label_warnings(outputs: Sequence[str], plan: Plan) -> list[str]:
    if "class" not in outputs and plan.labelled_classes and plan.first.intensity is None:
        return [
            "The predictor gives one number a sample, which was taken as an intensity, so the "
            "class labels were not used. Return a logit for each class; for a single logit z "
            "of two classes, return (-z / 2, z / 2). If the labels are amounts, name their "
            "column with --column intensity=NAME."
        ]
    if plan.has_intensities and not plan.labelled_classes and "intensity" not in outputs:
        return [
            "The labels were read as intensities, but the predictor gives only classes, so they "
            "were not used. Give each label as a class's name, or as a whole number from 0."
        ]
    return []
