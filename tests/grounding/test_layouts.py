"""Benchmarks as they are published, and records from Python."""

import base64
import io
import json
import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

from counterprobe import InputError
from counterprobe.grounding.data import embedded, images
from counterprobe.grounding.data.question import questions_digest
from counterprobe.grounding.data.screening import screen
from counterprobe.grounding.data.shown import images_of
from tests.grounding.reading import as_base64, encoded, read, reasons, screened, usable
from tests.grounding.scenes import picture, write_lines

PICTURES = [picture((40, 30), seed) for seed in range(3)]
ASKED = {"image": "0.png", "question": "Which?"}
PETS = ["cat", "dog", "E. coli"]


@pytest.fixture
def file(tmp_path):
    for index, image in enumerate(PICTURES):
        image.save(tmp_path / f"{index}.png")
    return lambda *records: write_lines(tmp_path / "q.jsonl", records)


def shown(result):
    """The number of the picture that each usable question is about."""
    pixels = [image.tobytes() for image in PICTURES]
    each = (images_of(scene.image()) for _, scene in usable(result))
    found = [tuple(pixels.index(image.tobytes()) for image in images) for images in each]
    return [own if len(own) > 1 else own[0] for own in found]


@pytest.mark.parametrize(
    ("record", "answer"),
    [
        ({"image_name": "0.png", "question": "Which?", "answer": 2}, "2"),
        ({"img_name": "0.png", "question": "Which?", "answer": 2.0}, "2"),
        (ASKED | {"answer": False}, "no"),
        (ASKED | {"answer": 0}, "0"),
        (ASKED | {"answers": ["red", "Blue", "blue"]}, "Blue"),
        (ASKED | {"answers": [{"answer": "red"}, {"answer": "tan"}, {"answer": "tan"}]}, "tan"),
        (ASKED | {"answer": "['red', \"it's tan\", \"it's tan\"]"}, "it's tan"),
        (ASKED | {"answer": "['red' 'tan'\n 'tan']"}, "tan"),
        (ASKED | {"answer": "[1, 2, 2, 4]"}, "[1, 2, 2, 4]"),
        ({"image": "0.png", "text": "Which?", "label": "no"}, "no"),
        (ASKED | {"label": "No"}, "no"),
        ({"imgname": "0.png", "query": "Which?", "label": ["14"]}, "14"),
        ({"image_id": 0, "question": "<image 1> Which?", "answer": "x"}, "x"),
    ],
)
def test_published_names_need_no_mapping(file, record, answer):
    result = screened(file(record), "answer")
    ((question, _),) = usable(result)
    assert (question.text, question.answer, question.label) == ("Which?", answer, "")
    assert shown(result) == [0]


def test_each_human_turn_is_a_question(file):
    said = ["<image>\nWhat?", "A cat.", "Where?\n<image>", "Left", "Why?"]
    turns = [{"from": ("human", "gpt")[n % 2], "value": text} for n, text in enumerate(said)]
    parts = [{"type": "image"}, {"type": "text", "text": "Who?"}]
    messages = [{"role": "user", "content": parts}, {"role": "assistant", "content": "Me"}]
    path = file(
        {"image": "0.png", "conversations": turns},
        {"conversations": turns},
        {"images": ["1.png"], "messages": messages},
        {"image": ["0.png", "1.png"], "conversations": turns},
    )
    result = screened(path, "answer")
    asked = [(q.sample, q.text, q.answer) for q, _ in usable(result)]
    assert asked[:3] == [(0, "What?", "A cat."), (1, "Where?", "Left"), (6, "Who?", "Me")]
    assert shown(result)[3:] == [(0, 1)] * 2
    assert reasons(result) == ["missing_field", *["no_image"] * 3, "missing_field"]
    assert result.skips[0].place == "line 1, turn 3"


def test_any_column_can_be_mapped(file):
    path = file({"Pic": "1.png", "image": "0.png", "Ask": "A cat?", "text": "no", "What": "cat"})
    columns = {"image": "pic", "question": "Ask", "label": "what", "answer": "text"}
    result = screened(path, "label", columns=columns)
    assert [(q.text, q.label, q.answer) for q, _ in usable(result)] == [("A cat?", "cat", "no")]
    assert shown(result) == [1]
    with pytest.raises(InputError, match="no field 'pic'"):
        read(path, columns={"pic": "image"})
    with pytest.raises(InputError, match=r"column 'wat'.*It has pic"):
        read(path, columns={"label": "wat"})


