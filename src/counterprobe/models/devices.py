"""Where a model runs, and what to do when it does not fit."""

import ctypes
import os
import sys
from contextlib import suppress
from pathlib import Path

import torch

from counterprobe.errors import InputError

_OWN_GROUPS, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def gpu_count() -> int:
    """The CUDA devices that can be used. `device_count` also counts those with too old a driver."""
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def resolve_device(name: str) -> torch.device:
    """The device called `name`; `auto` is the first of CUDA, MPS and the CPU."""
    counts = {
        "cuda": gpu_count(),
        "mps": int(torch.backends.mps.is_available()),
        "cpu": 1,
    }
    available = [kind for kind, count in counts.items() if count]
    wanted = name.strip().lower()
    kind, _, index = (available[0] if wanted == "auto" else wanted).partition(":")
    if kind == "cuda" and torch.cuda.device_count() and not counts["cuda"]:
        raise InputError(
            f"This machine has a GPU, but torch {torch.__version__} cannot use it, most often "
            "because the NVIDIA driver is older than torch's CUDA. Update the driver, install a "
            "torch built for it, or use --device cpu."
        )
    if not (index or "0").isdecimal() or int(index or 0) >= counts.get(kind, 0):
        raise InputError(
            f"The device {name!r} is not on this machine. Use auto or {' or '.join(available)}."
        )
    return torch.device(kind, int(index)) if index else torch.device(kind)


def memory_of(device: torch.device) -> float:
    """The most bytes that a model can have there. Docker and Slurm allow less than the machine."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    if not hasattr(os, "sysconf"):
        return float("inf")
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for line in _OWN_GROUPS.read_text().splitlines() if _OWN_GROUPS.exists() else ():
        own = Path(line.split(":", 2)[2].lstrip("/"))
        for group in (own, *own.parents):
            for file in (group / "memory.max", "memory" / group / "memory.limit_in_bytes"):
                # Each version of cgroups has one of the files, which says "max" for no limit.
                with suppress(OSError, ValueError):
                    limits.append(int((_CGROUPS / file).read_text()))
    return min(limits)


def is_out_of_memory(error: BaseException) -> bool:
    """Only CUDA has a class for it; the CPU and MPS allocators say so in a RuntimeError."""
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    signs = ("out of memory", "can't allocate memory", "Invalid buffer size")
    return isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)


def release_freed_memory() -> None:
    """Passes of uneven sizes leave holes in glibc's heap, which otherwise stay resident."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
