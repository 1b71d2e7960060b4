"""The `sim` store. Every request lets other tasks run, and may meet a fault."""

import math
from typing import NamedTuple

from shardkeep.backend import (
    BackendError,
    ObjectExistsError,
    ObjectInfo,
    ObjectNotFoundError,
    ObjectNotStoredError,
    ObjectTooShortError,
    Store,
)
from simulation.scheduler import Killed
from simulation.seams import MANIFEST


class Stored(NamedTuple):
    content: bytes
    modified: float
    listed_from: float
    writer: object
    """The process whose listings show it at once, if any does."""


class Disk:
    """The objects of one history, by their whole URI."""

    def __init__(self, world):
        self.objects = {}
        self.capacity = math.inf
        self.listing_lag = 0.0
        """The longest that a new object is left out of listings."""
        self.lists_own_writes = True
        self._world = world

    def store(self, name, content, exclusive, writer):
        world, old = self._world, self.objects.get(name)
        if exclusive and old:
            raise ObjectExistsError(f"{name} already exists.")
        if self.capacity < math.inf and self.used() + len(content) > self.capacity:
            world.count_fault("full disk", name)
            raise ObjectNotStoredError(f"Could not write {name}: no space left on the device.")
        listed_from = old.listed_from if old else 0.0
        if self.listing_lag and not old and world.random.random() < 0.5:
            listed_from = world.scheduler.now + self.listing_lag * world.random.random()
        writer = writer if self.lists_own_writes else None
        self.objects[name] = Stored(content, world.scheduler.wall_clock(), listed_from, writer)
        world.trace(f"put {name}", detail=not name.endswith(MANIFEST))

    def remove(self, name):
        if self.objects.pop(name, None):
            self._world.trace(f"delete {name}", detail=not name.endswith(MANIFEST))

    def used(self):
        return sum(len(stored.content) for stored in self.objects.values())

    def below(self, prefix):
        return sorted(name for name in self.objects if name.startswith(prefix))


class SimulatedStore(Store):
    concurrency = 1

    def __init__(self, world, context):
        self.uri = f"sim://{context.location.strip('/')}"
        self._world = world
        self._objects = world.disk.objects

    def put(self, key, data, *, size=None, exclusive=False):
        name, world = self.where(key), self._world
        self._request("request", name)
        content = b"".join([bytes(buffer) for buffer in data])
        writer = world.scheduler.current.process
        point = "commit" if key.endswith(MANIFEST) else "put"
        self._request(point, name, lambda: world.disk.store(name, content, exclusive, writer))

    def reuse_object(self, source, source_key, key):
        name, world, sizes = self.where(key), self._world, []
        writer = world.scheduler.current.process

        def copy():
            if original := self._objects.get(source.where(source_key)):
                world.disk.store(name, original.content, False, writer)
                world.count_fault("reused object", name, detail=True)
                sizes.append(len(original.content))

        self._request("put", name, copy)
        return sizes[0] if sizes else None

    def delete(self, keys):
        for name in map(self.where, keys):
            self._request("delete", name, lambda name=name: self._world.disk.remove(name))

    def read(self, key, *, limit):
        content = self._content(key)
        return bytearray(content) if len(content) <= limit else super().read(key, limit=limit)

    def read_into(self, key, offset, buffers):
        content = self._content(key)
        for buffer in buffers:
            if buffer.nbytes and offset + buffer.nbytes > len(content):
                raise ObjectTooShortError(f"{self.where(key)} ends at byte {len(content)}.")
            buffer[:] = content[offset : offset + buffer.nbytes]
            offset += buffer.nbytes

    def stat(self, key):
        self._request("request", name := self.where(key))
        stored = self._objects.get(name)
        return stored and ObjectInfo(key, len(stored.content), stored.modified)

    def list(self, folder="", *, recursive=True):
        self._request("request", prefix := f"{self.uri}/{folder}")
        world, listing = self._world, {}
        process = world.scheduler.current.process
        lagging = world.disk.listing_lag and not process.observer
        for name in world.disk.below(prefix):
            stored, rest = self._objects[name], name[len(prefix) :]
            if lagging and stored.listed_from > world.scheduler.now and stored.writer is not process:
                world.count_fault("stale listing", name, detail=True)
            elif recursive or "/" not in rest:
                listing[rest] = ObjectInfo(folder + rest, len(stored.content), stored.modified)
            elif (subfolder := rest[: rest.index("/") + 1]) not in listing:
                listing[subfolder] = ObjectInfo(folder + subfolder, 0, 0)
        return [*listing.values()]

    def _content(self, key):
        self._request("request", name := self.where(key))
        if name not in self._objects:
            raise ObjectNotFoundError(f"{name} does not exist.")
        return self._objects[name].content

    def _request(self, point, name, effect=None):
        """The effect comes after the latency, so that of a frozen process lands only when it wakes."""
        world = self._world
        scheduler = world.scheduler
        if scheduler.stopped:
            raise Killed
        failure = None
        if not scheduler.current.process.observer:
            failure = world.faults.reach(point, name, effect)
            draw = scheduler.random.random()
            scheduler.block(draw / 500 if draw < 0.98 else 0.03)
        if failure in ("failed call", "late effect"):
            raise BackendError(f"The request for {name} failed.")
        if effect:
            effect()
        if failure:
            raise BackendError(f"The reply for {name} was lost.")