@pytest.mark.parametrize(
    "choices",
    [
        {"choices": PETS},
        {"options": str(PETS)},
        {"choices": str(np.array(PETS))},
        {"choices": "cat | dog | E. coli"},
        {"choices": ["(A) cat", "(B) dog", "(C) E. coli"]},
        {"options": dict(zip("ABC", PETS, strict=True))},
        {"options": str(dict(zip("ABC", PETS, strict=True)))},
        {"A": "cat", "B": "dog", "C": "E. coli", "D": None, "x": 4},
        {"Choice A": " A:cat", "Choice B": " B: dog", "Choice C": " C:E. coli"},
        {"option1": "cat", "option2": "dog", "option3": "E. coli"},
    ],
)
def test_the_right_choice_however_it_is_named(file, choices):
    answers = ["B", "b", "(B)", "B. dog", 1, "1", 1.0, "Dog.", "E. coli", 0, "D", 7, "cow"]
    questions = read(file(*(ASKED | choices | {"answer": answer} for answer in answers)))
    assert {question.choices for question in questions} == {tuple(PETS)}
    assert "".join(question.answer for question in questions) == "BBBBBBBBCA"
    assert [q.fault.reason for q in questions[10:]] == ["answer_not_in_choices"] * 3


def test_a_number_is_an_index_or_a_text_as_the_rest_of_the_file_says(file):
    counted = ASKED | {"choices": ["2", "1", "0"], "answer": "2"}
    assert read(file(counted))[0].fault.reason == "answer_ambiguous"
    assert read(file(counted, ASKED | {"choices": PETS, "answer": "dog"}))[0].answer == "A"
    assert read(file(counted, ASKED | {"choices": PETS, "answer": "0"}))[0].answer == "C"
    assert "--column answer_from_0=" in read(file(counted | {"answer": 2}))[0].fault.detail
    assert read(file(counted), columns={"answer_from_0": "answer"})[0].answer == "C"


def test_a_blank_choice_keeps_the_answer_on_its_text(file):
    record = ASKED | {"A": "", "B": "cat", "C": "dog", "D": "nan", "hint": "nan", "answer": "C"}
    (question,) = read(file(record))
    assert (question.choices, question.answer, question.hint) == (("cat", "dog"), "B", "")


def test_columns_that_only_look_like_choices(file):
    (question,) = read(file(ASKED | {"label": "which", "a": 0.3, "b": 0.4, "answer": "no"}))
    assert (question.choices, question.answer, question.fault) == ((), "no", None)


@pytest.mark.parametrize("numbers", [[1], [1, 2, 2], [1, 3, 2, 3]])
def test_numbers_without_a_zero_need_to_be_told_where_they_start(file, numbers):
    path = file(*(ASKED | {"choices": PETS, "answer": n} for n in numbers))
    with pytest.raises(InputError, match=r"counted from 1\. Add --column answer_from_1=answer"):
        read(path)
    told = read(path, columns={"answer_from_1": "answer"})
    assert [question.answer for question in told] == [" ABC"[n] for n in numbers]
    assert read(path, columns={"answer_from_0": "answer"})[0].answer == "B"


def test_base64_cells_and_references_to_other_rows(tmp_path):
    first, second, third = map(as_base64, PICTURES)
    cells = {
        10: "12",
        11: f"data:image/png;base64,{first}",
        12: second.rstrip("="),
        13: base64.encodebytes(encoded(PICTURES[2])).decode(),
        14: "10.0",
        15: str([first]),
        16: str([first, third]),
        17: first[:200] + "!?" + first[200:],
        18: first[:400],
        19: "99",
        20: "20",
        21: "not an image at all " * 9,
    }
    table = pd.DataFrame({"index": list(cells), "image": list(cells.values())})
    table = table.assign(
        question="Which, if any,\nof these?", hint="Look.", A="a", B="b", answer="B"
    )
    table.to_csv(tmp_path / "q.tsv", sep="\t", index=False)
    result = screened(tmp_path / "q.tsv", "answer")
    assert shown(result) == [1, 0, 1, 2, 1, 0, (0, 2)]
    assert {(q.hint, q.answer) for q, _ in usable(result)} == {("Look.", "B")}
    unreadable, missing = "image_unreadable", "image_missing"
    assert reasons(result) == [*[unreadable] * 2, *[missing] * 2, unreadable]
    assert max(len(skip.detail) for skip in result.skips) < 200


