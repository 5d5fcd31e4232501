"""The codes study's report."""

import math
from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import Any

import pandas as pd

from counterprobe.codes.method.splits import plural
from counterprobe.codes.report import figures
from counterprobe.codes.report.logos import logos_figure
from counterprobe.codes.report.opening import kmer_of, opening, readings, subtitle
from counterprobe.codes.results.comparisons import LABEL, accuracies
from counterprobe.codes.results.findings import CONTROLS
from counterprobe.codes.tables import QUANTISERS, candidates_in
from counterprobe.report import (
    Block,
    Page,
    Plot,
    Section,
    Table,
    Text,
    amount,
    counted,
    number,
    percent,
    shortened,
)
from counterprobe.runs import StoredRun

_ROWS_SHOWN = 200
_TEST = ["effect", "low", "high", "p", "verdict"]
_METRICS = {
    "accuracy": "The code names the k-mer; an unseen code is a miss",
    "covered_accuracy": "The same among rows whose code was seen in training",
    "coverage": "Rows whose code was seen in training",
    "transfer_control_accuracy": f"Accuracy of {CONTROLS['transfer']}",
    "shuffled_accuracy": f"Accuracy of {CONTROLS['shuffle']}",
    "untrained_accuracy": f"Accuracy of {CONTROLS['pretraining']}",
    "letter_accuracy": f"Accuracy of {CONTROLS['over_letter']}",
    "constant_accuracy": "Always answering the commonest training k-mer",
}
_HEADINGS = {
    "value": "real codes",
    "accuracy": "real codes",
    "control_accuracy": "control",
    "bits": "real codes",
    "control_bits": "control",
    "effect": "difference",
    "codes_used": "codes in use",
    "pnmi": "PNMI",
    "probe_bits": "linear probe",
    "share_kept": "kept by the codes",
    "training_class": "class in training",
}
_SCORES = ("value", "control", "bits", "control_bits", "probe_bits")
_SHARES = ("coverage", "purity", "share", "share_kept", "accuracy", "control_accuracy")


def describe(run: StoredRun) -> Page:
    findings, facts = run.findings, run.recorded
    carried = [
        n for n, found in findings.items() if n.startswith(LABEL) and found.verdict == "above"
    ]
    sections = [_headline(run), _candidates(run), _labels(run)]
    sections += [_letters(run)] if facts["k"] else []
    return Page(
        "Are the codes a vocabulary or a hash?",
        subtitle(run),
        [*sections, _sweep(run), _split(run), _codebook(run)],
        list(_method(run)),
        list(_caveats(run)),
        headlines=list(dict.fromkeys([next(iter(findings)), *carried[:2]])),
        opening=opening(run),
        readings=readings(run),
    )


def _numbers(rows: pd.DataFrame, caption: str, *, bits: bool, **headings: str) -> Table:
    units = dict.fromkeys(_SCORES, "bits" if bits else "%") | dict.fromkeys(_SHARES, "%")
    units["effect"] = "bits" if bits else "points"
    return Table(rows, caption, headings=_HEADINGS | headings, units=units)


def _of_best(run: StoredRun) -> str:
    return f" The codes are those of {run.metrics['shown']}." if "shown" in run.metrics else ""


def _pairs(run: StoredRun, finding: str) -> pd.DataFrame:
    """Each held-out group's score with the real codes, and with the finding's control."""
    if "scores" not in run.tables:
        target, drawn = accuracies(groups := run.table("groups"), run.table("controls"))
        columns = {"value": target, "control": drawn["transfer"].mean(axis=1)}
        return pd.DataFrame({"group": sorted(set(groups["group"])), **columns})
    names = [each.name for each in candidates_in(run.recorded)]
    scores, shown = run.table("scores"), names.index(run.metrics.get("shown", names[0]))
    scores = scores[(scores["finding"] == finding) & (scores["codes"] == shown)]
    side = scores["draw"].lt(0).map({True: "value", False: "control"}).rename("side")
    means = scores.groupby(["group", side])["score"].mean().unstack()
    return means[["value", "control"]].reset_index()


