"""A stand-in for an accelerator that is not CUDA.

`on_device(tensor)` gives a tensor on the device "standin", whose memory can't be reached through a
pointer or NumPy: as with a real one, only torch's operators move its data. `to_cpu` brings it back.
Creating the device is for good, so use it in pool ranks and end with `ranks.close()`.
"""

import sys
import types
from collections import Counter

import torch
from torch.utils import backend_registration
from torch.utils._pytree import tree_map

NAME = "standin"
calls = Counter()
"""How often the device was synchronized, and how many bytes have left it."""


class DeviceTensor(torch.Tensor):
    @staticmethod
    def __new__(cls, memory):
        tensor = torch.Tensor._make_wrapper_subclass(
            cls,
            memory.shape,
            memory.stride(),
            memory.storage_offset(),
            dtype=memory.dtype,
            device=f"{NAME}:0",
        )
        tensor.memory = memory
        return tensor

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __repr__(self):
        return f"DeviceTensor({self.memory})"

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        leaves = kwargs.get("device") is not None and kwargs["device"].type == "cpu"
        if "device" in kwargs:
            kwargs["device"] = torch.device("cpu")
        inner_args, inner_kwargs = tree_map(lambda a: a.memory if isinstance(a, cls) else a, (args, kwargs))
        result = operator(*inner_args, **inner_kwargs)
        if leaves or (operator is torch.ops.aten.copy_.default and not isinstance(args[0], cls)):
            calls["bytes to host"] += result.nbytes
            return result
        if result is inner_args[0] and operator._schema.is_mutable:
            return args[0]
        return tree_map(lambda r: cls(r) if isinstance(r, torch.Tensor) else r, result)


class _Module:
    generator = torch.Generator()

    def is_available(self):
        return True

    is_initialized = is_available

    def current_device(self):
        return 0

    def device_count(self):
        return 1

    def _is_in_bad_fork(self):
        return False

    def manual_seed_all(self, seed):
        self.generator.manual_seed(seed)

    def get_rng_state(self):
        return self.generator.get_state()

    def set_rng_state(self, state):
        self.generator.set_state(state)

    def synchronize(self, device=None):
        calls["synchronize"] += 1


class _NoCuda(types.ModuleType):
    def __getattr__(self, name):
        raise AssertionError(f"torch.cuda.{name} was touched")


_library = None


def install():
    """Create the device."""
    global _library
    if _library is not None:
        return
    backend_registration._setup_privateuseone_for_python_backend(NAME, _Module())
    _library = torch.library.Library("aten", "IMPL")
    for name, make in {
        "empty.memory_format": lambda size, dtype=None, **_: torch.empty(size, dtype=dtype),
        "empty_strided": lambda size, stride, dtype=None, **_: torch.empty_strided(size, stride, dtype=dtype),
    }.items():
        _library.impl(name, lambda *a, make=make, **k: DeviceTensor(make(*a, **k)), "PrivateUse1")


def forbid_cuda():
    """From here on, any use of `torch.cuda` raises."""
    torch.cuda = sys.modules["torch.cuda"] = _NoCuda("torch.cuda")


def on_device(tensor):
    install()
    return DeviceTensor(tensor.detach().clone())


def to_cpu(tensor):
    assert tensor.device.type == NAME
    return tensor.memory
