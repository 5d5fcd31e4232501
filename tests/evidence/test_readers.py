import os
import pickle
import tracemalloc

import numpy as np
import pytest

from counterprobe import InputError
from counterprobe.evidence import read_dataset
from counterprobe.evidence.data import formats
from tests.evidence.cases import save


def dump(path, content, protocol=4):
    path.write_bytes(pickle.dumps(content, protocol))
    return path


def observed(sample, name):
    return np.flatnonzero(sample.streams[name].observed).tolist()


def mmsa_split():
    audio, vision = np.zeros((2, 10, 3)), np.zeros((2, 10, 2))
    audio[:, :6], vision[:, :7] = 1, 1
    audio[0, 1, 0], audio[0, 2, 1], vision[1, 3] = -np.inf, 1e300, 0
    tokens = np.zeros((2, 3, 5))
    tokens[:, :2, :3] = 1
    return {
        "text": np.ones((2, 5, 4), "f4"),
        "text_bert": tokens,
        "audio": audio,
        "vision": vision,
        "audio_lengths": [6, 6],
        "vision_lengths": [np.int64(4), np.int64(7)],
        "id": ["film$_$1", "film$_$2"],
        "raw_text": np.array(["好", "b"], dtype=object),
        "classification_labels": np.array([0.0, 2.0]),
        "regression_labels": np.array([-1.5, 2.0]),
    }


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_mmsa_traps(tmp_path, protocol):
    path = dump(tmp_path / "d.pkl", {"train": mmsa_split(), "valid": mmsa_split()}, protocol)
    data = read_dataset(path, split="valid")
    first, second = data.samples
    assert data.dimensions == {"text": 4, "audio": 3, "vision": 2}
    assert observed(first, "text") == [0, 1, 2]
    assert observed(first, "vision") == list(range(7))
    assert observed(second, "vision") == [0, 1, 2, 4, 5, 6]
    assert np.isnan(first.streams["audio"].values()[:6]).sum() == 2
    assert data.irregularities()["non_finite_values"] == {"audio": 2}
    assert data.irregularities()["short_lengths"] == {"vision": 1}
    assert (first.cluster, first.transcript, second.label, second.intensity) == ("film", "好", 2, 2)
    assert data.class_names == ("negative", "neutral", "positive")


def test_a_pickle_from_numpy_1_is_read(tmp_path):
    content = pickle.dumps({"test": mmsa_split()}, 2).replace(b"numpy._core", b"numpy.core")
    (tmp_path / "old.pkl").write_bytes(content)
    assert len(read_dataset(tmp_path / "old.pkl").samples) == 2


def test_multibench_is_padded_on_the_left_and_stays_aligned(tmp_path):
    text, audio = np.zeros((1, 8, 2)), np.zeros((1, 8, 3))
    text[0, 3:], audio[0, 5:] = 1, 1
    ids, labels = np.array([[b"film", b"1.5", b"4.0"]]), np.array([[[-0.4, 1, 0, 0, 0.3, 0, 0]]])
    content = {"test": {"text": text, "audio": audio, "labels": labels, "id": ids}}
    (sample,) = read_dataset(dump(tmp_path / "d.pkl", content)).samples
    assert observed(sample, "text") == [3, 4, 5, 6, 7]
    assert observed(sample, "audio") == [5, 6, 7]
    assert sample.streams["audio"].start == 3
    assert (sample.cluster, sample.intensity, sample.label) == ("film", -0.4, None)


def test_a_folder_is_read_in_numeric_order_with_absent_modalities(tmp_path):
    one = {key: value[0] for key, value in mmsa_split().items() if "labels" not in key}
    dump(tmp_path / "10.pkl", one | {"vision": np.zeros((10, 2))})
    dump(tmp_path / "2.pkl", one)
    dump(tmp_path / "3.pkl", one | {"vision": None})
    dump(
        tmp_path / "11.pkl", {"test": {key: np.asarray(value)[None] for key, value in one.items()}}
    )
    (tmp_path / "._2.pkl").write_bytes(b"left by macOS")
    data = read_dataset(tmp_path)
    assert [sample.id for sample in data.samples] == ["2", "3", "10", "11"]
    assert data.irregularities()["absent"] == {"vision": 2}


def test_npz_lengths_are_final(tmp_path):
    audio = np.ones((8, 12, 4))
    audio[:, 0], audio[:, 9] = 0, np.nan
    data = read_dataset(save(tmp_path / "d.npz", audio=audio, audio_lengths=np.full(8, 3)))
    assert observed(data.samples[0], "audio") == [0, 1, 2]
    assert not data.irregularities()["non_finite_values"]


