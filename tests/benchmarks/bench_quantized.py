"""Dequantizing to bf16 from the page cache: FP8 beside DCP, and each other scheme beside its oracle."""

import os
import warnings
from functools import partial

import torch
import torch.distributed.checkpoint as dcp
from safetensors import safe_open
from torch.distributed.checkpoint.quantized_hf_storage import QuantizedHuggingFaceStorageReader

import shardkeep as sk
from backends.formats.quantized.samples import SCHEMES, assert_bits, fp8_config, grid, write_folder
from benchmarks.harness import GIB, llama_shapes, llama_state, race, report, scratch

_SHAPE, _COPIES = (5632, 2048), 8
_OTHERS = [
    "ct fp8 channel",
    "ct int8 channel",
    "packed int8 group",
    "packed int4 group",
    "packed int4 asymmetric group",
    "mxfp4",
    "nvfp4",
    "nvfp4 modelopt",
]


def fp8():
    """Every matrix is quantized, in four files, so that DCP's threads, one to a file, all have work."""
    shapes = {name: shape for name, shape in llama_shapes(GIB).items() if len(shape) == 2}
    # As in real checkpoints, the codes are those of bell-shaped weights.
    noise = (torch.randn(1 << 22) * 110).clamp(-448, 448).to(torch.float8_e4m3fn)
    tensors, files = {}, {}
    for index, (name, shape) in enumerate(shapes.items()):
        count = torch.Size(shape).numel()
        tensors[name] = noise.repeat(-(-count // len(noise)))[:count].view(shape)
        tensors[f"{name}_scale_inv"] = torch.rand(grid(shape, (128, 128))) / 1000
        files[name] = files[f"{name}_scale_inv"] = index % 4
    ours, theirs = ({n: torch.ones(s, dtype=torch.bfloat16) for n, s in shapes.items()} for _ in range(2))

    def with_dcp(folder, threads):
        reader = QuantizedHuggingFaceStorageReader(str(folder), threads, torch.bfloat16)
        dcp.load(theirs, storage_reader=reader)

    with scratch() as folder:
        write_folder(folder, tensors, fp8_config(), files=files.get)
        contenders = {f"DCP, thread_count={n}": partial(with_dcp, folder, n) for n in (1, 2, 4)}
        seconds = race({"shardkeep": partial(sk.load, folder, ours), **contenders}, repeats=3)
    for name in shapes:
        assert_bits(ours[name], theirs[name])
    report("Loading FP8 blocks as 1 GiB of bf16", seconds, {"DCP": 6})


def move(folder, tensors, weight, state):
    with safe_open(folder / "model.safetensors", "pt") as file:
        for name, tensor in tensors.items():
            tensor.copy_(file.get_tensor(name))
    for tensor in state.values():
        tensor.copy_(weight)


def others():
    """Ours is a whole load from the file. The oracle decodes one weight that is already in memory.

    For the same work it also needs what "moving" times: reading the codes, and copying into the state.
    """
    print(f"\nGiB of bf16 per second, for {_COPIES} weights of {_SHAPE}")
    for scheme in _OTHERS:
        sample = SCHEMES[scheme](_SHAPE)
        tensors = {f"{n}.{name}": t.clone() for n in range(_COPIES) for name, t in sample.tensors.items()}
        expected = sample.oracle().bfloat16()
        state = {f"{n}.{sample.name}": torch.ones_like(expected) for n in range(_COPIES)}
        with scratch() as folder:
            write_folder(folder, tensors, sample.config)
            oracle = sample.direct or sample.oracle
            contenders = {"shardkeep": partial(sk.load, folder, state), "oracle": oracle}
            seconds = race(
                contenders | {"moving": partial(move, folder, tensors, expected, state)}, repeats=7
            )
            sk.load(folder, state)
        assert_bits(state[f"0.{sample.name}"], expected)
        ours = _COPIES * expected.nbytes / GIB / seconds["shardkeep"]
        theirs = expected.nbytes / GIB / seconds["oracle"]
        same = _COPIES * expected.nbytes / GIB / (_COPIES * seconds["oracle"] + seconds["moving"])
        print(f"  {scheme:<32}{ours:7.2f}   oracle {theirs:5.2f}   ours is {ours / theirs:5.1f}x", end="")
        print(f"   with moving {same:5.2f}   ours is {ours / same:5.1f}x", flush=True)


def export():
    state = llama_state(GIB)
    with scratch() as folder:
        saves = {
            name: partial(sk.save, f"{prefix}+file://{folder}/{prefix}", state, overwrite=True)
            for name, prefix in (("shardkeep", "hfq"), ("the same as bf16, with hf+", "hf"))
        }
        report("Exporting 1 GiB of bf16 as FP8", race(saves, repeats=3))


def main():
    warnings.filterwarnings("ignore", module="torch")
    torch.set_num_threads(os.cpu_count())
    fp8()
    others()
    export()
