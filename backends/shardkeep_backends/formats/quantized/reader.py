"""The reader of the `hfq` format, which lists each weight with its dequantized name, dtype and shape."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from shardkeep.backend import Box, Chunk, Entry, FormatContext, QuantizedWeight, Shape
from shardkeep_backends.formats.hf.folder import Folder
from shardkeep_backends.formats.hf.reader import HfReader
from shardkeep_backends.formats.quantized.declaration import (
    DECLARING_FILES,
    model_dtype,
    without_quantization,
)
from shardkeep_backends.formats.quantized.matching import find_quantized_weights


class QuantizedReader(HfReader):
    def __init__(self, context: FormatContext, folder: Folder) -> None:
        self._workers = context.workers
        self._quantization = quantization = find_quantized_weights(context, folder)
        dtype = model_dtype(folder.config)
        quantized: dict[str, list[QuantizedWeight]] = {name: [] for name in quantization.omitted}
        for weight in quantization.weights.values():
            for part in weight.parts:
                quantized.setdefault(part.name, []).append(weight)
        tensors: dict[str, tuple[str, Shape]] = {}
        for name, stored in folder.tensors.items():
            if name in quantized:
                tensors |= {weight.name: (dtype, weight.shape) for weight in quantized[name]}
            else:
                tensors[name] = (stored.dtype, stored.shape)
        super().__init__(folder, tensors)

    def locate(self, wanted: Sequence[tuple[Entry, Box]]) -> list[Sequence[Chunk]]:
        from shardkeep_backends.formats.quantized.decoding import ShardDecoder

        weights = [self._quantization.weights.get(str(entry.path[0])) for entry, _ in wanted]
        plain = iter(super().locate([ask for ask, weight in zip(wanted, weights, strict=True) if not weight]))
        return [
            ShardDecoder(self.folder, self._workers, weight, box).chunks() if weight else next(plain)
            for (_, box), weight in zip(wanted, weights, strict=True)
        ]

    def attachments(self) -> Mapping[str, Any]:
        attachments = dict(super().attachments())
        attachments["config"] = self.folder.config and without_quantization(self.folder.config)
        attachments["header_metadata"] = {k: v for k, v in self.folder.metadata.items() if "quant" not in k}
        attachments["side_files"] = {
            name: file for name, file in attachments["side_files"].items() if name not in DECLARING_FILES
        }
        return attachments

    def details(self) -> Mapping[str, Any]:
        quantization = self._quantization
        schemes = {name: weight.scheme for name, weight in sorted(quantization.weights.items())}
        return {
            **super().details(),
            "quant_method": quantization.method if schemes else None,
            "scheme": ", ".join(scheme for scheme, _ in Counter(schemes.values()).most_common()) or None,
            "quantized": schemes,
            "omitted": list(quantization.omitted),
        }
