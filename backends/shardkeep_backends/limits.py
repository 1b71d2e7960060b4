"""Size limits that the built-in formats apply when they read and write, and a check of file names.

The limits on what a checkpoint describes are in core's `planner.limits`. docs/limits.md lists both.
"""

import re
from urllib.parse import unquote

from shardkeep.backend import CheckpointError

MAX_MANIFEST = 1 << 30
"""Bytes of a native manifest, a rank's part of one, a peer index, or the pickle in `torch.save` data."""
MAX_HEADER = 100_000_000
"""Bytes of a safetensors header: the limit of the safetensors library."""
MAX_DOCUMENT = 256 << 20
"""Bytes of a JSON file in a Hugging Face folder."""
MAX_DOCUMENT_DEPTH = 100
MAX_DIMENSIONS = 64
MAX_METADATA = 16 << 30
"""Bytes of DCP's `.metadata`."""
MAX_PICKLE_DEPTH = 450
"""Enough for the most deeply nested value at the deepest path. A set takes three levels in a pickle."""
MAX_NAME = 1024
"""Characters of a file's name within a checkpoint. No object store takes more."""
MAX_PATTERN = 1 << 20
"""Characters of all regular expressions in a quantization config, with counted repeats written out."""
MATCH_SECONDS = 1.0
"""The CPU time that all slow matches of those regular expressions may take together."""

_UNUSABLE = re.compile(r"[\x00-\x1f\ud800-\udfff]")


def most_expanded(size: int) -> int:
    """Return the most bytes that `size` bytes of `torch.save` data may expand to, by zip or by strides."""
    return (1 << 30) + 32 * size


def most_repeated(size: int) -> int:
    """Return how many bytes of objects a pickle of `size` bytes may repeat through back-references."""
    return (64 << 20) + 64 * size


def require_readable(size: int, limit: int, where: str) -> None:
    """Refuse to write a document of `size` bytes if a load would reject it for exceeding `limit`."""
    if size > limit:
        raise CheckpointError(
            f"{where} would have {size} bytes, and a load refuses more than {limit}. Nothing was committed. "
            "Save the state in several checkpoints."
        )


def stays_inside(name: str) -> bool:
    """Return whether an untrusted file name refers to a file inside the folder on every kind of store."""
    # Windows shares treat a backslash as a separator, and web servers decode %2e%2e to "..".
    plain = len(name) <= MAX_NAME and not _UNUSABLE.search(name) and "\\" not in (decoded := unquote(name))
    return plain and "\0" not in decoded and not {"", ".", ".."}.intersection(decoded.split("/"))
