"""How numbers are written, in reports and in the terminal alike."""

import math


def number(value: float) -> str:
    """Three significant digits, and a dash for a missing value."""
    if math.isnan(value):
        return "–"
    if math.isinf(value):
        return "∞" if value > 0 else "−∞"
    text = f"{value:,.0f}" if 99.95 <= abs(value) < 1e9 else f"{value:#.3g}" if value else "0"
    return text.replace("-", "−")


def interval(low: float, high: float) -> str:
    return f"{number(low)} to {number(high)}" if math.isfinite(high) else "unbounded"


def p_value(p: float) -> str:
    return "1" if p >= 1 else f"{p:.4f}" if p < 0.001 else f"{p:.2g}"


def counted(count: int, noun: str) -> str:
    """`1 image`, `1,200 images`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def percent(share: float, *, precise: bool = False) -> str:
    """Whole per cent, never rounded to all or to nothing; or three significant digits."""
    if precise:
        return f"{number(100 * share)} %"
    if 0.995 <= share < 1:
        return ">99 %"
    return "<1 %" if 0 < share <= 0.005 else f"{100 * share:.0f} %"
