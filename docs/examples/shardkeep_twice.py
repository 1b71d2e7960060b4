"""A complete layer plugin: `twice+file:///run` stores each object twice, and restores lost ones on load."""

from functools import partial

from shardkeep.backend import Layer, LayerBackend, hookimpl

SHARDKEEP_API_VERSION = 1

SPARES = "spares/"


class TwiceLayer(Layer):
    def after_commit(self):
        if self.context.group.rank == 0:
            self.context.workers.run([self.remove])
            self._copy(self._keys(""), lambda key: SPARES + key)
        self._wait_for_rank_0()

    def before_read(self, whole=True):
        # `whole` is True for a load or a conversion. Only those repair: inspecting must not write.
        if whole and self.context.group.rank == 0:
            present = self._keys("")
            lost = [key for key in self._keys(SPARES) if key.removeprefix(SPARES) not in present]
            self._copy(lost, lambda key: key.removeprefix(SPARES))
        self._wait_for_rank_0()

    def remove(self):
        self.inner.delete([info.key for info in self.inner.list(SPARES)])

    def _keys(self, folder):
        [listing] = self.context.workers.run([lambda: list(self.inner.list(folder))])
        return {info.key for info in listing if folder or not info.key.startswith(SPARES)}

    def _copy(self, keys, renamed):
        def copy(key):
            size, step = self.inner.stat(key).size, self.context.workers.slab
            slabs = (self.inner.read_range(key, at, min(step, size - at)) for at in range(0, size, step))
            self.inner.put(renamed(key), slabs, size=size)

        self.context.workers.run([partial(copy, key) for key in keys])

    def _wait_for_rank_0(self):
        self.context.group.agree(b"", lambda messages: b"")


@hookimpl
def shardkeep_backends():
    return [LayerBackend("twice", TwiceLayer)]
