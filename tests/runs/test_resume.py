"""The run folder's promises, shown on the grounding study with a tiny model."""

import json
import os
from dataclasses import replace

import pandas as pd
import pytest

import counterprobe
from counterprobe import InputError, RunError
from counterprobe.grounding import Grounding
from counterprobe.grounding.data.screening import Scene
from counterprobe.runs.journal import Journal
from counterprobe.runs.manifest import locked
from tests.grounding.scenes import write_lines, write_scenes


@pytest.fixture(scope="module")
def study(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("scenes")
    write_scenes(folder)
    return Grounding(
        folder / "questions.jsonl",
        tiny("smolvlm"),
        probes=["words"],
        tiling=False,
        controls=3,
        device="cpu",
    )


@pytest.fixture(scope="module")
def undisturbed(study, tmp_path_factory):
    return counterprobe.run(study, tmp_path_factory.mktemp("undisturbed"), report=False)


def assert_same_tables(run, expected, **options):
    assert run.tables == expected.tables
    for name in run.tables:
        pd.testing.assert_frame_equal(run.table(name), expected.table(name), **options)


def interrupt_after(count, monkeypatch, study, folder):
    append, stored = Journal.append, []

    def appending(self, result):
        if len(stored) == count:
            raise KeyboardInterrupt
        append(self, result)
        stored.extend(["sample"] if "samples" in result.tables else [])

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Journal, "append", appending)
        counterprobe.run(study, folder)


def test_an_interrupted_run_reports_as_partial_and_resumes_to_the_same_tables(
    study, undisturbed, tmp_path, monkeypatch
):
    interrupt_after(5, monkeypatch, study, tmp_path)
    partial = counterprobe.Run(tmp_path)
    assert (partial.summary["complete"], partial.summary["counts"]["done"]) == (False, 5)
    assert "Partial run" in partial.report(csv=True).read_text()
    scenes = []
    load = Scene.image
    monkeypatch.setattr(
        Scene, "image", lambda scene: scenes.append(scene.sources[0].stem) or load(scene)
    )
    resumed = counterprobe.run(study, tmp_path, report=False)
    # Image 0 is only for the check of the fast engine, and image 2 was half done.
    assert set(scenes) == set("0234567")
    assert_same_tables(resumed, undisturbed, check_exact=True)
    assert not list(tmp_path.glob("tables/*.csv"))
    assert resumed.summary == undisturbed.summary


def test_repeating_a_finished_run_loads_no_model(study, undisturbed, monkeypatch):
    monkeypatch.setattr("counterprobe.grounding.model.vision_language.load_network", None)
    again = counterprobe.run(
        replace(study, device="auto", batch_size=7), undisturbed.path, report=False
    )
    assert again.findings == undisturbed.findings


def test_other_settings_are_refused_with_the_difference(study, undisturbed):
    with pytest.raises(InputError, match="mask was None, now 'mean'; seed was 0, now 3"):
        counterprobe.run(replace(study, mask="mean", seed=3), undisturbed.path)


def test_a_second_run_in_one_folder_is_refused(study, tmp_path):
    with locked(tmp_path), pytest.raises(InputError, match="Another process"):
        counterprobe.run(study, tmp_path)


def test_a_folder_of_other_work_is_not_overwritten(study, tmp_path):
    (tmp_path / "report.html").write_text("mine")
    with pytest.raises(InputError, match="would overwrite"):
        counterprobe.run(study, tmp_path)


def test_a_newer_format_is_refused(tmp_path):
    (tmp_path / "manifest.json").write_text(json.dumps({"format": 3}))
    with pytest.raises(InputError, match="Upgrade"):
        counterprobe.Run(tmp_path)


@pytest.mark.parametrize(
    ("question", "reason", "share"),
    [
        ("cat", "no_control", "50 of the first 50"),
        ("A dog?", "label_not_found", "60 of the first 61"),
    ],
)
def test_a_run_stops_when_most_samples_fail_unless_told_to_go_on(
    study, tmp_path, monkeypatch, question, reason, share
):
    monkeypatch.setattr(counterprobe.Run, "report", lambda self: None)
    good = {"image": "0.png", "question": "Is there a cat?", "label": "cat"}
    records = [good | {"question": question}] * 60 + [good]
    questions = write_lines(tmp_path / "q.jsonl", records)
    study = replace(
        study, questions=questions, images=study.questions.parent, columns=["label=label"]
    )
    with pytest.raises(RunError, match=f"{share} samples failed, most with {reason}"):
        counterprobe.run(study, tmp_path / "run")
    run = counterprobe.run(study, tmp_path / "run", keep_going=True)
    assert run.summary["counts"] == {"total": 61, "done": 1, "skipped": {reason: 60}}


def test_two_workers_give_the_same_tables(study, undisturbed, tmp_path, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    run = counterprobe.run(study, tmp_path, workers=2, report=False)
    assert "OMP_NUM_THREADS" not in os.environ
    assert_same_tables(run, undisturbed, rtol=1e-3, atol=1e-9)
