"""The `s3` store. s3fs supplies the client, its options and credentials; this module makes the requests.

s3fs's file objects would publish half an object on an error, send parts one at a time, and hide failed
deletes.
"""

from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any

import aiohttp
from botocore import exceptions as boto
from botocore.parsers import ResponseParserError
from s3fs import S3FileSystem

from shardkeep.backend import ObjectInfo
from shardkeep_backends.stores.object_store.bucket import WRITER, BucketStore, Head, NewObject, Upload
from shardkeep_backends.stores.object_store.download import Download
from shardkeep_backends.stores.object_store.failures import Cause, RequestFailure, cause_of_status
from shardkeep_backends.stores.object_store.parts import BLOCK, Part, PartBody
from shardkeep_backends.stores.object_store.retry import RetryState, log

MIN_PART = 5 << 20
MAX_PART = 5 << 30
MAX_PARTS = 10_000
_BEST_PART = 16 << 20
_BEST_COPY = 1 << 30
"""A larger object is copied in parts of this size. One request copies at most 5 GiB, with no progress."""
_EQUAL_PARTS = 8000
"""Cloudflare R2 needs parts of equal size, so a stream of unknown size gets larger parts only after these."""
_PARTS_PER_DOUBLING = 100
_DELETE_BATCH = 1000

_CODES = {
    "NoSuchUpload": Cause.NO_UPLOAD,
    "NoSuchKey": Cause.NO_OBJECT,
    "PreconditionFailed": Cause.TAKEN,
    "NotImplemented": Cause.UNSUPPORTED,
    "BadDigest": Cause.CHECKSUM,
    "XAmzContentSHA256Mismatch": Cause.CHECKSUM,
    **dict.fromkeys(
        ("AccessDenied", "ExpiredToken", "InvalidToken", "InvalidTokenId", "TokenRefreshRequired"),
        Cause.DENIED,
    ),
    # S3 reports these with a status of 400 or 409, or inside a reply of 200.
    **dict.fromkeys(
        (
            *("SlowDown", "InternalError", "ServiceUnavailable", "Throttling", "ThrottlingException"),
            *("RequestTimeout", "IncompleteBody", "IDPCommunicationError"),
            *("OperationAborted", "ConditionalRequestConflict", "KMS.ThrottlingException"),
        ),
        Cause.TRANSIENT,
    ),
}
_BAD_CREDENTIALS = (
    boto.PartialCredentialsError,
    boto.ProfileNotFound,
    boto.SSOError,
    boto.TokenRetrievalError,
)
_BROKEN = (
    boto.HTTPClientError,
    boto.IncompleteReadError,
    boto.FlexibleChecksumError,
    ResponseParserError,
    aiohttp.ClientError,
    ConnectionError,
    TimeoutError,
)


