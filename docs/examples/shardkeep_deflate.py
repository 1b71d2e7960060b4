"""A complete block layer: `deflate+file:///run` compresses every object with zlib."""

import zlib

from shardkeep.backend import BlockLayer, BlockLayerBackend, Option, hookimpl, parse_count

SHARDKEEP_API_VERSION = 1


class DeflateLayer(BlockLayer):
    def __init__(self, options):
        self.level = min(options["deflate_level"], zlib.Z_BEST_COMPRESSION)

    def encode(self, data, block):
        return zlib.compress(data, self.level)

    def decode(self, data, size, block):
        try:
            # The limit keeps a damaged block from filling the memory. Core refuses any length but `size`.
            return zlib.decompressobj().decompress(data, size + 1)
        except zlib.error as error:
            raise ValueError(str(error)) from None


@hookimpl
def shardkeep_backends():
    level = Option("deflate_level", parse_count, 1, "From 1, the fastest, to 9, the smallest.")
    return [BlockLayerBackend("deflate", DeflateLayer, [level])]
