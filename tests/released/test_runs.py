"""Run folders that format 1 wrote, on generated data. Never write these files again.

The archive has a finished run of each study, a comparison, and a run that was killed. Their
reports and figures are left out, since those are made from the rest.
"""

import json
import shutil
from dataclasses import asdict
from pathlib import Path

import pytest

import counterprobe

HERE = Path(__file__).parent
EXPECTED = json.loads((HERE / "runs-format-1.json").read_bytes())


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    shutil.unpack_archive(HERE / "runs-format-1.zip", folder)
    return folder


@pytest.mark.parametrize("name", EXPECTED)
def test_it_opens_whole_and_is_reported_again(stored, name):
    run, expected = counterprobe.Run(stored / name), EXPECTED[name]
    assert run.report().stat().st_size > 10_000
    assert run.summary["counts"] == expected["counts"]
    for finding, figures in expected["findings"].items():
        found = asdict(run.findings[finding])
        assert {key: found[key] for key in figures} == pytest.approx(figures)
    for table, (length, sums) in expected["tables"].items():
        rows = run.table(table)
        assert len(rows) == length
        assert {column: rows[column].abs().sum() for column in sums} == pytest.approx(sums)


@pytest.mark.parametrize("name", ["grounding", "codes", "evidence"])
def test_it_can_be_compared(stored, name, tmp_path, monkeypatch):
    monkeypatch.setattr(counterprobe.Run, "report", lambda self: None)
    copy = shutil.copytree(stored / name, tmp_path / "copy")
    differences = counterprobe.compare([stored / name, copy], tmp_path / "out").table("differences")
    assert differences["paired"].all()
    assert set(differences["effect"]) == {1 if name == "grounding" else 0}
