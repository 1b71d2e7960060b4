"""Finds a folder's quantized weights with a dequantizer, and validates them against the stored tensors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import msgspec

from shardkeep.backend import (
    BackendError,
    CorruptCheckpointError,
    DequantizerBackend,
    DequantizerContext,
    Entry,
    FormatContext,
    QuantizedWeight,
    Shape,
    StoredPart,
)
from shardkeep_backends.formats.hf.folder import Folder
from shardkeep_backends.formats.quantized.declaration import KEY, read_quantization_config
from shardkeep_backends.formats.quantized.grids import grid_shape
from shardkeep_backends.formats.quantized.ranges import read_small
from shardkeep_backends.formats.quantized.roles import activation_scales, is_codes, is_weight_scale

_AS_STORED = "To read the tensors as they are stored, put hf+ before the URI."
_MOST_PROBLEMS = 20
_REPLACEABLE = ("awq", "bitsandbytes", "gptq")
"""The built-in dequantizers that a plugin may replace, because the first release left these to plugins."""


@dataclass(frozen=True)
class Quantization:
    """A folder's quantized weights by name, and the name of the dequantizer that found them."""

    method: str
    weights: Mapping[str, QuantizedWeight]
    omitted: Sequence[str]
    """Stored tensors that the dequantized model does not need, such as activation scales."""


def find_quantized_weights(context: FormatContext, folder: Folder) -> Quantization:
    """Run the folder's dequantizer, and check that it accounts for all stored codes and scales.

    Raises `BackendError` for an unsupported scheme, and `CorruptCheckpointError` if the tensors do not match
    it.
    """
    uri = folder.store.uri
    config = read_quantization_config(folder.store, folder.listing, folder.config)
    stored = {name: Entry((name,), tensor.dtype, tensor.shape) for name, tensor in folder.tensors.items()}
    dequantizer = _dequantizer(context, config or _inferred_config(stored))
    omitted: set[str] = set()
    read = partial(read_small, folder, context.workers)
    try:
        found = list(
            dequantizer.weights(DequantizerContext(config or {}, stored, context.options, read, omitted.add))
        )
    except msgspec.ValidationError as error:
        raise CorruptCheckpointError(f"The {KEY} of {uri} is not valid: {error}.") from None
    except BackendError as error:
        raise BackendError(f"Cannot dequantize {uri}. {error} {_AS_STORED}") from error.__cause__
    except CorruptCheckpointError as error:
        raise CorruptCheckpointError(f"Cannot dequantize {uri}. {error}") from error.__cause__

    used = {part.name for weight in found for part in weight.parts}
    omitted |= activation_scales(stored, [weight.name for weight in found], config or {})
    rest = {name: entry for name, entry in stored.items() if name not in used and name not in omitted}
    problems = [problem for weight in found for problem in _mismatches(weight, stored, rest)]
    problems += [problem for name, entry in rest.items() if (problem := _unused_part(name, entry))]
    if problems:
        more = [f"and {len(problems) - _MOST_PROBLEMS} more"] * (len(problems) > _MOST_PROBLEMS)
        raise CorruptCheckpointError.listing(
            f"The tensors of {uri} do not fit the {dequantizer.name} scheme. Check that config.json and "
            f"all the files are from one checkpoint. {_AS_STORED}",
            problems[:_MOST_PROBLEMS] + more,
        )
    hidden = [name for name in stored if name in omitted and name not in used]
    return Quantization(dequantizer.name, {weight.name: weight for weight in found}, hidden)


def _inferred_config(stored: Mapping[str, Entry]) -> dict[str, Any]:
    """Guess the scheme of a folder with no quantization config: mxfp4 given `_blocks` tensors, else fp8."""
    blocks = any(name.endswith("_blocks") and entry.dtype == "uint8" for name, entry in stored.items())
    return {"quant_method": "mxfp4" if blocks else "fp8"}


def _dequantizer(context: FormatContext, config: Mapping[str, Any]) -> DequantizerBackend:
    """Return the dequantizer registered as "method/variant", or else as "method"."""
    uri, method = context.store.uri, config.get("quant_method")
    known: Sequence[DequantizerBackend] = context.extensions(DequantizerBackend)
    variants = [f"{method}/{config[key]}" for key in ("format", "quant_algo") if key in config]
    for name in (*variants, str(method)):
        found = [backend for backend in known if backend.name.lower() == name.lower()]
        if name.lower() in _REPLACEABLE:
            found = [b for b in found if not b.weights.__module__.startswith(f"{__package__}.")] or found
        if len(found) > 1:
            owners = " and ".join(getattr(backend.weights, "__module__", "?") for backend in found)
            raise BackendError(
                f"{owners} each provide the dequantizer {name!r}. Remove one, or disable it with "
                f"SHARDKEEP_DISABLE_PLUGINS=DISTRIBUTION:{name}."
            )
        if found:
            return found[0]
    scheme = f"the scheme {method!r}" if method else f"a scheme that its {KEY} does not name"
    raise BackendError(
        f"{uri} is quantized with {scheme}, and no plugin provides a dequantizer for it. "
        f"Known: {', '.join(sorted(backend.name for backend in known))}. "
        + " ".join([*context.absent_plugins(), _AS_STORED])
    )


def _mismatches(weight: QuantizedWeight, stored: Mapping[str, Entry], rest: Mapping[str, Entry]) -> list[str]:
    problems = [f"{weight.name} is stored both quantized and unquantized"] * (weight.name in rest)
    for part in weight.parts:
        if mismatch := _mismatch(weight, part, stored.get(part.name)):
            problems.append(
                f"{weight.name} ({weight.scheme}, shape {weight.shape}) needs {part.name}{mismatch}"
            )
    return problems


def _mismatch(weight: QuantizedWeight, part: StoredPart, entry: Entry | None) -> str | None:
    """Return the end of an error message if a stored part is missing or has the wrong dtype or shape."""
    if entry is None:
        return ", which is missing or has another name"
    if entry.dtype not in part.dtypes:
        return f" to be {' or '.join(part.dtypes)}, but it is {entry.dtype}"
    expected = grid_shape(weight, part) if part.shape is None else part.shape
    if _trimmed(entry.shape) != _trimmed(expected):
        return f" to have the shape {expected}, but it has {entry.shape}"
    return None


def _trimmed(shape: Shape) -> Shape:
    """Return the shape without trailing dimensions of size 1."""
    return _trimmed(shape[:-1]) if shape[-1:] == (1,) else shape


def _unused_part(name: str, entry: Entry) -> str | None:
    """Return an error message if a tensor that belongs to no quantized weight looks like codes or a scale."""
    if is_weight_scale(name):
        return f"{name} belongs to no quantized weight: that is missing, has another name or holds no codes"
    if is_codes(name, entry):
        return f"{name} holds {entry.dtype} codes of shape {entry.shape} that the scheme does not explain"
    return None
