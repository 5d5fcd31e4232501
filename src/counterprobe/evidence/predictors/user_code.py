"""A user's own predictor, named as FILE.py:FUNCTION."""

import importlib.util
import re
import sys
from pathlib import Path

from counterprobe.errors import InputError
from counterprobe.evidence.predictors.interface import Predictor, describe_failure


def split_reference(reference: object) -> tuple[Path, str] | None:
    """The file and the function, or `None` for anything but such a reference."""
    if not isinstance(reference, str | Path):
        return None
    if not (found := re.fullmatch(r"(.+\.py)(?::(.*))?", str(reference))):
        return None
    if not found[2]:
        raise InputError(f"Name the function that returns the predictor, as {found[1]}:FUNCTION.")
    return Path(found[1]).expanduser().resolve(), found[2]


def load_predictor(path: Path, function: str) -> Predictor:
    """Run the file as Python runs a script, with its neighbours importable, and call `function`."""
    spec = importlib.util.spec_from_file_location(f"counterprobe_predictor_{path.stem}", path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    if str(path.parent) not in sys.path:
        sys.path.insert(0, str(path.parent))
    try:
        # Not the loader, whose bytecode cache misses an edit made within the same second.
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        raise InputError(f"{path} failed to run: {describe_failure(error)}") from error
    if not callable(getattr(module, function, None)):
        raise InputError(f"{path} has no function {function!r}. Check the name after the colon.")
    mend = "It must take no arguments and return the predictor, a callable (features, visible)."
    try:
        predictor = getattr(module, function)()
    except Exception as error:
        raise InputError(f"{path}: {function}() raised {describe_failure(error)} {mend}") from error
    if not callable(predictor):
        raise InputError(f"{path}: {function}() returned {type(predictor).__name__}. {mend}")
    return predictor
