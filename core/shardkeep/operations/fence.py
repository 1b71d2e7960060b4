"""The check that stops a writer once another has taken over its root.

Each writer of a root has an epoch: the number of the claim that it stored there. Claims are numbered without
gaps and never deleted, so a writer is the newest for as long as the next number is free. One `stat` by name
shows that, even where listings lag.
"""

from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime

import msgspec
from msgspec import Struct

from shardkeep.errors import CorruptCheckpointError, RootTakenOverError
from shardkeep.interfaces.store import ObjectNotStoredError, Store

FOLDER = ".shardkeep/"
"""Where a root keeps its claims and its index."""
_MAX_CLAIM = 1 << 16


class Claim(Struct, frozen=True):
    """The content of a claim: which writer holds the epoch."""

    writer: str
    """Random, and the same for all ranks of one `Checkpointer`."""
    host: str
    pid: int
    time: float


def claim_key(epoch: int) -> str:
    return f"{FOLDER}epoch-{epoch}.json"


def read_claim(store: Store, epoch: int) -> Claim | None:
    """Return an epoch's claim, or None if it is damaged."""
    with suppress(CorruptCheckpointError, msgspec.DecodeError):
        return msgspec.json.decode(store.read(claim_key(epoch), limit=_MAX_CLAIM), type=Claim)
    return None


class Refused(RootTakenOverError, ObjectNotStoredError):
    """The fence's error. As an `ObjectNotStoredError`, it tells a format that its put has stored nothing."""


@dataclass(frozen=True)
class Fence:
    root: str
    """The root's location in its store."""
    epoch: int

    def check(self, store: Store) -> None:
        """Raise if a later epoch has been claimed. `store` is opened at the root."""
        if store.stat(claim_key(self.epoch + 1)) is None:
            return
        who = "Another job"
        if claim := read_claim(store, self.epoch + 1):
            when = datetime.fromtimestamp(claim.time, UTC)
            who += f" (process {claim.pid} on {claim.host}, at {when:%Y-%m-%d %H:%M:%S} UTC)"
        raise Refused(
            f"{who} has taken over {store.uri}, so this Checkpointer no longer saves or deletes there. "
            "If that job replaces this one, end this one. If they are two runs, give each its own root."
        )
