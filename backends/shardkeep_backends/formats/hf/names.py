"""The file names of a Hugging Face folder."""

import re
from typing import NamedTuple

SUFFIX = ".safetensors"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
GENERATION_CONFIG = "generation_config.json"
MODELOPT_CONFIG = "hf_quant_config.json"
GPTQ_CONFIG = "quantize_config.json"
QUANTIZATION_FILES = (MODELOPT_CONFIG, GPTQ_CONFIG, "quantization_config.json")

MARKER = "shardkeep-incomplete.json"
"""Marks an unfinished export: written before any other change to the folder, and deleted last."""
SHARDED = "sharded/"
"""The subfolder for per-rank shards. DCP and torchtitan use the same name."""
SHARD_LIST = "shardkeep-shards.json"
"""Lists the per-rank shard files. It is written after them, and commits them."""

NUMBERED = re.compile(r"(?P<stem>.*)-(?P<number>\d+)-of-(?P<count>\d+)(\.\w+)?\.(safetensors|bin)")
RANK_SHARD = re.compile(r"shard-\d+-model-\d+-of-\d+\.safetensors")

MODEL, DIFFUSERS, ADAPTER = "model", "diffusion_pytorch_model", "adapter_model"
STEMS = (MODEL, DIFFUSERS, ADAPTER, "pytorch_lora_weights", "consolidated", "open_clip_model")
"""What libraries call their weight files. Only those of the first two read a series with an index."""

_PART = r"(?:-\d+-of-\d+)?"
_VARIANT = r"(?:\.(?!safetensors\b|bin\b|index\b|json$)([^.]+?))?"
_STANDARD = re.compile(
    rf"({'|'.join(STEMS)}|pytorch_model){_PART}{_VARIANT}{_PART}\.(safetensors|bin)"
    rf"(?:{_VARIANT}\.index{_VARIANT}\.json)?"
)


class WeightFile(NamedTuple):
    """What the standard name of a weight file, or of an index, says."""

    stem: str
    variant: str | None
    is_pickle: bool
    """Whether the weights are from `torch.save`, and not safetensors."""


def parse(name: str) -> WeightFile | None:
    """Parse a name such as model.fp16-00001-of-00002.safetensors. Return None if it is not standard."""
    if not (found := _STANDARD.fullmatch(name)):
        return None
    stem, variant, suffix, *of_index = found.groups()
    # Mistral numbers the files of tensor-parallel ranks, as in consolidated.00.safetensors.
    variant = next((text for text in (variant, *of_index) if text and not text.isdigit()), None)
    if (stem, suffix) in ((MODEL, "bin"), ("pytorch_model", "safetensors")):
        return None
    return WeightFile(MODEL if stem == "pytorch_model" else stem, variant, suffix == "bin")


def single(stem: str) -> str:
    return stem + SUFFIX


def index(stem: str) -> str:
    return f"{stem}{SUFFIX}.index.json"


def is_index(name: str) -> bool:
    return name.endswith(".json")


def numbered(number: int, count: int, stem: str = MODEL) -> str:
    """Return the standard name of weight file `number` of `count`, counting from 1."""
    return f"{stem}-{number:05d}-of-{count:05d}{SUFFIX}"


def rank_shard(rank: int, number: int, count: int) -> str:
    """Return the name that DCP gives to file `number` of the `count` that `rank` writes."""
    return f"shard-{rank + 1:05d}-{numbered(number, count)}"


def is_safetensors(name: str) -> bool:
    """Return whether `name` is a safetensors file. Hidden files, such as macOS's `._name`, are excluded."""
    return name.endswith(SUFFIX) and not name.startswith(".")
