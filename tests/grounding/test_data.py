import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pydicom.dataset import Dataset

from counterprobe import InputError
from counterprobe.grounding.data import images
from counterprobe.grounding.data.boxes import Boxes
from counterprobe.grounding.data.image_files import ImageFolder
from counterprobe.grounding.data.images import load_image, read_header
from counterprobe.grounding.data.placement import require_plausible_convention
from counterprobe.grounding.data.unusable import Unusable
from tests.grounding.reading import read
from tests.grounding.scenes import picture, write_lines

ASKED = {"image": "a.png", "question": "Is there a cat?", "label": "cat"}
LEVELS = np.linspace(0, 255, 24).astype(np.uint8).reshape(4, 6)


def edges(path, boxes=None):
    return [q.boxes.within((100, 100)) for q in read(path, boxes=boxes)]


@pytest.mark.parametrize(
    "fields",
    [
        {"bbox": [10, 20.5, 30, 40]},
        {"original_bboxes": [[10, 20.5, 30, 40]]},
        {"bbox": [], "Original BBoxes": [["10", "20.5", "30", "40"]]},
        {"bbox": "[10, 20.5, 30, 40]"},
        {"bbox": "[[10,20.5,30,40]]"},
        {"bbox": "(10, 20.5, 30, 40)"},
        {"bbox": "[10.  20.5 30.  40. ]"},
        {"bbox": "10 20.5 30 40"},
        {"bbox": "10;20,5;30;40"},
        {"bbox": {"x": 10, "y": 20.5, "width": 30, "height": 40}},
        {"X": "10", "Y": "20,5", "W": "30", "H": "40"},
        {"xmin": 10, "ymin": 20.5, "xmax": 40, "ymax": 60.5},
    ],
)
def test_a_box_however_it_is_typed(tmp_path, fields):
    assert edges(write_lines(tmp_path / "q.jsonl", [ASKED | fields])) == [[(10, 20.5, 40, 60.5)]]


@pytest.mark.parametrize("text", ["[[1,2,3,4],[5,6,7,8]]", "1,2,3,4; 5,6,7,8", "1 2 3 4|5 6 7 8"])
def test_several_boxes_as_text(text):
    assert Boxes(text, "xyxy").within((9, 9)) == [(1, 2, 3, 4), (5, 6, 7, 8)]


@pytest.mark.parametrize(
    ("written", "reason"),
    [
        (None, "no_box"),
        ([1, 2, 3], "box_malformed"),
        ([1, 2, 3, 4, 5], "box_malformed"),
        ([1, 2, float("nan"), 4], "box_malformed"),
        ("top left", "box_malformed"),
        (["1,200", 2, 3, 4], "box_malformed"),
        (["10,5", "1.200", "30", "40"], "box_malformed"),
        (7, "box_malformed"),
        ([5, 5, 0, 9], "box_empty"),
        ([100, 5, 1, 9], "box_outside"),
        ([[1, 1, 9, 9], [60, 5, 80, 9]], "box_outside"),
    ],
)
def test_bad_boxes_have_a_reason(written, reason):
    assert Boxes(written).fault((100, 100)).reason == reason


def test_a_slight_overhang_is_clipped():
    assert Boxes([-1, 90, 20, 11.5]).within((100, 100)) == [(0, 90, 19, 100)]


@pytest.mark.parametrize(
    ("written", "convention", "message"),
    [
        ([[60, 60, 90, 90]] * 6, "xywh", "--boxes xyxy"),
        ([[60, 60, 20, 20]] * 6, "xyxy", "--boxes xywh"),
        ([[60, 60, 90, 90]] * 3 + [[5, 5, 30, 30]] * 20, "xywh", "--boxes xyxy"),
        ([[60, 60, 90, 90]] * 40 + [[5, 5, 30, 30]] * 99 + [[0] * 4], "xywh", "--boxes xyxy"),
        ([[0.1, 0.2, 0.5, 0.5]] * 3, "xywh", "fractions"),
    ],
)
def test_misread_boxes_stop_the_run(written, convention, message):
    with pytest.raises(InputError, match=message):
        require_plausible_convention("q", [(Boxes(box, convention), (100, 100)) for box in written])


def test_a_few_bad_boxes_among_good_ones_do_not_stop_the_run():
    written = [[60, 60, 20, 20]] * 20 + [[500, 500, 9, 9]] * 3 + [[60, 60, 90, 90]]
    assert require_plausible_convention("q", [(Boxes(box), (100, 100)) for box in written]) is None


def test_four_boxes_set_apart_by_semicolons():
    assert len(Boxes("; ".join(["1,2,3,4"] * 4)).within((9, 9))) == 4


