"""The README's and the tutorial's code runs as written, on tiny models in place of real ones."""

import re
import shlex
from pathlib import Path

import counterprobe
from tests.cli.test_commands import command  # noqa: F401

ROOT = Path(__file__).parents[1]
TUTORIAL = ROOT / "docs" / "tutorial.md"


def test_the_readmes_command_writes_a_table_like_its_own(command, tiny, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.chdir(tmp_path)
    (tmp_path / "src").symlink_to(ROOT / "src")
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    line = re.search(r"^counterprobe (.*?)^```", readme, re.DOTALL | re.MULTILINE)[1]
    families = iter(["llava", "qwen25"])
    line = re.sub(r"HuggingFaceTB/\S+", lambda _: tiny(next(families)).as_posix(), line)
    assert command(*shlex.split(line.replace("\\\n", " ")))[0] == 0

    assert counterprobe.Run("audit").table("audit")["questions"].tolist() == [58, 58]
    heading = Path("audit/audit.md").read_text(encoding="utf-8").splitlines()[0]
    assert heading in readme and Path("audit/report.html").exists()


def test_every_block_runs_in_order(command, tiny, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(counterprobe.Run, "report", lambda self: None)
    text = TUTORIAL.read_text(encoding="utf-8")
    text = text.replace("HuggingFaceTB/SmolVLM-500M-Instruct", tiny("smolvlm").as_posix())
    # The tiny model has three layers.
    text = text.replace("window=8", "window=2")
    names = {"__name__": __name__}
    for language, code in re.findall(r"^```(python|sh)\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        if language == "python":
            exec(code, names)
        else:
            program, *arguments = shlex.split(code.replace("\\\n", " "))
            assert program == "counterprobe" and command(*arguments)[0] == 0

    assert names["seen"].cells.shape == (6, 6) and (tmp_path / "spoon" / "look.png").exists()
    for run, finding in {
        "audit": "image",
        "flow": "flow_object",
        "own": "object_to_answer",
    }.items():
        assert 0 < names[run].findings[finding].p <= 1
    # On the tiny model's coarse grid, eight objects leave no room for a control.
    done = [names[run].summary["counts"]["done"] for run in ("audit", "flow", "own")]
    assert done == [58, 58, 50]
