"""Builds transformers architectures at a size of a few megabytes, by shrinking their default configs."""

import copy
import re

import torch
import transformers
from transformers.models.auto import modeling_auto

MOST_ELEMENTS = 12_000_000
_HEADS = (
    "IMAGE_TEXT_TO_TEXT",
    "CAUSAL_LM",
    "SEQ_TO_SEQ_CAUSAL_LM",
    "SPEECH_SEQ_2_SEQ",
    "MASKED_LM",
    "OBJECT_DETECTION",
)
_LAYERS = re.compile(r"(.*_)?(num_(hidden_|decoder_|encoder_)?layers|n_layers?|depth|(en|de)coder_layers)")
_EXPERTS = re.compile(r"(.*_)?(num_(local_|routed_)?experts|n_routed_experts)")
_WIDTHS = re.compile(r".*(hidden_size|hidden_dim|d_model|n_embd|embed_dim|embedding_dim|_width)|dim|width")
_INNER = re.compile(
    r".*(intermediate_size(_\w+)?|ffn_dim|d_ff|ffn_hidden_size|mlp_dim|lora_rank|dim_feedforward)"
)
_HEAD_COUNTS = re.compile(r".*(attention_heads|num_heads|n_heads?|key_value_heads|kv_heads)")
_LONG = re.compile(r".*(vocab_size(_\w+)?|max_position_embeddings|n_positions|num_embeddings)")


def class_names():
    """One class for each model type, with a head if it has one, and each class with a table of its own."""
    from transformers.conversion_mapping import _build_checkpoint_conversion_mapping

    chosen = {}
    tasks = [f"MODEL_FOR_{task}_MAPPING_NAMES" for task in _HEADS] + ["MODEL_MAPPING_NAMES"]
    for task in tasks + sorted(name for name in vars(modeling_auto) if name.endswith("_MAPPING_NAMES")):
        for model_type, names in getattr(modeling_auto, task).items() if task.startswith("MODEL_") else ():
            chosen.setdefault(model_type, names if isinstance(names, str) else names[0])
    tabled = _build_checkpoint_conversion_mapping().keys() & dir(transformers)
    return sorted({*chosen.values(), *(name for name in tabled if name[0].isupper())})


def build(name):
    """Return the class and a config that makes it tiny, or None if no shrunken config builds."""
    try:
        kind = getattr(transformers, name)
        default = kind.config_class().to_dict()
    except Exception:
        return None
    for width in (64, 192, None):
        for layers in (2, 4, None):
            try:
                config = kind.config_class.from_dict(_shrunk(copy.deepcopy(default), width, layers))
                with torch.device("meta"):
                    state = kind(copy.deepcopy(config)).state_dict()
                if 0 < sum(tensor.numel() for tensor in state.values()) <= MOST_ELEMENTS:
                    return kind, config
            except Exception:
                continue
    return None


def _shrunk(settings, width, layers):
    depths = {value for key, value in settings.items() if _LAYERS.fullmatch(str(key)) and type(value) is int}
    for key, value in settings.items():
        key_matches = lambda pattern: isinstance(key, str) and pattern.fullmatch(key)  # noqa: B023, E731
        if isinstance(value, dict):
            _shrunk(value, width, layers)
        elif isinstance(value, list | tuple):
            if layers and len(value) in depths and len(value) > layers:
                # The last layer is often of another kind than the first ones.
                settings[key] = [*value[: layers - 1], value[-1]]
            elif key == "depths":
                settings[key] = [1] * len(value)
            elif width and key in ("hidden_sizes", "embed_dims"):
                settings[key] = [width] * len(value)
        elif type(value) is not int:
            continue
        elif key_matches(_LAYERS):
            settings[key] = min(value, layers or value)
        elif key_matches(_EXPERTS):
            # With more than ten, the order of numbers differs from that of text.
            settings[key] = min(value, 12)
        elif key in ("first_k_dense_replace", "num_dense_layers", "n_group", "topk_group"):
            settings[key] = min(value, 1)
        elif key in ("num_experts_per_tok", "top_k", "moe_k", "moe_topk"):
            settings[key] = min(value, 2)
        elif key_matches(_LONG):
            settings[key] = min(value, 200)
        elif key.endswith(("token_id", "token_index")):
            settings[key] = min(value, 3)
        elif key_matches(_INNER):
            settings[key] = min(value, 48)
        elif width and key_matches(_WIDTHS):
            settings[key] = min(value, width)
        elif width and key_matches(_HEAD_COUNTS):
            settings[key] = min(value, 2 if "value" in key or "kv" in key else 4)
        elif width and key == "head_dim":
            settings[key] = min(value, width // 4)
    return settings
