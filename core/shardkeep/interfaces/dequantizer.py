"""The dequantizer interface: how one quantization scheme stores its weights.

A dequantizer names the stored tensors of each weight, and does the arithmetic on one small tile. The
format checks those tensors, reads what a shard needs of them, runs the threads, crops and rounds.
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
    """One of the tensors that a weight is stored as: its codes, say, or its scales."""

    name: str
    dtypes: Collection[str]
    """The dtypes that it may have."""
    covers: Shape
    """How much of the weight one element stands for, along each of the weight's dimensions.

    The part is thus a grid of `ceil(weight.shape / covers)` elements. Any other shape is an error,
    except that the file may leave out trailing dimensions of size 1.
    """
    shape: Shape | None = None
    """The shape in the file, for a scheme that stores the grid reshaped."""


@dataclass(frozen=True)
class QuantizedWeight:
    """A tensor of the model, and how to compute it."""

    name: str
    shape: Shape
    scheme: str
    """What `inspect` shows, such as "int4 group 128"."""
    parts: Sequence[StoredPart]
    decode: Callable[[Box, Sequence[Tensor], Tensor], None]
    """`decode(tile, parts, out)` fills `out`, contiguous and float32, with that box of the weight.

    `parts` has the elements of each grid that the tile touches, with any strides, and not to be changed.
    It is called from several threads at once.
    """
    block: Shape | None = None
    """Tiles start at multiples of this, and end at one or at the weight's edge. None allows any tile."""
    transposed: bool = False
    """Whether the grids are stored, and given to `decode`, with their last two dimensions swapped."""


@dataclass(frozen=True)
class DequantizerContext:
    """What a dequantizer is told of a checkpoint."""

    config: Mapping[str, Any]
    """The `quantization_config`."""
    tensors: Mapping[str, Entry]
    """Every stored tensor by name, with its `dtype` and `shape`."""
    options: Mapping[str, Any]
    read: Callable[[Sequence[str]], list[bytes]]
    """The bytes of small tensors that describe others, such as stored shapes. Ask for all at once."""
    omit: Callable[[str], None]
    """Hide a stored tensor that means nothing to the dequantized model."""


@dataclass(frozen=True)
class DequantizerBackend:
    """A quantization scheme."""

    name: str
    """Its `quant_method`. With `/` and a `format` or `quant_algo` added, it takes over that variant alone."""
    weights: Callable[[DequantizerContext], Iterable[QuantizedWeight]]
    """Finds the quantized weights, without importing torch. All other tensors pass through."""
