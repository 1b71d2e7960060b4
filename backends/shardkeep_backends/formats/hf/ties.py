"""Handles tied weights, which safetensors files store under only one of their names."""

from collections.abc import Collection, Mapping
from typing import Any

_HEAD = "lm_head.weight"
_WITH_HEAD = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
_EMBEDDINGS = (
    "model.embed_tokens.weight",
    "model.language_model.embed_tokens.weight",
    "transformer.wte.weight",
    "transformer.word_embeddings.weight",
    "wte.weight",
    "shared.weight",
    "model.shared.weight",
)
"""The input embedding names of the architectures whose output head is named `lm_head`."""
_TIED_BY_DEFAULT = (
    "bart",
    "bloom",
    "cohere",
    "falcon",
    "gemma",
    "gpt2",
    "gpt_bigcode",
    "mpt",
    "starcoder2",
    "t5",
)
"""Model types that tie by default. Older transformers omit `tie_word_embeddings` when it is True."""


def omitted_ties(
    stored: Collection[str], recorded: Mapping[str, str], config: Mapping[str, Any] | None
) -> dict[str, str]:
    """For a load, map each tied name that the files omit to the name under which its tensor is stored.

    Uses the ties `recorded` by a Shardkeep export, or else infers the tie of `lm_head` to the embedding from
    `config`. This matters when the head and the embedding are on different pipeline stages, and so do not
    share memory.
    """
    ties = {name: target for name, target in recorded.items() if name not in stored and target in stored}
    if ties or not config or any(name.endswith(_HEAD) for name in stored):
        return ties
    architectures = config.get("architectures")
    has_head = isinstance(architectures, list) and any(str(a).endswith(_WITH_HEAD) for a in architectures)
    tied = _ties_embeddings(config)
    if tied is None:
        tied = str(config.get("model_type")).startswith(_TIED_BY_DEFAULT)
    embeddings = [name for name in _EMBEDDINGS if name in stored]
    return {_HEAD: embeddings[0]} if has_head and tied and len(embeddings) == 1 else {}


def ties_to_omit(
    groups: Collection[list[str]], declared: Collection[str] | None, config: Mapping[str, Any] | None
) -> dict[str, str]:
    """For an export, map each tied name to omit to the name in its group that is written.

    `declared` holds the names that transformers will tie again on load, or is None without a live model.
    Other names are written as duplicates, because transformers would initialize them randomly.
    """
    omitted: dict[str, str] = {}
    for group in groups:
        if declared is None:
            kept = [min(group, key=lambda name: name.endswith(_HEAD))]
            if config and _ties_embeddings(config) is False:
                kept += [name for name in group if name.endswith(_HEAD)]
        else:
            kept = [name for name in group if name not in declared] or group[:1]
        omitted |= {name: kept[0] for name in group if name not in kept}
    return omitted


def _ties_embeddings(config: Mapping[str, Any]) -> object:
    """Return `tie_word_embeddings` from the config or its `text_config`, or None if it is not set."""
    text = config.get("text_config")
    return config.get(
        "tie_word_embeddings", text.get("tie_word_embeddings") if isinstance(text, dict) else None
    )
