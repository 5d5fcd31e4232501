"""Labels, splits and independence in data sets as people really save them."""

import bz2
import gzip
import io
import lzma
import pickle
import tarfile
import zipfile

import joblib
import numpy as np
import pandas as pd
import pytest
import scipy.io
import torch
from safetensors.numpy import save_file

import counterprobe
from counterprobe import InputError
from counterprobe.evidence import Evidence, read_dataset
from counterprobe.evidence.data.reader import data_digest
from counterprobe.evidence.model.training import split_for_training
from tests.evidence.cases import additive, save

RNG = np.random.default_rng(0)


def rows(count=4, length=5, size=3):
    return RNG.normal(size=(count, length, size)).astype("f4")


def pickled(folder, content, name="d.pkl"):
    (folder / name).write_bytes(pickle.dumps(content))
    return folder / name


def column(data, field):
    return [getattr(sample, field) for sample in data.samples]


@pytest.mark.parametrize(
    ("extra", "labels", "names"),
    [
        ({"labels": list("1234"), "class_names": list("12345")}, [0, 1, 2, 3], "12345"),
        ({"labels": [1, 2, 5, 5], "class_names": list("12345")}, [0, 1, 4, 4], "12345"),
        ({"labels": [0, 1, 2, 4], "class_names": list("12345")}, [0, 1, 2, 4], "12345"),
        ({"labels": [-1, 0, 1, 1], "class_names": ["1", "0", "-1"]}, [2, 1, 0, 0], None),
        ({"labels": list("0110"), "class_names": list("ba")}, [0, 1, 1, 0], "ba"),
        ({"labels": np.eye(3)[[0, 1, 2, 0]]}, [0, 1, 2, 0], ""),
        ({"labels": [0, 1, np.nan, 1]}, [0, 1, None, 1], ""),
        ({"labels": [0.0, 1.0, 2.0, 1.0], "class_names": list("abc")}, [0, 1, 2, 1], "abc"),
        ({"labels": ["a", "nan", "b", "N/A"]}, [0, None, 1, None], "ab"),
        ({"labels": ["sad", "Sad", "sad ", "glad"]}, [1, 1, 1, 0], ("glad", "sad")),
        ({"labels": ["été", "e\u0301te\u0301", "été.", "ｈiver"]}, [1, 1, 1, 0], None),
        ({"labels": [0, 1, -100, 2]}, [0, 1, None, 2], ""),
        ({"labels": [-1] * 4}, [None] * 4, ""),
        ({"labels": [True, False, None, True]}, [1, 0, None, 1], ""),
        ({"labels": np.ma.masked_equal([0, 2, 9, 1], 9)}, [0, 2, None, 1], ""),
        ({"label": np.array([0.0, 1, 1, 0]).reshape(4, 1, 1)}, [0, 1, 1, 0], ""),
        ({"Label": torch.tensor([0, 1, 2, 1])}, [0, 1, 2, 1], ""),
        ({"y": pd.Series(list("abab"), dtype="category")}, [0, 1, 0, 1], "ab"),
        ({"y": np.eye(3)[[0, 1, 2, 0]]}, [0, 1, 2, 0], ""),
        ({"labels": np.eye(3)[[0, 1, 2, 0]], "class_names": list("210")}, [0, 1, 2, 0], "210"),
        ({"labels": np.eye(4)[[1, 2, 3, 1]], "class_names": list("1234")}, [1, 2, 3, 1], "1234"),
        ({"labels": pd.get_dummies(pd.Series(list("abca")))}, [0, 1, 2, 0], ""),
        ({"label": pd.DataFrame({"mood": [0, 1, 2, 0]})}, [0, 1, 2, 0], ""),
        ({"labels": [[1, 0], [0, 1], None, [1, 0]]}, [0, 1, None, 0], ""),
        ({"labels": ["[1, 0]", "[0. 1.]", "", "[1, 0]"]}, [0, 1, None, 0], ""),
        ({"labels": [["b"], ["a"], [], ["b"]]}, [1, 0, None, 1], "ab"),
        ({"labels": ["[cough]", "[laugh]"] * 2}, [0, 1, 0, 1], ("[cough]", "[laugh]")),
        ({"label": [np.array([[1]]), None] * 2}, [1, None, 1, None], ""),
        ({"labels": pd.Series([0, 2, None, 1], dtype="Int64")}, [0, 2, None, 1], ""),
        ({"labels": pd.array([0, 2, None, 1])}, [0, 2, None, 1], ""),
        ({"labels": [0.0, 1.0, -100.0, 1.0]}, [0, 1, None, 1], ""),
        ({"labels": [0, 1, -1, -1], "split": list("aabb")}, [0, 1, None, None], ""),
        ({"labels": [1, 1, -1, -1], "split": list("aabb")}, [1, 1, 0, 0], ("-1", "1")),
        ({"labels": [1, 0, -1, -1], "split": list("abcc")}, [2, 1, 0, 0], ("-1", "0", "1")),
        ({"labels": [0, 1, 2, 1], "class_names": None, "split": None}, [0, 1, 2, 1], ""),
        ({"labels": [1, 2, 3, 1]}, [0, 1, 2, 0], "123"),
        ({"labels": ["2", "10", "2", ""]}, [0, 1, 0, None], ("2", "10")),
        ({"labels": [1, 3, 3, 1], "class_names": list("abc")}, [0, 2, 2, 0], "abc"),
        ({"classification_labels": [1, 2, 2, 1]}, [1, 2, 2, 1], ""),
        ({"labels": [-1.0, 1.0, 1.0, 1.0]}, [0, 1, 1, 1], ("-1", "1")),
        ({"labels": [0, 1, 1, 0], "class_names": {"b": 1, "a": 0}}, [0, 1, 1, 0], "ab"),
    ],
)
def test_classes(extra, labels, names):
    data = read_dataset({"audio": rows()} | extra)
    assert column(data, "label") == labels
    assert names is None or data.class_names == tuple(names)


