"""Image files as their tools write them, the names that records give them, and their copies."""

import io

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageEnhance, ImageOps
from pydicom import dcmread
from pydicom.dataset import Dataset

from counterprobe.grounding.data.images import load_image, read_header
from counterprobe.grounding.data.unusable import Unusable
from tests.grounding.reading import encoded, reasons, screened, usable
from tests.grounding.scenes import picture

HOUNSFIELD = np.array([[-1000, 40, 100, 400]] * 2, np.int16)


def drawn(left=20, kind="rectangle", colour="red"):
    image = Image.new("RGB", (128, 128), "white")
    getattr(ImageDraw.Draw(image), kind)((left, 30, left + 16, 46), colour)
    return image


def about(folder, *names):
    return screened([{"image": name, "question": "What?"} for name in names], images=folder)


@pytest.mark.parametrize("image", [picture((120, 90)), drawn(), picture((50, 50)).convert("L")])
@pytest.mark.parametrize(
    "options", [{}, {"optimize": True}, {"progressive": True}, {"restart_marker_rows": 1}]
)
def test_a_jpeg_is_read_exactly_when_it_has_all_its_pixels(tmp_path, image, options):
    def load(content):
        (tmp_path / "a.jpg").write_bytes(content)
        return load_image(tmp_path / "a.jpg").tobytes()

    whole = encoded(image, "JPEG", **options)
    # Where the pixels' own bytes end in zeros, padding could as well stand for missing ones.
    padded = whole[:-2] + bytes(300 if whole[-3] else 0)
    for content in (whole[:-2], whole[:-1], padded, whole + b"\xff\xd8 trailer"):
        assert load(content) == load(whole)
    scan, restart = whole.rindex(b"\xff\xda"), max(whole.rfind(b"\xff\xd1"), 0)
    middle = (scan + len(whole)) // 2
    cuts = [whole[:end] for end in (scan, restart, middle) if end]
    filled = [whole[:middle] + b"\xff\xd9", whole[:middle].ljust(99_999, b"\0")]
    for content in cuts + (filled if "progressive" not in options else []):
        with pytest.raises(Unusable, match="image_unreadable"):
            load(content)


