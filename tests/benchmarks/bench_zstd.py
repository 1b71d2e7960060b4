"""The zstd layer on published weights, beside ZipNN and plain zstd, each on one core."""

import os
import shutil
from functools import partial

import torch
import zstandard
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from zipnn import ZipNN

import shardkeep as sk
from benchmarks.harness import GIB, race, report, scratch
from shardkeep.backend import Block
from shardkeep.engine.envelope import blocks_of
from shardkeep_backends.layers.zstd.planes import ZstdLayer

MODELS = {"bfloat16": "HuggingFaceTB/SmolLM2-135M-Instruct", "float32": "distilbert/distilgpt2"}
PLACE = Block("object", b"", 0, False)


def codecs(dtype):
    """Each contender's encoder and decoder of one block."""
    layer, zipnn = ZstdLayer(), ZipNN(bytearray_dtype=dtype, threads=1)
    compressor, decompressor = zstandard.ZstdCompressor(level=1), zstandard.ZstdDecompressor()
    return {
        "shardkeep": (
            lambda data: layer.encode(data, PLACE),
            lambda data, size: layer.decode(memoryview(data), size, PLACE),
        ),
        # ZipNN reorders the bits of its input in place, so it needs a copy of live weights.
        "ZipNN": (lambda data: zipnn.compress(bytearray(data)), lambda data, size: zipnn.decompress(data)),
        "zstd, level 1": (compressor.compress, lambda data, size: decompressor.decompress(data)),
    }


def drain(function, *columns):
    for arguments in zip(*columns, strict=True):
        function(*arguments)


def compare(dtype, state):
    data = b"".join(tensor.flatten().view(torch.uint8).numpy().tobytes() for tensor in state.values())
    blocks = [bytes(block) for block in blocks_of([data]) if block]
    sizes = [len(block) for block in blocks]
    print(f"\n{MODELS[dtype]}, {len(data) / 1e6:.0f} MB of {dtype}, in blocks of 1 MiB")
    encoding, decoding, shares = {}, {}, {}
    for name, (encode, decode) in codecs(dtype).items():
        encoded = [bytes(encode(memoryview(block))) for block in blocks]
        assert all(
            bytes(decode(each, len(block))) == block for each, block in zip(encoded, blocks, strict=True)
        )
        shares[name] = sum(map(len, encoded)) / len(data)
        encoding[name] = partial(drain, encode, [memoryview(block) for block in blocks])
        decoding[name] = partial(drain, decode, encoded, sizes)
    encoding, decoding = race(encoding), race(decoding)
    for name, share in shares.items():
        rates = (len(data) / GIB / seconds[name] for seconds in (encoding, decoding))
        print(
            "  {:<16}{:.3f} of the size, encodes {:.2f} GiB/s, decodes {:.2f} GiB/s".format(
                name, share, *rates
            )
        )


def whole_calls(root, state):
    uris = {"shardkeep": f"zstd+file://{root}/zstd", "no layer": f"file://{root}/plain"}

    def clear(name):
        shutil.rmtree(uris[name].partition("://")[2], ignore_errors=True)
        os.sync()

    report("save", race({name: partial(sk.save, uri, state) for name, uri in uris.items()}, before=clear))
    report("load", race({name: partial(sk.load, uri, state) for name, uri in uris.items()}))


def main():
    for dtype, model in MODELS.items():
        state = {key: t.clone() for key, t in load_file(hf_hub_download(model, "model.safetensors")).items()}
        compare(dtype, state)
        with scratch() as root:
            whole_calls(root, state)
