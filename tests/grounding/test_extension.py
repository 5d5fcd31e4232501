"""Start small, then extend: each way there must end in the folder of a fresh run."""

import re
import shutil
import sys
from dataclasses import dataclass, replace
from functools import partialmethod
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import counterprobe
from counterprobe.errors import InputError
from counterprobe.grounding import Grounding, Question, ReplaceImage, Trial, Variant, dry_run
from counterprobe.grounding.outline import half_widths
from counterprobe.stats.donors import donor_contrast
from tests.grounding.mock_server import MockServer
from tests.grounding.toy import MaskableToy, Toy, red_cells, scene

FEW = {"controls": 2}
STATE = "manifest", "summary", "samples."


def benchmark(images=16):
    """Sorted, with two questions an image, one record without a label and one without an image."""
    questions = []
    for label in ("cat", "dog"):
        for n in range(images):
            box = (8 * (n % 5), 8 * (n % 3), 16, 16)
            fields = {"organ": "Liver" if n % 2 else "lung", "meta": {"site": n % 3}}
            fields |= {"from": f"/home/ann/{n % 2}/a.png", "url": "https://u:hush@a.org/?k=hush"}
            about = {"label": label if n else "", "boxes": box, "fields": fields}
            shown, answer = scene(n, box, red=n % 2), "yes" if n % 2 else "no"
            questions.append(Question(shown, f"Is a {label} here", answer, **about))
    return [*questions, Question((), "Is it?", "no")]


QUESTIONS = benchmark()


@pytest.fixture(autouse=True)
def no_syncing(monkeypatch):
    monkeypatch.setattr("os.fsync", lambda _: None)


def toy():
    def worth(image, words):
        cells = np.zeros(64) if image is None else red_cells(image) + np.asarray(image).std() / 999
        return np.array([*cells, *(len(word) / 9 for word in words)])

    return MaskableToy(worth)


def content(run):
    previews = {path.name: path.read_bytes() for path in (run.path / "previews").iterdir()}
    return run.summary, run.tables, previews, run.manifest["inputs"], run.settings


def assert_same(run, fresh):
    assert content(run) == content(fresh)
    for name in fresh.tables:
        pd.testing.assert_frame_equal(run.table(name), fresh.table(name), obj=name)
    assert not (run.path / "journal" / "samples.log").exists()


def passes(model):
    return sum(not request.generate for request in model.asked)


@dataclass(frozen=True)
class Turned:
    name: str = "turned"
    readouts = ("answer",)

    def trials(self, sample, rng):
        yield Trial(Variant(ReplaceImage(sample.image.rotate(90))), [Variant()])


def test_samples_are_nested_seeded_and_the_same_for_every_probe(play):
    def taken(name, **settings):
        run = play(toy(), QUESTIONS, name, **settings)
        assert (
            sum(run.summary["counts"]["skipped"].values()) + len(run.table("samples"))
            == (run.summary["counts"]["total"])
        )
        return set(run.table("samples")["sample"]) - {0, 16}

    small, large = taken("a", sample=7), taken("b", sample=10)
    assert small < large and len(small) in (14, 16) and len(large) in (22, 24)
    assert small == {n % 16 + shift for n in small for shift in (0, 16)}
    assert taken("c", sample=7, probes=["words"], **FEW) == small != taken("d", sample=7, seed=1)


def test_a_larger_sample_asks_only_the_new_questions(play):
    settings = {"probes": ["image", "regions"], **FEW}
    fresh, counts = play(whole := toy(), QUESTIONS, "fresh", **settings), []
    for sample in (8, 999, None):
        run = play(model := toy(), QUESTIONS, sample=sample, **settings)
        counts.append(passes(model))
        assert ("sample" in run.metrics["summaries"]) == (sample == 8)
    assert sum(counts) == passes(whole) and counts[-1] == 0 < min(counts[:-1])
    assert_same(run, fresh)


@pytest.mark.parametrize(
    ("first", "added"),
    [(["image"], ["words", "regions"]), (["words", Turned()], ["image", Turned("other")])],
)
def test_another_probe_asks_only_its_own_and_the_clean_pass(play, first, added):
    play(before := toy(), QUESTIONS, sample=8, probes=first, **FEW)
    settings = {"sample": 8, "probes": first + added, **FEW}
    run = play(after := toy(), QUESTIONS, **settings)
    assert_same(run, play(whole := toy(), QUESTIONS, "fresh", **settings))
    assert 0 < passes(before) + passes(after) - passes(whole) <= len(run.table("samples"))


