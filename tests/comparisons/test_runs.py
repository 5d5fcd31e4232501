"""`compare` on real runs of each study."""

import json
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

import counterprobe
from counterprobe import InputError
from counterprobe.codes import Codes
from counterprobe.evidence import Evidence
from counterprobe.grounding import Grounding
from tests.codes import generated
from tests.grounding.scenes import write_lines, write_scenes

quietly = partial(counterprobe.run, report=False)


@pytest.fixture(autouse=True)
def _undrawn(monkeypatch):
    """Drawing is most of a comparison's time, and the browser's tests see the figures."""
    monkeypatch.setattr(Figure, "savefig", lambda self, target, **_: target.write(b"drawn"))
    monkeypatch.setattr("counterprobe.report.html.for_a_phone", lambda figure: None)


@pytest.fixture(scope="module")
def models(tiny, tmp_path_factory):
    """Two models. The second has the records in reverse, but for the first two."""
    folder = tmp_path_factory.mktemp("models")
    fewer = write_lines(folder / "fewer.jsonl", write_scenes(folder)[:1:-1])
    study = Grounding(
        folder / "questions.jsonl",
        tiny("smolvlm"),
        probes=["words"],
        tiling=False,
        controls=3,
        previews=0,
    )
    other = replace(study, questions=fewer, model=tiny("llava"))
    return [quietly(study, folder / "a" / "run"), quietly(other, folder / "b" / "run")]


def test_two_models_are_paired_on_their_common_questions(models, tmp_path):
    comparison = counterprobe.compare(models, tmp_path)
    assert comparison.summary["counts"]["skipped"] == {"not_in_every_run": 2}
    skipped = comparison.table("skipped").query("part == 'words'")
    assert skipped[["sample", "place"]].values.tolist() == [[0, "a/run"], [1, "a/run"]]
    effects = (
        comparison.table("effects")
        .query("measure == 'words'")
        .set_index(["run", "layer"])["effect"]
    )
    # The second run lost nothing, so its own table is the oracle.
    np.testing.assert_allclose(effects["b/run"], models[1].table("layers")["effect"])
    last = comparison.table("differences").query("measure == 'words'").iloc[-1]
    assert (last.depth, last.paired) == (1, True)
    assert last.effect == pytest.approx(effects["b/run"].iloc[-1] / effects["a/run"].iloc[-1], 1e-5)
    assert "paired on 14 questions" in counterprobe.Run(tmp_path).findings["words:b/run"].text


def test_names_stay_text_and_a_second_comparison_replaces_the_first(models, tmp_path):
    first = counterprobe.compare(models, tmp_path, names=[0, 1])
    assert "words:1" in first.findings
    first.report(csv=True)
    name = "<i>$x_$</i>"
    again = counterprobe.compare(models, tmp_path, names=["_first", name])
    assert list(again.findings) == [
        f"{m}:{name}" for m in ("accuracy_unmasked", "words_answer", "words")
    ]
    assert "<i>" not in (tmp_path / "report.html").read_text() + again._repr_html_()
    assert not list(tmp_path.glob("tables/*.csv"))


def test_what_cannot_be_compared_is_refused_and_no_run_is_overwritten(models, tmp_path):
    a, b = models
    (tmp_path / "report.html").write_text("mine")
    for runs, out, names, message in [
        ([a], tmp_path / "new", None, "from 2 to 24"),
        (a.path, tmp_path / "new", None, "from 2 to 24"),
        ([a, a.path], tmp_path / "new", None, "each once"),
        ([a, tmp_path], tmp_path / "new", None, "not a run folder"),
        ([a, b], tmp_path / "new", ["x", "x"], "a different --name"),
        ([a, b], b.path, None, "holds a run"),
        ([a, b], tmp_path, None, "would overwrite"),
    ]:
        with pytest.raises(InputError, match=message):
            counterprobe.compare(runs, out, names=names)
    assert "divergence" in b.tables


def test_codes_that_know_more_letters_differ_and_equally_good_ones_do_not(models, tmp_path):
    rng = np.random.default_rng(0)
    letters = rng.integers(4, size=(96, 80))
    records = [
        {"sequence": "".join("ACGU"[letter] for letter in row), "family": index % 48}
        for index, row in enumerate(letters)
    ]
    sequences = write_lines(tmp_path / "rna.jsonl", records)

    def run(name, codes, k=2):
        np.savez(tmp_path / f"{name}.npz", codes=codes.ravel(), sid=np.arange(96).repeat(80))
        return quietly(Codes(sequences, codes=tmp_path / f"{name}.npz", k=k), tmp_path / name)

    pairs = 4 * letters + np.roll(letters, -1, axis=1)
    runs = [
        run(name, 4 * letters + rng.integers(4, size=letters.shape)) for name in ("one", "same")
    ]
    runs += [run("two", pairs), run("longer", pairs, k=3)]
    found = counterprobe.compare(runs, tmp_path / "out").findings
    assert [finding.verdict for finding in found.values()] == ["unclear", "above", "unclear"]
    assert found["transfer_accuracy:two"].effect == pytest.approx(0.75, abs=0.03)
    assert "their k or their alphabets differ" in found["transfer_accuracy:longer"].text
    with pytest.raises(InputError, match="Compare runs of one study"):
        counterprobe.compare([runs[0], models[0]], tmp_path / "mixed")


