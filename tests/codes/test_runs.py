import json
import runpy
import subprocess
import sys
from dataclasses import astuple, replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch
from typer.testing import CliRunner

import counterprobe
from counterprobe import InputError, Run
from counterprobe.cli import app
from counterprobe.codes import Codes, Tokenizer, Training, read_sequences, transfer
from counterprobe.codes.demo import demo_study
from counterprobe.codes.worker import Worker
from tests.codes import generated

QUICK = Training((2,) * 6, hidden=32, steps=150, batch_rows=128)


# Drawing takes most of a small run's time.
run_quietly = partial(counterprobe.run, report=False)


def assert_same(run, other):
    assert run.summary == other.summary
    assert run.tables == other.tables
    for name in run.tables:
        pd.testing.assert_frame_equal(run.table(name), other.table(name))


def test_the_command_on_embeddings(corpus, tmp_path):
    texts, names = corpus
    names = [f"<b>{name}$" for name in names]
    structures = ["(.)" * 10 + "." * (len(text) - 30) for text in texts]
    records = generated.write_records(tmp_path / "r.jsonl", texts, names, structure=structures)
    x, sid = generated.planted(texts, 2), generated.rna_rows(texts).sequence
    saved = {"x": torch.tensor(x[5:]).bfloat16(), "sid": torch.tensor(sid[5:])}
    torch.save(saved, tmp_path / "x.pt")
    flags = (
        "--k 2 --levels 3,3,2,2,2 --sweep 2,8 --steps 200 --hidden 32 --batch-rows 128 --starts 1"
    )
    arguments = ["codes", records, "--embeddings", tmp_path / "x.pt", "--out", tmp_path / "run"]
    result = CliRunner().invoke(app, [*map(str, arguments), *flags.split()], catch_exceptions=False)
    assert "carry local sequence" in result.output
    assert "Layout: table" in result.output
    with pytest.raises(InputError, match="Commas part the numbers of --sweep"):
        CliRunner().invoke(app, [*map(str, arguments), "--sweep", "4,096"], catch_exceptions=False)

    run = Run(tmp_path / "run")
    assert run.summary["counts"] == {"total": 96, "done": 95, "skipped": {"row_count": 1}}
    assert list(run.findings) == ["transfer", "shuffle", "over_letter", "label_structure"]
    assert run.metrics["accuracy"] > 0.9
    assert run.table("sequences")["sample"].tolist() == list(range(1, 96))
    sweep = run.table("sweep")
    assert sweep["vocabulary"].tolist() == [2, 8, 72]
    assert sweep["accuracy"].is_monotonic_increasing
    page = (run.path / "report.html").read_text()
    assert "&lt;b&gt;F" in page
    assert "<b>F" not in page
    figures = {path.stem for path in (run.path / "figures").glob("*.pdf")}
    assert figures == {"accuracy", "offsets", "ladder", "sweep", "logos", "labels"}

    stored = np.load(run.path / "codes.npz")
    tokenizer = Tokenizer.load(run.path / "tokenizer.safetensors")
    assert (tokenizer.encode(x[sid > 0]) == stored["codes"]).all()
    again = transfer(stored["codes"], read_sequences(records), sid=stored["sid"], k=2)
    assert [astuple(each)[:5] for each in again.findings.values()] == [
        astuple(each)[:5] for each in run.findings.values()
    ]


def test_saved_codes_and_the_report_need_no_torch(corpus, records, tmp_path):
    sid = generated.rna_rows(corpus[0]).sequence
    np.savez(tmp_path / "c.npz", codes=np.zeros(len(sid), dtype=int), sid=sid)
    script = (
        "import sys, counterprobe as c, matplotlib.figure as m;"
        "m.Figure.savefig = lambda self, target, **_: target.write(b'drawn');"
        "c.run(c.codes.Codes(sys.argv[1], codes=sys.argv[2], limit=90), sys.argv[3]);"
        "sys.exit('torch' in sys.modules)"
    )
    subprocess.run(
        [sys.executable, "-c", script, records, tmp_path / "c.npz", tmp_path], check=True
    )
    run = Run(tmp_path)
    assert run.summary["counts"]["total"] == 90
    assert {found.verdict for found in run.findings.values()} == {"unclear"}


