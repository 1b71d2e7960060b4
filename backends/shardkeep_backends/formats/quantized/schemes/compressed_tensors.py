"""The `compressed-tensors` dequantizer: FP8, INT8, integers packed into int32 words, and NVFP4."""

import re
import struct
from collections.abc import Iterator, Mapping
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from shardkeep.backend import (
    BackendError,
    CorruptCheckpointError,
    DequantizerContext,
    QuantizedWeight,
    Shape,
    StoredPart,
)
from shardkeep_backends.formats.quantized.patterns import Patterns
from shardkeep_backends.formats.quantized.schemes.layouts import (
    FLOATS,
    FP8,
    kernel,
    matrix_cell,
    matrix_shape,
    nvfp4,
    per_tensor_cell,
)

_UNPACKED = ("float-quantized", "int-quantized", "naive-quantized")
_PACKED, _NVFP4, _DENSE, _MIXED = "pack-quantized", "nvfp4-pack-quantized", "dense", "mixed-precision"
_MOST_DIMENSIONS = 8
_Size = Annotated[int, Meta(ge=1)]
_Sides = Annotated[str, Meta(pattern=r"^[1-9]\d{0,8}x[1-9]\d{0,8}$")]
"""A block's size as older versions of compressed-tensors wrote it, such as "128x128"."""


class _Settings(Struct, frozen=True):
    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    strategy: str | None = None
    group_size: int | None = None
    block_structure: tuple[_Size, _Size] | _Sides | None = None

    @property
    def block(self) -> tuple[int, ...] | None:
        sides = self.block_structure
        return tuple(map(int, sides.split("x"))) if isinstance(sides, str) else sides


class _Group(Struct):
    targets: list[str]
    weights: _Settings | None = None
    format: str | None = None


class _Config(Struct):
    config_groups: dict[str, _Group] | None = None
    format: str | None = None
    quantization_status: str | None = None
    sparsity_config: dict[str, Any] | None = None
    transform_config: dict[str, Any] | None = None


_Scheme = tuple[str, _Settings]
"""The name of a compression format, and its weight quantization settings."""


def weights(context: DequantizerContext) -> Iterator[QuantizedWeight]:
    config = msgspec.convert(context.config, _Config)
    targets = _Targets(_schemes(config))
    tensors = context.tensors
    if reordering := next((name for name in tensors if name.endswith("weight_g_idx")), None):
        raise BackendError(f'Groups in activation order (actorder "group", in {reordering}) are not read.')
    # A model saved after calibration but before compression has unquantized weights and unused scales.
    uncompressed = config.format == _DENSE or config.quantization_status in ("frozen", "calibration")
    shapes = _stored_shapes(context)
    for stored, entry in tensors.items():
        name = stored.removesuffix("_packed")
        if name.rpartition(".")[2] != "weight":
            continue
        if name == stored and entry.dtype not in (*FP8, "int8"):
            for suffix in ("_scale", "_zero_point", "_global_scale") if uncompressed else ():
                context.omit(name + suffix)
            continue
        format, settings = targets.scheme_of(name)
        if (format in _UNPACKED) != (name == stored) or format == _DENSE:
            raise CorruptCheckpointError(f"{stored} ({entry.dtype}) is not how {format} stores a weight.")
        if format == _NVFP4:
            context.omit(f"{name}_shape")
            yield nvfp4(context, name, stored, f"{name}_global_scale", divide=True)
        elif format == _PACKED:
            yield _packed(context, name, settings, shapes.get(f"{name}_shape"))
        else:
            yield _unpacked(context, name, settings)


def _schemes(config: _Config) -> dict[str, _Scheme]:
    """Return the scheme of each target in the config. Raises for sparse, rotated or unsupported formats."""
    if (sparsity := (config.sparsity_config or {}).get("format") or _DENSE) != _DENSE:
        raise BackendError(
            f"The compressed-tensors dequantizer does not read the sparse format {sparsity!r}."
        )
    if (config.transform_config or {}).get("config_groups"):
        raise BackendError("Its weights are rotated (transform_config), which the dequantizer does not undo.")
    schemes: dict[str, _Scheme] = {}
    for group in (config.config_groups or {}).values():
        if (settings := group.weights) is None:
            continue
        format = group.format or config.format or _MIXED
        widths = {_PACKED: [("int", 4), ("int", 8)], _NVFP4: [("float", 4)]}.get(format)
        if format not in (*_UNPACKED, _PACKED, _NVFP4, _DENSE):
            raise BackendError(f"The compressed-tensors dequantizer does not read the format {format!r}.")
        if (widths and (settings.type, settings.num_bits) not in widths) or (
            format == _NVFP4 and not settings.symmetric
        ):
            kind = f"{'' if settings.symmetric else 'asymmetric '}{settings.type}{settings.num_bits}"
            raise BackendError(f"The compressed-tensors dequantizer does not read {kind} as {format}.")
        schemes |= dict.fromkeys(group.targets, (format, settings))
    return schemes


