"""SmolVLM-500M on real photographs, against values from plain forward passes made elsewhere."""

import json

import numpy as np
import pytest

import counterprobe
from counterprobe.grounding import Grounding
from counterprobe.grounding.curves import DISTANCES
from counterprobe.grounding.data.questions import read_questions


@pytest.fixture(scope="module")
def coco(real_data, tmp_path_factory):
    study = Grounding(
        real_data / "coco" / "questions.jsonl",
        "HuggingFaceTB/SmolVLM-500M-Instruct",
        dtype="float32",
    )
    return counterprobe.run(study, tmp_path_factory.mktemp("coco"))


def test_distances_and_margins_match_the_reference(coco, real_data):
    lines = (real_data / "coco" / "expected.jsonl").read_text().splitlines()
    divergence, answers = coco.table("divergence"), coco.table("answers").set_index("sample")
    assert coco.recorded["engine"] == "fast"
    assert len(answers) == len(lines) == 24
    for expected in map(json.loads, lines):
        rows = divergence[divergence["sample"] == expected["sample"]]
        assert set(rows["controls"]) == {expected["controls"]}
        for name in DISTANCES:
            values = np.array(expected[name], dtype=float)
            np.testing.assert_allclose(rows[name], values, rtol=1e-3, atol=1e-9)
        margins = answers.loc[expected["sample"], ["clean", "target"]].tolist()
        reference = [expected["clean_margin"], expected["target_margin"]]
        assert margins == pytest.approx(reference, abs=1e-3)


def test_the_label_is_below_its_controls_early_and_above_them_from_layer_20(coco):
    verdicts = coco.table("layers")["verdict"].tolist()
    assert verdicts[0] == "below"
    assert "above" not in verdicts[:19]
    assert set(verdicts[19:]) == {"above"}
    assert "at layers 20–32" in coco.findings["words"].text
    assert coco.summary["warnings"] == []


@pytest.mark.parametrize(
    ("path", "count"), [("coco/instances.json", 76), ("cxr/instances.json", 28)]
)
def test_real_annotations_give_a_question_per_image_and_class(real_data, path, count):
    assert len(read_questions(real_data / path, "localization", None)) == count