def test_a_run_resumes_and_distributes(rna_encoder, records, tmp_path, monkeypatch):
    from distributed import Client

    monkeypatch.setattr("counterprobe.codes.job._LETTERS_PER_TASK", 1500)
    training = replace(QUICK, steps=20, starts=1)
    settings = {"k": 2, "folds": 2, "shuffles": 5, "twins": 2, "sweep": [4], "limit": 48}
    study = Codes(records, rna_encoder, training=training, **settings)
    whole = run_quietly(study, tmp_path / "whole")
    assert list(whole.findings) == ["transfer", "shuffle", "pretraining", "over_letter"]

    fits, fit = [], Worker.__call__

    def interrupted(self, task):
        fits.append(task)
        if len(fits) in (2, 5, 10):
            raise KeyboardInterrupt
        return fit(self, task)

    with monkeypatch.context() as patch:
        patch.setattr(Worker, "__call__", interrupted)
        for _ in range(3):
            with pytest.raises(KeyboardInterrupt):
                run_quietly(study, tmp_path / "resumed")
        kept = {path.name for path in (tmp_path / "resumed" / "journal").glob("encode*")}
        assert kept == {"encode.log", "encode-twin-1.log", "encode-twin-1.float32"}
        assert_same(run_quietly(study, tmp_path / "resumed"), whole)
    assert len(fits) == 8 + 3

    options = {
        "processes": False,
        "dashboard_address": None,
        "host": "127.0.0.1",
        "protocol": "tcp",
    }
    with Client(n_workers=1, threads_per_worker=1, **options) as client:
        assert_same(run_quietly(study, tmp_path / "cluster", scheduler=client), whole)
    with pytest.raises(InputError, match="k was 2, now 3"):
        run_quietly(replace(study, k=3), tmp_path / "whole")


def test_pretraining_is_found_only_where_the_weights_know_more(tmp_path):
    """Random weights keep each letter; these keep nothing but a pair of letters, or nothing."""
    pairs = [first + second for first in "ACGU" for second in "ACGU"]
    folder = generated.esm_folder(tmp_path / "model", [*pairs, *"ACGU"], positions=130)
    records = generated.write_records(tmp_path / "r.jsonl", *generated.families(members=1))
    study = Codes(
        records, folder, k=2, layer=0, training=replace(QUICK, steps=80, starts=1), shuffles=1
    )
    assert run_quietly(study, tmp_path / "random").findings["pretraining"].verdict == "unclear"

    weights = safetensors.torch.load_file(folder / "model.safetensors")
    weights["embeddings.position_embeddings.weight"] *= 0
    safetensors.torch.save_file(weights, folder / "model.safetensors")
    assert run_quietly(study, tmp_path / "tuned").findings["pretraining"].verdict == "above"


def test_compat_follows_the_protocol(tmp_path, monkeypatch):
    monkeypatch.setattr("counterprobe.codes.compat.Training", lambda **_: replace(QUICK, starts=1))
    texts, names = generated.families(count=100, length=40)
    records = generated.write_records(tmp_path / "r.jsonl", texts, names)
    ordered = sorted(texts, key=len)
    picked = [ordered[int(i * 299 / 255)] for i in range(256)]
    pieces = [np.pad(generated.planted([text], 2), ((1, 1), (0, 0))) for text in picked]
    pieces[3] = pieces[3][2:]
    x, sid = np.concatenate(pieces), np.repeat(range(256), [len(piece) for piece in pieces])
    torch.save({"x": torch.tensor(x), "sid": torch.tensor(sid)}, tmp_path / "x.pt")
    paths = {"data": records, "embeddings": tmp_path / "x.pt", "out": tmp_path / "out.json"}
    arguments = ["compat", "code-transfer", *(f"--{k}={path}" for k, path in paths.items())]
    output = CliRunner().invoke(app, arguments, catch_exceptions=False).output
    for said in ("Dropped sequence 3", "U is read as U", "Usual rule: transfers", "transfer: "):
        assert said in output

    del picked[3]
    order = torch.randperm(255, generator=torch.Generator().manual_seed(7)).tolist()
    train, test = (
        pd.Series([picked[n][i : i + 6] for n in side for i in range(len(picked[n]) - 5)])
        for side in (order[63:], order[:63])
    )
    table = train.groupby(train.str[:2]).agg(lambda kmers: kmers.mode()[0])
    figures = json.loads(paths["out"].read_text())
    assert list(figures) == ["vocab", "k", "acc", "ctrl", "base", "cov", "lift"]
    assert figures["acc"] == (test.str[:2].map(table) == test).mean()
    assert figures["base"] == train.value_counts(normalize=True).max()
    assert figures["lift"] == figures["acc"] / figures["ctrl"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "exactly one"),
        ({"codes": "c", "encoder": "e"}, "exactly one"),
        ({"codes": "c", "sweep": [4]}, "already quantised"),
        ({"embeddings": "x", "layer": 2}, "need --encoder"),
        ({"embeddings": "x", "sweep": [1 << 25]}, "limit"),
    ],
)
def test_settings_that_contradict_are_refused(settings, message):
    with pytest.raises(InputError, match=message):
        Codes("sequences", **settings)


def test_the_demo_ships_its_proteins(tmp_path):
    found = read_sequences(demo_study(tmp_path, "cpu").sequences)
    assert (found.alphabet.name, len(found), found.skips) == ("protein", 250, ())


def test_the_example(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "codes.py"), run_name="__main__")
    lines = capsys.readouterr().out.splitlines()
    assert lines[0].endswith("usual rule: transfers, transfer finding: unclear")
    assert lines[1].endswith("usual rule: transfers, transfer finding: above")


def test_the_manuals_first_example(capsys):
    page = (Path(__file__).parents[2] / "docs" / "codes.md").read_text()
    example = page.split("```python\n")[1].split("```")[0]
    exec(example, {})
    assert capsys.readouterr().out.splitlines() == [
        line[2:] for line in example.splitlines() if line.startswith("# ")
    ]
