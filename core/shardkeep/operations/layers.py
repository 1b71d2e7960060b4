"""A session's layers, stacked over its store, with their hooks called in order."""

from collections.abc import Iterable
from contextlib import suppress

from shardkeep.engine.block_store import BlockStore
from shardkeep.errors import CheckpointError, CorruptCheckpointError
from shardkeep.interfaces.format import Workers
from shardkeep.interfaces.layer import Layer, LayerContext, RankGroup
from shardkeep.interfaces.store import ObjectNotFoundError, Store, changes_reads
from shardkeep.registry.target import Target

NEEDS = ".shardkeep-layers"
"""An object that names the `Layer`s without which a checkpoint cannot be read. Block layers need none."""
_HOOKS = ("before_write", "before_commit", "after_commit", "before_read", "after_read")


class LayerStack:
    """From the format down: the `Layer`s in the URI's order, then the block layers, then `bare`.

    A hook that prepares runs from the store upwards, and one that finishes from the format downwards. So a
    layer can always use the layers below it.
    """

    def __init__(self, target: Target, bare: Store, workers: Workers, group: RankGroup) -> None:
        self._bare, self._workers, self._group = bare, workers, group
        named = {backend.name: backend.factory(target.options) for backend in target.block_layers}
        self.blocks = BlockStore(bare, named, workers, target.block_layer)
        self.store: Store = self.blocks
        self._upwards: dict[str, Layer] = {}
        for backend in reversed(target.layers):
            layer = backend.factory(LayerContext(self.store, target.options, workers, group))
            self.store = self._upwards[backend.name] = layer
        self.names = [*reversed(self._upwards), *self.blocks.layers]
        self._needed = [
            name for name, layer in self._upwards.items() if layer.shared and changes_reads(layer)
        ]

    @property
    def with_hooks(self) -> list[str]:
        """The layers that have a step for which every rank must be called."""
        return [
            name
            for name, layer in self._upwards.items()
            if any(getattr(type(layer), hook) is not getattr(Layer, hook) for hook in _HOOKS)
        ]

    def use_base(self, base: "LayerStack") -> None:
        for name, layer in self._upwards.items():
            layer.use_base(base._upwards[name])

    def before_write(self, overwrite: bool) -> None:
        for layer in self._upwards.values():
            layer.before_write(overwrite)

    def before_commit(self) -> None:
        for layer in self._downwards():
            layer.before_commit()
        if self._needed and self._group.rank == 0:
            self._workers.run([self._record_needs])

    def after_commit(self) -> None:
        for layer in self._downwards():
            layer.after_commit()

    def before_read(self, whole: bool = True) -> None:
        for layer in self._upwards.values():
            layer.before_read(whole)

    def after_read(self) -> None:
        for layer in self._downwards():
            layer.after_read()

    def remove(self) -> None:
        for layer in self._downwards():
            layer.remove()
        if self._needed:
            self._bare.delete([NEEDS])

    def forget_old_needs(self) -> None:
        """After an overwrite of a checkpoint that had a `NEEDS` object."""
        if not self._needed:
            self._bare.delete([NEEDS])

    def require_needed(self) -> None:
        """For a checkpoint that cannot be opened: raise if it names a layer that this stack lacks."""
        with suppress(ObjectNotFoundError, CorruptCheckpointError):
            needed = self._bare.read(NEEDS, limit=1 << 10).decode(errors="replace").split("+")
            if absent := [name for name in needed if name not in self.names]:
                raise CheckpointError(
                    f"{self._bare.uri} was saved through the layer {absent[0]!r}. Install its plugin, and "
                    f"read it as {'+'.join(needed)}+{self._bare.uri}."
                ) from None

    def _record_needs(self) -> None:
        # A checkpoint that is a single file has no folder for the record.
        if self._bare.stat("") is None:
            data = "+".join(reversed(self._needed)).encode()
            self._bare.put(NEEDS, [data], size=len(data))

    def _downwards(self) -> Iterable[Layer]:
        return reversed(self._upwards.values())
