"""From the counts of all folds to an outcome, for a run and for plain arrays alike."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import pandas as pd

from counterprobe.codes.method.knowledge import letters_known, usage
from counterprobe.codes.method.splits import plural
from counterprobe.codes.results.comparisons import (
    ENOUGH_COVERAGE,
    LABEL,
    OF_THE_ENTROPY,
    Comparison,
    bits_per_row,
    comparisons_of,
    coverage,
    label_bits,
)
from counterprobe.codes.results.findings import findings_of, metrics_of
from counterprobe.codes.tables import (
    FOLDS,
    LETTER,
    ONE_SIDED,
    QUANTISERS,
    STUCK,
    SWEEP,
    Candidate,
    Frames,
    candidates_in,
    facing,
    joined,
    untrained_stage,
)
from counterprobe.report import listed, percent
from counterprobe.runs import Outcome, Result, StoredRun
from counterprobe.stats.verdicts import columns_of

_COLLAPSED = 0.01
_LEAKAGE_TO_WARN_OF = 0.2
_AS_THEY_ARE = ("groups", "controls", "codebook", "letter_hits", "logos", "examples")


def conclude(run: StoredRun) -> Outcome:
    settings, facts = run.settings, run.recorded
    folds, names = facts["folds"], candidates_in(facts)
    results = list(run.results(FOLDS))
    for draw in range(settings["twins"]):
        # In a partial run, an untrained encoder or a size counts only once it has every fold.
        if len(found := list(run.results(untrained_stage(draw)))) == folds * len(names):
            results += found
    candidates = list(_by_task(results, folds).values())
    outcome = summarise(candidates, facts, settings["seed"])
    metrics, tables = dict(outcome.metrics), dict(outcome.tables)
    warnings = [*outcome.warnings, *facts["input_warnings"]]
    if (column := facts.get("grouped_by")) and facts["split"] == "family":
        metrics["summaries"] = {"split": f"Records with the same “{column}” stayed together."}
    if settings["codes"] is None:
        metrics["vocabulary"] = vocabulary = math.prod(settings["training"]["levels"])
        warnings += _fit_warnings(dict(zip(names, candidates, strict=True)), vocabulary, facts)
        if "fits" in candidates[0]:
            tables["fits"] = pd.concat([each["fits"] for each in candidates], ignore_index=True)
        if sizes := _by_task(run.results(SWEEP), folds):
            tables["sweep"] = _sweep(sizes | {vocabulary: candidates[0]}, facts, settings["seed"])
    return replace(outcome, metrics=metrics, tables=tables, warnings=warnings)


def _by_task(results: Iterable[Result], folds: int) -> dict[int, Frames]:
    """The frames of each candidate or size that has all its folds."""
    parts = defaultdict(list)
    for result in results:
        parts[result.key // folds].append({n: t.to_pandas() for n, t in result.tables.items()})
    return {task: joined(own) for task, own in parts.items() if len(own) >= folds}


def summarise(candidates: Sequence[Frames], facts: Mapping[str, Any], seed: int) -> Outcome:
    """The findings, metrics, tables and warnings from the counts of each set of codes."""
    comparisons, names = comparisons_of(candidates, facts, seed), candidates_in(facts)
    headline = next(iter(comparisons.values()))
    named = {n: facing(own, headline.backwards) for n, own in zip(names, candidates, strict=True)}
    frames = named[names[headline.shown]]
    tables = {name: frames[name] for name in _AS_THEY_ARE if name in frames}
    groups, metrics = frames["groups"], dict[str, Any](usage(frames["codebook"]))
    metrics |= {"coverage": coverage(frames), "held_out_rows": int(groups["rows"].sum())}
    metrics |= {"held_out_groups": groups["group"].nunique()}
    metrics["bits_per_code"] = math.log2(metrics["perplexity"])
    if facts.get("rate"):
        metrics["bitrate"] = metrics["bits_per_code"] * facts["rate"]
    if facts["k"]:
        metrics["direction"] = "backward" if headline.backwards else "forward"
        _add_kmers(metrics, tables, frames, facts, seed)
    for name in sorted(name for name in comparisons if name.startswith(LABEL)):
        _add_label(metrics, tables, name.removeprefix(LABEL), comparisons[name], candidates, facts)
    if len(names) > 1:
        metrics["shown"] = names[headline.shown].name
        tables["layers" if names[0].quantiser else "codebooks"] = _by_candidate(comparisons, named)
    tables["scores"] = _scores(comparisons)
    warnings = [*_warnings(comparisons, facts), *_coverage_warnings(named)]
    return Outcome(findings_of(comparisons, facts, tables), metrics, tables, warnings)


def _add_kmers(
    metrics: dict[str, Any], tables: Frames, frames: Frames, facts: Mapping[str, Any], seed: int
) -> None:
    groups = frames["groups"]
    metrics |= metrics_of(groups, frames["controls"])
    metrics |= {name: facts[name] for name in ("k", "leakage", "ambiguous_windows")}
    tables["groups"] = groups.assign(accuracy=groups["hits"] / groups["rows"])
    totals = frames["letter_hits"].groupby("letters")[["hits", "rows"]].sum()
    by_letters = (totals["hits"] / totals["rows"]).rename("accuracy")
    metrics["letter_accuracy"] = float(by_letters[1])
    if "logos" in frames:
        sums = frames["bits"][frames["bits"]["label"] == LETTER]
        scored, offsets, bits = bits_per_row(sums, "offset")
        clocks = frames.get("letter_position_bits")
        placed = None if clocks is None else bits_per_row(clocks, "offset")[2][:, 1:]
        found = Comparison.of(scored, bits[:, 0], bits[:, 1:], seed, placed=placed, in_bits=True)
        tables["offsets"] = pd.DataFrame({"offset": offsets, **_bit_columns(found)})
        tables["ladder"] = by_letters.reset_index()
        metrics["letters_known"] = letters_known(by_letters.to_numpy(), metrics["accuracy"])


def _bit_columns(found: Comparison) -> dict[str, Any]:
    return {
        "bits": found.target.mean(axis=0),
        "control_bits": found.controls.mean(axis=(0, 1)),
        **columns_of(found.result),
        "groups": len(found.target),
    }


def _add_label(
    metrics: dict[str, Any],
    tables: Frames,
    name: str,
    found: Comparison,
    candidates: Sequence[Frames],
    facts: Mapping[str, Any],
) -> None:
    """A label's rows of each table, all for the codes of its finding."""
    frames = candidates[found.shown]
    row = pd.DataFrame({"label": name, **_bit_columns(found)}).iloc[found.shown].to_dict()
    if len(candidates) > 1:
        row = {"label": name, "codes": candidates_in(facts)[found.shown].name} | row
    purity = _purity(frames, name)
    metrics |= {f"{measure}_{name}": purity[measure] for measure in ("purity", "pnmi")}
    if "probe" in frames:
        probe = float(label_bits([frames], "probe", name)[1].mean())
        is_read = probe > OF_THE_ENTROPY * facts["labels"][name]["entropy"]
        kept = max(row["bits"], 0) / probe if is_read else math.nan
        row |= {"probe_bits": probe, "share_kept": kept}
        metrics |= {f"probe_bits_{name}": probe, f"share_kept_{name}": kept}
    parts = {"labels": pd.DataFrame([row]), "purity": pd.DataFrame([{"label": name, **purity}])}
    if "label_codes" in frames:
        parts["label_codes"] = frames["label_codes"][frames["label_codes"]["label"] == name]
    if "classes" in frames:
        own = frames["classes"][frames["classes"]["label"] == name]
        sums = own.groupby(["label", "class"], as_index=False).sum()
        means = {column: sums[column] / sums["rows"] for column in ("bits", "control_bits")}
        parts["classes"] = sums.assign(**means).sort_values("rows", ascending=False, kind="stable")
    tables |= joined([{table: tables[table] for table in parts if table in tables}, parts])


