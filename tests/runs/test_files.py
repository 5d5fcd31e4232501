"""No file is replaced or removed unless the same kind of command wrote it."""

import os
import shutil
from pathlib import Path

import pytest

import counterprobe
from counterprobe import InputError
from counterprobe.inputs.digests import LEDGER
from counterprobe.runs import files
from counterprobe.runs.files import claimed, remove, require_ours, superseding, write_bytes


def test_our_file_is_replaced_and_removed_but_not_once_the_user_has_changed_it(tmp_path):
    path = tmp_path / "a.txt"
    write_bytes(path, b"one")
    write_bytes(path, b"two")
    before = path.stat()
    path.write_bytes(b"own")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(InputError, match=r"a\.txt"):
        write_bytes(path, b"three")
    remove(path)
    assert path.read_bytes() == b"own"
    path.write_bytes(b"two")
    remove(path)
    assert not path.exists()


def test_a_copied_folder_is_still_ours(tmp_path):
    with claimed(tmp_path / "a", "run"):
        write_bytes(tmp_path / "a" / "tables" / "t", b"one")
    copy = shutil.copytree(tmp_path / "a", tmp_path / "b", copy_function=shutil.copy)
    with claimed(copy, "run"):
        require_ours(copy, ["tables/*"])
        write_bytes(copy / "tables" / "t", b"two")


def test_one_command_does_not_replace_the_file_of_another(tmp_path):
    write_bytes(tmp_path / "a", b"saved")
    with claimed(tmp_path, "run"), pytest.raises(InputError):
        write_bytes(tmp_path / "a", b"other")


@pytest.mark.parametrize("target", ["ours", "nowhere"])
def test_a_link_is_never_replaced(tmp_path, target):
    write_bytes(tmp_path / "a", b"one")
    (tmp_path / "a").rename(tmp_path / "ours")
    (tmp_path / "a").symlink_to(tmp_path / target)
    for attempt in (
        lambda: require_ours(tmp_path, ["a"]),
        lambda: write_bytes(tmp_path / "a", b"x"),
    ):
        with pytest.raises(InputError):
            attempt()
    remove(tmp_path / "a")
    assert (tmp_path / "a").is_symlink()


def test_a_cut_copy_of_our_file_is_made_whole(tmp_path):
    write_bytes(tmp_path / "a", b"a long content")
    (tmp_path / "a").write_bytes(b"a long co")
    require_ours(tmp_path, ["a"])
    write_bytes(tmp_path / "a", b"a long content")
    assert (tmp_path / "a").read_bytes() == b"a long content"


def test_a_stop_at_any_byte_of_the_ledger_leaves_a_file_that_it_knows(tmp_path):
    path, ledger = tmp_path / "a", tmp_path / LEDGER
    write_bytes(path, b"one")
    first = ledger.read_bytes()
    write_bytes(path, b"two")
    both = ledger.read_bytes()
    for cut in range(0, len(both) + 1, 3):
        ledger.write_bytes(both[:cut])
        path.unlink()
        if cut >= len(first):
            path.write_bytes(b"one")
        write_bytes(path, b"three")
        write_bytes(path, b"four")


def test_only_our_scratch_files_are_cleared(tmp_path):
    ours, theirs = tmp_path / f".counterprobe-{'0' * 32}.part", tmp_path / ".a.part"
    for path in (ours, theirs, tmp_path / ".lock"):
        path.write_text("left")
    with claimed(tmp_path, "run"):
        write_bytes(tmp_path / "a", b"one")
    assert not ours.exists()
    assert theirs.read_text() == (tmp_path / ".lock").read_text() == "left"


@pytest.mark.parametrize("name", [LEDGER, files.LOCK])
def test_a_file_under_the_name_of_the_ledger_or_the_lock_is_kept(tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(InputError, match=name), claimed(tmp_path, "run"):
        pass
    assert (tmp_path / name).read_text() == "mine"


def test_what_was_not_written_again_goes(tmp_path):
    with claimed(tmp_path, "run"):
        for name in "ab":
            write_bytes(tmp_path / "figures" / name, b"same")
        (tmp_path / "figures" / "c").write_text("mine")
        with superseding(tmp_path / "figures"):
            write_bytes(tmp_path / "figures" / "a", b"same")
    assert sorted(path.name for path in (tmp_path / "figures").iterdir()) == ["a", "c"]


@pytest.fixture
def released(tmp_path):
    shutil.unpack_archive(Path(__file__).parents[1] / "released" / "runs-format-1.zip", tmp_path)
    return tmp_path


def test_a_misspelt_column_is_refused(released):
    run = counterprobe.Run(released / "evidence")
    assert list(run.table("predictions", "id")) == ["id"]
    with pytest.raises(InputError, match=r"no column 'confidense', only .*confidence"):
        run.table("predictions", ["id", "confidense"])
    with pytest.raises(InputError, match="confidense"):
        next(run.table_in_batches("predictions", ["confidense"]))
