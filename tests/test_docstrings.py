"""The examples in docstrings print what they show."""

import doctest
import importlib
from pathlib import Path

import pytest

import counterprobe

SOURCE = Path(counterprobe.__file__).parents[1]
WITH_EXAMPLES = sorted(
    ".".join(file.relative_to(SOURCE).with_suffix("").parts).removesuffix(".__init__")
    for file in SOURCE.glob("counterprobe/**/*.py")
    if b">>> " in file.read_bytes()
)


@pytest.mark.parametrize("module", WITH_EXAMPLES)
def test_examples(module):
    failed, tried = doctest.testmod(importlib.import_module(module))
    assert tried and not failed
