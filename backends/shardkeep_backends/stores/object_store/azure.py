"""The store for Azure Blob Storage. adlfs supplies the SDK's client and credentials; this module calls it.

adlfs's own calls buffer whole replies, and retry on a schedule that no timeout can bound.
"""

import asyncio
import secrets
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any

import aiohttp
from adlfs import AzureBlobFileSystem
from azure.core import MatchConditions
from azure.core import exceptions as azure
from azure.storage.blob import BlobProperties

from shardkeep.backend import ObjectInfo
from shardkeep_backends.stores.object_store.bucket import WRITER, BucketStore, Head, NewObject, Upload
from shardkeep_backends.stores.object_store.download import Download
from shardkeep_backends.stores.object_store.failures import Cause, RequestFailure, cause_of_status
from shardkeep_backends.stores.object_store.parts import BLOCK, Part, PartBody
from shardkeep_backends.stores.object_store.retry import RetryState

MAX_BLOCK = 4000 << 20
MAX_BLOCKS = 50_000
_BEST_BLOCK = 16 << 20
_BLOCKS_PER_DOUBLING = 2500
_COPY_POLL = 0.5
_WRITER = WRITER.replace("-", "_")
"""Azure allows no hyphen in the name of a metadata field."""

_CODES = {
    "BlobAlreadyExists": Cause.TAKEN,
    "InvalidBlockList": Cause.NO_UPLOAD,
}


class _BodyIsNext(Exception):
    """Carries an HTTP reply out of the SDK, before the SDK reads all of its body into memory."""

    def __init__(self, reply: aiohttp.ClientResponse) -> None:
        self.reply = reply