def shard(path, numbers, **columns):
    cells = [{"bytes": encoded(PICTURES[n]), "path": "same.png"} for n in numbers]
    table = pa.table({"image": cells, "question": ["Which?"] * len(cells), **columns})
    names = {"answer": {"names": ["B", "A"], "_type": "ClassLabel"}}
    described = {"huggingface": json.dumps({"info": {"features": names}})}
    path.parent.mkdir(exist_ok=True)
    pq.write_table(table.replace_schema_metadata(described), path)


def test_parquet_shards_of_one_split(tmp_path):
    folder = tmp_path / "data"
    shard(folder / "test-00000-of-00002.parquet", [2, 0], answer=[0, -1], options=[PETS] * 2)
    shard(folder / "test-00001-of-00002.parquet", [1], answer=[1], options=[PETS])
    result = screened(tmp_path, "answer")
    assert shown(result) == [2, 1]
    assert [question.answer for question, _ in usable(result)] == ["B", "A"]
    assert result.skips[0].place == "test-00000-of-00002.parquet, row 2"
    shard(folder / "train-00000-of-00003.parquet", [0])
    shard(folder / "train-00001-of-00003.parquet", [0])
    with pytest.raises(InputError, match=r"test\*\.parquet"):
        read(tmp_path)
    assert len(read(folder / "test*.parquet")) == 3
    with pytest.raises(InputError, match="2 of its 3 shards"):
        read(folder / "train*.parquet")


def test_a_row_with_several_image_columns_shows_those_that_it_has(tmp_path):
    cell = {"bytes": encoded(PICTURES[0]), "path": None}
    rows = {"image_1": [cell, cell], "image_2": [None, cell], "question": ["<image 1> Which?"] * 2}
    pq.write_table(pa.table(rows), tmp_path / "q.parquet")
    result = screened(tmp_path / "q.parquet")
    assert (shown(result), reasons(result)) == ([0, (0, 0)], [])


def as_dataset(records):
    return pytest.importorskip("datasets").Dataset.from_list(records)


@pytest.mark.parametrize("container", [list, iter, pd.DataFrame, as_dataset])
def test_records_and_images_from_python(container):
    records = [
        {"image": image, "question": "A cat?", "label": "cat", "bbox": np.array([1, 2, 3, 4])}
        | {"answer": answer}
        for image, answer in zip(PICTURES[::-1], ["no", None, "yes"], strict=True)
    ]
    result = screened(container(records), "label", "boxes")
    assert shown(result) == [2, 1, 0]
    assert [question.answer for question, _ in usable(result)] == ["no", "yes", "yes"]
    assert usable(result)[0][0].boxes.within((40, 30)) == [(1, 2, 4, 6)]
    travelled = pickle.loads(pickle.dumps(result.scenes[0]))
    assert travelled.image().tobytes() == PICTURES[2].tobytes()