def test_a_probe_whose_donors_change_is_computed_again(play):
    picky = type("Picky", (Turned,), {"needs": ("donors", "label")})
    picky.trials = lambda self, sample, rng: [
        Trial(Variant(), [Variant(ReplaceImage(d)) for d in sample.donors])
    ]
    play(toy(), QUESTIONS, probes=[picky()])
    both = {"probes": ["image", picky()]}
    assert_same(play(toy(), QUESTIONS, **both), play(toy(), QUESTIONS, "fresh", **both))


def test_a_probe_that_chooses_on_half_of_the_images_is_computed_again(play, capsys):
    class Choosing(Turned):
        def survey(self, sample):
            sys.stdout.write("*")
            return {"number": sample.number}

        def choose(self, values):
            return int(values["number"].sum())

        def trials(self, sample, rng):
            yield Trial(Variant(ReplaceImage(sample.image.rotate(sample.chosen))), [Variant()])

    settings = {"probes": ["image", Choosing()]}
    play(toy(), QUESTIONS, sample=8, **settings)
    run, times = play(model := toy(), QUESTIONS, **settings), capsys.readouterr().out
    fresh = play(whole := toy(), QUESTIONS, "fresh", **settings)
    assert_same(run, fresh)
    # Each command surveys one question to check its runner.
    assert passes(model) < passes(whole) and len(times) == len(capsys.readouterr().out) + 1


def test_descriptions_can_be_added_and_are_of_the_same_images(play):
    def writing():
        model = Toy(lambda image, text: "yes")
        model.scores_text = False
        return model

    play(writing(), QUESTIONS, sample=4)
    settings = {"probes": ["image", "mentions"], "sample": 8}
    run = play(writing(), QUESTIONS, **settings)
    assert_same(run, play(writing(), QUESTIONS, "fresh", **settings))
    images = run.table("samples").groupby("kind")["cluster"].agg(set)
    assert images["description"] == images["yes_no"]


def test_questions_cannot_be_added_to_descriptions_whose_numbers_they_would_take(play):
    (writing := Toy(lambda image, text: "yes")).scores_text = False
    before = content(run := play(writing, QUESTIONS[:4], probes=["mentions"]))
    with pytest.raises(InputError, match="holds another run"):
        play(writing, QUESTIONS[:4], probes=["image", "mentions"])
    assert content(counterprobe.Run(run.path)) == before


def test_margin_and_by_conclude_again_without_the_model(play, monkeypatch):
    monkeypatch.setattr("counterprobe.api.write_report", lambda *_: None)
    run = play(toy(), QUESTIONS, sample=12)
    assert (
        not {"ann", "hush"} & set(re.findall(r"\w+", " ".join(run.table("fields")["value"])))
        and run.table("samples")["group"].isna().all()
    )
    for by, groups in (("Meta.Site", 3), ("from", 2)):
        run.report(by=by)
        assert_same(run, play(toy(), QUESTIONS, by, sample=12, by=by))
        assert run.table("accuracy_effects_by_group")["group"].nunique() == groups
    with pytest.raises(InputError, match=r"no field 'age'.*meta\.site, organ"):
        run.report(by="age")
    (model := toy()).open = None
    again = play(model, QUESTIONS, sample=12, margin=0.4)
    assert_same(again, play(toy(), QUESTIONS, "fresh", sample=12, margin=0.4))
    assert again.findings["image_accuracy"].margin == 0.4


@pytest.mark.parametrize(
    "change",
    [
        {"sample": 4},
        {"probes": ["image"]},
        {"sample": 16, "seed": 1},
        {"sample": 16, "controls": 3},
        {"probes": ["words", "image"], "controls": 3},
        {"sample": 16, "questions": [*QUESTIONS[:-2], replace(QUESTIONS[-2], text="Is a dog in")]},
    ],
)
def test_what_would_lose_or_change_a_result_is_refused(play, change):
    first = {"questions": QUESTIONS, "sample": 8, "probes": ["words"], **FEW}
    before = content(run := play(toy(), **first))
    with pytest.raises(InputError, match="holds another run"):
        play(toy(), **first | change)
    assert content(counterprobe.Run(run.path)) == before


