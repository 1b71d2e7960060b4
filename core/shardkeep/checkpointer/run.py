"""`Run`: the steps of a root, for a process beside the training job."""

import logging
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from shardkeep.checkpointer.annotating import annotate, holding
from shardkeep.checkpointer.copying import copy_steps
from shardkeep.checkpointer.history import Step, Timeline, scores_of
from shardkeep.checkpointer.listing import list_steps
from shardkeep.checkpointer.retention import step_number
from shardkeep.checkpointer.root import Root
from shardkeep.checkpointer.schedule import require_seconds
from shardkeep.errors import CheckpointError, CheckpointNotFoundError
from shardkeep.registry.uri import UriLike
from shardkeep.reports import StepInfo

logger = logging.getLogger("shardkeep")

LEASE = 300.0


class Run:
    """The steps that a `Checkpointer` keeps under `root`, for evaluating, copying and slimming them.

    One process makes these calls, with no process group. They are safe while a job trains, and never take the
    root over. `timeout` and `options` are those of `load`.
    """

    def __init__(
        self, root: UriLike, *, timeout: float = 600, options: Mapping[str, Any] | None = None
    ) -> None:
        self._root = _shared_root(root, options, timeout)
        self._unreadable: set[int] = set()

    def steps(self) -> list[StepInfo]:
        """The steps that are committed now, ascending, without those that a rollback has superseded."""
        return [self._info(step) for step in self._live(exact=True)]

    def annotate(
        self, step: int, metrics: Mapping[str, float] | None = None, *, pin: bool = False
    ) -> StepInfo:
        """Add metrics or a pin to a committed step. Once this returns, retention takes them into account.

        A metric that the step already has keeps its value, with a warning if the new one differs. Raises
        `CheckpointNotFoundError` if the step is gone, or if a prune has begun to delete it.
        """
        scores = scores_of(metrics)
        return self._info(annotate(self._root, self._step(step), scores, pin))

    @contextmanager
    def hold(self, step: int, *, lease: float = LEASE) -> Iterator[StepInfo]:
        """Keep retention from deleting a step during the block. Raises as `annotate` does.

        A thread renews the hold. If this process dies, the hold ends within `lease` seconds.
        """
        require_seconds(lease, "lease")
        with holding(self._root, self._step(step), lease) as held:
            yield self._info(held)

    def follow(
        self, after: int | None = None, *, poll: float = 10, idle: float | None = None, hold: bool = True
    ) -> Iterator[StepInfo]:
        """Yield each step once: those above `after` that exist now, and then each new one as it commits.

        With `hold`, the step is held until the next is asked for. The root is listed every `poll` seconds.
        The loop ends when no step has come for `idle` seconds, and by default never.
        """
        require_seconds(poll, "poll")
        require_seconds(idle, "idle")
        lowest = 0 if after is None else step_number(after) + 1
        seen = {(step.number, step.save) for step in self._live(exact=False) if step.number < lowest}
        last = time.monotonic()
        while True:
            new = [
                step
                for step in self._live(exact=False, is_required=False)
                if (step.number, step.save) not in seen
            ]
            for listed in new:
                seen.add((listed.number, listed.save))
                with ExitStack() as stack:
                    try:
                        # The listing may be old by now, so the step is read again.
                        step = self._step(listed.number)
                        if not step.is_same_save(listed):
                            continue
                        if hold:
                            step = stack.enter_context(holding(self._root, step, LEASE))
                    except CheckpointNotFoundError as error:
                        logger.warning("Step %d was pruned before its turn came: %s", listed.number, error)
                        continue
                    yield self._info(step)
                last = time.monotonic()
            left = poll if idle is None else last + idle - time.monotonic()
            if not new and left <= 0:
                return
            time.sleep(0 if new else min(poll, left))

    def copy_to(
        self, root: UriLike, *, mirror: bool = False, options: Mapping[str, Any] | None = None
    ) -> list[int]:
        """Copy the steps that `root` lacks, with their pins and metrics, and return their numbers.

        `options` are for `root`. After an interruption, another call copies the rest. With `mirror`, copies
        of steps that this run no longer has are then deleted, unless they are pinned or held.
        """
        return copy_steps(self._root, _shared_root(root, options, self._root.timeout), mirror)

    def drop(self, step: int, *keys: str) -> int:
        """Remove top-level entries, such as the optimizer, from a step in place. Return the bytes freed.

        It is atomic, and the rest of the step is not rewritten. The newest step is refused, since a restart
        needs all of it.
        """
        if not keys or not all(isinstance(key, str) for key in keys):
            raise CheckpointError('Name the top-level keys to drop, as in drop(step, "optim").')
        found = self._step(step)
        live = self._live(exact=False)
        newer = live if Timeline.of(live).supersedes(found) else [s for s in live if s.number > found.number]
        if not any(self._root.is_whole(other, None) for other in reversed(newer)):
            raise CheckpointError(
                f"Step {found.number} is the newest complete step in {self._root.uri}, and a restart needs "
                "all of it. To get a smaller copy, use convert with keys."
            )
        return self._root.drop(found, keys)

    def _live(self, exact: bool, is_required: bool = True) -> list[Step]:
        """With `is_required`, raise if no step can be read. A wrong key would otherwise hide them all."""
        steps = list_steps(self._root, exact=exact).steps
        live = Timeline.of(steps).live(steps)
        committed = [step for step in live if step.status == "committed"]
        for step in reversed(steps):
            if step.status == "unreadable" and step.number not in self._unreadable:
                problem = f"Step {step.number} of {self._root.uri} cannot be read: {step.problem}"
                if not committed and is_required:
                    raise CheckpointError(problem)
                self._unreadable.add(step.number)
                logger.warning("%s", problem)
        return committed

    def _step(self, number: int) -> Step:
        return self._root.committed(step_number(number))

    def _info(self, step: Step) -> StepInfo:
        return StepInfo(
            step=step.number,
            uri=self._root.uri_of(step.number),
            metrics=dict(step.notes.metrics),
            pinned=step.notes.pinned,
        )


def _shared_root(uri: UriLike, options: Mapping[str, Any] | None, timeout: float) -> Root:
    root = Root(uri, options, timeout)
    if not root.shared:
        raise CheckpointError(
            f"Each node has only its own part of {root.uri}, so one process cannot work on that run. Give "
            "the Checkpointer a durable tier, and use that root."
        )
    return root