def test_a_stack_of_pages_is_not_taken_for_its_first(tmp_path):
    picture((9, 9)).save(tmp_path / "a.tif", save_all=True, append_images=[picture((9, 9), 1)])
    with pytest.raises(Unusable, match="several frames"):
        read_header(tmp_path / "a.tif")


def test_vgmed_rows_each_follow_their_own_convention(tmp_path):
    rows = [
        ASKED | {"original_bboxes": [[10, 20, 39, 59]], "gt_tokens": [1]},
        ASKED | {"image": "Slake1.0/imgs/xmlab1/source.jpg", "bbox": [10, 20, 30, 40]},
    ]
    assert edges(write_lines(tmp_path / "VGMED_attribute.jsonl", rows)) == [[(10, 20, 40, 60)]] * 2
    older = write_lines(tmp_path / "VGMED_attribute_questions.jsonl", rows[1:])
    coco = write_lines(tmp_path / "COCO_attribute.jsonl", rows[:1])
    assert (edges(older), edges(coco)) == ([[(10, 20, 40, 60)]], [[(10, 20, 49, 79)]])


@pytest.mark.parametrize(
    ("name", "stored"),
    [
        ("scans\\A.PNG", "scans/a.png"),
        ("xmlab462", "xmlab462/source.jpg"),
        ("42", "COCO_val2014_000000000042.jpg"),
        ("a", "JPEGImages/a.JPG"),
        ("cafe\u0301.png", "café.png"),
    ],
)
def test_image_names_as_they_are_written(tmp_path, name, stored):
    (tmp_path / stored).parent.mkdir(exist_ok=True)
    (tmp_path / stored).touch()
    assert ImageFolder(tmp_path).search(name).path.samefile(tmp_path / stored)


def test_coco_gives_one_question_per_image_and_class_without_crowds(tmp_path):
    def box(image, category, crowd=0):
        return {"image_id": image, "category_id": category, "bbox": [1, 2, 3, 4], "iscrowd": crowd}

    content = {
        "images": [{"id": 1, "file_name": "a.png"}, {"id": 2, "file_name": "b.png"}],
        "categories": [{"id": i, "name": n} for i, n in enumerate(["Apple", "skis", "person"])],
        "annotations": [box(1, 0), box(1, 0), box(1, 0, 1), box(1, 2, 1), box(2, 1), box(9, 1)],
    }
    (tmp_path / "instances.json").write_text(json.dumps(content), encoding="utf-8-sig")
    first, absent, second, _, stray = read(tmp_path / "instances.json")
    assert first.text == "Is there an apple in the image?"
    assert (absent.text, absent.answer) == ("Are there skis in the image?", "no")
    assert first.boxes.within((9, 9)) == [(1, 2, 4, 6)] * 2
    assert (second.image, second.text) == ("b.png", "Can you see skis in the image?")
    assert (stray.place, stray.fault.reason) == ("annotation 6", "broken_line")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_voc_corners_count_from_one_and_a_broken_file_is_listed(tmp_path, encoding):
    corners = "<xmin>11</xmin><ymin> 21.0 </ymin><XMAX>40</XMAX><ymax>60</ymax>"
    size = "<size><width>100</width><height>100</height></size>"
    text = f"<annotation>{size}\r\n<object><name>RBC</name><bndbox>{corners}</bndbox></object>"
    (tmp_path / "Annotations").mkdir()
    (tmp_path / "Annotations" / "a.XML").write_text(f"{text}</annotation>", encoding=encoding)
    (tmp_path / "Annotations" / "b.xml").write_text(text)
    good, broken = read(tmp_path)
    assert good.text == "Is there an RBC in the image?"
    assert good.boxes.within((100, 100)) == [(10, 20, 40, 60)]
    assert good.boxes.fault((50, 50)).reason == "size_mismatch"
    assert broken.fault.reason == "broken_line"


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("grey.png", lambda grey: grey),
        ("16.png", lambda _: Image.fromarray(LEVELS.astype(np.uint16) * 257)),
        ("12.tif", lambda _: Image.fromarray(LEVELS.astype(np.uint16) * 16)),
        ("ct.png", lambda _: Image.fromarray(LEVELS.astype(np.uint16) * 8 + 31744)),
        ("float.tif", lambda _: Image.fromarray(LEVELS.astype(np.float32) / 255)),
        ("palette.png", lambda grey: grey.convert("P")),
        ("cmyk.tif", lambda grey: grey.convert("CMYK")),
        (
            "alpha.png",
            lambda g: Image.merge("LA", [g.point(lambda _: 0), g.point(lambda v: 255 - v)]),
        ),
    ],
)
def test_image_kinds_show_the_same_picture(tmp_path, name, make):
    make(Image.fromarray(LEVELS)).save(tmp_path / name)
    image = load_image(tmp_path / name)
    assert image.mode == "RGB"
    np.testing.assert_allclose(np.asarray(image)[..., 1], LEVELS, atol=1)


