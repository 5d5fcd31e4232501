"""The grounding study's report. A probe's own figure or table is one more line in `SECTIONS`."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import pandas as pd

from counterprobe.grounding.method.probe import Description
from counterprobe.grounding.method.probes import stored_probes
from counterprobe.grounding.method.readouts import ACCURACY, readout_named
from counterprobe.grounding.report import plots, repairs
from counterprobe.grounding.report.descriptions import descriptions
from counterprobe.grounding.report.method import caveats, lead_in_notes, method
from counterprobe.grounding.report.previews import stored_previews, to_jpeg
from counterprobe.grounding.report.questions import answered, cards, question_list
from counterprobe.grounding.results.answers import in_words
from counterprobe.grounding.results.findings import CONTROL_KINDS, turned_wrong
from counterprobe.grounding.results.repairs import PLAIN, VS_PLAIN
from counterprobe.grounding.results.stored import stored_samples
from counterprobe.report import (
    Block,
    News,
    Opening,
    Page,
    Plot,
    Reading,
    Section,
    Table,
    Text,
    bound,
    capitalised,
    counted,
    grounds,
    listed,
    percent,
    shortened,
    to_settle,
)
from counterprobe.report.page import is_tested
from counterprobe.report.style import can_wrap
from counterprobe.runs import Finding, StoredRun

DEMO_CREDIT = (
    "The demo's labels and boxes are model-labelled. Photographs: NASA, SpaceX, the United States "
    "Navy, Brooklyn Museum, Lav Varshney, Stefan van der Walt, Rachel Michetti and Mikael "
    "Häggström (public domain or CC0); danielbuechele and vultilion on Flickr (CC BY 2.0), "
    "downsized."
)
_ANSWER, _INSIDE = "What the answer depends on", "What happens inside the model"
_REPAIRS = "Does a repair help?"
_MOST_LISTED = 200


def describe(run: StoredRun) -> Page:
    probes, samples = stored_probes(run), stored_samples(run)
    readings = _readings(run, probes, samples)
    model = str(run.recorded.get("model_name", run.settings["model"]))
    model, source = Path(model).name or model, Path(str(run.settings["questions"]))
    is_demo = source.parts[-3:] == ("grounding", "demo", "questions.jsonl")
    on_answers = [
        name for name, reading in readings.items() if reading.group in (_ANSWER, _REPAIRS)
    ]
    headlines = on_answers or [probe.name for probe in probes if probe.name in readings]
    return Page(
        title=f"Does a repair help {model}?"
        if all(probe.repair for probe in probes)
        else f"What do {model}'s answers depend on?",
        subtitle=f"{counted(len(samples), 'question')} on "
        f"{_clusters(run, samples)} from "
        f"{'the demo' if is_demo else source.name}"
        + (f", read as {layout}" if (layout := run.recorded.get("layout")) else ""),
        sections=[
            Section(title, [_titled(block, probes) for block in blocks(run, probes)])
            for title, blocks in SECTIONS.items()
        ],
        method=method(run, probes),
        caveats=[*caveats(run, probes), *([DEMO_CREDIT] if is_demo else [])],
        headlines=headlines,
        opening=_opening(run, samples, probes, model, readings, headlines),
        readings=readings,
    )


def _owner(name: str, probes: Sequence[Description]) -> Description:
    """Of a finding or a figure: the longest match, since one name may begin with another."""
    return max(probes, key=lambda p: len(p.name) * f"{name}_".startswith(f"{p.name}_"))


def _titled(block: Block, probes: Sequence[Description]) -> Block:
    """An exported figure has no caption, so it names its probe itself."""
    if isinstance(block, Plot):
        probe, figure = _owner(block.name, probes), block.figure
        title = f"{figure.get_suptitle() or shortened(probe.heading, 70)} ({probe.name})"
        figure.suptitle(title, fontsize=10, wrap=can_wrap(title))
    return block


def _clusters(run: StoredRun, samples: pd.DataFrame) -> str:
    return counted(samples["cluster"].nunique(), run.recorded.get("cluster_noun", "image"))


def _readings(
    run: StoredRun, probes: Sequence[Description], samples: pd.DataFrame
) -> dict[str, Reading]:
    titles = {}
    for probe in probes:
        for readout in (*map(readout_named, probe.readouts), ACCURACY):
            name, what = probe.finding(readout.name) or "", readout.aspect.format(name=readout.name)
            group = _ANSWER if readout.table == ACCURACY.table else _INSIDE
            if probe.finding(ACCURACY.name) in run.findings and readout.unit == "nats":
                what = "confidence"
            titles[name] = probe.heading + (f" ({what})" if what else ""), group
            for kind, controls in CONTROL_KINDS.items():
                title = f"{probe.heading}, against {controls.removeprefix('masking ')}"
                titles[f"{name}_{kind}"] = title, "The same, with only some controls"
            for path, wording in probe.paths.items():
                title = capitalised(wording.get("target", path))
                if "donors" in probe.needs:
                    title = wording.get("title", title) + (f" ({what})" if what else "")
                titles[probe.finding(readout.name, path) or ""] = title, group
        for end, control in (("", "its control"), (f"_{VS_PLAIN}", PLAIN)) if probe.repair else ():
            titles[probe.name + end] = f"{probe.heading}, against {control}", _REPAIRS
    found = {}
    for name, own in run.findings.items():
        group = _ANSWER if own.unit in ("points", "nats") else _INSIDE
        title, group = titles.get(name, (capitalised(own.target or name), group))
        # A finding that was stored as text alone does not say which verdict is good.
        found[name] = Reading(title, group, None if own.claim else "above")
    return found


def _opening(
    run: StoredRun,
    samples: pd.DataFrame,
    probes: Sequence[Description],
    model: str,
    readings: dict[str, Reading],
    headlines: Sequence[str],
) -> Opening:
    sample, preview, image = next(
        stored_previews(run.path, samples.index), (samples.index[0], None, None)
    )
    row, findings = samples.loc[sample], run.findings
    options = preview.lettered.items() if preview else ()
    choices = shortened(", ".join(f"{letter}: {text}" for letter, text in options), 120)
    # By whether there is a test, never by its verdict.
    tested = (name for name in headlines if is_tested(findings[name]))
    first = next(tested, next(iter(headlines or findings), ""))
    probe = _owner(first, probes)
    news: News = "neutral"
    answer = " ".join(run.metrics.get("summaries", {}).values()) or "There is no verdict."
    if first:
        found, reading = findings[first], readings[first]
        answer = _plain_answer(run, probe, found)
        news = replace(reading, good=reading.good or found.good).news_of(found.verdict)
    if notice := run.metrics.get("notice"):
        answer, news = f"{notice} {answer}", "bad"
    if {"grey", "no_image"}.issubset(run.metrics.get("accuracies", {}).get(probe.name, ())):
        did = (
            "We asked each question again with other questions' images, a grey image and no image."
        )
    elif probe.repair:
        did = f"We compared {probe.target} with the plain model, and with {probe.control}."
    elif probe.describes:
        did = "We measured how much less likely each word that it wrote is with other images."
        did = did if "description_words" in run.tables else "We read what it wrote."
    elif (probe.paths and probe.name != "heads") or probe.target == Description.target:
        did = "We changed one part of the model's work at a time, and measured what that costs."
    else:
        did = f"We compared {probe.target} with {probe.control}, which shows what happens anyway."
    others = [other.name for other in probes if other is not probe]
    return Opening(
        asked=f"{model}, a model that reads images and text, was asked "
        f"{counted(len(samples), 'question')} about "
        f"{_clusters(run, samples)}.",
        example=f"For example: “{shortened(row['question'], 200)}”{choices and f' ({choices})'} "
        f"{answered(row, preview)}",
        did=did + (f" The report has {counted(len(others), 'more experiment')}." if others else ""),
        answer=answer,
        news=news,
        picture=to_jpeg(image) if image else None,
        prompt=run.recorded.get("prompt", ""),
    )


def _plain_answer(run: StoredRun, probe: Description, found: Finding) -> str:
    """The leading finding in shares of right answers, where it has them."""
    if not found.claim:
        return found.text
    summary = run.metrics.get("summaries", {}).get(probe.name)
    if summary and (probe.describes or not found.untested):
        # Theirs only describe, and the badge is about the claim.
        claim = found.claim if probe.name == "heads" or probe.describes else ""
        return " ".join(filter(None, (claim, found.untested and grounds(found), str(summary))))
    rows, size = plots.stored(run, "answer_effects", probe=probe.name), ""
    if shares := run.metrics.get("accuracies", {}).get(probe.name):
        blind = f", and {percent(shares['no_image'])} with none" if "no_image" in shares else ""
        size = (
            f"It is right {percent(shares['target'])} of the time with {probe.target}, "
            f"{percent(shares['control'])} with {probe.control}{blind}."
        )
    elif found.unit == "nats" and len(rows) == 1 and not found.untested:
        size = turned_wrong(rows.iloc[0])
    limit = bound(found) + to_settle(found) if size and not found.untested else grounds(found)
    return " ".join(filter(None, (found.claim, size, limit)))


def _without_image(run: StoredRun, _: Sequence[Description]) -> Iterator[Block]:
    if "answered_without_image" not in run.tables:
        return
    rows = run.table("answered_without_image").drop(columns="probe").drop_duplicates("sample")
    text = "A right answer with no image may be a guess, and is no reason to drop its question."
    if judged := run.metrics.get("leaks"):
        text = (
            f"{judged} A right answer with no image counts only if it goes beyond the model's own "
            "leaning, holds under every order of the choices, and is rarely matched by luck."
        ) + " “counterprobe audit --export” drops these questions." * bool(len(rows))
    yield Text(text)
    if len(rows):
        shares = [name for name in rows if name.startswith("right_with")]
        headings = {name: name.replace("_", " ") for name in shares} | {"answer": "expected"}
        first = f"The first {_MOST_LISTED}" if len(rows) > _MOST_LISTED else "All of them"
        units = dict.fromkeys([*shares, "luck"], "%") | {"evidence": "nats"}
        yield Table(rows[:_MOST_LISTED], first, folded=True, headings=headings, units=units)


def _what_was_done(run: StoredRun, probes: Sequence[Description]) -> Iterator[Block]:
    if any((shares := run.metrics.get("controls_on_objects", {})).values()):
        each = listed(f"{percent(share)} for {probe}" for probe, share in shares.items())
        yield Text(f"The share of control cells that lie on other annotated objects is {each}.")
    asked = stored_samples(run).query("kind != 'description'")
    yield from cards(run, asked, probes, plots.most_attended_layer(run))


def _answers(run: StoredRun, _: Sequence[Description]) -> Iterator[Block]:
    if text := " ".join([in_words(run.metrics), *lead_in_notes(run)]).strip():
        yield Text(text)
    if run.settings["by"] and "accuracies" in run.tables:
        rows = run.table("accuracies").query("probe.isna()")
        shown = rows["variant"].map({"clean": "unmasked", "majority": "majority answer"})
        yield plots.accuracy_table(rows.assign(shown=shown), run.settings["by"])
    yield question_list(run, stored_samples(run))


SECTIONS: dict[str, Callable[[StoredRun, Sequence[Description]], Iterable[Block]]] = {
    "Effects on the answer": plots.on_answers,
    _REPAIRS: repairs.repairs,
    "Attention heads": repairs.heads,
    "Which words came from the image?": descriptions,
    "Questions answered with no image": _without_image,
    "Inside the model, by layer": plots.by_layer,
    "What was done to each question": _what_was_done,
    "The model's own answers": _answers,
    "Breakdowns": plots.breakdowns,
    "Other measures": plots.other_measures,
}
