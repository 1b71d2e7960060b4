"""Runs a scenario with DCP's own writer and reader and with Shardkeep's, and compares what it returns."""

import inspect
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.api import CheckpointException

from shardkeep import CheckpointError
from shardkeep.dcp import StorageReader, StorageWriter
from support.models import assert_same
from support.versions import not_on_torch


@dataclass
class Storage:
    """One of the two implementations, and a folder for it."""

    Writer: type
    Reader: type
    path: Path

    def save(self, state, **keywords):
        return dcp.save(state, storage_writer=self.Writer(self.path), **keywords)

    def load(self, state, **keywords):
        dcp.load(state, storage_reader=self.Reader(self.path), **keywords)
        return state

    def metadata(self):
        return self.Reader(self.path).read_metadata()


def both(folder):
    return (
        Storage(dcp.FileSystemWriter, dcp.FileSystemReader, folder / "stock"),
        Storage(StorageWriter, StorageReader, folder / "ours"),
    )


def compare(scenario, folder, refused, *arguments):
    stock, ours = both(folder)
    expected = scenario(stock, *arguments)
    assert expected is not None
    if refused:
        with pytest.raises((CheckpointException, CheckpointError), match=refused):
            scenario(ours, *arguments)
    else:
        assert_same(scenario(ours, *arguments), expected)


def like_stock(scenario=None, *, size=None, refused=None):
    """Make a test of `scenario(storage)`, or of `scenario(storage, rank)` on `size` ranks.

    `refused` marks a documented difference: stock DCP runs the scenario, and Shardkeep raises this message.
    """
    if scenario is None:
        return lambda scenario: like_stock(scenario, size=size, refused=refused)

    def alone(tmp_path):
        compare(scenario, tmp_path, refused)

    def on_ranks(ranks, tmp_path):
        def body(rank):
            compare(scenario, tmp_path, refused, rank)

        # The pool sends the body's module by value, and the ranks cannot import the scenario's.
        body.__module__ = scenario.__module__
        ranks.run(size, body)

    return on_ranks if size else alone


def needs(function, parameter):
    """Skip on a torch whose `function` lacks this parameter."""
    lacking = parameter not in inspect.signature(function).parameters
    return pytest.mark.skipif(lacking, reason=f"this torch has no {parameter}")


keeps_the_metadata = not_on_torch("2.9", "2.13", "stock DCP may complete and store a copy of the metadata")


def failures(call, *arguments, **keywords):
    """The exception of each rank on which `call` failed."""
    with pytest.raises(CheckpointException) as raised:
        call(*arguments, **keywords)
    return {rank: error for rank, (error, _) in raised.value.failures.items()}


def sample(seed=0):
    generator = torch.Generator().manual_seed(seed)
    return {
        "model": {"w": torch.randn(6, 4, generator=generator), "b": torch.randn(6, generator=generator)},
        "step": seed,
    }
