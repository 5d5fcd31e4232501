import signal

import pytest

from tests.runs.kills import assert_same_results, commands, execute


@pytest.fixture(scope="module")
def finished(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("kills")
    studies = commands(folder, tiny("smolvlm"))
    del studies["train"]
    for name, command in studies.items():
        assert execute([*command, "--out", folder / name]) == 0
    return {name: (command, folder / name) for name, command in studies.items()}


@pytest.mark.parametrize(
    ("study", "stage", "stop_with", "status"),
    [
        ("grounding", "samples", signal.SIGKILL, -9),
        ("grounding", "samples", signal.SIGTERM, 143),
        ("codes", "folds", signal.SIGKILL, -9),
        ("evidence", "samples", signal.SIGKILL, -9),
        ("evidence", "samples", signal.SIGINT, 130),
    ],
)
def test_a_stopped_command_resumes_to_the_same_results(
    finished, tmp_path, study, stage, stop_with, status
):
    command, expected = finished[study]
    journal = tmp_path / "journal" / f"{stage}.log"
    assert execute([*command, "--out", tmp_path], journal.exists, stop_with) == status
    assert journal.exists()
    assert execute([*command, "--out", tmp_path]) == 0
    assert_same_results(tmp_path, expected)
