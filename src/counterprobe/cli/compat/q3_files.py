"""The evidence study's tables and cards, under the contest's file names."""

import json
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path, PurePosixPath

import numpy as np
import pandas as pd

from counterprobe.api import Run
from counterprobe.evidence import Checkpoint
from counterprobe.evidence.data.binning import CLIP
from counterprobe.evidence.report.card_figure import card_figure
from counterprobe.evidence.report.gallery import read_cards
from counterprobe.evidence.report.markdown import as_markdown
from counterprobe.evidence.report.methods import compare_methods, methods_of
from counterprobe.evidence.results.wording import CAVEATS
from counterprobe.evidence.tables import MEASURES, misclassified
from counterprobe.inputs.digests import as_json
from counterprobe.privacy import public
from counterprobe.report.spreadsheet import write_csv
from counterprobe.report.style import plot_style
from counterprobe.runs.files import replacing, write_bytes

Runs = Mapping[str, Run]
"""By model."""

_FOLDERS = ("explanation_cards", "evidence_profiles", "evidence_frames")
MANIFEST = "run_manifest.json"
FILES = (
    MANIFEST,
    *("attachment4_*.csv", "validation_*.csv", "faithfulness_by_sample.csv"),
    *("q3_method_comparison.csv", "typical_explanation_card.md", "method_comparison/methods.*"),
    *(f"{name}/*.{kind}" for name, kind in zip(_FOLDERS, ("md", "png", "jpg"), strict=True)),
)
"""A pattern for each name that `write_files` writes."""
_FORMULAS = {
    "class_value": "the logit of the class predicted on the full input, held fixed",
    "shapley": "sum over S without m of |S|! (M-|S|-1)! / M! * (v(S+m) - v(S))",
    "share": "|value| / sum of |value|",
    "interaction": "sum over S without i, j of |S|! (M-|S|-2)! / (M-1)! * "
    "(v(S+i+j) - v(S+i) - v(S+j) + v(S))",
    "local_evidence": "v(full) - v(window hidden), for widths 1, 3 and 5; the score is their mean",
    "router_utility": "sum over the experts that hold m of weight / number of their modalities",
    "comprehensiveness": "v(full) - v(top 10 % deleted)",
    "sufficiency": "v(full) - v(top 10 % alone)",
    "deletion_auc": "the mean drop over 0, 10, ... 70 % deleted, by trapezoid",
}


def write_files(
    folder: Path, trained: Mapping[str, Checkpoint], explained: Runs, validated: Runs
) -> str:
    """Write every file, and return the sentence on the router."""
    mofe = explained["mofe"]
    comparison = compare_methods(explained["early-concat"], mofe, folder / "method_comparison")
    every, occluded, routed = ("E0", "E1", "E2"), ("E0", "E2"), ("E1",)
    sheets = {
        "attachment4_predictions": _stack(explained, every, _predictions),
        "attachment4_modal_shapley": _stack(explained, occluded, _table("shapley")),
        "attachment4_pairwise_interactions": _stack(explained, occluded, _table("interactions")),
        "attachment4_local_evidence": _stack(explained, occluded, _local),
        "attachment4_router_profiles": _stack(explained, routed, _router_profiles),
        "attachment4_router_local_evidence": _stack(explained, routed, _router_local),
        "attachment4_evidence_segments": _stack(explained, occluded, _segments),
        "faithfulness_by_sample": _stack(explained, every, _faithfulness),
        "q3_method_comparison": comparison.table,
    }
    if validated:
        predictions = _stack(validated, every, _predictions)
        sheets |= {
            "validation_predictions": predictions,
            "validation_errors": predictions[misclassified(predictions)],
            "validation_error_attribution": _stack(validated, occluded, _table("errors")),
        }
    for name, rows in sheets.items():
        write_csv(folder / f"{name}.csv", [rows])
    _write_cards(folder, mofe)

    files = [folder / f"{name}.csv" for name in sheets] + [folder / "typical_explanation_card.md"]
    files += sorted(
        p for name in (*_FOLDERS, "method_comparison") for p in (folder / name).iterdir()
    )
    manifest = {
        "format": 1,
        "checkpoints": {model: _about(found, folder) for model, found in trained.items()},
        "scaler": f"median and interquartile range of the observed training rows, clipped at {CLIP}"
        "; stored in each checkpoint",
        "input_mode": f"unaligned, brought to {mofe.recorded['bins']} bins of progress",
        "formulas": _FORMULAS,
        "limits": [*CAVEATS, "Logit drops are not comparable between E0 and the other methods."],
        "validation_metrics": {
            model: run.metrics["performance"] for model, run in validated.items()
        },
        "router": comparison.sentence,
        "counts": mofe.summary["counts"],
        "warnings": mofe.summary["warnings"],
        "versions": mofe.manifest["versions"],
        "files": [path.relative_to(folder).as_posix() for path in files],
    }
    # Not `write_json`, which would cut the checkpoints' paths that `router-heatmaps` reads.
    paths = {"checkpoints": manifest.pop("checkpoints")}
    text = json.dumps(public(as_json(manifest)) | as_json(paths), indent=2, ensure_ascii=False)
    write_bytes(folder / MANIFEST, text.encode(errors="backslashreplace"))
    return comparison.sentence


