"""A root's index: what its writer knew of the steps when it last began a save.

With it, a restore or a prune reads a few manifests and not all. It is only a cache of them: a step's own
manifest is read again before the step is loaded or deleted. Each epoch has an index of its own, so a writer
that has been replaced cannot overwrite its successor's.
"""

import re
from contextlib import suppress

import msgspec
import xxhash
from msgspec import Struct, field
from msgspec.structs import replace

from shardkeep.checkpointer.history import Rollback, Step
from shardkeep.errors import CorruptCheckpointError
from shardkeep.interfaces.store import ObjectNotFoundError, Store
from shardkeep.operations.fence import FOLDER, claim_key

_CLAIM = re.compile(rf"{re.escape(FOLDER)}epoch-(\d{{1,18}})\.json")
_INDEX = re.compile(rf"{re.escape(FOLDER)}\.?index-(\d{{1,18}})(\.\w+\.tmp)?")
_MAX_SIZE = 1 << 30
_CHECKSUM_LINE = 17


class RootIndex(Struct):
    steps: list[Step] = field(default_factory=list)
    begun: dict[str, int] = field(default_factory=dict)
    """The saves that were in progress when the index was written: their steps, by `Notes.attempt`."""
    cancelled: dict[str, int] = field(default_factory=dict)
    """Likewise, the saves whose objects a later writer has deleted. A late manifest of one is ignored."""
    abandoned: set[int] = field(default_factory=set)
    """The steps with uncommitted objects that their writer has failed to delete."""
    latest: int = -1
    """The step of the last commit."""
    highest: int = -1
    """The highest step that any writer has begun."""


class _Stored(Struct):
    """The index as it is stored. Most steps have the same list of rollbacks, so each list is stored once."""

    index: RootIndex
    histories: list[tuple[Rollback, ...]]
    history_of_step: list[int]


def latest_epoch(store: Store) -> int:
    """Return the number of the root's newest claim, or 0 if no writer has claimed it."""
    listed = (_CLAIM.fullmatch(info.key) for info in store.list(FOLDER))
    epoch = max((int(found[1]) for found in listed if found), default=0)
    # A cached listing may lack the newest claims, so the next numbers are also looked up by name.
    while store.stat(claim_key(epoch + 1)):
        epoch += 1
    return epoch


def read_index(store: Store, epoch: int) -> RootIndex:
    """Return the newest index of an epoch up to `epoch`. It is empty if that is damaged, or there is none."""
    with suppress(CorruptCheckpointError, msgspec.DecodeError):
        for writer in range(epoch, 0, -1):
            with suppress(ObjectNotFoundError):
                return _decode(store.read(_key(writer), limit=_MAX_SIZE))
    return RootIndex()


def write_index(store: Store, epoch: int, index: RootIndex) -> None:
    histories: dict[tuple[Rollback, ...], int] = {}
    positions = [histories.setdefault(step.notes.rollbacks, len(histories)) for step in index.steps]
    bare = replace(index, steps=[_with_rollbacks(step, ()) for step in index.steps])
    body = msgspec.json.encode(_Stored(bare, list(histories), positions))
    store.put(_key(epoch), [_checksum_line(body), body], size=_CHECKSUM_LINE + len(body))


def remove_indexes_before(store: Store, epoch: int) -> None:
    listed = (_INDEX.fullmatch(info.key) for info in store.list(FOLDER))
    store.delete([found[0] for found in listed if found and int(found[1]) < epoch])


def _key(epoch: int) -> str:
    return f"{FOLDER}index-{epoch}"


def _checksum_line(body: bytes | bytearray) -> bytes:
    return f"{xxhash.xxh3_64_hexdigest(body)}\n".encode()


def _decode(data: bytearray) -> RootIndex:
    body = data[_CHECKSUM_LINE:]
    if data[:_CHECKSUM_LINE] != _checksum_line(body):
        return RootIndex()
    stored = msgspec.json.decode(body, type=_Stored)
    pairs = zip(stored.index.steps, stored.history_of_step, strict=True)
    return replace(stored.index, steps=[_with_rollbacks(step, stored.histories[n]) for step, n in pairs])


def _with_rollbacks(step: Step, rollbacks: tuple[Rollback, ...]) -> Step:
    if step.notes.rollbacks == rollbacks:
        return step
    return replace(step, notes=replace(step.notes, rollbacks=rollbacks))
