"""A file store that lets a test watch or break each call, under the scheme `faulty://`."""

from contextlib import contextmanager

from shardkeep.backend import StoreBackend, StoreWrapper, hookimpl
from shardkeep.registry.plugins import registry
from shardkeep_backends.stores.filesystem import FileStore


@contextmanager
def plugin(*backends):
    """Register backends in this process for a while."""

    class Plugin:
        @hookimpl
        def shardkeep_backends(self):
            return backends

    registry().register(Plugin(), "test")
    try:
        yield
    finally:
        registry().unregister("test")


def faulty(hook):
    """`hook(operation, key)` runs before each put, write, read and delete, and after a put ("done")."""

    class Faulty(StoreWrapper):
        def put(self, key, data, *, size=None, exclusive=False):
            def buffers():
                for buffer in data:
                    hook("write", key)
                    yield buffer

            hook("put", key)
            self.inner.put(key, buffers(), size=size, exclusive=exclusive)
            hook("done", key)

        def reuse_object(self, source, source_key, key):
            hook("put", key)
            size = self.inner.reuse_object(source.inner, source_key, key)
            hook("done", key)
            return size

        def read_into(self, key, offset, buffers):
            hook("read", key)
            self.inner.read_into(key, offset, buffers)

        def delete(self, keys):
            for key in keys:
                hook("delete", key)
                self.inner.delete([key])

    return plugin(StoreBackend(["faulty"], lambda context: Faulty(FileStore(context))))


def files(root):
    return sorted(str(path.relative_to(root)) for path in root.rglob("*") if path.is_file())


def flip(path, position):
    data = bytearray(path.read_bytes())
    data[position] ^= 0x10
    path.write_bytes(data)
