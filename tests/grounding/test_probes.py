"""The probes that came after the first three, and probes of the user's own."""

import inspect
import json
import pickle
import subprocess
import sys
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from PIL import Image

import counterprobe
from counterprobe import InputError
from counterprobe.grounding import (
    Ablate,
    Grounding,
    Knockout,
    Patch,
    ReplaceImage,
    Trial,
    Unusable,
    Variant,
)
from counterprobe.grounding.method.painting import Area, free_moves, painted
from counterprobe.grounding.report.page import describe
from counterprobe.grounding.results.scores import scores as run_scores
from counterprobe.runs.work import in_this_process
from tests.grounding.scenes import write_lines
from tests.grounding.toy import MaskableToy

RECORD = ["sample", "probe", "path", "first_layer", "last_layer", "variant", "draw", "donor"]


@dataclass(frozen=True)
class RegionToLabel:
    width: int = 2
    name, version = "region_to_label", 1
    needs, readouts = frozenset({"boxes", "label"}), ("answer",)
    target, control = "blocking the object", "blocking matched regions"

    def trials(self, sample, rng):
        region, others = sample.matched_regions(rng)
        for first in range(0, len(sample.layers), self.width):
            window = sample.layers[first : first + self.width]
            target, *controls = (
                Variant(Knockout(t, sample.label_tokens, window)) for t in (region, *others)
            )
            yield Trial(target, controls, at={"first_layer": window[0], "last_layer": window[-1]})


@pytest.fixture
def study(tiny, tmp_path, records):
    for record in records:
        record["answer"] = "yes"
        if record["label"] == "Dog":
            record["bbox"] = [2, 2, 20, 30]
    write_lines(tmp_path / "questions.jsonl", records)
    options = {"probes": ["words"], "controls": 2, "device": "cpu", "tiling": False}
    return Grounding(tmp_path / "questions.jsonl", tiny("smolvlm"), **options)


@pytest.fixture
def on_a_toy(monkeypatch):
    """For tests of what happens around the model, which need no network."""
    toy = MaskableToy(lambda image, words: np.asarray(image).mean() + np.arange(99.0))
    toy.layers = toy.attention_layers = (1, 2, 3)
    monkeypatch.setattr("counterprobe.grounding.job.model_of", lambda _: toy)


def scores_of(run, probe, **labels):
    rows = run.table("answer_scores").query("probe == @probe")
    return rows[(rows[list(labels)] == pd.Series(labels)).all(axis=1)]


def test_every_probe_gives_the_same_scores_on_both_engines_and_a_report(study, go, tmp_path):
    study = replace(study, probes=["flow", "crossed", "pixels", "image"], by="modality")
    fast = counterprobe.run(study, tmp_path / "fast")
    plain = go(replace(study, engine="plain", limit=4, by=None, probes="flow"), "plain")
    assert fast.recorded["engine"] == "fast"
    assert list(fast.findings) == [
        "image_accuracy",
        "image",
        "pixels",
        "crossed",
        "flow_object",
        "flow_label",
    ]
    assert list(fast.table("answer_scores").columns[:10]) == [*RECORD, "score", "correct"]
    # The first four records know of no other object, so their control regions lie elsewhere.
    same = "sample < 4 and not (path == 'object>text' and variant == 'control')"
    both = (scores_of(run, "flow").query(same).reset_index(drop=True) for run in (fast, plain))
    pd.testing.assert_frame_equal(*both, atol=1e-5)
    effects = fast.table("answer_effects").query("probe == 'flow'")
    assert effects.groupby("path")["verdict"].count().to_dict() == {
        **dict.fromkeys(["object>text", "label>answer"], 3),
        **dict.fromkeys(["image>text", "image>answer", "grey_from"], 0),
    }
    assert set(fast.table("answer_effects_by_group")["group"]) == {"CT", "MRI"}
    assert {"image", "pixels", "crossed", "flow"} <= {
        p.stem for p in fast.path.glob("figures/*.pdf")
    }
    compared = counterprobe.compare([fast, plain], tmp_path / "both")
    assert {"flow_object", "accuracy"} <= set(compared.table("differences")["measure"])


