"""In a repeated save, the round that confirms the cached plan also issues the commit's ticket."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cache

from shardkeep.engine.job import Job
from shardkeep.errors import CheckpointError
from shardkeep.operations.commit import Commit
from shardkeep.operations.session import Session
from shardkeep.planner.catalog import Catalog

_PRESENT = b"+"


class EarlyTicket(ExitStack):
    """A `Piggyback`. Each rank prepares its commit for the cached plan, and drops that if the plan changes.

    Plan the save in its `with` block, so that a failure undoes what rank 0 did to issue the ticket.
    """

    def __init__(self, session: Session, job_for: Callable[[Catalog], Job]) -> None:
        super().__init__()
        self._session = session
        self._job_for = job_for
        self.commit: Commit | None = None
        """After the plan: the commit, if it has its ticket."""

    def message(self, expected: Catalog | None) -> bytes:
        if expected is not None:
            # The cached plan may be out of date, so only an error with the agreed one counts.
            with suppress(CheckpointError):
                self.commit = Commit(self._session, self._job_for(expected))
                self.enter_context(self.commit.aborting_on_error())
                return _PRESENT + self.commit.propose()
        return b""

    def decide(self, messages: list[bytes], as_expected: bool) -> bytes:
        if not (self.commit and as_expected and all(messages)):
            return b""
        return _PRESENT + self.commit.issue_ticket([*map(cache(lambda message: message[1:]), messages)])

    def accept(self, reply: bytes) -> None:
        if self.commit and reply:
            self.commit.ticket = reply[1:]
        else:
            self.commit = None
