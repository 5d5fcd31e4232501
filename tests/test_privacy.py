import pytest

from counterprobe.privacy import paths_in, public


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("/srv/group/a.png", "a.png"),
        ("/home/user/models/tiny", "tiny"),
        ("/home/user", "~"),
        ("/home/user/x/a.png: no such file in /home/user/x.", "a.png: no such file in …."),
        ("See '/Users/a b/My Project (2)/s.fa', line 3.", "See 's.fa', line 3."),
        ("/srv/a/x.npz has no text and/or audio", "x.npz has no text and/or audio"),
        ("(at /srv/a/mine.py, line 4)", "(at mine.py, line 4)"),
        ("/srv/a/mine.py:load", "mine.py:load"),
        ("~/work/a.csv and ../../other/b.csv", "a.csv and b.csv"),
        (r"in C:\Users\a b\data\a.png.", "in a.png."),
        (r"'C:\\Users\\a\\a.png'", "'a.png'"),
        (r"\\server\share\a.png", "a.png"),
        ("file:///srv/a/b.png", "b.png"),
        ("At https://example.org/a/b.png?token=x&y=z.", "At https://example.org/a/b.png."),
        ("http://me:p/a#s@s@example.org:80/v1#key", "http://example.org:80/v1"),
        ("s3://key@bucket/a.png", "s3://bucket/a.png"),
        ("b.png?sig=x%2F is missing", "b.png is missing"),
    ],
)
def test_folders_and_secrets_go(text, shown):
    assert public(text) == public(shown) == shown


@pytest.mark.parametrize(
    "text",
    [
        "owner/model",
        "</s> a / b",
        "/m/09x0r",
        "/a/ or /i/",
        "1/2/2020",
        "Is it 3.50?",
        "train/1.png",
    ],
)
def test_other_text_stays(text):
    assert public(text) == text


def test_the_inputs_are_found_under_any_name(tmp_path, monkeypatch):
    (folder := tmp_path / "Dr. X" / "a, b: c" / "last one").mkdir(parents=True)
    (folder / "mine.py").touch()
    monkeypatch.chdir(tmp_path)
    settings = {"model": "owner/name", "probes": [f"{folder.relative_to(tmp_path)}/mine.py:Probe"]}
    paths = paths_in(settings)
    assert public(settings, paths) == {"model": "owner/name", "probes": ["mine.py:Probe"]}
    assert public(f"No {folder}/0.png in {folder}.", paths) == "No 0.png in …."
