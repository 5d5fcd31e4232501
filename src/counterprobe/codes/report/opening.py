"""What the report says to a reader from another field: its first screen, and each finding."""

from collections.abc import Sequence
from pathlib import Path

from counterprobe.codes.results.comparisons import LABEL, accuracies
from counterprobe.codes.results.findings import BY_POSITION, RIVALS, STANDING, against_probe
from counterprobe.codes.tables import candidates_in
from counterprobe.report import News, Opening, Reading, amount, counted, listed, number, shortened
from counterprobe.report.page import is_tested
from counterprobe.runs import Finding, StoredRun

_NOUNS = {"rna": "nucleotide sequence", "dna": "DNA sequence", "protein": "protein"}
_LETTERS = {"rna": "nucleotide", "dna": "nucleotide", "protein": "amino acid"}
_WELL_USED = 21
_NEXT_TO_NOTHING = 0.001
_LEADS = {
    "above": "A vocabulary",
    "below": "No sign of a vocabulary",
    "negligible": "No better than the control",
    "unclear": "Not shown to be a vocabulary",
}
_TERMS = (
    "One bit is the answer to one fair yes-or-no question. A row is one position, and held-out "
    "rows were kept aside from training. Purity is 100 % and PNMI is 1 if each code has one class."
)
_READINGS = {
    "transfer": (
        "The same meaning in new sequences",
        "Codes that know only their own letter, their sequence or their position cannot pass this.",
    ),
    "over_letter": (
        "Against the letter alone",
        "Writing down the current letter needs no model, so codes should do better than that.",
    ),
    "shuffle": (
        "Against noise",
        "This is the weakest test: codes that know only their own letter can pass it.",
    ),
    "pretraining": (
        "Against an untrained encoder",
        "Any network mixes neighbouring letters a little, even before it is trained.",
    ),
}


def subtitle(run: StoredRun) -> str:
    records = Path(run.recorded.get("records") or run.settings["sequences"]).name
    return f"{_source(run)} on {_count(run)}" + f" from {records}" * (records != "sequences")


def _source(run: StoredRun) -> str:
    given = (run.settings[kind] for kind in ("encoder", "embeddings", "codes"))
    source = str(run.recorded.get("source") or next(filter(None, given)))
    is_hub_name = run.settings["encoder"] and not Path(source).is_absolute()
    return source if is_hub_name else Path(source).name


def _count(run: StoredRun) -> str:
    timed = run.recorded.get("rate") or run.settings.get("rate")
    noun = "recording" if timed else _NOUNS.get(run.recorded["alphabet"], "record")
    return counted(run.summary["counts"]["done"], noun)


def kmer_of(run: StoredRun) -> str:
    """Such as `the 3 amino acids starting there`."""
    letter = _LETTERS.get(run.recorded["alphabet"], "letter")
    side = "ending" if run.metrics.get("direction") == "backward" else "starting"
    return f"the {counted(run.recorded['k'], letter)} {side} there"


def _labels(run: StoredRun) -> list[str]:
    """Those that the codes carry come first."""
    names = [name for name in run.findings if name.startswith(LABEL)]
    names.sort(key=lambda name: run.findings[name].verdict != "above")
    return [name.removeprefix(LABEL) for name in names]


def readings(run: StoredRun) -> dict[str, Reading]:
    cannot = "their own letter or their position" if run.recorded["k"] else "the time"
    return {
        name: Reading(title, "Do the codes stand for letters?", "above", meaning=meaning)
        for name, (title, meaning) in _READINGS.items()
        if name in run.findings
    } | {
        LABEL + name: Reading(
            f"The codes and “{name}”",
            "Do the codes stand for your labels?",
            "above",
            meaning=f"Codes that know only {cannot} cannot pass this. {_TERMS * (not place)}",
        )
        for place, name in enumerate(_labels(run))
    }


