"""Finds the step that a URI names: a run's root, `root/latest`, `root/min:METRIC` or `root/max:METRIC`."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import msgspec

from shardkeep.checkpointer.history import Step, Timeline, union
from shardkeep.checkpointer.listing import list_steps
from shardkeep.checkpointer.retention import ranked
from shardkeep.checkpointer.root import Root
from shardkeep.coordinator.group import Coordinator, alone
from shardkeep.coordinator.operation import Operation
from shardkeep.errors import CheckpointError, CheckpointNotFoundError, nearest
from shardkeep.operations.inspect import LOCAL_TIMEOUT
from shardkeep.registry.uri import UriLike

T = TypeVar("T")
Options = Mapping[str, Any] | None

_NAMED = re.compile(r"(?P<root>.+)/(?:latest/?|(?P<mode>min|max):(?P<metric>.+))")


def with_steps(
    call: Callable[..., T],
    named: Sequence[tuple[UriLike, Options]],
    coordinator: Callable[[], Coordinator] = alone,
    *,
    reader: int | None = None,
    timeout: float = 600,
) -> T:
    """Collective: `call` with the URIs, and if it finds no checkpoint, with the steps that they name.

    So a checkpoint that is stored under such a name comes first, and ordinary URIs cost no listing.
    """
    given = [uri for uri, _ in named]
    try:
        return call(*given)
    except CheckpointNotFoundError:
        with coordinator().begin("look for steps", timeout) as operation:
            steps = [_step_uri(uri, options, operation, reader) for uri, options in named]
        if not any(steps):
            raise
    return call(*(step or uri for step, uri in zip(steps, given, strict=True)))


def refuse_step_name(uri: UriLike, options: Options) -> None:
    """For `delete`: raise if `uri` names the latest or the best step, which a commit may change."""
    if _NAMED.fullmatch(os.fspath(uri)):
        with alone().begin("look for steps", LOCAL_TIMEOUT) as operation:
            step = _step_uri(uri, options, operation, None)
        if step:
            raise CheckpointError(
                f"Nothing was deleted, because the step that {uri} names can change at any moment. Give the "
                f"step's own URI, which is now {step}."
            )


def _step_uri(uri: UriLike, options: Options, operation: Operation, reader: int | None) -> str | None:
    root, steps, name = None, [], None
    if reader in (None, operation.rank) or operation.size == 1:
        # The caller already has an error that explains a URI which is no root.
        with suppress(CheckpointError):
            name = _NAMED.fullmatch(os.fspath(uri))
            root = Root(name["root"] if name else uri, options, operation.timeout)
            lists = operation.rank == (reader or 0) or operation.size == 1 or not root.shared
            if lists and not (name and Root(uri, options, operation.timeout).format_at("", operation)):
                steps = list_steps(root, operation, exact=bool(name and name["mode"])).steps
    wish = (name["mode"], name["metric"]) if name and name["mode"] else None
    message = msgspec.msgpack.encode((steps, wish, root.place if root else ""))
    chosen = msgspec.msgpack.decode(operation.agree(message, partial(_decide, reader or 0)), type=Step | None)
    if chosen is None:
        return None
    # A rank that reads through another does not use its URI.
    return root.uri_to_load(chosen) if root else "unused"


def _decide(leader: int, messages: list[bytes]) -> bytes:
    kind = tuple[list[Step], tuple[str, str] | None, str]
    views = [msgspec.msgpack.decode(message, type=kind) for message in messages]
    steps, (_, wish, place) = union(view[0] for view in views), views[leader % len(views)]
    live = Timeline.of(steps).live(steps)
    return msgspec.msgpack.encode((_best(live, *wish, place) if wish else live[-1]) if live else None)


def _best(steps: list[Step], mode: str, metric: str, place: str) -> Step:
    if unreadable := next((step for step in steps if step.status == "unreadable"), None):
        raise CheckpointError(
            f"The best step in {place} is unknown, since step {unreadable.number} cannot be read: "
            f"{unreadable.problem}"
        )
    if not (best := ranked(steps, metric, mode)):
        known = {name for step in steps for name in step.notes.metrics}
        raise CheckpointNotFoundError(
            f"No step in {place} has a value for the metric {metric!r}. {nearest(metric, known)}"
            f"They have: {', '.join(sorted(known)) or 'none'}."
        )
    return best[0]