def test_intensities_as_text_and_as_objects():
    for given in (["2,5", "−1", "", "0.5"], np.array([2.5, -1, None, 0.5], object)):
        data = read_dataset({"audio": rows(), "labels": given})
        assert column(data, "intensity") == [2.5, -1, None, 0.5]


@pytest.mark.parametrize(
    ("texts", "amounts"),
    [
        (["1,200", "0,5"], [1.2, 0.5]),
        (["1,200", "2.5"], [1200, 2.5]),
        (["1,200", "1,200,000"], [1200, 1_200_000]),
        (["1.200", "3,25"], [1200, 3.25]),
        (["1.200", "3"], [1.2, 3]),
        (["1\u202f200,5", "0,125"], [1200.5, 0.125]),
    ],
)
def test_the_whole_column_settles_what_a_comma_is(texts, amounts):
    data = read_dataset({"audio": rows(2), "regression_labels": texts})
    assert column(data, "intensity") == amounts


def test_the_user_says_what_the_labels_are():
    given = {"audio": rows(12), "labels": np.arange(12.0), "meta": {"Mood": list("ab") * 6}}
    given["ratings"] = np.arange(24).reshape(12, 2) / 4
    with pytest.raises(InputError, match="--column class=labels or --column intensity=labels"):
        read_dataset(given)
    for columns, field, expected in [
        ({"class": "labels"}, "label", list(range(12))),
        (["intensity=labels"], "intensity", list(range(12))),
        ({"label": "meta.mood"}, "label", [0, 1] * 6),
        ({"label": "ratings.1"}, "intensity", given["ratings"][:, 1].tolist()),
    ]:
        data = read_dataset(given, columns=columns)
        assert column(data, field) == expected
        assert column(data, {"label": "intensity", "intensity": "label"}[field]) == [None] * 12
    for columns, message in [({"label": "mod"}, "no key 'mod'"), ({"lable": "labels"}, "no field")]:
        with pytest.raises(InputError, match=message):
            read_dataset(given, columns=columns)
    records = [{"audio": AUDIO[0], "labels": {"mood": mood, "age": 3}} for mood in "ba"]
    assert column(read_dataset({"test": records}, columns=["label=labels.mood"]), "label") == [1, 0]
    data = read_dataset({"audio": rows(2), "y": [1, 2]}, columns={"class": "y"})
    assert (column(data, "label"), data.class_names) == ([1, 2], ())