def _headline(run: StoredRun) -> Section:
    metrics, findings, unit, k = run.metrics, run.findings, run.recorded["unit"], run.recorded["k"]
    first = next(iter(findings))
    if k:
        names = {n: findings[n].control or CONTROLS[n] for n in findings if n in CONTROLS}
        what, measure = f"How often a code names {kmer_of(run)}", f"{k}-mer accuracy"
    else:
        names = {name: name.removeprefix(LABEL) for name in findings}
        what, measure = "How much a code tells about the label", f"Bits about {names[first]}"
    gains = pd.DataFrame({"name": name, **asdict(findings[n])} for n, name in names.items())
    gains, each = gains[["name", *_TEST]], "control" if k else "label"
    plot = Plot(
        "accuracy" if k else "bits",
        figures.gain_figure(pairs := _pairs(run, first), gains, measure, unit),
        f"{what}. First, each held-out {unit} against its own control.{_of_best(run)} Second, the "
        f"mean gain for each {each}.",
        [
            _numbers(gains, f"The gain for each {each}", bits=not k, name=each),
            _numbers(pairs, f"Each held-out {unit}", bits=not k),
        ],
    )
    if not k:
        return Section("Labels in unseen records", [plot])
    rows = [
        (meaning, float(metrics[name])) for name, meaning in _METRICS.items() if name in metrics
    ]
    pooled = Table(
        pd.DataFrame(rows, columns=["measure", "share"]),
        f"The same pooled over all {metrics['held_out_rows']:,} held-out rows. These differ a "
        f"little from the figures above, which give each {unit} the same weight",
        folded=True,
        units={"share": "%"},
    )
    rule = Text(
        f"A common rule of thumb says “{metrics['usual_rule']}”, because the codes score "
        f"{number(metrics['lift'])} times as high as codes shuffled over all positions. It decides "
        "nothing here, because a code that knows only its own letter passes it too."
    )
    return Section("Accuracy on unseen sequences", [plot, pooled, rule])


def _candidates(run: StoredRun) -> Section:
    name = "layers" if "layers" in run.tables else "codebooks"
    if name not in run.tables:
        return Section("Layers", [])
    table, k = run.table(name), run.recorded["k"]
    plots: list[Block] = []
    for finding in (n for n in run.findings if n == "transfer" or n.startswith(LABEL)):
        rows, bits = table[table["finding"] == finding], finding != "transfer"
        label = shortened(finding.removeprefix(LABEL), 24)
        measure = f"Bits about {label}" if bits else f"{k}-mer accuracy (%)"
        rows = rows.dropna(axis=1, how="all")
        series, x = _series(rows)
        more = [n for n in ("probe_bits", "purity", "pnmi", "coverage", "codes_used") if n in rows]
        columns = ["codes", "value", "control", *_TEST, *more]
        plots.append(
            Plot(
                f"{name}-{len(plots) + 1}" if plots else name,
                figures.curve_figure(series, x, measure),
                f"{measure.removesuffix(' (%)')} in held-out data. Bars are 95 % intervals of the "
                f"difference from the control, and hold for all {len(rows)} sets of codes at once.",
                [_numbers(rows[columns], "Each set of codes", bits=bits)],
            )
        )
    title = "Codebooks" if name == "codebooks" else "Layers" if "layer" in table else "Quantisers"
    return Section(title, plots)


def _series(rows: pd.DataFrame) -> tuple[dict[str, pd.DataFrame], str]:
    if "last_codebook" in rows:
        rows = rows.assign(x=rows["last_codebook"])
        alone, prefix = rows["first_codebook"] == rows["x"], rows["first_codebook"] == 1
        return {"Each alone": rows[alone], "With all before it": rows[prefix]}, "Codebook"
    if "layer" not in rows:
        return {"": rows.assign(x=rows["codes"])}, "Quantiser"
    by_quantiser = rows.assign(x=rows["layer"]).groupby("quantiser", sort=False)
    return {QUANTISERS[name]: own for name, own in by_quantiser}, "Layer"


