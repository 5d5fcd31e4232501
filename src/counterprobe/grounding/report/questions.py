"""The report's list of all questions, and the cards that show what was done to some of them."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image
from scipy.special import expit

from counterprobe.grounding.method.answers import Expected
from counterprobe.grounding.method.probe import Description
from counterprobe.grounding.report.previews import Preview, stored_picture, stored_previews, to_jpeg
from counterprobe.grounding.results.series import where
from counterprobe.grounding.tables import ANSWER_SCORES
from counterprobe.report import (
    Block,
    Cards,
    Filter,
    Samples,
    Table,
    Text,
    capitalised,
    percent,
    render,
    shortened,
)
from counterprobe.runs import StoredRun

_QUALITY = 70
# A folder of the first release has one pair of masks, and does not say whose.
_UNNAMED: dict[str, Any] = {"probe": "", "path": None, "pictures": {}}
_AUDIT = {"probe": "image", "path": None}
_BLIND = {"grey": "a grey image", "no_image": "no image"}
_HOW_SCORED = (
    "An answer counts as right if the model rates the expected answer as the likeliest of those "
    "possible, whatever it goes on to write."
)


def answered(row: pd.Series, preview: Preview | None) -> str:
    """What the model wrote, and whether it is right. That is judged on scores, not on the text."""
    wrote, expected = (shortened(text, 80) for text in row[["generated", "answer"]].fillna(""))
    said = f"The model answered “{wrote.rstrip('.')}”" if wrote else "The model wrote nothing"
    if pd.isna(row["correct"]):
        return f"{said}."
    option = preview.lettered.get(expected) if preview else None
    wanted = f"“{expected.rstrip('.')}”" + (f" ({shortened(option, 80)})" if option else "")
    if _reads_as(wrote, row) != row["correct"]:
        rates = "rates" if row["correct"] else "does not rate"
        return (
            f"{said}. It {rates} the expected answer, {wanted}, as the likeliest, which counts as "
            f"{'right' if row['correct'] else 'wrong'}."
        )
    return f"{said}, which is right." if row["correct"] else f"{said}, where {wanted} is right."


def _reads_as(wrote: str, row: pd.Series) -> bool:
    """Whether a reader would take the written answer for the expected one."""
    if row["kind"] == "yes_no":
        return bool(Expected("yes_no", row["answer"]).judge(wrote))
    words, wanted = (re.findall(r"\w+", text.casefold()) for text in (wrote, row["answer"]))
    return words[: len(wanted)] == wanted


@dataclass(frozen=True)
class _Edited:
    """What the model answered to one question under its edits, from that question's rows."""

    row: pd.Series
    scores: pd.DataFrame
    letters: pd.DataFrame
    has_chances: bool

    def said(self, shown: Mapping[str, Any], variant: str, draw: int = 0) -> str:
        """Of the trial that the card shows, which is the first along its path."""
        rows, row = self.scores, self.row
        rows = rows[(rows["probe"] == shown["probe"]) & (rows["variant"] == variant)]
        rows = rows[(rows["path"].fillna("") == (shown["path"] or "")) & rows["correct"].notna()]
        if (rows := rows[rows["draw"].fillna(0) == draw][:1]).empty:
            return ""
        own, place = rows.iloc[0], where(rows.assign(layer=np.nan))
        if pd.isna(row["correct"]):
            return (
                f"answer{place and f' ({place})'} is {'the same' if own['correct'] else 'another'}"
            )
        other = own.get("unmatched")
        if pd.isna(other):
            other = {"yes": "no", "no": "yes"}.get(row["answer"]) if row["kind"] == "yes_no" else ""
        if shown["path"] is None and len(self.letters):
            alike = self.letters.merge(rows[["probe", "variant", "draw", "trial"]])
            other = next(iter(alike["choice"][alike["picked"]]), other)
        given = shortened(row["answer"] if own["correct"] else other or "", 40)
        text = f"answer{place and f' ({place})'} is {f'“{given}”' if given else 'another'}, "
        text += "right" if own["correct"] else "✗ wrong"
        if self.has_chances and pd.notna(own["score"]):
            chance = (np.exp if row["kind"] == "open" else expit)(own["score"])
            text += f" ({percent(chance)} for “{shortened(row['answer'], 20)}”)"
        return text


def _rows_of(run: StoredRun, table: str, samples: Collection[int]) -> pd.DataFrame:
    if table not in run.tables:
        return ANSWER_SCORES.empty_table().to_pandas()
    return pd.concat(rows[rows["sample"].isin(samples)] for rows in run.table_in_batches(table))


