"""How numbers and lists are written, in reports and in the terminal alike."""

import math
import re
from collections.abc import Callable, Iterable
from itertools import groupby
from typing import Any


def number(value: float) -> str:
    """Three significant digits, and a dash for a missing value."""
    if math.isnan(value):
        return "–"
    if math.isinf(value):
        return "∞" if value > 0 else "−∞"
    # A donor test's interval that would cross zero stops at the smallest float instead.
    if 0 < abs(value) < 1e-300:
        return f"just {'above' if value > 0 else 'below'} 0"
    # Effects that cancel leave the last bits of a sum.
    value *= abs(value) > 5e-14
    text = f"{value:,.0f}" if 99.95 <= abs(value) < 1e9 else f"{value:#.3g}" if value else "0"
    return text.replace("-", "−")


def scale_of(unit: str) -> int:
    """Shares are stored as fractions, and shown in `%`; their differences, in `points`."""
    return 100 if unit in ("%", "points") else 1


def amount(value: float, unit: str = "") -> str:
    """`1.67×`, `1.07 %` for the share 0.0107, `2.50 points` for a difference of shares, `3 bits`.

    A table with the same unit shows the same digits.
    """
    gap = "" if unit in ("", "×") else " "
    return f"{number(value * scale_of(unit))}{gap}{unit}"


def interval(low: float, high: float, unit: str = "") -> str:
    if not math.isfinite(high):
        return "unbounded"
    return f"{number(low * scale_of(unit))} to {amount(high, unit)}"


def p_value(p: float) -> str:
    if p < 0.0001:
        return "<0.0001"
    return "1" if p >= 1 else f"{p:.4f}" if p < 0.001 else f"{p:.2g}"


def counted(count: int, noun: str) -> str:
    """`1 image`, `1,200 images`, `3 families`."""
    plural = re.sub("(?<=[^aeiou])y$", "ie", noun) + "s"
    return f"{count:,} {noun if count == 1 else plural}"


def percent(share: float, *, precise: bool = False) -> str:
    """Whole per cent, never rounded to all or to nothing; or three significant digits."""
    if precise:
        return amount(share, "%")
    if 0.995 <= share < 1:
        return ">99 %"
    return "<1 %" if 0 < share <= 0.005 else f"{100 * share:.0f} %"


def listed(items: Iterable[str]) -> str:
    """`a`, `a and b`, `a, b and c`."""
    *others, last = items
    return f"{', '.join(others)} and {last}" if others else last


def sentences(*parts: str | None) -> str:
    """A paragraph of those that are not empty."""
    return " ".join(part for part in parts if part)


def ranges(numbers: Iterable[int], spell: Callable[[int], str] = str) -> str:
    """`1–5, 8 and 20–32`."""
    steps = groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0])
    runs = [[spell(value) for _, value in run] for _, run in steps]
    return listed(f"{run[0]}–{run[-1]}" if len(run) > 1 else run[0] for run in runs)


def capitalised(text: str) -> str:
    return text[:1].upper() + text[1:]


def shortened(text: str, longest: int) -> str:
    """On one line, for a figure."""
    line = " ".join(text.split())
    return line if len(line) <= longest else f"{line[: longest - 1]}…"


def tally(summary: dict[str, Any]) -> str:
    """How many samples are done, and why the others are not."""
    counts = summary["counts"]
    line = f"{counts['done']:,} of {counted(counts['total'], 'sample')} done"
    for key in ("skipped", "partly_skipped"):
        if reasons := counts.get(key):
            each = ", ".join(f"{reason} {count:,}" for reason, count in reasons.items())
            line += f"; {key.replace('_', ' ')}: {each}"
    return f"{line}." if summary["complete"] else f"Partial run: {line}."
