"""Tensor memory as bytes, and copies that work for every dtype and device."""

import contextlib
import ctypes
import math
import mmap
import sys
from collections.abc import Iterable
from typing import Any, NoReturn

import torch
from torch import Tensor

from shardkeep.errors import CheckpointError
from shardkeep.interfaces.store import Buffer
from shardkeep.planner.boxes import Shape
from shardkeep.planner.dtypes import ITEMSIZE


class _Dtypes(dict[str, torch.dtype]):
    def __missing__(self, name: str) -> NoReturn:
        if name in ITEMSIZE:
            raise CheckpointError(f"torch {torch.__version__} has no dtype {name}. Use a newer torch.")
        raise KeyError(name)


DTYPES = _Dtypes({name: getattr(torch, name) for name in ITEMSIZE if hasattr(torch, name)})
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# Few kernels exist for these, so they are moved as integers of the same width.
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
    """All memory from an address on. ctypes would keep a type alive for each length that we named."""

    _type_ = ctypes.c_ubyte
    _length_ = 1 << 62
    __slots__ = ("owner",)
    owner: Any


def address_space(owner: object) -> memoryview:
    """All memory, for `tensor_bytes` to cut many views from. Each of them keeps `owner` alive."""
    memory = _Memory.from_address(0)
    memory.owner = owner
    return memoryview(memory).cast("B")


def tensor_bytes(tensor: Tensor, space: memoryview | None = None) -> memoryview | None:
    """The tensor's own memory, if that holds its elements in row-major order.

    The view keeps the tensor alive. If `space` is given, its owner must.
    """
    plain = type(tensor) in _PLAIN and tensor.is_cpu and tensor.is_contiguous()
    if not plain or tensor.is_conj() or tensor.is_neg():
        return None
    size = tensor.nbytes
    if not size:
        return memoryview(bytearray())
    start = tensor.data_ptr()
    return (address_space(tensor) if space is None else space)[start : start + size]


def host_bytes(tensor: Tensor) -> memoryview:
    """The memory of a tensor that this module made."""
    view = tensor_bytes(tensor)
    assert view is not None
    return view


def bytes_as_tensor(data: Buffer, dtype: torch.dtype = torch.uint8) -> Tensor:
    """A flat tensor over a buffer that is not empty. One that is read-only is copied."""
    view = memoryview(data)
    return torch.frombuffer(bytearray(view) if view.readonly else view, dtype=torch.uint8).view(dtype)


def allocate(shape: Shape, dtype: torch.dtype) -> Tensor:
    """An uninitialised CPU tensor. Large ones ask for huge pages, which fill several times faster."""
    tensor = torch.empty(shape, dtype=dtype, device="cpu")
    if _madvise and tensor.nbytes >= 2 * _HUGE_PAGE:
        start = -(-tensor.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
        length = (tensor.data_ptr() + tensor.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
        _madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_HUGEPAGE)
    return tensor


def allocate_briefly(shape: Shape, dtype: torch.dtype) -> Tensor:
    """Like `allocate`, for a tensor that is soon dropped. The allocator would keep its memory, per thread."""
    size = math.prod(shape) * dtype.itemsize
    if size < _MAPPED:
        return allocate(shape, dtype)
    mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    if _madvise:
        with contextlib.suppress(OSError):
            mapping.madvise(mmap.MADV_HUGEPAGE)
    return bytes_as_tensor(memoryview(mapping), dtype).view(shape)


def new_buffer(size: int) -> memoryview:
    """Uninitialised bytes, aligned for any dtype."""
    return host_bytes(allocate_briefly((size,), torch.uint8))


def copy(target: Tensor, source: Tensor) -> None:
    """`target.copy_(source)`, unseen by autograd, from any thread."""
    usual = type(target) is Tensor and not (target.requires_grad or source.requires_grad)
    if usual and not target.is_inference() and target.dtype not in _OPAQUE:
        target.copy_(source)
        return
    with torch.inference_mode(target.is_inference()), torch.no_grad():
        if target.dtype == source.dtype and target.dtype in _OPAQUE:
            integers = _INTEGERS[target.element_size()]
            target, source = target.view(integers), source.view(integers)
        target.copy_(source)


def to_host(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """The tensor as a contiguous CPU tensor of `dtype`: itself, if it is one."""
    if tensor.dtype == dtype and tensor_bytes(tensor) is not None:
        return tensor
    host = allocate_briefly(tuple(tensor.shape), dtype)
    copy(host, tensor)
    return host


def synchronize(tensors: Iterable[Tensor]) -> None:
    """Wait for the work queued on these tensors' devices: I/O threads don't share the caller's streams."""
    for device in {tensor.device for tensor in tensors if not tensor.is_cpu}:
        wait = getattr(getattr(torch, device.type, None), "synchronize", None)
        if wait is not None:
            wait(device) if device.type != "mps" else wait()
