"""The `hf` format: safetensors folders as Hugging Face libraries read and write them."""

from collections.abc import Mapping
from typing import Any

from shardkeep.backend import (
    Backend,
    Format,
    FormatBackend,
    Option,
    Reader,
    SaveJob,
    Writer,
    hookimpl,
    parse_flag,
    parse_size,
    parse_text,
)
from shardkeep_backends.formats.hf import configuration
from shardkeep_backends.formats.hf.discovery import detect, detect_pickles
from shardkeep_backends.formats.hf.folder import open_folder
from shardkeep_backends.formats.hf.outputs import parse_weight_map
from shardkeep_backends.formats.hf.rank_shards import RankShardWriter
from shardkeep_backends.formats.hf.reader import HfReader
from shardkeep_backends.formats.hf.side_files import parse_sources
from shardkeep_backends.formats.hf.writer import HfWriter

FAMILY = "safetensors"

FOLDER_OPTIONS = (
    Option("variant", parse_text, None, "Which copy of the weights to read, such as fp16."),
    Option("max_shard_size", parse_size, None, "The most tensor bytes in one file. By default 5GB."),
    Option("weight_map", parse_weight_map, None, "The file for each tensor, by name or number."),
    Option("side_files", parse_sources, None, "Folders or files to copy the tokenizer and the like from."),
)


class HfFormat(Format):
    gathers = True
    pretrained = True

    def open(self) -> Reader:
        return HfReader(open_folder(self.context))

    def writer(self, job: SaveJob) -> Writer:
        return (HfWriter if self.context.options["consolidate"] else RankShardWriter)(self.context, job)

    def describe(self, state: object) -> Mapping[str, Any]:
        return configuration.describe(state)


@hookimpl
def shardkeep_backends() -> list[Backend]:
    consolidate = Option("consolidate", parse_flag, True, "Write whole tensors, and not each rank's shards.")
    options = [*FOLDER_OPTIONS, consolidate]
    return [FormatBackend("hf", HfFormat, detect, options, 20, family=FAMILY, detect_readable=detect_pickles)]
