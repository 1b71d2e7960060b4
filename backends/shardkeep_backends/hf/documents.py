"""The JSON files of a folder, as editors, Windows and Git leave them."""

import json
from typing import Any

from shardkeep.backend import Buffer, CorruptCheckpointError, Store

LFS_POINTER = b"version https://git-lfs"
_MAX_SIZE = 256 << 20


def damaged(store: Store, key: str, why: object) -> CorruptCheckpointError:
    return CorruptCheckpointError(f"{store.where(key)} is damaged: {why}. Copy or download it again.")


def refuse_placeholder(store: Store, key: str, start: Buffer) -> None:
    """Name what failed downloads and clones leave in a file's place."""
    text = bytes(start[:64]).removeprefix(b"\xef\xbb\xbf")
    if text.startswith(LFS_POINTER):
        raise CorruptCheckpointError(
            f"{store.where(key)} is a Git LFS pointer, not the file itself. "
            "Run `git lfs pull` in the repository, or load it from hf://."
        )
    if text.lstrip().lower().startswith((b"<!doctype", b"<html")):
        raise CorruptCheckpointError(
            f"{store.where(key)} is a web page, not the file itself. Download it again, "
            "from a /resolve/ address rather than a /blob/ one."
        )


def read_document(store: Store, key: str) -> dict[str, Any]:
    """A JSON object, in any Unicode encoding. Configurations may hold `Infinity`, so this takes it too."""
    data = store.read(key, limit=_MAX_SIZE)
    refuse_placeholder(store, key, data)
    try:
        document = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise damaged(store, key, f"it is not JSON ({error})" if data.strip() else "it is empty") from None
    if not isinstance(document, dict):
        raise damaged(store, key, "it does not hold a JSON object")
    return document


def write_document(store: Store, key: str, document: Any, *, exclusive: bool = False) -> None:
    data = (json.dumps(document, indent=2, sort_keys=True) + "\n").encode()
    store.put(key, [data], size=len(data), exclusive=exclusive)
