"""`PeerLayer`: the store that formats read and write, and the protocol of a replicated save and load."""

import logging
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import partial

import msgspec

from shardkeep.backend import (
    BackendError,
    Buffer,
    CheckpointChangedError,
    CheckpointError,
    CheckpointExistsError,
    CheckpointNotFoundError,
    CorruptCheckpointError,
    Layer,
    LayerContext,
    ObjectExistsError,
    ObjectInfo,
    ObjectNotFoundError,
    Store,
)
from shardkeep_backends.layers.peer import index, placement
from shardkeep_backends.layers.peer.checksums import BLOCK, WIDTH
from shardkeep_backends.layers.peer.copies import Copies
from shardkeep_backends.layers.peer.index import Index, ObjectRecord
from shardkeep_backends.layers.peer.inventory import (
    ClusterState,
    Inventory,
    all_gather,
    gather_cluster_state,
    locate_copies,
    newest_index,
)
from shardkeep_backends.layers.peer.transport import PGTransport
from shardkeep_backends.listing import list_objects

logger = logging.getLogger("shardkeep")

_MAX_INLINE = 8 * WIDTH
"""The largest checksum table, in bytes, kept in the index. Larger tables are separate objects."""
_MAX_MANIFEST = 256 << 20
"""Objects written during the format's commit are copied to every node, if they are at most this size."""
_REQUEST = 16 << 20
"""The minimum request size. Reads are padded to whole checksum blocks, so large ones waste less."""

_own_saves: deque[str] = deque(maxlen=32)
"""The ids of the latest saves that this process has committed."""

_Gathered = tuple[list[ObjectRecord], dict[str, bytes]]
"""Object records, and by name the content of the objects that every node stores."""


