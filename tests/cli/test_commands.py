import json
import os
import subprocess
import sys
import warnings

import pytest
import torch
from PIL import Image

import counterprobe
from counterprobe import cli
from tests.grounding.scenes import picture, write_lines, write_scenes


@pytest.fixture
def command(monkeypatch, capsys):
    """Run the command line in this process, and return its status, output and errors."""
    monkeypatch.setattr(cli.signal, "signal", lambda *_: None)
    monkeypatch.setattr(warnings, "formatwarning", warnings.formatwarning)

    def run(*arguments):
        # Building a tiny checkpoint prints too.
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["counterprobe", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_:
            cli.main()
        return exit_.value.code, *capsys.readouterr()

    return run


def imported_by(*arguments):
    arguments = [sys.executable, "-X", "importtime", "-m", "counterprobe", *map(str, arguments)]
    done = subprocess.run(arguments, capture_output=True, text=True, check=True)
    return {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}


def test_help_imports_nothing_heavy():
    assert not imported_by("--help") & {"torch", "numpy", "pandas", "matplotlib"}


def test_a_study_prints_its_result_and_is_reported_again_without_torch(command, tiny, tmp_path):
    write_scenes(tmp_path)
    folder = tmp_path / "run"
    arguments = ["--model", tiny("llava"), "--images", tmp_path, "--out", folder, "--limit", 9]
    arguments += ["--probe", "words"]
    status, output, _ = command("grounding", tmp_path / "questions.jsonl", *arguments)
    assert status == 0
    assert "9 of 9 samples done" in output
    assert counterprobe.Run(folder).findings["words"].verdict in output
    (folder / "report.html").unlink()
    assert "torch" not in imported_by("report", folder, "--csv")
    assert (folder / "report.html").exists()
    assert (folder / "tables" / "skipped.csv").read_text("utf-8-sig").startswith("sample,reason")


@pytest.mark.parametrize(
    ("content", "model", "status", "message"),
    [
        ("", "smolvlm", 2, "is empty"),
        ("image,question\n0.png,cat?", "smolvlm", 2, "column 'label'"),
        ("image,question,label\n0.png,A cat?,cat", "./nowhere", 2, "is not a folder"),
        ("image,question,label\n0.png,A cat?,cat", "not a name", 2, "Check the spelling"),
        ("image,question,label\n0.png,A cat?,cat", "bert", 2, "no probe works"),
        ("image,question,label\n0.png,A cat?,dog", "smolvlm", 1, "No sample was usable"),
    ],
)
def test_a_failure_is_one_message_and_a_status(
    command, tiny, tmp_path, content, model, status, message
):
    picture((40, 40)).save(tmp_path / "0.png")
    (tmp_path / "q.csv").write_text(content)
    (tmp_path / "config.json").write_text('{"model_type": "bert"}')
    model = {"smolvlm": tiny("smolvlm"), "bert": tmp_path}.get(model, model)
    named = ["--column", "label=label"] * (status == 1)
    found, _, errors = command(
        "grounding",
        *named,
        tmp_path / "q.csv",
        "--model",
        model,
        "--probe",
        "words",
        "--out",
        tmp_path / "r",
    )
    assert (found, len(errors.splitlines())) == (status, 1)
    assert message in errors


def test_no_network_is_status_2_with_the_mend(tmp_path):
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path)}
    arguments = [sys.executable, "-m", "counterprobe", "demo", "--out", tmp_path / "run"]
    done = subprocess.run(arguments, capture_output=True, text=True, env=offline)
    assert done.returncode == 2
    assert "cannot be reached" in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize(
    "line",
    [
        "grounding q --out a --model A --model=B",
        "codes s --out a --codes c --k 2 -k 3",
        "codes s --out a --embeddings x --sweep 4 --sweep 8",
        "compat q3 --output-dir a --output-dir b",
    ],
)
def test_a_second_value_for_one_flag_is_refused(command, line):
    status, _, errors = command(*line.split())
    assert status == 2
    assert "takes one value" in errors


def test_help_has_the_options_of_a_first_run_on_top(command):
    top = command("grounding", "--help")[1].partition("Options:")[2].partition("\n\n")[0]
    assert "--model" in top and "--out" in top
    assert top.count("\n  --") < 9


def test_a_librarys_warning_cannot_command_the_terminal(command):
    command("--version")
    assert "Glyph \\x1b" in warnings.formatwarning("Glyph \x1b", UserWarning, "a.py", 1)


def test_check_lists_each_outcome(command, tiny):
    status, output, _ = command("check", tiny("huatuo"))
    assert (status, output.count("passed")) == (0, 6)


@pytest.fixture
def vgmed(command, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(counterprobe.Run, "report", lambda self: None)
    rows = []
    for index in range(3):
        (tmp_path / f"Slake/xmlab{index}").mkdir(parents=True)
        picture((300, 200), index).save(tmp_path / f"Slake/xmlab{index}/source.jpg")
        row = {
            "image": f"Slake/xmlab{index}/source.jpg",
            "question": "Is the left lung in the image?",
        }
        rows.append(row | {"label": "Left Lung"} | ({"bbox": [9, 9, 50, 50]} if index else {}))
    write_lines(tmp_path / "VGMED_localization.jsonl", rows)
    flags = ["--dataset", "VGMED", "--q_type", "localization", "--vgmed_root", tmp_path]
    flags += ["--model_path", tiny("qwen25"), "--output_root", tmp_path / "out"]
    return lambda name, *more: command("compat", name, *flags, *more)


@pytest.mark.parametrize("name", ["diff_text", "mask_text", "diff_region", "mask_region"])
def test_compat_writes_the_means_and_previews(vgmed, tmp_path, name):
    status, output, errors = vgmed(name.replace("_", "-"), "--huatuo_repo", "x")
    assert status == 0
    assert "no_box 1" in output
    assert "not needed" in errors
    folder = tmp_path / "out" / "qwen25"
    means = torch.load(folder / name / "VGMED_localization_mean_divergence_per_layer.pt")
    table = counterprobe.Run(folder / "runs" / f"{name}_VGMED_localization").table("divergence")
    column = "target_vs_control" if name.startswith("diff") else "clean_vs_target"
    assert set(table["probe"]) == {"words" if name.endswith("text") else "regions"}
    assert means.dtype == torch.float32
    assert means.tolist() == pytest.approx(table.groupby("layer")[column].mean().tolist())
    previews = list((folder / name / "masks" / "VGMED" / "localization").iterdir())
    assert [Image.open(path).format for path in previews] == ["PNG"] * 2


def test_compat_attention_writes_an_array_per_sample(vgmed, tmp_path):
    assert vgmed("attention")[0] == 0
    folder = tmp_path / "out" / "qwen25"
    run = counterprobe.Run(folder / "runs" / "attention_VGMED_localization")
    for column, word in (("ratio", "ratios"), ("kl", "kl"), ("js", "js")):
        samples = torch.load(folder / f"VGMED_localization_attention_{word}_normalized.pt")
        assert [len(sample) for sample in samples] == [3, 3]
        assert torch.cat(samples).tolist() == run.table("attention")[column].tolist()
    assert json.loads((run.path / "manifest.json").read_text())["settings"]["max_pixels"] == 50_176


def test_compat_refuses_a_model_type_that_the_config_contradicts(vgmed):
    status, _, errors = vgmed("attention", "--model_type", "medgemma")
    assert status == 2
    assert "says qwen2_5_vl" in errors
