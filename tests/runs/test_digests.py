"""A digest changes with anything that can change a result, and with nothing else."""

import copy
import functools
import os
import pickle
import sqlite3
import subprocess
import sys
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from counterprobe.inputs.digests import UNKNOWN, as_json, content_digest, object_digest
from counterprobe.inputs.user_code import load_name


def closure(x):
    return lambda: x


@dataclass(frozen=True)
class Probe:
    width: int

    def trials(self):
        return self.width


def linear(change):
    torch.manual_seed(0)
    layers = torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3), torch.nn.GRU(3, 3)
    module = torch.nn.Sequential(*layers)
    with torch.no_grad():
        change(module)
    return module


MAKERS = {
    "closure": closure,
    "default": lambda x: lambda y=x: y,
    "partial": lambda x: functools.partial(max, x),
    "method": lambda x: Probe(x).trials,
    "cached": lambda x: functools.cache(closure(x)),
    "decorated": lambda x: torch.no_grad()(closure(x)),
    "array": lambda x: np.arange(12).reshape(3, 4).T + x,
    "mask": lambda x: np.ma.masked_equal([1, 2], x),
    "bfloat16": lambda x: torch.tensor(x, dtype=torch.bfloat16),
    "frame": lambda x: pd.DataFrame({"a": ["u", None], "b": [[1], [x]]}),
    "records": lambda x: [{"image": Image.new("L", (2, 2), x), "tags": {"a", "b"}}],
    "infinity": lambda x: [np.inf, np.nan][x - 1],
    "weight": lambda x: linear(lambda m: m[0].weight[2, 2].fill_(x)),
    "buffer": lambda x: linear(lambda m: m[1].running_mean.fill_(x)),
    "attribute": lambda x: linear(lambda m: setattr(m[1], "eps", x)),
    "mode": lambda x: linear(lambda m: m.train(x == 1)),
    "hook": lambda x: linear(lambda m: m[0].register_forward_hook(closure(x))),
}


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_equal_objects_agree_and_others_differ(make):
    assert UNKNOWN != object_digest(make(1)) == object_digest(make(1)) != object_digest(make(2))


SOURCE = """
import dataclasses, enum, runs_test_neighbour
Kind = enum.Enum("Kind", "A B")
SCALE, NAMES = 2, {{"a", "b", "c"}}
def helper(): return SCALE + len(NAMES) + runs_test_neighbour.OFFSET
@dataclasses.dataclass
class Model:
    kind: Kind = Kind.A
    def __call__(self):
        return "a" in {{"a", "b", "c"}} and helper() + 1 + len(open({weights!r}).read())
"""


def test_code_globals_neighbours_and_named_files_count_and_the_process_does_not(tmp_path):
    code, weights = tmp_path / "model.py", tmp_path / "weights.txt"
    neighbour = tmp_path / "runs_test_neighbour.py"
    code.write_text(SOURCE.format(weights=str(weights)))
    weights.write_text("1")
    neighbour.write_text("OFFSET = 1")
    found = [object_digest(load_name(code, "Model")())]
    program = (
        "import sys, pathlib; from counterprobe.inputs import digests, user_code;"
        "print(digests.object_digest(user_code.load_name(pathlib.Path(sys.argv[1]), 'Model')()))"
    )
    command, env = [sys.executable, "-c", program, code], os.environ | {"PYTHONHASHSEED": "7"}
    assert subprocess.check_output(command, env=env, text=True).strip() == found[0]
    edits = [(code, "= 2", "= 3"), (code, "+ 1", "- 1"), (weights, "1", "2")]
    for path, old, new in edits:
        path.write_text(path.read_text().replace(old, new))
        found.append(object_digest(load_name(code, "Model")()))
    sys.modules.pop(neighbour.stem).OFFSET = 2
    found.append(object_digest(sys.modules["counterprobe_user_model"].Model()))
    assert len(set(found) - {UNKNOWN}) == len(found)


def test_a_shared_value_counts_as_an_equal_one():
    row = ["a" * 2, b"b" * 2, {"c": np.arange(3)}, np.float32(1)]
    assert object_digest([row, row]) == object_digest([row, pickle.loads(pickle.dumps(row))])


def test_what_cannot_be_inspected_is_unknown():
    connection = sqlite3.connect(":memory:")
    assert object_digest(closure(connection)) == UNKNOWN
    connection.close()


def test_a_transformers_model_keeps_its_digest_through_use(tiny):
    from transformers import AutoModelForImageTextToText

    model = AutoModelForImageTextToText.from_pretrained(tiny("smolvlm"))
    before = object_digest(model)
    model(input_ids=torch.tensor([[1, 2]]), output_hidden_states=True)
    assert UNKNOWN != before == object_digest(model) == object_digest(copy.deepcopy(model))
    model.config.text_config.rms_norm_eps = 0.1
    assert object_digest(model) != before


def test_every_byte_of_a_folder_counts(tmp_path):
    (tmp_path / "adapter").mkdir()
    (tmp_path / "adapter" / "loop").symlink_to(tmp_path)
    path, content = tmp_path / "adapter" / "weights.bin", bytearray(1 << 20)
    found = set()
    for byte in (0, 70_001, -1):
        content[byte] = 1
        path.write_bytes(content)
        found.add(last := content_digest(tmp_path))
    (tmp_path / "README.md").write_text("A model card.")
    assert len(found) == 3
    assert content_digest(tmp_path) == last


def test_a_setting_is_described_and_never_copied():
    class Model:
        def __deepcopy__(self, memo):
            raise AssertionError

    values = [Probe(Model()), np.zeros((9, 2)), pd.DataFrame({"a": [1]}), [{"name": "secret"}]]
    described = as_json(values, short=True)
    assert described[0]["width"].endswith("Model")
    assert described[1:] == ["ndarray of 9 × 2", "DataFrame of 1 × 1", "list of 1"]
