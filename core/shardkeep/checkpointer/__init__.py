"""Numbered steps under one root: when to save, which to keep, and which to resume from. Free of torch."""

from shardkeep.checkpointer.checkpointer import Checkpointer
from shardkeep.checkpointer.tier import Tier

__all__ = ["Checkpointer", "Tier"]
