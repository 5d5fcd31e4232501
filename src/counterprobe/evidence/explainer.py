"""One process's share of a study: the predictor loaded once, then sample after sample."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from counterprobe.arrays import Floats
from counterprobe.errors import InputError, RunError
from counterprobe.evidence.cards.card import Card, card_stem
from counterprobe.evidence.cards.markdown import card_files
from counterprobe.evidence.data.binning import Track, bin_sample
from counterprobe.evidence.data.samples import Sample
from counterprobe.evidence.data.scaling import Scaler
from counterprobe.evidence.explanation import explain_game
from counterprobe.evidence.game import Game
from counterprobe.evidence.predictors.checkpoint import load_checkpoint
from counterprobe.evidence.predictors.fresh import with_fresh_weights
from counterprobe.evidence.predictors.interface import Predictor, describe_failure, device_of
from counterprobe.evidence.predictors.user_code import load_predictor, split_reference
from counterprobe.evidence.predictors.vetting import same_predictor, vet
from counterprobe.evidence.rows import Rows
from counterprobe.evidence.tables import SampleTables
from counterprobe.evidence.timeline import timelines
from counterprobe.evidence.tracing import add_bins, take_frames, trace_segments
from counterprobe.evidence.video import Video
from counterprobe.evidence.words import read_transcript, tokenizer_for
from counterprobe.models.devices import is_out_of_memory, resolve_device
from counterprobe.report import shortened
from counterprobe.runs import Result, Skip
from counterprobe.stats import random_stream

if TYPE_CHECKING:
    from counterprobe.evidence.study import Evidence

_TOO_LARGE = "Even one masked input does not fit in memory. Free some, or use a larger device."


@dataclass(frozen=True)
class Plan:
    """What a worker must know of the data, besides each sample."""

    study: "Evidence"
    first: Sample
    """The sample on which the predictor is vetted."""
    bins: int | None
    scalers: Mapping[str, Scaler]
    class_names: Sequence[str]
    labelled_classes: int
    videos: Path | None
    classes_sorted: bool = False
    earlier_outputs: Sequence[Sequence[float]] | None = None
    """What the predictor gave for `first` before the run was interrupted."""


class Explainer:
    def __init__(self, plan: Plan) -> None:
        self._plan, self._study = plan, plan.study
        self._predictor, self._device = _open(self._study.predictor, self._study.device)
        name = "predictor" if callable(self._study.predictor) else self._study.predictor
        place = f"{name}, on the first sample ({plan.first.id})"
        try:
            game = self._game(self._predictor, bin_sample(plan.first, plan.bins))
            self.outputs = vet(game)
            self._has_router = game.router is not None
        except InputError as error:
            raise InputError(f"{place}: {error}") from error
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            raise RunError(f"{place}: {_TOO_LARGE}") from error
        earlier = plan.earlier_outputs
        if earlier is not None and not same_predictor(self.outputs, np.array(earlier)):
            raise InputError(
                "The predictor's outputs have changed since this run began, so its samples would "
                "not be comparable. Restore its weights, or choose another --out."
            )
        self._warnings: list[str] = []
        self._class_names, self._labels_fit = self._classes(game)
        self._facts = {
            "device": str(self._device),
            "outputs": game.outputs,
            "class_names": self._class_names,
            "has_router": self._has_router,
            "first_outputs": self.outputs,
        }

    def __call__(self, task: tuple[int, Sample]) -> Iterator[Result]:
        index, sample = task
        # Outside the `try`: a faulty --untrained is bad input, not a bad sample.
        untrained = self.untrained
        try:
            rows = self.measure(index, sample, untrained)
        except InputError as error:
            yield Result(index, skips=[Skip(index, "predictor_failed", sample.id, str(error))])
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            skip = Skip(index, "out_of_memory", sample.id, _TOO_LARGE)
            yield Result(index, skips=[skip], provisional=True)
        else:
            yield self._describe(rows)

    def measure(self, index: int, sample: Sample, untrained: Predictor | None) -> Rows:
        """Every number behind the findings. The rest of a sample's work is its card."""
        study = self._study
        if not self._labels_fit:
            sample = replace(sample, label=None)
        tracks = bin_sample(sample, self._plan.bins)
        game = self._game(self._predictor, tracks)
        count = np.column_stack(list(game.full.values())).shape[1]
        if count != self.outputs.shape[1] or (game.router is not None) != self._has_router:
            raise InputError("The predictor returned other outputs than for the first sample.")
        rng = random_stream(study.seed, "spans", index)
        found = explain_game(game, study.rank, study.controls, rng)
        tables = SampleTables(index, self._class_names)
        rows = Rows(tables, index, sample, tracks, game, found, study)
        rows.add_modalities()
        rows.add_local()
        rows.add_router()
        held = game.explained_class if self._class_names else None
        rows.add_learnt(None if untrained is None else self._game(untrained, tracks, held))
        return rows

    def _describe(self, rows: Rows) -> Result:
        sample, tracks, tables = rows.sample, rows.tracks, rows.tables
        stem, video = card_stem(rows.index, sample.id), Video.of(self._plan.videos, sample.id)
        transcript = read_transcript(
            sample, self._tokenizer if sample.token_ids is not None else None
        )
        lines, files = timelines(sample, tracks, video), {}
        add_bins(tables, tracks, lines)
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
        card = Card.of({name: made[name].to_pylist() for name in Card.TABLES}, self._study.value)
        facts = self._facts | {"predictor_warnings": self._warnings}
        return Result(rows.index, made, rows.skips, files | card_files(card), facts)

    def _game(
        self, predictor: Predictor, tracks: Mapping[str, Track], held: int | None = None
    ) -> Game:
        features: dict[str, Floats] = {
            name: self._plan.scalers.get(name, np.nan_to_num)(track.values)
            for name, track in tracks.items()
        }
        return Game(
            predictor,
            features,
            {name: track.visible for name, track in tracks.items()},
            value=self._study.value,
            engine=self._study.engine,
            device=self._device,
            batch_size=self._study.batch_size,
            explained_class=held,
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
                    "wrong. State it under the key class_names."
                )
            return names, True
        fit = not names and labelled <= count
        if count and labelled and not fit:
            self._warnings.append(
                f"The predictor has {count} classes and the data {len(names) or labelled}, so the "
                "class labels were not used."
            )
        return [str(number) for number in range(count)], fit

    @cached_property
    def untrained(self) -> Predictor | None:
        """A twin that nobody asked for, and that cannot be made, costs only its own check."""
        study = self._study
        if study.untrained is not None:
            try:
                return self._vetted_twin(_open(study.untrained, study.device)[0])
            except InputError as error:
                raise InputError(f"--untrained: {error}") from error
        try:
            if (twin := with_fresh_weights(self._predictor, study.seed)) is not None:
                return self._vetted_twin(twin)
            cause = "it is not a torch module with parameters"
        except Exception as error:
            cause = f"its untrained twin failed ({describe_failure(error)})"
        self._warnings.append(
            f"The predictor was not compared with fresh weights, because {cause}. Untrained "
            "networks pass the deletion tests too, so give one with --untrained."
        )
        return None

    def _vetted_twin(self, twin: Predictor) -> Predictor:
        outputs = vet(self._game(twin, bin_sample(self._plan.first, self._plan.bins)))
        if outputs.shape != self.outputs.shape or (outputs == self.outputs).all():
            raise InputError(
                "It must return the same outputs as the predictor, with other values. Build the "
                "same model without loading its weights."
            )
        return twin

    @cached_property
    def _tokenizer(self) -> Any:
        return tokenizer_for(self._study.tokenizer)


def _open(source: Any, device: str) -> tuple[Predictor, torch.device]:
    """With `auto`, a user's predictor stays where its author put it."""
    if reference := split_reference(source):
        source = load_predictor(*reference)
    elif not callable(source):
        source = load_checkpoint(source).predictor.to(resolve_device(device))
    if device == "auto":
        return source, device_of(source)
    place = resolve_device(device)
    return source.to(place) if isinstance(source, torch.nn.Module) else source, place
