"""The steps that `load` and `transfer` share to put saved contents into a live state."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor
from torch.nn.parameter import is_lazy

from shardkeep.coordinator.failure import public_kind
from shardkeep.coordinator.operation import Operation
from shardkeep.engine.reading import Loader
from shardkeep.errors import CheckpointError
from shardkeep.interfaces.format import Reader, Workers
from shardkeep.operations.matching import Matching
from shardkeep.planner.catalog import Catalog
from shardkeep.planner.dtypes import can_cast
from shardkeep.planner.keys import SUBCLASS, Path, dotted, matcher
from shardkeep.planner.transforms import (
    Transforms,
    apply_transforms,
    parse_transforms,
    require_optimizer_state_alike,
)
from shardkeep.pretrained.layout import Imported, for_load
from shardkeep.reports import LoadReport
from shardkeep.state.binding import Binding
from shardkeep.state.frozen import FrozenCheck
from shardkeep.state.optimizer_binding import bind_optimizer
from shardkeep.state.optimizer_loading import refresh_host_weights
from shardkeep.state.renaming import Rename, Renamer
from shardkeep.state.saved import Saved
from shardkeep.state.subclasses import Record
from shardkeep.state.transforming import SavedViews
from shardkeep.state.tree import StateTree, walk
from shardkeep.tensors.memory import DTYPE_NAMES
from shardkeep.tensors.shards import Sharder


@dataclass(frozen=True)
class MatchOptions:
    """The caller's arguments that say how saved keys may differ from the state's keys."""

    rename: Rename | None
    allow_missing: Iterable[str]
    allow_unexpected: Iterable[str]
    strict: bool = False
    transforms: Transforms = ()


class Match:
    """A `Piggyback`, whose `decide` raises `StateMismatchError`."""

    def __init__(self, matching: Matching, message: bytes, *, warns: bool) -> None:
        self._matching = matching
        self._message = message
        self._warns = warns

    def message(self, expected: Catalog | None = None) -> bytes:
        return self._message

    def decide(self, messages: list[bytes], as_expected: bool = False) -> bytes:
        return self._matching.decide(messages)

    def accept(self, reply: bytes) -> None:
        self.outcome = self._matching.outcome(reply, warns=self._warns)


class Restoration:
    """One rank's restoration of a state from a `Reader`.

    The caller first decides the per-rank state in `saved`. It then calls `bind` and `match`, reads the
    tensors in `binding.reads`, and calls `apply`.
    """

    def __init__(
        self,
        tree: StateTree,
        match_options: MatchOptions,
        uri: str,
        reader: Reader,
        loader: Loader,
        *,
        rank: int,
        world_size: int,
        allow_pickle: bool,
    ) -> None:
        self._tree = tree
        self._uri = uri
        self._loader = loader
        self._strict = match_options.strict
        missing = _patterns("allow_missing", match_options.allow_missing)
        unexpected = _patterns("allow_unexpected", match_options.allow_unexpected)
        self.imported = imported = Imported({})
        """What the models' libraries allow beyond the caller's arguments, once `transform` has run."""
        self._transforms = parse_transforms(match_options.transforms)
        self._may_miss = _either(matcher(missing), imported.may_miss)
        self._may_be_extra = _either(matcher(unexpected), imported.may_be_extra)
        self._may_drop = bool(missing and unexpected)
        self._renamer = Renamer(match_options.rename, [path for path, _ in tree.optimizers])
        self.saved = Saved(reader, loader, self._renamer, rank, world_size, allow_pickle=allow_pickle)
        self._matching = Matching(
            tree, self.saved, uri, self._may_miss, self._may_be_extra, strict=self._strict
        )
        self.asks_for = self._matching.asks_for

    def transform(self, is_published: bool, details: Mapping[str, Any] | None) -> None:
        """Apply the caller's transforms to the saved tensors, and then the conversions of the libraries.

        With the reader's `details`, this rank gives the warnings.
        """
        if not self._transforms and not (is_published and self._tree.modules):
            return
        saved = SavedViews(self.saved)
        views = apply_transforms(self._transforms, saved.views, saved.ties)
        if self._transforms and any(self._tree.optimizers):
            require_optimizer_state_alike(saved.views, views)
        if is_published:
            imported = for_load(self._tree.modules, views, details)
            views = imported.views
            self.imported.may_miss |= imported.may_miss
            self.imported.may_be_extra |= imported.may_be_extra
            self.imported.loaded_apart |= imported.loaded_apart
        if views != saved.views:
            saved.install(views)

    def bind(self, group_ranks: Mapping[int, int]) -> Binding:
        """Match the state to the saved leaves, and return the reads and calls needed.

        The state is not changed.
        """
        for path, module in self._tree.modules:
            for name, wrapped in module.wrapped_names():
                self.saved.accept_wrapped((*path, name), (*path, wrapped))
        self._group_ranks = group_ranks
        self._frozen = FrozenCheck(self._tree, self.saved, self._may_miss)
        self.imported.may_miss |= self._frozen.keys
        if self._may_drop:
            self.saved.drop(dict(self._misfits()))
        values = [(path, leaf) for path, leaf in self.saved.leaves.items() if leaf.entry.kind == "value"]
        self.saved.read_values([leaf for path, leaf in values if self.asks_for(path)])
        sharder = Sharder(group_ranks, "load into")
        self.binding = Binding(
            self.saved, sharder, partial(bind_optimizer, self._tree, self._may_miss), self._may_miss
        )
        self.binding.bind_root(self._tree.root)
        return self.binding

    def _misfits(self) -> Iterator[tuple[Path, Path]]:
        """Yield the live and saved paths of tensors that do not fit, and may be missing and unexpected."""
        for path, live in walk(self._tree.root, ()):
            if isinstance(live, Tensor) and self._may_miss(dotted(path)):
                found = self.saved.locate(path)
                if found and self._may_be_extra(dotted(found)) and not self._fits(live, found):
                    yield path, found

    def _fits(self, live: Tensor, found: Path) -> bool:
        if leaf := self.saved.leaves.get((*found, SUBCLASS)):
            return Record.from_value(self.saved.value(leaf), found).shape == live.shape
        if (leaf := self.saved.leaves.get(found)) is None or leaf.entry.kind != "tensor":
            return True
        return is_lazy(live) or (
            leaf.entry.shape == live.size() and can_cast(leaf.entry.dtype, DTYPE_NAMES.get(live.dtype, ""))
        )

    def match(self, operation: Operation, workers: Workers) -> "Match":
        """Collective: return the question whether the source fits the state of every rank, for one round."""
        # Only rank 0 speaks of `rename`, so that a large job does not repeat it thousands of times.
        for idle in self._renamer.unmatched() if operation.rank == 0 else ():
            if self._strict:
                self.binding.problems.append(idle)
            else:
                warnings.warn(f"In the load of {self._uri}, {idle}.", stacklevel=2)
        self.binding.problems += self._frozen.problems(operation, self._group_ranks)
        message = self._matching.message(self.binding, self._loader, workers, operation.size)
        self._match = Match(self._matching, message, warns=operation.rank == 0)
        return self._match

    def apply(self, operation: Operation) -> None:
        """Collective: assign the loaded values, and call each stateful object's `load_state_dict`."""
        steps = self.binding.steps()
        steps.popleft()()
        refresh_host_weights(self._tree)
        operation.barrier(steps)

    def report(self, format: str, size: int, seconds: Mapping[str, float]) -> LoadReport:
        binding = self.binding
        missing = map(dotted, (*binding.missing, *binding.defaulted))
        return LoadReport(
            uri=self._uri,
            format=format,
            bytes=size,
            seconds=seconds,
            missing=tuple(key for key in missing if key not in self._frozen.keys),
            unexpected=self._match.outcome.unexpected,
            skipped=self._match.outcome.skipped,
            cast=tuple(map(dotted, binding.cast)),
            tied=tuple(map(dotted, binding.tied)),
            renamed=self.saved.renamed(),
        )


@contextmanager
def notes_on_error() -> Iterator[list[str]]:
    """Yield a list of notes, and append them to the message of a `CheckpointError` that the block raises."""
    notes: list[str] = []
    try:
        yield notes
    except CheckpointError as error:
        if not notes:
            raise
        explained = public_kind(error)("\n".join([str(error), *notes]))
        raise explained.with_traceback(error.__traceback__) from error.__cause__


def require_rank(name: str, rank: object, size: int) -> None:
    if isinstance(rank, bool) or not isinstance(rank, int) or not 0 <= rank < size:
        raise CheckpointError(f"{name} must be a rank within the group, 0 to {size - 1}, not {rank!r}.")


def _either(matches: Callable[[str], bool], keys: set[str]) -> Callable[[str], bool]:
    return lambda key: key in keys or matches(key)


def _patterns(name: str, given: object) -> list[str]:
    patterns = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise CheckpointError(f'{name} takes keys or globs, such as ["model.head"] or "*", not {given!r}.')
    return [str(pattern) for pattern in patterns]