class PeerLayer(Layer):
    """Presents one save as a store: a new, empty save for writing, or the newest committed one for reading.

    Until `before_write` or `before_read` selects a save, store calls pass through to the inner store.
    """

    def __init__(self, context: LayerContext) -> None:
        super().__init__(context)
        self.uri = f"peer+{self.inner.uri}"
        self.shared = False
        self.request_size = max(self.request_size, _REQUEST)
        self.max_gap = max(self.max_gap, BLOCK)
        self._group = context.group
        self._workers = context.workers
        self._transport = PGTransport(self.inner, context.group, context.workers.slab)
        self._connection = ExitStack()
        self._cluster = ClusterState([], "", set(), "")
        self._index = Index("", 0, [], [])
        self._copies: Copies | None = None
        self._partners: Sequence[int] = ()
        self._committing = False
        self._delete_on_close = False
        """Whether `close` deletes the current save's local objects. True until this rank enters the barrier
        before the index is written, because until then the save cannot have committed.
        """

    def use_base(self, base: Layer) -> None:
        assert isinstance(base, PeerLayer)
        self._transport.base = base.inner

    def before_write(self, overwrite: bool = False) -> None:
        cluster, _ = gather_cluster_state(self.context)
        if cluster.committed and not overwrite:
            raise CheckpointExistsError(
                f"{self.uri} already holds a checkpoint, on this node or another. "
                "Choose another URI, or pass overwrite=True."
            )
        replicas = self._replicas(cluster, default=1)
        nodes = cluster.nodes()
        self._partners = placement.partners(nodes, replicas)[self._group.rank]
        self._delete_on_close = True
        self._select(cluster, Index(cluster.next_id, replicas, nodes, []), Inventory({}, {}))

    def before_commit(self) -> None:
        self._committing = True

    def after_commit(self) -> None:
        """Commit the save: store the format's manifest on every node, and after a barrier the index."""
        copies = self._selected
        mine = [*copies.records.values()]
        everywhere = [record for record in mine if record.everywhere]
        contents = self._workers.run([partial(copies.read, record) for record in everywhere])
        message = msgspec.msgpack.encode(
            (mine, {r.name: c for r, c in zip(everywhere, contents, strict=True)})
        )
        records, manifests = msgspec.msgpack.decode(self._group.agree(message, _gather), type=_Gathered)
        self._index = msgspec.structs.replace(self._index, records=records)
        if self._is_leader:
            self._workers.run([partial(self._put_local, copies.folder + n, c) for n, c in manifests.items()])
        self._delete_on_close = False
        self._barrier()
        if self._is_leader:
            self._workers.run([self._put_index])
        self._barrier()
        self._connection.close()
        _own_saves.append(self._index.id)
        if self._is_leader:
            # Loads use only the newest committed save, so delete all older saves, committed or not.
            self._clean_up(lambda save_id: save_id < self._index.id, "what the save replaces")

    def before_read(self, whole: bool = True) -> None:
        cluster, local = gather_cluster_state(self.context)
        if not cluster.committed:
            if whole:
                raise CheckpointNotFoundError(
                    f"There is no committed checkpoint at {self.uri}, on any node of this group. "
                    "Check the URI, and that the save finished."
                )
            self._select(cluster, self._index, Inventory({}, {}))
            return
        found = newest_index(self.context, cluster, local)
        inventory = locate_copies(self.context, cluster, found)
        lost = [record for record in found.records if not inventory.good[record.name]]
        if lost and whole:
            raise CorruptCheckpointError(_describe_loss(self.uri, found, lost, cluster))
        self._select(cluster, found, inventory)

    def after_read(self) -> None:
        """Restore missing or damaged copies and indexes, if every rank has `repair` on. Collective."""
        copies, locations = self._selected, self._cluster.locations
        mine = (self.context.options["repair"], copies.found_damaged)
        reports = all_gather(self._group, mine, tuple[bool, dict[str, set[int]]])
        if all(wanted for wanted, _ in reports):
            damaged = {name: set(found) for name, found in copies.inventory.damaged.items()}
            for _, by_name in reports:
                for name, found in by_name.items():
                    damaged.setdefault(name, set()).update(found)
            replicas = self._replicas(self._cluster, default=self._index.replicas)
            plan = placement.repairs(self._index.records, copies.inventory.good, damaged, locations, replicas)
            here = [record for record, location in plan if location == copies.location]
            ranks = locations[copies.location].ranks
            share = sorted(here, key=lambda r: -r.size)[ranks.index(self._group.rank) :: len(ranks)]
            tasks: list[Callable[[], None]] = [partial(self._copy_here, record) for record in share]
            if self._is_leader and copies.location in self._cluster.without_index:
                tasks.append(self._put_index)
            self._workers.run([partial(self._try_repair, task) for task in tasks])
            if plan:
                self._barrier()
        self._connection.close()

    def remove(self) -> None:
        index.remove(self.inner, lambda save_id: True)

    def close(self) -> None:
        try:
            # The connection is still open only if the operation failed or no longer needs it, so ignore
            # errors from closing it.
            with suppress(CheckpointError):
                self._connection.close()
        finally:
            if self._delete_on_close:
                self._clean_up(lambda save_id: save_id == self._index.id, "the objects of the failed save")
            super().close()

    def put(
        self, key: str, data: Iterable[Buffer], *, size: int | None = None, exclusive: bool = False
    ) -> None:
        if self._copies is None:
            super().put(key, data, size=size, exclusive=exclusive)
        elif exclusive and index.data_name(key) in self._copies.records:
            raise ObjectExistsError(f"{self.where(key)} already exists.")
        else:
            self._replicate(index.data_name(key), data, size)

    def reuse_object(self, source: Store, source_key: str, key: str) -> int | None:
        """Reuse only from a base that this process saved, since a format checks just one of the copies."""
        assert isinstance(source, PeerLayer)
        base, name = source._selected, index.data_name(key)
        record = base.records.get(index.data_name(source_key))
        if record is None or source._index.id not in _own_saves:
            return None
        try:
            table = base.table(record)
        except CheckpointError:
            self._workers.tick()
            return None
        if not self._transport.reuse(base.folder + record.name, self._selected.folder + name, self._partners):
            return None
        self._record(name, record.size, table)
        return record.size

    def read_into(self, key: str, offset: int, buffers: Sequence[memoryview]) -> None:
        if self._copies is None:
            super().read_into(key, offset, buffers)
        elif record := self._copies.records.get(index.data_name(key)):
            try:
                self._copies.read_into(record, offset, buffers)
            except CorruptCheckpointError:
                self._raise_if_removed()
                raise
        else:
            raise ObjectNotFoundError(f"{self.where(key)} does not exist.")

    def list(self, folder: str = "", *, recursive: bool = True) -> Iterator[ObjectInfo]:
        if self._copies is None:
            yield from super().list(folder, recursive=recursive)
            return
        objects = (
            ObjectInfo(key, record.size, index.time_of(self._index.id))
            for record in [*self._copies.records.values()]
            if (key := index.key_of(record.name))
        )
        yield from list_objects(objects, folder, recursive)

    def stat(self, key: str) -> ObjectInfo | None:
        if self._copies is None:
            return super().stat(key)
        record = self._copies.records.get(index.data_name(key))
        return None if record is None else ObjectInfo(key, record.size, index.time_of(self._index.id))

    def delete(self, keys: Sequence[str]) -> None:
        if self._copies is None:
            super().delete(keys)
            return
        # Only drop the records, so that the index omits them. The files are deleted with the save's folder.
        for name in map(index.data_name, keys):
            while self._copies.records.pop(name, None):
                name = index.sums_name(name)

    def local_path(self, key: str) -> str | None:
        """Return None once a save is selected: a memory-mapped file would bypass checksum verification."""
        return super().local_path(key) if self._copies is None else None

    @property
    def _selected(self) -> Copies:
        assert self._copies is not None
        return self._copies

    @property
    def _is_leader(self) -> bool:
        return self._cluster.locations[self._selected.location].leader == self._group.rank

    def _raise_if_removed(self) -> None:
        """Raise `CheckpointChangedError` if this location's index has disappeared since the read began.

        Removal deletes the index before the objects, so this tells a concurrent removal from corruption.
        """
        had_index = (
            self._selected.location not in self._cluster.without_index
            and self._index.id == self._cluster.committed
        )
        if had_index and self.inner.stat(index.index_key(self._index.id)) is None:
            raise CheckpointChangedError(
                f"{self.uri} was replaced or removed during the read. Read it again, or read a newer one."
            ) from None

    def _select(self, cluster: ClusterState, selected: Index, inventory: Inventory) -> None:
        """Direct store calls to the save `selected`, and connect to the other ranks. Collective."""
        self._cluster, self._index = cluster, selected
        self._copies = Copies(self.context, self._transport, cluster, selected, inventory)
        self._connection.enter_context(self._transport.connected())

    def _replicas(self, cluster: ClusterState, default: int) -> int:
        """Return the number of extra copies to keep. Rank 0 warns if there are too few nodes for it."""
        asked: int | None = self.context.options["replicas"]
        replicas = default if asked is None else asked
        nodes = sorted({location.node for location in cluster.locations})
        if len(nodes) <= replicas and self._group.rank == 0:
            warnings.warn(_describe_too_few_nodes(nodes, replicas), stacklevel=2)
        return replicas

    def _replicate(self, name: str, data: Iterable[Buffer], size: int | None) -> None:
        """Write an object locally and to this rank's partners, and record it for the index."""
        hasher = self._transport.put(self._selected.folder + name, data, size, self._partners)
        self._record(name, hasher.size, hasher.table())

    def _record(self, name: str, size: int, table: bytes) -> None:
        copies = self._selected
        if separate := len(table) > _MAX_INLINE:
            self._replicate(index.sums_name(name), [table], len(table))
        everywhere = self._committing and size <= _MAX_MANIFEST
        copies.inventory.good[name] = [copies.location]
        copies.records[name] = ObjectRecord(
            name, size, None if separate else table, self._group.rank, everywhere
        )

    def _put_local(self, key: str, content: bytes) -> None:
        if self.inner.stat(key) is None:
            self.inner.put(key, [content], size=len(content))

    def _put_index(self) -> None:
        content = index.encode(self._index)
        self.inner.put(index.index_key(self._index.id), [content], size=len(content))

    def _copy_here(self, record: ObjectRecord) -> None:
        self.inner.put(self._selected.folder + record.name, self._selected.stream(record), size=record.size)

    def _try_repair(self, task: Callable[[], None]) -> None:
        """Run a repair task, and only log a storage error: the load itself has already succeeded."""
        try:
            task()
        except (BackendError, CorruptCheckpointError) as error:
            self._workers.tick()
            logger.warning("%s is loaded, but has fewer copies than it should: %s", self.uri, error)

    def _clean_up(self, chosen: Callable[[str], bool], what: str) -> None:
        try:
            self._workers.clean_up(partial(index.remove, self.inner, chosen))
        except CheckpointError as error:
            logger.warning("Could not remove %s at %s: %s", what, self.uri, error)

    def _barrier(self) -> None:
        self._group.agree(b"", lambda _: b"")


