"""The writer of the `hfq` format: FP8 with one scale per block, in the layout of DeepSeek-V3 and Qwen3."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import msgspec

from shardkeep.backend import Box, CheckpointError, Entry, FormatContext, SaveJob
from shardkeep_backends.formats.hf import names
from shardkeep_backends.formats.hf.outputs import Output
from shardkeep_backends.formats.hf.writer import HfWriter
from shardkeep_backends.formats.quantized.declaration import KEY, without_quantization
from shardkeep_backends.formats.quantized.grids import cells
from shardkeep_backends.formats.quantized.schemes.fp8 import DEFAULT_BLOCK, SCALE_SUFFIX
from shardkeep_backends.formats.quantized.schemes.layouts import matrix_cell
from shardkeep_backends.formats.quantized.selection import choose, unquantized_modules


class Fp8Writer(HfWriter):
    """Quantizes while exporting. The writing rank fetches whole blocks, so sharding does not affect the
    result.
    """

    def __init__(self, context: FormatContext, job: SaveJob) -> None:
        super().__init__(context, job)
        self._block: tuple[int, int] = context.options["block_size"] or DEFAULT_BLOCK
        self._special: set[str] = set(self.attachments.get("embeddings_and_heads", ()))
        self._quantized: set[str] = set()

    def propose(self) -> bytes:
        return msgspec.json.encode(self._special, order="sorted")

    def consider(self, proposals: Sequence[bytes]) -> None:
        # Merge all ranks' embeddings and heads, because a pipeline stage sees only its own modules.
        self._special.update(*map(msgspec.json.decode, set(proposals)))

    def prepare(self) -> bytes:
        if (uri := self.context.store.uri).endswith(names.SUFFIX):
            raise CheckpointError(
                f"{uri} names one file, but a quantized export needs a folder for its {KEY}."
            )
        if self.attachments.get("weights_stem") == names.ADAPTER:
            raise CheckpointError("PEFT does not read a quantized adapter. Use hf+ in place of hfq+.")
        self._quantized = set(choose(self.entries, self._special, self.context.options, self.origins))
        return msgspec.msgpack.encode((super().prepare(), self._quantized, self._block))

    def write(self, ticket: bytes) -> bytes:
        inner, self._quantized, self._block = msgspec.msgpack.decode(
            ticket, type=tuple[bytes, set[str], tuple[int, int]]
        )
        return super().write(inner)

    def final_config(self, config: dict[str, Any] | None) -> dict[str, Any]:
        declaration = {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "activation_scheme": "dynamic",
            "weight_block_size": list(self._block),
            "modules_to_not_convert": unquantized_modules(self.entries, self._quantized, self.origins),
        }
        config = without_quantization(config or {})
        # Record the original dtype, which readers dequantize to.
        if not (config.get("dtype") or config.get("torch_dtype")):
            config["dtype"] = next(e.dtype for name, e in self.entries.items() if name in self._quantized)
        return config | {KEY: declaration}

    def outputs(self, name: str, entry: Entry) -> Sequence[Output]:
        from shardkeep_backends.formats.quantized.encoding import Encoder

        if name not in self._quantized:
            return super().outputs(name, entry)
        block = matrix_cell(entry.shape, *self._block)
        # Create the encoder lazily, so that only the rank that writes this weight allocates its scales.
        encoder = cache(lambda: Encoder(name, entry, block, self.context.workers))
        grid = cells(Box.whole(entry.shape), block).sizes
        return [
            Output(name, "float8_e4m3fn", entry.shape, lambda: encoder().pieces(self.piece_size)),
            Output(name + SCALE_SUFFIX, "float32", grid, result=lambda: encoder().scales),
        ]
