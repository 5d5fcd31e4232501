"""Fingerprints that tell a resumed run whether its input is still the same."""

import hashlib
from pathlib import Path

from counterprobe.inputs.text import reading

_SAMPLED_BLOCKS = 256
_BLOCK = 1 << 16


def file_digest(path: Path) -> str:
    with reading(path), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def weights_digest(folder: Path) -> str:
    """A digest of a model folder's files, from evenly spaced blocks where a file is large."""
    digest = hashlib.sha256()
    for path in sorted(folder.iterdir()):
        if path.is_file() and not path.name.startswith(".") and path.suffix != ".md":
            size = path.stat().st_size
            digest.update(f"{path.name}:{size}".encode())
            with reading(path), path.open("rb") as file:
                for start in range(0, size, max(_BLOCK, size // _SAMPLED_BLOCKS)):
                    file.seek(start)
                    digest.update(file.read(_BLOCK))
    return digest.hexdigest()