def _purity(frames: Frames, label: str) -> dict[str, float]:
    """Each fold has codes of its own, so the folds are measured apart and averaged by rows."""
    folds = [row for row in frames["purity"].to_dict("records") if row["label"] == label]
    rows = [fold["rows"] for fold in folds]
    measures = (name for name in folds[0] if name not in ("label", "fold", "rows"))
    means = {name: np.average([f[name] for f in folds], weights=rows) for name in measures}
    # Where a fold holds out one class, any codes at all are pure.
    mixed = [fold for fold in folds if fold["entropy"] > 0]
    for name in ("purity", "pnmi", "control_purity", "control_pnmi"):
        values, weights = [fold[name] for fold in mixed], [fold["rows"] for fold in mixed]
        means[name] = np.average(values, weights=weights) if mixed else np.nan
    return {"rows": sum(rows), **means}


def _by_candidate(
    comparisons: Mapping[str, Comparison], candidates: Mapping[Candidate, Frames]
) -> pd.DataFrame:
    """Every finding for each layer and quantiser, or for each codebook and prefix."""
    about = pd.DataFrame(
        {
            "codes": name.name,
            **asdict(name),
            "coverage": coverage(frames),
            **usage(frames["codebook"]),
        }
        for name, frames in candidates.items()
    ).dropna(axis=1)
    parts = []
    for name, found in comparisons.items():
        means = {"value": found.target.mean(axis=0), "control": found.controls.mean(axis=(0, 1))}
        part = about.assign(finding=name, **means, **columns_of(found.result))
        if name.startswith(LABEL):
            label, every = name.removeprefix(LABEL), list(candidates.values())
            part = part.join(pd.DataFrame(_purity(own, label) for own in every)[["purity", "pnmi"]])
            if "probe" in every[0]:
                part["probe_bits"] = label_bits(every, "probe", label)[1].mean(axis=(0, 1))
        parts.append(part)
    return pd.concat(parts, ignore_index=True)


