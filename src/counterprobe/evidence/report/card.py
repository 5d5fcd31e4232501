"""What a card says, from one sample's rows of the tables, and its heat map."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, ClassVar

import numpy as np
from markupsafe import Markup
from matplotlib.colors import LinearSegmentedColormap, to_hex
from matplotlib.ticker import MaxNLocator

from counterprobe.evidence.results.wording import (
    CONTEXT,
    ESTIMATED_TIMES,
    NOT_CAUSES,
    is_generated,
    value_name,
)
from counterprobe.privacy import public
from counterprobe.report import amount, listed, number, render
from counterprobe.report.style import CONTROL, NEUTRAL, TARGET

Row = Mapping[str, Any]

_LONGEST_STEM = 40
_SEGMENTS_PER_MODALITY = 5
# A smaller share is rounding.
_NO_SHARE = 1e-4

HIDDEN = "#D9D9D9"
# An odd number of shades, so that zero is exactly white.
EVIDENCE = LinearSegmentedColormap.from_list("evidence", [CONTROL, "white", TARGET], N=101)

_SHADES = [to_hex(EVIDENCE(shade)) for shade in range(EVIDENCE.N)]


def card_stem(sample: int, sample_id: str) -> str:
    """A file name that is safe anywhere. The number keeps it unique."""
    return f"{sample:05d}-" + re.sub(r"[^\w-]+", "_", public(sample_id))[:_LONGEST_STEM]


@dataclass(frozen=True)
class Strip:
    """One modality's row of the heat map, with places as progress from 0 to 1."""

    modality: str
    bins: Sequence[tuple[float, float, float]]
    """The start, end and score of each visible bin. An absent modality has none."""
    segments: Sequence[tuple[float, float]]
    has_moments: bool
    """False where every bin repeats one row of the file."""
    side: int
    """1 where the modality as a whole speaks for the prediction, −1 against it, and else 0."""

    @property
    def stance(self) -> str:
        return ("makes no difference", "speaks for the prediction", "speaks against it")[self.side]

    @property
    def colour(self) -> str:
        return (NEUTRAL, TARGET, CONTROL)[self.side]


