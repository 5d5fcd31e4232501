"""The tutorial's code runs as it is written, on a tiny model in place of the real one."""

import re
import shlex
from pathlib import Path

import counterprobe
from tests.cli.test_commands import command  # noqa: F401

TUTORIAL = Path(__file__).parents[1] / "docs" / "tutorial.md"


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
