"""The file names of a Hugging Face folder."""

import re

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


def stays_inside(name: str) -> bool:
    """Whether a file name that came from a file or an option lies within the folder."""
    return "\0" not in name and all(part not in ("", ".", "..") for part in name.split("/"))
