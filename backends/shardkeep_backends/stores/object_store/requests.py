"""Running one store's requests on the shared event loop, from the threads that call the store."""

import asyncio
import os
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from typing import Any, TypeVar

from shardkeep.backend import CheckpointError, StoreContext
from shardkeep_backends.stores.object_store.clients import Client
from shardkeep_backends.stores.object_store.failures import Cause, RequestFailure
from shardkeep_backends.stores.object_store.parts import POLL_SECONDS
from shardkeep_backends.stores.object_store.retry import RetryState

T = TypeVar("T")

_GRACE_SECONDS = 3.0


class Requests:
    def __init__(
        self,
        context: StoreContext,
        uri: str,
        connect: Callable[[], Client],
        classify: Callable[[Exception], RequestFailure],
    ) -> None:
        self._context = context
        self._uri = uri
        self._connect = connect
        self._classify = classify
        self._alive = False
        self._client = self._open()

    @property
    def client(self) -> Client:
        if self._client.pid != os.getpid():
            self._client = self._open()
        return self._client

    async def retry(
        self,
        attempt: Callable[[RetryState], Awaitable[T]],
        timeout: float | None = None,
        *,
        renew: bool = True,
    ) -> T:
        """Repeat `attempt` until it succeeds, fails for good or runs out of time. Raises `RequestFailure`.

        With `renew`, a denied request is repeated once with a new client. SDKs read a credentials file only
        once, so the old client may hold credentials that have since been replaced.
        """
        retry_state = self._retry_state(timeout)
        began, refused, renewed = time.monotonic(), True, False
        while True:
            client = self.client
            try:
                if client.stale:
                    client = self._client = await retry_state.watch(asyncio.to_thread(self._connect))
                result = await retry_state.watch(attempt(retry_state))
            except CheckpointError:
                raise
            except Exception as error:
                failure = error if isinstance(error, RequestFailure) else self._classify(error)
            else:
                client.answered = self._alive = True
                return result
            refused = failure.refused = refused and failure.refused
            if failure.cause is Cause.DENIED and renew and client.created < began and not renewed:
                client.stale = renewed = True
                continue
            client.stale |= failure.cause is Cause.NO_CREDENTIALS
            await asyncio.sleep(retry_state.pause_after(failure, answered_before=client.answered))

    def start(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(work, self.client.loop)

    def run(self, work: Coroutine[Any, Any, T], *, creates: bool = False) -> T:
        """Run `work` on the event loop and return its result. Cancel it if the operation fails.

        If the work `creates` an object or an upload, it first gets a grace period to finish, because a
        cancelled request could still take effect after the clean-up.
        """
        future = self.start(work)
        try:
            self.wait([future])
        except BaseException:
            if creates:
                wait([future], min(_GRACE_SECONDS, self._context.timeout / 5))
            if future.cancel():
                # Once the loop has seen the cancellation, nothing more is written to the caller's buffers.
                self.start(asyncio.sleep(0)).result()
            raise
        return future.result()

    def call(self, attempt: Callable[[RetryState], Awaitable[T]]) -> T:
        return self.run(self.retry(attempt))

    def wait(self, futures: Iterable[Future[Any]]) -> None:
        """Wait until all futures have succeeded. Raises the first failure at once."""
        pending = set(futures)
        while pending:
            done, pending = wait(pending, POLL_SECONDS, FIRST_EXCEPTION)
            for future in done:
                future.result()
            if pending:
                self.report()

    def report(self) -> None:
        """Report the event loop's activity as progress. That may raise, so it runs in a caller's thread."""
        if self._alive:
            self._alive = False
            self._context.progress()

    def _open(self) -> Client:
        """Get the client, with retries, because some clients fetch credentials when they are created."""
        retry_state = self._retry_state()
        while True:
            try:
                return self._connect()
            except Exception as error:
                failure = self._classify(error)
            time.sleep(retry_state.pause_after(failure, answered_before=False))

    def _retry_state(self, timeout: float | None = None) -> RetryState:
        what = f"A request to {self._uri}"
        return RetryState(timeout or self._context.timeout, what, self._record_activity)

    def _record_activity(self) -> None:
        self._alive = True
