"""Each stated limit is refused with its figure, before a run folder is made."""

import pytest
from typer.testing import CliRunner

from benchmarks import limits_codes
from counterprobe import InputError
from counterprobe.cli import app
from counterprobe.codes import Codes, read_sequences
from counterprobe.codes.data.reading import read

MESSAGES = {
    "protein k": "k must be from 1 to the limit of 7, not 8",
    "levels": "from 2 to 256 for each dimension",
    "swept vocabulary": "limit of 16,777,216",
    "label classes": "'place' takes 4,285 values, past the limit of 4,096",
    "centres": "vocabulary must be from 2 to the limit of 65,536",
    "folds": "folds must be from 1 to the limit of 20",
    "twins": "twins must be from 0 to the limit of 20",
    "shuffles": "shuffles must be from 1 to the limit of 9,999",
    "hidden": "hidden must be from 1 to the limit of 16,384",
    "steps": "steps must be from 1 to the limit of 10,000,000",
    "batch rows": "batch_rows must be from 1 to the limit of 262,144",
    "starts": "starts must be from 1 to the limit of 100",
    "families": "too few families: 1, where a test needs at least 6",
}


def test_each_limit_is_refused_before_any_work(tmp_path):
    cases = limits_codes.cases(tmp_path)
    assert cases.keys() == MESSAGES.keys()
    for name, command in cases.items():
        arguments = [*map(str, command), "--out", str(tmp_path / "run")]
        with pytest.raises(InputError, match=MESSAGES[name]):
            CliRunner().invoke(app, arguments, catch_exceptions=False)
        assert not (tmp_path / "run").exists()


def test_too_many_labels_are_refused_without_reading_on(tmp_path, monkeypatch):
    monkeypatch.setattr("counterprobe.codes.settings.MOST_LETTERS", 8)
    (path := tmp_path / "a.jsonl").write_text('{"word": [1, 2, 1, 2]}\n' * 2)
    assert len(read_sequences(path)) == 2
    # The last line would be refused for another reason, if it were reached.
    path.write_text('{"word": [1, 2, 1, 2]}\n' * 3 + '{"word": [1], "Word": [2]}\n')
    with pytest.raises(InputError, match="column 'word': past the limit of 8 rows"):
        read_sequences(path)


def test_too_many_letters_are_refused_without_reading_on(tmp_path, monkeypatch):
    monkeypatch.setattr("counterprobe.codes.settings.MOST_LETTERS", 8)
    path = tmp_path / "a.fa"
    path.write_text(">a\nAC-GU\n>b\nACGU\n")
    assert len(read_sequences(path)) == 2
    # The last line would be refused for another reason, if it were reached.
    path.write_text(">a\nACGU\n>b\nACGUA\n>c\nACGU>d\n")
    with pytest.raises(InputError, match="line 3: past the limit of 8 letters"):
        read_sequences(path, layout="fasta")
    (table := tmp_path / "a.csv").write_text('sequence\nACGUACGUA\n"open')
    with pytest.raises(InputError, match="past the limit of 8 letters"):
        read_sequences(table)
    with pytest.raises(InputError, match="too few clusters"):
        Codes(path, encoder="unused", limit=1, layout="fasta").prepare()


@pytest.mark.parametrize("title", ["# STOCKHOLM 1.0", "CLUSTAL W"])
def test_one_alignment_is_refused_or_cut_as_it_is_read(tmp_path, monkeypatch, title):
    monkeypatch.setattr("counterprobe.codes.settings.MOST_LETTERS", 12)
    block = ["a AC-", "b A-G", "c ACG", "d ACG", "#=GC SS_cons ...", ""]
    (path := tmp_path / "a.txt").write_text("\n".join([title, "", *block, *block]))
    with pytest.raises(InputError, match="line 10: past the limit of 12 letters"):
        read_sequences(path)
    assert read(path, "auto", limit=2).texts == ["ACAC", "AGAG"]


def test_a_limit_spares_the_rest_of_a_fastq_file(tmp_path, monkeypatch):
    monkeypatch.setattr("counterprobe.codes.data.layouts.MOST_LETTERS", 8)
    reads = "@a\nACGU\n+\nIIII\n" * 9 + f"@b\n{'A' * 40}\n+\n{'I' * 40}\n"
    (path := tmp_path / "a.fastq").write_text(reads)
    assert read(path, "auto", limit=9).texts == ["ACGU"] * 9
    with pytest.raises(InputError, match="a record past the limit of 32 characters"):
        read_sequences(path)
