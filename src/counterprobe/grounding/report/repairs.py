"""The section on repairs."""

from collections.abc import Iterable, Iterator

from counterprobe.grounding.method.readouts import ACCURACY
from counterprobe.grounding.report.effects import points_figure
from counterprobe.grounding.report.view import View, effects_table, plot
from counterprobe.grounding.results.repairs import VS_PLAIN
from counterprobe.grounding.results.series import column_names
from counterprobe.report import Block, Table, Text

_NAMES = {"target": "repaired", "grid": "even grid"}
_HEADINGS = {"yes_rate": "yes rate", "auroc": "AUROC", "samples": "questions", "name": "condition"}
_UNITS = dict.fromkeys(["accuracy", "low", "high", "yes_rate"], "%") | {"score": "nats"}


def repairs(view: View) -> Iterator[Block]:
    for probe in view.probes:
        if (shares := view.rows("repairs", probe=probe.name)).empty:
            continue
        yield Text(view.summaries.get(probe.name, ""))
        shares["name"] = _joined(shares["variant"].replace(_NAMES), shares["path"], shares["where"])
        shares.loc[shares["variant"] == "plain", "name"] = "plain"
        shares = shares.drop_duplicates(["name", "accuracy"])
        against = {probe.name: "against control", f"{probe.name}_{VS_PLAIN}": "against plain"}
        gains = view.effects(ACCURACY, list(against)).filter(regex="^(?!.*wrong)")
        in_group, compared = gains["group"].notna(), gains["probe"].map(against)
        gains["name"] = _joined(compared, gains["path"], column_names(gains))
        gains["group"] = _joined(gains["group"], compared)
        caption = (
            f"Right answers with {probe.target} (repaired), and with {probe.control} (control). "
            "An AUROC is how well scores tell yes from no, which a mere shift does not change."
        )
        shown = shares[["name", *shares.columns[4:-1]]].dropna(axis=1, how="all")
        numbers = [
            Table(shown, "Each condition", headings=_HEADINGS, units=_UNITS),
            effects_table(gains[~in_group], "points", "Gains"),
        ]
        figure = points_figure({ACCURACY: gains[~in_group]}, "name", shares)
        yield plot(probe, probe.name, figure, caption, numbers)
        if in_group.any():
            caption = f"Gains by {view.by}, not corrected across groups"
            yield effects_table(gains[in_group], "points", caption, folded=True)


def _joined(*columns: Iterable[object]) -> list[str]:
    """For each row, those of its cells that have a text."""
    rows = zip(*columns, strict=True)
    return [", ".join(cell for cell in row if isinstance(cell, str) and cell) for row in rows]