def test_every_question_is_asked_about_every_image_of_its_block(study, go, records, tmp_path):
    run = go(replace(study, probes=["image"], donors_by="modality"))
    rows, images = scores_of(run, "image"), run.table("samples").set_index("sample")["image"]
    assert rows.groupby("sample")["variant"].agg(" ".join).unique().tolist() == [
        "clean target control control control grey no_image"
    ]
    donors = rows.query("variant == 'control'")
    assert (donors["donor"] % 2 == donors["sample"] % 2).all()
    first = donors.iloc[0]
    swapped = [records[first["sample"]] | {"image": images[first["donor"]]}]
    alone = go(replace(study, questions=write_lines(tmp_path / "one.jsonl", swapped)), "one")
    assert alone.table("samples")["score"][0] == pytest.approx(first["score"], abs=1e-5)
    own = rows.query("variant == 'target'")["score"].mean()
    assert run.findings["image"].effect == pytest.approx(own - donors["score"].mean())
    assert rows.query("variant == 'no_image'")["correct"].any()
    assert run.table("answered_without_image").empty


def test_the_audit_is_refused_before_the_model_loads(study, records, tmp_path):
    study = replace(study, model=tmp_path / "no model", probes=["image"])
    with pytest.raises(InputError, match=r"needs 9 different images.*only 8.*fewer --donors"):
        replace(study, donors=8).prepare()
    write_lines(study.questions, [{"image": r["image"], "question": "What?"} for r in records])
    with pytest.raises(InputError, match="--column answer=NAME"):
        study.prepare()


def test_a_group_too_small_for_a_block_is_a_counted_skip(study, go, records):
    write_lines(study.questions, [r | {"organ": r["image"] == "0.png"} for r in records])
    run = go(replace(study, probes=["image"], donors_by="organ"))
    assert run.summary["counts"] == {"total": 16, "done": 14, "skipped": {"too_few_donors": 2}}


@pytest.mark.parametrize("paint", ["grey", "mean", "blur"])
def test_pixels_scores_the_picture_with_its_box_painted(study, go, records, tmp_path, paint):
    records[0]["bbox"] = [80.5, 40.2, 30, 20]
    write_lines(study.questions, records[:1])
    study = replace(study, answer_prefix="")
    run = go(replace(study, probes=["pixels"], paint=paint))
    image = Image.open(tmp_path / "0.png")
    whole = painted(image, np.ones(image.size[::-1], bool), paint).replacement.pixels()
    assert paint != "grey" or whole.getcolors() == [(200 * 120, (128, 128, 128))]
    image.paste(whole.crop((80, 40, 111, 61)), (80, 40))
    image.save(tmp_path / "0.png")
    expected = go(study, "painted").table("samples")["score"][0]
    assert scores_of(run, "pixels", variant="target")["score"].item() == pytest.approx(
        expected, abs=1e-4
    )


