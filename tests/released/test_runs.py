"""Run folders of format 1, made from generated data. Never write the archives again.

`runs-format-1` and `stopped-8ca54bb` have the first layout, and `runs-b2dee97` the second. A
stopped run has tables and a journal, a killed one only the journal. Reports are left out.
"""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
from matplotlib.figure import Figure

import counterprobe
from counterprobe import InputError
from counterprobe.codes import Codes

STUDIES = ("grounding", "codes", "evidence")
ARCHIVES = {
    "runs-format-1": [*STUDIES, "killed", "comparison"],
    "stopped-8ca54bb": [f"{study}-stopped" for study in STUDIES],
    "runs-b2dee97": [s + end for s in STUDIES for end in ("", "-stopped", "-killed")]
    + ["comparison"],
}
FOLDERS = [f"{archive}/{name}" for archive, names in ARCHIVES.items() for name in names]
# These stopped before any sequence was listed.
WITHOUT_RESULTS = "stopped-8ca54bb/codes-stopped"


@pytest.fixture
def unpacked(tmp_path, monkeypatch):
    def unpack(name):
        archive = name.partition("/")[0]
        shutil.unpack_archive(Path(__file__).with_name(f"{archive}.zip"), tmp_path / archive)
        return tmp_path / name

    # Drawing is most of a report's time, and is the same for every format.
    monkeypatch.setattr(Figure, "savefig", lambda self, target, **_: target.write(b"drawn"))
    monkeypatch.setattr("counterprobe.report.html.for_a_phone", lambda figure: None)
    return unpack


@pytest.mark.parametrize("name", FOLDERS)
def test_it_opens_and_reports_as_it_was_stored(unpacked, name):
    folder = unpacked(name)
    stored = {p: p.read_bytes() for p in folder.rglob("[!.]*") if p.is_file()}
    page = (run := counterprobe.Run(folder)).report().read_text()
    assert {path: path.read_bytes() for path in stored} == stored
    assert "private" not in page
    assert ("Partial run" in page) == name.endswith(("stopped", "killed"))
    assert bool(run.findings) == (name != WITHOUT_RESULTS)
    for path in folder.glob("tables/*.parquet"):
        rows = pd.read_parquet(path)
        pd.testing.assert_frame_equal(run.table(path.stem)[list(rows)], rows)
    for finding, figures in json.loads((folder / "summary.json").read_bytes())["findings"].items():
        known = {key: value for key, value in figures.items() if value is not None}
        assert {key: getattr(run.findings[finding], key) for key in known} == known


@pytest.mark.parametrize(
    "name", [n for n in FOLDERS if n.endswith((*STUDIES, "evidence-killed", "evidence-stopped"))]
)
def test_it_can_be_compared(unpacked, name, tmp_path):
    copy = shutil.copytree(folder := unpacked(name), tmp_path / "copy")
    comparison = counterprobe.compare([folder, copy], tmp_path / "out")
    differences = comparison.table("differences")
    assert differences["paired"].all()
    assert set(differences["effect"].dropna()) in ({0}, {1}, {0, 1})
    for path in (*comparison.path.glob("*.json"), *comparison.path.glob("*.html")):
        assert "private" not in (text := path.read_text()) and str(tmp_path) not in text


@pytest.mark.parametrize("name", ["runs-format-1/killed", "runs-b2dee97/codes"])
def test_it_does_not_resume(unpacked, name):
    study = Codes("rna.jsonl", codes="codes.npz")
    with pytest.raises(InputError, match=r"cannot resume.*another --out"):
        counterprobe.run(study, unpacked(name))


def test_a_report_that_may_have_been_edited_stays_where_it_is(unpacked):
    folder = unpacked("runs-format-1/codes")
    (folder / "report.html").write_text("mine")
    for _ in range(2):
        assert counterprobe.Run(folder).report() == folder / "report" / "report.html"
    assert (folder / "report.html").read_text() == "mine"


def test_it_says_that_it_lacks_the_fields_to_break_down_by(unpacked):
    with pytest.raises(InputError, match=r"did not store.*--by organ and another --out"):
        counterprobe.Run(unpacked("runs-b2dee97/grounding")).report(by="organ")
