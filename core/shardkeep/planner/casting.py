"""Decides which tensors the `dtype` option converts."""

import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from shardkeep.planner.dtypes import COUNTERS, FLOATS
from shardkeep.planner.entries import Entry
from shardkeep.planner.keys import INNER, Path, dotted, matcher

_CODES = ("float8", "float4", "int8", "uint8", "int32")
_SCALE = re.compile("scale|absmax|quant_map|zero|SCB")


def casts(entries: Sequence[Entry], options: Mapping[str, Any]) -> dict[Path, str]:
    """Return the new dtype of each entry that the options `dtype` and `keep_dtype` convert.

    An entry keeps its dtype if its model declares so, or if it scales quantized codes, where a rounding
    error would shift a whole block of weights. Tied entries are converted together or not at all.
    """
    if not (wanted := options["dtype"]):
        return {}
    listed = matcher(options["keep_dtype"])
    codes = [dotted(entry.path) for entry in entries if holds_codes(entry)]
    quantized = {*codes, *(key.rpartition(".")[0] for key in codes)}

    def stays(entry: Entry) -> bool:
        owner, _, name = (key := dotted(entry.path)).rpartition(".")
        is_scale = owner in quantized and _SCALE.search(name) is not None
        return is_scale or wanted in entry.keep_float32 or listed(key)

    candidates = [entry for entry in entries if is_float_data(entry) and entry.dtype != wanted]
    kept = {entry.alias or entry.path for entry in candidates if stays(entry)}
    kept.update(entry.alias or entry.path for entry in entries if not is_float_data(entry))
    return {entry.path: wanted for entry in candidates if (entry.alias or entry.path) not in kept}


def is_float_data(entry: Entry) -> bool:
    """Whether this is a floating-point tensor that may be rounded or averaged.

    An optimizer's counters and hyperparameters are not, because in bfloat16 a step count stops increasing at
    256. Nor are a subclass's inner tensors, such as scales.
    """
    if entry.kind != "tensor" or entry.dtype not in FLOATS or INNER in entry.path:
        return False
    if entry.shape:
        return True
    words = dotted(entry.path).split(".")
    return not ("param_groups" in words or ("state" in words and words[-1] in COUNTERS))


def holds_codes(entry: Entry) -> bool:
    """Whether this may be the codes of a quantized weight."""
    return len(entry.shape) > 1 and entry.dtype.startswith(_CODES)


def warn_of_idle_patterns(entries: Iterable[Entry], options: Mapping[str, Any]) -> None:
    """Warn of each glob in `keep_dtype` that matches no entry, as a misspelt one protects nothing."""
    patterns = options["keep_dtype"] if options["dtype"] else ()
    keys = [dotted(entry.path) for entry in entries] if patterns else []
    for pattern in patterns:
        if not any(map(matcher(pattern), keys)):
            warnings.warn(f"{pattern!r}, in the option keep_dtype, matches no key.", stacklevel=2)