def test_a_modality_inside_another_dict_is_named_with_its_lengths():
    given = {s: {"x": {"mfcc": [rows()[0, :2], rows()[0]]}, "y": [0, 1]} for s in ("train", "dev")}
    data = read_dataset(given, columns={"audio": "x.mfcc"})
    assert observed(data) == [[0, 1], [0, 1, 2, 3, 4]] * 2
    assert (column(data, "split")[1:3], data.held_out) == (["train", "valid"], ["valid"])


def test_the_layout_is_named_and_can_be_overridden(tmp_path):
    audio = np.ones((2, 5, 3))
    audio[:, 2] = 0
    path = pickled(tmp_path, {"train": {"audio": audio}})
    for layout, name, seen in [(None, "multibench", 4), ("arrays", "arrays", 5)]:
        data = read_dataset(path, layout=layout)
        assert (data.reading, len(observed(data)[0])) == (f"Read in the layout {name}.", seen)
    with pytest.raises(InputError, match="--layout is arrays, mmsa and multibench"):
        read_dataset(path, layout="meld")


@pytest.mark.parametrize(("other", "expected"), [(-2.5, None), (-80.5, -100)])
def test_minus_100_is_unknown_unless_it_is_on_the_scale(other, expected):
    data = read_dataset({"audio": rows(2), "regression_labels": [other, -100]})
    assert column(data, "intensity") == [other, expected]


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({"labels": [-1, 1, 2, 3]}, "-1 could be a class or mean unknown"),
        ({"labels": [-999, 0, 1, 1]}, "-999 could be a class or mean unknown"),
        ({"labels": [-1, 0, 2, 2], "class_names": list("abc")}, "could be a class or mean"),
        ({"labels": [[0], [1, 2], [1], [2]]}, "2 values a sample"),
        ({"labels": ["['a']", "['a', 'b']"] * 2}, "2 values a sample"),
        ({"labels": np.eye(4), "class_names": list("abc")}, "one name for each column"),
        ({"labels": [1, 2, 3, 4], "class_names": list("12345")}, "class_names are numbers too"),
        ({"labels": [-1, 0, 1, 2]}, "could be a class or mean unknown"),
        ({"labels": np.full((4, 2), 0.5)}, "argmax"),
        ({"labels": np.array([[1, 1, 0], [0, 0, 1]] * 2)}, "3 values a sample"),
        ({"labels": np.eye(2)[RNG.integers(2, size=(4, 4))]}, "8 values a sample"),
        ({"labels": np.array([[-0.3, 0.2], [0.4, -0.6]] * 2)}, "2 values a sample"),
        ({"labels": ["1.5", "?", "2", "0.5"]}, r"such as '\?'"),
        ({"labels": ["1,200", "950", "3", "4"]}, "decimals or the thousands.*--column"),
        ({"labels": ["0", "1", "?", "1"]}, "--column class=labels"),
        ({"labels": np.array([0, 1, 255, 1], "u1")}, "255 could be a class or mean unknown"),
        ({"labels": [1, 2, 2, 1], "class_names": list("abc")}, "--column class=labels"),
        ({"y": [0, 1, 0, 1], "Target": [1, 1, 0, 0]}, "y and Target .* --column label=y"),
        ({"labels": {"a": 0, "b": 1, "c": 0, "d": 1}}, "labels is a dict"),
        ({"labels": [0, 1, 0, 1], "class_names": list("abab")}, "a name twice"),
    ],
)
def test_labels_with_two_readings_are_refused(tmp_path, extra, message):
    with pytest.raises(InputError, match=message):
        read_dataset(pickled(tmp_path, {"train": {"audio": rows()} | extra}))