@dataclass(frozen=True)
class Card:
    """The map, segments and frames explain the class, or the intensity where there is no class."""

    TABLES: ClassVar = ("predictions", "shapley", "local", "bins", "segments", "words")

    prediction: Row
    shapley: Sequence[Row]
    strips: Sequence[Strip]
    segments: Sequence[Row]
    clock: tuple[float, float] | None
    """The seconds at progress 0 and 1, where every modality has real times."""
    explained: str
    sign: int
    """−1 where the modalities lower an intensity, so that what lowers it supports it."""
    words: Sequence[Row]
    """Where a bin is a word: each word, scored by hiding it alone."""
    marked_words: Sequence[Row] | None
    """Where the map's windows are wider than a word: the marked words, in the shape of segments."""
    recorded: Row
    """The run's facts."""

    @classmethod
    def of(cls, rows: Mapping[str, Sequence[Row]], value: str, recorded: Row) -> "Card":
        output = rows["shapley"][0]["output"]
        own = {name: [r for r in rows[name] if r["output"] == output] for name in _BY_OUTPUT}
        total = sum(row["value"] for row in own["shapley"])
        sign = -1 if output == "intensity" and total < 0 else 1
        scores: dict[tuple[str, int], float] = defaultdict(float)
        widths = len({row["width"] for row in own["local"]})
        for row in own["local"]:
            scores[row["modality"], row["bin"]] += sign * row["delta"] / widths
        places = {
            (row["modality"], row["bin"]): (row["progress_start"], row["progress_end"])
            for row in rows["bins"]
        }
        sources = {(row["modality"], row["first_row"]) for row in rows["bins"]}
        segments: list[Row] = [
            row
            | {
                "progress": (
                    places[row["modality"], row["first_bin"]][0],
                    places[row["modality"], row["last_bin"]][1],
                )
            }
            for row in map(dict, own["segments"])
            if row["score"]
        ]
        strips = [
            Strip(
                name,
                [(*place, scores[key]) for key, place in places.items() if key[0] == name],
                [row["progress"] for row in segments if row["modality"] == name],
                sum(modality == name for modality, _ in sources) > 1,
                int(np.sign(sign * whole["value"])) * (whole["share"] > _NO_SHARE),
            )
            for name, whole in ((row["modality"], row) for row in own["shapley"])
        ]
        segments.sort(key=lambda row: -abs(row["score"]))
        clock, explained = _clock(rows["bins"]), value_name(output, value)
        words = sorted(own["words"], key=lambda row: -abs(row["score"]))
        is_wide = any(row["width"] > 1 for row in own["local"])
        return cls(
            rows["predictions"][0],
            rows["shapley"],
            strips,
            segments,
            clock,
            explained,
            sign,
            words,
            _as_segments(words, rows["bins"]) if words and is_wide else None,
            recorded,
        )

    @property
    def moments(self) -> list[Row]:
        """What the card names, strongest first. A wide window would name a word's neighbour."""
        if self.marked_words is None:
            return list(self.segments)
        others = (row for row in self.segments if row["modality"] != "text")
        return sorted([*others, *self.marked_words], key=lambda row: -abs(row["score"]))

    @property
    def headline(self) -> str:
        row, parts = self.prediction, []
        if row["predicted"] is not None:
            parts.append(
                f"Predicted {row['predicted_name']} (confidence {amount(row['confidence'], '%')})"
            )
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
        wholes = list(zip(self.strips, self.shapley, strict=False))
        strip, whole = max(wholes, key=lambda pair: self.sign * pair[1]["value"])
        if strip.side <= 0:
            return (
                "No modality speaks for this prediction: the predictor leans at least as far that "
                "way when it sees nothing."
            )
        name, share = strip.modality, amount(whole["share"], "%")
        text = f"What spoke most for this prediction was {name} (a share of {share})"
        if len(wholes) == 1:
            text = f"This prediction rests on the {name}"
        best = next((r for r in self.moments if r["modality"] == name and r["score"] > 0), None)
        if not strip.has_moments:
            text += ", which is one summary of the whole sample and so has no moments."
        elif best:
            text += f", above all {_moment(best)}."
        else:
            text += ", as a whole: none of its strongest moments supports it alone."
        if against := [s.modality for s, row in wholes if row["share"] > whole["share"]]:
            text += f" Against it, {listed(against)} weighed more still."
        return text

    @property
    def about_shares(self) -> str:
        above = " less the mean of all classes" * ("centred" in self.explained)
        gloss = f" (its raw score{above})" * self.explained.endswith("logit")
        if len(self.strips) == 1:
            return (
                f"The value is how much the {self.strips[0].modality} adds to the "
                f"{self.explained}{gloss}, against showing the predictor nothing."
            )
        return (
            f"The value is how much a modality adds to the {self.explained}{gloss}, on average "
            "over every choice of other modalities to show with it. This is its Shapley value. The "
            "share is that value's part of them all, without regard to sign."
        )

    @property
    def about_moments(self) -> str:
        falls, rises = ("falls", "rises")[:: self.sign]
        score = "says by how much" if not self.recorded.get("summed_scores") else "sums its bins"
        return (
            "Each modality is cut into short steps, called bins. We hid each in turn and left "
            f"everything else visible. A moment is supporting if the {self.explained} {falls} "
            f"without it, and opposing if it {rises}. The score {score}." + self.about_words
        )

    @property
    def about_words(self) -> str:
        if self.marked_words is None:
            return ""
        frames = " and the text's frames" * any(
            row["frame"] for row in self.segments if row["modality"] == "text"
        )
        return (
            f" The words that are named were each hidden alone. For the map{frames}, several "
            "were hidden at once, so the peak there can lie on a neighbouring word."
        )

    @property
    def disagreement(self) -> str:
        """Why a modality that opposes the prediction can have moments that support it, if any."""
        found = [
            f"As a whole, {strip.modality} speaks {'for' if strip.side > 0 else 'against'} the "
            f"prediction, yet its strongest marked moment is {best['direction']}."
            for strip in self.strips
            if (best := self.best_of(strip)) and strip.side * best["score"] < 0
        ]
        reason = "Both can be true: the rest of a modality may pull the other way."
        return " ".join([*found, reason]) if found else ""

    def best_of(self, strip: Strip) -> Row | None:
        return next((row for row in self.moments if row["modality"] == strip.modality), None)

    @property
    def caveats(self) -> list[str]:
        """Those that apply to this card."""
        is_worded = any(row["words"] and row["modality"] == "text" for row in self.segments)
        is_estimated = any(row["timing"] == "estimated" for row in self.segments)
        exact = self.recorded["encoded_again"] or is_generated(self.prediction["id"])
        lingers = is_worded and not exact
        return [NOT_CAUSES, *[CONTEXT] * lingers, *[ESTIMATED_TIMES] * is_estimated]

    @property
    def notes(self) -> list[str]:
        return self.prediction["notes"].splitlines()

    @property
    def largest(self) -> float:
        """The score at which the heat map's colour is full."""
        return max(abs(score) for strip in self.strips for *_, score in strip.bins) or 1.0

    @property
    def axis(self) -> tuple[str, list[tuple[float, str]]]:
        """The heat map's axis label, and its ticks by progress."""
        start, end = self.clock or (0, 100)
        values = MaxNLocator(6, steps=[1, 2, 5, 10]).tick_values(start, end)
        ticks = [((value - start) / (end - start), f"{value:g}") for value in values]
        label = "time (s)" if self.clock else "progress through each modality (%)"
        return label, [tick for tick in ticks if -1e-6 <= tick[0] <= 1 + 1e-6]

    def share_table(self) -> list[list[str]]:
        """A heading, then a row per modality."""
        outputs = list(dict.fromkeys(row["output"] for row in self.shapley))
        table = [["modality", *(f"{o} {part}" for o in outputs for part in ("share", "value"))]]
        for strip in self.strips:
            cells = [strip.modality]
            for row in (row for row in self.shapley if row["modality"] == strip.modality):
                shown = [amount(row["share"], "%"), _signed(row["value"])]
                cells += shown if row["present"] else ["absent", "–"]
            table.append(cells)
        # A single modality has all of every share.
        return table if len(self.strips) > 1 else [cells[::2] for cells in table]

    def segment_table(self) -> list[list[str]]:
        """A heading, then the strongest segments, without the columns that would be empty."""
        table = [["modality", "evidence", "score", "bins", "source rows", "time", "words"]]
        for row in (row for row in self.moments if row["rank"] <= _SEGMENTS_PER_MODALITY):
            time = "" if row["timing"] == "unknown" else _about(row) + _seconds(row)
            places = [_range(row[f"first_{unit}"], row[f"last_{unit}"]) for unit in ("bin", "row")]
            found = row["modality"], row["direction"], _signed(row["score"])
            table.append([*found, *places, time, row["words"]])
        columns = [column for column in zip(*table, strict=True) if any(column[1:])]
        return [list(cells) for cells in zip(*columns, strict=True)]

    def frames(self) -> list[tuple[str, str]]:
        """Each frame's path in the run folder and its caption, in order of time."""
        shown = sorted((r for r in self.segments if r["frame"]), key=lambda row: row["peak_s"])
        return [(r["frame"], f"{r['modality']}, {_about(r)}{r['peak_s']:.2f} s") for r in shown]

    def marked_transcript(self) -> list[tuple[str, float]]:
        """The transcript in pieces, each with the score of its strongest segment, from −1 to 1."""
        text = self.prediction["transcript"]
        worded = [row for row in self.segments if row["words"]]
        if self.words:
            worded = [row for row in self.words if row["marked"]]
        marks = np.zeros(len(text))
        for row in reversed(worded):
            place = slice(int(row["first_char"]), int(row["last_char"]) + 1)
            marks[place] = row["score"] / abs(worded[0]["score"])
        pieces = groupby(zip(text, marks.tolist(), strict=True), key=lambda pair: pair[1])
        return [("".join(letter for letter, _ in piece), mark) for mark, piece in pieces]


