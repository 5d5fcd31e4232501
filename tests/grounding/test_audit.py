"""The image audit's findings and report, from generated tables."""

from dataclasses import asdict
from itertools import product

import numpy as np
import pandas as pd
import pytest

from counterprobe.grounding.method.probe import Description
from counterprobe.grounding.method.probes import BUILT_IN
from counterprobe.grounding.report.page import describe
from counterprobe.grounding.results.conclusion import conclude
from counterprobe.grounding.results.scores import scores
from counterprobe.grounding.tables import ANSWER_SCORES


class Audit:
    """Stands in for a stored run. `says` gives the log-odds of yes, from what an image shows."""

    study = "grounding"

    def __init__(self, path, says, images, *, scored=True):
        rows, truth = [], np.random.default_rng(0).random((images, images)) < 0.5
        for sample, step in product(range(images), range(5)):
            shown = sample // 4 * 4 + (sample + step) % 4
            wanted = truth[sample, sample]
            score = says(None if step == 4 else truth[sample, shown]) * (1 if wanted else -1)
            row = {"sample": sample, "probe": "image", "trial": 0, "edited": step > 0}
            row["variant"] = ["target", "control", "control", "control", "no_image"][step]
            row |= {"draw": step - 1, "donor_cluster": str(shown)} if 0 < step < 4 else {}
            rows.append(row | {"score": score if scored else None, "correct": score > 0})
        table = pd.DataFrame(rows).reindex(columns=ANSWER_SCORES.names)
        samples = pd.DataFrame({"sample": range(images), "kind": "yes_no", "group": None})
        samples = samples.assign(
            **dict.fromkeys(["image", "cluster", "question"], samples["sample"].astype(str)),
            label="",
            generated="",
            on_candidates=np.nan,
            answer=np.where(truth.diagonal(), "yes", "no"),
            correct=table["correct"][::5].to_numpy(),
        )
        self.path, self.manifest = path, {"inputs": {}}
        self.tables = {"samples": samples, "answer_scores": table, "skipped": samples[:0]}
        self.settings = {"seed": 0, "margin": 0.05, "by": None, "donors": 3, "donors_by": None}
        self.settings |= {"model": "m", "questions": "q.jsonl"}
        self.recorded = {"probes": [asdict(Description.of(BUILT_IN["image"]()))], "prompt": "Q?"}
        self.recorded |= {"model_revision": "", "dtype": "float32"}
        outcome = conclude(self)
        self.findings, self.metrics = outcome.findings, outcome.metrics
        self.tables |= outcome.tables
        self.summary = {"counts": {"done": images}}

    def table(self, name, columns=None):
        return self.tables[name].copy()

    def table_in_batches(self, name, columns=None):
        yield self.table(name)


@pytest.mark.parametrize("scored", [True, False])
def test_a_model_that_reads_the_image_is_found_with_or_without_scores(tmp_path, scored):
    run = Audit(tmp_path, lambda seen: 2 if seen else -2, 24, scored=scored)
    assert list(run.findings) == ["image_accuracy", "image"][: 1 + scored]
    shares, found = run.metrics["accuracies"]["image"], run.findings["image_accuracy"]
    assert (found.verdict, found.effect) == ("above", pytest.approx(1 - shares["control"]))
    page = describe(run)
    assert (page.opening.news, page.opening.prompt) == ("good", "Q?")
    assert "It is right 100 % of the time with its own image" in page.opening.answer
    assert page.headlines[0] == "image_accuracy"
    assert ("image" in scores(run)) == scored


@pytest.mark.parametrize(("images", "verdict"), [(24, "unclear"), (80, "negligible")])
def test_confidence_that_changes_no_answer_is_no_good_news(tmp_path, images, verdict):
    run = Audit(tmp_path, lambda seen: -1 if seen else -5, images)
    assert [found.verdict for found in run.findings.values()] == [verdict, "above"]
    assert run.findings["image"].good is None
    opening = describe(run).opening
    assert opening.news == "bad"
    assert opening.answer.startswith(f"The model gives the same answer, “no”, to all {images}")
    assert ("at most" in opening.answer) == (verdict == "negligible")