class AzureStore(BucketStore):
    scheme = "abfs"
    filesystem = AzureBlobFileSystem

    def bucket_and_path(self, parts: Sequence[str]) -> Sequence[str]:
        # The first part is "container", "container@account.dfs.core.windows.net", or that host name alone.
        first = f"abfs://{''.join(parts[:1])}/"
        self._account: Mapping[str, Any] = AzureBlobFileSystem._get_kwargs_from_urls(first)
        container = AzureBlobFileSystem._strip_protocol(first).strip("/")
        return [container, *parts[1:]] if container else parts[1:]

    def client_options(self, given: Mapping[str, Any]) -> Mapping[str, Any]:
        return {**given, **self._account, **(self._context.options.get("storage_options") or {})}

    def classify(self, error: Exception) -> RequestFailure:
        status = getattr(error, "status_code", None) or 0
        # Only the storage service's errors have an `error_code`. The others come from fetching a token.
        if isinstance(error, azure.ClientAuthenticationError) and not hasattr(error, "error_code"):
            final = cause_of_status(status) is not Cause.TRANSIENT and status >= 400
            return RequestFailure.of(Cause.DENIED if final else Cause.NO_CREDENTIALS, error)
        if isinstance(error, azure.HttpResponseError) and status >= 300:
            code = getattr(error, "error_code", None)
            code = getattr(code, "value", code) or str(status)
            if code == "ContainerNotFound":
                return RequestFailure(Cause.NO_BUCKET, repr(self.bucket), status)
            cause = _CODES.get(code) or cause_of_status(status)
            if cause is Cause.TOO_SHORT:
                return RequestFailure(cause, "it ends before the bytes that were asked for")
            if cause is Cause.TAKEN and code.startswith("Lease"):
                cause = Cause.OTHER
            return RequestFailure(cause, f"{code}: {str(error.message).splitlines()[0]}", status)
        inner = getattr(error, "inner_exception", None) or error
        if isinstance(inner, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError):
            return RequestFailure.of(Cause.UNREACHABLE, inner)
        broken = isinstance(inner, aiohttp.ClientError | ConnectionError | TimeoutError)
        return RequestFailure.of(Cause.TRANSIENT if broken else Cause.OTHER, inner)

    def part_size(self, size: int | None, number: int) -> int:
        if number > MAX_BLOCKS or (size or 0) > MAX_BLOCKS * MAX_BLOCK:
            raise RequestFailure(Cause.OTHER, f"it is larger than Azure's {MAX_BLOCKS:,} blocks can hold")
        best = max(BLOCK, min(_BEST_BLOCK, self.pool.capacity // 6 * BLOCK))
        if size is None:
            return min(MAX_BLOCK, best << (number - 1) // _BLOCKS_PER_DOUBLING)
        return max(best, -(-size // (MAX_BLOCKS * BLOCK)) * BLOCK)

    async def call(self, name: str, method: str, *arguments: Any, **keywords: Any) -> Any:
        """Make one attempt at a request for the blob `name`."""
        blob = self.requests.client.fs.service_client.get_blob_client(self.bucket, name)
        return await getattr(blob, method)(*arguments, **keywords, **self._settings())

    async def put_whole(self, new: NewObject, part: Part) -> None:
        if part.size > BLOCK:
            # `upload_blob` needs a copy of the bytes, for which the memory budget has no room.
            upload = self.upload(new)
            await upload.send(part)
            await upload.finish()
            return
        data = bytes(part.piece(0, BLOCK))
        await self.requests.retry(
            lambda _: self.call(new.name, "upload_blob", data, overwrite=True, **_creation(new))
        )

    async def copy(self, bucket: str, source: str, size: int, new: NewObject) -> None:
        url = self.requests.client.fs.service_client.get_blob_client(bucket, source).url
        reply = await self.requests.retry(
            lambda _: self.call(new.name, "start_copy_from_url", url, **_creation(new))
        )
        status = reply["copy_status"]
        while status == "pending":
            await asyncio.sleep(_COPY_POLL)
            status = (
                await self.requests.retry(lambda _: self.call(new.name, "get_blob_properties"))
            ).copy.status
        if status != "success":
            raise RequestFailure(Cause.OTHER, f"the copy ended as {status}")

    def upload(self, new: NewObject) -> Upload:
        return _Blocks(self, new)

    @asynccontextmanager
    async def get(self, name: str, byte_range: str | None) -> AsyncIterator[Download]:
        def set_range(request: Any) -> None:
            # The SDK would ask for the first 32 MiB only.
            headers = request.http_request.headers
            del headers["x-ms-range"]
            headers.update({"x-ms-range": byte_range} if byte_range else {})

        def take_reply(response: Any) -> None:
            if response.http_response.status_code < 300:
                raise _BodyIsNext(response.http_response.internal_response)

        try:
            await self.call(
                name, "download_blob", offset=0, raw_request_hook=set_range, raw_response_hook=take_reply
            )
        except _BodyIsNext as started:
            reply = started.reply
        async with reply:
            if _is_folder({"hdi_isfolder": reply.headers.get("x-ms-meta-hdi_isfolder", "")}):
                raise RequestFailure(Cause.NO_OBJECT, name)
            extent, version = reply.headers.get("Content-Range"), reply.headers.get("ETag")
            yield Download.of(reply.content.read, extent, reply.content_length, version)

    async def head(self, name: str, retry_state: RetryState) -> Head:
        blob = await self.call(name, "get_blob_properties")
        if _is_folder(blob.metadata):
            raise RequestFailure(Cause.NO_OBJECT, name)
        info = _describe(blob)
        return Head(info.size, info.modified, blob.metadata.get(_WRITER), info.version)

    async def page(
        self, prefix: str, recursive: bool, token: str | None, retry_state: RetryState
    ) -> tuple[Sequence[ObjectInfo], str | None]:
        container = self.requests.client.fs.service_client.get_container_client(self.bucket)
        listing = container.list_blobs if recursive else container.walk_blobs
        pages = listing(prefix or None, include=["metadata"], **self._settings()).by_page(token)
        found = [
            _describe(item) if isinstance(item, BlobProperties) else ObjectInfo(item.name, 0, 0)
            async for item in await anext(pages)
            if not (isinstance(item, BlobProperties) and _is_folder(item.metadata))
        ]
        if pages.service_endpoint is None:
            raise RequestFailure(Cause.OTHER, "the reply is not an Azure listing. Check the endpoint")
        return found, pages.continuation_token

    async def remove_one(self, name: str, retry_state: RetryState) -> None:
        await self.call(name, "delete_blob")

    def delete(self, keys: Sequence[str]) -> None:
        """Delete the objects, and the folders that they leave empty in a hierarchical namespace."""
        super().delete(keys)
        folders = {key[:end] for key in keys for end, letter in enumerate(key) if letter == "/"}
        for folder in sorted(folders, reverse=True):
            with suppress(RequestFailure):
                self.requests.run(self._remove_if_empty(self._name(folder)))

    async def _remove_if_empty(self, name: str) -> None:
        blob = await self.requests.retry(lambda _: self.call(name, "get_blob_properties"), renew=False)
        if _is_folder(blob.metadata):
            found, token = await self.requests.retry(lambda state: self.page(f"{name}/", False, None, state))
            if not found and not token:
                await self.requests.retry(lambda state: self.remove_one(name, state))

    def _settings(self) -> dict[str, Any]:
        # The SDK's retries are off. `RetryState` retries against one deadline, which the SDK would overrun.
        timeouts = ("timeout", "connection_timeout", "read_timeout")
        return {"retry_total": 0, **{name: self._given[name] for name in timeouts if self._given.get(name)}}


class _Blocks(Upload):
    """Blocks that are staged under the blob's name, and become the blob when their list is committed."""

    window = 16

    def __init__(self, store: AzureStore, new: NewObject) -> None:
        self._store = store
        self._new = new
        # Two writers of one blob share its staged blocks, so each needs ids of its own.
        self._prefix = secrets.token_hex(16)
        self._ids: list[str] = []

    async def begin(self) -> None:
        """Do nothing: the first block starts the upload."""

    async def send(self, part: Part) -> None:
        # All ids of a blob must have one length. The SDK's own uploads use 48 bytes.
        block_id = f"{self._prefix}{part.number:016}"
        self._ids.append(block_id)

        async def attempt(retry_state: RetryState) -> None:
            body = PartBody(part, retry_state.record_activity)
            await self._store.call(self._new.name, "stage_block", block_id, body, length=part.size)

        await self._store.requests.retry(attempt)

    async def finish(self) -> None:
        store, new = self._store, self._new
        await store.requests.retry(
            lambda _: store.call(new.name, "commit_block_list", sorted(self._ids), **_creation(new))
        )

    async def abort(self, retry_state: RetryState) -> None:
        """Do nothing: Azure has no request for this, and discards uncommitted blocks after a week."""


def _creation(new: NewObject) -> dict[str, Any]:
    """Return the arguments of the request that creates a blob. `IfMissing` sends `If-None-Match: *`."""
    condition = {"match_condition": MatchConditions.IfMissing} if new.exclusive else {}
    return {"metadata": {_WRITER: new.writer, "is_directory": "false"}, **condition}


def _is_folder(metadata: Mapping[str, str] | None) -> bool:
    """Whether a blob stands for a folder, as in an account with a hierarchical namespace."""
    fields = {name.lower(): value for name, value in (metadata or {}).items()}
    return "true" in (fields.get("hdi_isfolder"), fields.get("is_directory"))


def _describe(blob: BlobProperties) -> ObjectInfo:
    # An ETag is quoted in a header, but not in a listing.
    return ObjectInfo(blob.name, blob.size, blob.last_modified.timestamp(), blob.etag.strip('"'))
