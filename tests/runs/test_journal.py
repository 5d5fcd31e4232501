import pyarrow as pa
import pytest

from counterprobe import RunError
from counterprobe.runs import Result, Skip
from counterprobe.runs.files import replacing
from counterprobe.runs.journal import Journal


def result(key):
    return Result(key, {"t": pa.table({"x": [key] * 3})}, [Skip(key, "why", part="p")])


@pytest.fixture
def path(tmp_path):
    journal = Journal(tmp_path / "stage.log")
    for key in (2, 0, 1):
        journal.append(result(key))
    return tmp_path / "stage.log"


def test_results_come_back_whole_and_in_order(path):
    assert list(Journal(path)) == [result(key) for key in range(3)]


def test_a_cut_at_any_byte_loses_only_what_follows_it(path):
    content = path.read_bytes()
    for cut in range(0, len(content), 7):
        path.write_bytes(content[:cut])
        journal = Journal(path)
        missing = [key for key in (2, 0, 1) if not journal.has(key, path.parent)]
        assert missing == [2, 0, 1][cut // (len(content) // 3) :]
        for key in missing:
            journal.append(result(key))
        assert path.read_bytes() == content


def test_damage_in_the_middle_costs_one_entry(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 0xFF
    path.write_bytes(content)
    assert list(Journal(path)) == [result(1), result(2)]


def test_a_result_whose_file_is_cut_is_not_done(tmp_path):
    journal = Journal(tmp_path / "stage.log")
    journal.append(Result(0, files={"a.bin": b"whole"}))
    (tmp_path / "a.bin").write_bytes(b"whole")
    assert journal.has(0, tmp_path)
    (tmp_path / "a.bin").write_bytes(b"wh")
    assert not journal.has(0, tmp_path)


def test_a_full_disk_leaves_the_old_file_and_says_so(tmp_path):
    (tmp_path / "a").write_text("old")
    with pytest.raises(RunError, match="No space left"), replacing(tmp_path / "a") as scratch:
        scratch.write_text("ne")
        raise OSError(28, "No space left on device")
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("a", "old")]