def test_python_images_of_any_kind_show_what_their_files_would(file, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    PICTURES[1].transpose(Image.Transpose.ROTATE_90).save(tmp_path / "turned.png", exif=exif)
    with Image.open(tmp_path / "turned.png") as turned:
        given = [tmp_path / "0.png", turned, np.asarray(PICTURES[2]), encoded(PICTURES[0])]
        records = [ASKED | {"image": image} for image in [*given, PICTURES[1].convert("CMYK"), 1j]]
        result = screened([*records, "text"])
    assert shown(result) == [0, 1, 2, 0, 1]
    assert reasons(result) == ["missing_field", "broken_line"]


@pytest.mark.parametrize(("source", "message"), [(7, "not int"), ({"train": []}, "one split")])
def test_other_objects_are_refused(source, message):
    with pytest.raises(InputError, match=message):
        read(source)


def test_embedded_images_obey_the_limit_on_size(monkeypatch):
    for module in (images, embedded):
        monkeypatch.setattr(module, "MOST_PIXELS", 100)
    records = [ASKED | {"image": image} for image in (PICTURES[0], as_base64(PICTURES[0]))]
    assert reasons(screened(records)) == ["image_too_large"] * 2


@pytest.mark.parametrize("suffix", ["tsv", "jsonl", "parquet"])
def test_embedded_images_are_not_kept_in_memory(tmp_path, suffix):
    rng = np.random.default_rng(0)
    cells = ["/9j/" + base64.b64encode(rng.bytes(12_000)).decode() for _ in range(500)]
    table, path = pd.DataFrame({"image": cells, "question": "Which?"}), tmp_path / f"q.{suffix}"
    if suffix == "parquet":
        table.to_parquet(path, write_batch_size=50)
    elif suffix == "tsv":
        table.to_csv(path, sep="\t")
    else:
        table.to_json(path, orient="records", lines=True)
    tracemalloc.start()
    questions = read(path)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert questions[-1].images[0].read_bytes() == base64.b64decode(cells[-1])
    assert peak < sum(map(len, cells)) / 2


@pytest.mark.parametrize(
    ("need", "remedy"),
    [("label", "--column label="), ("boxes", "--column bbox="), ("answer", "--column answer=")],
)
def test_a_column_that_a_probe_needs_is_asked_for(file, need, remedy):
    with pytest.raises(InputError, match=remedy):
        screened(file(ASKED), need)


def test_words_still_run_beside_regions_that_have_no_boxes(file):
    path = file(ASKED | {"label": "which"})
    needs = {"words": {"label"}, "regions": {"boxes"}}
    result = screen(path, read(path), None, needs=needs, by=None, previews=0)
    assert (result.scenes[0].samples[0].probes, reasons(result)) == (("words",), ["no_box"])


def test_donor_groups_and_repeated_records(file):
    records = [ASKED | {"organ": "HEAD"}, ASKED | {"organ": "head"}, ASKED | {"image": "1.png"}]
    result = screened(file(*records), donors_by="Organ")
    groups = [sample.donor_group for scene in result.scenes for sample in scene.samples]
    assert groups == ["head", "head", "(none)"]
    assert ["repeated" in warning and "line 2" in warning for warning in result.warnings] == [True]


@pytest.mark.parametrize(
    "change",
    [{"choices": PETS[::-1]}, {"hint": "b"}, {"answer": 0}, {"organ": "b"}, {"polygon": [1] * 6}],
)
def test_the_digest_sees_every_field(file, change):
    record = ASKED | {"choices": PETS, "hint": "a", "answer": "B", "organ": "a", "note": "a"}
    before = questions_digest(read(file(record)), "organ")
    assert questions_digest(read(file(record | {"note": "b"})), "organ") == before
    assert questions_digest(read(file(record | change)), "organ") != before


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", {"images": [], "annotations": [{"caption": "A cat."}]}, "^[^(]*captions file"),
        ("a.json", {"images": [], "categories": []}, "without annotations"),
        ("a.json", [{"image_id": 1, "category_id": 1, "bbox": [1] * 4, "score": 1}], "results"),
        ("a.json", {"annotations": [{"question_id": 1, "image_id": 1, "answers": [1]}]}, "VQA's"),
        ("a.json", {"imagePath": "a", "shapes": [{"points": [1], "shape_type": "a"}]}, "LabelMe"),
        ("a.json", [{"data": {"image": "a.png"}, "annotations": [{}]}], "Label Studio"),
        ("a.json", {"a1": {"filename": "a.png", "regions": [{}]}}, "VGG"),
        ("a.json", {"train": [ASKED], "test": [ASKED]}, "several lists"),
        ("a.json", [{"image": "a.png", "caption": "A cat."}], "--column FIELD=NAME"),
        ("a.xml", "<annotation/>", "name the folder"),
        ("a.xlsx", "PK\x03\x04", "Excel"),
        ("a.parquet", "version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        ("a.parquet", "PAR1\x15", "not a whole Parquet"),
        ("a.yaml", "epochs: 3", "not YOLO's"),
    ],
)
def test_what_is_not_read_is_named(tmp_path, name, content, message):
    (tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content))
    with pytest.raises(InputError, match=message):
        read(tmp_path / name)


RATED = [{"answer": answer, "confidence": None} for answer in ("red", "tan", "tan")]


@pytest.mark.parametrize(
    ("written", "answer"),
    [
        (str(RATED), "tan"),
        (str(np.array(RATED)), "tan"),
        ({"answer": ["red", "tan", "tan"], "answer_id": [1, 2, 3]}, "tan"),
        ({"text": "tan"}, "tan"),
        ("[np.str_('red'), np.str_('tan'), np.str_('tan')]", "tan"),
        ("[np.str_('tan (dark)')]", "tan (dark)"),
        (str({"answer": np.array(["red", "tan", "tan"], object)}), "tan"),
        (str({"answer": np.array(["a, dtype=b"])}), "a, dtype=b"),
        ("{1, 2}", "{1, 2}"),
        ("[a, b]", "[a, b]"),
        ("[1 - 2]", "[1 - 2]"),
        ("[]", ""),
        ("nan", ""),
        ("?", ""),
    ],
)
def test_answers_as_tables_store_them(file, written, answer):
    assert read(file(ASKED | {"answers": written}))[0].answer == answer


