"""Allocates tensors, views their memory as bytes, and copies them for every dtype and device."""

import contextlib
import ctypes
import math
import mmap
import sys
from typing import Any, NoReturn

import torch
from torch import Tensor

from shardkeep.errors import CheckpointError
from shardkeep.interfaces.store import Buffer
from shardkeep.planner.boxes import Shape
from shardkeep.planner.dtypes import ITEMSIZE
from shardkeep.tensors.devices import device_of


class _Dtypes(dict[str, torch.dtype]):
    def __missing__(self, name: str) -> NoReturn:
        if name in ITEMSIZE:
            raise CheckpointError(f"torch {torch.__version__} has no dtype {name}. Use a newer torch.")
        raise KeyError(name)


DTYPES = _Dtypes({name: getattr(torch, name) for name in ITEMSIZE if hasattr(torch, name)})
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# torch has few kernels for these dtypes, so `copy` moves them as integers of the same width.
_OPAQUE = {
    dtype
    for name, dtype in DTYPES.items()
    if name.startswith(("bits", "float4", "float8", "uint")) or name[3:] in tuple("1234567")
} - {torch.uint8}
_PLAIN = (Tensor, torch.nn.Parameter)
_HUGE_PAGE = 2 << 20
_MAPPED = 256 << 10
_madvise = ctypes.CDLL(None).madvise if sys.platform == "linux" else None


class _Memory(ctypes.Array[ctypes.c_ubyte]):
    """A ctypes array that spans the whole address space.

    One type serves all tensors, because ctypes would create and keep a new type for every array length.
    """

    _type_ = ctypes.c_ubyte
    _length_ = 1 << 62
    __slots__ = ("owner",)
    owner: Any


def address_space(owner: object) -> memoryview:
    """Return a view of the whole address space, to slice by address. Slices keep `owner` alive."""
    memory = _Memory.from_address(0)
    memory.owner = owner
    return memoryview(memory).cast("B")


def has_plain_bytes(tensor: Tensor) -> bool:
    """Whether the host memory at `data_ptr` holds exactly the tensor's elements, in order."""
    plain = type(tensor) in _PLAIN and tensor.is_cpu and tensor.is_contiguous()
    return plain and not tensor.is_conj() and not tensor.is_neg()


def tensor_bytes(tensor: Tensor) -> memoryview | None:
    """Return a zero-copy byte view of a plain, contiguous CPU tensor, or None for any other tensor.

    The view keeps the tensor alive.
    """
    if not has_plain_bytes(tensor):
        return None
    size = tensor.nbytes
    if not size:
        return memoryview(bytearray())
    start = tensor.data_ptr()
    return address_space(tensor)[start : start + size]


def host_bytes(tensor: Tensor) -> memoryview:
    """Like `tensor_bytes`, for a tensor known to be contiguous and on the CPU, such as one from `to_host`."""
    view = tensor_bytes(tensor)
    assert view is not None
    return view


def bytes_as_tensor(data: Buffer, dtype: torch.dtype = torch.uint8) -> Tensor:
    """Return a 1-D tensor over a non-empty buffer. A read-only buffer is copied first."""
    view = memoryview(data)
    return torch.frombuffer(bytearray(view) if view.readonly else view, dtype=torch.uint8).view(dtype)


def allocate(shape: Shape, dtype: torch.dtype) -> Tensor:
    """Allocate an uninitialised CPU tensor. A large one asks for huge pages, which fill faster."""
    tensor = torch.empty(shape, dtype=dtype, device="cpu")
    if _madvise and tensor.nbytes >= 2 * _HUGE_PAGE:
        start = -(-tensor.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
        length = (tensor.data_ptr() + tensor.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
        _madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_HUGEPAGE)
    return tensor


def allocate_temporary(shape: Shape, dtype: torch.dtype, bound_for: Tensor | None = None) -> Tensor:
    """Like `allocate`, for a short-lived tensor.

    If it is copied to or from the tensor `bound_for` on an accelerator, it is pinned. Otherwise a large one
    gets its own anonymous mapping, which returns to the OS when it is freed. malloc would keep the memory in
    a per-thread arena.
    """
    if bound_for is not None and not bound_for.is_cpu and device_of(bound_for.device).has_streams:
        return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=True)
    size = math.prod(shape) * dtype.itemsize
    if size < _MAPPED:
        return allocate(shape, dtype)
    mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    if _madvise:
        with contextlib.suppress(OSError):
            mapping.madvise(mmap.MADV_HUGEPAGE)
    return bytes_as_tensor(memoryview(mapping), dtype).view(shape)


def new_buffer(size: int, bound_for: Tensor | None = None) -> memoryview:
    """Allocate `size` uninitialised bytes, aligned for any dtype, as `allocate_temporary` does."""
    return host_bytes(allocate_temporary((size,), torch.uint8, bound_for))


def copy(target: Tensor, source: Tensor, *, non_blocking: bool = False) -> None:
    """Do `target.copy_(source)` without autograd, for any dtype, and also into an inference tensor."""
    usual = type(target) is Tensor and not (target.requires_grad or source.requires_grad)
    crosses = target.is_cpu != source.is_cpu
    if usual and not crosses and not target.is_inference() and target.dtype not in _OPAQUE:
        target.copy_(source)
        return
    with torch.inference_mode(target.is_inference()), torch.no_grad():
        if target.dtype == source.dtype and target.dtype in _OPAQUE:
            integers = _INTEGERS[target.element_size()]
            target, source = target.view(integers), source.view(integers)
        target.copy_(_in_one_run(source, target) if crosses else source, non_blocking=non_blocking)


def _in_one_run(source: Tensor, target: Tensor) -> Tensor:
    """Return `source` in a form that crosses between the host and a device as it is, or already has.

    torch would convert or gather it on the host, through pageable memory.
    """
    converts = source.dtype != target.dtype
    if target.is_cpu:
        if converts or not source.is_contiguous():
            return torch.empty(source.shape, dtype=target.dtype, device=source.device).copy_(source)
        return source
    if not source.is_contiguous():
        source = allocate_temporary(tuple(source.shape), source.dtype, target).copy_(source)
    return source.to(target.device) if converts or not target.is_contiguous() else source


def clear(tensor: Tensor) -> None:
    """Set every bit of a tensor to zero, as `copy` would write to it."""
    zero = torch.zeros(tensor.element_size(), dtype=torch.uint8, device=tensor.device).view(tensor.dtype)
    copy(tensor, zero.reshape(()))


def to_host(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the tensor as a contiguous CPU tensor of `dtype`, copying it only if it is not one already."""
    if tensor.dtype == dtype and tensor_bytes(tensor) is not None:
        return tensor
    host = allocate_temporary(tuple(tensor.shape), dtype, tensor)
    copy(host, tensor)
    return host