_BY_OUTPUT = ("shapley", "local", "segments", "words")


def _as_segments(words: Sequence[Row], bins: Sequence[Row]) -> list[Row]:
    text = {row["bin"]: row for row in bins if row["modality"] == "text"}
    found: list[Row] = []
    for rank, word in enumerate((word for word in words if word["marked"]), 1):
        first, last = text[word["first_bin"]], text[word["last_bin"]]
        found.append(
            {**first, **word}
            | {key: last[key] for key in ("last_row", "end_s")}
            | {
                "rank": rank,
                "words": word["word"],
                "direction": "supporting" if word["score"] > 0 else "opposing",
                "progress": (first["progress_start"], last["progress_end"]),
            }
        )
    return found


def _clock(bins: Sequence[Row]) -> tuple[float, float] | None:
    widest = max(bins, key=lambda row: row["progress_end"] - row["progress_start"])
    width = widest["progress_end"] - widest["progress_start"]
    if width <= 0 or any(row["timing"] != "real" for row in bins):
        return None
    length = (widest["end_s"] - widest["start_s"]) / width
    start = widest["start_s"] - widest["progress_start"] * length
    return start, start + length


def _about(segment: Row) -> str:
    return "about " * (segment["timing"] == "estimated")


def _seconds(segment: Row) -> str:
    return f"{segment['start_s']:.2f}–{segment['end_s']:.2f} s"


def _moment(segment: Row) -> str:
    words = f" (“{segment['words']}”)" if segment["words"] else ""
    if segment["timing"] != "unknown":
        return f"at {_about(segment)}{_seconds(segment)}{words}"
    first, last = segment["first_bin"], segment["last_bin"]
    start, end = (f"{100 * progress:.0f}" for progress in segment["progress"])
    bins = f"bin{'' if first == last else 's'} {_range(first, last)}"
    return f"at {bins}{words}, {start}–{end} % of the way through"


def _signed(value: float) -> str:
    return f"+{number(value)}" if value > 0 else number(value)


def _range(first: int, last: int) -> str:
    return str(first) if first == last else f"{first}–{last}"


def heat_map(card: Card) -> Markup:
    return render(__package__, "heat_map.svg.j2", card=card, colour=_colour, hidden=HIDDEN)


def _colour(strength: float) -> str:
    return _SHADES[round((strength + 1) / 2 * (len(_SHADES) - 1))]