def _about(checkpoint: Checkpoint, folder: Path) -> dict[str, object]:
    return {
        # Relative, so that the folder may be moved.
        "path": os.path.relpath(checkpoint.path.resolve(), folder.resolve()),
        "dimensions": checkpoint.dimensions,
        "class_names": checkpoint.class_names,
        "settings": checkpoint.training["settings"],
        "notes": checkpoint.training["notes"],
    }


def _stack(runs: Runs, wanted: Iterable[str], sheet: Callable[..., pd.DataFrame]) -> pd.DataFrame:
    """One sheet for several methods, led by the method and the sample's id."""
    parts = []
    for method, run, ranking in methods_of(runs["early-concat"], runs["mofe"]):
        if method in wanted:
            ids = run.table("predictions", ["sample", "id"]).assign(method=method)
            parts.append(ids[["method", "sample", "id"]].merge(sheet(run, ranking), on="sample"))
    return pd.concat(parts, ignore_index=True)


def _table(name: str) -> Callable[..., pd.DataFrame]:
    return lambda run, _: run.table(name)


def _predictions(run: Run, _: str) -> pd.DataFrame:
    rows = run.table("predictions").drop(
        columns=["id", "split", "dominant", "notes", "card", "group"]
    )
    return rows.astype({"label": "Int64"})


def _local(run: Run, _: str) -> pd.DataFrame:
    keys = ["sample", "output", "modality", "bin"]
    wide = run.table("local").pivot(index=keys, columns="width", values="delta")
    wide = wide.add_prefix("delta_width_").assign(score=wide.mean(axis=1))
    return wide.reset_index().merge(run.table("bins"))


def _router_profiles(run: Run, _: str) -> pd.DataFrame:
    experts, router = run.table("experts"), run.table("router")
    totals = experts.pivot_table("weight", "sample", "expert", "sum", sort=False)
    means = totals.div(totals.sum(axis=1), axis=0).add_prefix("weight_")
    shares = router.pivot_table("exposure", "sample", "modality", sort=False)
    return means.join(shares.add_prefix("exposure_")).reset_index()


def _router_local(run: Run, _: str) -> pd.DataFrame:
    rows = run.table("utility").merge(run.table("bins"), how="left")
    rows = rows.astype({"first_row": "Int64", "last_row": "Int64"})
    return rows.assign(visible=rows.first_row.notna())


def _segments(run: Run, _: str) -> pd.DataFrame:
    """Here a score is the sum over the segment's bins, and `drop` what hiding it costs."""
    keys, rows = ["sample", "output", "modality"], run.table("segments")
    bins = rows[[*keys, "first_bin", "last_bin"]].reset_index().merge(run.table("local"), on=keys)
    sums = bins.query("first_bin <= bin <= last_bin").groupby("index").delta.sum()
    totals = rows.join(run.table("shapley").groupby(keys[:2]).value.sum(), on=keys[:2]).value
    signs = np.where((rows.output == "intensity") & (totals < 0), -1, 1)
    rows = rows.assign(drop=rows.score, score=signs * sums / len(run.recorded["widths"]))
    rows["direction"] = np.sign(rows.score).map({1: "supporting", -1: "opposing", 0: "neutral"})
    rows["rank"] = (
        rows.assign(size=-rows.score.abs()).groupby(keys)["size"].rank("first").astype(int)
    )
    return rows.drop(columns=["first_char", "last_char", "frame"])


def _faithfulness(run: Run, ranking: str) -> pd.DataFrame:
    rows = run.table("faithfulness")
    rows = rows[rows.method == ranking].drop(columns="method")
    random = rows[rows.draw > 0].groupby(["sample", "output"])[list(MEASURES)].mean()
    top = rows[rows.draw == 0].drop(columns="draw")
    return top.join(random.add_prefix("random_"), on=["sample", "output"])


def _write_cards(folder: Path, run: Run) -> None:
    """E2's cards. E0's are in its run folder."""
    cards, profiles, frames = (folder / name for name in _FOLDERS)
    frames.mkdir(exist_ok=True)

    def short_name(path: str) -> str:
        """Without the sample's number, what is left is the name of its own file."""
        return PurePosixPath(path).name.partition("-")[2]

    for sample, card in read_cards(run, run.table("predictions")["sample"].tolist()).items():
        stem = short_name(card.prediction["card"]).removesuffix(".md")
        with plot_style(), replacing(profiles / f"{stem}.png") as scratch:
            card_figure(card, None).savefig(scratch, format="png")
        for path, _ in card.frames():
            write_bytes(frames / short_name(path), (run.path / path).read_bytes())
        places = {cards / f"{stem}.md": "../"}
        if sample == run.metrics["typical_sample"]:
            places[folder / "typical_explanation_card.md"] = ""
        for place, up in places.items():
            links = {path: f"{up}{frames.name}/{short_name(path)}" for path, _ in card.frames()}
            write_bytes(place, as_markdown(card, f"{up}{profiles.name}/{stem}.png", links).encode())
