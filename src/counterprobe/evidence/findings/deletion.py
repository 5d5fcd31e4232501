"""Does the predictor need the top-ranked bins more than it needs random ones?"""

from collections.abc import Mapping

import pandas as pd

from counterprobe.evidence.faithfulness import MEASURES, PERCENTS
from counterprobe.evidence.findings.draws import Compared, Tester
from counterprobe.evidence.tables import CURVE
from counterprobe.evidence.wording import value_name
from counterprobe.report import number
from counterprobe.runs import Finding

_ACTIONS = {
    "comprehensiveness": "Deleting {top} takes {target} from the {value}",
    "sufficiency": "Keeping only {top} takes {target} from the {value}",
    "deletion_auc": "Deleting up to 70 % of the bins, by {ranking}, takes on average {target} "
    "from the {value}",
}
_READINGS: Mapping[str, Mapping[str, str]] = {
    "comprehensiveness": {
        "above": "The predictor relies on {top} more than on random spans.",
        "below": "Deleting {top} costs the prediction less than deleting random spans.",
        "unclear": "The predictor is not shown to rely on {top} more than on random spans.",
    },
    "sufficiency": {
        "above": "Alone, {top} keep less of the prediction than random spans do.",
        "below": "Alone, {top} keep more of the prediction than random spans do.",
        "unclear": "Alone, {top} are not shown to keep more of the prediction than random spans.",
    },
    "deletion_auc": {
        "above": "Ranking by {ranking} beats random spans over the whole deletion curve.",
        "below": "Ranking by {ranking} does worse than random spans over the deletion curve.",
        "unclear": "Ranking by {ranking} is not shown to beat random spans.",
    },
}


def deletion_findings(
    faithfulness: pd.DataFrame, tester: Tester, value: str
) -> tuple[dict[str, Finding], pd.DataFrame]:
    """The findings of each method and output, and the same figures as a table."""
    findings, tables, first = {}, [], faithfulness.output.iloc[0]
    for (method, output), rows in faithfulness.groupby(["method", "output"], sort=False):
        compared = tester.compare_draws(rows, MEASURES)
        prefix = "router_" if method == "router" else "" if output == first else f"{output}_"
        for column, measure in enumerate(MEASURES):
            text = _sentence(compared, column, method, value_name(output, value))
            findings[prefix + measure] = Finding.of(compared.result, column, text)
        tables.append(compared.rows(method=method, output=output, measure=MEASURES))
    return findings, pd.concat(tables, ignore_index=True)


def deletion_curves(faithfulness: pd.DataFrame, tester: Tester) -> pd.DataFrame:
    groups = faithfulness.groupby(["method", "output"], sort=False)
    curves = [
        tester.compare_draws(rows, CURVE).rows(method=method, output=output, percent=PERCENTS)
        for (method, output), rows in groups
    ]
    return pd.concat(curves, ignore_index=True)


def _sentence(compared: Compared, column: int, method: str, value: str) -> str:
    ranking = "router utility" if method == "router" else "occlusion score"
    words = {"ranking": ranking, "value": value, "target": number(compared.target[column])}
    measure = MEASURES[column]
    reading = _READINGS[measure][compared.result.verdict[column]]
    return (
        f"{reading.format(top=f'the top 10 % of bins by {ranking}', **words)} "
        f"{_ACTIONS[measure].format(top='them', **words)}, against "
        f"{number(compared.control[column])} for random spans of the same shape "
        f"({compared.figures(column)})."
    )
