from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from counterprobe.grounding import find_label
from counterprobe.grounding.data.unusable import Unusable
from counterprobe.grounding.method.spans import Tokens, matched_spans
from counterprobe.grounding.settings import INSTRUCTIONS
from tests.grounding.scenes import picture

AWKWARD = [
    ("Is the left lung in the image?", "Left Lung", ["left lung"]),
    ("Are both kidneys shown in this scan?", "kidney", ["kidneys"]),
    ("Is the carrot next to the car here?", "car", ["car"]),
    ("Is the cat next to another cat in this photo?", "cat", ["cat", "cat"]),
    ("Is the output of the pump visible?", "output", ["output"]),
    (
        "Is there a crème brûlée on the small table by the window at the back of this room?",
        "Crème Brûlée",
        ["crème brûlée"],
    ),
    ("请问图片里有猫吗？请仔细看。", "猫", ["猫"]),
    ("Cats are in the image, are they not?", "cat", ["Cats"]),
    ("Does the image show a zebra", "zebra", ["zebra"]),
]


def mentions(question, label):
    return [question[start:end] for start, end in find_label(question, label)]


@pytest.mark.parametrize(
    ("question", "label", "expected"),
    [
        *AWKWARD,
        ("Is there a carrot, or a scar? Who cares?", "car", []),
        ("Two buses and three boxes", "bus", ["buses"]),
        ("Are the arteries clear?", "artery", ["arteries"]),
        ("Count the knives.", "knife", ["knives"]),
        ("Are the vertebrae aligned?", "vertebra", ["vertebrae"]),
        ("Is the cat's tail up?", "cat", ["cat"]),
        ("Is there a traffic-light?", "traffic_light", ["traffic-light"]),
        ("Ist das eine STRASSE?", "Straße", ["STRASSE"]),
        ("Un cafe\u0301 noir", "café", ["cafe\u0301"]),
        ("Un café noir", "cafe", []),
        ("这张CT图像", "ct", ["CT"]),
        ("고양이가 있나요?", "고양이", ["고양이"]),
        ("Is it C++ (or not)?", "c++", ["C++"]),
        ("Anything?", " ", []),
    ],
)
def test_mentions(question, label, expected):
    assert mentions(question, label) == expected


words = st.text("abcdéñ", min_size=1, max_size=6)


@given(st.lists(words, min_size=1, max_size=8), words)
def test_a_label_is_found_exactly_where_it_is_a_whole_word(others, label):
    question = " ".join([*others, label]).upper() + "?"
    assert mentions(question, label) == [label.upper()] * (others.count(label) + 1)


@given(st.text(max_size=40), st.text(max_size=4))
def test_mentions_are_ordered_and_inside_any_text(question, label):
    edges = [edge for mention in find_label(question, label) for edge in mention]
    assert edges == sorted(edges)
    assert all(0 <= edge <= len(question) for edge in edges)


def masks_in(model, question, label, cap=99, seed=0):
    shown = picture((60, 60))
    prompt = model.prompt(shown, question, INSTRUCTIONS["localization"])
    target, controls = matched_spans(prompt.tokens, label, cap, np.random.default_rng(seed))
    return prompt, SimpleNamespace(target=target, controls=controls, all=[target, *controls])


def runs_of(positions):
    return np.split(np.array(positions), np.flatnonzero(np.diff(positions) > 1) + 1)


@pytest.mark.parametrize(
    "family", ["qwen25", "smolvlm", "llava", "llava_med", "medgemma", "huatuo"]
)
@pytest.mark.parametrize(("question", "label", "expected"), AWKWARD)
def test_the_masked_tokens_spell_the_label_and_nothing_else(
    load, family, question, label, expected
):
    model = load(family)
    prompt, masks = masks_in(model, question, label)
    ids = prompt.inputs["input_ids"][0]
    decode = model.tokenizer.decode
    assert [decode(ids[run]).strip() for run in runs_of(masks.target)] == expected
    inside = sorted({p for mask in masks.all for p in mask})
    assert decode(ids[inside[0] : inside[-1] + 1]).strip() in question
    for control in masks.controls:
        assert not set(control) & set(masks.target)
        assert np.array_equal(np.diff(control), np.diff(masks.target))


def test_a_token_that_joins_the_question_to_the_instruction_is_no_control(load):
    model = load("qwen25")
    prompt, masks = masks_in(model, "Is there a cat in the image?", "cat")
    ids = prompt.inputs["input_ids"][0]
    spelt = [model.tokenizer.decode(ids[list(c)]) for c in masks.controls]
    assert model.tokenizer.decode(ids[masks.controls[-1][0] + 1]) == "?\n"
    assert spelt == ["Is", " there", " a", " in", " the", " image"]
    assert [c.content for c in masks.controls] == [False] * 5 + [True]
    assert [c.side for c in masks.controls] == ["before"] * 3 + ["after"] * 3


def test_a_label_only_in_the_instruction_is_not_found(load):
    with pytest.raises(Unusable, match="label_not_found"):
        masks_in(load("smolvlm"), "Is there a cat?", "output")


def test_a_question_that_is_only_the_label_has_no_control(load):
    with pytest.raises(Unusable, match="no_control"):
        masks_in(load("smolvlm"), "cat", "cat")


def test_a_label_too_long_to_shift_gets_as_many_other_tokens():
    tokens = Tokens("a b X Y Z c d", {i: (2 * i, 2 * i + 1) for i in range(7)})
    target, controls = matched_spans(tokens, "x y z", 9, np.random.default_rng(0))
    assert (target, target.shifted, controls) == ((2, 3, 4), False, [(0, 1, 5), (1, 5, 6)])


def test_controls_past_the_cap_are_a_seeded_draw():
    question = " ".join("abcdefghijklmnopqrstuvwxyz")
    tokens = Tokens(question, {i: (2 * i, 2 * i + 1) for i in range(26)})

    def drawn(seed):
        return matched_spans(tokens, "m", 5, np.random.default_rng(seed))[1]

    assert len(drawn(0)) == 5
    assert drawn(0) == drawn(0) != drawn(1)
