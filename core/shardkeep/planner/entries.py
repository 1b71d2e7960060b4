"""The rows of a catalog: the leaves of a state, and its containers."""

from collections.abc import Iterable
from math import prod
from typing import Literal

from msgspec import Struct
from msgspec.structs import force_setattr

from shardkeep.planner.boxes import Shape
from shardkeep.planner.dtypes import ITEMSIZE
from shardkeep.planner.keys import Path

Kind = Literal["tensor", "value", "own"]
ContainerKind = Literal["list", "tuple", "deque", "ordered_dict", "optimizer"]


class TensorForm(Struct, frozen=True, gc=False, omit_defaults=True):
    """What a load needs, beyond the elements, to create a tensor that behaves as the saved one did."""

    parameter: bool = False
    requires_grad: bool = False
    strides: Shape | None = None
    """Set if the tensor was not contiguous, or shared its memory."""
    offset: int = 0
    memory: Path | None = None
    """If several tensors viewed one block of memory, the path of the first."""
    extent: int = 0
    """The number of elements in the block that `strides` and `offset` refer to."""


class Entry(Struct, frozen=True, gc=False, omit_defaults=True):
    """One leaf of the state.

    A `tensor` entry has a dtype and a global shape. A `value` entry is a Python object, stored as encoded
    bytes. An `own` entry stands for per-rank state: a subtree that each rank stores separately, with its own
    catalog.
    """

    path: Path
    dtype: str = ""
    shape: Shape = ()
    kind: Kind = "tensor"
    device: str = "cpu"
    """The type of device that the tensor was on."""
    alias: Path | None = None
    """For a tied tensor, the path of the entry that stores the data for both."""
    buffer: bool = False
    """Whether this is a module buffer. Replicas' buffers may differ, and the lowest rank's copy is saved."""
    layout: int = 0
    """An index into `Catalog.layouts`."""
    replica: int = 0
    """The position, among the ranks that hold a box, of the rank that writes the box's first part."""
    parts: int = 1
    """The number of parts that each box is split into, each written by a different holder."""
    holders: int | None = None
    """The ranks that had this entry, as an index into `Catalog.rank_sets`. None is all of them."""
    placements: tuple[int, ...] | None = None
    """For optimizer state that was not distributed like its DTensor parameter, how it was distributed.

    Each item is the dimension that a mesh dimension sharded, or -1. A plain tensor has no items.
    """
    converted: bool = False
    """Whether an optimizer's `state_dict` gave this tensor another dtype or device than its own copy had."""
    metadata: tuple[tuple[int, str], ...] | None = None
    """For an item of a module's state dict, what the submodules above it noted there, such as their versions.

    Each pair is the number of words of the key below a submodule, and that submodule's encoded notes.
    Submodules that noted only version 1 are left out. None means that the notes are unknown.
    """
    keep_float32: tuple[str, ...] = ()
    """The dtypes that this float32 tensor must not be converted to, as its model declares."""
    form: TensorForm | None = None
    """Only for a tensor that a load may have to create, such as optimizer state."""

    @property
    def nbytes(self) -> int:
        """The size of the whole tensor; 0 for other kinds."""
        return prod(self.shape) * ITEMSIZE[self.dtype] if self.dtype else 0


def intern_fields(entries: Iterable[Entry]) -> None:
    """Make equal dtypes and shapes share one object. Decoding makes a new one for every entry."""
    dtypes: dict[str, str] = {}
    shapes: dict[Shape, Shape] = {}
    for entry in entries:
        force_setattr(entry, "dtype", dtypes.setdefault(entry.dtype, entry.dtype))
        force_setattr(entry, "shape", shapes.setdefault(entry.shape, entry.shape))


class Container(Struct, frozen=True, gc=False, array_like=True):
    """An inner node of the state that is not a plain dict."""

    path: Path
    kind: ContainerKind
    length: int = 0
    """The number of items of a list, tuple or deque."""
    limit: int | None = None
    """A deque's `maxlen`."""
    groups: tuple[int, ...] = ()
    """The number of parameters in each of an optimizer's groups. Empty when the ranks' groups differ."""
