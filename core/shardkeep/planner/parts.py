"""Planning for `collective=False`: each rank decides alone, and the parts are joined afterwards."""

from collections.abc import Sequence
from math import prod

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from shardkeep.errors import CheckpointError, CorruptCheckpointError
from shardkeep.planner import replicas
from shardkeep.planner.balance import spread_by_key
from shardkeep.planner.catalog import Catalog, require_loadable
from shardkeep.planner.entries import Entry
from shardkeep.planner.keys import Path, dotted
from shardkeep.planner.layouts import Mesh
from shardkeep.planner.merge import mark_own, merge, root_in
from shardkeep.planner.replicas import Fingerprints


class _Summary(Struct):
    catalog: bytes
    fingerprints: list[bytes]


def is_split_among_replicas(catalog: Catalog, entry: Entry) -> bool:
    """Whether the entry is a replicated DTensor, of which each replica writes only a part."""
    layout = catalog.layouts[entry.layout]
    return entry.layout != 0 and isinstance(layout, Mesh) and layout.copies > 1


def plan_alone(catalog: Catalog) -> Catalog:
    """Return one rank's catalog, with the writing of each replicated DTensor split among its replicas."""
    entries = list(catalog.entries)
    for index, entry in enumerate(entries):
        layout = catalog.layouts[entry.layout]
        if isinstance(layout, Mesh) and is_split_among_replicas(catalog, entry):
            entries[index] = spread_by_key(entry, layout.copies, prod(layout.shape) // layout.copies)
    return replace(catalog, entries=entries)


def summarize(catalog: Catalog, world_size: int, fingerprint: Fingerprints | None) -> bytes:
    """Encode one rank's input to `join_parts`: its catalog from `plan_alone`, and its entries' checksums.

    A DTensor whose mesh spans the group needs no checksum, because no rank outside the mesh can have a copy.
    """

    def may_have_other_copies(entry: Entry) -> bool:
        layout = catalog.layouts[entry.layout]
        spans_group = isinstance(layout, Mesh) and prod(layout.shape) == world_size
        return entry.kind != "own" and not spans_group

    found = iter(fingerprint([*filter(may_have_other_copies, catalog.entries)]) if fingerprint else ())
    prints = [next(found, b"") if may_have_other_copies(entry) else b"" for entry in catalog.entries]
    return msgspec.msgpack.encode(_Summary(msgspec.msgpack.encode(catalog), prints))


def join_parts(summaries: Sequence[bytes]) -> Catalog:
    """Merge every rank's summary, given in rank order, into the catalog of the whole checkpoint.

    Raises `CheckpointError` if what the ranks wrote does not add up to one state.
    """
    try:
        return _joined([msgspec.msgpack.decode(summary, type=_Summary) for summary in summaries])
    except (ValueError, LookupError, msgspec.DecodeError) as error:
        raise CorruptCheckpointError(f"The ranks' parts of the save are damaged ({error}).") from error


def _joined(parts: Sequence[_Summary]) -> Catalog:
    members: dict[bytes, list[int]] = {}
    for rank, part in enumerate(parts):
        members.setdefault(part.catalog, []).append(rank)
    catalogs = {encoded: msgspec.msgpack.decode(encoded, type=Catalog) for encoded in members}
    for catalog in catalogs.values():
        require_loadable(catalog)
    plan = merge([(catalogs[encoded], ranks) for encoded, ranks in members.items()], len(parts), "parts")
    slots = replicas.slots(plan, frozenset((*plan.compare, *plan.buffers)))

    def report(rank: int, part: _Summary) -> tuple[bytes, bytes]:
        paths = (entry.path for entry in catalogs[part.catalog].entries)
        prints: dict[Path, bytes] = dict(zip(paths, part.fingerprints, strict=True))
        return part.catalog, replicas.digests(plan, slots, rank, lambda some: [prints[e.path] for e in some])

    reports = [report(rank, part) for rank, part in enumerate(parts)]
    found = [slot[0] for slot in replicas.differing(plan, slots, reports)]
    drifted = set(plan.buffers).difference(replicas.buffers_to_compare(plan, found))
    joined = mark_own(plan.catalog, [index for index in found if index not in drifted])
    irregular = {
        e.path for e in joined.entries if e.kind == "own" or not isinstance(joined.layouts[e.layout], Mesh)
    }
    for catalog in catalogs.values():
        for entry in catalog.entries:
            if is_split_among_replicas(catalog, entry) and root_in(irregular, entry.path):
                raise CheckpointError(
                    f"The ranks do not hold one and the same tensor under {dotted(entry.path)}, so with "
                    "collective=False its replicas cannot share the writing. Wrap it in PerRank, give "
                    "each tensor its own key, or save with collective=True."
                )
    require_loadable(joined)
    return joined