@pytest.mark.parametrize("suffix", ["png", "jpg", "tif", "webp"])
def test_a_rotated_photograph_is_upright(tmp_path, suffix):
    upright, exif = picture((96, 64)).convert("L"), Image.Exif()
    exif[0x0112] = 6
    path = tmp_path / f"a.{suffix}"
    upright.transpose(Image.Transpose.ROTATE_90).save(path, exif=exif)
    assert read_header(path).size == (96, 64)
    assert np.abs(np.asarray(load_image(path))[..., 0] * 1.0 - np.asarray(upright)).mean() < 3


@pytest.mark.parametrize(
    ("stored", "kind", "tags"),
    [
        (LEVELS.astype(np.uint16) * 8, "MONOCHROME2", {}),
        (4000 - LEVELS.astype(np.uint16) * 8, "MONOCHROME1", {}),
        (
            np.where(LEVELS == 255, 3000, LEVELS.astype(np.uint16) + 1000).astype(np.uint16),
            "MONOCHROME2",
            {"RescaleSlope": 1, "RescaleIntercept": -1000, "WindowCenter": 128, "WindowWidth": 256},
        ),
    ],
)
def test_dicom_is_windowed_and_inverted_as_a_viewer_would(tmp_path, stored, kind, tags):
    data = Dataset()
    data.SOPClassUID = "1.2.840.10008.5.1.4.1.1.7"
    data.set_pixel_data(stored, kind, 12)
    data.update(tags)
    data.save_as(tmp_path / "scan", enforce_file_format=True)
    assert read_header(tmp_path / "scan").size == (6, 4)
    np.testing.assert_allclose(np.asarray(load_image(tmp_path / "scan"))[..., 0], LEVELS, atol=1)


def test_an_image_past_the_limit_is_refused_from_its_header(tmp_path, monkeypatch):
    monkeypatch.setattr(images, "MOST_PIXELS", 100)
    picture((20, 20)).save(tmp_path / "a.png")
    with pytest.raises(Unusable, match="image_too_large"):
        read_header(tmp_path / "a.png")


corners = st.tuples(*[st.integers(1, 40)] * 2, *[st.integers(41, 99)] * 2)
labelled_boxes = st.lists(st.tuples(st.sampled_from(["cat", "café", "猫"]), corners), min_size=1)
saved_as = st.fixed_dictionaries(
    {
        "encoding": st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
        "newline": st.sampled_from(["\n", "\r\n"]),
    }
)
cases = st.sampled_from([str, str.upper, str.title])


def boxes_by_label(path):
    questions = read(path)
    return sorted(
        (q.label, box) for q in questions if not q.absent for box in q.boxes.within((100, 100))
    )


@given(
    labelled_boxes,
    saved_as,
    cases,
    st.sampled_from([int, str]),
    st.sampled_from(["{}", "My boxes\n\n{}\n\n", "```json\n{}\n```\n"]),
)
def test_coco_however_it_is_saved(tmp_path_factory, objects, saving, case, typed, frame):
    def keyed(**fields):
        return {case(name): value for name, value in fields.items()}

    content = keyed(
        images=[keyed(id=1, file_name="a.png", width=typed(100), height=100)],
        categories=[keyed(id=name, name=name) for name in dict(objects)],
        annotations=[
            keyed(image_id=typed(1), category_id=name, bbox=[*map(typed, (x, y, r - x, b - y))])
            for name, (x, y, r, b) in objects
        ],
    )
    path = tmp_path_factory.getbasetemp() / "saved.json"
    path.write_text(frame.format(json.dumps(content, indent=1, ensure_ascii=False)), **saving)
    assert boxes_by_label(path) == sorted(objects)


@given(labelled_boxes, saved_as, cases, st.sampled_from(["{}", " {}.0 ", "\n{},0\n"]))
def test_voc_however_it_is_saved(tmp_path_factory, objects, saving, case, typed):
    def tag(name, *content):
        return f"<{case(name)}>{''.join(content)}</{case(name)}>\n\n"

    def box(x, y, r, b):
        edges = {"xmin": x + 1, "ymin": y + 1, "xmax": r, "ymax": b}
        return tag("bndbox", *(tag(name, typed.format(edge)) for name, edge in edges.items()))

    folder = tmp_path_factory.getbasetemp() / "saved-voc"
    folder.mkdir(exist_ok=True)
    items = (tag("object", tag("name", name), box(*edges)) for name, edges in objects)
    (folder / "a.xml").write_text(tag("annotation", *items), **saving)
    assert boxes_by_label(folder) == sorted(objects)
