"""Lightweight ranks: the rounds of a repeated save and of a load, without tensors or storage.

They run the real coordinator and planner, and send the messages that an FSDP2 job with 300 tensors sends.
"""

import random
import time
import zlib
from functools import partial
from types import SimpleNamespace

import msgspec

from shardkeep.backend import ObjectNotFoundError
from shardkeep.coordinator.group import Coordinator
from shardkeep.planner.negotiation import Negotiation, PlanCache
from shardkeep_backends.formats.native import manifest
from shardkeep_backends.formats.native.reader import NativeReader
from support.simulation import TENSORS, catalog_of

OBJECTS = 4
"""For each rank, as with four I/O threads."""
TIMEOUT = 600
_decode_receipt = msgspec.msgpack.Decoder(tuple[list[manifest.DataObject], list[int] | None]).decode


class LightJob:
    """What all ranks share. They share their caches too, since a copy for each would fill the memory."""

    def __init__(self, size):
        self.size = size
        self.catalog = catalog_of(size)
        self.plans = PlanCache()
        for purpose in ("save", "load"):
            negotiation = Negotiation(self.catalog, 0, self.plans, purpose, None)
            negotiation.accept(negotiation.decide([negotiation.proposal()] * size))
        self.agreed = negotiation.expected
        self.manifest = self.commit([self.receipt(rank) for rank in range(size)])

    def coordinator(self, store, rank):
        made = Coordinator(store, rank, [rank])
        super(Coordinator, made).__init__(store, rank, self.size, "")
        made._plans = self.plans
        return made

    def receipt(self, rank):
        share, draw = TENSORS // OBJECTS, random.Random(rank).getrandbits
        rows = [
            (rank, "model", 614_400, 9_000, f"{draw(64):016x}", n * share, (n + 1) * share - 1)
            for n in range(OBJECTS)
        ]
        return msgspec.msgpack.encode((rows, None))

    def commit(self, receipts):
        objects = [record for receipt in receipts for record in _decode_receipt(receipt)[0]]
        return manifest.seal(manifest.Manifest("0" * 32, time.time(), self.agreed, objects))

    def open(self):
        """What each rank does with the manifest."""
        store = _OnlyManifest(self.manifest)
        NativeReader(SimpleNamespace(store=store, workers=None), manifest.read(store))

    def save(self, coordinator):
        with coordinator.begin("save file:///run/step-2", TIMEOUT) as operation:
            ticket = _Piggyback(b"+", lambda: b"+" + b"0" * 32)
            coordinator.plan(
                operation,
                lambda: self.catalog,
                "save",
                lambda entries: [b"same"] * len(entries),
                None,
                ticket,
            )
            operation.agree(self.receipt(coordinator.rank), partial(self._seal, operation))

    def load(self, coordinator, recording=None, opened=None):
        """Rank 0 sends `recording()` in place of the manifest, and each rank passes that to `opened`."""
        statuses = zlib.compress(bytes([3]) * (TENSORS + 1), 1)
        with coordinator.begin("load file:///run/step-2", TIMEOUT) as operation:
            reply = operation.agree(b"", lambda _: recording() if recording else self.manifest)
            opened(reply) if opened else None
            del reply
            match = _Piggyback(msgspec.msgpack.encode(([], statuses, [], [])), lambda: statuses)
            coordinator.plan(operation, lambda: self.catalog, "load", piggyback=match)
            operation.agree(b"\0", max)
            operation.agree(b"", max)
            operation.barrier()

    def _seal(self, operation, receipts):
        operation.seal()
        self.commit(receipts)
        return b""


class _Piggyback:
    def __init__(self, message, reply):
        self.message, self.decide, self.accept = lambda _: message, lambda *_: reply(), bool


class _OnlyManifest:
    where = str

    def __init__(self, data):
        self._data = data

    def read(self, key, limit):
        if key != manifest.KEY:
            raise ObjectNotFoundError(key)
        return self._data
