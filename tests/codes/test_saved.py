import mmap

import numpy as np
import pytest
import safetensors.torch
import torch

from counterprobe import InputError
from counterprobe.codes import Codes
from counterprobe.codes.data import arrays as saved
from counterprobe.codes.data.matching import match
from counterprobe.codes.data.reading import as_sequences
from tests.codes import generated


def tensors(arrays):
    return {name: torch.tensor(array) for name, array in arrays.items()}


WRITERS = {
    "a.npz": lambda path, arrays: np.savez(path, **arrays),
    "packed.npz": lambda path, arrays: np.savez_compressed(path, **arrays),
    "columns.npz": lambda path, a: np.savez(path, x=np.asfortranarray(a["x"]), sid=a["sid"]),
    "a.pt": lambda path, arrays: torch.save(tensors(arrays), path),
    "old.pt": lambda path, a: torch.save(tensors(a), path, _use_new_zipfile_serialization=False),
    "a.safetensors": lambda path, arrays: safetensors.torch.save_file(tensors(arrays), path),
}
ARRAYS = {"x": np.arange(12, dtype=np.float16).reshape(4, 3), "sid": np.array([0, 0, 1, 1])}


@pytest.mark.parametrize("name", WRITERS)
def test_each_format_is_read_and_a_cut_file_refused(tmp_path, name):
    path = tmp_path / name
    WRITERS[name](path, ARRAYS)
    x, sid = saved.from_file(path, "x")
    assert (x.tolist(), sid.tolist()) == (ARRAYS["x"].tolist(), [0, 0, 1, 1])
    cut = tmp_path / f"cut-{name}"
    cut.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(InputError, match=f"cut-{name}"):
        saved.from_file(cut, "x")


def test_only_packed_arrays_have_a_size_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(saved, "LARGEST_UNPACKED", 10)
    for name in ("a.npz", "packed.npz"):
        WRITERS[name](tmp_path / name, ARRAYS | {"x": np.zeros((4, 1 << 16))})
    assert isinstance(saved.from_file(tmp_path / "a.npz", "x")[0].base, mmap.mmap)
    with pytest.raises(InputError, match="unpacks to more"):
        saved.from_file(tmp_path / "packed.npz", "x")


def test_embeddings_with_a_changed_byte_are_refused(tmp_path):
    np.savez(path := tmp_path / "a.npz", x=np.zeros((4, 1 << 16)), sid=ARRAYS["sid"])
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    with pytest.raises(InputError, match="damaged"):
        saved.from_file(path, "x")


def test_a_large_matrix_stored_by_column_is_mapped(tmp_path, monkeypatch):
    monkeypatch.setattr("counterprobe.inputs.npz._SMALLEST_BY_COLUMN", 1)
    WRITERS["columns.npz"](tmp_path / "a.npz", ARRAYS)
    x = saved.from_file(tmp_path / "a.npz", "x")[0]
    assert isinstance(x.base, mmap.mmap)
    assert x.tolist() == ARRAYS["x"].tolist()


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_loading_runs_no_code(tmp_path):
    payload = Touches(tmp_path / "ran")
    torch.save({"x": payload, "sid": torch.zeros(1)}, tmp_path / "a.pt")
    np.savez(tmp_path / "a.npz", x=np.array([payload]), sid=[0])
    for name in ("a.pt", "a.npz"):
        with pytest.raises(InputError, match="could run code"):
            saved.from_file(tmp_path / name, "x")
    assert not payload.path.exists()


def test_rows_may_come_in_any_order_of_sequences():
    sequences = as_sequences(["AC", "GGU", "ACGU"], "auto")
    kept, rows = match(sequences, None, np.array([1, 0, 1, 1, 0, 1, 0, 0, 1, 2]), "f")
    assert rows.tolist() == [4, 6, 2, 3, 5]
    assert [(skip.sample, skip.reason) for skip in kept.skips] == [(2, "row_count")]


def test_a_sequence_that_lacks_the_others_special_rows_is_skipped():
    sequences = as_sequences(["AC", "GGU", "ACGU"], "auto")
    kept, _ = match(sequences, None, np.repeat([0, 1, 2], [4, 5, 4]), "f")
    assert [skip.sample for skip in kept.skips] == [2]


def spoilt(x, sid):
    x[100, 2] = np.nan
    return {"x": x, "sid": sid}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (spoilt, r"row 100 \(sequence 1\): the embedding is not finite"),
        (lambda x, sid: {"x": x, "sid": sid + 1}, "counted from 0"),
        (lambda x, sid: {"x": x[1:], "sid": sid}, "rows and sid has"),
        (lambda x, sid: {"x": x[::2], "sid": sid[::2]}, "do not fit 96 of the 96"),
        (lambda x, sid: {"x": np.r_[x, x[:96]], "sid": np.r_[sid, :96]}, "--special-row"),
        (lambda x, sid: {"emb": x, "sid": sid}, "no array named 'x'"),
        (lambda x, sid: {"x": x[:, :, None], "sid": sid}, "rows × width"),
    ],
)
def test_bad_embeddings(corpus, records, tmp_path, change, message):
    x, sid = generated.planted(corpus[0], 1), generated.rna_rows(corpus[0]).sequence
    np.savez(tmp_path / "x.npz", **change(x, sid))
    with pytest.raises(InputError, match=message):
        Codes(records, embeddings=tmp_path / "x.npz").prepare()
