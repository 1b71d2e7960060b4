"""Tied weights, which safetensors files hold under only one of their names."""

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
"""The embeddings of the architectures whose head is known to be called `lm_head`."""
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
"""Older versions of transformers leave the setting out of config.json when it is True."""


def omitted_ties(
    stored: Collection[str], recorded: Mapping[str, str], config: Mapping[str, Any] | None
) -> dict[str, str]:
    """The names that the files leave out, each with its twin, as far as the folder tells.

    A model whose tensors share memory needs none of this. One whose head is on another pipeline stage
    than its embedding does.
    """
    ties = {name: twin for name, twin in recorded.items() if name not in stored and twin in stored}
    if ties or not config or any(name.endswith(_HEAD) for name in stored):
        return ties
    architectures = config.get("architectures")
    has_head = isinstance(architectures, list) and any(str(a).endswith(_WITH_HEAD) for a in architectures)
    tied = _ties_embeddings(config)
    if tied is None:
        tied = str(config.get("model_type")).startswith(_TIED_BY_DEFAULT)
    twins = [name for name in _EMBEDDINGS if name in stored]
    return {_HEAD: twins[0]} if has_head and tied and len(twins) == 1 else {}


def ties_to_omit(
    groups: Collection[list[str]], declared: Collection[str] | None, config: Mapping[str, Any] | None
) -> dict[str, str]:
    """For each group of tied names, those to leave out, each with the twin that is written.

    transformers fills a weight that it does not know to be tied with random values, so such a weight is
    written again. `declared` are the names that it ties, when a live model has told us.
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
    text = config.get("text_config")
    return config.get(
        "tie_word_embeddings", text.get("tie_word_embeddings") if isinstance(text, dict) else None
    )