def part_size(size: int | None, number: int, memory: int) -> int:
    """Return a part size within S3's limits that, if possible, lets several parts fit in `memory`."""
    best = max(MIN_PART, min(_BEST_PART, memory // 6 // BLOCK * BLOCK))
    if size is None:
        return min(MAX_PART, best << max(0, -(-(number - _EQUAL_PARTS) // _PARTS_PER_DOUBLING)))
    return min(MAX_PART, max(best, -(-size // (MAX_PARTS * BLOCK)) * BLOCK))


def _require_etag(reply: Mapping[str, Any]) -> None:
    # A copy, or the completion of a multipart upload, sends status 200 first and the outcome at the end of
    # the body. So only an ETag confirms it.
    if "ETag" not in reply:
        raise RequestFailure(Cause.TRANSIENT, "the reply did not confirm the object")


class S3Store(BucketStore):
    scheme = "s3"
    filesystem = S3FileSystem
    # After a conflict, a single request can be repeated, but a multipart upload has lost its parts.
    largest_whole_commit = 256 << 20

    def client_options(self, given: Mapping[str, Any]) -> Mapping[str, Any]:
        # botocore's retries and read timeout are off. `RetryState` handles both against one deadline, which
        # botocore's would overrun.
        config = {"max_pool_connections": 128, "read_timeout": None, **(given.get("config_kwargs") or {})}
        config["retries"] = {"total_max_attempts": 1, "mode": "standard"}
        return {**given, "config_kwargs": config}

    def classify(self, error: Exception) -> RequestFailure:
        if isinstance(error, boto.ClientError):
            status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
            failure = self._refusal(error.response.get("Error", {}), status)
            match error.operation_name, error.response.get("Error", {}).get("Code"):
                case "CompleteMultipartUpload", "ConditionalRequestConflict":
                    failure.cause = Cause.NO_UPLOAD
                case "HeadObject", "400":
                    # An expired token gets status 400, and the reply to a HEAD has no body to say so.
                    failure.cause = Cause.DENIED
            return failure
        # botocore reports a metadata service that does not answer within a second as having no credentials.
        if isinstance(error, boto.NoCredentialsError | boto.CredentialRetrievalError):
            return RequestFailure.of(Cause.NO_CREDENTIALS, error)
        if isinstance(error, _BAD_CREDENTIALS):
            return RequestFailure.of(Cause.DENIED, error)
        if isinstance(error, boto.ConnectionError):
            # aiobotocore gives a connection that broke the same type as one that was never made.
            inner = error.kwargs.get("error")
            broke = isinstance(inner, aiohttp.ClientError) and not isinstance(
                inner, aiohttp.ClientConnectorError | aiohttp.ServerTimeoutError
            )
            return RequestFailure.of(Cause.TRANSIENT if broke else Cause.UNREACHABLE, inner or error)
        return RequestFailure.of(Cause.TRANSIENT if isinstance(error, _BROKEN) else Cause.OTHER, error)

    def part_size(self, size: int | None, number: int) -> int:
        if number > MAX_PARTS or (size or 0) > MAX_PARTS * MAX_PART:
            raise RequestFailure(Cause.OTHER, f"it is larger than S3's {MAX_PARTS:,} parts can hold")
        return part_size(size, number, self.pool.capacity * BLOCK)

    async def call(self, method: str, **parameters: Any) -> Any:
        """Make one attempt at a request, with the user's `s3_additional_kwargs` where they apply."""
        fs = self.requests.client.fs
        await fs.set_session()
        client = await fs.get_s3(self.bucket)
        operation = client.meta.service_model.operation_model(client.meta.method_to_api_mapping[method])
        extra = {**fs.s3_additional_kwargs, **fs.req_kw}
        if "Metadata" in parameters:
            parameters["Metadata"] = {**extra.get("Metadata", {}), **parameters["Metadata"]}
        extra = {name: value for name, value in extra.items() if name in operation.input_shape.members}
        try:
            return await getattr(client, method)(**{**extra, "Bucket": self.bucket, **parameters})
        except boto.ConnectionClosedError as error:
            # aiohttp raises this for a redirect that comes after a streamed body, so botocore never sees the
            # bucket's region. A request without a body teaches it the region for the next attempt.
            if "Body" in parameters and isinstance(error.kwargs.get("error"), aiohttp.ClientPayloadError):
                with suppress(boto.ClientError):
                    await client.head_bucket(Bucket=self.bucket)
            raise

    async def publish(self, new: NewObject, method: str, part: Part | None, **parameters: Any) -> None:
        """Make the request that creates the object, with `If-None-Match` if the put is exclusive."""

        async def attempt(condition: Mapping[str, str], retry_state: RetryState) -> None:
            body = {"Body": PartBody(part, retry_state.record_activity) if part.size else b""} if part else {}
            reply = await self.call(method, Key=new.name, **parameters, **body, **condition)
            _require_etag(reply)

        try:
            await self.requests.retry(partial(attempt, {"IfNoneMatch": "*"} if new.exclusive else {}))
        except RequestFailure as failure:
            if failure.cause is not Cause.UNSUPPORTED or not new.exclusive:
                raise
            log.warning("%s has no conditional create, so two jobs that save at once can both win.", self.uri)
            if await self.find(new.name):
                raise RequestFailure(Cause.TAKEN, new.name) from None
            await self.requests.retry(partial(attempt, {}))

    async def put_whole(self, new: NewObject, part: Part) -> None:
        await self.publish(new, "put_object", part, Metadata={WRITER: new.writer})

    async def copy(self, bucket: str, source: str, size: int, new: NewObject) -> None:
        original = {"CopySource": {"Bucket": bucket, "Key": source}}
        if size > _BEST_COPY:
            await _Multipart(self, new).copy(original, size)
            return

        async def attempt(retry_state: RetryState) -> None:
            metadata = {"Metadata": {WRITER: new.writer}, "MetadataDirective": "REPLACE"}
            reply = await self.call("copy_object", Key=new.name, **original, **metadata)
            _require_etag(reply.get("CopyObjectResult", {}))

        await self.requests.retry(attempt)

    def upload(self, new: NewObject) -> Upload:
        return _Multipart(self, new)

    @asynccontextmanager
    async def get(self, name: str, byte_range: str | None) -> AsyncIterator[Download]:
        reply = await self.call("get_object", Key=name, **({"Range": byte_range} if byte_range else {}))
        body = reply["Body"]
        # In aiobotocore 2, `async with` gives the HTTP response, whose `read` takes no size.
        async with body:
            yield Download.of(body.read, *map(reply.get, ("ContentRange", "ContentLength", "ETag")))

    async def head(self, name: str, retry_state: RetryState) -> Head:
        reply = await self.call("head_object", Key=name)
        metadata = {field.lower(): value for field, value in reply.get("Metadata", {}).items()}
        modified = reply["LastModified"].timestamp()
        return Head(reply["ContentLength"], modified, metadata.get(WRITER), reply.get("ETag", ""))

    async def page(
        self, prefix: str, recursive: bool, token: str | None, retry_state: RetryState
    ) -> tuple[Sequence[ObjectInfo], str | None]:
        optional = {"Delimiter": None if recursive else "/", "ContinuationToken": token}
        given = {name: value for name, value in optional.items() if value}
        reply = await self.call("list_objects_v2", Prefix=prefix, **given)
        if "IsTruncated" not in reply or (reply["IsTruncated"] and not reply.get("NextContinuationToken")):
            raise RequestFailure(Cause.OTHER, "the reply is not a whole S3 listing. Check the endpoint")
        found = [
            ObjectInfo(item["Key"], item["Size"], item["LastModified"].timestamp(), item.get("ETag", ""))
            for item in reply.get("Contents", ())
        ]
        found += [ObjectInfo(item["Prefix"], 0, 0) for item in reply.get("CommonPrefixes", ())]
        return found, reply["NextContinuationToken"] if reply["IsTruncated"] else None

    async def remove(self, names: Sequence[str]) -> None:
        for start in range(0, len(names), _DELETE_BATCH):
            left = set(names[start : start + _DELETE_BATCH])
            try:
                await self.requests.retry(partial(self._remove_batch, left))
            except RequestFailure as failure:
                if failure.cause not in (Cause.UNSUPPORTED, Cause.CHECKSUM, Cause.OTHER):
                    raise
                # Some S3 look-alikes lack bulk deletes, or the checksum that botocore sends with them. Each
                # has its own error code for that.
                await super().remove(sorted(left))

    async def remove_one(self, name: str, retry_state: RetryState) -> None:
        await self.call("delete_object", Key=name)

    async def _remove_batch(self, left: set[str], retry_state: RetryState) -> None:
        objects = [{"Key": name} for name in sorted(left)]
        reply = await self.call("delete_objects", Delete={"Objects": objects, "Quiet": True})
        errors = [error for error in reply.get("Errors", ()) if error.get("Code") != "NoSuchKey"]
        if errors:
            if len(errors) < len(left):
                retry_state.record_progress()
            failed = {error.get("Key") for error in errors}
            if failed <= left:
                left &= failed
            first = self._refusal(errors[0], 0)
            detail = f"{len(errors)} objects remain, such as {errors[0].get('Key')}: {first.detail}"
            raise RequestFailure(first.cause, detail)

    def _refusal(self, error: Mapping[str, Any], status: int) -> RequestFailure:
        code = error.get("Code") or str(status)
        if code == "NoSuchBucket":
            return RequestFailure(Cause.NO_BUCKET, repr(self.bucket), status)
        cause = _CODES.get(code) or cause_of_status(status)
        if cause is Cause.TOO_SHORT:
            return RequestFailure(cause, "it ends before the bytes that were asked for")
        failure = RequestFailure(cause, f"{code}: {error.get('Message') or 'no message'}", status)
        if cause is Cause.CHECKSUM:
            failure.advice = (
                "Some S3-compatible services refuse the SDK's default checksum. For those, set the "
                "environment variable AWS_REQUEST_CHECKSUM_CALCULATION=when_required."
            )
        elif code == "InvalidPart":
            failure.advice = "If the service needs parts of equal size, set the option spool=True."
        return failure


class _Multipart(Upload):
    window = 16

    def __init__(self, store: S3Store, new: NewObject) -> None:
        self._store = store
        self._new = new
        self._id: str | None = None
        self._checksum: str | None = None
        self._receipts: dict[int, dict[str, Any]] = {}

    async def begin(self) -> None:
        create = partial(self._store.call, "create_multipart_upload", Key=self._new.name)
        reply = await self._store.requests.retry(lambda _: create(Metadata={WRITER: self._new.writer}))
        self._id = reply["UploadId"]
        algorithm = self._store.requests.client.fs.s3_additional_kwargs.get("ChecksumAlgorithm")
        self._checksum = algorithm and f"Checksum{algorithm.upper()}"

    async def send(self, part: Part) -> None:
        send = partial(self._store.call, "upload_part", Key=self._new.name, UploadId=self._id)
        reply = await self._store.requests.retry(
            lambda retry_state: send(PartNumber=part.number, Body=PartBody(part, retry_state.record_activity))
        )
        self._keep_receipt(part.number, reply)

    async def copy(self, original: Mapping[str, Any], size: int) -> None:
        """Make the whole object from the parts of another."""
        step = max(_BEST_COPY, -(-size // MAX_PARTS))

        async def copy_part(number: int, start: int, retry_state: RetryState) -> None:
            part = {"PartNumber": number, "CopySourceRange": f"bytes={start}-{min(start + step, size) - 1}"}
            reply = await self._store.call(
                "upload_part_copy", Key=self._new.name, UploadId=self._id, **original, **part
            )
            _require_etag(result := reply.get("CopyPartResult", {}))
            self._keep_receipt(number, result)

        await self.begin()
        try:
            for number, start in enumerate(range(0, size, step), 1):
                await self._store.requests.retry(partial(copy_part, number, start))
            await self.finish()
        except RequestFailure:
            with suppress(RequestFailure):
                await self._store.requests.retry(self.abort)
            raise

    def _keep_receipt(self, number: int, reply: Mapping[str, Any]) -> None:
        receipt = {field: reply[field] for field in ("ETag", self._checksum) if field and field in reply}
        self._receipts[number] = {"PartNumber": number, **receipt}

    async def finish(self) -> None:
        parts = {"Parts": [self._receipts[number] for number in sorted(self._receipts)]}
        await self._store.publish(
            self._new, "complete_multipart_upload", None, UploadId=self._id, MultipartUpload=parts
        )

    async def abort(self, retry_state: RetryState) -> None:
        await self._store.call("abort_multipart_upload", Key=self._new.name, UploadId=self._id)
