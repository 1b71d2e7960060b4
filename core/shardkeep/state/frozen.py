"""The frozen parameters of a `Trainable`: a save stores their digests, and a load compares those."""

import weakref
from collections.abc import Callable, Iterator, Mapping
from math import prod

import msgspec
import xxhash
from msgspec import Struct
from torch import Tensor, nn

from shardkeep.coordinator.operation import Operation
from shardkeep.engine.device_waits import await_devices
from shardkeep.errors import CheckpointError
from shardkeep.planner.boxes import Box, Shape
from shardkeep.planner.keys import Path, dotted
from shardkeep.state import subclasses
from shardkeep.state.saved import Saved
from shardkeep.state.tree import Branch, ModuleNode, StateTree, Value, walk
from shardkeep.tensors.digests import Sums, added, box_digest
from shardkeep.tensors.shards import LocalPart, Sharder, is_composite, is_sharded, local_of

FROZEN = "__frozen__"
"""The key, below a frozen parameter's own, of the value that describes it."""
_INCOMPLETE = "sharded over ranks that are not all in this call"
_CONFLICT = "different on ranks that should hold the same shard"

_trained: weakref.WeakKeyDictionary[nn.Module, set[str]] = weakref.WeakKeyDictionary()
"""For each model, the parameters that a save or load has found trainable. They are always stored."""


class _Shards(Struct, array_like=True):
    dtype: str
    shape: Shape
    digests: list[tuple[Box, Sums]]


def replace_frozen(tree: StateTree, operation: Operation, group_ranks: Mapping[int, int]) -> None:
    """Collective, if the state has a `Trainable`: put a description in the place of each frozen parameter."""
    if not tree.trainables:
        return
    operation.barrier(tree.steps)
    places = {(*path, name): (node, name) for path, node in tree.trainables for name in _frozen_names(node)}
    tensors = {path: node.children[name] for path, (node, name) in places.items()}
    for path, description in _describe(tensors, operation, Sharder(group_ranks, "save")).items():
        if description in (_INCOMPLETE, _CONFLICT):
            raise CheckpointError(f"Cannot take the digest of {dotted(path)}, which is {description}.")
        node, name = places[path]
        node.children[name] = Branch({}, {FROZEN: Value(description)})


class FrozenCheck:
    """Takes the descriptions out of `saved`, so that a load leaves those parameters as they are."""

    def __init__(self, tree: StateTree, saved: Saved, may_miss: Callable[[str], bool]) -> None:
        self.keys: set[str] = set()
        self._is_collective = any(entry.path[-1] == FROZEN for entry in saved.catalog.entries)
        self._live: dict[Path, object] = {}
        self._expected: dict[Path, object] = {}
        if not self._is_collective and not any(path[-1] == FROZEN for path in saved.leaves):
            return
        taken: dict[Path, Path] = {}
        for path, node in walk(tree.root, ()):
            if isinstance(node, ModuleNode):
                described = dict(_described(node, path, saved))
                taken |= {(*path, name): at for name, at in described.items()}
                self._live |= {(*path, name): node.children[name] for name in described}
                if described:
                    _trained.setdefault(node.live.module, set()).update(
                        node.live.state.keys() - described.keys()
                    )
        saved.read_values([saved.leaves[at] for at in taken.values()])
        self.keys = set(map(dotted, taken))
        self._expected = {
            p: saved.value(saved.leaves[at]) for p, at in taken.items() if not may_miss(dotted(p))
        }
        saved.discard(list(taken.values()))

    def problems(self, operation: Operation, group_ranks: Mapping[int, int]) -> list[str]:
        """Collective: return a line for each live parameter that is not the one that was described."""
        if not self._is_collective and not self._expected:
            return []
        among = operation if self._is_collective else Operation(operation.action, operation.timeout)
        tensors = {path: self._live[path] for path in self._expected}
        return [
            f"{dotted(path)} was frozen in training and is not stored, and this model has other values: it "
            f"is {found}, and was {self._expected[path]}"
            for path, found in _describe(tensors, among, Sharder(group_ranks, "load into")).items()
            if found != self._expected[path]
        ]


def _described(node: ModuleNode, path: Path, saved: Saved) -> Iterator[tuple[str, Path]]:
    for name, child in node.children.items():
        found = saved.locate((*path, name)) if isinstance(child, Tensor) else None
        if found and (*found, FROZEN) in saved.leaves:
            yield str(name), (*found, FROZEN)


def _frozen_names(node: ModuleNode) -> list[str]:
    """A sharded subclass is stored, because its inner tensors depend on the sharding."""
    trained = _trained.setdefault(node.live.module, set())
    parameters = list(node.live.parameters())
    trained.update(name for parameter, names in parameters if parameter.requires_grad for name in names)
    frozen = {name for _, names in parameters for name in names} - trained
    return [
        name
        for name, child in node.children.items()
        if isinstance(name, str) and name in frozen and isinstance(child, Tensor)
        if not (is_sharded(child) and is_composite(local_of(child)))
    ]


def _describe(tensors: Mapping[Path, object], operation: Operation, sharder: Sharder) -> dict[Path, str]:
    """Collective: return each tensor's dtype, shape and digest, as text."""
    await_devices(operation, (tensor for tensor in tensors.values() if isinstance(tensor, Tensor)))
    described, sharded = {}, {}
    cache: dict[object, _Shards] = {}
    for path, tensor in tensors.items():
        assert isinstance(tensor, Tensor)
        operation.tick()
        operation.check()
        if not is_sharded(tensor) and is_composite(tensor):
            inner = subclasses.describe(tensor, path)[1].values()
            parts = [_shards(part) for each in inner if (part := sharder.split_inner(each, path, tensor))]
            digest = xxhash.xxh3_128_hexdigest(" ".join(_text([part]) for part in parts).encode())
            described[path] = f"subclass {list(tensor.shape)} {digest}"
        elif local := sharder.split(tensor, path):
            # Tied parameters are read once.
            key = path if local.memory is None else local.memory
            shards = cache[key] = cache.get(key) or _shards(local)
            if local.layout is None:
                described[path] = _text([shards])
            else:
                sharded[path] = shards
    message = msgspec.msgpack.encode({dotted(path): shards for path, shards in sharded.items()})
    joined = msgspec.msgpack.decode(operation.agree(message, _join), type=dict[str, str])
    return described | {path: joined[dotted(path)] for path in sharded}


def _shards(local: LocalPart) -> _Shards:
    digests = [(shard.box, box_digest(shard.tensor, shard.box, local.shape)) for shard in local.shards]
    return _Shards(local.dtype, local.shape, digests)


def _join(messages: list[bytes]) -> bytes:
    by_key: dict[str, list[_Shards]] = {}
    for message in dict.fromkeys(messages):
        for key, shards in msgspec.msgpack.decode(message, type=dict[str, _Shards]).items():
            by_key.setdefault(key, []).append(shards)
    return msgspec.msgpack.encode({key: _text(parts) for key, parts in by_key.items()})


def _text(parts: list[_Shards]) -> str:
    dtype, shape = parts[0].dtype, parts[0].shape
    distinct = {pair for part in parts for pair in part.digests}
    if len(dict(distinct)) < len(distinct):
        return _CONFLICT
    if sum(box.numel for box, _ in distinct) != prod(shape):
        return _INCOMPLETE
    sums = b"".join(value.to_bytes(8, "little") for value in added(digest for _, digest in distinct))
    return f"{dtype} {list(shape)} {xxhash.xxh3_128_hexdigest(sums)}"
