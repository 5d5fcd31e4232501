"""One explained sample as rows of the tables, with its bins traced to words, times and frames."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from typing import Any

import numpy as np
from scipy.special import softmax

from counterprobe.arrays import Floats, Integers
from counterprobe.errors import InputError
from counterprobe.evidence.data.binning import Track
from counterprobe.evidence.data.samples import Sample
from counterprobe.evidence.data.transcript import Transcript
from counterprobe.evidence.data.video import Timeline, as_jpeg
from counterprobe.evidence.functions import Explanation
from counterprobe.evidence.method.coalitions import all_coalitions, coalition_name, shapley
from counterprobe.evidence.method.faithfulness import (
    Faithfulness,
    Segment,
    deletion_tests,
    top_cells,
)
from counterprobe.evidence.method.learnt import inside_spans, map_similarity, top_bins
from counterprobe.evidence.method.occlusion import Cells, occlude, scale_stability
from counterprobe.evidence.method.routing import expert_names, exposure_shares, router_utility
from counterprobe.evidence.model.game import Game
from counterprobe.evidence.settings import Evidence
from counterprobe.evidence.tables import CURVE, MEASURES, SampleTables, probability_columns
from counterprobe.inputs.video import Video
from counterprobe.runs import Skip
from counterprobe.stats import random_stream

_FRAMES_PER_CARD = 4

Tracks = Mapping[str, Track]


@dataclass(frozen=True)
class Rows:
    """The checks on the untrained predictor, known spans and the router use the first output."""

    tables: SampleTables
    index: int
    sample: Sample
    tracks: Tracks
    game: Game
    explanation: Explanation
    study: Evidence
    skips: list[Skip] = field(default_factory=list)

    def add_prediction(self, class_names: Sequence[str], notes: Sequence[str], card: str) -> None:
        sample, found = self.sample, self.explanation
        shares = found.shapley.shares[:, 0]
        columns = {
            "id": sample.id,
            "video": sample.cluster,
            "split": sample.split,
            "group": sample.fields.get(self.study.by, "") if self.study.by else None,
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
                where = {"output": output, "modality": name, "bin": bins[:, None]}
                self.tables.add("local", width=self.study.window_widths, delta=deltas, **where)
            self._add_tests("occlusion", output, self.explanation.faithfulness[output])
            if len(widths := self.study.window_widths) > 1:
                rng = self._stream("noise")
                alike, floor = scale_stability(self._deltas(column), cells, rng, widths).T
                first, second = np.array(list(combinations(widths, 2))).T
                pairs = {"first_width": first, "second_width": second}
                self.tables.add("stability", output=output, spearman=alike, floor=floor, **pairs)

    def add_words(self, transcript: Transcript) -> None:
        """Where a bin is a word or a part of one, score each word by hiding it alone.

        A wider window would credit a word with what its neighbours say.
        """
        cells = self.game.cells
        if "text" not in cells.seen:
            return
        seen, weights = cells.seen["text"], self.tracks["text"].weights
        if weights.nnz != len(seen) or len(set(weights.indices)) != len(seen):
            return
        ranges, word_of = transcript.words_by_row(weights.indices)
        if not len(ranges):
            return
        parts = [seen[word_of == word] for word in range(len(ranges))]
        bins = [part - cells.slices["text"].start for part in parts]
        words = Cells({"words": np.ones(len(ranges), bool)})
        scores = self.game.orientation * self.game.drops(cells.without(parts))
        for output, own in zip(self.game.outputs, scores.T, strict=True):
            self.tables.add(
                "words",
                output=output,
                word=[transcript.text[start:end] for start, end in ranges],
                first_bin=[held[0] for held in bins],
                last_bin=[held[-1] for held in bins],
                first_char=ranges[:, 0],
                last_char=ranges[:, 1] - 1,
                score=own,
                marked=top_cells(own, words, self.study.rank) & (own != 0),
            )

    def add_stretches(self, transcript: Transcript, lines: Mapping[str, Timeline]) -> None:
        """Hide each tenth of a modality and each word in it, for the view across samples."""
        cells, rows, parts = self.game.cells, list[dict[str, Any]](), []
        for name, seen in cells.seen.items():
            track, line, bins = self.tracks[name], lines[name], seen - cells.slices[name].start
            if self.sample.streams[name].observed.sum() < 2:
                continue
            tenths = (10 * line.progress[bins].mean(axis=1)).clip(0, 9).astype(int)
            ranges, word_of = _words_of(name, track, line, transcript)
            stretches = [({"tenth": tenth}, tenths == tenth) for tenth in np.unique(tenths)]
            stretches += [
                ({"word": transcript.text[slice(*ranges[word])]}, word_of == word)
                for word in np.unique(word_of[word_of >= 0])
            ]
            for label, held in stretches:
                start, end = line.seconds[bins[held][[0, -1]], [0, 1]]
                rows.append(label | {"modality": name, "start_s": start, "end_s": end})
                parts.append(seen[held])
        for row, score in zip(rows, self.game.support(0)(cells.without(parts)), strict=True):
            self.tables.add("stretches", **row, score=score)

    def add_learnt(self, untrained: Game | None) -> None:
        maps = {"trained": self.game.orientation[0] * self._deltas(0).mean(axis=0)}
        if untrained is not None:
            try:
                maps["untrained"] = self._add_untrained(untrained)
            except InputError as error:
                skip = Skip(self.index, "untrained_failed", self.sample.id, str(error), "untrained")
                self.skips.append(skip)
        cells = self.game.cells
        for name in cells.seen:
            if (inside := inside_spans(self.sample.streams[name], self.tracks[name])) is None:
                continue
            seen = np.flatnonzero(self.tracks[name].visible)
            for predictor, scores in maps.items():
                top = top_bins(scores[cells.slices[name]], seen, self.study.rank)
                rates = {"hit": top @ inside[seen], "chance": inside[seen].mean()}
                self.tables.add("known_spans", modality=name, predictor=predictor, **rates)
                if predictor == "trained":
                    self.tables.add(
                        "span_bins", modality=name, bin=seen, inside=inside[seen], top=top
                    )

    def add_router(self) -> None:
        weights = self.game.router
        assert weights is not None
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
        has_spans = any(s.spans is not None and len(s.spans) for s in self.sample.streams.values())
        untrained.expect_coalitions()
        deltas = occlude(
            untrained.drops, cells, self.study.window_widths[: None if has_spans else 1]
        )
        deltas = untrained.orientation[0] * deltas[..., 0]
        # The narrowest only: wider windows are clipped at the edges, which makes any maps alike.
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


def _words_of(
    name: str, track: Track, line: Timeline, transcript: Transcript
) -> tuple[Integers, Integers]:
    """The words' ranges of characters, and each visible bin's word, or −1 where it has none."""
    if name == "text" and len(transcript.by_row):
        return transcript.words_by_row(track.weights.argmax(axis=1)[track.visible])
    starts, ends = transcript.word_times[: len(transcript.by_word)].T
    # An estimated time is too rough to name a word.
    centres = line.seconds[track.visible].mean(axis=1, keepdims=True)
    within = (starts <= centres) & (centres < ends) & (line.timing == "real")
    return transcript.by_word, (within * np.arange(1, len(starts) + 1)).max(axis=1, initial=0) - 1


def add_bins(tables: SampleTables, tracks: Tracks, lines: Mapping[str, Timeline]) -> None:
    for name, track in tracks.items():
        if not len(bins := np.flatnonzero(track.visible)):
            continue
        line, starts = lines[name], track.weights.indptr[bins]
        tables.add(
            "bins",
            modality=name,
            bin=bins,
            first_row=np.minimum.reduceat(track.weights.indices, starts),
            last_row=np.maximum.reduceat(track.weights.indices, starts),
            progress_start=line.progress[bins, 0],
            progress_end=line.progress[bins, 1],
            start_s=line.seconds[bins, 0],
            end_s=line.seconds[bins, 1],
            timing=line.timing,
        )


def trace_segments(
    segments: Sequence[Segment],
    tracks: Tracks,
    lines: Mapping[str, Timeline],
    transcript: Transcript,
) -> list[dict[str, Any]]:
    """Rows of the table `segments`, without their output and frame."""
    rows: list[dict[str, Any]] = []
    for segment in segments:
        name, line = segment.modality, lines[segment.modality]
        source = tracks[name].source_rows(segment.first, segment.last)
        start, end = line.seconds[segment.first, 0], line.seconds[segment.last, 1]
        low, high = transcript.at_rows(source) if name == "text" else (0, 0)
        # An estimated time is too rough to name a word.
        if low == high and line.timing == "real":
            low, high = transcript.at_time(start, end)
        row = {
            "modality": name,
            "rank": 1 + sum(other["modality"] == name for other in rows),
            "first_bin": segment.first,
            "last_bin": segment.last,
            "peak_bin": segment.peak,
            "score": segment.score,
            "direction": segment.direction,
            "first_row": source[0],
            "last_row": source[-1],
            "start_s": start,
            "end_s": end,
            "peak_s": line.seconds[segment.peak].mean(),
            "timing": line.timing,
            "words": transcript.text[low:high],
            "first_char": low if high else None,
            "last_char": high - 1 if high else None,
            "frame": "",
        }
        rows.append(row)
    return rows


def take_frames(rows: Sequence[dict[str, Any]], video: Video, stem: str) -> dict[str, bytes]:
    """Frames at the peaks of each modality's best segment, then of the next strongest.

    Each frame's path in the run folder is entered in its row.
    """
    timed = [row for row in rows if row["score"] and row["timing"] != "unknown"]
    timed.sort(key=lambda row: (row["rank"] > 1, -abs(row["score"])))
    files = {}
    for number, row in enumerate(timed[:_FRAMES_PER_CARD], 1):
        if (image := video.frame(row["peak_s"])) is not None:
            row["frame"] = f"frames/{stem}-{number}.jpg"
            files[row["frame"]] = as_jpeg(image)
    return files
