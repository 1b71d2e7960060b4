"""A rank's connections in the tree of a large group, and how the group builds that tree, once per launch."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import msgspec

from shardkeep.coordinator import hosted
from shardkeep.coordinator.hosted import CONNECT_TIMEOUT, LOOPBACK, Address, HostedStore
from shardkeep.coordinator.kv import KeyValueStore, pauses
from shardkeep.coordinator.timed_calls import TimedCaller
from shardkeep.coordinator.topology import Nodes, Place, nodes_of, place_of
from shardkeep.errors import CoordinationError

logger = logging.getLogger("shardkeep")

MAX_FLAT = 8
"""A group of up to this many ranks builds no tree, and runs its rounds in the job's store."""
_NODE_PATIENCE = 1.0
_ASKING = b"\0asking"
_BUILT, _UNREACHABLE, _UNDECIDED = b"built", b"unreachable", b"undecided"


@dataclass(frozen=True)
class TreeSpec:
    """What a process needs to take a rank's place in the tree."""

    rank: int
    place: Place
    own: Address | None
    parent: Address | None
    siblings: int
    """How many children the parent has."""


class Tree:
    """Clients of the store that this rank hosts, if it has children, and of its parent's."""

    def __init__(self, spec: TreeSpec, server: Any = None) -> None:
        self.spec = spec
        self.own = HostedStore(spec.rank, spec.own) if spec.own else None
        self.parent = HostedStore(spec.place.parent or 0, spec.parent) if spec.parent else None
        self._server = server
        self._node = self.parent if spec.rank != spec.place.leader else self.own
        self._caller = TimedCaller()

    def claim_for_node(self, job: KeyValueStore, key: str, value: bytes) -> bytes:
        """`job.claim`, by only the first rank of this node to get here. It leaves the result for the others.

        If that rank or the node's leader does not answer, each rank makes the request itself.
        """
        asking, found = _ASKING + self.spec.rank.to_bytes(4), _ASKING
        deadline = time.monotonic() + _NODE_PATIENCE
        with suppress(CoordinationError, TimeoutError):
            for _ in pauses(1) if self._node else ():
                found = self._on_node(lambda node: node.claim(key, asking))
                if not found.startswith(_ASKING):
                    return found
                if found == asking or time.monotonic() > deadline:
                    break
        result = job.claim(key, value)
        if found != _ASKING:
            with suppress(CoordinationError, TimeoutError):
                self._on_node(lambda node: node.claim(key, result, found))
        return result

    def forget_claims(self, keys: list[str]) -> None:
        """On a node's leader, delete what `claim_for_node` has left."""
        if self._node and self._node is self.own:
            with self._node.client() as node:
                node.delete(keys)

    def _on_node(self, request: Callable[[KeyValueStore], bytes]) -> bytes:
        def call() -> bytes:
            assert self._node is not None
            with self._node.client() as node:
                return request(node)

        return bytes(self._caller.call(call, _NODE_PATIENCE))


class Builder(Protocol):
    """The operation whose first rounds build the tree. They run in the job's store."""

    rank: int
    timeout: float

    def agree(self, message: bytes, decide: Callable[[list[bytes]], bytes]) -> bytes: ...

    def poll_until(self, done: Callable[[], bool]) -> None: ...

    def wait_for(self, work: Callable[[], Any]) -> Any: ...


def group_into_nodes(hosts: list[bytes]) -> bytes:
    return msgspec.msgpack.encode(nodes_of(hosts))


def build_tree(
    operation: Builder,
    kv: KeyValueStore,
    prefix: str,
    host: str,
    nodes: bytes,
    settle: Callable[[Tree | None], None],
) -> None:
    """Collective: start the stores, and connect to them. `nodes` is the result of `group_into_nodes`.

    Either every rank calls `settle`, or none does and the next call tries again. It gets None if some rank
    cannot be reached.
    """
    tree, problem = None, ""
    try:
        tree = _connected(operation, kv, prefix, host, msgspec.msgpack.decode(nodes, type=Nodes))
    except _Unreachable as reason:
        problem = f"[rank {operation.rank}] {reason}"

    def decide(problems: list[bytes]) -> bytes:
        if first := next(filter(None, problems), None):
            logger.warning(
                "The ranks coordinate through the job's store alone, which is slow in a large job. To avoid "
                "that, let the nodes connect to each other on any port. %s",
                first.decode(),
            )
        return kv.claim(f"{prefix}/outcome", _UNREACHABLE if first else _BUILT)

    outcome = b""
    try:
        outcome = operation.agree(problem.encode(errors="backslashreplace"), decide)
    finally:
        # A rank that fails in this round must still learn the outcome, since later calls depend on it.
        outcome = outcome or kv.claim(f"{prefix}/outcome", _UNDECIDED)
        if outcome != _UNDECIDED:
            settle(tree if outcome == _BUILT else None)


class _Unreachable(Exception):
    pass


def _connected(operation: Builder, kv: KeyValueStore, prefix: str, host: str, nodes: Nodes) -> Tree:
    rank, place = operation.rank, place_of(operation.rank, nodes)
    server, parent, siblings = None, None, 0
    if place.children:
        try:
            server = operation.wait_for(partial(_start_server, place.children > place.neighbours))
        finally:
            address = (host, server.port) if server else None
            kv.put(f"{prefix}/{rank}", msgspec.msgpack.encode(address))
    if place.parent is not None:
        operation.poll_until(partial(kv.has, key := f"{prefix}/{place.parent}"))
        if (parent := msgspec.msgpack.decode(kv.get([key])[0], type=Address | None)) is None:
            # The parent reports why, and so no tree is used.
            return Tree(TreeSpec(rank, place, None, None, 0))
        parent = (LOOPBACK, parent[1]) if parent[0] == host else parent
        siblings = place_of(place.parent, nodes).children
    tree = Tree(TreeSpec(rank, place, server and (LOOPBACK, server.port), parent, siblings), server)
    operation.wait_for(partial(_reach, tree, min(CONNECT_TIMEOUT, operation.timeout / 4)))
    return tree


def _start_server(public: bool) -> Any:
    try:
        return hosted.start_server(public=public)
    except (RuntimeError, OSError) as error:
        raise _Unreachable(f"Cannot start a TCPStore: {error}") from None


def _reach(tree: Tree, timeout: float) -> None:
    try:
        for store in filter(None, (tree.own, tree.parent)):
            with store.client(timeout) as client:
                client.has("")
    except CoordinationError as error:
        raise _Unreachable(error) from None
