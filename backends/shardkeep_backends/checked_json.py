"""The checksum and the version number that our own JSON documents are wrapped in."""

import msgspec
import xxhash
from msgspec import Raw, Struct

from shardkeep.backend import CheckpointError


class _Versioned(Struct):
    """All that a release may assume of a later one's document."""

    version: int


def checksum(version: int, body: bytes | Raw) -> str:
    digest = xxhash.xxh3_64(f"{version}:".encode())
    digest.update(memoryview(body))
    return digest.hexdigest()


def newer(where: str, version: int, known: int) -> CheckpointError:
    """Not a `CorruptCheckpointError`: what is damaged gets passed over, replaced and pruned."""
    return CheckpointError(
        f"{where} has format version {version}, and this release reads up to version {known}. "
        "Upgrade Shardkeep."
    )


def unwrap(data: bytes | bytearray, field: str, known: int, where: str, **constants: str) -> Raw:
    """The body, which is under `field`. Raises `ValueError` for damage, and `newer` for a later version."""
    try:
        version = msgspec.json.decode(data, type=_Versioned).version
        fields = msgspec.json.decode(data, type=dict[str, Raw])
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(str(error)) from None
    stated = bytes(fields.get("checksum", b""))
    intact = field in fields and stated == f'"{checksum(known, fields[field])}"'.encode()
    # A body that is intact under our own number shows that only the number has been damaged.
    if version > known and not intact:
        raise newer(where, version, known)
    if version != known or not intact:
        also = f" (it says format version {version})" if version != known else ""
        raise ValueError(f"it fails its checksum{also}")
    for name, value in constants.items():
        if bytes(fields.get(name, b"")) != msgspec.json.encode(value):
            raise ValueError(f"its {name} is not {value!r}")
    return fields[field]
