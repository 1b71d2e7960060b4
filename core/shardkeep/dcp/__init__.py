"""Shardkeep's stores and formats behind unchanged torch.distributed.checkpoint calls.

    dcp.save(state, storage_writer=shardkeep.dcp.StorageWriter("s3://bucket/run/step-9"))
    dcp.load(state, storage_reader=shardkeep.dcp.StorageReader("s3://bucket/run/step-9"))

Importing this imports torch.
"""

from shardkeep.dcp.reader import StorageReader
from shardkeep.dcp.writer import StorageWriter

__all__ = ["StorageReader", "StorageWriter"]