def opening(run: StoredRun) -> Opening:
    findings, k, labels = run.findings, run.recorded["k"], _labels(run)[:3]
    main = [findings[name] for name in ["transfer"] * bool(k) + [LABEL + n for n in labels]]
    verdicts = {found.verdict for found in main}
    rivals = [name for name in ("over_letter", "pretraining") if name in findings]
    sentences = [_about_letters(run, rivals)] if k else []
    sentences += [_about_label(run, name) for name in labels]
    by_label = not k or (main[0].verdict != "above" and "above" in verdicts)
    news: News = "good" if "above" in verdicts else "unsettled" if "unclear" in verdicts else "bad"
    if k and by_label:
        lead, sentences = "A vocabulary for a label", [*sentences[1:], sentences[0]]
    elif k and news == "good" and any(findings[name].verdict != "above" for name in rivals):
        lead, news = "A vocabulary by one control, but not by all", "neutral"
    else:
        deciding = next((each for each in main if each.verdict == "unclear"), main[0])
        deciding = main[0] if news == "good" else deciding
        lead = _LEADS[deciding.verdict] if is_tested(deciding) else "No test was possible"
    meanings = [kmer_of(run)] * bool(k) + [f"its “{shortened(name, 30)}”" for name in labels]
    count = len(candidates_in(run.recorded))
    place = f"{_LETTERS[run.recorded['alphabet']]}, or letter," if k else "position"
    return Opening(
        asked=f"Each {place} of {_count(run)} was given a number, its code, {_made_by(run)}. In a "
        "vocabulary, a code means the same thing everywhere. In a hash, it does not.",
        example=_label_example(run, labels[0]) if by_label else _kmer_example(run),
        did=f"We learnt what each code says about {listed(meanings)}, tested that on data kept "
        "aside, and did the same with codes that were moved to other places."
        + f" The best of {count} sets of codes is shown."
        * (count > 1),
        answer=" ".join([f"{lead}.", *sentences]),
        news=news,
    )


def _made_by(run: StoredRun) -> str:
    settings, source = run.settings, _source(run)
    if settings["codes"]:
        return "by the user's own tokenizer" + f" ({source})" * (source != "codes")
    names = [each.name for each in candidates_in(run.recorded)]
    made = f"the model {source}" if settings["encoder"] else "the user's own model"
    return (
        f"by sorting the embeddings of {made} into {run.metrics['vocabulary']:,} kinds "
        f"({run.metrics.get('shown', names[0])})"
    )


def _standing(found: Finding) -> str:
    return STANDING[found.verdict] if is_tested(found) else "could not be tested against"


def _control(found: Finding, usual: str) -> str:
    return "codes from matching positions" if found.control == BY_POSITION else usual


def _about_letters(run: StoredRun, rivals: Sequence[str]) -> str:
    accuracy = accuracies(run.table("groups"), run.table("controls"))[0].mean()
    names = {"transfer": _control(run.findings["transfer"], "shuffled codes")}
    by_standing: dict[str, list[str]] = {}
    for name, rival in (names | {name: RIVALS[name] for name in rivals}).items():
        found = run.findings[name]
        score = amount(round(accuracy - found.effect, 12), "%")
        by_standing.setdefault(_standing(found), []).append(f"{rival} ({score})")
    held = " ".join(f"The codes {verb} {listed(own)}." for verb, own in by_standing.items())
    return f"A code names {kmer_of(run)} {amount(accuracy, '%')} of the time. {held}"


def _about_label(run: StoredRun, name: str) -> str:
    found, row = run.findings[LABEL + name], run.table("labels").set_index("label").loc[name]
    control = _control(found, "shuffled codes" if run.recorded["k"] else "another record's codes")
    text = (
        f"A code tells {_bits(row.bits)} about “{shortened(name, 30)}”, against "
        f"{_bits(row.control_bits)} for {control}, which the codes {_standing(found)}."
    )
    if "purity" in run.tables:
        entropy = run.table("purity").set_index("label").loc[name, "entropy"]
        # Bits are counted against training's shares of the classes, so they can pass the entropy.
        text += f" Naming it for certain takes {_bits(entropy)}." * bool(row.bits < entropy > 0)
    return f"{text} {against_probe(row)}".strip()


def _bits(value: float) -> str:
    """Noise gives tiny values of either sign, whose digits belong in the finding."""
    return f"{number(value) if abs(value) >= _NEXT_TO_NOTHING else 'almost 0'} bits"


def _kmer_example(run: StoredRun) -> str:
    book = run.table("codebook")
    row = book.loc[book.loc[book["fold"] == 0, "rows"].idxmax()]
    return (
        f"For example, the commonest code, {row.code}, most often stands at “{row.kmer}”: "
        f"{row.kmer_rows:,} of its {counted(row.rows, 'time')} in training."
    )


def _label_example(run: StoredRun, name: str) -> str:
    pairs = run.table("label_codes") if "label_codes" in run.tables else None
    if pairs is not None:
        pairs = pairs[(pairs["label"] == name) & (pairs["source"] == "codes")]
    if pairs is None or pairs.empty:
        return "None of the commonest codes in training came up again in the data kept aside."
    codes = (
        pairs.assign(right=pairs["rows"].where(pairs["class"] == pairs["training_class"], 0))
        .groupby(["code", "training_class"], as_index=False)[["right", "rows"]]
        .sum()
        .nlargest(_WELL_USED, "rows")
    )
    typical = codes.iloc[(codes["right"] / codes["rows"]).argsort().iloc[len(codes) // 2]]
    return (
        f"For example, a typical code, {typical.code}, most often meant "
        f"“{shortened(typical.training_class, 30)}” in training. In the data kept aside it did so "
        f"{typical.right:,} of {counted(typical.rows, 'time')}."
    )
