"""The file names of a Hugging Face folder."""

import re

from shardkeep_backends.limits import stays_inside as stays_inside

SUFFIX = ".safetensors"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"

MARKER = "shardkeep-incomplete.json"
"""Present from before an export touches anything until it has finished."""
SHARDED = "sharded/"
"""Holds per-rank shards. DCP and torchtitan use the same name."""
SHARD_LIST = "shardkeep-shards.json"
"""Commits our per-rank shards, as the index commits whole files."""

NUMBERED = re.compile(r"(?P<stem>.*)-(?P<number>\d+)-of-(?P<count>\d+)\.safetensors")
RANK_SHARD = re.compile(r"shard-\d+-model-\d+-of-\d+\.safetensors")


def numbered(number: int, count: int) -> str:
    """The standard name of whole file `number`, counted from 1."""
    return f"model-{number:05d}-of-{count:05d}{SUFFIX}"


def rank_shard(rank: int, number: int, count: int) -> str:
    """DCP's name for one of a rank's files."""
    return f"shard-{rank + 1:05d}-{numbered(number, count)}"


def is_safetensors(name: str) -> bool:
    """Hidden files don't count: macOS leaves a `._name` beside each file that it copies."""
    return name.endswith(SUFFIX) and not name.startswith(".")
