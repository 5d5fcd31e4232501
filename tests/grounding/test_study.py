import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

import counterprobe
from counterprobe import InputError, RunError
from counterprobe.grounding import Grounding
from counterprobe.grounding.model.engine.fast import FastEngine
from counterprobe.grounding.model.families.gemma import Gemma3
from counterprobe.grounding.tables import DISTANCES, OVER_FLOOR
from counterprobe.stats import contrast
from tests.grounding.scenes import picture, write_lines, write_scenes

ALL = ("words", "regions", "attention")


@pytest.fixture
def study(tiny, tmp_path, records):
    options = {"probes": ["words"], "controls": 4, "device": "cpu", "tiling": False}
    return Grounding(tmp_path / "questions.jsonl", tiny("smolvlm"), **options)


@pytest.fixture(scope="module")
def whole(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    records = write_scenes(folder)
    records[0] |= {"question": "Is <b>this</b> $a$ cat & <script>x()</script>?"}
    records[1] |= {"label": "=cat", "question": "Is there a =cat?", "modality": "$\\bad$ 猫"}
    write_lines(folder / "questions.jsonl", [*records, "{broken"])
    study = Grounding(folder / "questions.jsonl", tiny("qwen3"), probes=ALL, controls=4)
    study = replace(study, by="Modality", per_head=True)
    run = counterprobe.run(study, folder / "run", report=False)
    run.report(csv=True)
    return run


def test_the_run_folder_follows_the_contract(whole):
    summary = json.loads((whole.path / "summary.json").read_text())
    assert (summary["format"], summary["study"], summary["complete"]) == (2, "grounding", True)
    assert summary["counts"] == {"total": 17, "done": 16, "skipped": {"broken_line": 1}}
    assert list(summary["findings"]) == [
        *("words_answer", "regions_answer", *ALL),
        *("words_content", "words_before", "words_after"),
    ]
    divergence = whole.table("divergence")
    names = ["sample", "image", "label", "probe", "layer", "controls", *DISTANCES]
    assert list(divergence.columns[:10]) == names
    assert divergence["sample"].tolist() == np.repeat(range(16), 6).tolist()
    assert set(whole.table("layers_by_group")["group"]) == {"CT", "MRI", "$\\bad$ 猫"}
    assert len(whole.table("heads")) == 3 * 4
    for name in ALL:
        assert (whole.path / "figures" / f"{name}.pdf").read_bytes().startswith(b"%PDF")


@pytest.mark.parametrize("probe", ["words", "regions"])
def test_the_layers_table_is_the_contrast_of_the_per_control_rows(whole, probe):
    rows, controls = (t[t["probe"] == probe] for t in map(whole.table, ("divergence", "controls")))
    target = rows.pivot(index="sample", columns="layer", values="clean_vs_target")
    draws = controls.pivot(index="sample", columns=["control", "layer"], values="clean_vs_control")
    expected = contrast(
        target, draws.to_numpy().reshape(16, -1, 3), clusters=np.arange(16) % 8, margin=0.1
    )
    layers = whole.table("layers").query("probe == @probe")
    for name in ("effect", "low", "high"):
        np.testing.assert_allclose(layers[name], getattr(expected, name), rtol=1e-4)
    assert (layers["p"] >= expected.p).all()


def test_the_usual_figure_and_its_floor_are_means_over_the_same_samples(study, go, records):
    records[0]["question"] = "cat,"
    write_lines(study.questions, records)
    run = go(study)
    rows = run.table("divergence")
    means = run.table("means").pivot(index="layer", columns="measure", values="mean")
    assert rows["control_vs_control"].isna().any()
    for name, kept in ((OVER_FLOOR, rows.dropna()), ("target_vs_control", rows)):
        np.testing.assert_allclose(means[name], kept.groupby("layer")["target_vs_control"].mean())


def test_the_report_keeps_users_text_as_text_and_fetches_nothing(whole, browser_page):
    fetched = []
    browser_page.on("request", lambda request: fetched.append(request.url))
    browser_page.goto((whole.path / "report.html").as_uri())
    assert fetched == [(whole.path / "report.html").as_uri()]
    assert browser_page.locator("script, .preview b").count() == 0
    first = browser_page.locator(".preview .target").first
    assert first.inner_text() == "Is <b>this</b> $a$ cat & <script>x()</script>?"
    assert first.locator("mark").inner_text().strip() == "cat"
    assert (
        whole.findings["words_answer"].text in browser_page.locator(".headline").first.inner_text()
    )
    assert browser_page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    assert pd.read_csv(whole.path / "tables" / "samples.csv")["label"][1] == "'=cat"


@pytest.mark.parametrize("mask", ["zero", "mean", "knockout"])
def test_both_engines_give_the_same_tables(study, go, mask):
    study = replace(study, probes=ALL, mask=mask, limit=10)
    fast, plain = go(study), go(replace(study, engine="plain"), "plain")
    assert fast.recorded["engine"] == "fast"
    for name in ("divergence", "controls", "attention", "samples"):
        pd.testing.assert_frame_equal(fast.table(name), plain.table(name), rtol=1e-3, atol=1e-9)
    # A score is a difference of logits, so its rounding does not shrink as it nears zero.
    scores = (run.table("answer_scores") for run in (fast, plain))
    pd.testing.assert_frame_equal(*scores, rtol=0, atol=2e-5)


def test_probes_together_give_what_they_give_apart(study, go):
    together = go(replace(study, probes=ALL)).table("divergence").query("probe == 'regions'")
    apart = go(replace(study, probes=["regions"]), "apart").table("divergence")
    pd.testing.assert_frame_equal(together.reset_index(drop=True), apart, rtol=1e-3, atol=1e-9)


def test_the_order_of_the_records_changes_no_draw(study, go, records, tmp_path):
    forward = go(study).table("divergence")
    backward = go(replace(study, questions=write_lines(tmp_path / "b.jsonl", records[::-1])), "b")
    backward = backward.table("divergence").sort_values(
        ["sample", "layer"], ascending=[False, True]
    )
    np.testing.assert_allclose(forward[list(DISTANCES)], backward[list(DISTANCES)], rtol=1e-3)


def test_a_mismatch_is_said_and_the_plain_engine_used(study, go, tiny, monkeypatch):
    study = replace(study, model=tiny("medgemma"), probes=["regions"], limit=3)
    right = go(study, "right")
    monkeypatch.setattr(Gemma3, "attends_both_ways_in_image", False)
    run = go(study)
    assert run.recorded["engine"] == "plain"
    assert any("did not match" in warning for warning in run.summary["warnings"])
    pd.testing.assert_frame_equal(run.table("divergence"), right.table("divergence"), rtol=1e-3)


def test_bad_samples_are_counted_with_their_place(study, go, records, tmp_path):
    (tmp_path / "text.png").write_text("not an image")
    picture((300, 300)).save(tmp_path / "cut.jpg")
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "cut.jpg").read_bytes()[:2000])
    good = records[0]
    bad = {
        "broken_line": '{"image": "0.png", "quest',
        "image_missing": good | {"image": "gone.png"},
        "image_unreadable": good | {"image": "text.png"},
        "label_not_found": good | {"label": "zebra"},
        "missing_field": good | {"label": None},
        "no_control": good | {"question": "cat"},
        "special_token": good | {"question": "Is there a <|im_start|> cat?"},
        "question_too_long": good | {"question": "cat " * 9000},
    }
    write_lines(study.questions, [good, "", *bad.values(), good | {"image": "cut.jpg"}, good])
    run = go(study)
    skipped = run.table("skipped")
    assert skipped["reason"].tolist() == [*bad, "image_unreadable"]
    assert skipped["place"].tolist() == [f"line {sample + 2}" for sample in range(1, 10)]
    assert run.table("samples")["sample"].tolist() == [0, 10]
    assert run.findings["words"].verdict == "unclear"
    assert "too few" in run.findings["words"].text


