"""Adding metrics, a pin or a hold to a committed step. `operations/marks.py` describes the protocol."""

import logging
import secrets
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress

from msgspec.structs import replace

from shardkeep.checkpointer.history import Step
from shardkeep.checkpointer.root import Root
from shardkeep.errors import BackendError, CheckpointError, CheckpointNotFoundError
from shardkeep.operations.marks import Marks

logger = logging.getLogger("shardkeep")

_MAX_TRIES = 100
_RENEWALS_PER_LEASE = 3


def annotate(root: Root, step: Step, metrics: Mapping[str, float | None], pin: bool) -> Step:
    """Return the step with the additions.

    A metric is never changed, because retention may already have deleted other steps on account of its value.
    """

    def add(now: Step) -> Marks:
        new = {name: value for name, value in metrics.items() if name not in now.notes.metrics}
        pinned = now.marks.pinned or (pin and not now.notes.pinned)
        return replace(now.marks, metrics=now.marks.metrics | new, pinned=pinned)

    step = _change(root, step, add)
    for name, value in metrics.items():
        if (kept := step.notes.metrics[name]) != value:
            logger.warning("%s keeps %s=%s, and not the new %s.", root.uri_of(step.number), name, kept, value)
    return step


@contextmanager
def holding(root: Root, step: Step, lease: float) -> Iterator[Step]:
    holder, released = secrets.token_hex(8), threading.Event()

    def hold_until(end: float | None) -> Step:
        def set_lease(now: Step) -> Marks:
            others = {n: until for n, until in now.marks.holds.items() if n != holder and until > time.time()}
            return replace(now.marks, holds=others if end is None else others | {holder: end})

        return _change(root, step, set_lease)

    def renew() -> None:
        while not released.wait(lease / _RENEWALS_PER_LEASE):
            try:
                hold_until(time.time() + lease)
            except CheckpointError as error:
                logger.warning("Could not renew the hold on %s: %s", root.uri_of(step.number), error)
                if isinstance(error, CheckpointNotFoundError):
                    return

    held = hold_until(time.time() + lease)
    renewer = threading.Thread(target=renew, name="shardkeep-hold", daemon=True)
    renewer.start()
    try:
        yield held
    finally:
        released.set()
        renewer.join()
        # If the release fails, the lease ends the hold.
        with suppress(CheckpointError):
            hold_until(None)


def _change(root: Root, step: Step, wanted: Callable[[Step], Marks]) -> Step:
    """Append the marks that `wanted` returns for the step as it is now, until the step has them."""
    uri = root.uri_of(step.number)
    if step.format != root.format:
        raise CheckpointError(
            f"{uri} is in the {step.format} format, which retention in this root neither deletes nor ranks."
        )
    for _ in range(_MAX_TRIES):
        # Reading after the put also shows whether the step was deleted, with its marks, just before it.
        now = root.committed(step.number)
        if not now.is_same_save(step):
            raise CheckpointNotFoundError(f"{uri} has just been replaced by another save.")
        if now.marks.deleting:
            raise CheckpointNotFoundError(f"A prune has begun to delete {uri}.")
        if (marks := wanted(now)) == now.marks:
            return now
        root.mark(now, marks)
    raise BackendError(
        f"Could not mark {uri}: other processes changed its marks {_MAX_TRIES} times in a row."
    )