def test_predictors_differ_in_what_they_use_but_not_in_the_scale_of_their_logits(tmp_path):
    import torch

    rng = np.random.default_rng(0)
    np.savez(tmp_path / "clips.npz", audio=rng.random((12, 10, 2)), vision=rng.random((12, 10, 2)))

    def run(name, audio, vision):
        def predictor(features, visible):
            total = audio * features["audio"].sum((1, 2)) + vision * features["vision"].sum((1, 2))
            return {"logits": torch.stack([total, -total], dim=1)}

        return quietly(Evidence(tmp_path / "clips.npz", predictor), tmp_path / name)

    runs = [run("first", 1, 2), run("louder", 8, 16), run("listening", 4, 1)]
    found = counterprobe.compare(runs, tmp_path / "out").findings
    assert {f.verdict for name, f in found.items() if name.endswith(":louder")} == {"unclear"}
    assert "logits have their own scale" in found["drop_comprehensiveness:louder"].text
    assert found["share_audio:listening"].verdict == "above"
    assert found["share_vision:listening"].verdict == "below"
    always = counterprobe.Run(tmp_path / "out").table("effects").query("measure == 'wins'").iloc[2]
    assert (always.effect, always.high, always.verdict) == (pytest.approx(1), 1, "above")
    assert 0 < always.low < 0.6


def test_one_file_with_other_weights_and_one_id_for_other_clips_are_told_apart(tmp_path):
    (tmp_path / "mine.py").write_text(
        "from pathlib import Path\n"
        "def load():\n"
        "    weight = float(Path(__file__).with_name('weight').read_text())\n"
        "    return lambda features, _: {'intensity': weight * features['audio'].sum((1, 2))}\n"
    )
    runs = []
    for weight in (1, 8):
        audio = np.random.default_rng(weight).random((8, 10, 2))
        np.savez(tmp_path / f"{weight}.npz", audio=audio, id=[f"clip_{i}" for i in range(8)])
        (tmp_path / "weight").write_text(str(weight))
        study = Evidence(tmp_path / f"{weight}.npz", f"{tmp_path / 'mine.py'}:load")
        runs.append(quietly(study, tmp_path / f"run-{weight}"))
    rows = counterprobe.compare(runs, tmp_path / "out").table("differences")
    assert not rows["paired"].any()
    assert rows.query("measure == 'drop'")["untested"].str.contains("own scale").all()


def test_measures_by_depth_and_by_name_share_one_page(models, tmp_path):
    comparison = counterprobe.compare(models, tmp_path)
    differences = comparison.table("differences")
    assert differences["depth"].notna().any() and differences["column"].notna().any()
    for measure, rows in differences.groupby("measure"):
        numbers = pd.read_csv(tmp_path / "figures" / f"{measure}-2.csv")
        assert len(numbers) == len(rows)
        assert any("(×)" in name for name in numbers) == rows["depth"].notna().all()


def test_one_set_of_codes_is_held_against_each_of_several(tmp_path):
    rng = np.random.default_rng(0)
    words = [rng.integers(2, size=40) for _ in range(48)]
    noise = [rng.integers(2, size=40) for _ in words]
    both = [np.stack(pair, axis=1) for pair in zip(noise, words, strict=True)]
    runs = [
        quietly(Codes([{"word": w} for w in words], codes=codes), tmp_path / name)
        for name, codes in {"one": noise, "two": both}.items()
    ]
    for order, sign in ((runs, 1), (runs[::-1], -1)):
        rows = counterprobe.compare(order, tmp_path / "both").table("differences")
        assert rows["effect"].tolist() == pytest.approx([0, sign, sign], abs=0.05)
        assert (rows["verdict"] != "unclear").tolist() == [False, True, True]


def test_codes_that_list_only_some_of_their_sequences_are_refused(tmp_path):
    texts, _ = generated.families(count=8, members=1, length=30)
    study = Codes(texts, codes=generated.knowing(texts, 1), k=1, shuffles=1)
    runs = [quietly(study, tmp_path / name) for name in "ab"]
    stopped = runs[0].summary | {"counts": {"total": 8, "done": 1, "skipped": {}}}
    (runs[0].path / "summary.json").write_text(json.dumps(stopped))
    with pytest.raises(InputError, match="Repeat its command"):
        counterprobe.compare(runs, tmp_path / "both")
