"""A card's modality × bin heat map, as SVG: a run draws one for every sample."""

from markupsafe import Markup
from matplotlib.colors import LinearSegmentedColormap, to_hex

from counterprobe.evidence.cards.card import Card
from counterprobe.report.style import CONTROL, TARGET
from counterprobe.report.templates import render

HIDDEN = "#D9D9D9"
# An odd number of shades, so that zero is exactly white.
EVIDENCE = LinearSegmentedColormap.from_list("evidence", [CONTROL, "white", TARGET], N=101)

_SHADES = [to_hex(EVIDENCE(shade)) for shade in range(EVIDENCE.N)]


def heat_map(card: Card) -> Markup:
    return render(__package__, "heat_map.svg.j2", card=card, colour=_colour, hidden=HIDDEN)


def _colour(strength: float) -> str:
    return _SHADES[round((strength + 1) / 2 * (len(_SHADES) - 1))]
