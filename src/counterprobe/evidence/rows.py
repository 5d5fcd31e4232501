"""What the study measures on one sample, as rows of its tables."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
from scipy.special import softmax

from counterprobe.arrays import Floats
from counterprobe.errors import InputError
from counterprobe.evidence.coalitions import all_coalitions, coalition_name, shapley
from counterprobe.evidence.data.binning import Track
from counterprobe.evidence.data.samples import Sample
from counterprobe.evidence.explanation import Explanation
from counterprobe.evidence.faithfulness import MEASURES, Faithfulness, deletion_tests
from counterprobe.evidence.game import Game
from counterprobe.evidence.learnt import inside_spans, map_similarity, top_bin_inside
from counterprobe.evidence.routing import expert_names, exposure_shares, router_utility
from counterprobe.evidence.tables import CURVE, SampleTables, probability_columns
from counterprobe.evidence.windows import WIDTH_PAIRS, WIDTHS, occlude, scale_stability
from counterprobe.runs import Skip
from counterprobe.stats import random_stream

if TYPE_CHECKING:
    from counterprobe.evidence.study import Evidence


@dataclass(frozen=True)
class Rows:
    """The checks on the untrained predictor, known spans and the router use the first output."""

    tables: SampleTables
    index: int
    sample: Sample
    tracks: Mapping[str, Track]
    game: Game
    explanation: Explanation
    study: "Evidence"
    skips: list[Skip] = field(default_factory=list)

    def add_prediction(self, class_names: Sequence[str], notes: Sequence[str], card: str) -> None:
        sample, found = self.sample, self.explanation
        shares = found.shapley.shares[:, 0]
        columns = {
            "id": sample.id,
            "video": sample.video,
            "split": sample.split,
            "intensity": found.intensity,
            "true_intensity": sample.intensity,
            "dominant": found.shapley.players[shares.argmax()] if shares.any() else "",
        }
        if found.logits is not None:
            chances, predicted = softmax(found.logits), self.game.explained_class
            columns |= {"predicted": predicted, "predicted_name": class_names[predicted]}
            columns |= dict(zip(probability_columns(class_names), chances, strict=True))
            columns["confidence"] = chances[predicted]
            if sample.label is not None:
                columns |= {"label": sample.label, "label_name": class_names[sample.label]}
        texts = {"transcript": sample.transcript, "notes": "\n".join(notes), "card": card}
        self.tables.add("predictions", **columns, **texts)

    def add_modalities(self) -> None:
        found, response = self.explanation.shapley, self.game.coalitions
        names, outputs = np.array(found.players), np.array(self.game.outputs)[:, None]
        self.tables.add(
            "shapley",
            output=outputs,
            modality=names,
            value=found.values.T,
            share=found.shares.T,
            present=[name in self.game.cells.seen for name in found.players],
            residual=found.residual[:, None],
        )
        first, second = np.triu_indices(len(names), 1)
        pairs = {"first": names[first], "second": names[second]}
        self.tables.add(
            "interactions", output=outputs, value=found.interactions[first, second].T, **pairs
        )
        logits, label = response.get("logits"), self.sample.label
        self.tables.add(
            "coalitions",
            visible=[coalition_name(found.players, row) for row in all_coalitions(len(names))],
            predicted=None if logits is None else logits.argmax(axis=1),
            intensity=response.get("intensity"),
        )
        if logits is not None and label not in (None, predicted := self.game.explained_class):
            margin = shapley(lambda _: logits[:, predicted] - logits[:, label], found.players)
            blame = {"modality": names, "value": margin.values, "share": margin.shares}
            self.tables.add("errors", predicted=predicted, label=label, **blame)

    def add_local(self) -> None:
        cells = self.game.cells
        for column, output in enumerate(self.game.outputs):
            for name, seen in cells.seen.items():
                bins = seen - cells.slices[name].start
                deltas = self.explanation.local[name][:, bins, column].T
                place = {"output": output, "modality": name, "bin": bins[:, None]}
                self.tables.add("local", width=WIDTHS, delta=deltas, **place)
            self._add_tests("occlusion", output, self.explanation.faithfulness[output])
            alike, floor = scale_stability(self._deltas(column), cells, self._stream("noise")).T
            first, second = np.array(WIDTHS)[np.array(WIDTH_PAIRS)].T
            widths = {"first_width": first, "second_width": second}
            self.tables.add("stability", output=output, spearman=alike, floor=floor, **widths)

    def add_learnt(self, untrained: Game | None) -> None:
        maps = {"trained": self.game.orientation[0] * self._deltas(0).mean(axis=0)}
        if untrained is not None:
            try:
                maps["untrained"] = self._add_untrained(untrained)
            except InputError as error:
                place = self.sample.id
                self.skips.append(
                    Skip(self.index, "untrained_failed", place, str(error), "untrained")
                )
        cells = self.game.cells
        for name in cells.seen:
            if (inside := inside_spans(self.sample.streams[name], self.tracks[name])) is None:
                continue
            seen = np.flatnonzero(self.tracks[name].visible)
            for predictor, scores in maps.items():
                hit = top_bin_inside(scores[cells.slices[name]], seen, inside, self.study.rank)
                labels = {"modality": name, "predictor": predictor}
                self.tables.add("known_spans", hit=hit, chance=inside[seen].mean(), **labels)

    def add_router(self) -> None:
        if (weights := self.game.router) is None:
            return
        cells, names = self.game.cells, list(self.game.cells.slices)
        bins = np.arange(len(weights))
        # A user's router may weigh padding and absent modalities too, which expose nothing.
        utility = router_utility(weights) * cells.visible.reshape(len(names), -1)
        self.tables.add("router", modality=names, exposure=exposure_shares(utility))
        self.tables.add("utility", modality=np.array(names)[:, None], bin=bins, utility=utility)
        self.tables.add("experts", bin=bins[:, None], expert=expert_names(names), weight=weights)
        rng, support = self._stream("router"), self.game.support(0)
        tests = deletion_tests(
            support, cells, utility.ravel(), "absolute", self.study.controls, rng
        )
        self._add_tests("router", self.game.outputs[0], tests)

    def _add_untrained(self, untrained: Game) -> Floats:
        """Returns its map."""
        cells, rng = self.game.cells, self._stream("rotation")
        deltas = untrained.orientation[0] * occlude(untrained.drops, cells)[..., 0]
        # Width 1 only: wider windows are clipped at the edges, which makes any two maps alike.
        alike = map_similarity(self._deltas(0)[0], deltas[0], cells, self.study.controls, rng)
        self.tables.add("untrained", draw=np.arange(len(alike)), similarity=alike)
        return deltas.mean(axis=0)

    def _add_tests(self, method: str, output: str, tests: Faithfulness) -> None:
        columns = {measure: getattr(tests, measure) for measure in MEASURES}
        columns |= dict(zip(CURVE, tests.curve.T, strict=True))
        draws = np.arange(len(tests.curve))
        self.tables.add("faithfulness", method=method, output=output, draw=draws, **columns)

    def _deltas(self, column: int) -> Floats:
        return np.concatenate(list(self.explanation.local.values()), axis=1)[..., column]

    def _stream(self, purpose: str) -> np.random.Generator:
        return random_stream(self.study.seed, purpose, self.index)
