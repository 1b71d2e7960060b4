"""Saving from thousands of ranks in one process: the real planner, messages, headers and manifest.

Only the transport and the tensor bytes are left out. Ranks whose catalogs are the same send the same
messages, so one of them speaks for all.
"""

import time
from dataclasses import dataclass

import msgspec

from shardkeep.backend import WriteItem
from shardkeep.planner.catalog import ALONE, Catalog
from shardkeep.planner.entries import Entry
from shardkeep.planner.layouts import Cut, Mesh
from shardkeep.planner.negotiation import Negotiation, PlanCache
from shardkeep_backends.formats.native import manifest
from shardkeep_backends.formats.native.bundles import bundle
from shardkeep_backends.formats.native.objects import header_of

TENSORS = 300
SHAPE = (16384, 4096)


def name_of(number):
    return f"layers.{number // 10}.block.linear{number % 10}.weight"


def catalog_of(world_size, replicas=1):
    """What each rank of an FSDP2 job, or an HSDP job with `replicas`, captures."""
    mesh = Mesh((replicas, world_size // replicas), ((0, world_size),), (Cut(1, 0),))
    entries = [Entry(("model", name_of(n)), "bfloat16", SHAPE, layout=1) for n in range(TENSORS)]
    return Catalog([*entries, Entry(("step",), kind="value")], layouts=[ALONE, mesh])


@dataclass
class Outcome:
    coordinator: float
    """Seconds that rank 0 spends on all ranks' messages and on the manifest."""
    rank: float
    """Seconds that each rank spends on its own plan and headers, all at the same time."""
    traffic: int
    """Bytes that the ranks send to rank 0."""
    manifest: bytes


def simulate(world_size, replicas=1, caches=None):
    catalog, caches = catalog_of(world_size, replicas), caches or (PlanCache(), PlanCache())
    clocks = {"coordinator": 0.0, "rank": 0.0}

    def timed(who, work, *arguments):
        start = time.perf_counter()
        result = work(*arguments)
        clocks[who] += time.perf_counter() - start
        return result

    def negotiation(rank):
        return Negotiation(catalog, rank, caches[rank], "save", lambda entries: [b"same"] * len(entries))

    def receipt(agreed):
        items = [
            WriteItem(entry, box, 2 * box.numel, None, index)
            for index, entry in enumerate(agreed.entries[:TENSORS])
            for box, writer, _ in agreed.pieces_held(entry, 1)
            if writer == 1
        ]
        sizes = [(label, *header_of(part), part[0].index, part[-1].index) for label, part in bundle(items, 4)]
        return [
            (label, size, len(header), "f" * 16, first, last) for label, header, size, first, last in sizes
        ]

    def commit(agreed, receipts):
        decode = msgspec.msgpack.Decoder(list[manifest.DataObject]).decode
        objects = [record for receipt in receipts for record in decode(receipt)]
        return manifest.seal(manifest.Manifest("0" * 32, time.time(), agreed, objects))

    leader, other = negotiation(0), timed("rank", negotiation, 1)
    agreed, traffic = None, 0
    while agreed is None:
        proposal = timed("rank", other.proposal)
        messages = [leader.proposal(), *(bytes(bytearray(proposal)) for _ in range(world_size - 1))]
        reply = timed("coordinator", leader.decide, messages)
        traffic += sum(map(len, messages))
        leader.accept(reply)
        agreed = timed("rank", other.accept, reply)
    records = timed("rank", receipt, agreed)
    receipts = [msgspec.msgpack.encode([(rank, *record) for record in records]) for rank in range(world_size)]
    sealed = timed("coordinator", commit, agreed, receipts)
    return Outcome(clocks["coordinator"], clocks["rank"], traffic + sum(map(len, receipts)), sealed)
