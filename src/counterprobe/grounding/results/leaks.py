"""Which questions give their answer away in their text.

A blind model that is right proves nothing, since it may guess or always say the same. So each
possible answer gets its *evidence*: how far the blind model favours it beyond its own leaning.
Luck favours a wrong answer as often as a right one, so the wrong answers that pass a threshold
say how many right ones pass it by luck.
"""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy.special import betainc

from counterprobe.arrays import Floats
from counterprobe.grounding.results.stored import stored_rows
from counterprobe.report import counted
from counterprobe.runs import StoredRun

# Twice the odds. A written answer counts as this much, so one alone is never overwhelming.
_LEAST = float(np.log(2))
_MOST_SOUND_DROPPED, _ALPHA = 0.1, 0.01
# Evidence of this many times the strongest that luck gave, in so many tries, is believed at once.
_OVERWHELMING, _TRIES = 3, 15
_QUESTIONS_A_NAT = 3
_KEYS = ["sample", "kind", "peers", "choice"]


def blind_evidence(run: StoredRun, samples: pd.DataFrame, probe: str = "image") -> pd.DataFrame:
    """A row for each possible answer to each yes-or-no or multiple-choice question."""
    rows = stored_rows(run, "answer_scores", probe=probe, variant="no_image")
    rows = rows.drop_duplicates("sample")
    rows = rows.join(samples[["kind", "answer"]], on="sample").query("kind == 'yes_no'")
    parts = [of_yes_or_no(rows[rows["unmatched"].isna() & rows["correct"].notna()])]
    if "choice_scores" in run.tables:
        rows = stored_rows(run, "choice_scores", probe=probe)
        rows = rows[rows["variant"].str.startswith("no_image")]
        sizes = rows.groupby(["sample", "trial", "variant"])["letter"].transform("size")
        parts += [of_choices(own, size) for size, own in rows.groupby(sizes)]
    return pd.concat(parts, ignore_index=True)


def of_yes_or_no(rows: pd.DataFrame) -> pd.DataFrame:
    """From each `sample`'s `answer`, its blind `score` or NaN, and whether it is `correct`."""
    sign = np.where(rows["answer"] == "yes", 1, -1)
    written = np.where(rows["correct"].astype(bool), _LEAST, -_LEAST) * sign
    for_yes = _beyond_leaning(rows["score"].to_numpy(float) * sign, written)
    return pd.concat(
        rows[["sample"]].assign(
            kind="yes_no", peers=answer, choice=answer, right=sign == side, evidence=side * for_yes
        )
        for answer, side in (("yes", 1), ("no", -1))
    )


def of_choices(rows: pd.DataFrame, size: int) -> pd.DataFrame:
    """From the blind rows of `choice_scores` for questions with `size` choices."""
    log_p, picked = (rows[name].to_numpy(float).reshape(-1, size) for name in ("log_p", "picked"))
    fair = _beyond_leaning(log_p - log_p.mean(axis=1, keepdims=True), 2 * _LEAST * picked)
    *_, second, first = np.sort(fair, axis=1).T[..., None]
    lead = fair - np.where(fair == first, second, first)
    rows = rows.assign(evidence=lead.ravel(), wins=((lead > 0) | (picked > 0)).ravel())
    found = rows.groupby(["sample", "choice"], as_index=False).agg(
        right=("right", "any"), evidence=("evidence", "mean"), wins=("wins", "all")
    )
    # A choice that loses in any one order has nothing in its favour.
    evidence = found["evidence"].where(found.pop("wins"), found["evidence"].clip(upper=0))
    return found.assign(kind="choice", peers=str(size), evidence=evidence)


def _beyond_leaning(scores: Floats, written: Floats) -> Floats:
    """Less what is usual for each column. A row without scores counts as what was written."""
    scored = ~np.isnan(scores).any(axis=tuple(range(1, scores.ndim)))
    found = np.zeros_like(written)
    for chosen, values, usual in ((scored, scores, np.median), (~scored, written, np.mean)):
        if chosen.any():
            found[chosen] = values[chosen] - usual(values[chosen], axis=0)
    return found


