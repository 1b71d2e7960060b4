"""Decides which rank's saved state each rank of a load gets, also when the number of ranks has changed."""

import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

from shardkeep.planner import ranks
from shardkeep.planner.entries import Entry
from shardkeep.planner.keys import INNER, SUBCLASS, Path, dotted
from shardkeep.state import objects
from shardkeep.state.markers import RNG, PerRank, share_key, share_of
from shardkeep.state.nesting import nest, read_leaves, read_own
from shardkeep.state.saved import Saved
from shardkeep.state.tree import Branch, StateTree, Value, object_of, walk

_SHARE_KEY = re.compile(r"rank_\d+_of_(\d+)")


def add_per_rank(saved: Saved, tree: StateTree, wanted: Callable[[Path], bool], default: Any) -> None:
    """Add this rank's per-rank state to `saved`, for each `own` entry whose path is `wanted`.

    On another world size, the `on_resize` of the enclosing `PerRank`, or else `default`, decides what loads.
    """
    _PerRankLoad(saved, tree, default).run(wanted)


class _PerRankLoad:
    def __init__(self, saved: Saved, tree: StateTree, default: Any) -> None:
        self._saved = saved
        self._tree = tree
        self._default = default
        self._roots: dict[int, dict[Path, int]] = {}
        """The `own` entries to add, by the rank that saved them: each path with its index in the catalog."""

    def run(self, wanted: Callable[[Path], bool]) -> None:
        saved = self._saved
        for index, entry in enumerate(saved.catalog.entries):
            if entry.kind != "own" or not wanted(path := saved.paths[index]):
                continue
            if self._is_another_positions(path):
                saved.opened.add(index)
            elif saved.resized:
                self._resize_own(index, entry)
                saved.opened.add(index)
            elif saved.catalog.holds(entry, saved.rank):
                self._roots.setdefault(saved.rank, {})[entry.path] = index
                saved.opened.add(index)
        for rank, roots in self._roots.items():
            saved.add_own(rank, roots)
        for index in () if saved.resized else self._roots.get(saved.rank, {}).values():
            if self._has_other_keys(saved.paths[index]):
                entry = saved.catalog.entries[index]
                self._add_by_live_keys(index, entry, ranks.unpack(saved.catalog.holders(entry)), strict=False)
        for path, marker in self._tree.markers.items():
            share = share_of(marker)
            if share and self._add_share(path, marker, *share):
                continue
            # A format without per-rank state stores a single process's `PerRank` values as ordinary entries.
            # `on_resize` applies to those too.
            if saved.resized and saved.catalog.world_size == 1 and not saved.catalog.flattened:
                self._resize_unmarked(path, marker)
            if share:
                saved.move_subtree(path, (*path, share_key(*share)))

    def _is_another_positions(self, path: Path) -> bool:
        """Whether `path` is in a `PerRank` with a group, under another position than this rank's."""
        for length in range(1, len(path)):
            marker, key = self._tree.markers.get(path[:length]), str(path[length])
            if marker and (share := share_of(marker)) and _SHARE_KEY.fullmatch(key):
                return key != share_key(*share)
        return False

    def _resize_own(self, index: int, entry: Entry) -> None:
        saved, path = self._saved, self._saved.paths[index]
        holders = ranks.unpack(saved.catalog.holders(entry))
        marker = self._marker_of(path)
        policy = self._policy(marker)
        if not marker and (INNER in path or SUBCLASS in path):
            self._refuse_uneven(path)
            return
        if policy in (None, "first") and self._add_by_live_keys(index, entry, holders, strict=policy is None):
            return
        if policy is None and not marker and path in self._buffers:
            policy = "first"
            warnings.warn(
                f"The buffer {dotted(path)} differed between the {saved.catalog.world_size} ranks that saved "
                f"it, and all {saved.world_size} now get that of rank {holders[0]}. To choose otherwise, "
                'pass options={"on_resize": ...}.',
                stacklevel=2,
            )
        if policy == "first":
            self._roots.setdefault(holders[0], {})[entry.path] = index
        elif callable(policy):
            copies = [self._read_own(entry, holder) for holder in holders]
            saved.insert(path, policy(_revived(copies, marker), saved.rank, saved.world_size), index)
        else:
            self._keep(path, marker, saved.catalog.world_size, saved.world_size)

    def _marker_of(self, path: Path) -> PerRank | None:
        """Return the `PerRank` that `path` is in. One of a single rank goes before one of a group."""
        markers = self._tree.markers
        above = [markers[path[:n]] for n in range(1, len(path) + 1) if path[:n] in markers]
        return min(above, key=lambda marker: share_of(marker) is not None, default=None)

    def _policy(self, marker: PerRank | None) -> Any:
        return marker.on_resize if marker and marker.on_resize else self._default

    def _read_own(self, entry: Entry, rank: int) -> Any:
        saved = self._saved
        return read_own(saved.loader, saved.reader, entry.path, rank, allow_pickle=saved.allow_pickle)

    @cached_property
    def _buffers(self) -> set[Path]:
        return {(*path, name) for path, module in self._tree.modules for name in module.buffers()}

    @cached_property
    def _live(self) -> dict[Path, Any]:
        return {path: object_of(n) for path, n in walk(self._tree.root, ()) if isinstance(n, Value | Branch)}

    def _has_other_keys(self, path: Path) -> bool:
        """Whether this rank saved an unmarked dict under other keys than it has now.

        That happens to a data loader when the ranks are the same in number, but arranged differently.
        """
        leaf = self._saved.leaves.get(path)
        if (
            leaf is None
            or leaf.entry.kind != "value"
            or not isinstance(live := self._live.get(path), Mapping)
        ):
            return False
        return not self._marker_of(path) and _keys_differ(self._saved.value(leaf), live)

    def _add_by_live_keys(self, index: int, entry: Entry, holders: Sequence[int], *, strict: bool) -> bool:
        """If the ranks saved dicts that differ only in their keys, add the items that the live dict names.

        A data loader that files its position under its data-parallel rank has such a state. With `strict`,
        an item that no rank names is unexpected.
        """
        saved, path = self._saved, self._saved.paths[index]
        if not isinstance(live := self._live.get(path), Mapping) or not live:
            return False
        selection = _Selection()
        try:
            # The first and the last rank show most conflicts, and then the others need not be read.
            ends = {holder: self._read_own(entry, holder) for holder in {holders[0], holders[-1]}}
            _require_no_conflict(list(ends.values()), path)
            copies = [ends[holder] if holder in ends else self._read_own(entry, holder) for holder in holders]
            value = selection.select(copies, live, path)
        except _Conflict:
            return False
        if not selection.taken:
            return False
        saved.insert(path, value, index)
        saved.taken += selection.taken
        saved.left += selection.left if strict else []
        return True

    def _add_share(self, path: Path, marker: PerRank, rank: int, size: int) -> bool:
        """Prepare the load of a `PerRank` with a group. Return False if it was not saved with one."""
        saved = self._saved
        below = [(i, at) for i, at in enumerate(saved.paths) if at[: len(path)] == path and at != path]
        keys = [_SHARE_KEY.fullmatch(str(part)) for part in {at[len(path)] for _, at in below}]
        sizes = {int(key[1]) if key else 0 for key in keys}
        if len(sizes) != 1 or not (count := sizes.pop()):
            return False
        mine, policy = (*path, share_key(rank, size)), self._policy(marker)
        # A part is per-rank if the ranks that shared a position in the group did not agree on it.
        apart = [(i, at) for i, at in below if saved.catalog.entries[i].kind == "own"]
        if count == size:
            lost = [at for i, at in apart if i not in saved.opened and at[: len(mine)] == mine]
        else:
            lost = [at for _, at in apart] if policy not in (None, "keep") else []
        saved.problems += [
            f"{dotted(at)} differed between ranks that had the same rank in its group, so it loads only on "
            "the ranks that saved it"
            for at in lost[:1]
        ]
        if count != size and (policy in (None, "keep") or lost):
            self._keep(path, marker, count, size)
        elif count != size and policy == "first":
            saved.move_subtree((*path, share_key(0, count)), mine)
        elif count != size:
            copies = [self._read_shared((*path, share_key(n, count))) for n in range(count)]
            saved.insert(mine, policy(_revived(copies, marker), rank, size), below[0][0])
        saved.discard([at for at, _ in saved.under(path) if at[: len(mine)] != mine])
        return True

    def _resize_unmarked(self, path: Path, marker: PerRank) -> None:
        """Apply the `on_resize` policy to a `PerRank` subtree that was saved as ordinary entries."""
        saved, policy = self._saved, self._policy(marker)
        found = saved.under(path)
        if not found or policy == "first" or any(leaf.inner for _, leaf in found):
            return
        copies = [self._read_shared(path)] if callable(policy) else []
        saved.discard([at for at, _ in found])
        if callable(policy):
            saved.insert(
                path, policy(_revived(copies, marker), saved.rank, saved.world_size), found[0][1].index
            )
        else:
            self._keep(path, marker, 1, saved.world_size)

    def _read_shared(self, path: Path) -> Any:
        saved = self._saved
        found = saved.under(path)
        entries = [saved.catalog.entries[leaf.index] for _, leaf in found]
        read = read_leaves(saved.loader, saved.reader, entries, allow_pickle=saved.allow_pickle)
        return nest(
            [(at, item) for (at, _), (_, item) in zip(found, read, strict=True)], saved.containers, path
        )

    def _keep(self, path: Path, marker: PerRank | None, then: int, now: int) -> None:
        """Keep the live value of a per-rank subtree on a resized job. Without a policy, record a problem."""
        self._saved.kept.add(path)
        sizes = f"saved on {then} ranks, and this job has {now}"
        if self._policy(marker) is None:
            how = "PerRank(..., on_resize=...)" if marker else 'options={"on_resize": ...}'
            self._saved.problems.append(
                f"{dotted(path)} is each rank's own, {sizes}: say what to do with {how}"
            )
        elif marker and isinstance(marker.value, RNG):
            warnings.warn(
                f"The random generators in {dotted(path)} keep their live state: {sizes}.", stacklevel=2
            )

    def _refuse_uneven(self, path: Path) -> None:
        """Record that part of a tensor subclass is per-rank, which no `on_resize` can make up for."""
        self._saved.kept.add(path)
        tensor = path[: path.index(INNER if INNER in path else SUBCLASS)]
        self._saved.problems.append(
            f"{dotted(tensor)} is a tensor subclass that had uneven shards, or differed between ranks, so it "
            f"loads only on {self._saved.catalog.world_size} ranks"
        )


