"""The mentions probe's part of the report: CHAIR, the mentions' figure, and shaded descriptions."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from markupsafe import Markup
from matplotlib.figure import Figure

from counterprobe.grounding.report.previews import stored_previews, to_jpeg
from counterprobe.grounding.report.view import View, plot
from counterprobe.grounding.results.mentions import every_mention
from counterprobe.report import Block, Cards, Table, Text, amount, render
from counterprobe.report.style import CONTROL, TARGET

# In nats. One scale for every card, so that rounding noise never looks like a finding.
_FULL_SHADE = 6
_MEASURES = {
    "per_sentence": "CHAIR per sentence: descriptions with a hallucination",
    "per_mention": "CHAIR per mention: mentions that are hallucinated",
    "per_object": "the same, counting an object once a description",
    "recall": "recall: annotated objects that are named",
}


def descriptions(view: View) -> Iterator[Block]:
    if "descriptions" not in view.run.tables:
        return
    yield Text(view.summaries["mentions"])
    if len(rows := view.rows("chair")):
        rows = rows.replace({"measure": _MEASURES, "variant": {"clean": "none"}})
        rows = rows.drop(columns=[c for c in ("variant", "group") if rows[c].nunique() < 2])
        units, headings = dict.fromkeys(["share", "low", "high"], "%"), {"variant": "repair"}
        yield Table(rows, "Hallucination and recall", headings=headings, units=units)
    if len(rows := view.rows("mentions").dropna()):
        caption = (
            "Each point is an object's first mention in a description. Hallucinations tend to come "
            "late, so the finding compares the two kinds at the same position."
        )
        numbers = Table(rows[["sample", "object", "present", "position", "dependence"]])
        yield plot(view.owner("mentions"), "mentions", _figure(rows), caption, [numbers])
    yield from _cards(view)


def _figure(mentions: pd.DataFrame) -> Figure:
    figure = Figure((6.4, 3.6))
    axes = figure.subplots()
    axes.axhline(0, color="black", lw=0.8)
    kinds = (True, "annotated", TARGET, "o"), (False, "hallucinated", CONTROL, "X")
    for present, label, colour, marker in kinds:
        own = mentions[mentions["present"] == present]
        points, name = (own["position"], own["dependence"]), f"{label} ({len(own):,})"
        axes.plot(*points, marker, color=colour, mew=0, alpha=0.75, label=name)
    axes.set(xlabel="words before the mention", ylabel="dependence on the image (nats)")
    axes.legend()
    return figure


def _cards(view: View) -> Iterator[Block]:
    samples = view.samples.query("kind == 'description'")
    mentions = every_mention(view.run).query("variant == 'clean'")
    wrong = samples.index.isin(mentions["sample"][~mentions["present"]])
    shown = list(stored_previews(view.run.path, samples.index[np.argsort(~wrong, kind="stable")]))
    scored = view.rows("description_words", sample=[sample for sample, _, _ in shown])
    annotated = view.rows("annotated_objects")
    cards: dict[int, Markup] = {}
    for sample, _, image in shown:
        own, words, there = (t[t["sample"] == sample] for t in (mentions, scored, annotated))
        cards[sample] = render(
            __package__,
            "description.html.j2",
            with_style=not cards,
            sample=sample,
            row=samples.loc[sample].to_dict(),
            picture=to_jpeg(image, 70),
            words=list(_marked(samples.loc[sample, "generated"], words, own)),
            objects={
                "Hallucinated": list(own["object"][~own["present"]].unique()),
                "Annotated, but not named": sorted(set(there["object"]) - set(own["object"])),
            },
        )
    legend = "Descriptions with a hallucination come first." if wrong.any() else ""
    if len(scored):
        legend += f" The darker a word, the more it depends on the image, up to {_FULL_SHADE} nats."
    if len(mentions):
        legend += " Objects are underlined, and hallucinated ones with a wave."
    if cards:
        yield Text(legend)
        yield Cards(cards)


def _marked(
    text: str, words: pd.DataFrame, mentions: pd.DataFrame
) -> Iterator[tuple[str, str, str, float, str]]:
    """Each word, after the gap before it, and with its class, its shade and its title."""
    if words.empty:
        edges = sorted({0, *mentions["start"], *mentions["end"], len(text)})
        words = pd.DataFrame({"start": edges[:-1], "end": edges[1:], "dependence": np.nan})
    done = 0
    for start, end, nats in words[["start", "end", "dependence"]].itertuples(index=False):
        present = mentions["present"][(mentions["start"] < end) & (mentions["end"] > start)]
        kind = str(present.all()).lower() if len(present) else ""
        shade = round(0.65 * min(nats / _FULL_SHADE, 1), 2) if nats > 0 else 0
        title = "" if np.isnan(nats) else amount(nats, "nats")
        yield text[done:start], text[start:end], kind, shade, title
        done = end