def _labels(run: StoredRun) -> Section:
    if "labels" not in run.tables:
        return Section("Labels", [])
    blocks: list[Block] = []
    pairs = (
        run.table("label_codes").groupby("label", sort=False) if "label_codes" in run.tables else ()
    )
    # Each label has its own best set of codes.
    best = run.table("labels").set_index("label").get("codes")
    for name, own in pairs:
        shares = figures.class_shares(own.drop(columns="label"))
        blocks.append(
            Plot(
                f"labels-{len(blocks) + 1}" if blocks else "labels",
                figures.label_figure(shares, name),
                f"Which codes go with which class of “{name}”, in the first fold's held-out rows. "
                f"Each column is one of the {own['code'].nunique()} most used codes, and the "
                f"{shares['class'].nunique()} commonest classes are shown. Codes are sorted by "
                "their class in training, so a meaning that carries over forms a dark diagonal."
                + ("" if best is None else f" The codes are those of {best[name]}."),
                [_numbers(shares, "Held-out rows by code and class", bits=False)],
            )
        )
    caption = "What a code tells about each label, against the control that its finding names."
    if run.recorded["alphabet"] in ("rna", "dna"):
        caption += " A structure's classes are paired and unpaired."
    tables: list[Block] = [_numbers(run.table("labels"), caption, bits=True)]
    if "purity" in run.tables:
        tables.append(_purity(run.table("purity")))
    if "classes" in run.tables:
        caption = (
            "The bits for each class, on its own held-out rows, commonest first. A rare class has "
            "more bits to gain. These figures describe, and are not tested"
        )
        classes = run.table("classes").groupby("label").head(_ROWS_SHOWN)
        tables.append(replace(_numbers(classes, caption, bits=True), folded=len(classes) > 12))
    return Section("Which codes go with which labels", [*blocks, *tables])


def _purity(purity: pd.DataFrame) -> Table:
    measures = ("purity", "pnmi", "accuracy")
    columns = [name for measure in measures for name in (measure, f"control_{measure}")]
    return Table(
        purity[["label", "entropy", *columns]],
        "On the held-out rows. Purity is the share of rows that have their code's commonest class, "
        "and PNMI the share of the label's entropy that the code accounts for. Both grow with the "
        "vocabulary even for noise, so read them beside the control's. Accuracy takes each code's "
        "class from the training rows, and does not grow that way.",
        headings={"pnmi": "PNMI"}
        | {f"control_{m}": f"control's {m.replace('pnmi', 'PNMI')}" for m in measures},
        units={name: "%" for name in columns if "pnmi" not in name} | {"entropy": "bits"},
    )


def _letters(run: StoredRun) -> Section:
    metrics, k, offsets, ladder = (
        run.metrics,
        run.metrics["k"],
        *map(run.table, ("offsets", "ladder")),
    )
    real, control = metrics["accuracy"], metrics["transfer_control_accuracy"]
    lines = [(f"store {counted(n, 'letter')}", own) for n, own in ladder.itertuples(index=False)]
    lines += [("real", real), (CONTROLS["transfer"], control)]
    by_offset = Plot(
        "offsets",
        figures.offsets_figure(offsets, k, metrics.get("direction") == "backward"),
        "First, what a code tells of the letter at each offset. Second, the same less the "
        "control. Bars are 95 % intervals of that difference, and hold for all offsets at once. "
        "The control keeps each code's letter, so at offset 0 it is the same by construction. "
        f"Where position explains over a third of the gain, it keeps that too.{_of_best(run)}",
        [_numbers(offsets, "Bits at each offset", bits=True)],
    )
    by_letters = Plot(
        "ladder",
        figures.letters_figure(ladder, real, control, k),
        f"The codes are as accurate as codes that store about {metrics['letters_known']:.1f} of "
        f"the {counted(k, 'letter')} exactly. These accuracies are pooled over rows.",
        [
            _numbers(
                pd.DataFrame(lines, columns=["codes", "share"]), "Each kind of code", bits=False
            )
        ],
    )
    return Section("Which letters the codes know", [by_offset, by_letters])


