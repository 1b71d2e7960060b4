"""The `hfq` format: dequantizes Hugging Face folders on load, and exports them as FP8.

In this package, *codes* are the stored low-precision values of a weight, and its *parts* are the stored
tensors (codes, scales, zero points). Each part is a *grid*, in which one element covers a *cell* of the
weight. A *tile* is the region of a weight that a thread converts at once.
"""

from collections.abc import Mapping
from typing import Any

from shardkeep.backend import (
    Backend,
    DequantizerBackend,
    FormatBackend,
    Option,
    Reader,
    SaveJob,
    Writer,
    hookimpl,
)
from shardkeep_backends.formats.hf import FAMILY, FOLDER_OPTIONS, HfFormat
from shardkeep_backends.formats.hf.folder import open_folder
from shardkeep_backends.formats.quantized.declaration import detect, detect_pickles
from shardkeep_backends.formats.quantized.schemes import (
    awq,
    bitsandbytes,
    compressed_tensors,
    fp8,
    gptq,
    modelopt,
    mxfp4,
)
from shardkeep_backends.formats.quantized.selection import embeddings_and_heads, parse_patterns
from shardkeep_backends.formats.quantized.writer import Fp8Writer


class QuantizedFormat(HfFormat):
    def open(self) -> Reader:
        # Imported late: the reader imports NumPy, which would slow plugin loading for every command.
        from shardkeep_backends.formats.quantized.reader import QuantizedReader

        return QuantizedReader(self.context, open_folder(self.context))

    def writer(self, job: SaveJob) -> Writer:
        return Fp8Writer(self.context, job)

    def describe(self, state: object) -> Mapping[str, Any]:
        return {**super().describe(state), "embeddings_and_heads": embeddings_and_heads(state)}


@hookimpl
def shardkeep_backends() -> list[Backend]:
    options = [
        *FOLDER_OPTIONS,
        Option("block_size", fp8.parse_block, None, "FP8 blocks: to write, or to read if no config says."),
        Option("quantize", parse_patterns, (), "More tensors for an export to quantize, as globs."),
        Option("unquantized", parse_patterns, (), "More tensors for an export to leave alone, as globs."),
    ]
    return [
        FormatBackend(
            "hfq", QuantizedFormat, detect, options, 30, family=FAMILY, detect_readable=detect_pickles
        ),
        DequantizerBackend("fp8", fp8.weights),
        DequantizerBackend("compressed-tensors", compressed_tensors.weights),
        DequantizerBackend("mxfp4", mxfp4.weights),
        DequantizerBackend("modelopt", modelopt.weights),
        DequantizerBackend("gptq", gptq.weights),
        DequantizerBackend("awq", awq.weights),
        DequantizerBackend("bitsandbytes", bitsandbytes.weights),
    ]