def test_a_bad_box_costs_only_the_probes_that_need_it(study, go, records):
    records[3]["bbox"] = [5, 5, 0, 5]
    write_lines(study.questions, records)
    run = go(replace(study, probes=["words", "regions"]))
    assert run.summary["counts"]["partly_skipped"] == {"box_empty": 1}
    assert run.table("answer_scores").query("sample == 3")["probe"].unique().tolist() == ["words"]


def test_a_non_finite_state_is_a_skip(study, go, monkeypatch):
    read = FastEngine.read

    def poisoned(self, requests):
        readings = read(self, requests)
        for one, reading in zip(requests, readings, strict=True):
            if "dog" in one.prompt.tokens.question and one.edits and one.states:
                reading.states[1, 0] = np.nan
        return readings

    monkeypatch.setattr(FastEngine, "read", poisoned)
    run = go(study)
    assert run.summary["counts"] == {"total": 16, "done": 8, "skipped": {"non_finite": 8}}


def test_a_sample_that_does_not_fit_in_memory_is_tried_again_or_skipped(study, go, monkeypatch):
    read = FastEngine.read

    def small_memory(self, requests):
        if any("dog" in request.prompt.tokens.question for request in requests):
            raise torch.OutOfMemoryError
        return read(self, requests)

    with monkeypatch.context() as patch:
        patch.setattr(FastEngine, "read", small_memory)
        with pytest.raises(RunError, match="8 of 16 samples could not be computed"):
            go(study)
        accepted = go(study, "accepted", keep_going=True)
    assert accepted.summary["counts"]["skipped"] == {"out_of_memory": 8}
    assert go(study).summary["counts"]["done"] == 16


