"""The file names of a Hugging Face folder."""

import re

SUFFIX = ".safetensors"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
MODELOPT_CONFIG = "hf_quant_config.json"
QUANTIZATION_FILES = (MODELOPT_CONFIG, "quantize_config.json", "quantization_config.json")

MARKER = "shardkeep-incomplete.json"
"""Marks an unfinished export: written before any other change to the folder, and deleted last."""
SHARDED = "sharded/"
"""The subfolder for per-rank shards. DCP and torchtitan use the same name."""
SHARD_LIST = "shardkeep-shards.json"
"""Lists the per-rank shard files. It is written after them, and commits them."""

NUMBERED = re.compile(r"(?P<stem>.*)-(?P<number>\d+)-of-(?P<count>\d+)\.safetensors")
RANK_SHARD = re.compile(r"shard-\d+-model-\d+-of-\d+\.safetensors")


def numbered(number: int, count: int) -> str:
    """Return the standard name of weight file `number` of `count`, counting from 1."""
    return f"model-{number:05d}-of-{count:05d}{SUFFIX}"


def rank_shard(rank: int, number: int, count: int) -> str:
    """Return the name that DCP gives to file `number` of the `count` that `rank` writes."""
    return f"shard-{rank + 1:05d}-{numbered(number, count)}"


def is_safetensors(name: str) -> bool:
    """Return whether `name` is a safetensors file. Hidden files, such as macOS's `._name`, are excluded."""
    return name.endswith(SUFFIX) and not name.startswith(".")
