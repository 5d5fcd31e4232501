"""What the tables say of a trial and its variants, whatever is measured on them."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from counterprobe.grounding.method.edits import Trial, Variant
from counterprobe.grounding.tables import WINDOW, Tables, rows

Row = dict[str, Any]


def labelled(trials: Sequence[Trial]) -> Iterator[tuple[Row, Trial]]:
    seen: Counter[str] = Counter()
    for trial in trials:
        labels: Row = {key: trial.at.get(key) for key in WINDOW}
        others = {key: label for key, label in trial.at.items() if key not in ("path", *WINDOW)}
        labels["path"] = str(trial.at["path"]) if "path" in trial.at else None
        labels["at"] = json.dumps(others, sort_keys=True) if others else None
        column = repr(labels)
        yield labels | {"trial": seen[column], "partner": trial.partner}, trial
        seen[column] += 1


def roles(
    target: Variant, controls: Sequence[Variant], baselines: Mapping[str, Variant]
) -> Iterator[tuple[Row, Variant]]:
    for name, draw, variant in (
        ("target", None, target),
        *(("control", draw, control) for draw, control in enumerate(controls)),
        *((name, None, baseline) for name, baseline in baselines.items()),
    ):
        yield {"variant": name, "draw": draw, "edited": bool(variant.edits)}, variant


def extent(trial: Trial) -> Row:
    return {"tokens": len(trial.target.selection), "shifted": trial.target.selection.shifted}


def control_cell_rows(sample: int, probe: str, trials: Sequence[Trial]) -> Tables:
    """How many of the control regions' cells lie on other annotated objects."""
    regions = {c.selection.cells: c.selection.on_objects for t in trials for c in t.controls}
    known = {cells: count for cells, count in regions.items() if count is not None}
    counts = {"cells": sum(map(len, known)), "on_objects": sum(known.values())}
    return {"control_cells": rows(sample, (1,), probe=probe, **counts)} if known else {}