def question_list(run: StoredRun, samples: pd.DataFrame) -> Samples:
    wrong, by = samples["correct"].isin([False]), run.settings["by"]
    rows = samples[["question", "image", "answer", "generated"]].assign(
        result=samples["correct"].map({True: "right", False: "wrong"}).fillna("not scored")
    )
    filters = [Filter("wrong", "wrong, marked ✗", wrong)]
    if "answered_without_image" in run.tables:
        blind = run.table("answered_without_image")["sample"]
        chosen = samples.index.to_series().isin(blind)
        filters.append(Filter("blind", "answered with no image", chosen))
    choices = [name for name in ("label", "group") if samples[name].fillna("").ne("").any()]
    if by == "label":
        choices = choices[:1]
    rows = rows.join(samples[choices])
    headings = {
        "answer": "expected",
        "generated": "the model's answer",
        "group": by or "group",
    }
    return Samples(
        Table(
            rows.reset_index(names="sample").set_axis(rows.index),
            "All questions",
            headings=headings,
        ),
        "samples",
        noun="question",
        filters=filters,
        choices=choices,
        note=_HOW_SCORED if samples["correct"].notna().any() else "",
    )


def cards(
    run: StoredRun, samples: pd.DataFrame, probes: Sequence[Description], attention_layer: int
) -> list[Block]:
    """Wrong answers first."""
    skipped = run.table("skipped")
    order = samples.sort_values("correct", kind="stable").index
    found: dict[int, Any] = {}
    by_name, is_marked, is_cropped = {probe.name: probe for probe in probes}, False, False
    previews = list(stored_previews(run.path, order))
    numbers = [sample for sample, _, _ in previews]
    tables = [_rows_of(run, name, numbers) for name in ("answer_scores", "choice_scores")]
    for sample, preview, image in previews:
        row, own = samples.loc[sample], skipped[skipped["sample"] == sample]
        scores, letters = (rows[rows["sample"] == sample] for rows in tables)
        # A server may give only a bound for a score.
        edited = _Edited(row, scores, letters, not run.settings.get("server"))
        pictures = _pictures(run, sample, preview, image, by_name, edited)
        is_marked |= bool(preview.words or preview.cells)
        is_cropped |= bool(preview.cells) and preview.is_cropped
        in_words = next((own for own in preview.shown if own["words"]), _UNNAMED)
        blind = {name: edited.said(_AUDIT, variant) for variant, name in _BLIND.items()}
        if preview.attention and preview.cells and attention_layer:
            caption = f"Attention at layer {attention_layer}; yellow is most"
            pictures.append((caption, preview.with_attention(image, attention_layer)))
        found[sample] = render(
            __package__,
            "card.html.j2",
            with_style=not found,
            sample=sample,
            preview=preview,
            pictures=[(caption, to_jpeg(picture, _QUALITY)) for caption, picture in pictures],
            wrong=row["correct"] is not pd.NA and not row["correct"],
            missing=[f"Left out of {skip.part}: {skip.detail}" for skip in own.itertuples()],
            image=row["image"],
            answered=answered(row, preview),
            in_words=capitalised(_wording(in_words, by_name)["target"]),
            said=partial(edited.said, in_words),
            blind={name: said for name, said in blind.items() if said},
        )
    legend = "Wrong answers come first. Select a picture to enlarge it."
    legend += " Orange marks what is tested, and blue a control to compare it with." * is_marked
    legend += " The model crops its images, and what it never sees is darkened." * is_cropped
    return [Text(legend), Cards(found)] if found else []


def _pictures(
    run: StoredRun,
    sample: int,
    preview: Preview,
    image: Image.Image,
    probes: Mapping[str, Description],
    edited: _Edited,
) -> list[tuple[str, Image.Image]]:
    pictures, drawn = [], set()
    if preview.sheet:
        pictures.append(("As asked", stored_picture(run.path, sample, preview.sheet)))
    for shown in preview.shown or [_UNNAMED | vars(preview)]:
        said = {role: edited.said(shown, role) for role in ("target", "control")}
        wording = _wording(shown, probes)
        if shown["cells"] and (pair := repr(shown["cells"][:2])) not in drawn:
            drawn.add(pair)
            one, count = preview.of_one(shown), len(shown["cells"]) - 1
            blue = "its control" if count == 1 else f"1 of {count:,} controls"
            blue += "" if one.shifted else ", matched in size only"
            if (partner := shown.get("partner")) is not None:
                blue = f"the object of question {partner}, with which this one is paired"
            caption = f"{capitalised(wording['target'])}. Blue is {blue}"
            if all(said.values()):
                caption += f". With orange the {said['target']}. With blue the {said['control']}"
            pictures.append((caption, one.with_regions(image)))
        captions = {
            role: capitalised(wording[role]) + (text and f". The model's {text}")
            for role, text in said.items()
        }
        if shown["pictures"] and "target" not in shown["pictures"] and not preview.sheet:
            pictures.append((captions["target"], image))
        for role, name in shown["pictures"].items():
            pictures.append((captions[role], stored_picture(run.path, sample, name)))
    return pictures or [("The image; no region of it was masked", image)]


def _wording(shown: Mapping[str, Any], probes: Mapping[str, Description]) -> dict[str, Any]:
    probe = probes.get(shown["probe"]) or Description("", (), target="the target")
    return vars(probe) | dict(probe.paths.get(shown["path"], {}))