@pytest.mark.parametrize(
    ("choices", "answer"),
    [
        ({"choices": {"text": PETS, "label": ["A", "B", "C"]}}, "B"),
        ({"choices": {"text": PETS, "label": ["1", "2", "3"]}}, "2"),
        ({"choices": [{"key": k, "value": v} for k, v in zip("ABC", PETS, strict=True)]}, "B"),
        ({"choices": [{"text": text} for text in PETS]}, "dog"),
        ({"choices": dict(enumerate(PETS, 1))}, 2),
        ({"choices": str(dict(enumerate(PETS, 1)))}, "2"),
        ({"options": "(a) cat (b) dog (c) E. coli"}, "(b)"),
        ({"optionA": "cat", "optionB": "dog", "optionC": "E. coli"}, "B"),
        ({"answer_choices": PETS}, ["B", "A", "B"]),
    ],
)
def test_choices_with_keys_of_their_own(file, choices, answer):
    (question,) = read(file(ASKED | choices | {"answer": answer}))
    assert (question.choices, question.answer) == (tuple(PETS), "B")


@pytest.mark.parametrize(
    ("choices", "answer", "reason"),
    [
        (PETS, ["A", "C"], "answer_not_in_choices"),
        ({"1": "2", "2": "4"}, "2", "answer_ambiguous"),
        ([{"path": "0.png"}, {"path": "1.png"}], 0, "choices_malformed"),
    ],
)
def test_choices_that_do_not_give_one_right_text(file, choices, answer, reason):
    assert read(file(ASKED | {"choices": choices, "answer": answer}))[0].fault.reason == reason


def test_letters_without_their_choices_are_a_warning(file):
    record = ASKED | {"candidates": PETS, "answer": "B", "options": "nan"}
    assert "--column choices=" in screened(file(record), "answer").warnings[0]
    assert not screened(file(record | {"question": "Which? A: cat, B: dog"}), "answer").warnings


@pytest.mark.parametrize(
    ("text", "labels"), [("How many?", [2, 1]), ("What colour is it?", ["red", "tan"])]
)
def test_a_label_that_is_not_in_the_question_must_be_settled(file, text, labels):
    path = file(*(ASKED | {"question": text, "label": label} for label in labels))
    with pytest.raises(InputError, match="--column answer=label or --column label=label"):
        read(path)
    result = screened(path, "answer", columns={"answer": "label"})
    assert [(q.label, q.answer) for q, _ in usable(result)] == [("", str(a)) for a in labels]
    assert read(path, columns={"label": "label"})[0].label == str(labels[0])
    boxed = ASKED | {"question": text, "label": labels[0], "bbox": [1, 2, 3, 4]}
    assert [(q.label, q.answer) for q in read(file(boxed))] == [(str(labels[0]), "")]


def test_popes_label_stays_the_answer_beside_objects_and_boxes(file):
    there = ASKED | {"label": "yes", "object": "cat", "bbox": [1, 2, 3, 4]}
    path = file(there, ASKED | {"label": "no", "object": "dog"})
    assert [question.answer for question in read(path)] == ["yes", "no"]
    mapped = read(path, columns={"label": "object"})
    assert [(q.label, q.answer) for q in mapped] == [("cat", "yes"), ("dog", "no")]


def test_scienceqas_images_lie_in_a_folder_for_each_key(tmp_path):
    for key, image in (("7", PICTURES[2]), ("9", PICTURES[1])):
        (tmp_path / "test" / key).mkdir(parents=True)
        image.save(tmp_path / "test" / key / "image.png")
    problem = {"question": "Which?", "choices": PETS, "answer": 0, "image": "image.png"}
    problems = {"1": problem | {"image": None}, "7": problem, "8": problem, "9": problem}
    (tmp_path / "problems.json").write_text(json.dumps(problems, indent=1))
    result = screened(tmp_path / "problems.json", "answer")
    assert (shown(result), reasons(result)) == ([2, 1], ["no_image", "image_missing"])


def test_the_name_that_says_most_finds_the_image(file, tmp_path):
    (tmp_path / "ct").mkdir()
    PICTURES[2].save(tmp_path / "ct" / "0.png")
    both = {"image_name": "0.png", "image_path": "ct/0.png", "question": "Which?"}
    assert shown(screened(file(both, ASKED | {"image": "1.0"}))) == [2, 1]


