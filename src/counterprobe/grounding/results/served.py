"""What a run through a server adds to its outcome: the checks, the cost and odd answers."""

import pandas as pd

from counterprobe.report import counted, percent, shortened
from counterprobe.runs import StoredRun

_SHOWN = 3


def server_in_words(run: StoredRun) -> str:
    if "server" not in run.recorded:
        return ""
    usage = run.recorded.get("usage", {})
    cost = f"The run took {counted(usage.get('requests', 0), 'request')}"
    if usage.get("prompt_tokens"):
        cost += (
            f", {counted(usage['prompt_tokens'], 'prompt token')} and "
            f"{counted(usage['answer_tokens'], 'answer token')}"
        )
    return f"{run.recorded['server']['summary']} {cost}."


def server_outcome(run: StoredRun) -> tuple[dict[str, int], list[str]]:
    """Metrics and warnings."""
    if "server" not in run.recorded:
        return {}, []
    metrics = run.recorded.get("usage", {}) | {"unmatched": 0}
    warnings = list(run.recorded["server"]["warnings"])
    if "answer_scores" not in run.tables:
        return metrics, warnings
    rows = run.table("answer_scores", ["edited", "unmatched"])
    clean = run.table("clean_answers", ["unmatched"])["unmatched"]
    answers = pd.concat([clean, rows["unmatched"][rows["edited"]]])
    if total := int(answers.count()):
        commonest = answers.value_counts()[:_SHOWN].items()
        shown = (
            f"{f'“{shortened(text, 80)}”' if text else 'nothing, or cut off'} ({times:,})"
            for text, times in commonest
        )
        warnings.append(
            f"{total:,} of the {counted(len(answers), 'answer')} ({percent(total / len(answers))}) "
            f"could not be matched to any that can be given, and count as not right. Of these, "
            f"{clean.count():,} had the question's own image and text. The commonest: "
            f"{'; '.join(shown)}. "
            "The column `unmatched` of answer_scores has them all; --instruction may help."
        )
    return metrics | {"unmatched": total}, warnings
