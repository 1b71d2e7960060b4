"""The interface for layers that change bytes, such as compression and encryption."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from shardkeep.interfaces.store import Buffer


@dataclass(frozen=True, slots=True)
class Block:
    """Where a block belongs. `decode` gets the values that `encode` got, unless the object was altered."""

    name: str
    """The last part of the object's key."""
    parameters: bytes
    """What `BlockLayer.begin` returned for the object."""
    offset: int
    """The position of the block's first byte in the object, before any layer."""
    last: bool
    """Whether the object ends with this block. Every object has a last block, which may be empty."""


class BlockLayer(ABC):
    """Encodes objects one block at a time. Core cuts the blocks, stores them, and serves ranged reads.

    Several threads call one instance at once.
    """

    authenticates: bool = False
    """Whether the layer detects tampering. It is then applied last, and objects without it are refused."""

    def begin(self) -> bytes:
        """Return the parameters of a new object, such as a nonce. They are stored as they are."""
        return b""

    def is_current(self, parameters: bytes) -> bool:
        """Whether an incremental save may reuse an object with these parameters, and not write it again."""
        return True

    @abstractmethod
    def encode(self, data: memoryview, block: Block) -> Buffer:
        """Return the stored form of a block. It may be at most 64 KiB longer than `data`."""

    @abstractmethod
    def decode(self, data: memoryview, size: int, block: Block) -> Buffer:
        """Return the `size` bytes that `data` encodes. `data` is untrusted, so allocate no more than that.

        Raise `ValueError` with the reason if it is damaged, and `CheckpointError` for any other obstacle,
        such as a missing key. Only damage makes a `Checkpointer` go back to an earlier step.
        """