def _gather(messages: list[bytes]) -> bytes:
    """Merge all ranks' records, the lowest rank winning on a duplicate name, with rank 0's manifests."""
    gathered = [msgspec.msgpack.decode(message, type=_Gathered) for message in messages]
    records = {record.name: record for mine, _ in reversed(gathered) for record in mine}
    return msgspec.msgpack.encode((sorted(records.values(), key=lambda r: r.name), gathered[0][1]))


def _describe_too_few_nodes(nodes: Sequence[str], replicas: int) -> str:
    survives = (
        f"The checkpoint has no second copy, and is lost with node {nodes[0]}."
        if len(nodes) == 1
        else f"The checkpoint survives the loss of {len(nodes) - 1} of them, not of {replicas}."
    )
    return (
        f"The peer layer needs {replicas + 1} nodes for replicas={replicas}, and the group has {len(nodes)}. "
        f'{survives} Add nodes, lower replicas, or set options={{"node": ...}} if hosts share a name.'
    )


def _describe_loss(uri: str, found: Index, lost: Sequence[ObjectRecord], cluster: ClusterState) -> str:
    by_writer: dict[int, list[str]] = {}
    for record in lost:
        by_writer.setdefault(record.writer, []).append(record.name)
    lines = "".join(
        f"\n  - written by rank {rank} on node {found.nodes[rank]}: {', '.join(names)}"
        for rank, names in sorted(by_writer.items())
    )
    with_index = {
        location.node for n, location in enumerate(cluster.locations) if n not in cluster.without_index
    }
    gone = sorted(set(found.nodes) - with_index)
    absent = f" These nodes of the save are absent or empty: {', '.join(gone)}." if gone else ""
    return (
        f"Too much of {uri} is lost: {len(lost)} of its {len(found.records)} objects are whole on no node of "
        f"this group. It was saved with replicas={found.replicas}.{absent} Load it with a group that "
        f"includes a node that has them, or use an earlier checkpoint.{lines}"
    )
