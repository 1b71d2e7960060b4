"""The base class of the S3, GCS and Azure stores: the objects under one prefix of a bucket."""

import asyncio
import os
import secrets
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any, ClassVar, TypeVar

from fsspec.config import apply_config

from shardkeep.backend import BackendError, Buffer, CorruptCheckpointError, ObjectInfo, Store, StoreContext
from shardkeep_backends.stores.object_store.clients import Client, client_for
from shardkeep_backends.stores.object_store.download import Download, Scatter
from shardkeep_backends.stores.object_store.failures import Cause, RequestFailure, explain, scrub
from shardkeep_backends.stores.object_store.parts import BLOCK, BlockPool, Part, cut
from shardkeep_backends.stores.object_store.requests import Requests
from shardkeep_backends.stores.object_store.retry import RetryState, log

T = TypeVar("T")

WRITER = "shardkeep-put"
"""The object metadata field that holds a put's random id, so a retry can recognize its own object."""
_MIB = 1 << 20
_MAX_NAME_BYTES = 1024
_ABORT_SECONDS = 20.0
_UPLOAD_ATTEMPTS = 3


@dataclass(frozen=True)
class NewObject:
    name: str
    exclusive: bool
    writer: str


@dataclass(frozen=True)
class Head:
    size: int
    modified: float
    writer: str | None
    version: str = ""


class Upload(ABC):
    """A multipart upload. The object is not visible until the upload is complete."""

    window: int
    """How many parts may be in flight at once."""

    @abstractmethod
    async def begin(self) -> None: ...

    @abstractmethod
    async def send(self, part: Part) -> None:
        """Upload one part. Calls start in the order of the parts."""

    @abstractmethod
    async def finish(self) -> None: ...

    @abstractmethod
    async def abort(self, retry_state: RetryState) -> None:
        """Make one attempt to cancel the upload and discard its parts."""


