"""The `gs` store. gcsfs supplies credentials, the endpoint and the session; this module makes the requests.

gcsfs's own calls buffer whole replies, and retry on a schedule that no timeout can bound.
"""

import asyncio
import base64
import json
import secrets
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from datetime import datetime
from functools import partial
from typing import Any
from urllib.parse import quote, urlencode

import aiohttp
import google_crc32c
from gcsfs.core import GCSFileSystem
from google.auth import exceptions as auth
from yarl import URL

from shardkeep.backend import Buffer, ObjectInfo
from shardkeep_backends.stores.object_store.bucket import WRITER, BucketStore, Head, NewObject, Upload
from shardkeep_backends.stores.object_store.download import Download
from shardkeep_backends.stores.object_store.failures import Cause, RequestFailure, cause_of_status
from shardkeep_backends.stores.object_store.parts import BLOCK, Part, PartBody
from shardkeep_backends.stores.object_store.retry import RetryState

MAX_OBJECT = 5 << 40
_CHUNK_UNIT = 256 << 10
_BEST_CHUNK = 16 << 20
_INCOMPLETE = 308
_CANCELLED = 499
_BINARY = "application/octet-stream"
_CONNECT_ONLY = aiohttp.ClientTimeout(sock_connect=5)


class GcsStore(BucketStore):
    scheme = "gs"
    filesystem = GCSFileSystem

    def client_options(self, given: Mapping[str, Any]) -> Mapping[str, Any]:
        timeout = (given.get("session_kwargs") or {}).get("timeout", _CONNECT_ONLY)
        return {"requests_timeout": timeout, **given}

    def classify(self, error: Exception) -> RequestFailure:
        if isinstance(error, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError):
            return RequestFailure.of(Cause.UNREACHABLE, error)
        if isinstance(error, aiohttp.InvalidURL | aiohttp.NonHttpUrlClientError):
            return RequestFailure(Cause.OTHER, "the endpoint is not an http:// or https:// URL")
        if isinstance(error, aiohttp.ClientError | ConnectionError | TimeoutError):
            return RequestFailure.of(Cause.TRANSIENT, error)
        # gcsfs and google-auth each wrap the error of a failed token request in one of their own.
        cause = Cause.OTHER
        link: BaseException | None = error
        while link is not None:
            if isinstance(link, auth.TransportError) or getattr(link, "retryable", False):
                return RequestFailure.of(Cause.NO_CREDENTIALS, link)
            if isinstance(link, auth.GoogleAuthError):
                cause = Cause.DENIED
            link = link.__cause__
        return RequestFailure.of(cause, error)

    def part_size(self, size: int | None, number: int) -> int:
        if (size or 0) > MAX_OBJECT:
            raise RequestFailure(Cause.OTHER, "it is larger than the 5 TiB that GCS allows")
        return max(BLOCK, min(_BEST_CHUNK, self.pool.capacity // 12 * BLOCK))

    def url(self, api: str = "", name: str = "", /, *, bucket: str | None = None, **query: str | None) -> str:
        fs = self.requests.client.fs
        path = f"{api}/storage/v1/b/{quote(bucket or self.bucket, safe='')}/o"
        path += f"/{quote(name, safe='')}" if name else ""
        if payer := fs.requester_pays:
            query["userProject"] = payer if isinstance(payer, str) else fs.project
        given = {field: value for field, value in query.items() if value is not None}
        endpoint = fs.base.removesuffix("/storage/v1/").rstrip("/")
        return f"{endpoint}{path}?{urlencode(given, quote_via=quote)}".removesuffix("?")

    @asynccontextmanager
    async def request(
        self,
        method: str,
        url: str,
        *,
        missing: Cause = Cause.NO_OBJECT,
        headers: Mapping[str, str] | None = None,
        **body: Any,
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Make one attempt at an HTTP request. `missing` is the cause to report for a 404."""
        fs = self.requests.client.fs
        # The one private member of gcsfs in use. It applies `session_kwargs` and client certificates.
        session = await fs._set_session()
        headers = {"User-Agent": "shardkeep", **(headers or {})}
        if fs.credentials.credentials is not None:
            # Adding the token may refresh it, which blocks. In a thread, that can still be timed out.
            await asyncio.to_thread(fs.credentials.apply, headers)
        async with session.request(
            method,
            URL(url, encoded=True),
            headers=headers,
            timeout=fs.requests_timeout,
            allow_redirects=False,
            **body,
        ) as reply:
            if reply.status >= 300 and (method, reply.status) not in (
                ("PUT", _INCOMPLETE),
                ("DELETE", _CANCELLED),
            ):
                raise self._refusal(reply.status, await reply.read(), missing)
            yield reply

    async def fetch_json(self, method: str, url: str, **arguments: Any) -> Any:
        async with self.request(method, url, **arguments) as reply:
            return json.loads(await reply.read())

    def upload_url(self, new: NewObject, kind: str) -> str:
        generation = "0" if new.exclusive else None
        return self.url("/upload", uploadType=kind, name=new.name, ifGenerationMatch=generation)

    async def put_whole(self, new: NewObject, part: Part) -> None:
        boundary = secrets.token_hex(16)
        resource = json.dumps({**_resource(new), "crc32c": _encode(_extend(0, part))})
        start = (
            f"--{boundary}\r\nContent-Type: application/json; charset=UTF-8\r\n\r\n{resource}\r\n"
            f"--{boundary}\r\nContent-Type: {_BINARY}\r\n\r\n"
        ).encode()
        end = f"\r\n--{boundary}--\r\n".encode()
        headers = {
            "Content-Type": f"multipart/related; boundary={boundary}",
            "Content-Length": str(len(start) + part.size + len(end)),
        }

        async def body(retry_state: RetryState) -> AsyncIterator[Buffer]:
            yield start
            async for piece in PartBody(part, retry_state.record_activity):
                yield piece
            yield end

        post = partial(self.fetch_json, "POST", self.upload_url(new, "multipart"), missing=Cause.NO_BUCKET)
        await self.requests.retry(lambda retry_state: post(headers=headers, data=body(retry_state)))

    async def copy(self, bucket: str, source: str, size: int, new: NewObject) -> None:
        path = (
            f"{quote(source, safe='')}/rewriteTo/b/{quote(self.bucket, safe='')}/o/{quote(new.name, safe='')}"
        )
        reply: dict[str, Any] = {}
        # A large object takes several requests, each of which continues from the token of the one before.
        while not reply.get("done"):
            folder, mark, query = self.url(bucket=bucket, rewriteToken=reply.get("rewriteToken")).partition(
                "?"
            )
            post = partial(self.fetch_json, "POST", f"{folder}/{path}{mark}{query}", json=_resource(new))
            reply = await self.requests.retry(lambda _, post=post: post())  # type: ignore[misc]
            if not reply.get("done") and not reply.get("rewriteToken"):
                raise RequestFailure(Cause.OTHER, "the reply neither finished the copy nor continued it")

    def upload(self, new: NewObject) -> Upload:
        return _Resumable(self, new)

    @asynccontextmanager
    async def get(self, name: str, byte_range: str | None) -> AsyncIterator[Download]:
        headers = {"Accept-Encoding": "identity", **({"Range": byte_range} if byte_range else {})}
        async with self.request("GET", self.url("/download", name, alt="media"), headers=headers) as reply:
            version = reply.headers.get("x-goog-generation")
            yield Download.of(
                reply.content.read, reply.headers.get("Content-Range"), reply.content_length, version
            )

    async def head(self, name: str, retry_state: RetryState) -> Head:
        item = await self.fetch_json("GET", self.url("", name))
        return Head(int(item["size"]), _modified(item), (item.get("metadata") or {}).get(WRITER))

    async def page(
        self, prefix: str, recursive: bool, token: str | None, retry_state: RetryState
    ) -> tuple[Sequence[ObjectInfo], str | None]:
        fields = "items(name,size,updated),prefixes,nextPageToken"
        url = self.url(prefix=prefix, delimiter=None if recursive else "/", pageToken=token, fields=fields)
        reply = await self.fetch_json("GET", url, missing=Cause.NO_BUCKET)
        found = [
            ObjectInfo(item["name"], int(item["size"]), _modified(item)) for item in reply.get("items", ())
        ]
        found += [ObjectInfo(folder, 0, 0) for folder in reply.get("prefixes", ())]
        return found, reply.get("nextPageToken")

    async def remove_one(self, name: str, retry_state: RetryState) -> None:
        async with self.request("DELETE", self.url("", name)):
            pass

    def _refusal(self, status: int, body: bytes, missing: Cause) -> RequestFailure:
        cause = missing if status in (404, 410) else cause_of_status(status)
        if cause is Cause.NO_BUCKET:
            return RequestFailure(cause, repr(self.bucket), status)
        if cause is Cause.TOO_SHORT:
            return RequestFailure(cause, "it ends before the bytes that were asked for")
        try:
            message = json.loads(body)["error"]["message"]
        except (ValueError, KeyError, TypeError):
            message = body[:200].decode(errors="replace")
        # GCS sometimes rejects a valid token with this message. And if gcsfs finds no credentials, perhaps
        # because the metadata service was busy, it goes on without any.
        anonymous = self.requests.client.fs.credentials.credentials is None and not self._given.get("token")
        if cause is Cause.DENIED and (anonymous or "Invalid Credentials" in message):
            cause = Cause.NO_CREDENTIALS
        return RequestFailure(cause, f"{status}: {message or 'no message'}", status)


class _Resumable(Upload):
    """A GCS resumable upload. Chunks must arrive in order, so one is filled while the previous is sent."""

    window = 2

    def __init__(self, store: GcsStore, new: NewObject) -> None:
        self._store = store
        self._new = new
        self._session = ""
        self._turn = asyncio.Lock()
        self._stored = 0
        self._checksum = 0

    async def begin(self) -> None:
        async def attempt(retry_state: RetryState) -> str:
            url = self._store.upload_url(self._new, "resumable")
            headers = {"X-Upload-Content-Type": _BINARY}
            async with self._store.request(
                "POST", url, missing=Cause.NO_BUCKET, headers=headers, json=_resource(self._new)
            ) as reply:
                return reply.headers["Location"]

        self._session = await self._store.requests.retry(attempt)

    async def send(self, part: Part) -> None:
        async with self._turn:
            if self._stored != part.offset:
                # The previous chunk failed. Wait here until the abort cancels this task, so that the earlier
                # error is the one reported.
                await asyncio.Future()
            self._checksum = _extend(self._checksum, part)
            await self._store.requests.retry(partial(self._send_rest, part))

    async def finish(self) -> None:
        """Do nothing: sending the last chunk has completed the upload."""

    async def abort(self, retry_state: RetryState) -> None:
        async with self._store.request("DELETE", self._session, headers={"Content-Length": "0"}):
            pass

    async def _send_rest(self, part: Part, retry_state: RetryState) -> None:
        end = part.offset + part.size
        total = str(end) if part.last else "*"
        final = {"X-Goog-Hash": f"crc32c={_encode(self._checksum)}"} if part.last else {}
        start, complete = part.offset, False
        if retry_state.attempts > 1:
            start, complete = await self._put(f"*/{total}", 0, final, b"")
        while not (complete if part.last else start >= end):
            if not part.offset <= start < end:
                raise RequestFailure(
                    Cause.OTHER, f"the upload holds {start} bytes, and should hold {part.offset}"
                )
            body = PartBody(part, retry_state.record_activity, start - part.offset)
            stored, complete = await self._put(f"{start}-{end - 1}/{total}", end - start, final, body)
            if stored <= start and not complete:
                raise RequestFailure(Cause.TRANSIENT, "the upload kept none of a chunk")
            start = stored
            retry_state.record_progress()
        self._stored = end

    async def _put(self, extent: str, length: int, headers: Mapping[str, str], body: Any) -> tuple[int, bool]:
        """Send bytes or query the status. Return the offset to resume from, and whether all is stored."""
        headers = {**headers, "Content-Range": f"bytes {extent}", "Content-Length": str(length)}
        async with self._store.request(
            "PUT", self._session, missing=Cause.NO_UPLOAD, headers=headers, data=body
        ) as reply:
            await reply.read()
            stored = int(reply.headers["Range"].rpartition("-")[2]) + 1 if "Range" in reply.headers else 0
            # The offset is rounded down because chunks must be multiples of 256 KiB. GCS ignores bytes that
            # it already has.
            return stored // _CHUNK_UNIT * _CHUNK_UNIT, reply.status != _INCOMPLETE


def _resource(new: NewObject) -> dict[str, Any]:
    return {"name": new.name, "metadata": {WRITER: new.writer}}


def _modified(item: Mapping[str, Any]) -> float:
    return datetime.fromisoformat(item["updated"]).timestamp()


def _extend(checksum: int, part: Part) -> int:
    for start in range(0, part.size, _CHUNK_UNIT):
        checksum = google_crc32c.extend(checksum, bytes(part.piece(start, _CHUNK_UNIT)))
    return checksum


def _encode(checksum: int) -> str:
    return base64.b64encode(checksum.to_bytes(4, "big")).decode()
