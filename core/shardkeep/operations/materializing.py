"""The steps of a load for models that were built on the meta device."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager

from shardkeep.planner.keys import Path, dotted
from shardkeep.pretrained.meta import Materialization
from shardkeep.state.binding import TensorRead
from shardkeep.state.tree import StateTree


class MetaModels:
    """The transformers models of a state that have tensors on the meta device."""

    def __init__(self, tree: StateTree) -> None:
        self._tree = tree
        found = ((path, live, Materialization(live)) for path, live in tree.modules)
        self._models = [model for model in found if model[2].is_needed]
        self._filled: dict[Path, set[str]] = {}
        self._empty: dict[Path, list[str]] = {}

    def __bool__(self) -> bool:
        return bool(self._models)

    @contextmanager
    def allocated(self, *, warns: bool) -> Iterator[None]:
        """Give the tensors memory. They keep it only if the block succeeds, and has given them values."""
        try:
            for _, live, model in self._models:
                model.allocate()
                self._tree.read_again(live)
            yield
            for path, _, model in self._models:
                model.release(self._empty[path], warns=warns)
        finally:
            for *_, model in self._models:
                model.undo()

    def note_filled(self, reads: Sequence[TensorRead]) -> None:
        for path, *_ in self._models:
            own = (read for read in reads if read.path[: len(path)] == path)
            self._filled[path] = {str(read.path[len(path)]) for read in own if not read.leaf.has_gaps}

    def initialize(self, loaded_apart: Collection[str]) -> None:
        """Initialise what the load does not fill. This comes first, so that it cannot overwrite anything."""
        for path, _, model in self._models:
            apart = {key.removeprefix(f"{dotted(path)}." if path else "") for key in loaded_apart}
            self._empty[path] = model.initialize(self._filled[path], apart)
