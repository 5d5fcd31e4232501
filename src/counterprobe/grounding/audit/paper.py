"""The audit's table as it goes into a paper: in Markdown and in LaTeX."""

import math
import re
import unicodedata

import pandas as pd

from counterprobe.report import p_value
from counterprobe.report.page import is_tested

ACCURACIES = ("own", "donors", "no_image", "majority", "circular")
_NOTE = (
    "Accuracies are in per cent. The effect is that with the question's own image less that with "
    "donors, which are other questions' images, in points."
)
_FITTED = (
    r"\ifdefined\resizebox\ifdim\wd0>\linewidth\sbox0{\resizebox{\linewidth}{!}{\usebox0}}\fi\fi"
    r"\usebox0}"
)
_LATEX = {c: f"\\{c}" for c in "&%$#_{}"} | {c: f"{{{c}}}" for c in "[]*`'"}
_LATEX |= {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", '"': r'\texttt{"}'}
_LATEX |= {"−": "$-$", "–": "--", "ß": r"\ss{}", "ø": r"\o{}", "Ø": r"\O{}", "ł": r"\l{}"}
_ACCENTS = dict(zip("\u0300\u0301\u0302\u0303\u0308\u030a\u030c\u0327", "`'^~\"rvc", strict=True))


def cells(table: pd.DataFrame) -> pd.DataFrame:
    def figure(share: float) -> str:
        return f"{100 * share:.1f}".replace("-", "−") if math.isfinite(share) else "–"

    shown = table[["benchmark", "model"]].map(lambda name: " ".join(name.split()))
    shown = shown.join(table[["questions", "images"]].map("{:,}".format))
    shown = shown.join(table.filter([*ACCURACIES, "effect"]).map(figure))
    shown = shown.rename(columns={"no_image": "no image"})
    bounds = zip(table["low"], table["high"], strict=True)
    shown["95 % interval"] = [
        f"{figure(low)} to {figure(high)}" if math.isfinite(high) else "–" for low, high in bounds
    ]
    tested = is_tested(table)
    shown["p"] = table["p"].map(p_value).where(tested, "–")
    return shown.assign(verdict=table["verdict"].where(tested, "untested"))


def markdown(table: pd.DataFrame) -> str:
    shown = cells(table).map(lambda text: re.sub(r"([\\`*_\[\]|~$@]|:(?=/))", r"\\\1", text))
    shown = shown.replace({"&": "&amp;", "<": "&lt;", ">": "&gt;"}, regex=True)
    sides = [{"l": ":--", "r": "--:"}[side] for side in _sides(shown)]
    rows = [shown.columns, sides, *shown.to_numpy()]
    return "".join(f"| {' | '.join(row)} |\n" for row in rows) + f"\n{_NOTE}\n"


def latex(table: pd.DataFrame) -> str:
    """A `tabular` to `\\input`. It needs only booktabs, and works with any engine."""
    shown, line = cells(table), lambda row: " & ".join(map(_in_latex, row)) + r" \\"
    lines = [f"% {_NOTE}", r"% It needs \usepackage{booktabs}, and graphicx to shrink to fit."]
    lines += [r"{\noindent\scriptsize\setlength{\tabcolsep}{2pt}\sbox0{%"]
    lines += [rf"\begin{{tabular}}{{{_sides(shown)}}}", r"\toprule", line(shown.columns)]
    for _, rows in shown.groupby("benchmark", sort=False):
        lines += [r"\midrule", *map(line, rows.to_numpy())]
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}}%", _FITTED, ""])


def _sides(shown: pd.DataFrame) -> str:
    return f"ll{'r' * (len(shown.columns) - 3)}l"


def _in_latex(text: str) -> str:
    def escaped(letter: str) -> str:
        base, *accents = list(unicodedata.normalize("NFD", letter))
        if letter in _LATEX or " " <= letter <= "~":
            return _LATEX.get(letter, letter)
        if base.isascii() and base.isalpha() and "".join(accents) in _ACCENTS:
            return f"\\{_ACCENTS[accents[0]]}{{{base}}}"
        # pdfLaTeX stops at a letter that its fonts lack.
        return f"{{[}}U+{ord(letter):04X}{{]}}"

    # Two hyphens would become a dash.
    parts = re.split("(?<=-)(?=-)", unicodedata.normalize("NFC", text))
    return "{}".join("".join(map(escaped, part)) for part in parts)
