"""The findings of a run, complete or partial, from its stored counts."""

import math
from collections import defaultdict
from dataclasses import replace

import numpy as np
import pandas as pd

from counterprobe.codes.analysis import Frames, joined, summarise
from counterprobe.codes.codebook import usage
from counterprobe.codes.comparison import compare
from counterprobe.codes.findings import accuracies
from counterprobe.codes.stages import FOLDS, SWEEP, twin_stage
from counterprobe.runs import Outcome, Result, StoredRun
from counterprobe.stats.contrasts import columns_of

_COLLAPSED = 0.01


def conclude(run: StoredRun) -> Outcome:
    settings = run.settings
    parts = [_frames(result) for result in run.results(FOLDS)]
    for twin in range(settings["twins"]):
        # In a partial run, a twin or a size counts only once it has every fold.
        if len(found := list(run.results(twin_stage(twin)))) == settings["folds"]:
            parts += map(_frames, found)
    frames = joined(parts)
    outcome = summarise(frames, run.recorded, settings["seed"])
    metrics, tables = dict(outcome.metrics), dict(outcome.tables)
    warnings = [*outcome.warnings, *run.recorded["input_warnings"]]
    if settings["codes"] is None:
        metrics["vocabulary"] = vocabulary = math.prod(settings["training"]["levels"])
        if metrics["codes_used"] < max(2, _COLLAPSED * min(vocabulary, run.recorded["letters"])):
            warnings.append(
                f"The autoencoder uses only {metrics['codes_used']:,} of its {vocabulary:,} codes. "
                "Either the embeddings hold few distinct rows, or the fit collapsed: try a lower "
                "--learning-rate."
            )
        swept = defaultdict(list)
        for result in run.results(SWEEP):
            swept[result.key // settings["folds"]].append(_frames(result))
        sizes = {size: joined(p) for size, p in swept.items() if len(p) == settings["folds"]}
        if sizes:
            tables["sweep"] = _sweep(sizes | {vocabulary: frames}, settings["seed"])
    return replace(outcome, metrics=metrics, tables=tables, warnings=warnings)


def _frames(result: Result) -> Frames:
    return {name: table.to_pandas() for name, table in result.tables.items()}


def _sweep(sizes: dict[int, Frames], seed: int) -> pd.DataFrame:
    """The `transfer` comparison at each size, corrected for looking at all of them."""
    rows, targets, controls = [], [], []
    for size, frames in sorted(sizes.items()):
        target, drawn = accuracies(frames["groups"], frames["controls"])
        targets.append(target)
        controls.append(drawn["transfer"])
        means = {"accuracy": target.mean(), "control_accuracy": drawn["transfer"].mean()}
        rows.append({"vocabulary": size, **usage(frames["codebook"]), **means})
    result = compare(np.stack(targets, axis=-1), np.stack(controls, axis=-1), seed)
    return pd.DataFrame(rows).assign(**columns_of(result))