def _revived(copies: list[Any], marker: PerRank | None) -> Any:
    return objects.Reviver([marker and marker.value], strict=False).revive(copies)


def _keys_differ(saved: Any, live: Any) -> bool:
    """Whether, at some level, each of two nested dicts has a key that the other lacks."""
    if not isinstance(saved, Mapping) or not isinstance(live, Mapping):
        return False
    if saved.keys() - live.keys() and live.keys() - saved.keys():
        return True
    return any(_keys_differ(saved[key], live[key]) for key in saved.keys() & live.keys())


class _Conflict(Exception):
    """The ranks saved different values under one key, or none saved a key that the live dict has."""


class _Selection:
    """Merges the dicts that the ranks saved, and keeps what all ranks had and what the live dict names."""

    def __init__(self) -> None:
        self.taken: list[Path] = []
        self.left: list[Path] = []
        """The keys that only some ranks saved, and that the live dict has (`taken`) or lacks (`left`)."""

    def select(self, copies: Sequence[Any], live: Any, path: Path) -> Any:
        if _all_equal(copies, path):
            return copies[0]
        if not isinstance(live, Mapping) or not all(isinstance(copy, dict) for copy in copies):
            raise _Conflict
        by_key = _by_key(copies)
        if not live or not live.keys() <= by_key.keys():
            raise _Conflict
        selected = type(copies[0])()
        for key, items in by_key.items():
            at = (*path, str(key))
            if len(items) < len(copies):
                (self.taken if key in live else self.left).append(at)
            if len(items) == len(copies) or key in live:
                selected[key] = self.select(items, live.get(key), at)
        return selected


def _require_no_conflict(copies: Sequence[Any], path: Path) -> None:
    if all(isinstance(copy, dict) for copy in copies):
        for items in _by_key(copies).values():
            _require_no_conflict(items, path)
    elif not _all_equal(copies, path):
        raise _Conflict


def _by_key(copies: Sequence[dict[Any, Any]]) -> dict[Any, list[Any]]:
    by_key: dict[Any, list[Any]] = {}
    for copy in copies:
        for key, item in copy.items():
            by_key.setdefault(key, []).append(item)
    return by_key


def _all_equal(copies: Sequence[Any], path: Path) -> bool:
    encoded = (objects.encode(copy, path, allow_pickle=True) for copy in copies)
    first = next(encoded) if len(copies) > 1 else None
    return first is None or all(other == first for other in encoded)