def _scores(comparisons: Mapping[str, Comparison]) -> pd.DataFrame:
    """For `compare`: each group's score with the real codes (draw −1) and with each control."""
    parts = []
    for name, found in comparisons.items():
        if name == "transfer" or name.startswith(LABEL):
            values = np.concatenate([found.target[:, None], found.controls], axis=1)
            levels = [[name], found.groups, range(-1, values.shape[1] - 1), range(values.shape[2])]
            index = pd.MultiIndex.from_product(levels, names=["finding", "group", "draw", "codes"])
            parts.append(pd.DataFrame({"score": values.ravel()}, index).reset_index())
    return pd.concat(parts, ignore_index=True)


def _sweep(sizes: dict[int, Frames], facts: Mapping[str, Any], seed: int) -> pd.DataFrame:
    """The headline's comparison at each size, corrected for looking at all of them."""
    order, measure = sorted(sizes), "accuracy" if facts["k"] else "bits"
    first = dict(itertools.islice(facts["labels"].items(), 0 if facts["k"] else 1))
    found, *_ = comparisons_of([sizes[n] for n in order], {**facts, "labels": first}, seed).values()
    rows = pd.DataFrame({"vocabulary": size, **usage(sizes[size]["codebook"])} for size in order)
    means = found.target.mean(axis=0), found.controls.mean(axis=(0, 1))
    columns = dict(zip((measure, f"control_{measure}"), means, strict=True))
    return rows.assign(**columns, **columns_of(found.result))


def _warnings(comparisons: Mapping[str, Comparison], facts: Mapping[str, Any]) -> Iterator[str]:
    units = plural(facts["unit"])
    if facts.get("leakage", 0) > _LEAKAGE_TO_WARN_OF:
        yield (
            f"{percent(facts['leakage'])} of the held-out sequences share a 20-mer with "
            "training, so codes that merely memorise can pass. Use --split similarity."
        )
    if count := facts.get("joined_by_copies"):
        yield (
            f"Copies are not independent evidence, so {units} that share a record, or a stretch of "
            f"sequence, count as one. That leaves {count:,} fewer."
        )
    for name, label in facts["labels"].items():
        if label["classes"] < 2:
            yield f"The label “{name}” has only one class, so it has no finding."
        elif LABEL + name not in comparisons:
            yield ONE_SIDED.format(name)
        elif not label["varies_in_groups"]:
            unit, own = ("sequence", "sequences") if facts["k"] else ("group", "groups")
            yield (
                f"The label “{name}” never varies within a {unit}, and the control moves codes "
                f"within {own}, so it cannot test this label. Give the records without their "
                f"{own} to ask whether the codes know it."
            )


def _coverage_warnings(candidates: Mapping[Candidate, Frames]) -> Iterator[str]:
    shares = {name: coverage(frames) for name, frames in candidates.items()}
    if low := {name: share for name, share in shares.items() if share < ENOUGH_COVERAGE}:
        which = f" for {listed(name.name for name in low)}" if len(shares) > 1 else ""
        yield (
            f"Coverage has collapsed{which}: at most {percent(max(low.values()))} of the held-out "
            "rows have a code that training saw. A poor result there shows that there are too few "
            "rows for so many codes, not that the codes mean nothing."
        )


def _fit_warnings(
    candidates: Mapping[Candidate, Frames], vocabulary: int, facts: Mapping[str, Any]
) -> Iterator[str]:
    def which(chosen: Sequence[Candidate]) -> str:
        return f" ({listed(name.name for name in chosen)})" if len(candidates) > 1 else ""

    used = {name: usage(frames["codebook"])["codes_used"] for name, frames in candidates.items()}
    least = max(2, _COLLAPSED * min(vocabulary, facts["letters"]))
    if few := [name for name in candidates if used[name] < least]:
        yield (
            f"The quantiser uses only {max(used[name] for name in few):,} of its {vocabulary:,} "
            f"codes{which(few)}. Either the embeddings hold few distinct rows, or an FSQ fit "
            "collapsed: try a lower --learning-rate."
        )
    if stuck := [
        name for name, f in candidates.items() if "fits" in f and f["fits"]["stuck"].any()
    ]:
        yield STUCK.format(which(stuck))
    if vocabulary > facts["letters"] / 2 and any(name.quantiser == "kmeans" for name in candidates):
        yield (
            f"There are too few rows ({facts['letters']:,}) for {vocabulary:,} "
            f"{QUANTISERS['kmeans']} centres, so most codes stand for one training row. Choose a "
            "smaller vocabulary, such as --levels 10,10 for 100."
        )