def test_a_png_filled_up_with_zeros_is_cut_short(tmp_path):
    whole = encoded(picture((90, 90)))
    (tmp_path / "a.png").write_bytes(whole[: len(whole) // 2].ljust(99_999, b"\0"))
    (tmp_path / "b.png").write_bytes(whole[:-12] + bytes(99))
    result = about(tmp_path, "a.png", "b.png")
    assert [(skip.sample, skip.reason) for skip in result.skips] == [(0, "image_unreadable")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (b"<!DOCTYPE html><html>", "web page"),
        (b"\0\0\0\x18ftypheic", "HEIC"),
        (bytes(344) + b"n+1\0", "one slice"),
    ],
)
def test_a_file_that_is_no_image_is_named(tmp_path, content, message):
    (tmp_path / "a.jpg").write_bytes(content)
    assert message in about(tmp_path, "a.jpg").skips[0].detail


def test_further_frames(tmp_path):
    first, small = picture((40, 40)), picture((10, 10))
    small.encoderinfo = {"tiffinfo": {254: 1}}
    first.save(tmp_path / "a.tif", save_all=True, append_images=[small])
    first.save(tmp_path / "a.gif", save_all=True, append_images=[picture((40, 40), 1)])
    assert read_header(tmp_path / "a.tif").size == (40, 40)
    assert "animation" in about(tmp_path, "a.gif").warnings[0]


def dataset(**tags):
    item = Dataset()
    item.update(tags)
    return item


def scan(path, stored=HOUNSFIELD, kind="MONOCHROME2", **tags):
    data = dataset(SOPClassUID="1.2.840.10008.5.1.4.1.1.7")
    data.set_pixel_data(stored, kind, 8 * stored.itemsize)
    data.update(tags)
    data.save_as(path, enforce_file_format=True)
    return path


WIDE = {"WindowCenter": 400, "WindowWidth": 1800}
GROUPS = dataset(
    FrameVOILUTSequence=[dataset(**WIDE)],
    PixelValueTransformationSequence=[dataset(RescaleSlope=1, RescaleIntercept=-1024)],
)
TABLE = Dataset()
TABLE.add_new("LUTDescriptor", "SS", [3, 39, 8])
TABLE.add_new("LUTData", "US", [10, 20, 30])
PACKED = Dataset()
PACKED.add_new("LUTDescriptor", "SS", [3, 39, 8])
PACKED.add_new("LUTData", "OW", bytes([10, 20, 30, 0]))


@pytest.mark.parametrize(
    ("tags", "greys"),
    [
        (WIDE, [0, 77, 85, 128]),
        ({"WindowCenter": [400, 0], "WindowWidth": [1800, 9]}, [0, 77, 85, 128]),
        (WIDE | {"kind": "MONOCHROME1", "PresentationLUTShape": "INVERSE"}, [255, 178, 170, 127]),
        (WIDE | {"PresentationLUTShape": "INVERSE"}, [255, 178, 170, 127]),
        (WIDE | {"VOILUTFunction": "SIGMOID"}, [11, 79, 87, 128]),
        (
            {"stored": HOUNSFIELD + 1024, "SharedFunctionalGroupsSequence": [GROUPS]},
            [0, 77, 85, 128],
        ),
        ({"VOILUTSequence": [TABLE]}, [10, 20, 30, 30]),
        ({"VOILUTSequence": [PACKED]}, [10, 20, 30, 30]),
        (WIDE | {"RescaleSlope": None, "RescaleIntercept": None}, [0, 77, 85, 128]),
        (WIDE | {"stored": HOUNSFIELD + 1024, "RescaleIntercept": -1024}, [0, 77, 85, 128]),
        (
            {"stored": np.array([[9, 40, 90, 99]] * 2, np.uint16), "BitsStored": 8, "HighBit": 7},
            [9, 40, 90, 99],
        ),
        ({"PixelPaddingValue": -1000}, [0, 0, 42, 255]),
        ({"stored": np.array([[9, 40, 90, 99]] * 2, np.uint8)}, [9, 40, 90, 99]),
    ],
)
def test_a_dicom_files_own_greys_are_not_stretched_again(tmp_path, tags, greys):
    image = load_image(scan(tmp_path / "a.dcm", **tags))
    assert np.asarray(image)[0, :, 0].tolist() == greys


@pytest.mark.parametrize("tags", [{}, {"WindowCenter": 0, "WindowWidth": 0}])
def test_a_dicom_without_a_window_spans_its_values(tmp_path, tags):
    image = load_image(scan(tmp_path / "a.dcm", **tags))
    assert np.asarray(image)[0, :, 0].tolist() == [0, 189, 200, 255]


def test_a_dicom_without_its_preamble(tmp_path):
    data = dcmread(scan(tmp_path / "a.dcm"))
    Dataset(dict(data.items())).save_as(tmp_path / "IM0001", implicit_vr=True)
    assert load_image(tmp_path / "IM0001") == load_image(tmp_path / "a.dcm")


@pytest.mark.parametrize(
    "syntax", ["JPEGLosslessProcess14_1", "JPEGLSLossless", "JPEG2000Lossless", "RLELossless"]
)
def test_compressed_dicom(tmp_path, syntax):
    gdcm = pytest.importorskip("gdcm")
    stored = np.asarray(picture((64, 64)))[..., 0].astype(np.uint16) * 9
    reader, change, writer = (
        gdcm.ImageReader(),
        gdcm.ImageChangeTransferSyntax(),
        gdcm.ImageWriter(),
    )
    reader.SetFileName(str(scan(tmp_path / "plain.dcm", stored)))
    assert reader.Read()
    change.SetTransferSyntax(gdcm.TransferSyntax(getattr(gdcm.TransferSyntax, syntax)))
    change.SetInput(reader.GetImage())
    assert change.Change()
    writer.SetFileName(str(tmp_path / "packed.dcm"))
    writer.SetFile(reader.GetFile())
    writer.SetImage(change.GetOutput())
    assert writer.Write()
    assert load_image(tmp_path / "packed.dcm") == load_image(tmp_path / "plain.dcm")


def save(folder, *names):
    for seed, name in enumerate(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        picture((20, 20), seed).save(folder / name)


@pytest.mark.parametrize(
    ("name", "stored"),
    [
        ("..\\..\\media\\upload\\3\\1a2b3c4d-a b.png", "images/1a2b3c4d-a b.png"),
        ("/data/upload/3/1a2b3c4d-a.png", "a.png"),
        ("/data/local-files/?d=set/a%20b.png", "a b.png"),
        ("s3://bucket/set/a.png?signed=1", "set/a.png"),
        ("C:\\Users\\me\\val\\a.png", "images/val/a.png"),
        ("a.png", "val2017/a.png"),
    ],
)
def test_a_labelling_tools_paths(tmp_path, name, stored):
    save(tmp_path, stored, "masks/a.png", "other/b.png")
    assert about(tmp_path, name).scenes[0].sources[0] == tmp_path / stored


def test_a_name_that_could_mean_another_image_is_not_guessed(tmp_path):
    save(tmp_path, "train/1.png", "test/1.png", "source.png", "2.png", "2.jpg")
    result = about(tmp_path, "1.png", "val/1.png", "x/source.png", "y/source.png", "2")
    assert reasons(result) == ["image_ambiguous", "image_missing", *["image_ambiguous"] * 2]
    assert "could mean two files" in result.warnings[0]


def test_vocs_filename_settles_between_two_kinds_of_file(tmp_path):
    save(tmp_path, "a.jpg", "a.png")
    text = "<annotation><filename>a.png</filename><object><name>cat</name></object></annotation>"
    (tmp_path / "a.xml").write_text(text)
    assert screened(tmp_path).scenes[0].sources[0].name == "a.png"


def clustered(*contents):
    result = screened([{"image": content, "question": "What?"} for content in contents])
    clusters = [scene.cluster for _, scene in usable(result)]
    return [clusters.index(cluster) for cluster in clusters], result


def copies_of(image):
    half = image.resize((image.width // 2, image.height // 2))
    return [encoded(image), encoded(image, "BMP"), encoded(image, "JPEG"), encoded(half, "WEBP")]


def test_copies_of_a_picture_are_one_cluster():
    originals = [picture((160, 120)), picture((160, 120), 1), drawn(), drawn(60)]
    clusters, result = clustered(*(copy for image in originals for copy in copies_of(image)))
    assert clusters == [0] * 4 + [4] * 4 + [8] * 4 + [12] * 4
    assert "16 count as 4" in result.warnings[0]


@pytest.mark.parametrize("kind", ["PNG", "JPEG"])
def test_similar_drawings_are_not_copies(kind):
    images = [drawn(), drawn(22), drawn(92), drawn(kind="ellipse"), drawn(colour="green")]
    images += [drawn(colour=(0, 0, 250)), drawn(colour=(0, 50, 0))]
    clusters, result = clustered(*(encoded(image, kind) for image in images))
    assert (clusters, result.warnings) == (list(range(7)), [])
    assert all(scene.cluster == scene.digest[:16] for scene in result.scenes)


def cropped(image):
    return image.crop((8, 2, image.width - 3, image.height - 5))


@pytest.mark.parametrize("kind", ["PNG", "JPEG"])
def test_retouched_copies_count_as_their_original(kind):
    changes = [
        Image.Image.copy,
        ImageOps.grayscale,
        ImageOps.mirror,
        lambda image: image.rotate(90, expand=True),
        lambda image: ImageEnhance.Brightness(image).enhance(1.25),
        cropped,
        lambda image: ImageEnhance.Contrast(ImageOps.flip(cropped(image))).enhance(0.7),
    ]
    copies = [change(picture((160, 120), seed)) for seed in range(3) for change in changes]
    clusters, result = clustered(*(encoded(image, kind) for image in copies))
    assert clusters == [0] * 7 + [7] * 7 + [14] * 7
    assert "21 count as 3" in result.warnings[0]


def chart(heights, title="Sales in 2020"):
    image = Image.new("RGB", (320, 240), "white")
    draw = ImageDraw.Draw(image)
    draw.line([(30, 10), (30, 220), (310, 220)], "black")
    draw.text((120, 2), title, "black")
    for place, height in enumerate(heights):
        draw.rectangle((45 + 52 * place, 220 - height, 80 + 52 * place, 220), "steelblue")
    return image


@pytest.mark.parametrize("kind", ["PNG", "JPEG"])
def test_charts_that_differ_in_one_bar_or_digit_are_not_copies(kind):
    bars = [50, 120, 80, 160, 30]
    charts = [chart(bars), chart(bars, "Sales in 2021"), chart([52, *bars[1:]]), chart(bars[:4])]
    charts += [chart(bars[::-1]), ImageOps.mirror(chart(bars)), chart(bars).convert("L")]
    assert clustered(*(encoded(image, kind) for image in charts))[0] == [0, 1, 2, 3, 4, 0, 0]


def test_roboflows_augmented_copies_are_known_by_name(tmp_path):
    names = [f"{stem}_jpg.rf.{digit * 32}.jpg" for stem, digit in ("a1", "a2", "b3")]
    save(tmp_path, *names)
    first, second, third = (scene.cluster for scene in about(tmp_path, *names).scenes)
    assert first == second != third


def test_real_scans_are_told_from_their_copies(real_data):
    scans = sorted((real_data / "vqarad" / "images").iterdir())
    smaller = [encoded(ImageOps.contain(load_image(path), (200, 200)), "JPEG") for path in scans]
    clusters, result = clustered(*scans, *smaller)
    assert clusters == list(range(len(scans))) * 2
    assert len(result.warnings) == 1


def test_a_deep_tiff_that_is_white_at_zero(tmp_path):
    content = encoded(Image.fromarray(np.uint16([[0, 1000, 4000]])), "TIFF")
    tag = bytes.fromhex("0601 0300 01000000")
    (tmp_path / "a.tif").write_bytes(content.replace(tag + b"\1", tag + b"\0"))
    image = load_image(tmp_path / "a.tif")
    assert np.asarray(image)[0, :, 0].tolist() == [255, 191, 0]


def test_a_nearly_black_image_is_a_warning():
    _, result = clustered(picture((40, 40)).point(lambda level: level // 16))
    assert "nearly black" in result.warnings[0]


def test_two_crowds_of_copies_are_one_cluster():
    sizes = [picture((160, 120)), picture((160, 120)).resize((80, 60))]
    copies = [encoded(image, "JPEG", comment=str(n)) for image in sizes for n in range(10)]
    assert clustered(*copies)[0] == [0] * 20


def test_copies_are_still_known_once_opened_in_python(tmp_path):
    image = picture((160, 120))
    assert clustered(image, Image.open(io.BytesIO(encoded(image, "JPEG"))))[0] == [0, 0]
    first, second = (f"a_jpg.rf.{digit * 32}.jpg" for digit in "12")
    save(tmp_path, first, second)
    with Image.open(tmp_path / first) as one, Image.open(tmp_path / second) as other:
        assert clustered(one, other)[0] == [0, 0]