class _Targets:
    def __init__(self, schemes: Mapping[str, _Scheme]) -> None:
        self._schemes = schemes
        self._only = next(iter(schemes.values())) if len(set(schemes.values())) == 1 else None
        patterns = sorted(target.removeprefix("re:") for target in schemes if target.startswith("re:"))
        self._patterns = Patterns(() if self._only else patterns)

    def scheme_of(self, name: str) -> _Scheme:
        """Return a weight's scheme. Like compressed-tensors, match by module name, then regex, then class."""
        module = name.removesuffix("weight").removesuffix(".")
        if scheme := self._schemes.get(module, self._only):
            return scheme
        if (pattern := self._patterns.first_match(module)) is not None:
            return self._schemes[f"re:{pattern}"]
        # The files do not record module classes, so recognize embeddings by name and assume Linear otherwise.
        embeds = re.search("embed|wte|wpe", module.rpartition(".")[2])
        kind = "Embedding" if embeds and "Embedding" in self._schemes else "Linear"
        if kind not in self._schemes:
            raise CorruptCheckpointError(
                f"{name} is quantized, but none of the config_groups names its module."
            )
        return self._schemes[kind]


def _stored_shapes(context: DequantizerContext) -> dict[str, Shape]:
    """Read the `weight_shape` tensors, which hold the original shapes of packed weights."""
    names = [
        name
        for name, entry in context.tensors.items()
        if name.endswith("weight_shape") and entry.dtype in ("int32", "int64")
        if len(entry.shape) == 1 and entry.shape[0] <= _MOST_DIMENSIONS
    ]
    entries = [context.tensors[name] for name in names]
    layouts = [f"<{entry.shape[0]}{'i' if entry.dtype == 'int32' else 'q'}" for entry in entries]
    return dict(zip(names, map(struct.unpack, layouts, context.read(names)), strict=True))


def _cell(context: DequantizerContext, name: str, shape: Shape, settings: _Settings) -> tuple[str, Shape]:
    """Return a label for the scaling strategy, and the shape of the weight region that one scale covers."""
    size, block = settings.group_size or 0, settings.block
    strategy = settings.strategy or ("group" if size > 0 else "channel" if size else "tensor")
    if strategy == "tensor":
        return strategy, per_tensor_cell(context, shape, f"{name}_scale")
    if strategy == "channel":
        return strategy, matrix_cell(shape, 1, shape[-1])
    if strategy == "group" and size > 0:
        return f"group {size}", matrix_cell(shape, 1, size)
    if strategy == "block" and (block := block or context.options["block_size"]):
        return f"block {block[0]}x{block[1]}", matrix_cell(shape, *block)
    lack = " without its size" if strategy in ("group", "block") else ""
    raise BackendError(f"{name} has the strategy {strategy!r}{lack}, which the dequantizer does not read.")


def _label(settings: _Settings, strategy: str) -> str:
    kind = "fp" if settings.type == "float" else settings.type
    return f"{kind}{settings.num_bits} {strategy}{'' if settings.symmetric else ' asymmetric'}"


def _has_zeros(context: DequantizerContext, name: str, settings: _Settings) -> bool:
    """Return whether a weight has zero points. Older versions wrote them for symmetric schemes too."""
    return not settings.symmetric or f"{name}_zero_point" in context.tensors


def _unpacked(context: DequantizerContext, name: str, settings: _Settings) -> QuantizedWeight:
    shape = matrix_shape(context, name)
    strategy, cell = _cell(context, name, shape, settings)
    codes = FP8 if settings.type == "float" else ("int8",)
    parts = [StoredPart(name, codes, matrix_cell(shape, 1, 1)), StoredPart(f"{name}_scale", FLOATS, cell)]
    if _has_zeros(context, name, settings):
        parts.append(StoredPart(f"{name}_zero_point", [*codes, *FLOATS], cell))
    return QuantizedWeight(name, shape, _label(settings, strategy), parts, kernel("scaled", cell))


def _packed(
    context: DequantizerContext, name: str, settings: _Settings, shape: Shape | None
) -> QuantizedWeight:
    if shape is None or len(shape) < 2 or min(shape) < 0:
        found = "is missing or is not a list of integers" if shape is None else f"holds {shape}"
        raise CorruptCheckpointError(f"{name} needs its shape from {name}_shape, which {found}.")
    context.omit(f"{name}_shape")
    strategy, cell = _cell(context, name, shape, settings)
    per_word, rows = 32 // settings.num_bits, 1
    parts = [
        StoredPart(f"{name}_packed", ["int32"], matrix_cell(shape, 1, per_word)),
        StoredPart(f"{name}_scale", FLOATS, cell),
    ]
    if _has_zeros(context, name, settings):
        zeros = context.tensors.get(f"{name}_zero_point")
        if zeros and zeros.dtype == "int32" and strategy.startswith(("channel", "group")):
            rows = per_word
            parts.append(StoredPart(f"{name}_zero_point", ["int32"], matrix_cell(shape, rows, cell[-1])))
        else:
            parts.append(StoredPart(f"{name}_zero_point", ["int8"], cell))
    decode = kernel("packed_integers", settings.num_bits, cell)
    label = f"packed {_label(settings, strategy)}"
    return QuantizedWeight(name, shape, label, parts, decode, block=matrix_cell(shape, rows, per_word))
