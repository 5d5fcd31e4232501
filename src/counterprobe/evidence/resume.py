"""Whether the user's predictor is still the one behind a folder's results.

Its file or its object cannot tell: code may load weights or read anything else, and may hold
counters and caches that change nothing. So it is run again, a few passes for each stored sample.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
from scipy.special import softmax

from counterprobe.arrays import Floats
from counterprobe.errors import InputError
from counterprobe.evidence.method.coalitions import shapley
from counterprobe.evidence.method.occlusion import windows
from counterprobe.evidence.method.routing import router_utility
from counterprobe.evidence.model.game import Game
from counterprobe.evidence.model.vetting import HALF_ROUNDING, SINGLE_ROUNDING
from counterprobe.evidence.worker import Explain, Worker
from counterprobe.inputs.digests import as_json
from counterprobe.models.devices import is_out_of_memory
from counterprobe.models.overriding import own_precision
from counterprobe.runs import SAMPLES, StoredRun

_TABLES = ("predictions", "shapley", "local", "utility")
_ROWS_PER_SAMPLE = 12
# Of the largest Shapley value in the run.
_TOLERANCE = 1e-4


@own_precision()
def require_same_predictor(run: StoredRun, worker: Worker, tasks: Sequence[Explain]) -> None:
    if change := _first_change(run, worker, {task.index: task for task in tasks}):
        raise InputError(
            f"{run.path} holds another run: the input 'predictor' has changed ({change}). Restore "
            "it to resume, or choose another --out."
        )


def _first_change(run: StoredRun, worker: Worker, tasks: dict[int, Explain]) -> str | None:
    before, now = run.recorded, worker.facts
    if before.get("weights", now["weights"]) != now["weights"]:
        return "its weights differ"
    kinds = ("outputs", "class_names", "has_router")
    if any(before.get(kind, as_json(now[kind])) != as_json(now[kind]) for kind in kinds):
        return "it returns other outputs"
    stored, failed = _stored(run)
    for index in failed:
        if next(worker(tasks[index])).tables:
            return f"it no longer fails on the sample {tasks[index].sample.id!r}"
    if not stored:
        return None
    rough = now["half_precision"] or {before["device"], now["device"]} != {"cpu"}
    largest = stored["shapley"].value.abs().groupby(stored["shapley"].output).max()
    by_sample = {name: dict(list(rows.groupby("sample"))) for name, rows in stored.items()}
    for index in by_sample["predictions"]:
        own = {name: rows[index] for name, rows in by_sample.items() if index in rows}
        try:
            if not _gives_again(worker.game(tasks[index]), own, largest, rough):
                return f"its outputs on the sample {tasks[index].sample.id!r} differ"
        except InputError:
            return f"it now fails on the sample {tasks[index].sample.id!r}"
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
    return None


def _gives_again(game: Game, own: dict[str, pd.DataFrame], largest: pd.Series, rough: bool) -> bool:
    """`rough` allows for another kernel's rounding, in half precision or on a GPU."""
    cells, names, local = game.cells, list(game.cells.slices), own["local"]
    centres = local.bin + local.modality.map({name: cells.slices[name].start for name in names})
    game.expect_coalitions()
    drops = game.drops(windows(cells, centres.to_numpy(int), local.width.to_numpy(int)))
    size = np.array([np.abs(values).max() for values in game.full.values()])
    scale = largest[list(game.outputs)].to_numpy()
    allowed = (
        HALF_ROUNDING * (scale + size) if rough else _TOLERANCE * scale + SINGLE_ROUNDING * size
    )

    def agree(found: Floats | float, expected: object, tolerance: Floats | float) -> bool:
        return bool((np.abs(found - np.asarray(expected, float)) <= tolerance).all())

    column = local.output.map(game.outputs.index).to_numpy(int)
    values = own["shapley"].value.to_numpy().reshape(-1, len(names)).T
    row, share = own["predictions"].iloc[0], HALF_ROUNDING if rough else _TOLERANCE
    checks = [
        agree(drops[np.arange(len(local)), column], local.delta, allowed[column]),
        agree(shapley(lambda _: game.worth, names).values, values, allowed),
    ]
    if "logits" in game.full:
        chances = row[row.index.str.startswith("probability_")]
        checks.append(agree(softmax(game.full["logits"][0]), chances, max(share, allowed[0])))
    if "intensity" in game.full:
        checks.append(agree(game.full["intensity"][0], row.intensity, allowed[-1]))
    if "utility" in own and game.router is not None:
        utility = router_utility(game.router) * cells.visible.reshape(len(names), -1)
        rows = own["utility"]
        found = utility[rows.modality.map(names.index).to_numpy(int), rows.bin.to_numpy(int)]
        checks.append(agree(found, rows.utility, share * utility.max()))
    return all(checks)


def _stored(run: StoredRun) -> tuple[dict[str, pd.DataFrame], list[int]]:
    """The tables, with a few rows a sample of the long ones, and where the predictor failed."""
    parts: dict[str, list[pd.DataFrame]] = {}
    for name, rows in _pieces(run):
        if name in ("local", "utility"):
            rows = rows.sample(frac=1, random_state=0).groupby("sample").head(_ROWS_PER_SAMPLE)
        if len(rows):
            parts.setdefault(name, []).append(rows)
    tables = {name: pd.concat(pieces) for name, pieces in parts.items()}
    skipped = tables.pop("skipped", pd.DataFrame(columns=["sample", "reason"]))
    return tables, skipped["sample"][skipped.reason == "predictor_failed"].tolist()


def _pieces(run: StoredRun) -> Iterator[tuple[str, pd.DataFrame]]:
    if run.manifest["state"] == "complete":
        for name in (*_TABLES, "skipped"):
            yield from ((name, rows) for rows in run.table_in_batches(name))
        return
    for result in run.results(SAMPLES):
        yield "skipped", pd.DataFrame(result.skips)
        yield from ((name, result.tables[name].to_pandas()) for name in _TABLES if result.tables)