def test_an_index_that_two_rows_have_names_no_image(file):
    cells = [(1, as_base64(PICTURES[0])), (1, as_base64(PICTURES[1])), (2, "1")]
    result = screened(file(*(ASKED | {"index": index, "image": cell} for index, cell in cells)))
    assert (shown(result), reasons(result)) == ([0, 1], ["image_ambiguous"])


def test_images_numbered_from_zero_are_several(file):
    record = {"image_0": "0.png", "image_1": "1.png", "question": "Which?"}
    assert shown(screened(file(record))) == [(0, 1)]


def test_a_hugging_face_table_saved_as_csv(tmp_path):
    turns = {"from": ["human", "gpt"], "value": ["<image>\nWho?", "Me"]}
    row = {"image": {"bytes": encoded(PICTURES[1]), "path": None}, "conversations": turns}
    pd.DataFrame([row]).to_csv(tmp_path / "q.csv")
    result = screened(tmp_path / "q.csv", "answer")
    assert (shown(result), [(q.text, q.answer) for q, _ in usable(result)]) == (
        [1],
        [("Who?", "Me")],
    )


def test_one_split_of_several_subsets_by_a_pattern(tmp_path):
    shard(tmp_path / "Art" / "validation-00000-of-00001.parquet", [2])
    shard(tmp_path / "Math" / "validation-00000-of-00001.parquet", [0])
    with pytest.raises(InputError, match=r"\*/validation\*\.parquet' for all"):
        read(tmp_path)
    shard(tmp_path / "Math" / "test-00000-of-00001.parquet", [1])
    result = screened(tmp_path / "*" / "validation*.parquet")
    assert shown(result) == [2, 0]
    assert usable(result)[1][0].place.startswith("Math/")
    with pytest.raises(InputError, match="must not be mixed"):
        read(tmp_path / "*" / "*.parquet")


def test_a_streamed_dataset_keeps_its_class_names():
    names = pytest.importorskip("datasets").ClassLabel(names=["yes", "no"])
    data = as_dataset([ASKED | {"answer": 0}, ASKED | {"answer": 1}]).cast_column("answer", names)
    assert [question.answer for question in read(data.to_iterable_dataset())] == ["yes", "no"]


def test_arrays_of_any_type_and_order_of_axes():
    values = np.array(PICTURES[1])
    first = values.transpose(2, 0, 1)
    given = [
        values / 255,
        values.astype("f4"),
        values.astype(int),
        first,
        torch.tensor(first / 255),
    ]
    given += [io.BytesIO(encoded(PICTURES[1])), values / 128 - 1]
    result = screened([ASKED | {"image": image} for image in given])
    assert shown(result) == [1] * 6
    assert "from 0 to 255" in result.skips[0].detail


def test_rows_of_a_dataframe_and_a_mark_between_lines():
    table = pd.DataFrame([ASKED | {"question": "Look.\n<image>\nWhich?"}])
    assert read([row for _, row in table.iterrows()])[0].text == "Look.\nWhich?"


def test_a_column_may_say_that_it_holds_indices(file):
    counted = ASKED | {"choices": [3, 2, 1]}
    assert read(file(counted | {"answer_idx": "2"}, counted | {"answer_idx": 0}))[0].answer == "C"


def test_a_labelled_record_still_runs_if_its_options_are_no_choices(file):
    plain = screened(file(ASKED | {"label": "which"}), "label")
    result = screened(file(ASKED | {"label": "which", "options": "yes/no"}), "label")
    assert (result.images_digest, result.skips) == (plain.images_digest, [])
    assert "shown none" in result.warnings[0]


def test_questions_in_a_file_that_resembles_cocos(file, tmp_path):
    def result(content):
        (tmp_path / "q.json").write_text(json.dumps(content))
        return screened(tmp_path / "q.json")

    asked = {"image_id": 1, "question": "Which?", "category_id": 1, "bbox": [1, 2, 3, 4]}
    content = {"images": [{"id": 1, "file_name": "2.png"}], "annotations": [asked]}
    assert shown(result(content)) == [2]
    assert "templates" in result(content | {"categories": [{"id": 1, "name": "cat"}]}).warnings[0]
    assert read(tmp_path / "q.json", layout="plain")[0].text == "Which?"
    gqa = {w: ASKED | {"answer": w[1:], "annotations": {}} for w in ("1images", "2categories")}
    assert shown(result(gqa)) == [0, 0]
