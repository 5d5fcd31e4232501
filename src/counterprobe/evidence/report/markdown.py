"""A card as Markdown."""

import html
import re
from collections.abc import Mapping, Sequence
from pathlib import PurePosixPath
from urllib.parse import quote

from counterprobe.evidence.report.card import Card
from counterprobe.evidence.report.card_figure import heat_map
from counterprobe.privacy import public


def card_files(card: Card) -> dict[str, bytes]:
    """The card and its heat map, by path in the run folder."""
    path = PurePosixPath(card.prediction["card"])
    picture = path.with_suffix(".svg")
    text = as_markdown(card, picture.name, {frame: f"../{frame}" for frame, _ in card.frames()})
    return {str(path): text.encode(), str(picture): heat_map(card).encode()}


def as_markdown(card: Card, picture: str, links: Mapping[str, str]) -> str:
    """`picture` and `links`, which has an entry for each frame, are relative paths."""
    blocks = [
        f"# Sample {escape(card.prediction['id'])}",
        escape(card.headline),
        escape(card.decided),
        "## Modalities",
        escape(card.about_shares),
        _table(card.share_table()),
        f"## Evidence for the {card.explained}",
        escape(card.about_moments),
        f"![Evidence by modality and moment]({quote(picture)})",
    ]
    if pieces := card.marked_transcript():
        blocks.append("> Transcript: " + "".join(_marked(*piece) for piece in pieces))
        if any(mark for _, mark in pieces):
            blocks.append("Supporting words are **bold**, and opposing words *italic*.")
    blocks.append(_table(card.segment_table()) if card.moments else "No moment stands out.")
    if card.disagreement:
        blocks.append(escape(card.disagreement))
    if frames := card.frames():
        pictures = [f"![frame]({quote(links[path])})" for path, _ in frames]
        blocks.append(
            _table([[caption for _, caption in frames]]) + f"\n| {' | '.join(pictures)} |"
        )
    for title, items in (("Notes", card.notes), ("What this is not", card.caveats)):
        if items:
            blocks += [f"## {title}", "\n".join(f"- {escape(item)}" for item in items)]
    return "\n\n".join(blocks) + "\n"


def escape(text: str) -> str:
    """Text that no Markdown dialect reads as markup, HTML or mathematics, on one line."""
    plain = re.sub(r"[\\`*_\[\]|$~#{}^]", r"\\\g<0>", re.sub(r"\s+", " ", public(text)))
    return html.escape(plain, quote=False)


def _marked(text: str, mark: float) -> str:
    stars = "**" if mark > 0 else "*" if mark < 0 else ""
    # Emphasis may not begin or end with a space.
    return re.sub(r"\S(.*\S)?", lambda words: f"{stars}{words[0]}{stars}", escape(text))


def _table(rows: Sequence[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(escape(cell) for cell in row)} |" for row in rows]
    return "\n".join([lines[0], "|" + "---|" * len(rows[0]), *lines[1:]])
