"""The rows of a catalog: the leaves of a state, and its containers."""

from math import prod
from typing import Literal

from msgspec import Struct

from shardkeep.planner.boxes import Shape
from shardkeep.planner.dtypes import ITEMSIZE
from shardkeep.planner.keys import Path

Kind = Literal["tensor", "value", "own"]
ContainerKind = Literal["list", "tuple", "deque", "ordered_dict", "optimizer"]


class Entry(Struct, frozen=True, gc=False, omit_defaults=True):
    """One leaf of the state.

    A `tensor` has a dtype and a global shape. A `value` is any Python object, as encoded bytes. An
    `own` entry stands for a subtree that each holder keeps for itself, in a catalog of its own.
    """

    path: Path
    dtype: str = ""
    shape: Shape = ()
    kind: Kind = "tensor"
    device: str = "cpu"
    """The type of device that the tensor was on."""
    alias: Path | None = None
    """The entry that this one is tied to, which holds the bytes for both."""
    buffer: bool = False
    """A module buffer: its copies are not compared, and the lowest rank's is taken."""
    layout: int = 0
    """An index into `Catalog.layouts`."""
    replica: int = 0
    """Which of a box's holders is in charge of its first part."""
    parts: int = 1
    """How many holders share each box."""
    holders: int | None = None
    """The ranks that had this entry, as an index into `Catalog.rank_sets`. None is all of them."""

    @property
    def nbytes(self) -> int:
        """The size of the whole tensor; 0 for other kinds."""
        return prod(self.shape) * ITEMSIZE[self.dtype] if self.dtype else 0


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
