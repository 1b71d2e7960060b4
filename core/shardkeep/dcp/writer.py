"""`StorageWriter`: DCP plans the save, and our engine writes and commits it."""

import logging
import uuid
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any, NoReturn

import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import StorageMeta
from torch.distributed.checkpoint.staging import BlockingAsyncStager
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from shardkeep.coordinator import adhoc_group
from shardkeep.coordinator.operation import Operation
from shardkeep.dcp import grouping, notes
from shardkeep.dcp.addressing import Addressed
from shardkeep.dcp.shares import Share, merge
from shardkeep.dcp.staging import Stager
from shardkeep.engine.job import Job
from shardkeep.errors import CheckpointError, CheckpointExistsError, CoordinationError
from shardkeep.operations.commit import Commit
from shardkeep.operations.save import require_storable
from shardkeep.operations.session import Session
from shardkeep.registry.target import Target, resolve
from shardkeep.registry.uri import UriLike
from shardkeep.reports import Stopwatch

logger = logging.getLogger("shardkeep")

_ARRIVAL = 60.0


class StorageWriter(Addressed, dcp.StorageWriter, BlockingAsyncStager):
    """The `storage_writer` of `dcp.save` or `dcp.async_save`, for any store and format.

    It writes the format that `uri` names, by default the native one, and commits it atomically. A
    `checkpoint_id` in the call takes the place of `uri`. As with DCP's own writer, a checkpoint that is
    there is replaced, unless `overwrite` is False. `timeout` and `options` are those of `shardkeep.save`.

    It takes the arguments of DCP's `FileSystemWriter`. `path` is another name for `uri`, and `thread_count`
    for the option `threads`. `cache_staged_state_dict` keeps the memory of an `async_save`'s snapshot for the
    next one. `single_file_per_rank`, `sync_files`, `per_thread_copy_ahead` and `serialization_format` have no
    effect. Of `_extensions`, zstd compression is skipped with a warning, and any other is refused.

    A bad URI or option raises `CheckpointError` here. DCP wraps later errors in its `CheckpointException`.
    """

    def __init__(
        self,
        uri: UriLike | None = None,
        single_file_per_rank: bool = True,
        sync_files: bool = True,
        thread_count: int | None = None,
        per_thread_copy_ahead: int = 10_000_000,
        cache_staged_state_dict: bool = False,
        overwrite: bool = True,
        _extensions: Sequence[Any] | None = None,
        serialization_format: Any = None,
        *,
        path: UriLike | None = None,
        timeout: float = 600,
        options: Mapping[str, Any] | None = None,
    ) -> None:
        if thread_count is not None:
            options = {"threads": thread_count, **(options or {})}
        Addressed.__init__(self, uri, path, timeout, options)
        BlockingAsyncStager.__init__(self, cache_staged_state_dict)
        for extension in _extensions or ():
            _skip_or_refuse(extension.get_descriptor())
        self.overwrite = overwrite
        self.save_id = str(uuid.uuid4())
        self._stager = Stager()
        self._is_coordinator = True
        self._rank: int | None = None
        """This rank in DCP's process group. Older versions of DCP do not tell it."""
        self._use_collectives = True
        self._pending: tuple[ExitStack, Session, Commit] | None = None
        """The open save, from `write_data` until `finish`, on the ranks where DCP calls `finish`."""

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_pending": None, "_stager": Stager()}

    def reset(self, checkpoint_id: UriLike | None = None) -> None:
        if checkpoint_id:
            self.path = checkpoint_id
        self.save_id = str(uuid.uuid4())

    def storage_meta(self) -> StorageMeta:
        return StorageMeta(checkpoint_id=self._uri, save_id=self.save_id)

    def stage(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        return self._stager.stage(state_dict, cache=self.cache_staged_state_dict)

    def close(self) -> None:
        """Release the memory that `cache_staged_state_dict` has kept. The writer stays usable."""
        self._stager = Stager()

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        self._discard_unfinished()
        self._is_coordinator = is_coordinator
        self._rank = kwargs.get("rank")
        self._use_collectives = kwargs.get("use_collectives", True)

    def prepare_local_plan(self, plan: dcp.SavePlan) -> dcp.SavePlan:
        return grouping.propose(plan, self._target(), self._is_coordinator)

    def prepare_global_plan(self, plans: list[dcp.SavePlan]) -> list[dcp.SavePlan]:
        return grouping.assign(plans, self._target(), self._rank)

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Future[list[WriteResult]]:
        target, collective = self._target(), self._use_collectives
        coordinator, group = grouping.join(plan, target) if collective else (grouping.whole_world(), None)
        with ExitStack() as stack:
            leaving = stack.enter_context(ExitStack())
            operation = stack.enter_context(coordinator.begin("save", self._timeout))
            session = stack.enter_context(Session(target, operation))
            operation.action = f"save {session.label}"
            if collective:
                _await_everyone(operation)
            elif self._rank not in (None, coordinator.rank):
                raise CheckpointError(
                    "With use_collectives=False, every rank of the default process group must take part. "
                    "Leave it out if you pass process_group or no_dist."
                )
            if group:
                leaving.callback(adhoc_group.remove, group)
            try:
                # Without collectives, DCP's planner has not chosen among the ranks that have the same key.
                compare = not collective and coordinator.size > 1
                share = Share(plan, planner, operation, session.options, compare=compare)
            except Exception as error:
                # The stack is closed first, because it would convert a planner's error to a CheckpointError.
                operation.fail(error)
                stack.close()
                raise
            job = share.job(operation.agree(share.listing(), merge), self.overwrite, session.workers.slab)
            commit = _write(session, job)
            if coordinator.rank == 0 or not collective:
                self._pending = stack.pop_all(), session, commit
        done: Future[list[WriteResult]] = Future()
        done.set_result([WriteResult(item.index, share.size(item), None) for item in plan.items])
        return done

    def finish(self, metadata: dcp.Metadata, results: list[list[WriteResult]]) -> None:
        if self._pending is None:
            raise CoordinationError("finish must follow write_data, on the rank that coordinates the save.")
        metadata.storage_meta = self.storage_meta()
        vars(metadata)["version"] = notes.VERSION
        (stack, session, commit), self._pending = self._pending, None
        with stack:
            if commit.job.rank == 0:
                commit.publish_later(lambda job: notes.keep(metadata, session, job))
            if not self._use_collectives:
                # DCP then passes no error between ranks, so they learn here whether the commit succeeded.
                session.operation.barrier()

    def _discard_unfinished(self) -> None:
        """Delete what an earlier save wrote, if it failed between `write_data` and `finish`."""

        def refuse(_: Job) -> NoReturn:
            raise CheckpointError("The writer began another save before this one had finished.")

        if self._pending is not None:
            (stack, _, commit), self._pending = self._pending, None
            with suppress(CheckpointError), stack:
                commit.publish_later(refuse)

    @staticmethod
    def _resolve(uri: UriLike, options: Mapping[str, Any] | None) -> Target:
        target = resolve(uri, options, writing=True)
        if target.layers:
            # Only an instance shows which hooks a layer has. Opening one makes no request.
            with Operation("open", 1) as operation, Session(target, operation) as session:
                hooked = session.layer.with_hooks
            if hooked:
                raise CheckpointError(
                    f"The {hooked[0]} layer needs every rank after the commit, where DCP calls only one. Use "
                    "shardkeep.save or shardkeep.async_save for it."
                )
        return target


def _skip_or_refuse(extension: str) -> None:
    if not extension.startswith("stream.zstd/"):
        raise CheckpointError(
            f"StorageWriter cannot apply the extension {extension}, and does not skip it, since it may "
            "encrypt the data. Leave _extensions out to save without it."
        )
    logger.warning("StorageWriter does not apply the zstd extension, so the checkpoint is not compressed.")


def _await_everyone(operation: Operation) -> None:
    """Wait for all ranks, with a short timeout.

    A rank whose planner raises in `finish_plan` never calls its writer, so it cannot report the failure here.
    The ranks have just left one of DCP's collectives, so a short wait is enough. The others then fail early,
    and DCP can report that rank's error before the process group's own timeout.
    """
    timeout, operation.timeout = operation.timeout, min(operation.timeout, _ARRIVAL)
    operation.barrier()
    operation.timeout = timeout


def _write(session: Session, job: Job) -> Commit:
    """Collective: write the job's objects, and return the commit that remains to be published."""
    require_storable(session, job.catalog)
    commit = Commit(session, job)
    try:
        commit.run(Stopwatch(), publish=False)
    except CheckpointExistsError as error:
        # Programs look for DCP's wording in the message, because DCP has no exception class for this.
        error.args = (f"Checkpoint already exists: {error}",)
        raise
    return commit