@pytest.mark.parametrize(
    ("extra", "note"),
    [
        ({"labels": [1, 2, 3, 1]}, "If they count from 0, give --column class=labels"),
        ({"classification_labels": [1, 2, 3, 1]}, "No sample has class 0"),
        ({"labels": [-1, 0, 1, 1]}, "-1, 0 and 1 were read as all the classes"),
        ({"label": [0, 1, 0, 1], "y": [1, 1, 0, 0]}, "y is not read: the labels are from label"),
        ({"label": [0, 1, 0, 1], "gold_label": [1, 1, 0, 0]}, "gold_label is not read"),
        ({"emotion": list("abab")}, "emotion is not read"),
        ({"class": [0, 1, 0, 1]}, "class is not read"),
        ({"meta": pd.DataFrame({"Label": [0, 1, 0, 1]})}, "--column label=meta.Label"),
        ({"spectrum": np.ones((4, 5, 2), complex)}, "spectrum is not read"),
        ({"folds": [([0, 1], [2]), ([1], [0, 2])]}, "folds is not read"),
        ({"fold": [0, 1, 0, 1]}, "fold is not read"),
        ({"audio_mask": np.ones((4, 5), bool)}, "audio_mask is not read"),
        ({"train_idx": [0, 1], "test_idx": [2, 3]}, "train_idx and test_idx"),
        ({"split": ["test", "", "train", "nan"]}, "empty in 2 samples"),
        ({"vision": np.ones((4, 5, 2, 2))}, r"leaves out vision"),
    ],
)
def test_what_may_be_misread_gets_a_note(extra, note):
    (found,) = read_dataset({"audio": rows()} | extra).notes
    assert note in found


@pytest.mark.parametrize("key", ["emotion_labels", "audio_timestamps"])
def test_what_seems_no_modality_is_one_only_on_request(key):
    given = {"audio": rows(), key: rows()}
    with pytest.raises(InputError, match=f"{key} has the shape of a modality.*--modalities"):
        read_dataset(given)
    assert list(read_dataset(given, modalities=["audio", key]).dimensions) == ["audio", key]


def test_a_split_under_another_name_is_known_by_its_values():
    splits = ["train", "train", "test", "valid"]
    given = {"audio": rows(), "Partition": splits, "mode": ["test", "study"] * 2}
    assert column(read_dataset(given), "split") == splits
    assert column(read_dataset(given | {"split": list("aabb")}), "split") == list("aabb")
    with pytest.raises(InputError, match="could each be the split"):
        read_dataset(given | {"fold_2": splits[::-1]})


def test_a_clean_file_gets_no_note(planted):
    assert not read_dataset(planted).notes


def test_only_mmsas_own_classes_are_called_sentiments(tmp_path):
    part = {"audio": rows(3), "audio_lengths": [5] * 3, "classification_labels": [0, 1, 2]}
    arousal = {"regression_labels": [0.9, 0.1, 0.5]}
    assert not read_dataset(pickled(tmp_path, {"train": part | arousal})).class_names
    named = read_dataset(pickled(tmp_path, {"train": part, "class_names": list("xyz")}))
    assert named.class_names == tuple("xyz")


