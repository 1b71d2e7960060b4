"""`StorageWriter`: DCP plans the save, and our engine writes and commits it."""

import logging
import os
import secrets
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import torch.distributed.checkpoint as dcp
import xxhash
from torch.distributed.checkpoint.metadata import StorageMeta
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from shardkeep.coordinator import adhoc_group
from shardkeep.coordinator.group import alone
from shardkeep.coordinator.operation import Operation
from shardkeep.dcp.addressing import Addressed
from shardkeep.dcp.payloads import PLANNER_DATA
from shardkeep.dcp.shares import Share, merge
from shardkeep.engine.job import Job
from shardkeep.errors import CheckpointError, CoordinationError
from shardkeep.interfaces.format import SupportsStoredObjects
from shardkeep.operations.commit import Commit
from shardkeep.operations.session import Session
from shardkeep.planner.keys import dotted
from shardkeep.planner.ranks import describe
from shardkeep.registry.target import Target, resolve
from shardkeep.registry.uri import UriLike
from shardkeep.reports import Stopwatch
from shardkeep.state import values

logger = logging.getLogger("shardkeep")

_ARRIVAL = 60.0
_NONCE = secrets.token_hex(8)
_destinations: set[str] = set()
"""Digests of the URIs that this process has coordinated a save to."""


@dataclass(frozen=True)
class _RankInSave:
    """A rank's position in a save. It does not identify the save, since a planner may cache and reuse it."""

    host: str
    """Identifies the process that coordinates the save."""
    rank: int
    size: int


class StorageWriter(Addressed, dcp.StorageWriter):
    """The `storage_writer` of `dcp.save` or `dcp.async_save`, for any store and format.

    It writes the format that `uri` names, by default the native one, and commits it atomically. A
    `checkpoint_id` in the call takes the place of `uri`. As with DCP's own writer, a checkpoint that is
    there is replaced, unless `overwrite` is False. `timeout` and `options` are those of `shardkeep.save`.

    A bad URI or option raises `CheckpointError` here. DCP wraps later errors in its `CheckpointException`.
    """

    def __init__(
        self,
        uri: UriLike | None = None,
        *,
        overwrite: bool = True,
        timeout: float = 600,
        options: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(timeout, options)
        self._overwrite = overwrite
        self._rank = 0
        self._pending: tuple[ExitStack, Session, Commit] | None = None
        """The open save, kept on the coordinating rank from `write_data` until `finish`."""
        self.reset(uri)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_pending": None}

    def reset(self, checkpoint_id: UriLike | None = None) -> None:
        if checkpoint_id is not None:
            self._uri = checkpoint_id
            self._target()

    def storage_meta(self) -> StorageMeta:
        return StorageMeta(checkpoint_id=self._uri)

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        if not kwargs.get("use_collectives", True):
            raise CheckpointError(
                "With use_collectives=False DCP has no moment at which the checkpoint is complete. Leave it "
                "out, or call shardkeep.save(uri, state, collective=False)."
            )
        self._rank = kwargs.get("rank", 0)

    def prepare_local_plan(self, plan: dcp.SavePlan) -> dcp.SavePlan:
        return replace(plan, storage_data=self._destination())

    def prepare_global_plan(self, plans: list[dcp.SavePlan]) -> list[dcp.SavePlan]:
        host, size = f"{_NONCE}-{os.getpid()}", len(plans)
        ours = self._destination()
        # A cached plan carries the URI digest of an earlier save, so only an unknown digest is a mismatch.
        known = _destinations | {None, ours}
        others = [rank for rank, p in enumerate(plans) if p.storage_data not in known]
        if others:
            raise CoordinationError(f"Every rank must save to {self._uri}, unlike {describe(others)}.")
        _destinations.add(ours)
        if size > 1:
            adhoc_group.announce(f"{host}/{ours}")
        # Ranks are renumbered so that DCP's coordinator, which may be any rank, is rank 0.
        return [
            replace(plan, storage_data=_RankInSave(host, (rank - self._rank) % size, size))
            for rank, plan in enumerate(plans)
        ]

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Future[list[WriteResult]]:
        position = plan.storage_data
        if not isinstance(position, _RankInSave):
            raise CheckpointError(
                "The planner's finish_plan must keep the plan's storage_data. With enable_plan_caching, "
                "it may have cached a plan for another kind of storage_writer."
            )
        group_name = f"{position.host}/{self._destination()}"
        coordinator = (
            adhoc_group.join(group_name, position.rank, position.size) if position.size > 1 else alone()
        )
        with ExitStack() as stack:
            leaving = stack.enter_context(ExitStack())
            operation = stack.enter_context(coordinator.begin("save", self._timeout))
            session = stack.enter_context(Session(self._target(), operation))
            operation.action = f"save {session.label}"
            _await_everyone(operation)
            share = Share(plan, planner, position.rank, session.options)
            job = share.job(operation.agree(share.listing(), merge), self._overwrite, session.workers.slab)
            commit = Commit(session, job)
            commit.run(Stopwatch(), publish=False)
            if position.rank == 0:
                if position.size > 1:
                    leaving.callback(adhoc_group.remove, group_name)
                self._pending = stack.pop_all(), session, commit
        done: Future[list[WriteResult]] = Future()
        done.set_result([WriteResult(item.index, _size(item), None) for item in plan.items])
        return done

    def finish(self, metadata: dcp.Metadata, results: list[list[WriteResult]]) -> None:
        if self._pending is None:
            raise CoordinationError("finish must follow write_data, on the rank that coordinates the save.")
        (stack, session, commit), self._pending = self._pending, None
        with stack:
            commit.publish_later(lambda job: _keep_planner_data(metadata.planner_data, session, job))

    def _target(self) -> Target:
        target = resolve(self._required_uri(), self._options, writing=True)
        if target.layer:
            raise CheckpointError(
                f"The {target.layer.name} layer needs every rank after the commit, where DCP calls only "
                "one. Use shardkeep.save or shardkeep.async_save for it."
            )
        return target

    def _destination(self) -> str:
        target = self._target()
        names = (target.format and target.format.name, target.scheme, target.location.rstrip("/"))
        return xxhash.xxh3_128_hexdigest(ascii(names).encode())


def _await_everyone(operation: Operation) -> None:
    """Wait for all ranks, with a short timeout.

    A rank whose planner raises in `finish_plan` never calls its writer, so it cannot report the failure here.
    The ranks have just left one of DCP's collectives, so a short wait is enough. The others then fail early,
    and DCP can report that rank's error before the process group's own timeout.
    """
    timeout, operation.timeout = operation.timeout, min(operation.timeout, _ARRIVAL)
    operation.barrier()
    operation.timeout = timeout


def _size(item: dcp.WriteItem) -> int:
    data = item.tensor_data
    return data.chunk.sizes.numel() * data.properties.dtype.itemsize if data else 0


def _keep_planner_data(data: Any, session: Session, job: Job) -> None:
    """Store a custom planner's `planner_data` in the job. The catalog already has the default planner's."""
    if data is None or (isinstance(data, dict) and all(_is_path(path, key) for key, path in data.items())):
        return
    if not isinstance(session.format, SupportsStoredObjects):
        logger.warning("The %s format has no place for the planner's planner_data.", session.format_name)
        return
    encoded = values.encode(data, ("Metadata.planner_data",), allow_pickle=session.options["allow_pickle"])
    job.notes = {PLANNER_DATA: encoded.decode()}
    job.attachments = {"planner_data": data}


def _is_path(path: object, key: object) -> bool:
    return isinstance(path, tuple) and dotted(path) == key
