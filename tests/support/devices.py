"""A stand-in for an accelerator, which behaves like CUDA where a checkpoint could tell the difference.

Its tensors are plain `torch.Tensor`s, so they take the branches that a GPU's take. Their addresses lead to no
memory. An operator only joins the queue of the current stream, and runs when something waits for that stream.
A copy to the host is queued only if it is `non_blocking`, dense, of one dtype and into pinned memory.

Creating the device is for good, so use it in pool ranks and end with `ranks.close()`.
"""

import ctypes
import itertools
import sys
import threading
import types
import weakref
from collections import Counter, deque
from contextlib import contextmanager, nullcontext

import torch
from torch.utils import backend_registration, dlpack
from torch.utils._pytree import tree_leaves, tree_map_only

NAME = "standin"
calls = Counter()
"""How often the host waited, and how many bytes crossed in "pinned" and in "pageable" memory."""
pinned = {}
"""The size of each registered range of host memory, by its address."""

_aten = torch.ops.aten
_CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_DLPACK_EXTENSION_DEVICE = 12
_addresses = itertools.count(1 << 60, 1 << 36)
_memory, _cached_pinned, _streams = {}, {}, []
_local = threading.local()
_library = None


class Stream:
    def __init__(self, device=None):
        self.queue = deque()
        self._lock = threading.RLock()
        _streams.append(self)

    def synchronize(self):
        calls["waits"] += 1
        with self._lock, torch.inference_mode():
            while self.queue:
                self.queue.popleft()()


class _Runtime:
    """The two calls of `torch.cuda.cudart()` that pin memory."""

    def cudaHostRegister(self, address, size, flags):
        assert address not in pinned
        pinned[address] = size
        return 0

    def cudaHostUnregister(self, address):
        ctypes.string_at(address, 1)
        del pinned[address]
        return 0


# The base is absent before torch 2.10, where the tests that install the device are skipped.
class _Module(getattr(backend_registration, "_DummyBackendModule", object)):
    generator = torch.Generator()
    Stream, cudart, default = Stream, _Runtime, Stream()

    def manual_seed_all(self, seed):
        self.generator.manual_seed(seed)

    def get_rng_state(self):
        return self.generator.get_state()

    def set_rng_state(self, state):
        self.generator.set_state(state)

    def device(self, device):
        return nullcontext()

    def current_stream(self, device=None):
        return getattr(_local, "stream", self.default)

    @contextmanager
    def stream(self, stream):
        before, _local.stream = self.current_stream(), stream
        try:
            yield
        finally:
            _local.stream = before

    def synchronize(self, device=None):
        for stream in _streams:
            stream.synchronize()


def _wrapped(host):
    """Return a device tensor with the storage and the strides of `host`."""
    storage = host.untyped_storage()
    size = -(-storage.nbytes() // host.element_size())
    capsule = dlpack.to_dlpack(torch.empty(1, dtype=torch.uint8).expand(size * host.element_size()))
    get_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    fields = get_pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
    address = next(_addresses) if size else 0
    ctypes.c_uint64.from_address(fields).value = address
    ctypes.c_int32.from_address(fields + 8).value = _DLPACK_EXTENSION_DEVICE
    ctypes.c_int64.from_address(ctypes.c_uint64.from_address(fields + 32).value).value = 1
    flat = dlpack.from_dlpack(capsule)
    if size:
        _memory[address] = storage
        weakref.finalize(flat.untyped_storage(), _memory.pop, address)
    return flat.view(host.dtype).as_strided(host.shape, host.stride(), host.storage_offset()).data


def _unwrapped(tensor):
    if tensor.device.type != NAME:
        return tensor
    host = torch.empty(0, dtype=tensor.dtype)
    if not tensor.numel():
        return host.view(tensor.shape)
    storage = _memory[tensor.untyped_storage().data_ptr()]
    return host.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def _is_pinned(tensor):
    ranges = [*pinned.items(), *_cached_pinned.items()]
    return any(start <= tensor.data_ptr() < start + size for start, size in ranges)


def _copy(source, target, non_blocking=False):
    stream = torch.standin.current_stream()
    to, origin = _unwrapped(target).detach(), _unwrapped(source).detach()
    stream.queue.append(lambda: to.copy_(origin))
    if host := [tensor for tensor in (source, target) if tensor.is_cpu]:
        dense = source.dtype == target.dtype and source.is_contiguous() and target.is_contiguous()
        direct = dense and _is_pinned(host[0])
        calls["pinned" if direct else "pageable"] += host[0].nbytes
        calls["bytes to host"] += target.nbytes * target.is_cpu
        if not (direct and non_blocking):
            stream.synchronize()
    return target


def _run(operator, *args, **kwargs):
    if operator.is_view or operator.overloadpacket in (_aten.set_, _aten._reshape_alias):
        return operator.redispatch(_CPU_KERNEL, *args, **kwargs)
    if operator is _aten._copy_from.default:
        return _copy(*args, **kwargs)
    if operator is _aten.resize_.default:
        return args[0].set_(_wrapped(torch.empty(args[1], dtype=args[0].dtype)))
    stream = torch.standin.current_stream()
    host_args, host_kwargs = tree_map_only(torch.Tensor, _unwrapped, (args, kwargs))
    if "device" in kwargs:
        host_kwargs["device"] = torch.device("cpu")
    written = kwargs.get("out", args[0]) if operator._schema.is_mutable else None
    if isinstance(written, torch.Tensor) and written.numel():
        stream.queue.append(lambda: operator.overloadpacket(*host_args, **host_kwargs))
        if torch.Tag.nondeterministic_seeded in operator.tags:
            # A real generator advances when the operator is queued.
            stream.synchronize()
        return written
    if any(isinstance(leaf, torch.Tensor) for leaf in tree_leaves((args, kwargs))):
        # The shape of the result is not known beforehand, so the stream runs now.
        calls["waits"] -= operator is not _aten._local_scalar_dense.default
        stream.synchronize()
    result = tree_map_only(torch.Tensor, _wrapped, operator(*host_args, **host_kwargs))
    return result if written is None else written.set_(result)


def install():
    """Create the device."""
    global _library
    if _library is not None:
        return
    backend_registration._setup_privateuseone_for_python_backend(NAME, _Module())
    _library = torch.library.Library("_", "IMPL")
    _library.fallback(_run, "PrivateUse1")
    empty = torch.empty

    def maybe_pinned(*shape, pin_memory=False, **keywords):
        tensor = empty(*shape, **keywords)
        if pin_memory:
            _cached_pinned[tensor.data_ptr()] = tensor.nbytes
            weakref.finalize(tensor.untyped_storage(), _cached_pinned.pop, tensor.data_ptr(), None)
        return tensor

    torch.empty = maybe_pinned


@contextmanager
def stuck(stream):
    """In the block, `stream` runs nothing, like one whose collective waits for a dead rank."""
    freed = threading.Event()
    stream.queue.append(freed.wait)
    try:
        yield
    finally:
        freed.set()


class _NoCuda(types.ModuleType):
    def __getattr__(self, name):
        raise AssertionError(f"torch.cuda.{name} was touched")


def forbid_cuda():
    """From here on, any use of `torch.cuda` raises."""
    torch.cuda = sys.modules["torch.cuda"] = _NoCuda("torch.cuda")


def on_device(tensor):
    install()
    return _wrapped(tensor.detach().clone())


def to_cpu(tensor):
    assert tensor.device.type == NAME
    torch.standin.synchronize()
    return _unwrapped(tensor)
