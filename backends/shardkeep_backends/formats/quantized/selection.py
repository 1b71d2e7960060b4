"""Which tensors an export quantizes."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import Any

from shardkeep.backend import CheckpointError, Entry, dotted
from shardkeep_backends.formats.quantized.roles import is_codes, is_weight_scale

_FLOATS = ("float16", "bfloat16", "float32", "float64")
_LEFT_ALONE = re.compile(
    r".*embed.*|(.*_)?embs?|wte|wpe|shared|relative_attention_bias"
    r"|.*norm.*|ln(_.*|\d*)"
    r"|(.*_)?head|output|classifier|score"
    # Routers choose among experts, where a small error changes the choice.
    r"|gate|router|shared_expert_gate",
    re.IGNORECASE,
)
"""The last word of a module's name."""


def parse_patterns(value: Any) -> tuple[str, ...]:
    patterns = value if isinstance(value, list | tuple | set | frozenset) else [value]
    if not all(isinstance(pattern, str) and pattern for pattern in patterns):
        raise ValueError('a glob of tensor names, such as "*.mlp.*", or a list of them')
    return tuple(patterns)


def embeddings_and_heads(state: object) -> list[str]:
    """The state's modules that are to be left alone, though their names don't show it."""
    return sorted(name for name in set(map(_bare, _special_modules(state, ""))) if not _named_so(name))


def choose(entries: Mapping[str, Entry], special: Collection[str], options: Mapping[str, Any]) -> list[str]:
    """The names to quantize, of all that the state has. `special` is every rank's `embeddings_and_heads`."""
    if coded := [name for name, entry in entries.items() if is_codes(name, entry) or is_weight_scale(name)]:
        raise CheckpointError.listing(
            "The state is already quantized. To write it as it is, use hf+ in place of hfq+. To quantize it "
            "anew, convert from hfq+. These are codes or their scales:",
            coded[:20],
        )
    forced, spared = (_matching(entries, option, options[option]) for option in ("quantize", "unquantized"))
    tied = {n for name, entry in entries.items() if entry.alias for n in (name, dotted(entry.alias))}

    def by_default(name: str) -> bool:
        module, _, last = name.rpartition(".")
        plain = last == "weight" and len(entries[name].shape) == 2
        return plain and not _named_so(module) and _bare(module) not in special

    chosen = {
        name
        for name, entry in entries.items()
        if entry.dtype in _FLOATS and len(entry.shape) >= 2 and entry.nbytes and name not in spared
        if name in forced or by_default(name)
    }
    # Tied names are one tensor, which is quantized only if it would be under each of them.
    twins = {name: dotted(entries[name].alias or entries[name].path) for name in tied}
    held_back = {twin for name, twin in twins.items() if name not in chosen}
    names = [name for name in entries if name in chosen and twins.get(name) not in held_back]
    if not names:
        raise CheckpointError(
            "The export would quantize nothing: by default it takes matrices named weight, other than "
            "embeddings, norms, heads and routers. Name tensors with the option quantize, or use hf+."
        )
    return names


def modules_left_alone(entries: Mapping[str, Entry], quantized: Collection[str]) -> list[str]:
    """For `modules_to_not_convert`: without it, loaders expect every linear layer to be quantized."""
    # Loaders also skip all that is inside a module on the list.
    above = {name[: dot.start()] for name in quantized for dot in re.finditer(r"\.", name)}
    owners = (name.rpartition(".")[0] for name, entry in entries.items() if len(entry.shape) >= 2)
    return sorted(set(owners) - above - {""})


def _matching(names: Collection[str], option: str, patterns: Sequence[str]) -> set[str]:
    """A pattern matches a tensor, or a module that holds it."""
    matched: set[str] = set()
    for pattern in patterns:
        found = {name for name in names if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")}
        if not found:
            hint = "".join(f"Did you mean {name!r}? " for name in get_close_matches(pattern, names, n=1))
            raise CheckpointError(
                f"{pattern!r}, in the option {option}, matches no tensor. {hint}Nothing was written."
            )
        matched |= found
    return matched


def _named_so(module: str) -> bool:
    # In a list of modules, such as one embedding for each codebook, the word before the number counts.
    words = [word for word in module.split(".") if not word.isdigit()]
    return bool(words and _LEFT_ALONE.fullmatch(words[-1]))


def _bare(module: str) -> str:
    """A module's name without the words that DDP, FSDP1, compile and activation checkpointing add."""
    words = module.split(".")
    return ".".join(
        w for w in words if w not in ("", "module", "_orig_mod") and not w.endswith("_wrapped_module")
    )


def _special_modules(state: object, prefix: str) -> Iterator[str]:
    from torch import nn

    if isinstance(state, Mapping | list | tuple):
        for key, child in state.items() if isinstance(state, Mapping) else enumerate(state):
            yield from _special_modules(child, f"{prefix}.{key}")
    elif isinstance(state, nn.Module):
        modules = dict(state.named_modules(prefix=prefix, remove_duplicate=False))
        head = None
        models = (module for module in modules.values() if hasattr(type(module), "get_output_embeddings"))
        # A pipeline stage may have lost the modules that this method looks for.
        with suppress(StopIteration, AttributeError, NotImplementedError):
            head = next(models).get_output_embeddings()
        for name, module in modules.items():
            if isinstance(module, nn.Embedding | nn.EmbeddingBag) or module is head:
                yield name
