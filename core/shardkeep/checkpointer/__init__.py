"""The `Checkpointer`: when to save a step, which steps to keep (`retention`), and which to restore.

Importing this package does not import torch.
"""

from shardkeep.checkpointer.checkpointer import Checkpointer
from shardkeep.checkpointer.run import Run
from shardkeep.checkpointer.tier import Tier

__all__ = ["Checkpointer", "Run", "Tier"]