def _sweep(run: StoredRun) -> Section:
    if "sweep" not in run.tables:
        return Section("Vocabulary size", [])
    sweep, k = run.table("sweep"), run.recorded["k"]
    about = "" if k else f", and scored on “{next(iter(run.findings)).removeprefix(LABEL)}”"
    caption = (
        f"A quantiser was fitted at each size{about}. Bars are 95 % intervals of the difference "
        "from the control. They hold for all sizes at once, so they are wider than the finding's."
    )
    numbers = _numbers(sweep, "Each size", bits=not k)
    return Section(
        "Vocabulary size", [Plot("sweep", figures.sweep_figure(sweep, k), caption, [numbers])]
    )


def _split(run: StoredRun) -> Section:
    facts, sequences, groups = run.recorded, run.table("sequences"), run.table("groups")
    how = {"family": f"by {facts['unit']}", "similarity": "by similarity", "random": "at random"}
    text = (
        f"The {'sequences' if facts['k'] else 'records'} were split {how[facts['split']]}, and "
        f"{(sequences['fold'] >= 0).sum():,} of {len(sequences):,} were held out, in "
        f"{counted(sequences['fold'].max() + 1, 'fold')}."
    )
    if facts["k"]:
        text += f" Of those, {percent(facts['leakage'])} share a 20-mer with their training set."
    text += "".join(f" {read}" for read in run.metrics.get("summaries", {}).values())
    if layout := facts.get("layout"):
        text += f" The file was read in the layout “{layout}”."
    if count := facts.get("ambiguous_windows"):
        text += (
            f" {counted(count, 'position')} had an ambiguous letter in their k-mer, and so no "
            "target."
        )
    for name, label in facts["labels"].items():
        if unlabelled := facts["letters"] - label["rows"]:
            text += (
                f" {unlabelled:,} of the {facts['letters']:,} rows have no “{name}”, and are left "
                "out of its finding."
            )
    shown = groups.drop(columns=["covered", "constant_hits"], errors="ignore").nlargest(
        _ROWS_SHOWN, "rows"
    )
    caption = f"The held-out {plural(facts['unit'])}, largest first"
    if len(groups) > _ROWS_SHOWN:
        caption += "; tables/groups.parquet has all"
    return Section(
        "The split", [Text(text), Table(shown, caption, folded=True, units={"accuracy": "%"})]
    )


def _codebook(run: StoredRun) -> Section:
    metrics = run.metrics
    among = f" of {metrics['vocabulary']:,}" if "vocabulary" in metrics else ""
    bitrate = (
        f", a bitrate of {number(metrics['bitrate'])} bits a second" if "bitrate" in metrics else ""
    )
    blocks: list[Block] = [
        Text(
            f"The training rows use {metrics['codes_used']:,}{among} codes, about as evenly as if "
            f"there were {number(metrics['perplexity'])} equally common ones (the perplexity). "
            f"That is {amount(math.log2(metrics['perplexity']), 'bits')} a code{bitrate}. A hash "
            f"scores as high.{_of_best(run)}"
        )
    ]
    if "examples" in run.tables:
        caption = "The most used codes in their context, in held-out records. [ ] marks the place"
        rows = run.table("examples").astype({"code": str})
        blocks.append(Table(rows.loc[:, rows.ne("").any()], caption, headings={"id": "record"}))
    if "logos" in run.tables:
        counts = run.table("logos")
        caption = (
            "The letters around the most used codes, in held-out sequences. A tall letter is one "
            "that the code predicts. A hash shows only the low stacks that uneven composition "
            "gives at every offset."
        )
        wide = counts.pivot(index=["code", "offset"], columns="letter", values="rows").reset_index()
        blocks.append(
            Plot("logos", logos_figure(counts), caption, [Table(wide, "Rows with each letter")])
        )
    return Section("The codebook", blocks)


