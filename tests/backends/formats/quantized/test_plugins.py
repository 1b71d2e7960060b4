"""A third party's scheme gets all that the built-in ones get."""

import os
import re
import threading
from types import ModuleType, SimpleNamespace

import pytest
import torch
from compressed_tensors.entrypoints.convert.converters.autoawq import AutoAWQConverter

import shardkeep as sk
from backends.formats.quantized.samples import NAME, SCHEMES, assert_bits, write_folder
from shardkeep.backend import DequantizerBackend, QuantizedWeight, StoredPart, hookimpl
from shardkeep.registry.plugins import registry
from support.manual import ROOT


@pytest.fixture
def register():
    yield lambda plugin: registry().register(plugin, "third-party")
    registry().unregister("third-party")


def plugin_of(name, weights):
    plugin = ModuleType("plugin")
    plugin.shardkeep_backends = hookimpl(lambda: [DequantizerBackend(name, weights)])
    return plugin


def test_the_example_in_the_docs_reads_awq(register, tmp_path):
    words = torch.randint(-(1 << 31), 1 << 31, (1170, 43), dtype=torch.int32)
    codes, zeros, scales = words[:1152], words[1152:].clone(), torch.rand(18, 344).half()
    tensors = {"layer.qweight": codes, "layer.qzeros": zeros, "layer.scales": scales}
    config = {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "gemm"}
    write_folder(tmp_path, tensors, config)
    page = (ROOT / "docs/quantized.md").read_text()
    plugin = ModuleType("shardkeep_awq")
    exec(re.search(r"# shardkeep_awq\.py\n(.*?)```", page, re.DOTALL)[1], vars(plugin))
    register(plugin)

    codes, zeros = AutoAWQConverter.reverse_awq_order(*AutoAWQConverter.unpack_awq(codes, zeros, 4), 4)
    expected = ((codes & 15) - (zeros & 15).repeat_interleave(64, 0)) * scales.float().repeat_interleave(
        64, 0
    )
    assert_bits(sk.read(tmp_path, options={"memory_budget": "16MiB"})[NAME], expected.T.bfloat16())
    assert sk.inspect(tmp_path).details["scheme"] == "awq int4 group 64"
    write_folder(tmp_path, tensors | {"layer.scales": scales[1:]}, config)
    with pytest.raises(sk.CorruptCheckpointError, match=r"layer\.scales to have the shape \(18, 344\)"):
        sk.read(tmp_path)


def halving(decode):
    def weights(context):
        shape = context.tensors[NAME].shape
        yield QuantizedWeight(NAME, shape, "halves", [StoredPart(NAME, ["int8"], (1, 1))], decode)

    return weights


def halve(tile, parts, out):
    torch.div(parts[0], 2, out=out)


def test_a_plugin_can_take_one_format_of_a_built_in_method(register, tmp_path):
    register(plugin_of("compressed-tensors/halves", halving(halve)))
    config = {"quant_method": "compressed-tensors", "format": "halves"}
    write_folder(tmp_path, {NAME: torch.tensor([[1, -3]], dtype=torch.int8)}, config)
    assert sk.read(tmp_path)[NAME].tolist() == [[0.5, -1.5]]
    sample = SCHEMES["ct int8 channel"]((4, 32))
    assert_bits(sk.read(sample.write(tmp_path))[NAME], sample.oracle().bfloat16())


def test_two_dequantizers_for_one_method_are_an_error(register, tmp_path):
    register(plugin_of("fp8", halving(halve)))
    with pytest.raises(sk.BackendError, match=r"schemes\.fp8 and .*test_plugins each provide .*'fp8'"):
        sk.read(SCHEMES["fp8 f32"]((4, 32)).write(tmp_path))


@pytest.mark.parametrize("threads", [1, min(len(os.sched_getaffinity(0)), 3)])
def test_tiles_are_small_and_decoded_on_as_many_threads_as_asked(threads, register, tmp_path):
    everyone, seen = threading.Barrier(threads), SimpleNamespace(threads=set(), sizes=[])

    def decode(tile, parts, out):
        if threading.get_ident() not in seen.threads:
            seen.threads.add(threading.get_ident())
            everyone.wait(60)
        seen.sizes.append(out.numel())
        halve(tile, parts, out)

    register(plugin_of("halves", halving(decode)))
    write_folder(tmp_path, {NAME: torch.ones(4096, 2048, dtype=torch.int8)}, {"quant_method": "halves"})
    assert sk.read(tmp_path, options={"threads": threads, "memory_budget": "64MiB"})[NAME].eq(0.5).all()
    assert len(seen.threads) == threads
    assert sum(seen.sizes) == 4096 * 2048 and max(seen.sizes) <= 1 << 19
