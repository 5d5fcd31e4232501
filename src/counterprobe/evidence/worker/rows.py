"""One explained sample as rows of the tables."""

from collections.abc import Sequence
from itertools import combinations

import numpy as np

from counterprobe.arrays import Floats
from counterprobe.errors import InputError
from counterprobe.evidence.data.binning import bin_sample
from counterprobe.evidence.data.samples import Sample
from counterprobe.evidence.functions import explain_game
from counterprobe.evidence.method.coalitions import all_coalitions, coalition_name, shapley
from counterprobe.evidence.method.faithfulness import Faithfulness, deletion_tests
from counterprobe.evidence.method.learnt import inside_spans, map_similarity, top_bins
from counterprobe.evidence.method.occlusion import occlude, scale_stability
from counterprobe.evidence.method.routing import expert_names, exposure_shares, router_utility
from counterprobe.evidence.model.game import Game
from counterprobe.evidence.settings import Evidence
from counterprobe.evidence.tables import CURVE, MEASURES, SampleTables, explanation_columns
from counterprobe.runs import Skip
from counterprobe.stats import random_stream


class Rows:
    """The checks on the untrained predictor, known spans and the router use the first output."""

    def __init__(
        self, index: int, sample: Sample, game: Game, study: Evidence, class_names: Sequence[str]
    ) -> None:
        self.index, self.sample, self.game, self.study = index, sample, game, study
        self.class_names, self.tracks = class_names, bin_sample(sample, study.bins)
        self.tables = SampleTables(index, explanation_columns(class_names))
        self.skips: list[Skip] = []
        self.explanation = explain_game(
            game, study.rank, study.window_widths, study.controls, self._stream("spans")
        )
        # Widths × cells × outputs.
        self._deltas = np.concatenate(list(self.explanation.local.values()), axis=1)

    def add_modalities(self) -> None:
        found, response, add = self.explanation.shapley, self.game.coalitions, self.tables.add
        names, outputs = np.array(found.players), np.array(self.game.outputs)[:, None]
        add(
            "shapley",
            output=outputs,
            modality=names,
            value=found.values.T,
            share=found.shares.T,
            present=[name in self.game.cells.seen for name in found.players],
            residual=found.residual[:, None],
        )
        first, second = np.triu_indices(len(names), 1)
        values = found.interactions[first, second].T
        add("interactions", output=outputs, first=names[first], second=names[second], value=values)
        logits, label = response.get("logits"), self.sample.label
        add(
            "coalitions",
            visible=[coalition_name(found.players, row) for row in all_coalitions(len(names))],
            predicted=None if logits is None else logits.argmax(axis=1),
            intensity=response.get("intensity"),
        )
        if logits is not None and label not in (None, predicted := self.game.explained_class):
            margin = shapley(lambda _: logits[:, predicted] - logits[:, label], found.players)
            blame = {"modality": names, "value": margin.values, "share": margin.shares}
            add("errors", predicted=predicted, label=label, **blame)

    def add_local(self) -> None:
        cells, widths = self.game.cells, self.study.window_widths
        for column, output in enumerate(self.game.outputs):
            deltas = self._deltas[..., column]
            for name, seen in cells.seen.items():
                bins = seen[:, None] - cells.slices[name].start
                where = {"output": output, "modality": name, "bin": bins, "width": widths}
                self.tables.add("local", **where, delta=deltas[:, seen].T)
            self._add_tests("occlusion", output, self.explanation.faithfulness[output])
            if len(widths) > 1:
                alike, floor = scale_stability(deltas, cells, self._stream("noise"), widths).T
                first, second = np.array(list(combinations(widths, 2))).T
                pairs = {"first_width": first, "second_width": second}
                self.tables.add("stability", output=output, **pairs, spearman=alike, floor=floor)

    def add_learnt(self, untrained: Game | None) -> None:
        maps = {"trained": self.game.orientation[0] * self._deltas[..., 0].mean(axis=0)}
        if untrained is not None:
            try:
                maps["untrained"] = self._add_untrained(untrained)
            except InputError as error:
                skip = Skip(self.index, "untrained_failed", self.sample.id, str(error), "untrained")
                self.skips.append(skip)
        for name, seen in self.game.cells.seen.items():
            if (inside := inside_spans(self.sample.streams[name], self.tracks[name])) is None:
                continue
            bins = np.flatnonzero(self.tracks[name].visible)
            tops = {key: top_bins(scores, seen, self.study.rank) for key, scores in maps.items()}
            inside = inside[bins]
            self.tables.add(
                "span_bins", modality=name, bin=bins, inside=inside, top=tops["trained"]
            )
            for predictor, top in tops.items():
                rates = {"hit": top @ inside, "chance": inside.mean()}
                self.tables.add("known_spans", modality=name, predictor=predictor, **rates)

    def add_router(self) -> None:
        weights, cells = self.game.router, self.game.cells
        assert weights is not None
        names, bins = list(cells.slices), np.arange(len(weights))
        # A user's router may weigh padding and absent modalities too, which expose nothing.
        utility = router_utility(weights) * cells.visible.reshape(len(names), -1)
        self.tables.add("router", modality=names, exposure=exposure_shares(utility))
        self.tables.add("utility", modality=np.array(names)[:, None], bin=bins, utility=utility)
        self.tables.add("experts", bin=bins[:, None], expert=expert_names(names), weight=weights)
        rng, drops = self._stream("router"), self.game.support(0)
        tests = deletion_tests(drops, cells, utility.ravel(), "absolute", self.study.controls, rng)
        self._add_tests("router", self.game.outputs[0], tests)

    def _add_untrained(self, untrained: Game) -> Floats:
        """Returns its map."""
        cells, widths, rng = self.game.cells, self.study.window_widths, self._stream("rotation")
        has_spans = any(s.spans is not None and len(s.spans) for s in self.sample.streams.values())
        untrained.expect_coalitions()
        deltas = occlude(untrained.drops, cells, widths if has_spans else widths[:1])
        deltas = untrained.orientation[0] * deltas[..., 0]
        # The narrowest only: wider windows are clipped at the edges, which makes any maps alike.
        alike = map_similarity(self._deltas[0, :, 0], deltas[0], cells, self.study.controls, rng)
        self.tables.add("untrained", draw=np.arange(len(alike)), similarity=alike)
        return deltas.mean(axis=0)

    def _add_tests(self, method: str, output: str, tests: Faithfulness) -> None:
        columns = {measure: getattr(tests, measure) for measure in MEASURES}
        columns |= dict(zip(CURVE, tests.curve.T, strict=True))
        draws = np.arange(len(tests.curve))
        self.tables.add("faithfulness", method=method, output=output, draw=draws, **columns)

    def _stream(self, purpose: str) -> np.random.Generator:
        return random_stream(self.study.seed, purpose, self.index)
