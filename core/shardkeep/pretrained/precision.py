"""Finds the tensors that a model declares must stay float32."""

import re

from shardkeep.pretrained.models import is_transformers, models_in
from shardkeep.state.modules import LiveModule

_BOTH = ("float16", "bfloat16")


def declared_float32(live: LiveModule) -> dict[str, tuple[str, ...]]:
    """Return, for each key of such a tensor, the dtypes that it must not be converted to."""
    declared: dict[str, tuple[str, ...]] = {}
    for model in models_in(live):
        names = getattr(model.base, "_keep_in_fp32_modules", None) or ()
        names = [names] if isinstance(names, str) else names
        rules: dict[tuple[str, ...], list[str]]
        if is_transformers(model.base):
            strict = getattr(model.base, "_keep_in_fp32_modules_strict", None) or ()
            rules = {("float16",): [name.replace("*", ".*") for name in names]}
            rules[_BOTH] = [name.replace("*", ".*") for name in strict]
        else:
            rules = {_BOTH: [rf"(^|\.){re.escape(name)}(\.|$)" for name in names]}
        for dtypes, patterns in rules.items():
            if patterns:
                found = filter(re.compile("|".join(patterns)).search, model.base_keys)
                declared |= {model.prefix + model.base_keys[key]: dtypes for key in found}
    return declared
