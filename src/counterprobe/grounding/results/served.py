"""What a run through a server adds to its outcome: the checks, the cost and odd answers."""

import pandas as pd

from counterprobe.grounding.results.draft import Draft
from counterprobe.report import counted, percent, shortened

_SHOWN = 3


def add_server_notes(draft: Draft) -> None:
    run = draft.run
    server, usage = run.recorded["server"], run.recorded.get("usage", {})
    cost = counted(usage.get("requests", 0), "request")
    if usage.get("prompt_tokens"):
        cost += (
            f", {counted(usage['prompt_tokens'], 'prompt token')} and "
            f"{counted(usage['answer_tokens'], 'answer token')}"
        )
    draft.add_summary("server", server["summary"], f"The run took {cost}.")
    draft.warnings += server["warnings"]
    answers = clean = draft.samples["unmatched"]
    if "answer_scores" in run.tables:
        rows = run.table("answer_scores", ["edited", "unmatched"])
        answers = pd.concat([clean, rows["unmatched"][rows["edited"]]])
    total = int(answers.count())
    draft.metrics |= usage | {"unmatched": total}
    if total:
        commonest = (
            f"{f'“{shortened(text, 80)}”' if text else 'nothing, or cut off'} ({times:,})"
            for text, times in answers.value_counts()[:_SHOWN].items()
        )
        draft.warnings.append(
            f"{total:,} of the {counted(len(answers), 'answer')} ({percent(total / len(answers))}) "
            f"could not be matched to any that can be given, and count as not right. Of these, "
            f"{clean.count():,} had the question's own image and text. The commonest: "
            f"{'; '.join(commonest)}. "
            "The column `unmatched` of answer_scores has them all; --instruction may help."
        )