@pytest.mark.parametrize("padding", [0, np.nan])
def test_without_lengths_the_ends_are_padding(tmp_path, padding):
    audio = np.ones((8, 9, 4))
    audio[:, :2], audio[:, 4], audio[:, 7:] = padding, 0, padding
    sample = read_dataset(save(tmp_path / "d.npz", audio=audio)).samples[0]
    assert observed(sample, "audio") == [2, 3, 4, 5, 6]
    assert (sample.streams["audio"].start, sample.streams["audio"].stop) == (2, 7)


def test_npz_as_pandas_and_people_write_it(tmp_path):
    path = save(
        tmp_path / "d.npz",
        count=3,
        raw_text=np.array(["a", float("nan"), "c"], dtype=object),
        split=np.array([b"Train ", b"val", b"val"]),
        classification_labels=np.array(["sad", "glad", ""]),
        word_times=np.zeros((3, 2, 2)),
        pooled=np.ones((3, 7)),
    )
    data = read_dataset(path, split="valid")
    assert list(data.dimensions) == ["text", "audio", "vision"]
    assert [(s.transcript, s.label) for s in data.samples] == [("", 0), ("c", None)]
    assert data.class_names == ("glad", "sad")
    assert read_dataset(path, modalities=["pooled"]).samples[0].streams["pooled"].rows.shape == (
        1,
        7,
    )


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({"audio_lengths": np.full(8, 13)}, "sample 0: audio_lengths is 13.0, but audio has 12"),
        ({"audio_lengths": np.full(8, -1)}, "whole number"),
        ({"regression_labels": np.zeros(5)}, "text has 8 samples, but regression_labels has 5"),
        ({"classification_labels": np.full(8, 0.5)}, "not whole"),
        ({"classification_labels": np.eye(8)}, "one-hot"),
        ({"classification_labels": np.full(8, 10**9)}, "limit of 1,000 classes"),
        ({"labels": [-1, 1] * 4, "class_names": ["bad", "fair", "good"]}, "cannot be matched"),
        ({"audio_rate": 0}, "rows per second"),
        ({"audio_times": np.tile(-np.arange(12.0), (8, 1))}, "runs backwards"),
        ({"audio_spans": np.zeros((8, 3))}, "pairs of start and end"),
        ({f"m{n}": np.ones((8, 1, 1)) for n in range(6)}, "9 modalities"),
        ({"text": None, "audio": None, "vision": np.ones((8, 3))}, r"from: vision \(8 × 3\)"),
    ],
)
def test_faults_are_named(tmp_path, extra, message):
    with pytest.raises(InputError, match=message):
        read_dataset(save(tmp_path / "d.npz", **extra))


def test_missing_cut_and_oversized_files(tmp_path, monkeypatch):
    path = save(tmp_path / "d.npz", split=np.full(8, "train"))
    with pytest.raises(InputError, match=r"no split 'test'\. Its splits are: train"):
        read_dataset(path, split="test")
    for name, whole in (("cut.npz", path), ("cut.pkl", dump(tmp_path / "d.pkl", mmsa_split()))):
        with pytest.raises(InputError, match="no such file"):
            read_dataset(tmp_path / name)
        (tmp_path / name).write_bytes(whole.read_bytes()[:900])
        with pytest.raises(InputError, match="cut short"):
            read_dataset(tmp_path / name)
    np.savez_compressed(path, audio=np.zeros((100, 100, 100)))
    monkeypatch.setattr(formats, "MOST_UNPACKED_BYTES", 1 << 20)
    with pytest.raises(InputError, match="past the limit"):
        read_dataset(path)


def test_a_pickle_with_code_is_refused_unrun(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    paths = [
        dump(tmp_path / "d.pkl", {"train": mmsa_split() | {"extra": MakesFolder()}}),
        save(tmp_path / "d.npz", raw_text=np.array([MakesFolder()] * 8)),
    ]
    for path in paths:
        with pytest.raises(InputError, match=r"holds \w+\.mkdir"):
            read_dataset(path)
    assert not (tmp_path / "ran").exists()


def test_a_pickles_arrays_are_not_copied(tmp_path):
    path = dump(tmp_path / "d.pkl", {"test": {"audio": np.ones((50, 500, 100))}})
    tracemalloc.start()
    read_dataset(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.5 * path.stat().st_size


def test_real_files_with_split_prefixes(real_data):
    data = read_dataset(real_data / "sentiment/mmmo.npz")
    assert len(data.samples) == 340
    assert data.irregularities()["absent"]["text"] >= 220
    pooled = read_dataset(real_data / "sentiment/mosei_pooled.npz", modalities=["text", "audio"])
    assert pooled.irregularities()["non_finite_values"] == {"audio": 653}