def test_a_kill_at_any_step_of_an_extension_loses_nothing(play, monkeypatch, tmp_path):
    """A copy of the folder before each change to it is what a kill there would leave."""
    questions, larger = benchmark(8), {"probes": ["image", Turned()]}
    small, fresh = play(toy(), questions, sample=4), play(toy(), questions, "fresh", **larger)
    old, copies, seen = small.summary, [], set()
    with monkeypatch.context() as patch:

        def copying(step, path, *more, **options):
            # Once for each thing that is done to the manifest, the summary or the journal.
            if (key := (step, (*more, path)[0].name)) not in seen and key[1].startswith(STATE):
                seen.add(key)
                copies.append(shutil.copytree(small.path, tmp_path / str(len(copies))))
            return step(path, *more, **options)

        for name in ("replace", "unlink"):
            patch.setattr(
                Path,
                name,
                partialmethod(lambda p, s, *a, **k: copying(s, p, *a, **k), getattr(Path, name)),
            )
        play(needed := toy(), questions, **larger)
    assert len(copies) > 4
    for folder in copies:
        found = counterprobe.Run(folder)
        assert found.summary["counts"]["done"] >= old["counts"]["done"]
        if found.summary["complete"]:
            assert found.summary == (old if found.settings["sample"] else fresh.summary)
        assert_same(play(model := toy(), questions, folder.name, **larger), fresh)
        assert passes(model) <= passes(needed)


def test_a_probe_that_fails_can_be_left_out_again(play):
    broken = type("Broken", (Turned,), {"trials": lambda *_: 1 / 0})
    before = content(play(toy(), QUESTIONS, sample=8))
    with pytest.raises(InputError, match="ZeroDivisionError"):
        play(toy(), QUESTIONS, sample=8, probes=["image", broken()])
    assert content(play(model := toy(), QUESTIONS, sample=8)) == before and not model.asked


def test_a_served_run_is_extended_and_its_dry_run_counts_its_requests(go):
    with MockServer() as server:

        def study(**settings):
            return Grounding(QUESTIONS, "toy", server=server.url, previews=1, **settings)

        said = dry_run(study())
        assert not server.asked
        fresh, sent = go(study(), "fresh"), len(server.asked)
        go(study(sample=12))
        run = go(study())
        checks = sent - int(re.search(r"About (\d+) requests", said)[1])
        assert 0 <= checks < 15 and len(server.asked) - 2 * sent < checks + 20
    for name in fresh.tables:
        pd.testing.assert_frame_equal(run.table(name), fresh.table(name), obj=name)
    assert "Skips, no_image: 1." in said and fresh.recorded["prompt"] in said


def test_a_network_is_extended_exactly_and_its_dry_run_needs_no_weights(tiny, go, tmp_path):
    folder = shutil.copytree(tiny("llava"), tmp_path / "model")
    study = Grounding(QUESTIONS, folder, sample=4, probes=["image", "flow"], answer_prefix="")
    go(replace(study, probes=["image"]))
    run, fresh = (go(replace(study, probes=["image"], sample=8), n) for n in ("run", "fresh"))
    assert run.table("answer_scores").equals(fresh.table("answer_scores"))
    (folder / "model.safetensors").unlink()
    said = dry_run(study)
    assert run.recorded["prompt"] in said and "passes" in said


def test_a_dry_run_gives_no_figure_that_it_does_not_have(monkeypatch):
    monkeypatch.setattr("counterprobe.grounding.job.model_of", lambda _: toy())
    said = dry_run(Grounding(QUESTIONS, "toy", limit=4))
    assert said.endswith("Expect no interval: a test needs at least 6 images.")
    said = dry_run(Grounding(QUESTIONS, "toy", probes=["mentions"]))
    assert said.endswith("\nThe passes of mentions cannot be counted ahead.")
    assert "About" not in said


@pytest.mark.parametrize("alike", [False, True])
def test_the_expected_interval_is_that_of_a_simulation(alike):
    rng, images, each = np.random.default_rng(0), 120, 3
    shown = (np.arange(images)[:, None] ^ np.arange(4)).repeat(each, axis=0)
    halves = []
    for _ in range(5):
        right = rng.random(shown.shape) < [0.6, 0.5, 0.5, 0.5]
        right = right[::each].repeat(each, axis=0) if alike else right
        found = donor_contrast(right, shown, resamples=999, margin=0.05)
        halves.append((found.high[0] - found.low[0]) / 2)
    assert np.mean(halves) == pytest.approx(half_widths([each] * images, 3)[alike], rel=0.15)
