"""JSON documents that carry a format version and a checksum."""

from collections.abc import Collection
from typing import TypeVar

import msgspec
import xxhash
from msgspec import Raw, Struct

from shardkeep.errors import CheckpointError

T = TypeVar("T")


class _Versioned(Struct):
    """The only field that every later version of a document must keep."""

    version: int


def encode_checked_json(
    value: object, *, version: int, format: str | None = None, field: str = "body"
) -> bytes:
    """Return a JSON object with `format` (if given), `version`, a checksum, and `value` under `field`."""
    body = msgspec.json.encode(value)
    head = {} if format is None else {"format": format}
    return msgspec.json.encode(
        {**head, "version": version, "checksum": _checksum(version, body), field: Raw(body)}
    )


def decode_checked_json(
    data: bytes | bytearray,
    type: type[T],
    *,
    version: int | Collection[int],
    where: str,
    format: str | None = None,
    field: str = "body",
) -> T:
    """Verify a document from `encode_checked_json`, and return its value as `type`.

    `version` is the one that the caller reads, or all that it reads. Raises `ValueError` with the reason if
    the document is damaged. A later version raises a plain `CheckpointError` that names `where`, because a
    `Checkpointer` skips and prunes corrupt checkpoints.
    """
    known = [version] if isinstance(version, int) else sorted(version)
    try:
        stored_version = msgspec.json.decode(data, type=_Versioned).version
        fields = msgspec.json.decode(data, type=dict[str, Raw])
        stated = bytes(fields.get("checksum", b""))
        body = fields.get(field)
        matching = (n for n in known if body is not None and stated == f'"{_checksum(n, body)}"'.encode())
        sealed_as = next(matching, None)
        # The checksum covers the version. If it matches a known one, a higher stored number is damaged.
        if stored_version > known[-1] and sealed_as is None:
            raise CheckpointError(
                f"{where} has format version {stored_version}, and this release reads up to version "
                f"{known[-1]}. Upgrade Shardkeep."
            )
        if stored_version != sealed_as:
            also = f" (it says format version {stored_version})" if stored_version not in known else ""
            raise ValueError(f"it fails its checksum{also}")
        if format is not None and bytes(fields.get("format", b"")) != msgspec.json.encode(format):
            raise ValueError(f"its format is not {format!r}")
        return msgspec.json.decode(fields[field], type=type)
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(str(error)) from None


def _checksum(version: int, body: bytes | Raw) -> str:
    digest = xxhash.xxh3_64(f"{version}:".encode())
    digest.update(memoryview(body))
    return digest.hexdigest()
