"""Runs a training framework on the ranks of a `RankPool`."""

import itertools
import os
import signal

import pytest
import torch.distributed as dist

import shardkeep as sk


def as_torchrun():
    """Set the variables from which a framework learns that a launcher has started the ranks."""
    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0", OMP_NUM_THREADS="1", HF_HUB_OFFLINE="1")


def kill_in_save(ranks, size, number, body, *arguments):
    """Run `body`, and kill the last rank when it has written its data for its `number`th save."""

    def doomed(rank):
        from shardkeep_backends.formats.native.writer import NativeWriter

        write, count = NativeWriter.write, itertools.count(1)

        def write_and_die(*given):
            written = write(*given)
            if next(count) == number:
                os.kill(os.getpid(), signal.SIGKILL)
            return written

        if rank == size - 1:
            NativeWriter.write = write_and_die
            body(rank, *arguments)
            pytest.fail("The run ended before that save.")
        with pytest.raises((RuntimeError, sk.CheckpointError)):
            body(rank, *arguments)

    ranks.run(size, doomed, dead=[size - 1])
