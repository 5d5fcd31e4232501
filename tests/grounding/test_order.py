"""The order of the choices, and the questions whose text gives their answer away."""

import math
import re

import numpy as np
import pytest

from benchmarks.calibration_audit import dropped, order_verdict
from counterprobe import InputError
from counterprobe.grounding import Grounding, Question, rotations
from counterprobe.grounding.report.page import describe
from tests.grounding.mock_server import MockServer, completion
from tests.grounding.toy import Toy, scene

ANIMALS = ["cat", "dog", "cow"]


def lettered(text):
    return {choice: letter for letter, choice in re.findall(r"^([A-D])\. (.*)$", text, re.M)}


def animals(count, letters="ABC"):
    """The answer of every fourth is in its text."""
    answers = [letters[n // 4 % len(letters)] for n in range(count)]
    cues = [ANIMALS["ABC".index(a)] * (n % 4 == 0) for n, a in enumerate(answers)]
    return [
        Question(scene(n // 2), f"Which is number {n}? {cue}", answer, choices=ANIMALS)
        for n, (answer, cue) in enumerate(zip(answers, cues, strict=True))
    ]


def test_plain_choices_take_every_rotation():
    assert rotations(ANIMALS) == [("dog", "cow", "cat"), ("cow", "cat", "dog")]
    assert rotations([]) == rotations(["A", "B", "C"]) == rotations(["a", "a"]) == []


@pytest.mark.parametrize(
    "choice",
    [
        *("None of the above", "none of the above.", "All of the above", "ALL THE ABOVE", "None"),
        *("None of these", "Neither", "Both", "All of the above are correct", "None of them"),
        *(
            "None of the other options",
            "All options are correct",
            "以上都不是",
            "No correct answer",
        ),
    ],
)
def test_a_choice_about_all_the_others_stays_last(choice):
    assert rotations([*ANIMALS, choice]) == [(*order, choice) for order in rotations(ANIMALS)]


@pytest.mark.parametrize(
    "choice",
    [
        *("Both A and B", "both (a) and (b).", "A & B", "Neither A nor B", "A, B", "A和B"),
        *("Options A and B are correct", "Either A or B", "A and B only", "A and B, but not C"),
    ],
)
def test_the_choices_that_another_names_keep_their_letters_between_them(choice):
    assert rotations([*ANIMALS, choice]) == [("dog", "cat", "cow", choice)]


@pytest.mark.parametrize(
    "choice",
    [
        "Above",
        "All above the line",
        "No",
        "A cat and a dog",
        "Both cats",
        "One",
        "a + b",
        "X and Y",
    ],
)
def test_an_ordinary_choice_moves(choice):
    assert [order.index(choice) for order in rotations([*ANIMALS, choice])] == [2, 1, 0]


def test_nothing_crosses_a_choice_that_points_up():
    choices = ["cat", "dog", "Both of the above", "cow", "ant"]
    assert rotations(choices) == [("dog", "cat", "Both of the above", "ant", "cow")]


def test_a_model_that_picks_a_letter_is_found_out(play):
    run = play(Toy(lambda *_: "A"), animals(24, "A"), probes="order")
    found, shares = run.findings["order"], run.table("accuracies").query("probe == 'order'")
    assert (found.verdict, found.effect, found.unit, found.margin) == ("above", 1, "points", 0.05)
    assert shares.set_index("variant")["accuracy"][["target", "circular"]].tolist() == [1, 0]
    letters = run.table("letters")
    assert letters["picked"].tolist() == [1, 0, 0]
    assert letters["right"].tolist() == pytest.approx([1 / 3] * 3)
    page = describe(run)
    assert "picks A 100 %, B 0 % and C 0 %" in page.opening.answer
    assert [block.name for block in page.sections[0].blocks[1:]] == ["order", "order_letters"]


def test_a_model_that_reads_the_choices_has_no_order_effect(play):
    questions = [*animals(48, "A"), Question(scene(0), "Is it red?", "no")]
    toy = Toy(lambda _, text: lettered(text).get("cat", "No"))
    run = play(toy, questions, probes="order", margin=0.2)
    found = run.findings["order"]
    assert (found.verdict, found.good, found.effect) == ("negligible", "negligible", 0)
    assert run.metrics["accuracies"]["order"]["circular"] == 1
    assert run.summary["counts"]["partly_skipped"] == {"one_order": 1}
    with pytest.raises(InputError, match="needs questions with choices"):
        play(toy, questions[-1:], "none", probes="order")


@pytest.mark.parametrize("scored", [True, False])
def test_order_and_leaks_through_a_server(go, scored):
    def reads_cues(asked):
        cue = re.search(r"\? (\w+)", asked.text)
        said = lettered(asked.text).get(cue and cue[1], "A")
        top = {said: 0.9} | {letter: 0.05 for letter in "ABC" if letter != said}
        return completion(said, *[top] * (scored and bool(asked.body.get("logprobs"))))

    with MockServer(reads_cues) as server:
        run = go(Grounding(animals(36), "toy", server=server.url, probes=["image", "order"]))
    assert run.table("choice_scores")["log_p"].notna().all() == scored
    assert run.metrics["accuracies"]["order"]["circular"] == 0.25
    assert run.table("letters")["picked"][0] == pytest.approx(0.75 + 0.25 / 3)
    assert run.table("answered_without_image")["sample"].tolist() == [*range(0, 36, 4)]
    variants = set(run.table("answer_scores")["variant"])
    assert variants == {"clean", "target", "control", "grey", "no_image"}


def test_order_is_found_when_planted_and_rarely_when_not():
    assert [order_verdict(seed, 50, 4, 1.5) for seed in range(3)] == ["above"] * 3
    assert sum(order_verdict(seed, 30, 2, 0) in ("above", "below") for seed in range(20)) <= 2


@pytest.mark.parametrize("size", [0, 2, 3, 4])
@pytest.mark.parametrize("options", [{}, {"models": 3, "cue": 3}, {"noise": 0, "count": 20}])
def test_planted_leaks_go_and_sound_questions_stay(size, options):
    leaks, sound = np.mean([dropped(seed, size, 0.2, **options) for seed in range(3)], axis=0)
    assert leaks >= 0.9
    assert sound <= 0.1


@pytest.mark.parametrize("size", [0, 2, 4])
@pytest.mark.parametrize("scored", [True, False])
@pytest.mark.parametrize("model", [{"noise": 0}, {"noise": 5, "leaning": 0}])
def test_a_constant_answer_or_a_guess_drops_nothing(size, scored, model):
    for yes in (0.5, 0.9, 1):
        assert dropped(0, size, 0, scored=scored, yes=yes, **model) == (0, 0)


def test_a_leaked_no_counts_where_it_is_surer_than_the_usual_no(play):
    def blind(image, text):
        wanted = 1 if "odd" in text else -1
        return math.log(99) if "surely" in text else -2 * wanted

    questions = [
        Question(scene(n // 2), f"Is {n} {'surely ' * (n < 6)}{['even', 'odd'][n % 2]}?", answer)
        for n, answer in enumerate(["no", "yes"] * 12)
    ]
    run = play(Toy(blind), questions)
    assert run.table("answered_without_image")["sample"].tolist() == [*range(6)]
    assert "in 6 of 24 questions" in run.metrics["leaks"]
