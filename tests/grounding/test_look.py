import io
import json
import logging
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

from counterprobe import InputError
from counterprobe.grounding import look
from counterprobe.grounding.method.looking import Pooling, words_of
from counterprobe.grounding.method.regions import Grid
from counterprobe.grounding.model.answering import Speller
from counterprobe.grounding.model.engine.fast import FastEngine
from tests.cli.test_commands import command  # noqa: F401

QUESTION = "Is there a cat?"


def noise(size=(96, 64)):
    pixels = np.random.default_rng(0).integers(0, 256, (8, 12, 3), np.uint8)
    return Image.fromarray(pixels).resize(size)


def loaded(folder):
    return AutoModelForImageTextToText.from_pretrained(folder), AutoProcessor.from_pretrained(
        folder
    )


@pytest.fixture(scope="module")
def smol(tiny):
    return loaded(tiny("smolvlm"))


@pytest.fixture(scope="module")
def seen(smol):
    return look(smol[0], noise(), QUESTION, smol[1], "yes")


@pytest.fixture(scope="module")
def local(tiny):
    """A model whose tokens each show only their own pixels, and mix only in the last layer."""
    model, processor = loaded(tiny("smolvlm"))
    with torch.no_grad():
        for layer in model.model.vision_model.encoder.layers:
            layer.self_attn.out_proj.weight.zero_()
        for layer in model.get_decoder().layers[:-1]:
            layer.self_attn.o_proj.weight.zero_()
    return model, processor


def square_in(row, column):
    """Grey but for one cell of the 6 × 6."""
    image = Image.new("RGB", (288, 192), (128, 128, 128))
    image.paste("red", (48 * column + 15, 32 * row + 10, 48 * column + 33, 32 * row + 22))
    return image


@pytest.mark.parametrize(("method", "cell"), [("tokens", (1, 4)), ("pixels", (5, 0))])
def test_the_map_finds_a_planted_cell_and_the_curve_a_planted_layer(local, method, cell):
    (model, processor), options = local, {"tiles": 6} if method == "pixels" else {}
    yes, no = (
        look(model, square_in(*cell), QUESTION, processor, answer, method=method, **options)
        for answer in ("yes", "no")
    )
    np.testing.assert_allclose(yes.cells, -no.cells, atol=1e-6)
    helped = yes if yes.score > yes.grey_score else no
    expected = np.zeros((6, 6))
    expected[cell] = helped.score - helped.grey_score
    assert expected.max() > 1e-3
    np.testing.assert_allclose(helped.cells, expected, atol=expected.max() / 20)
    assert (yes.layers["lost"].abs() > 1e-4).tolist() == [False, False, True]


def test_an_image_that_shows_nothing_lights_nothing(smol):
    blank = look(smol[0], Image.new("RGB", (60, 40), (128,) * 3), QUESTION, smol[1], "yes")
    np.testing.assert_allclose(blank.cells, 0, atol=1e-4)
    assert any("No part matters" in text.get_text() for text in blank.figure().axes[1].texts)


def test_the_numbers_equal_those_of_transformers_alone(smol):
    model, processor = smol
    content = [{"type": "image"}, {"type": "text", "text": QUESTION}]
    text = processor.apply_chat_template([{"role": "user", "content": content}])

    def inputs(image):
        return processor(
            text=[text], images=[[image]], do_image_splitting=False, return_tensors="pt"
        )

    def margin(image, zeroed=()):
        def zero(_, ids, output):
            return output * ~torch.isin(ids[0], torch.tensor(zeroed))[..., None]

        with torch.no_grad(), model.get_input_embeddings().register_forward_hook(zero):
            logits = model(**inputs(image)).logits[0, -1]
        yes, no = (
            logits[[processor.tokenizer(word)["input_ids"][0] for word in words]].logsumexp(0)
            for words in ((" Yes", " yes"), (" No", " no"))
        )
        return float(yes - no)

    with pytest.MonkeyPatch.context() as patch:
        # A random model may write punctuation first, which would count as a lead-in.
        patch.setattr("counterprobe.grounding.model.looking.shared_lead_in", lambda *_: "")
        seen = look(model, noise(), QUESTION, processor, "Yes", method="pixels", instruction="")
    painted = noise()
    painted.paste((128,) * 3, (72, 16, 96, 32))
    cat = processor.tokenizer(" cat")["input_ids"]
    assert seen.score == pytest.approx(margin(noise()), abs=1e-4)
    assert seen.grey_score == pytest.approx(
        margin(Image.new("RGB", (96, 64), (128,) * 3)), abs=1e-4
    )
    assert seen.cells[1, 3] == pytest.approx(seen.score - margin(painted), abs=1e-4)
    assert seen.words["cat"] == pytest.approx(seen.score - margin(noise(), cat), abs=1e-4)
    given = inputs(noise())
    written = model.generate(**given, max_new_tokens=24, do_sample=False)
    new = written[0, given["input_ids"].shape[1] :]
    assert seen.generated == processor.decode(new, skip_special_tokens=True).strip()