def leaks(models: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """By `sample`, from each model's `blind_evidence`: whether it is a `leak`, its `evidence`, and
    its `luck`, which is the share of wrong answers that are favoured as strongly."""
    rows = pd.concat([own.assign(model=index) for index, own in enumerate(models)])
    # A model that is often sure of a wrong answer counts for less.
    wrong = rows["evidence"].clip(lower=0).where(~rows["right"]) ** 2
    weight = 1 / (1 + 2 * wrong.groupby([rows["model"], rows["kind"]]).transform("mean").fillna(0))
    weight /= weight.groupby(rows["kind"]).transform("max")
    rows = rows.assign(evidence=rows["evidence"] * weight).groupby(_KEYS, as_index=False)
    rows = rows.agg(right=("right", "any"), evidence=("evidence", "sum")).round({"evidence": 9})
    rows = rows.assign(leak=False, luck=1.0)
    for _, kind in rows.groupby("kind"):
        passed, lucky, odds = [], 0.0, []
        for _, peers in kind.groupby("peers"):
            right, wrong = (peers["evidence"][peers["right"] == side] for side in (True, False))
            if len(right) and len(wrong):
                luck = 1 - np.searchsorted(np.sort(wrong), right) / len(wrong)
                rows.loc[right.index, "luck"] = luck
                least, by_luck = _threshold(right.to_numpy(), luck)
                passed += [*right.index[right >= least]]
                odds += [len(right) / len(wrong)] * int((right >= least).sum())
                lucky += by_luck
        wrong = kind["evidence"][~kind["right"]]
        if passed and not _beats_luck(len(passed), lucky, float(np.mean(odds))):
            bar = max(_OVERWHELMING * wrong.max(), 2 * _LEAST) if len(wrong) >= _TRIES else np.inf
            passed = [row for row in passed if rows.loc[row, "evidence"] > bar]
        rows.loc[passed, "leak"] = True
    best = rows[rows["right"]].sort_values("evidence").groupby("sample").last()
    return best[["leak", "evidence", "luck"]]


def _threshold(evidence: Floats, luck: Floats) -> tuple[float, float]:
    """That above which a right answer is likelier a leak than luck, and how many are luck."""
    hits = len(evidence) - np.searchsorted(np.sort(evidence), evidence)
    lucky = luck * len(evidence)
    spared = lucky <= _MOST_SOUND_DROPPED * (len(evidence) - hits + lucky)
    gain = np.where(spared & (evidence >= _LEAST), hits - 2 * lucky, 0)
    # The counts are noisy, so a gap just below a threshold speaks for it too.
    gaps = evidence - np.append(np.sort(evidence), 0)[len(evidence) - hits - 1].clip(0)
    best = np.argmax((gain > 0) * (gain + _QUESTIONS_A_NAT * gaps.clip(max=2)))
    return (evidence[best], lucky[best]) if gain[best] > 0 else (np.inf, 0)


def _beats_luck(hits: int, lucky: float, odds: float) -> bool:
    """A binomial test of the right answers that pass against the wrong ones that do."""
    # The threshold was chosen among many, and the nth from the top gets 1 / n² of the allowance.
    nth = lucky / odds + 1
    return bool(betainc(hits, nth, odds / (1 + odds)) * nth**2 <= _ALPHA)


def leaks_in_words(found: pd.DataFrame, asked: int, whose: str) -> str:
    """`found` is from `leaks`, and `asked` counts the questions."""
    text = ""
    if len(found):
        count = int(found["leak"].sum())
        text = (
            f"The text gives the answer away in {f'{count:,}' if count else 'none'} of "
            f"{counted(len(found), 'question')}, as far as {whose} can show."
        )
    if others := asked - len(found):
        text += (
            f" No leak can be told from luck in {counted(others, 'question')} without a yes, a no "
            "or a letter to go by."
        )
    return text.strip()
