"""Checks across all ranks that a checkpoint's keys fit the state, before a load changes anything."""

import warnings
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import msgspec
import numpy as np
from torch import Tensor

from shardkeep.engine.reading import Loader
from shardkeep.errors import StateMismatchError, bullets
from shardkeep.interfaces.format import Workers
from shardkeep.planner.boxes import Box
from shardkeep.planner.dtypes import ITEMSIZE
from shardkeep.planner.keys import SUBCLASS, Part, Path, dotted
from shardkeep.planner.ranks import describe
from shardkeep.state.binding import Binding, TensorRead
from shardkeep.state.optimizer_naming import GROUPS, STATE
from shardkeep.state.saved import Saved
from shardkeep.state.tree import Branch, StateTree
from shardkeep.tensors.memory import host_bytes

# The status that a rank reports for each saved entry: outside the state's top-level keys, unused, unused but
# allowed, or used. The group takes the maximum, so an entry that any rank uses counts as used.
_SKIPPED, _UNEXPECTED, _ALLOWED, _USED = range(4)


@dataclass(frozen=True)
class Outcome:
    """The unused keys that `allow_unexpected` permitted, and the top-level keys that the state left out."""

    unexpected: tuple[str, ...]
    skipped: tuple[str, ...]


class Matching:
    def __init__(
        self,
        tree: StateTree,
        saved: Saved,
        uri: str,
        may_miss: Callable[[str], bool],
        may_be_extra: Callable[[str], bool],
        *,
        strict: bool,
    ) -> None:
        self._strict = strict
        self._saved = saved
        self._uri = uri
        self._may_miss = may_miss
        self._may_be_extra = may_be_extra
        self._optimizers = [path for path, _ in tree.optimizers]
        root = tree.root
        self._tops = root.children if isinstance(root, Branch) else None
        self._other_tops = {str(part) for part in self._tops or () if type(part) is not str}
        self._is_flat = isinstance(root, Branch) and all(
            isinstance(n, Tensor) for n in root.children.values()
        )

    def asks_for(self, path: Path) -> bool:
        """Whether a saved path lies under a top-level key of the state. A bare module asks for all."""
        if (tops := self._tops) is None or path[0] in tops:
            return True
        words = dotted(path).split(".")
        prefixes = (str(path[0]), *(".".join(words[:count]) for count in range(1, len(words) + 1)))
        return any(prefix in tops or prefix in self._other_tops for prefix in prefixes)

    def message(self, binding: Binding, loader: Loader, workers: Workers, ranks: int) -> bytes:
        """Return what `decide` needs of this rank. `ranks` is the number of ranks that load together."""
        problems = [*binding.problems]
        problems += [
            f"missing from the checkpoint: {dotted(p)}"
            for p in binding.missing
            if not self._may_miss(dotted(p))
        ]
        problems += [_conflict(*pair) for pair in binding.tied_pairs if _differ(*pair, loader, workers)]
        statuses, inner = self._statuses(alone=ranks == 1)
        problems += [
            f"unexpected in the checkpoint: {dotted(p)}" for p, status in inner if status == _UNEXPECTED
        ]
        # A rank that loads alone cannot learn which items of a per-rank dict the other ranks take.
        left = [dotted(path) for path in self._saved.left if ranks == self._saved.world_size]
        taken = [*self._saved.taken]
        # The parts of a split tensor share one catalog entry, so their use is checked by key.
        for path, leaf in self._saved.split:
            if leaf.used:
                taken.append(path)
            elif self._strict or self.asks_for(path):
                left.append(dotted(path))
        items = [key for key in left if not self._may_be_extra(key)], list(map(dotted, taken))
        self._allowed_inner = [path for path, status in inner if status == _ALLOWED]
        return msgspec.msgpack.encode((list(dict.fromkeys(problems)), zlib.compress(statuses, 1), *items))

    def outcome(self, reply: bytes, *, warns: bool) -> Outcome:
        """Interpret the result of `decide`."""
        combined, paths = zlib.decompress(reply), self._saved.paths
        allowed = [*(paths[i] for i in _where(combined, _ALLOWED)), *self._allowed_inner]
        skipped = dict.fromkeys(str(paths[index][0]) for index in _where(combined, _SKIPPED))
        if skipped and warns:
            self._warn_of_skipped_weights(_where(combined, _SKIPPED))
        return Outcome(tuple(dict.fromkeys(map(dotted, allowed))), tuple(skipped))

    def _warn_of_skipped_weights(self, skipped: list[int]) -> None:
        """Warn of skipped entries of a flat state dict, whose top-level keys are single weights."""
        saved = self._saved
        tops = [saved.paths[i] for i in skipped if saved.catalog.entries[i].kind == "tensor"]
        keys = [str(path[0]) for path in tops if len(path) == 1]
        if keys := [key for key in keys if (self._is_flat or "." in key) and not self._may_be_extra(key)]:
            warnings.warn(
                f"The state has no place for these tensors of {self._uri}, which are not loaded. If that is "
                "intended, name them in allow_unexpected. To make it an error, pass "
                f'options={{"strict_keys": True}}.{bullets(keys)}',
                stacklevel=2,
            )

    def _statuses(self, *, alone: bool) -> tuple[bytearray, list[tuple[Path, int]]]:
        """Return the status of each catalog entry, and of each unused leaf that only this rank knows of."""
        saved = self._saved
        statuses = bytearray(len(saved.paths))
        inner = []
        for index in saved.opened:
            statuses[index] = _USED
        for path, leaf in saved.leaves.items():
            if not leaf.inner and leaf.used:
                statuses[leaf.index] = _USED
                for index in leaf.joined:
                    statuses[index] = _USED
            elif not leaf.used and leaf.inner:
                inner.append(path)
        inner += [path for path, leaf in saved.dropped.items() if leaf.inner]
        unused = _where(statuses, _SKIPPED)
        dropped = [
            path for path in (*(saved.paths[i] for i in unused), *inner) if self._may_be_extra(dotted(path))
        ]
        dropped = [path[: path.index(SUBCLASS)] if SUBCLASS in path else path for path in dropped]
        names = {name for path in dropped for name in (path[-1], dotted(path))}

        def status(path: Path) -> int:
            if not self._strict and not self.asks_for(path):
                return _SKIPPED
            return (
                _ALLOWED if self._may_be_extra(dotted(path)) or self._belongs_to(names, path) else _UNEXPECTED
            )

        for index in unused:
            entry = saved.catalog.entries[index]
            optional = entry.alias is not None and saved.reader.tied(entry.path)
            # A rank that loads alone cannot ask the others, so it assumes that an entry which only other
            # ranks saved is used by those ranks.
            elsewhere = alone and not saved.resized and not saved.catalog.holds(entry, saved.rank)
            statuses[index] = _USED if optional or elsewhere else status(saved.paths[index])
        return statuses, [(path, status(path)) for path in inner]

    def _belongs_to(self, parameters: set[Part], path: Path) -> bool:
        """Whether `path` is optimizer state or a hyperparameter of one of the named `parameters`."""
        return any(
            path[: len(root)] == root
            and len(path) > len(root) + 1
            and path[len(root)] in (STATE, GROUPS)
            and path[len(root) + 1] in parameters
            for root in self._optimizers
        )

    def decide(self, messages: list[bytes]) -> bytes:
        """Combine the ranks' messages, and raise `StateMismatchError` if the state of any rank does not fit.

        A rank that does not load has an empty message.
        """
        senders: dict[bytes, list[int]] = {}
        for rank, message in enumerate(messages):
            senders.setdefault(message, []).append(rank)
        loading = len(messages) - len(senders.pop(b"", ()))
        combined = np.zeros(len(self._saved.paths), np.uint8)
        reporters: dict[str, list[int]] = {}
        left: set[str] = set()
        taken: set[str] = set()
        for message, ranks in senders.items():
            problems, statuses, its_left, its_taken = msgspec.msgpack.decode(message)
            left.update(its_left)
            taken.update(its_taken)
            np.maximum(combined, np.frombuffer(zlib.decompress(statuses), np.uint8), out=combined)
            for problem in problems:
                reporters.setdefault(problem, []).extend(ranks)
        lines = [p if len(ranks) == loading else f"{p} ({describe(ranks)})" for p, ranks in reporters.items()]
        paths = self._saved.paths
        lines += [
            f"unexpected in the checkpoint: {dotted(paths[i])}"
            for i in _where(combined.tobytes(), _UNEXPECTED)
        ]
        lines += [f"unexpected in the checkpoint: {key}" for key in sorted(left - taken)]
        if lines := list(dict.fromkeys(lines)):
            raise StateMismatchError(
                f"The checkpoint at {self._uri} does not fit the state, which has not been changed. For keys "
                "that differ on purpose, pass rename, allow_missing or allow_unexpected. To skip a tensor of "
                f"another shape or dtype, name it in both allow_missing and allow_unexpected.{bullets(lines)}"
            )
        return zlib.compress(combined.tobytes(), 1)


def _where(statuses: bytes | bytearray, status: int) -> list[int]:
    found: list[int] = np.flatnonzero(np.frombuffer(statuses, np.uint8) == status).tolist()
    return found


def _conflict(first: TensorRead, second: TensorRead) -> str:
    both = f"{dotted(first.path)} and {dotted(second.path)}"
    return f"{both} are tied in the state, but were saved with different values"


def _differ(first: TensorRead, second: TensorRead, loader: Loader, workers: Workers) -> bool:
    """Whether two saved tensors differ anywhere within this rank's shards."""
    dtype = first.local.dtype

    def differs(box: Box) -> bool:
        one, other = (
            host_bytes(loader.read_box(w.leaf.reader, w.leaf.entry, box, dtype)) for w in (first, second)
        )
        return not np.array_equal(one, other)

    slabs = [
        slab for shard in first.local.shards for slab in shard.box.slabs(workers.slab // 4 // ITEMSIZE[dtype])
    ]
    return any(workers.run([partial(differs, slab) for slab in slabs]))
