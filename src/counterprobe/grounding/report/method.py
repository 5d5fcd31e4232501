"""The report's method and caveats, written for the settings of one run."""

from counterprobe.grounding.method.answers import KIND_NAMES
from counterprobe.grounding.method.measures import NOISE_FLOOR
from counterprobe.grounding.method.readouts import Readout, readout_named
from counterprobe.grounding.report.view import View
from counterprobe.report import amount, listed
from counterprobe.runs import StoredRun

_MASKS = {
    "zero": "set to zero",
    "mean": "replaced by the vocabulary's mean (words) or the image's mean token (regions)",
    "knockout": "hidden from attention",
}
_SCORES = {
    "yes_no": "For a yes-or-no question it is the log-odds of the right one of the two.",
    "choice": "For multiple choice it is the log-odds of the right letter against the others.",
    "open": "For an open question it is the log-probability of the whole answer, as written, in "
    "lower case or with a capital.",
}
_SERVED = (
    "Images were sent without loss. An answer that has no score is right if its text matches the "
    "expected one, and one that cannot be matched is not right."
)


def _readouts(view: View) -> list[Readout]:
    names = (name for probe in view.probes if not probe.describes for name in probe.readouts)
    return [readout_named(name) for name in dict.fromkeys(names)]


def method(view: View) -> list[str]:
    settings, recorded, probes = view.run.settings, view.run.recorded, view.probes
    readouts, instructions = _readouts(view), recorded.get("instructions", {})
    after = [f"“{text}”" for text in dict.fromkeys(instructions.values()) if text]
    source = f"revision {recorded['model_revision'][:12]}, {recorded.get('dtype')}"
    if server := recorded.get("server"):
        source = f"served as {server['model']}" if server["model"] else "on a server"
    paragraphs = [
        f"{recorded.get('model_name', settings['model'])} ({source}) was given each image and "
        f"question{', followed by ' if after else '.'}{' or '.join(after)}",
        *filter(None, [recorded.get("sample")]),
        *lead_in_notes(view.run),
    ]
    scores = " ".join(_SCORES[kind] for kind in _SCORES if kind in instructions)
    if server:
        paragraphs.append(f"{view.summaries['server']} {_SERVED}")
        scores = " ".join(_SCORES[kind] for kind in ("yes_no", "choice") if kind in instructions)
        scores += " A candidate that the server did not list has the score of the last that it did."
        readouts = readouts if server["scored"] else []
    floor = NOISE_FLOOR.get(recorded.get("dtype", ""), 0)
    paragraphs += [r.method.format(scores=scores, floor=floor) for r in readouts if r.method]
    masks = {probe.name: str(probe.parameters.get("mask")) for probe in probes}
    for mask in (mask for mask in _MASKS if mask in masks.values()):
        users = listed(name for name in masks if masks[name] == mask)
        paragraphs.append(f"For {users}, masked tokens were {_MASKS[mask]}.")
    if any("donors" in probe.needs and not probe.describes for probe in probes):
        within = f" with the same {settings['donors_by']}" if settings["donors_by"] else ""
        paragraphs.append(
            f"Images{within} were dealt at random into blocks of {settings['donors'] + 1} or a few "
            "more, and each question was asked about every image of its block. The other images "
            "are its donors. The test permutes the images within blocks, and a t test must agree."
        )
    paragraphs += [probe.method for probe in probes if probe.method]
    if any(readout.scale == "log" for readout in readouts):
        paragraphs.append(
            "A ratio is the geometric mean, over questions, of the target's value over the "
            "geometric mean of its controls'."
        )
    paragraphs.append(
        "Questions on one image count as one cluster. Intervals and two-sided p-values are "
        "corrected across a finding's layers or windows by the largest statistic."
    )
    if margins := {f.unit: f.margin for f in view.findings.values() if f.margin}:
        each = listed(
            amount(1 + margin if unit == "×" else margin, unit) for unit, margin in margins.items()
        )
        paragraphs.append(
            f"An effect is negligible if its whole interval lies within a margin of none: {each}. "
            "The interval allows for rare images with a large effect, even if none was seen."
        )
    if (gaps := recorded.get("engine_gap")) and recorded.get("engine") == "fast":
        paragraphs.append(
            "To save time, the passes over one question share the work that they have in common. "
            "As a check, the first question was also run in the ordinary way, and the model's "
            f"hidden states agreed within a distance of {max(gaps):.1e}."
        )
    return paragraphs


def lead_in_notes(run: StoredRun) -> list[str]:
    asked = run.recorded.get("instructions", {})
    found = {k: text for k, text in run.recorded.get("lead_ins", {}).items() if text and k in asked}
    return [
        f"The lead-in “{text}” was appended to the prompts of "
        f"{listed(KIND_NAMES[kind] for kind in found if found[kind] == text)} questions, so that "
        "what is scored is the answer that follows it."
        for text in dict.fromkeys(found.values())
    ]


def caveats(view: View) -> list[str]:
    run, probes = view.run, view.probes
    notes = [
        "A verdict compares the target with its controls. Only “negligible” shows no effect.",
        "Findings are not corrected for one another.",
    ]
    if "layers" in run.tables or any(found.where for found in view.findings.values()):
        notes.append(
            "A finding quotes the layer or setting with the largest effect, which flatters that "
            "figure; its interval allows for the choice."
        )
    readouts = _readouts(view)
    if not all(readout.watches for readout in readouts):
        notes.append("A masked or replaced input may be unlike anything the model was trained on.")
    notes += [readout.caveat for readout in readouts if readout.caveat]
    notes += [probe.caveat for probe in probes if probe.caveat]
    unshifted: set[int] = set()
    watching = (probe.name for probe in probes if "attention" in probe.readouts)
    for table in {"divergence", *watching}.intersection(run.tables):
        for rows in run.table_in_batches(table, ["sample", "shifted"]):
            unshifted.update(rows["sample"][~rows["shifted"]].unique())
    if unshifted:
        notes.append(
            f"For {len(unshifted):,} of the questions no shift of the target fits, so their "
            "controls match it in size but not in shape."
        )
    return notes