AUDIO, LABELS = rows(6), np.array([0, 1, 2, 0, 1, 2])
PARTS = {"train": slice(4), "test": slice(4, 6)}
BY_SPLIT = {name: {"audio": AUDIO[at], "labels": LABELS[at]} for name, at in PARTS.items()}
FLAT = {"audio": AUDIO, "labels": LABELS, "split": ["Training"] * 4 + ["TEST"] * 2}
LAYOUTS = {
    "side arrays": FLAT | {"val_logits": np.zeros((2, 3)), "test_attention": np.ones((2, 5, 5))},
    "prefixes": {f"{s}_{k}": v for s, part in BY_SPLIT.items() for k, v in part.items()},
    "suffixes": {f"{k}_{s}": v for s, part in BY_SPLIT.items() for k, v in part.items()},
    "slashes": {f"{s}/{k}": v for s, part in BY_SPLIT.items() for k, v in part.items()},
    "nested": BY_SPLIT | {"embedding": np.ones((9, 3)), "scaler": {"mean": np.ones((1, 3))}},
    "by key": {k: {s: part[k] for s, part in BY_SPLIT.items()} for k in ("audio", "labels")},
    "records": {
        name: [{"audio": a, "label": y} for a, y in zip(AUDIO[at], LABELS[at], strict=True)]
        for name, at in PARTS.items()
    },
}


def assert_is_the_data(data):
    assert dict(data.dimensions) == {"audio": 3}
    assert column(data, "split") == ["train"] * 4 + ["test"] * 2
    assert column(data, "label") == LABELS.tolist()
    assert (np.stack([s.streams["audio"].values() for s in data.samples]) == AUDIO).all()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_samples(tmp_path, layout):
    content = LAYOUTS[layout]
    np.savez(tmp_path / "keys.npz", **content)
    np.savez(tmp_path / "whole.npz", content)
    np.save(tmp_path / "whole.npy", content)
    for name, module in (("d.pkl.gz", gzip), ("d.pbz2", bz2), ("d.xz", lzma)):
        (tmp_path / name).write_bytes(module.compress(pickle.dumps(content)))
    for protocol in (0, 1, 5):
        (tmp_path / f"{protocol}.data").write_bytes(pickle.dumps(content, protocol) + b"\n\0\0")
    for source in (content, *tmp_path.iterdir()):
        assert_is_the_data(read_dataset(source))


@pytest.mark.parametrize("second", ["devel", "eval"])
@pytest.mark.parametrize("key", ["{split}_{name}", "{name}{split}", "{split}{name}"])
def test_further_splits_in_keys(second, key):
    parts = {"train": slice(4), second: slice(4, 6)}
    arrays = {"X": AUDIO, "y": np.eye(3)[LABELS]}
    flat = {
        key.format(split=s, name=n): a[at] for s, at in parts.items() for n, a in arrays.items()
    }
    by_key = {name: {s: a[at] for s, at in parts.items()} for name, a in arrays.items()}
    for data in map(read_dataset, (flat, by_key)):
        assert dict(data.dimensions) == {"X": 3}
        assert column(data, "split") == ["train"] * 4 + [second] * 2
        assert column(data, "label") == LABELS.tolist()


def observed(data):
    return [np.flatnonzero(s.streams["audio"].observed).tolist() for s in data.samples]


def test_a_split_in_the_middle_of_a_key():
    data = read_dataset({"audio_train": rows(2), "audio_train_lengths": [1, 2]})
    assert observed(data) == [[0], [0, 1]]


def test_lengths_of_samples_that_are_padded_in_front():
    lengths = np.array([5, 2, 3])
    audio = rows(3) * (np.arange(5) >= 5 - lengths[:, None])[..., None]
    data = read_dataset({"audio": audio, "audio_lengths": lengths})
    assert observed(data) == [[0, 1, 2, 3, 4], [3, 4], [2, 3, 4]]
    audio[2, 0] = 1
    data = read_dataset({"audio": audio, "audio_lengths": lengths})
    assert observed(data) == [[0, 1, 2, 3, 4], [0, 1], [0, 1, 2]]


def test_a_folder_of_one_pickle_for_each_split(tmp_path):
    pickled(tmp_path, BY_SPLIT["train"], "1_mosi_train.pkl")
    pickled(tmp_path, BY_SPLIT["test"], "2_mosi_TestSet.pkl")
    assert_is_the_data(read_dataset(tmp_path))