def test_no_usable_sample_fails_without_loading_the_model_or_blocking_the_folder(
    study, go, tmp_path, monkeypatch
):
    (tmp_path / "empty").mkdir()
    with monkeypatch.context() as patch, pytest.raises(RunError, match=r"image_missing 16.*line 1"):
        patch.setattr("counterprobe.grounding.model.vision_language.load_network", None)
        go(replace(study, images=tmp_path / "empty"))
    assert go(study).summary["counts"]["done"] == 16


def test_a_changed_image_or_model_is_refused_but_a_file_saved_again_is_not(
    study, go, tiny, tmp_path
):
    go(study)
    study.questions.write_text(study.questions.read_text(), "utf-8-sig", newline="\r\n")
    go(replace(study, batch_size=64))
    with pytest.raises(InputError, match="'model' has changed"):
        go(replace(study, model=tiny("llava")))
    picture((200, 120), 99).save(tmp_path / "0.png")
    with pytest.raises(InputError, match="'images' has changed"):
        go(study)


def test_an_unknown_family_runs_words_and_says_so_for_regions(study, go, tiny):
    study = replace(study, model=tiny("mistral3"), limit=2)
    with pytest.raises(InputError, match="--probe words still works"):
        go(replace(study, probes=["regions"]))
    assert go(study).recorded["engine"] == "fast"


def test_open_questions_report_the_answers_log_probability(study, go):
    run = go(replace(study, question_type="attribute", limit=3))
    assert (run.table("answer_scores")["score"] < 0).all()
    assert "yes_rate" not in run.metrics


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"probes": ["word"]}, "words, regions, attention"),
        ({"mask": "blur"}, "zero, mean, knockout"),
        ({"controls": 0}, "from 1 to the limit of 256"),
        ({"by": "organ"}, "no field 'organ'"),
        ({"max_pixels": 900}, "no effect"),
        ({"device": "tpu"}, "not on this machine"),
    ],
)
def test_bad_settings_are_named(study, go, settings, message):
    with pytest.raises(InputError, match=message):
        go(replace(study, **settings))


def test_a_runs_stored_settings_repeat_it(study, go):
    first = go(replace(study, limit=2))
    assert (
        go(
            Grounding(**first.settings | {"questions": study.questions, "model": study.model})
        ).summary
        == first.summary
    )
