"""Undoing DCP's zstd extension, which compresses each archive in a data file separately."""

import io

from shardkeep.backend import CheckpointError
from shardkeep_backends.formats.dcp.metadata import ArchiveRange, damaged

_STEP = 8 << 20


def require_supported(extent: ArchiveRange, where: str) -> None:
    """Raise unless the archive is stored as it is, or in a form that `decompress` can undo."""
    for transform in extent.transforms:
        if transform.split(".")[:2] != ["stream", "zstd/1"]:
            raise CheckpointError(
                f"{where} was written through DCP's extension {transform}, which is not supported. "
                "Save it again without _extensions."
            )
        try:
            import zstandard  # noqa: F401
        except ImportError:
            raise CheckpointError(
                f"{where} is compressed with zstd. To read it, install Shardkeep's extra zstd."
            ) from None


def decompress(data: bytes, extent: ArchiveRange, limit: int, where: str) -> bytes:
    """Return the archive, given its stored bytes. It counts as damaged if it has more than `limit` bytes."""
    for _ in extent.transforms:
        import zstandard

        archive = io.BytesIO()
        try:
            with zstandard.ZstdDecompressor().stream_reader(data, read_across_frames=True) as stream:
                while archive.write(stream.read(_STEP)):
                    if archive.tell() > limit:
                        raise damaged(where, f"it expands to more than {limit} bytes")
        except zstandard.ZstdError as error:
            raise damaged(where, str(error)) from None
        data = archive.getvalue()
    return data