def test_a_file_or_a_dict_for_each_modality_does_not_double_the_samples(tmp_path):
    pickled(tmp_path, {"audio": AUDIO}, "a.pkl")
    pickled(tmp_path, {"gaze": AUDIO}, "b.pkl")
    with pytest.raises(InputError, match="another modality of the samples"):
        read_dataset(tmp_path)
    with pytest.raises(InputError, match=r"--modalities from: audio\.features"):
        read_dataset({"audio": {"features": AUDIO}, "text": {"features": AUDIO}})


def test_a_folder_that_lacks_a_shard_is_refused(tmp_path):
    pickled(tmp_path, BY_SPLIT["train"], "train-00001-of-00004.pkl")
    with pytest.raises(InputError, match="1 of its 4 shards"):
        read_dataset(tmp_path)


def test_pooled_features_in_a_pickle_are_samples_and_not_rows(tmp_path):
    path = pickled(tmp_path, {"audio": AUDIO[:, 0], "labels": LABELS})
    assert column(read_dataset(path, modalities="audio"), "label") == LABELS.tolist()
    path = pickled(tmp_path, {"audio": AUDIO[:, 0], "raw_text": list("abcdef")})
    assert column(read_dataset(path), "transcript") == ["a b c d e f"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"happy": BY_SPLIT, "sad": BY_SPLIT}, "from: happy.train.audio"),
        ({"a": {"audio": AUDIO[0]}, "b": {"audio": AUDIO[1]}}, "a list with a dict for each"),
        ({"train": {"a": {"audio": AUDIO[0]}}}, "a list with a dict for each"),
        (BY_SPLIT | {"labels": LABELS}, "labels stands outside"),
        ({"train_audio": AUDIO, "unseen_audio": AUDIO}, "unseen_audio seems to be one more split"),
        ({"audio": {"train": AUDIO, "unseen": AUDIO}}, "seems to be one more split"),
        ({"dev_audio": AUDIO, "val_audio": AUDIO}, "dev_audio and val_audio name the same split"),
        ({"audio": AUDIO, "day": np.arange(6).astype("M8[D]")}, "holds an array of type datetime"),
        ((AUDIO, LABELS), "holds a tuple"),
        ({"raw_text": ["a", "b"]}, "no array of features, only raw_text"),
        ({"audio": [np.ones((4, 2)), np.ones((4, 3))]}, "rows of 2 features"),
        ({"audio": torch.ones(2, 3, 4)}, r"PyTorch tensors into arrays"),
        (pd.DataFrame({"a": [1]}), "pandas.read_pickle"),
    ],
)
def test_layouts_that_are_not_read_are_named(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read_dataset(pickled(tmp_path, content))


def zipped(path, name):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr(name, "x")


def tarred(path):
    with tarfile.open(path, "w:gz") as archive:
        archive.addfile(tarfile.TarInfo("d.pkl"), io.BytesIO())


TENSORS = {"audio": torch.ones(2, 3, 4)}
WRITERS = {
    "PyTorch file": lambda p: torch.save(TENSORS, p),
    "PyTorch file. ": lambda p: torch.save(TENSORS, p, _use_new_zipfile_serialization=False),
    "HDF5": lambda p: p.write_bytes(b"\x89HDF\r\n\x1a\n" + bytes(99)),
    "MATLAB": lambda p: scipy.io.savemat(p, {"audio": AUDIO}),
    "safetensors": lambda p: save_file({"audio": AUDIO}, p),
    "Parquet": lambda p: pd.DataFrame({"a": [1]}).to_parquet(p),
    "Arrow": lambda p: pd.DataFrame({"a": [1]}).to_feather(p),
    "joblib.load": lambda p: joblib.dump(BY_SPLIT, p),
    "as joblib does": lambda p: joblib.dump(BY_SPLIT, p, compress=3),
    "A table of texts": lambda p: p.write_text("id,text\n1,good\n"),
    "Git LFS": lambda p: p.write_text("version https://git-lfs.github.com/spec/v1\n"),
    "web page": lambda p: p.write_text("<!DOCTYPE html><title>Virus scan warning</title>"),
    "is empty": lambda p: p.touch(),
    "a zip archive": lambda p: zipped(p, "inner/data.pkl"),
    "Unpack it": tarred,
    "Excel workbook": lambda p: zipped(p, "[Content_Types].xml"),
    "several times": lambda p: p.write_bytes(pickle.dumps(BY_SPLIT) * 2),
    "counterprobe features": lambda p: p.mkdir() or (p / "a.mp4").touch(),
}


@pytest.mark.parametrize("message", WRITERS)
def test_other_formats_are_named_whatever_their_suffix(tmp_path, message):
    WRITERS[message](tmp_path / "data.npz")
    with pytest.raises(InputError, match=message):
        read_dataset(tmp_path / "data.npz")


def test_ids_that_name_their_video():
    ids = ["a[0]", "a[12]", "b$_$1", "c_1"]
    assert column(read_dataset({"audio": rows(), "id": ids}), "cluster") == ["a", "a", "b", ""]
    data = read_dataset({"audio": rows(), "video": ["a", "nan", "", "a "]})
    assert column(data, "cluster") == ["a", "", "", "a"]


def clusters(columns=None, **given):
    count = len(next(iter(given.values())))
    data = read_dataset({"audio": rows(count)} | given, columns=columns)
    return pd.factorize(np.array(column(data, "cluster")))[0].tolist(), data.clustered_by


@pytest.mark.parametrize("key", ["speaker", "Subject_ID", "patient", "groups", "meta.session"])
def test_a_column_that_says_which_samples_belong_together_is_the_cluster(key):
    assert clusters(**{key: [7, 7, 3, 3]}) == ([0, 0, 1, 1], [key.lower()])


def test_a_speaker_in_other_capitals_is_the_same():
    assert clusters(speaker=["Ann", "ann", "Bo", "BO"])[0] == [0, 0, 1, 1]


def test_several_such_columns():
    pairs, fours = np.arange(40) // 2, np.arange(40) // 4
    assert clusters(video_id=pairs, speaker=fours) == (fours.tolist(), ["speaker"])
    # Two speakers who share a dialogue are one cluster.
    both = clusters(speaker=list("aabbccdd"), dialogue_id=[1, 2, 2, 3, 4, 5, 6, 6])
    assert both == ([0, 0, 0, 0, 1, 1, 2, 2], ["speaker", "dialogue_id"])
    assert clusters(subject=pairs, session=[1, 2] * 20)[1] == ["subject"]
    assert clusters(subject=pairs, group=np.arange(40) // 20)[1] == ["subject"]
    crossed = {"speaker": np.arange(40) % 9, "dialogue_id": pairs}
    assert clusters(**crossed)[1] == ["speaker"]
    assert "--column cluster=dialogue_id" in read_dataset({"audio": rows(40)} | crossed).notes[0]
    assert clusters({"cluster": "room"}, room=fours, **crossed) == (fours.tolist(), ["room"])
    assert clusters({"cluster": "none"}, **crossed)[1] == []
    assert clusters(speaker=["NA", "NA", "a", "a"], speaker_age=[1, 1, 2, 2])[1] == []


def test_other_columns_are_fields_and_no_absolute_path_is_kept():
    ids = ["/home/ann/a/1.wav", "/home/ann/b/1.wav", r"C:\Users\ann\c\2.wav", ""]
    data = read_dataset({"audio": rows(), "id": ids, "Accent": ["x", "NA", "y", "x"], "src": ids})
    assert column(data, "id") == ["a/1.wav", "b/1.wav", "c/2.wav", "row-3"]
    assert column(data, "fields")[1] == {"accent": "", "src": "b/1.wav"}


def test_copies_are_held_out_together():
    data = read_dataset({"audio": np.repeat(rows(10), 4, axis=0), "labels": [0, 1] * 20})
    held_out = split_for_training(data, "train", 0)[0]["valid"]
    assert len(held_out) == 4
    assert len({int(sample.id) // 4 for sample in held_out}) == 1


def test_arrays_in_memory_give_what_their_file_gives(tmp_path, without_report):
    arrays = {"audio": rows(6, 8), "labels": [0, 1] * 3}
    np.savez(tmp_path / "d.npz", **arrays)
    runs = [
        counterprobe.run(Evidence(data, additive), tmp_path / name)
        for name, data in (("memory", arrays), ("file", tmp_path / "d.npz"))
    ]
    pd.testing.assert_frame_equal(*(run.table("local") for run in runs))
    assert counterprobe.run(Evidence(arrays, additive), tmp_path / "memory").findings
    arrays["audio"][-1, 0, 1] += 1
    with pytest.raises(InputError, match="'data' has changed"):
        counterprobe.run(Evidence(arrays, additive), tmp_path / "memory")


def test_tensors_lists_and_masked_arrays_in_memory():
    masked = np.ma.array(rows(2), mask=False)
    masked[0, 3:], masked[1, 0, 0] = np.ma.masked, np.ma.masked
    given = {
        "text": torch.ones(2, 5, 3, dtype=torch.bfloat16, requires_grad=True),
        "audio": [rows()[0, :2], None],
        "vision": masked,
    }
    data = read_dataset(given)
    seen = [[int(s.observed.sum()) for s in sample.streams.values()] for sample in data.samples]
    assert seen == [[5, 2, 3], [5, 0, 5]]
    assert np.isnan(data.samples[1].streams["vision"].values()).sum() == 1
    before = data_digest(given)
    assert before == data_digest(given) != "unknown"
    masked[1, 4, 2] += 1
    assert data_digest(given) != before


def test_whatever_may_be_named_as_a_modality_is_in_the_digest():
    table = pd.DataFrame(AUDIO[:, 0]).convert_dtypes()
    given = {"audio": AUDIO, "test_scores": AUDIO.copy(), "gaze": table}
    data = read_dataset(given, modalities=["test_scores", "gaze"])
    assert (data.samples[1].streams["gaze"].values() == AUDIO[1, :1]).all()
    digests = [data_digest(given)]
    given["test_scores"][0, 0, 0] += 1
    digests.append(data_digest(given))
    table.iloc[0, 0] += 1
    assert len({*digests, data_digest(given), "unknown"}) == 4


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"path": None}, "path must be"),
        ({"path": AUDIO}, "path must be"),
        ({"path": FLAT, "split": 1}, "split must be"),
        ({"path": FLAT, "modalities": [0]}, "modalities must be"),
        ({"path": {"audio": AUDIO.astype(complex)}}, "complex"),
    ],
)
def test_wrong_types_are_named(arguments, message):
    with pytest.raises(InputError, match=message):
        read_dataset(**arguments)


def test_a_large_array_is_mapped_checked_and_the_same(tmp_path):
    audio = rows(8, 300, 128)
    path = save(tmp_path / "d.npz", audio=audio)
    samples = read_dataset(path).samples
    assert not samples[0].streams["audio"].rows.flags.writeable
    for sample, own in zip(pickle.loads(pickle.dumps(samples)), audio, strict=True):
        assert (sample.streams["audio"].values() == own).all()
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    (tmp_path / "damaged.npz").write_bytes(content)
    with pytest.raises(InputError, match="damaged"):
        read_dataset(tmp_path / "damaged.npz")
    save(path)
    with pytest.raises(InputError, match="overwritten while it was in use"):
        samples[-1].streams["audio"].values()


def test_a_word_that_is_taken_for_an_unknown_label_is_named():
    given = {"audio": rows(), "labels": ["null", "walk", "run", "null"]}
    assert "'null' was read as unknown, in 2 samples" in read_dataset(given).notes[0]
    kept = read_dataset(given | {"class_names": ["null", "run", "walk"]})
    assert (column(kept, "label"), kept.notes) == ([0, 2, 1, 0], [])
