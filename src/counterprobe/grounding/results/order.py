"""Which letters the model picks when the choices come in every order."""

import pandas as pd

from counterprobe.report import listed, percent
from counterprobe.stats.intervals import accuracy_interval


def letter_rates(rows: pd.DataFrame, clusters: pd.Series) -> pd.DataFrame:
    """From `choice_scores`: the share of all answers that pick each letter, and that should."""
    asked = rows[rows["letter"] == "A"].groupby("sample").size()
    published, owners = rows[rows["variant"] == "target"], clusters[asked.index.repeat(asked)]
    found = []
    for letter, own in rows.groupby("letter"):
        # A question with fewer choices lacks the letter, and so never picks it.
        lacking = owners.drop(own["sample"].unique())
        picked = pd.Series([*own["picked"], *[0] * len(lacking)], dtype=float)
        rate = accuracy_interval(picked, pd.Series([*clusters[own["sample"]], *lacking]))
        first = published["picked"][published["letter"] == letter].sum() / len(asked)
        found.append((letter, *rate, own["right"].sum() / asked.sum(), first))
    return pd.DataFrame(found, columns=["letter", "picked", "low", "high", "right", "as_published"])


def order_in_words(shares: dict[str, float], letters: pd.DataFrame) -> str:
    picks = listed(f"{row.letter} {percent(row.picked)}" for row in letters.itertuples())
    return (
        f"The model is right {percent(shares['target'])} of the time in the published order of the "
        f"choices, {percent(shares['control'])} in the others, and {percent(shares['circular'])} "
        f"under all of them (the circular accuracy). Over all orders it picks {picks} of the time."
    )