def _method(run: StoredRun) -> Iterator[str]:
    settings, facts = run.settings, run.recorded
    if settings["codes"] is None:
        yield from _quantisers(settings, facts, run.metrics["vocabulary"])
    if "pretraining" in run.findings:
        yield (
            f"For the pretraining control, the encoder was given fresh random weights "
            f"{counted(settings['twins'], 'time')}, each with a quantiser and a table of its own."
        )
    drawn = f"Each control was drawn {counted(settings['shuffles'], 'time')}"
    if facts["k"]:
        yield (
            f"At each code's positions in the training sequences, {kmer_of(run)} were counted. A "
            "table gives the code the most frequent, and is scored on held-out sequences. For the "
            "transfer control, the codes were permuted among positions of the same sequence and "
            "the same letter, and the table was fitted again. For the shuffle control, the "
            f"training codes were permuted over all positions. {drawn}, and for bits at most 10 "
            "times."
        )
    else:
        yield (
            "For the control, each record was given the codes of another record at the same "
            "times: one of similar length and, where its group has eight or more, of the same "
            f"group. The counts were then made again. {drawn}."
        )
    if "bits_per_code" in run.metrics:
        yield (
            "Codes were also exchanged between records at the same distance from the start or the "
            "end, at the same share of the record, and between records of like length. Where that "
            "explains over a third of the gain, it is the control."
            + " The k-mers that start and that end at a position were both tested, with a "
            "correction for choosing one." * (facts["k"] > 1)
        )
    if any(name.startswith("probe_bits_") for name in run.metrics):
        yield (
            "The linear probe is a logistic regression on the standardised embeddings of the "
            "training rows, whose penalty one half of the training groups chose for the other."
        )
    yield (
        "Bits are the mean of log2(p(class | code) / p(class)) on held-out rows, with both "
        "probabilities counted on the training rows and the first shrunk towards the second."
        + " Purity and PNMI follow Hsu et al. (2021)."
        * ("purity" in run.tables)
    )
    yield (
        f"Scores were compared {facts['unit']} by {facts['unit']}, as differences, with a "
        "two-sided resampling test. Since one table serves them all, the effect must also exceed "
        "the spread of the control draws, by a t test. The larger p and wider interval are given."
    )


def _quantisers(settings: dict[str, Any], facts: dict[str, Any], vocabulary: int) -> Iterator[str]:
    training = settings["training"]
    kinds = {each.quantiser or "fsq" for each in candidates_in(facts)}
    ways = {
        "fsq": f"by finite scalar quantisation (FSQ; Mentzer et al. 2023) with levels "
        f"{', '.join(map(str, training['levels']))}, in an autoencoder fitted for "
        f"{training['steps']:,} steps of {training['batch_rows']:,} rows",
        "kmeans": f"by mini-batch k-means (Sculley 2010) with up to {vocabulary:,} centres",
    }
    text = (
        f"Each position's embedding ({facts['width']} wide) was quantised "
        f"{', and also '.join(way for kind, way in ways.items() if kind in kinds)}. Fitting used "
        "training rows only."
    )
    if (starts := training.get("starts") or 1) > 1:
        text += f" Of {starts} starts, the one with the least training error was kept."
    yield text


def _caveats(run: StoredRun) -> Iterator[str]:
    settings, findings, k = run.settings, run.findings, run.recorded["k"]
    if k and findings["transfer"].verdict == "above":
        yield (
            "Naming nearby letters does not show that the codes carry structure or function, or "
            "that a language model can use them."
        )
    if any(n.startswith(LABEL) and found.verdict == "above" for n, found in findings.items()):
        beyond = "the neighbouring letters" if k else "whether there is any sound"
        yield (
            f"A code can tell about a label through anything that goes with it, such as {beyond}. "
            "The size of the gain says how much it knows."
        )
    if any(found.verdict == "negligible" for found in findings.values()):
        yield "A negligible gain is that of a table learnt from these data, on single codes."
    if "shown" in run.metrics:
        yield (
            "The best set of codes was chosen on the held-out data. Its verdict allows for that, "
            "but its score may be a little too high."
        )
    if settings["encoder"]:
        yield (
            "Held-out data are new to the quantiser and the table, but the encoder may have been "
            "trained on them."
            + " Where one token spans several letters, its code can know them without any learning."
            * bool(k)
        )
    if "pretraining" in findings:
        yield (
            "Untrained encoders can also lose by spreading their rows over more codes, so beating "
            "them shows context only together with the first finding."
        )
    else:
        yield (
            "The codes were not compared with an untrained encoder's, so what any network passes "
            "on is not ruled out."
        )
    if settings["codes"]:
        yield "The tokenizer that made these codes may have seen the held-out data."
