"""How transformers reads a checkpoint."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from safetensors import safe_open
from transformers.utils import logging


@contextmanager
def lean_loading() -> Iterator[None]:
    """Load without log noise, and without holding the whole file in memory beside the weights."""
    level, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    # Missing weights become an error, so transformers' table of them would only bury it.
    logging.set_verbosity_error()
    if not sys.stderr.isatty():
        logging.disable_progress_bar()
    try:
        with patch("transformers.modeling_utils.safe_open", _read_instead_of_mapping):
            yield
    finally:
        logging.set_verbosity(level)
        if had_bars:
            logging.enable_progress_bar()


def _read_instead_of_mapping(*args: Any, **options: Any) -> Any:
    # A mapped file stays resident until its last tensor is converted; there is no option for it.
    return safe_open(*args, **options | {"backend": "pread"})
