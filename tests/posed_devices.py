"""GPUs for tests on a machine that has none.

`PosedDevices` labels CPU storages as `cuda:N` or `mps` and enforces what those devices do: tensors
on two devices do not mix, NumPy cannot read them, a CPU generator cannot fill them, and MPS has no
float64. Values stay real. It counts the calls that would make the host wait for the device. It
cannot show kernels, memory or rounding.
"""

import os
import traceback
import weakref
from collections import Counter
from contextlib import ExitStack, nullcontext
from types import SimpleNamespace
from unittest.mock import patch

import torch
import torch._dynamo  # An optimiser imports it, which fails while devices are posed.
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

CPU = torch.device("cpu")

_READS = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "equal", "allclose"}
# The size of their result depends on the values.
_SIZED_BY_VALUES = {
    "nonzero",
    "argwhere",
    "unique",
    "unique_consecutive",
    "masked_select",
    "bincount",
}
_ACROSS_DEVICES = {"copy_", "__set__", "_has_compatible_shallow_copy_type", "expand_as", "view_as"}
_PROPERTIES = SimpleNamespace(
    total_memory=1 << 34, major=8, minor=0, memory_clock_rate=10**6, memory_bus_width=384
)
_INDEXING = {"__getitem__", "__setitem__"}


class PosedDevices(TorchFunctionMode):
    """Within it, this machine has `count` devices of `kind`."""

    def __init__(self, kind="cuda", count=1):
        super().__init__()
        self.kind, self.count = kind, count
        self.syncs = Counter()
        """By call and calling module."""
        self.calls = Counter()
        """How many calls ran on each device."""
        self._labels = weakref.WeakKeyDictionary()

    def __enter__(self):
        gpus = self.count if self.kind == "cuda" else 0
        answers = {
            "cuda.is_available": gpus > 0,
            "cuda.device_count": gpus,
            "cuda.current_device": 0,
            "cuda.get_device_name": "posed GPU",
            "cuda.get_device_capability": (8, 0),
            "cuda.get_device_properties": _PROPERTIES,
            "cuda.memory_reserved": 0,
            "cuda.memory_allocated": 0,
            "mps.recommended_max_memory": 1 << 34,
            "cuda.mem_get_info": (1 << 34, 1 << 34),
            "cuda.is_bf16_supported": True,
            "cuda.is_current_stream_capturing": False,
            "cuda.get_rng_state": torch.get_rng_state(),
            "cuda.device": nullcontext(),
            "accelerator.current_accelerator": None,
            "backends.cudnn.is_acceptable": False,
            "backends.mps.is_available": self.kind == "mps",
            **dict.fromkeys(("cuda._lazy_init", "cuda.set_rng_state", "cuda.synchronize")),
        }
        self._patches = ExitStack()
        # A mode holds only in its own thread, and transformers would load weights in others.
        self._patches.enter_context(patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"))
        for name, answer in answers.items():
            self._patches.enter_context(patch(f"torch.{name}", lambda *_, a=answer, **__: a))
        return super().__enter__()

    def __exit__(self, *error):
        self._patches.close()
        return super().__exit__(*error)

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        if name == "__get__":
            return self._attribute(func, args[0])
        if name in ("to", "cpu", "cuda", "type_as") and isinstance(args[0], torch.Tensor):
            return self._move(name, args, kwargs)
        if func is torch.device and args and type(args[0]) is int:
            return func(self.kind, args[0])
        if name == "histc":
            # Only a GPU counts whole numbers.
            args = (self._move("to", (args[0], torch.float32), {}), *args[1:])
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        if name == "_parse_to" or (not tensors and kwargs.get("device") is None):
            return func(*args, **kwargs)
        device = self._common_device(name, args, tensors)
        if device != CPU:
            self._check(name, device, args, kwargs)
        if kwargs.get("device") is not None:
            device = self._named(kwargs["device"])
            kwargs["device"] = CPU if device.type == self.kind else device
        if device.type == self.kind and getattr(kwargs.get("generator"), "device", None) == CPU:
            raise RuntimeError(
                f"Expected a '{self.kind}' device type for generator but found 'cpu'"
            )
        if device.type == self.kind and name in ("tensor", "as_tensor") and not tensors:
            self._wait(name)
        self.calls[str(device)] += 1
        result = func(*args, **kwargs)
        given = {id(_storage(tensor)) for tensor in tensors if _has_storage(tensor)}

        def label(tensor):
            if not isinstance(tensor, torch.Tensor) or not _has_storage(tensor):
                return tensor
            if "device" in kwargs and name in ("as_tensor", "asarray"):
                return tensor if self._of(tensor) == device else self._label(tensor.clone(), device)
            return tensor if id(_storage(tensor)) in given else self._label(tensor, device)

        return tree_map(label, result) if device.type == self.kind or "device" in kwargs else result

    def _of(self, tensor):
        if not _has_storage(tensor):
            return tensor.device
        return self._labels.get(_storage(tensor), CPU)

    def _label(self, tensor, device):
        if device.type == "mps" and tensor.dtype == torch.float64:
            raise TypeError("Cannot convert a MPS Tensor to float64 dtype")
        if device.type == self.kind:
            self._labels[_storage(tensor)] = device
        return tensor

    def _named(self, device):
        device = (
            torch.device(self.kind, device) if isinstance(device, int) else torch.device(device)
        )
        return torch.device(self.kind, device.index or 0) if device.type == self.kind else device

    def _attribute(self, getter, tensor):
        name, device = getattr(getter.__self__, "__name__", ""), self._of(tensor)
        if name == "device":
            return device
        if name in ("is_cpu", "is_cuda", "is_mps"):
            return name == f"is_{device.type}"
        found = getter(tensor)
        # Autograd makes gradients out of this mode's sight.
        return self._label(found, device) if name == "grad" and found is not None else found

    def _move(self, name, args, kwargs):
        tensor, copy = args[0], kwargs.pop("copy", False)
        now = self._of(tensor)
        if name in ("cpu", "cuda"):
            device, dtype = self._named(args[1] if args[1:] else name), None
        elif args[1:] and isinstance(args[1], torch.Tensor):
            device, dtype = self._of(args[1]), args[1].dtype
        else:
            values = [*args[1:], *kwargs.values()]
            places = [v for v in values if isinstance(v, str | torch.device) or type(v) is int]
            device = self._named(places[0]) if places else now
            dtype = next((value for value in values if isinstance(value, torch.dtype)), None)
        # A copy in either direction waits.
        if CPU in (now, device) and self.kind in (now.type, device.type):
            self._wait(name)
        real = CPU if device.type == self.kind else device
        return self._label(tensor.to(real, dtype, copy=copy or device != now), device)

    def _common_device(self, name, args, tensors):
        if not tensors:
            return CPU
        first = self._of(tensors[0])
        if name in _ACROSS_DEVICES or name.startswith("new_"):
            return first
        # A number on the CPU mixes with anything, and so does an index.
        found = {self._of(tensor) for tensor in tensors if tensor.ndim or self._of(tensor) != CPU}
        if name in _INDEXING:
            indexes = {self._of(t) for t in tree_leaves(args[1]) if isinstance(t, torch.Tensor)}
            by_slice = name == "__setitem__" and not indexes
            values = [
                t for t in args[2:] if isinstance(t, torch.Tensor) and t.ndim and not by_slice
            ]
            found = {first, *(indexes - {CPU}), *map(self._of, values)}
        if name in ("_pack_padded_sequence", "_pad_packed_sequence", "gru"):
            found = {first}
        if len(found) > 1:
            listed = " and ".join(sorted(map(str, found)))
            raise RuntimeError(
                f"Expected all tensors to be on the same device: {name} has {listed}"
            )
        return next(iter(found), CPU)

    def _check(self, name, device, args, kwargs):
        if name in ("numpy", "__array__") and not kwargs.get("force"):
            raise TypeError(f"can't convert {device} device type tensor to numpy")
        masked = name == "__getitem__" and any(
            isinstance(index, torch.Tensor) and index.dtype == torch.bool and self._of(index) != CPU
            for index in tree_leaves(args[1])
        )
        if masked or name in _READS | _SIZED_BY_VALUES or (name == "where" and len(args) == 1):
            self._wait(name)

    def _wait(self, name):
        frames = (frame for frame, _ in traceback.walk_stack(None))
        modules = (frame.f_globals.get("__name__", "") for frame in frames)
        caller = next(m for m in modules if m != __name__ and m.partition(".")[0] != "torch")
        self.syncs[f"{name} in {caller}"] += 1


def _storage(tensor):
    # transformers builds some attention masks under vmap.
    while torch._C._functorch.is_batchedtensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor.untyped_storage()


def _has_storage(tensor):
    return tensor.layout == torch.strided and not tensor.is_meta
