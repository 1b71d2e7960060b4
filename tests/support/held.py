"""The store `held://`, a folder whose requests a test can delay, count and see stale listings of.

    with held_store() as store, store.holding("put", "shardkeep.json") as request:
        ...                     # starts the request, in another thread
        request.await_arrival()
        ...                     # runs while that request is on its way

A put is held after all of its data has been read, so no check of the product can come after the hold.
"""

import threading
from contextlib import contextmanager
from dataclasses import replace

from shardkeep.backend import StoreBackend, StoreWrapper
from shardkeep_backends.stores.filesystem import FileStore
from support.faults import plugin


class Request:
    def __init__(self, verb, text):
        self.verb, self.text = verb, text
        self.arrived, self.released, self.landed = (threading.Event() for _ in range(3))

    def await_arrival(self):
        assert self.arrived.wait(30)


class Control:
    def __init__(self):
        self.calls = []
        """The verb and the path of each call."""
        self.unlisted = lambda path: False
        self.exclusive = True
        self._requests = []

    @contextmanager
    def holding(self, verb, text):
        """Holds the first such request until the block ends, and then waits for it to take effect."""
        self._requests.append(request := Request(verb, text))
        try:
            yield request
        finally:
            request.released.set()
        assert request.landed.wait(30)

    @contextmanager
    def passing(self, verb, path):
        self.calls.append((verb, path))
        waiting = (r for r in self._requests if r.verb == verb and r.text in path and not r.arrived.is_set())
        if request := next(waiting, None):
            request.arrived.set()
            request.released.wait(120)
        try:
            yield
        finally:
            if request:
                request.landed.set()


@contextmanager
def held_store():
    control = Control()

    class Held(StoreWrapper):
        def put(self, key, data, *, size=None, exclusive=False):
            content = [bytes(buffer) for buffer in data]
            with control.passing("put", self.where(key)):
                self.inner.put(key, content, size=size, exclusive=exclusive and control.exclusive)

        def delete(self, keys):
            with control.passing("delete", self.where(keys[0])):
                self.inner.delete(keys)

        def list(self, folder="", *, recursive=True):
            with control.passing("list", self.where(folder)):
                listing = self.inner.list(folder, recursive=recursive)
                return [info for info in listing if not control.unlisted(self.where(info.key))]

        def stat(self, key):
            with control.passing("stat", self.where(key)):
                return self.inner.stat(key)

        def read(self, key, *, limit):
            with control.passing("read", self.where(key)):
                return self.inner.read(key, limit=limit)

        def read_into(self, key, offset, buffers):
            with control.passing("read", self.where(key)):
                self.inner.read_into(key, offset, buffers)

    def open_store(context):
        # Without `progress`, as a remote store: it cannot drop a request whose operation has failed.
        store = FileStore(replace(context, progress=lambda: None))
        store.uri = store.uri.replace("file://", "held://")
        return Held(store)

    with plugin(StoreBackend(["held"], open_store)):
        yield control
