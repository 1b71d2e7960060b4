"""A plugin for tests of background work: the store `gated://`, and an observer of events.

`gated:///dir/x` is the folder /dir/x, where marker files steer every process that uses it:

    gate = Gate(tmp_path)
    with gate.holding("put", "step-2"):     # puts of paths that contain "step-2" wait
        ...
        gate.await_arrival()
    with gate.failing("delete"):            # and these raise BackendError
        ...
"""

import os
import sys
import time
from contextlib import contextmanager
from pathlib import Path

from shardkeep.backend import BackendError, StoreBackend, hookimpl
from shardkeep.registry import plugins
from shardkeep_backends.stores.filesystem import FileStore

events = []
opened = []
"""The location of each store that was made."""
deleted = []


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)
    return result


class Gate:
    def __init__(self, folder):
        self.folder = Path(folder)

    def uri(self, name):
        return f"gated://{self.folder}/{name}"

    def holding(self, verb, text=""):
        return self._marked(f"hold-{verb}", text)

    def failing(self, verb, text=""):
        return self._marked(f"fail-{verb}", text)

    def await_arrival(self):
        """The id of a process that is being held."""
        return int(eventually(lambda: list(self.folder.glob(".arrived-*")))[0].name.split("-")[1])

    @contextmanager
    def _marked(self, name, text):
        (self.folder / ".draft").write_text(text)
        (self.folder / ".draft").rename(self.folder / f".{name}")
        try:
            yield
        finally:
            (self.folder / f".{name}").unlink()
            for path in self.folder.glob(".arrived-*"):
                path.unlink()


class GatedStore(FileStore):
    def __init__(self, context):
        super().__init__(context)
        opened.append(context.location)

    def put(self, key, data, **keywords):
        self._pass("put", key)
        super().put(key, data, **keywords)

    def list(self, folder="", **keywords):
        self._pass("list", folder)
        return super().list(folder, **keywords)

    def read_into(self, key, offset, buffers):
        self._pass("read", key)
        super().read_into(key, offset, buffers)

    def delete(self, keys):
        for key in keys:
            self._pass("delete", key)
            deleted.append(self.local_path(key))
            super().delete([key])

    def _pass(self, verb, key):
        path = self.local_path(key)

        def applies(marker):
            try:
                return marker.read_text() in path.removeprefix(str(marker.parent))
            except OSError:
                return False

        for folder in Path(path).parents:
            if applies(hold := folder / f".hold-{verb}"):
                (folder / f".arrived-{os.getpid()}").touch()
                eventually(lambda hold=hold: not applies(hold), 120)
            if applies(folder / f".fail-{verb}"):
                raise BackendError(f"The gate refuses to {verb} {path}.")


@hookimpl
def shardkeep_backends():
    return [StoreBackend(["gated"], GatedStore)]


@hookimpl
def shardkeep_event(event):
    events.append(event)


@contextmanager
def installed(folder):
    """This plugin as a distribution in `folder`, so that a background process finds it too."""
    info = Path(folder) / f".site-{os.getpid()}" / "gated-1.dist-info"
    info.mkdir(parents=True, exist_ok=True)
    (info / "METADATA").write_text("Name: gated\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[shardkeep]\ngated = {__name__}\n")
    (search_path := sys.path).append(str(info.parent))
    before, plugins._registry = plugins._registry, None
    for record in (events, opened, deleted):
        record.clear()
    try:
        yield Gate(folder)
    finally:
        plugins._registry = before
        search_path.remove(str(info.parent))
