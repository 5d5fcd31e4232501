"""Random streams that depend on what is drawn for, never on when or where."""

import hashlib
import json

import numpy as np


def random_stream(seed: int, *identity: str | int) -> np.random.Generator:
    """A generator fixed by `seed` and `identity`, so order and worker count cannot change it."""
    parts = [part if isinstance(part, str) else int(part) for part in (seed, *identity)]
    digest = hashlib.sha256(json.dumps(parts).encode()).digest()
    return np.random.default_rng(int.from_bytes(digest))
