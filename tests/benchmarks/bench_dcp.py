"""Stock DCP code with one argument changed, and stock DCP folders, beside DCP's own writer and reader."""

import shutil
import warnings

import torch
import torch.distributed.checkpoint as dcp

import shardkeep as sk
from benchmarks.harness import GIB, llama_state, race, report, scratch
from shardkeep.dcp import StorageReader, StorageWriter


def compare(title, state):
    with scratch() as folder:
        saves = {
            "StorageWriter": lambda path: dcp.save(state, storage_writer=StorageWriter(path)),
            "StorageWriter, dcp format": lambda path: dcp.save(
                state, storage_writer=StorageWriter(f"dcp+file://{path}")
            ),
            "DCP": lambda path: dcp.save(state, checkpoint_id=path),
            "DCP, 4 threads": lambda path: dcp.save(
                state, storage_writer=dcp.FileSystemWriter(path, thread_count=4)
            ),
        }
        seconds = race(
            {name: lambda name=name: saves[name](folder / name) for name in saves},
            before=lambda name: shutil.rmtree(folder / name, ignore_errors=True),
        )
        report(f"dcp.save, {title}", seconds, ours="StorageWriter")
        native, stock = folder / "StorageWriter", folder / "DCP"
        loads = {
            "DCP": lambda: dcp.load(state, checkpoint_id=stock),
            "StorageReader, native folder": lambda: dcp.load(state, storage_reader=StorageReader(native)),
            "StorageReader, stock folder": lambda: dcp.load(state, storage_reader=StorageReader(stock)),
            "shardkeep.load, stock folder": lambda: sk.load(stock, state),
        }
        report(f"Warm load, {title}", race(loads), ours="StorageReader, native folder")


def main():
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    compare("1 GiB", llama_state(GIB))
    compare("2,000 tensors of 4 KiB", {f"t{number}": torch.randn(1024) for number in range(2000)})