def test_painted_controls_have_the_shape_and_avoid_it():
    shape, seen = np.zeros((333, 500), bool), np.ones((333, 500), bool)
    shape[100:200, 200:210] = shape[190:200, 200:330] = True
    seen[:, :60] = False
    moves = free_moves(shape, shape, seen, ~seen)
    for move in [*moves[:: len(moves) // 40], min(moves), max(moves)]:
        moved = np.asarray(Area(Image.fromarray(shape), move).pixels())
        assert (moved & seen & ~shape).sum() == shape.sum()


def test_crossed_is_the_mean_of_the_four_drops(study, go, records):
    write_lines(study.questions, records[:-1])
    run = go(replace(study, probes=["crossed"], by="label"))
    assert "7 pairs, 7 span two values of label" in run.summary["warnings"][-1]
    assert run.summary["counts"] == {"total": 15, "done": 14, "skipped": {"no_pair": 1}}
    scores = scores_of(run, "crossed").pivot(index="sample", columns="variant", values="score")
    asked, other = scores["clean"] - scores["target"], scores["clean"] - scores["control"]
    assert run.findings["crossed"].effect == pytest.approx((asked.sum() - other.sum()) / 2 / 7)
    previews = [json.loads((run.path / f"previews/{n:06d}.json").read_text()) for n in (0, 8)]
    cells = [preview["shown"][0]["cells"] for preview in previews]
    assert cells[0] == cells[1][::-1]
    assert set(cells[0][0]).isdisjoint(cells[0][1])


@pytest.mark.parametrize(("dog", "on_objects"), [(4 / 6, 0), (5 / 6, 1)])
def test_controls_lie_on_other_objects_only_if_they_must(study, go, records, dog, on_objects):
    for record in records:
        width, height = Image.open(study.questions.parent / record["image"]).size
        left, share = (0, 1 / 6) if record["label"] == "cat" else (1 / 6, dog)
        record["bbox"] = [left * width, 0, share * width, height]
    write_lines(study.questions, records[:2] + records[8:10])
    run = go(replace(study, probes=["regions"], controls=8))
    assert run.metrics["controls_on_objects"] == {"regions": on_objects}
    strict = go(replace(study, probes=["words", "regions"], avoid_annotations=True), "strict")
    assert strict.summary["counts"]["partly_skipped"] == {"no_control": 2 + 2 * on_objects}


def test_flow_runs_the_paths_that_the_records_allow(study, go, records):
    write_lines(
        study.questions, [{k: r[k] for k in ("image", "question", "answer")} for r in records]
    )
    run = go(study := replace(study, probes=["flow"], window=2))
    effects = run.table("answer_effects")
    assert effects["path"].unique().tolist() == ["image>text", "image>answer", "grey_from"]
    assert effects["last_layer"].tolist() == [2, 3] * 3
    assert run.summary["counts"] == {"total": 16, "done": 16, "skipped": {}}
    with pytest.raises(InputError, match="box"):
        go(replace(study, flow_paths=["object>text"]), "boxes")
    with pytest.raises(InputError, match="--window is 4, but the model has only 3 layers"):
        go(replace(study, window=4), "wide")


def test_a_users_probe_gets_a_finding_rows_and_a_figure_without_its_file(
    study, go, tmp_path, monkeypatch
):
    def on_a_worker(start, payloads):
        """Dask's scheduler unpacks a task and packs it again, for a process without the file."""
        sent = pickle.dumps(pickle.loads(pickle.dumps(start)))
        del sys.modules["counterprobe_user_mine"]
        return in_this_process(pickle.loads(sent), payloads)

    monkeypatch.setattr("counterprobe.runs.cluster.in_this_process", on_a_worker)
    source = (
        "from counterprobe.grounding import Knockout, Trial, Variant\n"
        f"from dataclasses import dataclass\n{inspect.getsource(RegionToLabel)}"
    )
    (file := tmp_path / "mine.py").write_text(source)
    run = go(replace(study, probes=[f"{file}:RegionToLabel"]))
    assert "locking the object hurts the expected answer" in run.findings["region_to_label"].text
    assert run.table("answer_effects")["first_layer"].tolist() == [1, 3]
    assert run.recorded["probes"][0]["parameters"] == {"width": 2}
    file.unlink()
    subprocess.run([sys.executable, "-m", "counterprobe", "report", run.path], check=True)
    assert (run.path / "figures" / "region_to_label.pdf").exists()


def test_a_users_probe_resumes_but_another_one_does_not(study, go, on_a_toy, interrupt):
    study = replace(study, probes=[RegionToLabel()])
    with interrupt(after=5):
        go(study)
    with pytest.raises(InputError, match="probe"):
        go(replace(study, probes=[RegionToLabel(width=1)]))
    pd.testing.assert_frame_equal(*(go(study, n).table("answer_scores") for n in ("run", "fresh")))


def test_a_users_readouts_and_labels_are_tested_too(study, tmp_path):
    def first_logit(logits, states):
        return logits[0]

    def norms(logits, states):
        return np.linalg.norm(states, axis=1)

    class Both:
        name, needs, readouts = "both", ("boxes",), (first_logit, norms, "state", "attention")
        stream = "regions"

        def trials(self, sample, rng):
            region, others = sample.matched_regions(rng)
            for fill in ("zero", "mean")[: 1 + sample.number % 2]:
                target, *controls = (Variant(Ablate(t, fill)) for t in (region, *others))
                yield Trial(target, controls, {"fill": fill})

    run = counterprobe.run(replace(study, probes=[Both(), "regions"]), tmp_path / "run")
    assert {"both", "both_norms", "both_state", "both_attention"} < set(run.findings)
    effects = run.table("readout_effects")
    assert effects.query("readout == 'first_logit'")["samples"].tolist() == [16, 8]
    zero = effects.query("readout == 'state'").query("at.str.contains('zero')")
    np.testing.assert_allclose(zero["effect"], run.table("layers")["effect"], rtol=1e-3)


def broken(trials):
    class Broken:
        name, readouts = "broken", ("answer",)

        def trials(self, sample, rng):
            good = Trial(Variant(Ablate(sample.label_tokens)), [Variant()])
            return trials(sample) if sample.number == 9 else [good]

    return Broken()


@pytest.mark.parametrize(
    ("trials", "message"),
    [
        (lambda s: 1 / 0, "raised ZeroDivisionError.*test_probes.py"),
        (lambda s: [], "yields no trial"),
        (lambda s: [Variant()], "yields a Variant"),
        (lambda s: [Trial(Variant(), [])], "no controls"),
        (lambda s: [Trial(Variant(Ablate([999])), [Variant()])], "names token 999"),
        (lambda s: [Trial(Variant(Ablate([-1])), [Variant()])], "names token -1"),
        (lambda s: [Trial(Variant(), [Variant(Knockout([1], [2], [0]))])], "layers are 1 to 3"),
        (lambda s: [Trial(Variant(Patch([1], [1], Ablate([2]))), [])], "donor must be a Variant"),
        (lambda s: [Trial(Variant(), Variant(), {"first_layer": 3, "last_layer": 1})], "is past"),
        (lambda s: s.matched_regions(None), "add 'boxes' to its `needs`"),
    ],
)
def test_a_probes_mistake_is_named_and_finished_samples_are_kept(
    study, go, on_a_toy, tmp_path, trials, message
):
    with pytest.raises(InputError, match=rf"sample 9 \(line 10\) the probe broken .*{message}"):
        go(replace(study, probes=[broken(trials)]))
    assert counterprobe.Run(tmp_path / "run").table("samples")["sample"].tolist() == [0, 1, 8]


@pytest.mark.parametrize(
    "make",
    [
        lambda: Ablate(None),
        lambda: Knockout(None, [1]),
        lambda: Ablate([False, False, True]),
        lambda: Ablate(torch.arange(4) > 2),
        lambda: Trial(Variant(), Variant(), partner="cat"),
        lambda: Trial(Variant(), Variant(), baselines={1: Variant()}),
    ],
)
def test_what_is_no_position_or_name_is_refused_at_once(make):
    with pytest.raises(TypeError):
        make()


def test_odd_probes_get_true_sentences(study, go):
    def first_logit(logits, states):
        return logits[0]

    class Unedited:
        name, readouts = "attention_zeros", ("answer", first_logit, "state")
        target, control = "the image", "zeros"
        wants, paths = ("answer",), ("a parameter",)

        def trials(self, sample, rng):
            assert "answer" in sample.has
            yield Trial(Variant(), Variant(Ablate(sample.image_tokens)), {"fill": "zero"})

    run = go(replace(study, probes=["attention", Unedited()], limit=8))
    opening = describe(run).opening
    assert opening.did.startswith("We compared the image with zeros")
    assert opening.answer.count("sure of the expected answer with") == 1
    assert "he image raises first_logit" in run.findings["attention_zeros_first_logit"].text
    assert run.findings["attention_zeros_state"].verdict == "unclear"
    assert run.table("readout_effects").query("readout == 'state'")["at_noise_floor"].all()


def test_a_probe_that_paints_on_its_image_spoils_no_other_pass(study, go):
    class Careless:
        name, readouts = "careless", ("answer",)

        def trials(self, sample, rng):
            sample.image.paste((0, 0, 0), (0, 0, 60, 60))
            yield Trial(Variant(ReplaceImage(sample.image)), Variant())

    scores = go(replace(study, probes=[Careless()], limit=9)).table("samples")["score"]
    expected = go(replace(study, limit=9), "words").table("samples")["score"]
    np.testing.assert_allclose(scores, expected, atol=1e-4)


def test_a_repaired_probe_resumes_unless_it_asks_for_other_trials(study, go):
    def repaired(tokens):
        return broken(lambda sample: [Trial(Variant(Ablate(tokens)), [Variant()])])

    with pytest.raises(InputError, match="yields no trial"):
        go(replace(study, probes=[broken(lambda sample: [])]))
    runs = [go(replace(study, probes=[repaired([3])]), name) for name in ("run", "fresh")]
    pd.testing.assert_frame_equal(*(run.table("answer_scores") for run in runs), atol=1e-5)
    with pytest.raises(InputError, match=r"broken has changed.*sample 9"):
        go(replace(study, probes=[repaired([4])]))


def test_a_probe_can_skip_a_sample(study, go, on_a_toy):
    def refuse(sample):
        raise Unusable("not_mine", "It is not my kind.")

    assert go(replace(study, probes=[broken(refuse)])).summary["counts"]["skipped"] == {
        "not_mine": 1
    }


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"probes": [RegionToLabel(), RegionToLabel(1)]}, "Two probes have the name"),
        ({"probes": [object()]}, "is not a probe"),
        ({"probes": ["mine.py"]}, "mine.py:NAME"),
        ({"window": 2}, "--window has no effect.*--probe flow"),
        ({"donors": 2}, "--probe image"),
        ({"columns": ["answer"]}, "FIELD=NAME"),
    ],
)
def test_bad_probes_and_idle_settings_are_refused(study, settings, message):
    with pytest.raises(InputError, match=message):
        replace(study, **settings).prepare()


