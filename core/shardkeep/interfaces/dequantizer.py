"""The dequantizer interface: how one quantization scheme stores its weights.

A dequantizer names the stored tensors of each weight, and decodes one small tile at a time. The format
validates those tensors, reads the parts that a shard needs, runs the threads, and crops and casts the result.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from shardkeep.planner.boxes import Box, Shape
from shardkeep.planner.entries import Entry

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class StoredPart:
    """One of the stored tensors of a quantized weight, such as its integer codes or its scales."""

    name: str
    dtypes: Collection[str]
    """The dtypes that the stored tensor may have."""
    covers: Shape
    """How much of the weight one element stands for, along each of the weight's dimensions.

    The part is thus a grid of `ceil(weight.shape / covers)` elements. Any other shape is an error,
    except that the file may leave out trailing dimensions of size 1.
    """
    shape: Shape | None = None
    """The shape in the file, for a scheme that stores the grid reshaped."""
    whole: bool = False
    """Whether `decode` gets all of the stored tensor, which has `shape`. `covers` is then not used.

    That suits a small part that is no grid, such as scales that an index chooses among.
    """


@dataclass(frozen=True)
class QuantizedWeight:
    """One weight of the model, and how to compute it from its stored parts."""

    name: str
    shape: Shape
    scheme: str
    """What `inspect` shows, such as "int4 group 128"."""
    parts: Sequence[StoredPart]
    decode: Callable[[Box, Sequence[Tensor], Tensor], None]
    """`decode(tile, parts, out)` writes the box `tile` of the weight to `out`, which is contiguous float32.

    `parts` holds, for each stored part, the elements that the tile needs. They may have any strides, and must
    not be modified. Several threads call `decode` at once.
    """
    block: Shape | None = None
    """Tiles start at a multiple of this shape, and end at one or at the weight's edge. None allows any tile.
    """
    transposed: bool = False
    """Whether the grids are stored, and given to `decode`, with their last two dimensions swapped."""


@dataclass(frozen=True)
class DequantizerContext:
    """The information about a checkpoint that `DequantizerBackend.weights` receives."""

    config: Mapping[str, Any]
    """The `quantization_config`."""
    tensors: Mapping[str, Entry]
    """Every stored tensor by name, with its `dtype` and `shape`."""
    options: Mapping[str, Any]
    read: Callable[[Sequence[str]], list[bytes]]
    """Returns the bytes of small tensors, such as stored shapes. One call for all names saves requests."""
    omit: Callable[[str], None]
    """Hides a stored tensor that the dequantized model does not need."""


@dataclass(frozen=True)
class DequantizerBackend:
    """A quantization scheme."""

    name: str
    """The `quant_method` to handle. Append `/` and a `format` or `quant_algo` to handle only that variant."""
    weights: Callable[[DequantizerContext], Iterable[QuantizedWeight]]
    """Finds the quantized weights, without importing torch. All other tensors are loaded unchanged."""
