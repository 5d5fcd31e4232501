"""What a card says, from one sample's rows of the tables."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np

from counterprobe.evidence.results.wording import caveats_for, value_name
from counterprobe.report import amount, listed, number, sentences

Row = Mapping[str, Any]

_START, _END = "progress_start", "progress_end"
_SEGMENTS_PER_MODALITY = 5
# A smaller share is rounding.
_NO_SHARE = 1e-4


@dataclass(frozen=True)
class Strip:
    """One modality of a sample, with places as progress from 0 to 1."""

    modality: str
    share: float
    support: float
    """Its Shapley value, with the sign that is positive where it speaks for the prediction."""
    bins: Sequence[tuple[float, float, float]]
    """The start, end and score of each visible bin. An absent modality has none."""
    segments: Sequence[tuple[float, float]]
    moments: Sequence[Row]
    """What the card names, strongest first."""
    is_pooled: bool
    """Every bin repeats one row of the file."""

    @property
    def side(self) -> str:
        """Of the modality as a whole: `for` the prediction, `against` it, or nothing."""
        return "" if self.share <= _NO_SHARE else "for" if self.support > 0 else "against"


class Card:
    """The map, segments and frames explain the class, or the intensity where there is no class."""

    TABLES = ("predictions", "shapley", "local", "bins", "segments", "words")

    def __init__(self, rows: Mapping[str, Sequence[Row]], value: str, recorded: Row) -> None:
        self.prediction, self.shapley = rows["predictions"][0], rows["shapley"]
        self.notes, self._recorded = self.prediction["notes"].splitlines(), recorded
        self._bins = {(row["modality"], row["bin"]): row for row in rows["bins"]}
        output = self.shapley[0]["output"]
        wholes, local, segments, words = (
            [row for row in rows[name] if row["output"] == output]
            for name in ("shapley", "local", "segments", "words")
        )
        self.explained = value_name(output, value)
        # Where the modalities lower an intensity, what lowers it supports it.
        self._sign = -1 if output == "intensity" and sum(r["value"] for r in wholes) < 0 else 1
        widths, scores = {row["width"] for row in local}, defaultdict[tuple[str, int], float](float)
        for row in local:
            scores[row["modality"], row["bin"]] += self._sign * row["delta"] / len(widths)
        self.largest = max(map(abs, scores.values())) or 1.0

        self._segments = _by_strength([self._placed(row) for row in segments if row["score"]])
        self._worded = [row for row in self._segments if row["words"]]
        self.moments, self._is_wide = self._segments, bool(words) and max(widths) > 1
        if words:
            marked = _by_strength([word for word in words if word["marked"]])
            self._worded = [self._as_segment(word, rank) for rank, word in enumerate(marked, 1)]
        if self._is_wide:
            # A wide window would name a word's neighbour.
            others = [row for row in self._segments if row["modality"] != "text"]
            self.moments = _by_strength(others + self._worded)
        self.strips = [self._strip(whole, scores) for whole in wholes]

    def _placed(self, segment: Row) -> Row:
        """With what its first and last bins say of its place."""
        first, last = (
            self._bins[segment["modality"], segment[end]] for end in ("first_bin", "last_bin")
        )
        ends = {"last_row": last["last_row"], "end_s": last["end_s"]}
        return {**first, **ends, **segment, "progress": (first[_START], last[_END])}

    def _as_segment(self, word: Row, rank: int) -> Row:
        return self._placed({**word, "modality": "text", "rank": rank, "words": word["word"]})

    def _strip(self, whole: Row, scores: Mapping[tuple[str, int], float]) -> Strip:
        name = whole["modality"]
        bins = {key: row for key, row in self._bins.items() if row["modality"] == name}
        return Strip(
            name,
            whole["share"],
            self._sign * whole["value"],
            [(row[_START], row[_END], scores[key]) for key, row in bins.items()],
            [row["progress"] for row in self._segments if row["modality"] == name],
            [row for row in self.moments if row["modality"] == name],
            len({row["first_row"] for row in bins.values()}) < 2,
        )

    @property
    def clock(self) -> tuple[float, float] | None:
        """The seconds at progress 0 and 1, where every modality has real times."""
        widest = max(self._bins.values(), key=lambda row: row[_END] - row[_START])
        width = widest[_END] - widest[_START]
        if width <= 0 or any(row["timing"] != "real" for row in self._bins.values()):
            return None
        length = (widest["end_s"] - widest["start_s"]) / width
        start = widest["start_s"] - widest[_START] * length
        return start, start + length

    @property
    def headline(self) -> str:
        row, parts = self.prediction, []
        if row["predicted"] is not None:
            sure = amount(row["confidence"], "%")
            parts.append(f"Predicted {row['predicted_name']} (confidence {sure})")
        if row["label"] is not None:
            right = row["label"] == row["predicted"]
            parts[-1] += ", which is right" if right else f", but the label is {row['label_name']}"
        if row["intensity"] is not None:
            truth = row["true_intensity"]
            labelled = "" if truth is None else f" (labelled {number(truth)})"
            parts.append(f"Intensity {number(row['intensity'])}{labelled}")
        return ". ".join(parts) + "."

    @property
    def decided(self) -> str:
        """Which modality, and which moment of it, spoke most for the prediction."""
        strip = max(self.strips, key=lambda strip: strip.support)
        if strip.side != "for":
            return (
                "No modality speaks for this prediction: the predictor leans at least as far that "
                "way when it sees nothing."
            )
        name, share = strip.modality, amount(strip.share, "%")
        text = f"What spoke most for this prediction was {name} (a share of {share})"
        if len(self.strips) == 1:
            text = f"This prediction rests on the {name}"
        if strip.is_pooled:
            text += ", which is one summary of the whole sample and so has no moments."
        elif supporting := [row for row in strip.moments if row["score"] > 0]:
            text += f", above all {_moment(supporting[0])}."
        else:
            text += ", as a whole: none of its strongest moments supports it alone."
        if against := [other.modality for other in self.strips if other.share > strip.share]:
            text += f" Against it, {listed(against)} weighed more still."
        return text

    @property
    def about_shares(self) -> str:
        explained = self.explained
        if explained.endswith("centred logit"):
            explained += " (its raw score less the mean of all classes)"
        elif explained.endswith("logit"):
            explained += " (its raw score)"
        if len(self.strips) == 1:
            return (
                f"The value is how much the {self.strips[0].modality} adds to the {explained}, "
                "against showing the predictor nothing."
            )
        return (
            f"The value is how much a modality adds to the {explained}, on average over every "
            "choice of other modalities to show with it. This is its Shapley value. The share is "
            "that value's part of them all, without regard to sign."
        )

    @property
    def about_moments(self) -> str:
        falls, rises = ("falls", "rises") if self._sign > 0 else ("rises", "falls")
        score = "sums its bins" if self._recorded.get("summed_scores") else "says by how much"
        return sentences(
            "Each modality is cut into short steps, called bins. We hid each in turn and left "
            f"everything else visible. A moment is supporting if the {self.explained} {falls} "
            f"without it, and opposing if it {rises}. The score {score}.",
            self.about_words,
        )

    @property
    def about_words(self) -> str:
        if not self._is_wide:
            return ""
        return (
            "The words that are named were each hidden alone. For the map and any frames, several "
            "were hidden at once, so the peak there can lie on a neighbouring word."
        )

    @property
    def disagreement(self) -> str:
        """Why a modality that opposes the prediction can have moments that support it, if any."""
        found = [
            f"As a whole, {strip.modality} speaks {strip.side} the prediction, yet its strongest "
            f"marked moment is {_direction(strip.moments[0])}."
            for strip in self.strips
            if strip.side and strip.moments and strip.support * strip.moments[0]["score"] < 0
        ]
        reason = "Both can be true: the rest of a modality may pull the other way."
        return sentences(*found, reason) if found else ""

    @property
    def caveats(self) -> list[str]:
        return caveats_for(self._segments, [self.prediction["id"]], self._recorded)

    def share_table(self) -> list[list[str]]:
        """A heading, then a row per modality."""
        outputs = dict.fromkeys(row["output"] for row in self.shapley)
        heading = ["modality", *(f"{o} {part}" for o in outputs for part in ("share", "value"))]
        lines = {strip.modality: [strip.modality] for strip in self.strips}
        for row in self.shapley:
            shown = [amount(row["share"], "%"), _signed(row["value"])]
            lines[row["modality"]] += shown if row["present"] else ["absent", "–"]
        table = [heading, *lines.values()]
        # A single modality has all of every share.
        return table if len(lines) > 1 else [cells[::2] for cells in table]

    def segment_table(self) -> list[list[str]]:
        """A heading, then the strongest segments, without the columns that would be empty."""
        table = [["modality", "evidence", "score", "bins", "source rows", "time", "words"]]
        for row in self.moments:
            if row["rank"] <= _SEGMENTS_PER_MODALITY:
                what = row["modality"], _direction(row), _signed(row["score"])
                where = _range(row, "bin"), _range(row, "row"), _seconds(row), row["words"]
                table.append([*what, *where])
        columns = [column for column in zip(*table, strict=True) if any(column[1:])]
        return [list(cells) for cells in zip(*columns, strict=True)]

    def frames(self) -> list[tuple[str, str]]:
        """Each frame's path in the run folder and its caption, in order of time."""
        shown = sorted((r for r in self._segments if r["frame"]), key=lambda row: row["peak_s"])
        return [(r["frame"], f"{r['modality']}, {_about(r)}{r['peak_s']:.2f} s") for r in shown]

    def marked_transcript(self) -> list[tuple[str, float]]:
        """The transcript in pieces, each with the score of its strongest segment, from −1 to 1."""
        text = self.prediction["transcript"]
        marks = np.zeros(len(text))
        for row in reversed(self._worded):
            place = slice(int(row["first_char"]), int(row["last_char"]) + 1)
            marks[place] = row["score"] / abs(self._worded[0]["score"])
        pieces = groupby(zip(text, marks.tolist(), strict=True), key=lambda pair: pair[1])
        return [("".join(letter for letter, _ in piece), mark) for mark, piece in pieces]


def _by_strength(rows: Sequence[Row]) -> list[Row]:
    return sorted(rows, key=lambda row: -abs(row["score"]))


def _direction(segment: Row) -> str:
    return "supporting" if segment["score"] > 0 else "opposing"


def _about(segment: Row) -> str:
    return "about " if segment["timing"] == "estimated" else ""


def _seconds(segment: Row) -> str:
    if segment["timing"] == "unknown":
        return ""
    return f"{_about(segment)}{segment['start_s']:.2f}–{segment['end_s']:.2f} s"


def _moment(segment: Row) -> str:
    words = f" (“{segment['words']}”)" if segment["words"] else ""
    if seconds := _seconds(segment):
        return f"at {seconds}{words}"
    start, end = (f"{100 * progress:.0f}" for progress in segment["progress"])
    bins = "bin" if segment["first_bin"] == segment["last_bin"] else "bins"
    return f"at {bins} {_range(segment, 'bin')}{words}, {start}–{end} % of the way through"


def _signed(value: float) -> str:
    return f"+{number(value)}" if value > 0 else number(value)


def _range(segment: Row, unit: str) -> str:
    first, last = segment[f"first_{unit}"], segment[f"last_{unit}"]
    return str(first) if first == last else f"{first}–{last}"
