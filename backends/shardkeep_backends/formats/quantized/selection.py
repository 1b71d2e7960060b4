"""Chooses which tensors an FP8 export quantizes."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import Any

from shardkeep.backend import CheckpointError, Entry, dotted
from shardkeep_backends.formats.hf.configuration import FLOAT_DTYPES
from shardkeep_backends.formats.quantized.roles import is_codes, is_weight_scale

_UNQUANTIZED_MODULE = re.compile(
    r".*embed.*|(.*_)?embs?|wte|wpe|shared|relative_attention_bias"
    r"|.*norm.*|ln(_.*|\d*)"
    r"|(.*_)?head|output|classifier|score"
    # MoE routers: a small error in their weights changes which expert is chosen.
    r"|gate|router|shared_expert_gate",
    re.IGNORECASE,
)
"""Matches the last name component of modules that stay unquantized by default."""


Origins = Callable[[str], Sequence[str]]
"""Gives, for the name of an exported tensor, the keys of the state that it is made from."""


def parse_patterns(value: Any) -> tuple[str, ...]:
    patterns = value if isinstance(value, list | tuple | set | frozenset) else [value]
    if not all(isinstance(pattern, str) and pattern for pattern in patterns):
        raise ValueError('a glob of tensor names, such as "*.mlp.*", or a list of them')
    return tuple(patterns)


def embeddings_and_heads(state: object) -> list[str]:
    """Return the embedding and output head modules that only their type, not their name, identifies."""
    return sorted(
        name for name in set(map(_unwrapped_name, _special_modules(state, ""))) if not _excluded_by_name(name)
    )


def choose(
    entries: Mapping[str, Entry], special: Collection[str], options: Mapping[str, Any], origins: Origins
) -> list[str]:
    """Return the names to quantize. `special` is the union of all ranks' `embeddings_and_heads`."""
    if coded := [name for name, entry in entries.items() if is_codes(name, entry) or is_weight_scale(name)]:
        raise CheckpointError.listing(
            "The state is already quantized. To write it as it is, use hf+ in place of hfq+. To quantize it "
            "anew, convert from hfq+. These are codes or their scales:",
            coded[:20],
        )
    spellings = {name: {name, *origins(name)} for name in entries}
    forced, excluded = (
        _matching(spellings, option, options[option]) for option in ("quantize", "unquantized")
    )
    tied = {n for name, entry in entries.items() if entry.alias for n in (name, dotted(entry.alias))}

    def by_default(name: str) -> bool:
        modules = [key.rpartition(".")[0] for key in spellings[name]]
        plain = name.rpartition(".")[2] == "weight" and len(entries[name].shape) == 2
        return plain and not any(_excluded_by_name(m) or _unwrapped_name(m) in special for m in modules)

    chosen = {
        name
        for name, entry in entries.items()
        if entry.dtype in FLOAT_DTYPES and len(entry.shape) >= 2 and entry.nbytes and name not in excluded
        if name in forced or by_default(name)
    }
    # Tied names share one tensor, so quantize it only if all of its names were chosen.
    tied_to = {name: dotted(entries[name].alias or entries[name].path) for name in tied}
    excluded_targets = {target for name, target in tied_to.items() if name not in chosen}
    names = [name for name in entries if name in chosen and tied_to.get(name) not in excluded_targets]
    if not names:
        raise CheckpointError(
            "The export would quantize nothing: by default it takes matrices named weight, other than "
            "embeddings, norms, heads and routers. Name tensors with the option quantize, or use hf+."
        )
    return names


def unquantized_modules(
    entries: Mapping[str, Entry], quantized: Collection[str], origins: Origins
) -> list[str]:
    """Return the config's `modules_to_not_convert`. Loaders assume that other linear layers are quantized."""
    # Loaders also skip the children of a listed module, so do not list ancestors of quantized tensors.
    # Loaders differ in whether they look for the name in the files or in the model, so both are listed.
    keys = (key for name in quantized for key in (name, *origins(name)))
    ancestors = {key[: dot.start()] for key in keys for dot in re.finditer(r"\.", key)}
    matrices = (name for name, entry in entries.items() if len(entry.shape) >= 2)
    owners = (key.rpartition(".")[0] for name in matrices for key in (name, *origins(name)))
    return sorted(set(owners) - ancestors - {""})


def _matching(names: Mapping[str, Collection[str]], option: str, patterns: Sequence[str]) -> set[str]:
    """Return the names of which a spelling, or its parent module, matches a glob. Each glob must match."""
    matched: set[str] = set()
    for pattern in patterns:
        found = {
            name
            for name, keys in names.items()
            if any(fnmatchcase(key, pattern) or fnmatchcase(key, f"{pattern}.*") for key in keys)
        }
        if not found:
            hint = "".join(f"Did you mean {name!r}? " for name in get_close_matches(pattern, names, n=1))
            raise CheckpointError(
                f"{pattern!r}, in the option {option}, matches no tensor. {hint}Nothing was written."
            )
        matched |= found
    return matched


def _excluded_by_name(module: str) -> bool:
    """Return whether a module's name marks it as an embedding, norm, head or router."""
    # Skip list indexes, so that "embeddings.3" is judged by "embeddings".
    components = [component for component in module.split(".") if not component.isdigit()]
    return bool(components and _UNQUANTIZED_MODULE.fullmatch(components[-1]))


def _unwrapped_name(module: str) -> str:
    """Return a module's name without the components that DDP, FSDP1, compile and checkpoint wrappers add."""
    components = module.split(".")
    return ".".join(
        w for w in components if w not in ("", "module", "_orig_mod") and not w.endswith("_wrapped_module")
    )


def _special_modules(state: object, prefix: str) -> Iterator[str]:
    """Yield the names of the embedding modules and the output head in `state`."""
    from torch import nn

    if isinstance(state, Mapping | list | tuple):
        for key, child in state.items() if isinstance(state, Mapping) else enumerate(state):
            yield from _special_modules(child, f"{prefix}.{key}")
    elif isinstance(state, nn.Module):
        modules = dict(state.named_modules(prefix=prefix, remove_duplicate=False))
        head = None
        models = (module for module in modules.values() if hasattr(type(module), "get_output_embeddings"))
        # get_output_embeddings may fail on a pipeline stage that does not have the head.
        with suppress(StopIteration, AttributeError, NotImplementedError):
            head = next(models).get_output_embeddings()
        for name, module in modules.items():
            if isinstance(module, nn.Embedding | nn.EmbeddingBag) or module is head:
                yield name
