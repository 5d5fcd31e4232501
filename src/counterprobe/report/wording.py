"""The sentences that every study makes from a finding's fields."""

from collections.abc import Mapping
from dataclasses import replace

from counterprobe.report.phrases import amount, counted, interval, sentences
from counterprobe.runs import Finding


def stated(found: Finding, claims: Mapping[str, str], detail: str = "") -> Finding:
    """With its text: the claim of its verdict, then `detail`, then its `grounds`.

    Each claim is a whole sentence, and that of `unclear` says "not shown".
    """
    claim = claims[found.verdict]
    return replace(found, claim=claim, text=sentences(claim, detail, grounds(found)))


def grounds(found: Finding) -> str:
    """The effect and its interval, with the bound if it is negligible, or why there is no test."""
    if found.untested:
        return f"This is untested: {found.untested}. {to_settle(found)}".strip()
    place = f" in {found.where}" if found.where else ""
    basis = f"; {counted(found.clusters, found.noun)}" if found.clusters else ""
    size = (
        f"The {'ratio' if found.unit == '×' else 'difference'} is "
        f"{amount(found.effect, found.unit)}{place} "
        f"(95 % interval {interval(found.low, found.high, found.unit)}{basis})."
    )
    return sentences(size, bound(found), to_settle(found))


def bound(found: Finding) -> str:
    """Of a `negligible` finding, and otherwise empty."""
    if found.verdict != "negligible" or found.margin is None:
        return ""
    most, margin = max(found.high, -found.low), found.margin
    if found.unit == "×":
        most, margin = max(found.high, 1 / found.low), 1 + margin
    return (
        f"So it is at most {amount(most, found.unit)} either way, which is negligible by the "
        f"margin of {amount(margin, found.unit)}."
    )


def to_settle(found: Finding) -> str:
    """Of an `unclear` finding that more data would help, and otherwise empty."""
    if found.verdict != "unclear" or not found.more:
        return ""
    if found.untested:
        return f"A test needs at least {counted(found.more, f'more {found.noun}')}."
    step = 10 ** max(len(str(found.more)) - 2, 0)
    more = counted(-(-found.more // step) * step, f"more {found.noun}")
    return f"About {more} would probably settle it."