class BucketStore(Store):
    """A store on a bucket. Subclasses make the requests. A method given a `RetryState` makes one attempt."""

    scheme: ClassVar[str]
    filesystem: ClassVar[Any]
    concurrency = 16
    request_size = 16 * _MIB
    max_gap = _MIB
    largest_whole_commit = 0
    """An exclusive put of up to this many bytes is sent as one request, if it fits in memory."""

    def __init__(self, context: StoreContext) -> None:
        given = [part for part in context.location.split("/") if part]
        self.uri = f"{self.scheme}://{'/'.join(given)}"
        parts = self.bucket_and_path(given)
        if not parts or {".", ".."} & set(parts):
            raise BackendError(
                f"{self.scheme}://{context.location} is not of the form {self.scheme}://bucket/path, "
                'where no part of the path is "." or "..".'
            )
        self.bucket, self._root = parts[0], parts[1:]
        self._context = context
        self._given = apply_config(self.filesystem, context.options.get("storage_options") or {})
        # The remaining quarter of the memory is for the connections' send and receive buffers.
        self.pool = BlockPool(context.memory * 3 // 4)
        self.concurrency = max(2, min(self.concurrency, context.memory // (2 * _MIB)))
        with self._translate_errors("open", ""):
            self.requests = Requests(context, self.uri, self._connect, self.classify)

    def bucket_and_path(self, parts: Sequence[str]) -> Sequence[str]:
        """Return the bucket's name and the folders below it, given the location's parts between slashes."""
        return parts

    @abstractmethod
    def client_options(self, given: Mapping[str, Any]) -> Mapping[str, Any]:
        """Return the user's `storage_options`, with the settings that this store needs added."""

    @abstractmethod
    def classify(self, error: Exception) -> RequestFailure: ...

    @abstractmethod
    def part_size(self, size: int | None, number: int) -> int:
        """Return the size of part `number` of an object of `size` bytes (None if unknown)."""

    @abstractmethod
    async def put_whole(self, new: NewObject, part: Part) -> None: ...

    @abstractmethod
    def upload(self, new: NewObject) -> Upload: ...

    @abstractmethod
    def get(self, name: str, byte_range: str | None) -> AbstractAsyncContextManager[Download]:
        """Make one attempt to start a download. `byte_range` is a Range header, or None for everything."""

    @abstractmethod
    async def head(self, name: str, retry_state: RetryState) -> Head: ...

    @abstractmethod
    async def page(
        self, prefix: str, recursive: bool, token: str | None, retry_state: RetryState
    ) -> tuple[Sequence[ObjectInfo], str | None]:
        """Return one page of a listing, with full object names as keys, and the token of the next page."""

    @abstractmethod
    async def remove_one(self, name: str, retry_state: RetryState) -> None: ...

    @abstractmethod
    async def copy(self, bucket: str, source: str, size: int, new: NewObject) -> None:
        """Have the service copy the object `source` of `bucket`, with retries."""

    async def remove(self, names: Sequence[str]) -> None:
        """Delete the objects concurrently, with one request for each."""
        left = iter(names)
        failures: list[RequestFailure] = []

        async def work() -> None:
            while not failures and (name := next(left, None)):
                try:
                    await self._on_object(name, partial(self.remove_one, name))
                except RequestFailure as failure:
                    if failure.cause is not Cause.NO_OBJECT:
                        if failure.cause is not Cause.NO_BUCKET:
                            failure.detail = f"{name} remains: {failure.detail}"
                        failures.append(failure)

        await asyncio.gather(*(work() for _ in range(self.concurrency)))
        if failures:
            raise failures[0]

    def put(
        self, key: str, data: Iterable[Buffer], *, size: int | None = None, exclusive: bool = False
    ) -> None:
        new = NewObject(self._name(key), exclusive, secrets.token_hex(16))
        if not new.name:
            raise BackendError(f"{self.uri} is a bucket. Add the name of the file to the URI.")
        repeatable = isinstance(data, os.PathLike | Sequence)
        with self._translate_errors("write", key):
            for attempt in range(1, _UPLOAD_ATTEMPTS + 1):
                try:
                    self._put(new, data, size)
                    return
                except RequestFailure as failure:
                    # The service has dropped the parts, as S3 does if a delete conflicts with the completion.
                    dropped = failure.cause is Cause.NO_UPLOAD and failure.refused
                    if dropped and not repeatable:
                        failure.advice = "With the option spool=True, such an upload is started again."
                    if not (dropped and repeatable) or attempt == _UPLOAD_ATTEMPTS:
                        raise

    def reuse_object(self, source: Store, source_key: str, key: str) -> int | None:
        assert isinstance(source, BucketStore)
        new = NewObject(self._name(key), False, secrets.token_hex(16))
        if (info := source.stat(source_key)) is None:
            return None
        try:
            self.requests.run(self.copy(source.bucket, source._name(source_key), info.size, new))
        except RequestFailure as failure:
            # A service may lack copies, or a policy forbid them. If it is down, the put that follows fails
            # too.
            error = explain(failure, "copy to", self.where(key), self._given)
            log.warning("%s The object is uploaded instead.", error)
            return None
        return info.size

    def read_into(self, key: str, offset: int, buffers: Sequence[memoryview]) -> None:
        name, scatter = self._name(key), Scatter(offset, buffers)

        async def attempt(retry_state: RetryState) -> None:
            async with self.get(name, scatter.missing()) as download:
                await scatter.receive(download, retry_state)

        with self._translate_errors("read", key):
            if not name or not scatter.size:
                if self.stat(key) is None:
                    raise RequestFailure(Cause.NO_OBJECT, name)
                return
            self.requests.run(self._on_object(name, attempt))

    def read(self, key: str, *, limit: int) -> bytearray:
        """Read a whole object in one request, so an overwrite cannot come between its size and its bytes."""
        name = self._name(key)
        if not name:
            return super().read(key, limit=limit)

        async def attempt(retry_state: RetryState) -> bytearray:
            data = bytearray()
            async with self.get(name, None) as download:
                while (download.total or len(data)) <= limit and (chunk := await download.read(_MIB)):
                    data += chunk
                    retry_state.record_activity()
            size = len(data) if download.total is None else download.total
            if size > limit:
                raise CorruptCheckpointError(f"{self.where(key)} has {size} bytes; the limit is {limit}.")
            if len(data) != size:
                raise RequestFailure(Cause.TRANSIENT, f"the reply ended after {len(data)} of {size} bytes")
            return data

        with self._translate_errors("read", key):
            return self.requests.run(self._on_object(name, attempt))

    def list(self, folder: str = "", *, recursive: bool = True) -> Iterator[ObjectInfo]:
        root = "".join(f"{part}/" for part in self._root)
        prefix, token = self._name(folder) if folder else root, None
        while True:
            with self._translate_errors("list", folder):
                found, token = self.requests.call(partial(self.page, prefix, recursive, token))
            self.requests.client.buckets.add(self.bucket)
            for info in found:
                # Consoles make a folder by storing an empty object whose name ends in a slash.
                if not (info.key.endswith("/") and (recursive or info.key == prefix)):
                    yield replace(info, key=info.key[len(root) :])
            if not token:
                return

    def delete(self, keys: Sequence[str]) -> None:
        if names := [name for name in map(self._name, keys) if name]:
            with self._translate_errors("delete from", ""):
                self.requests.run(self.remove(names))

    def stat(self, key: str) -> ObjectInfo | None:
        name = self._name(key)
        with self._translate_errors("look up", key):
            head = self.requests.run(self.find(name)) if name else None
        return ObjectInfo(key, head.size, head.modified, head.version) if head else None

    def close(self) -> None:
        self.pool.clear()

    def _put(self, new: NewObject, data: Iterable[Buffer], size: int | None) -> None:
        largest = min(self.largest_whole_commit, self.pool.capacity * BLOCK)

        def part_size(number: int) -> int:
            return size if new.exclusive and size and size <= largest else self.part_size(size, number)

        spool_dir = self._context.options.get("spool_dir")
        parts = cut(data, size, part_size, self.pool, spool_dir, self.requests.report)
        first = next(parts)
        if not first.last:
            self._put_parts(new, first, parts)
            return
        try:
            self.requests.run(self._publish(new, lambda: self.put_whole(new, first)), creates=True)
        finally:
            first.release()

    def _put_parts(self, new: NewObject, first: Part, rest: Iterator[Part]) -> None:
        requests, upload = self.requests, self.upload(new)
        tasks: set[asyncio.Task[Any]] = set()
        sending: list[Future[None]] = []
        held: Part | None = first
        begun = False

        async def send(part: Part) -> None:
            task = asyncio.current_task()
            assert task is not None
            tasks.add(task)
            try:
                # For some services, it is the last part that publishes the object.
                await (self._publish(new, lambda: upload.send(part)) if part.last else upload.send(part))
            finally:
                tasks.discard(task)
                part.release()

        async def begin() -> None:
            nonlocal begun
            await upload.begin()
            begun = True

        async def abort() -> None:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            try:
                await requests.retry(upload.abort, min(_ABORT_SECONDS, self._context.timeout / 5))
            except RequestFailure as failure:
                if failure.cause not in (Cause.NO_UPLOAD, Cause.NO_OBJECT, Cause.UNSUPPORTED):
                    detail = scrub(failure.detail, self._given)
                    log.warning("The failed upload of %s may have left parts behind (%s).", new.name, detail)

        try:
            requests.run(begin(), creates=True)
            for part in chain([first], rest):
                held = None
                sending.append(requests.start(send(part)))
                requests.wait([future for future in sending if future.done()])
                sending = [future for future in sending if not future.done() or future.exception()]
                requests.wait(sending[: max(0, len(sending) - upload.window + 1)])
            requests.wait(sending)
            requests.run(self._publish(new, upload.finish), creates=True)
        except BaseException:
            if held:
                held.release()
            if begun:
                requests.start(abort()).result()
            raise

    async def _publish(self, new: NewObject, step: Callable[[], Awaitable[None]]) -> None:
        """Run the request that makes an object visible.

        A retry after a lost reply is refused because the first attempt succeeded. That counts as success if
        the stored object carries this put's id.
        """
        try:
            await step()
        except RequestFailure as failure:
            if failure.cause not in (Cause.TAKEN, Cause.NO_UPLOAD):
                raise
            try:
                head = await self.find(new.name)
            except RequestFailure as other:
                other.refused = False
                raise
            if head is None or head.writer != new.writer:
                if head and new.exclusive:
                    raise RequestFailure(Cause.TAKEN, new.name) from None
                raise

    async def find(self, name: str) -> Head | None:
        try:
            return await self._on_object(name, partial(self.head, name))
        except RequestFailure as failure:
            if failure.cause is not Cause.NO_OBJECT:
                raise
            return None

    async def _on_object(self, name: str, attempt: Callable[[RetryState], Awaitable[T]]) -> T:
        """Run a request for one object with retries, and resolve an ambiguous 403 or 404 with a listing.

        A 404 may mean that the bucket is missing. S3 reports a missing object as a 403 to a caller who may
        not list the whole bucket.
        """
        requests, client = self.requests, self.requests.client
        try:
            return await requests.retry(attempt, renew=False)
        except RequestFailure as error:
            failure = error
        denied = failure.cause is Cause.DENIED
        if not denied and (failure.cause is not Cause.NO_OBJECT or self.bucket in client.buckets):
            raise failure
        try:
            # S3's directory buckets list only prefixes that end in "/". They never report absence as a 403.
            found, _ = await requests.retry(partial(self.page, name if denied else f"{name}/", False, None))
        except RequestFailure as other:
            if other.cause is not Cause.DENIED and not (denied and other.cause is Cause.OTHER):
                raise
        else:
            requests.client.buckets.add(self.bucket)
            if all(info.key != name for info in found):
                raise RequestFailure(Cause.NO_OBJECT, name)
        if denied and requests.client is not client:
            # The listing was denied as well, and has renewed the credentials.
            return await requests.retry(attempt, renew=False)
        raise failure

    def _name(self, key: str) -> str:
        if key.startswith("/") or "\0" in key or {".", ".."} & set(key.split("/")):
            raise BackendError(f"The object name {key!r} points outside {self.uri}.")
        name = "/".join([*self._root, key] if key else self._root)
        if len(name.encode(errors="replace")) > _MAX_NAME_BYTES:
            raise BackendError(f"The name of {self.where(key)} exceeds {_MAX_NAME_BYTES} bytes. Shorten it.")
        return name

    def _connect(self) -> Client:
        return client_for(self.filesystem, self.client_options(self._given))

    @contextmanager
    def _translate_errors(self, action: str, key: str) -> Iterator[None]:
        try:
            yield
        except RequestFailure as failure:
            raise explain(failure, action, self.where(key), self._given) from None