@pytest.mark.parametrize("family", ["smolvlm", "qwen3", "medgemma"])
def test_the_engines_give_the_same_look(tiny, family, caplog):
    with caplog.at_level(logging.WARNING, "counterprobe"):
        fast = look(tiny(family), noise(), QUESTION, answer="a cat")
    plain = look(tiny(family), noise(), QUESTION, answer="a cat", engine="plain")
    assert "does not match" not in caplog.text and np.ptp(plain.cells) > 1e-3
    for name in ("cells", "attention", "words", "layers", "grey_score"):
        np.testing.assert_allclose(getattr(fast, name), getattr(plain, name), atol=3e-4)


def test_a_fast_engine_that_is_wrong_is_not_used(smol, seen, monkeypatch, caplog):
    read = FastEngine.read
    monkeypatch.setattr(
        FastEngine, "read", lambda self, passes: read(self, [replace(p, edits=()) for p in passes])
    )
    again = look(smol[0], noise(), QUESTION, smol[1], "yes")
    assert "does not match" in caplog.text
    np.testing.assert_allclose(again.cells, seen.cells, atol=1e-4)


@pytest.mark.parametrize(
    ("written", "answer", "is_yes_no"),
    [("Answer: No.", "No", True), ("A red cup.", "A red cup", False), ("1", "1", False)],
)
def test_the_models_own_answer_is_explained(smol, monkeypatch, written, answer, is_yes_no):
    monkeypatch.setattr(Speller, "text", lambda *_: written)
    own = look(smol[0], noise(), QUESTION, smol[1])
    assert (own.answer, own.generated, own.is_yes_no) == (answer, written, is_yes_no)
    assert own.score == look(smol[0], noise(), QUESTION, smol[1], answer).score