def test_a_loaded_model_gives_the_same_and_is_left_as_it_was(study, go):
    model = transformers.AutoModelForImageTextToText.from_pretrained(study.model)
    processor = transformers.AutoProcessor.from_pretrained(study.model)

    def state():
        hooks = [len(m._forward_hooks) + len(m._forward_pre_hooks) for m in model.modules()]
        return hooks, [set(vars(m)) for m in model.modules()], model.config.to_json_string()

    before, study = state(), replace(study, probes=["words", RegionToLabel()], limit=4)
    loaded = replace(study, model=model, processor=processor)
    pd.testing.assert_frame_equal(
        go(loaded).table("answer_scores"), go(study, "named").table("answer_scores")
    )
    with pytest.raises(InputError, match="broken"):
        go(replace(loaded, probes=[broken(lambda s: [])], limit=None), "broken")
    assert state() == before
    with pytest.raises(InputError, match="processor="):
        go(replace(loaded, processor=None), "alone")
    with torch.no_grad():
        model.lm_head.weight[3, 0] += 1
    with pytest.raises(InputError, match="'model' has changed"):
        go(loaded)
    with pytest.raises(InputError, match=r"\.eval\(\)"):
        go(replace(loaded, model=model.train()), "training")


def test_compare_weighs_crossed_pairs_as_the_finding_does(study, go, records, tmp_path):
    # The ear lies inside the cat, so the dog is in two pairs and the others in one.
    ears = [r | {"label": "ear", "question": "Any ear?"} for r in records[:8]]
    write_lines(study.questions, records + ears)
    runs = [go(replace(study, probes="crossed", mask=mask), mask) for mask in ("zero", "mean")]
    found = counterprobe.compare(runs, tmp_path / "both").table("differences")
    first, second = (run.findings["crossed"].effect for run in runs)
    assert found.query("measure == 'crossed'")["effect"].item() == pytest.approx(second - first)
    # Without the ears, half of each dog's trials have no counterpart.
    fewer = go(replace(study, probes="crossed", mask="mean", limit=16), "fewer")
    compared = counterprobe.compare([runs[0], fewer], tmp_path / "some")
    own, found = (
        compared.table(t).query("measure == 'crossed'") for t in ("effects", "differences")
    )
    assert found["effect"].item() == pytest.approx(own["effect"].diff().iloc[1])


def test_compare_names_columns_that_the_first_sample_lacks(study, go, on_a_toy):
    class Uneven:
        name, readouts = "uneven", ("answer",)

        def trials(self, sample, rng):
            parts = {"image": sample.image_tokens, "label": sample.label_tokens}
            for part in ["image", "label"][not sample.number :]:
                yield Trial(Variant(Ablate(parts[part])), Variant(), {"part": part})

    found = run_scores(go(replace(study, probes=[Uneven()], limit=4)))["uneven"]
    assert found.columns == ["part label", "part image"]
    np.testing.assert_allclose(found.test(np.ones(3, bool))["effect"], found.effects.mean(axis=0))


def test_with_no_expected_answer_nothing_is_called_right(study, go, records):
    asked = {"question": "Which?", "choices": ["a cat", "a dog"]}
    write_lines(study.questions, [asked | {"image": r["image"]} for r in records[:8]])
    run = go(replace(study, probes="flow", flow_paths=["image>text"]))
    assert run.table("samples")["correct"].isna().all()
    assert run.table("answer_effects")["target_turns_wrong"].isna().all()
