"""Changing what a library does, for a while."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any


@contextmanager
def overriding(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Give one object or module another attribute. accelerate may have given it one already."""
    own = {name: vars(owner)[name]} if name in vars(owner) else {}
    vars(owner)[name] = value
    try:
        yield
    finally:
        del vars(owner)[name]
        vars(owner).update(own)


@contextmanager
def own_precision() -> Iterator[None]:
    """Autocast and TF32 keep three digits of float32. cuDNN uses TF32 unless it is told not to."""
    # A worker that has no use for torch never imports it.
    if (torch := sys.modules.get("torch")) is None:
        yield
        return
    backends = torch.backends
    with ExitStack() as stack:
        for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda", "mps")):
            stack.enter_context(torch.autocast(kind, enabled=False))
        # torch has newer switches too, and refuses to read the older ones once those are set.
        newer = []
        try:
            if (precision := torch.get_float32_matmul_precision()) != "highest":
                stack.callback(torch.set_float32_matmul_precision, precision)
                torch.set_float32_matmul_precision("highest")
        except RuntimeError:
            newer += [backends.cuda.matmul, backends.mkldnn.matmul]
        try:
            stack.callback(setattr, backends.cudnn, "allow_tf32", backends.cudnn.allow_tf32)
            backends.cudnn.allow_tf32 = False
        except RuntimeError:
            newer += [backends.cudnn.conv, backends.cudnn.rnn]
        for operation in newer:
            stack.callback(setattr, operation, "fp32_precision", operation.fp32_precision)
            operation.fp32_precision = "ieee"
        yield
