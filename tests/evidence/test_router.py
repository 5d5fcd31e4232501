from dataclasses import replace

import numpy as np
import pytest
import torch
from markupsafe import escape

import counterprobe
from counterprobe import InputError
from counterprobe.evidence import Evidence
from counterprobe.evidence.report.methods import compare_methods
from counterprobe.evidence.results.findings import router_sentence
from counterprobe.evidence.router import Gap, draw_router
from tests.evidence.cases import additive, save


@pytest.mark.usefixtures("without_report")
@pytest.mark.parametrize("honest", [True, False])
def test_a_router_is_called_faithful_only_when_it_is(tmp_path, honest):
    def predict(features, visible):
        worth, decoy = (torch.stack([x[..., n] for x in features.values()], 2) for n in (0, 1))
        weights = torch.nn.functional.pad(worth if honest else decoy, (0, 1))
        return {"intensity": worth.sum(dim=(1, 2)), "router": weights}

    audio, vision = np.random.default_rng(0).exponential(size=(2, 40, 12, 2))
    data = save(tmp_path / "d.npz", text=None, audio=audio, vision=vision)
    run = counterprobe.run(Evidence(data, predict, fill="zero"), tmp_path / "run")
    assert (run.findings["router_deletion_auc"].verdict == "above") == honest
    assert ("by these tests" if honest else "not shown to be") in router_sentence(run.findings)


@pytest.mark.usefixtures("without_report")
def test_a_routers_weight_on_padding_is_no_exposure(tmp_path):
    def predict(features, visible):
        return additive(features, visible) | {"router": torch.ones(len(visible["audio"]), 12, 3)}

    data = save(tmp_path / "d.npz", 2, text=None, audio_lengths=[4, 0])
    run = counterprobe.run(Evidence(data, predict), tmp_path / "run")
    assert run.table("router").exposure.tolist() == [0.25, 0.75, 0, 1]


def test_the_report_has_every_figure_and_the_sentence_on_the_router(runs):
    run = runs["mofe"]
    assert escape(router_sentence(run.findings)) in run.report().read_text()
    across = {"class_words", "class_times"}
    drawn = {path.stem for path in (run.path / "figures").glob("*.pdf")}
    assert drawn == {"reliance", "shares", "deletion", "known_spans", "typical_card", *across}


def test_the_three_methods_are_compared(runs, tmp_path):
    found = compare_methods(runs["early-concat"], runs["mofe"], tmp_path)
    effects = found.table.query("measure == 'deletion_auc'").set_index("method")
    assert effects.index.tolist() == ["E0", "E1", "E2", "E2 less E1"]
    assert effects.effect["E1"] == runs["mofe"].findings["router_deletion_auc"].effect
    assert effects.effect["E2 less E1"] == pytest.approx(
        effects.effect["E2"] - effects.effect["E1"]
    )
    assert ((effects.low < effects.effect) & (effects.effect < effects.high)).all()
    assert {path.suffix for path in tmp_path.iterdir()} == {".csv", ".txt", ".png", ".pdf"}
    with pytest.raises(InputError, match="without a router"):
        compare_methods(runs["mofe"], runs["early-concat"])


def test_a_gap_moves_all_weight_to_the_experts_without_it(planted, checkpoints, runs, tmp_path):
    gap = Gap(0, ["text", "audio"])
    view = draw_router(planted, checkpoints["mofe"], [gap], tmp_path / "figure", split="test")
    complete, hidden = (rows for _, rows in view.scores.groupby("condition", sort=False))
    assert hidden.bin[~hidden.visible_text].tolist() == list(range(7, 13))
    assert (hidden.weight_V[~hidden.visible_text] == 1).all()
    stored = runs["mofe"].table("experts").query("sample == 0").weight
    np.testing.assert_allclose(
        complete.filter(like="weight_").to_numpy().ravel(), stored, atol=1e-6
    )
    np.testing.assert_allclose(view.summary.filter(like="exposure_").sum(axis=1), 1)
    assert (tmp_path / "figure.pdf").read_bytes().startswith(b"%PDF")
    faults = {"no single sample": {"sample": "x"}, "can hide": {"modalities": ["smell"]}}
    for message, fault in (faults | {"fraction": {"fraction": 30}}).items():
        with pytest.raises(InputError, match=message):
            draw_router(planted, checkpoints["mofe"], [replace(gap, **fault)], tmp_path / "other")
