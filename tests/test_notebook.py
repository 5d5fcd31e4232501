"""What a notebook shows, and the example that a user would paste into one."""

import runpy
import sys
from pathlib import Path

import numpy as np

import counterprobe


def test_the_grounding_example_runs_and_its_run_shows_in_a_notebook(
    tiny, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(sys, "argv", ["grounding.py", str(tmp_path / "<b>"), str(tiny("smolvlm"))])
    runpy.run_path(str(Path(__file__).parents[1] / "examples/grounding.py"), run_name="__main__")
    assert "paired on 9 questions" in capsys.readouterr().out
    run = counterprobe.Run(tmp_path / "<b>" / "zeroed")
    shown = run._repr_html_()
    assert run.findings["words"].verdict in shown
    assert "9 of 9 samples done" in shown
    assert shown.count("data:image/png") == 1
    assert "<b>" not in shown
    assert type(shown) is str


def test_a_plain_function_shows_its_findings_too():
    letters = np.random.default_rng(0).integers(4, size=(40, 30))
    sequences = ["".join("ACGU"[letter] for letter in row) for row in letters]
    found = counterprobe.codes.transfer(list(letters), sequences, k=2, explain=False)
    assert found.findings["transfer"].text in found._repr_html_()


def test_an_explanation_shows_its_shares_and_segments():
    def predictor(features, visible):
        return {"intensity": 3 * features["<a>"].sum((1, 2)) + features["b"].sum((1, 2))}

    features = dict.fromkeys(["<a>", "b"], np.ones((10, 1)))
    shown = counterprobe.evidence.explain(predictor, features)._repr_html_()
    assert all(text in shown for text in ("0.750", "0.250", "supporting", "&lt;a&gt;"))
