import numpy as np
import pytest

from counterprobe import InputError, RunError
from counterprobe.grounding import Question, Trial, Variant
from counterprobe.grounding.method.probes.heads import random_like
from tests.grounding.headed import HEADS, LAYERS, TOKENS, Headed, questions

PLANTED = {(1, 9), (3, 0), (3, 4)}


def planted(asked):
    worth = 0.3 * asked.noise("worth", size=(LAYERS, HEADS))
    for layer, head in PLANTED:
        worth[layer - 1, head] += 0.6
    return worth


def test_planted_heads_are_found_and_are_not_those_that_look(play):
    run = play(Headed(worth=planted), questions(16), probes=["heads"])
    table, found = run.table("head_effects"), run.metrics["heads"]
    chosen = table[table["chosen"]]
    assert len(table) == 60 and {*zip(chosen["layer"], chosen["head"], strict=True)} == PLANTED
    assert chosen["effect"].mean() == pytest.approx(0.6, abs=0.1)
    assert list(run.findings) == ["heads"] and run.findings["heads"].verdict == "above"
    assert run.findings["heads"].low < 1.8 < run.findings["heads"].high
    assert (found["shared_by_halves"], found["shared_with_looking"]) == (3, 0)
    curve = run.table("answer_effects").query("path == 'curve'")
    assert curve["effect"].tolist() == pytest.approx([0.6, 1.2], abs=0.3)
    assert "They agree on 3" in run.report().read_text()
    assert (run.path / "figures" / "heads.png").exists()


def test_heads_that_win_by_chance_do_not_hold_on_other_images(play):
    toy = Headed(worth=lambda asked: asked.noise("worth", size=(LAYERS, HEADS)))
    run = play(toy, questions(16), probes=["heads"])
    # On the images that chose them, these heads would seem to be worth a nat together.
    assert run.table("head_effects").query("chosen")["effect"].sum() > 0.8
    assert run.findings["heads"].verdict == "unclear"


def test_the_object_is_blocked_where_there_is_a_box_and_else_the_image(play):
    run = play(toy := Headed(worth=planted), questions(2), probes=["heads"], heads=1, controls=1)
    assert run.summary["counts"] == {"total": 4, "done": 4, "skipped": {}}
    sizes = {(r.expected.answer, len(e.source)) for r in toy.asked for e in r.edits}
    ranked = {(r.expected.answer, len(r.attribute.source)) for r in toy.asked if r.attribute}
    assert sizes == ranked == {("yes", 4), ("no", TOKENS)}
    with pytest.raises(InputError, match="only 60 heads"):
        play(toy, questions(2), "all", probes=["heads"], heads=60)


def test_random_heads_match_each_layer_and_avoid_the_chosen_where_they_can():
    chosen = np.array([[1, 1, 1, 0], [1, 0, 0, 0], [0, 0, 0, 0]], bool)
    for seed in range(20):
        drawn = random_like(chosen, np.random.default_rng(seed))
        assert drawn.sum(axis=1).tolist() == [3, 1, 0]
        assert (drawn & chosen).sum(axis=1).tolist() == [2, 0, 0]


class Remembering:
    """Chooses the numbers of the samples that it was shown."""

    name, readouts = "remembering", ("answer",)

    def survey(self, sample):
        return {"number": sample.number}

    def choose(self, surveyed):
        return sorted(surveyed["number"].astype(int).tolist())

    def trials(self, sample, rng):
        yield Trial(Variant(), [Variant()], at={"saw": " ".join(map(str, sample.chosen))})


def test_no_image_or_copy_of_it_has_a_part_in_its_own_choice(play):
    asked = questions(5, boxes=False)
    copies = [Question(q.images[0].resize((128, 128)), q.text, q.answer) for q in asked[::2]]
    run = play(Headed(), asked + copies, probes=[Remembering()])
    clusters = run.table("samples").set_index("sample")["cluster"]
    rows = run.table("answer_scores").query("variant == 'target'")
    assert clusters.nunique() == 5 and len(rows) == 15 and rows["at"].nunique() == 2
    for sample, at in zip(rows["sample"], rows["at"], strict=True):
        seen = clusters[list(map(int, at.split('"')[3].split()))]
        assert clusters[sample] not in set(seen) and seen.nunique() in (2, 3)


@pytest.mark.parametrize("after", [3, 11])
def test_a_run_stopped_in_either_stage_resumes_to_the_same(play, interrupt, after):
    asked, options = questions(4), {"probes": ["heads"], "controls": 1}
    whole = play(once := Headed(worth=planted), asked, "whole", **options)
    with interrupt(after, ("heads", "samples")):
        play(Headed(worth=planted), asked, **options)
    resumed = play(again := Headed(worth=planted), asked, **options)
    for name in ("head_effects", "answer_scores"):
        assert resumed.table(name).equals(whole.table(name))
    surveyed = [sum(bool(r.attribute) for r in toy.asked) for toy in (again, once)]
    assert surveyed[0] == (0 if after > 8 else 7) < surveyed[1]


def test_a_pass_that_is_read_ahead_and_does_not_fit_is_tried_again(play):
    class Cramped(Headed):
        def read(self, requests):
            if any(r.attribute and r.expected.answer == "no" for r in requests):
                raise MemoryError
            return super().read(requests)

    options = {"probes": ["heads"], "controls": 1}
    with pytest.raises(RunError, match="2 of 4 samples could not be computed"):
        play(Cramped(worth=planted), questions(2), **options)
    assert play(Headed(worth=planted), questions(2), **options).summary["counts"]["skipped"] == {}


def test_a_survey_with_changing_shapes_is_named(play):
    class Ragged(Remembering):
        def survey(self, sample):
            return {"number": np.zeros(1 + sample.number)}

    with pytest.raises(InputError, match="same names and shapes"):
        play(Headed(), questions(2), probes=[Ragged()])