def test_a_photograph_is_turned_upright_from_a_file_or_from_memory(smol, seen, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    noise().rotate(90, expand=True).save(path := tmp_path / "turned.png", exif=exif)
    with Image.open(path) as opened:
        for image in (str(path), opened, np.asarray(noise())):
            assert np.array_equal(look(smol[0], image, QUESTION, smol[1], "yes").cells, seen.cells)


def test_a_loaded_model_is_left_as_it_was(smol, monkeypatch):
    def state():
        tables = [vars(module) for module in smol[0].modules()]
        hooks = [
            {k: len(v) if isinstance(v, dict) else id(v) for k, v in t.items()} for t in tables
        ]
        return hooks, smol[0].config.to_dict(), smol[1].image_processor.to_dict()

    before = state()
    look(smol[0], noise(), QUESTION, smol[1], "yes")
    monkeypatch.setattr(Speller, "text", lambda *_: "")
    with pytest.raises(InputError, match="writes no answer"):
        look(smol[0], noise(), QUESTION, smol[1])
    assert state() == before


@pytest.mark.parametrize(
    ("side", "cells", "each"), [(8, 8, 1), (12, 12, 1), (16, 8, 4), (24, 12, 4), (27, 9, 9)]
)
def test_a_large_grid_is_pooled_into_equal_cells(side, cells, each):
    pooling = Pooling.of(Grid.stretched(side, side, (640, 427)), (640, 427))
    assert pooling.shape == (cells, cells)
    assert [len(members) for members in pooling.members.values()] == [each] * cells**2


def test_cells_lie_over_the_whole_image_after_a_crop_or_padding():
    cropped = Pooling.of(Grid(4, 4, (100, 0, 300, 200)), (400, 200))
    assert cropped.shares(np.ones(16)).sum(axis=0).tolist() == [0, 0, *[0.25] * 4, 0, 0]
    padded = Pooling.of(Grid(4, 4, (0, -100, 400, 300)), (400, 200))
    assert padded.shape == (2, 4) and padded.members == {cell: [cell + 4] for cell in range(8)}


def test_words_are_found_without_their_punctuation():
    question = ' Is the "X-ray"  left / right?\n有猫？'
    found = [question[start:end] for start, end in words_of(question)]
    assert found == ["Is", "the", "X-ray", "left", "/", "right", "有", "猫", "？"]


def test_the_picture_keeps_users_text_and_gives_no_verdict(seen):
    odd = replace(seen, question=r"Is $\bad$ a <cat>?", answer=r"$\worse$")
    picture, _ = odd._repr_png_()
    assert Image.open(io.BytesIO(picture)).width > 1000
    assert "no verdict" in " ".join(text.get_text() for text in odd.figure().texts)


def test_the_command_writes_the_picture_and_only_over_its_own(command, tiny, tmp_path):  # noqa: F811
    noise().save(image := tmp_path / "photo.jpg")
    out = tmp_path / "out"
    arguments = ["look", image, QUESTION, "--model", tiny("llava"), "--out", out]
    assert command(*arguments, "--answer", "no")[0] == 0
    status, output, _ = command(*arguments, "--answer", "yes")
    assert status == 0 and "no verdict" in output and str(out / "look.png") in output
    numbers = json.loads((out / "look.json").read_text())
    assert numbers["answer"] == "yes" and max(np.shape(numbers["cells"])) <= 12
    assert [word["word"] for word in numbers["words"]] == ["Is", "there", "a", "cat"]
    (out / "look.png").write_bytes(b"mine")
    status, _, errors = command(*arguments)
    assert status == 2 and "look.png was not written by" in errors
    assert (out / "look.png").read_bytes() == b"mine"
    assert json.loads((out / "look.json").read_text()) == numbers


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"question": " \n"}, "question is empty"),
        ({"question": "cat " * 201}, "past the limit of 200"),
        ({"question": None}, "question must be text"),
        ({"image": "missing.jpg"}, "does not exist"),
        ({"image": "."}, "is a folder"),
        ({"image": __file__}, "not a known kind of image"),
        ({"image": 7}, "Give a path or a PIL image"),
        ({"answer": " "}, "answer is empty"),
        ({"tiles": 6}, "Add --method pixels"),
        ({"model": "mistral3"}, "does not know the grid"),
        ({"question": "q" * 100_000}, "100,000 characters, past the limit"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(tiny, tmp_path, wrong, message):
    given = {"model": "smolvlm", "image": noise(), "question": QUESTION} | wrong
    with pytest.raises(InputError, match=message):
        look(**given | {"model": tiny(given["model"])}, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("where", ["question", "answer"])
def test_the_models_own_tokens_are_refused(smol, where):
    given = {"question": QUESTION, where: "a <image>"}
    with pytest.raises(InputError, match="own token"):
        look(smol[0], noise(), processor=smol[1], **given)


def test_a_model_with_recurrent_layers_gets_the_pixel_map(tiny):
    with pytest.raises(InputError, match="Use --method pixels"):
        look(tiny("qwen35"), noise(), QUESTION, answer="yes")
    seen = look(tiny("qwen35"), noise(), QUESTION, answer="yes", method="pixels", tiles=2)
    assert seen.cells.shape == (2, 2) and seen.cells.all() and seen.layers.empty
    assert "layers" not in str(seen) and len(seen.figure().axes) == 4


def test_a_long_answer_is_explained_word_by_word_and_one_word_is_mapped(local, tmp_path):
    (model, processor), text = local, "It is a dog.\nThe dogs run, and a red cat sits by it."
    asked = model, square_in(1, 4), "Describe this image.", processor, text
    seen = look(*asked, word="Cat", out=tmp_path)
    words = seen.answer_words
    assert list(words["word"][:6]) == ["It", "is", "a", "dog", ".", "The"]
    (row,) = words[words["mapped"]].itertuples()
    assert (seen.answer, seen.explained) == (text, "cat")
    assert (seen.score, seen.score - seen.grey_score) == pytest.approx(
        (row.log_p, row.dependence), abs=1e-4
    )
    assert np.abs(seen.cells).argmax() == 1 * 6 + 4
    assert len(json.loads((tmp_path / "look.json").read_text())["answer_words"]) == len(words)
    named = words[words["word"].str.isalpha()]
    assert look(*asked).explained == named["word"][named["dependence"].idxmax()]
    with pytest.raises(InputError, match="'horse' is not a word of the answer"):
        look(*asked, word="horse")
