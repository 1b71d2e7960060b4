"""Reads and writes the JSON files of a Hugging Face folder, within limits on size and nesting."""

import json
from typing import Any

from shardkeep.backend import Buffer, CheckpointError, CorruptCheckpointError, Store
from shardkeep_backends.limits import MAX_DOCUMENT, MAX_DOCUMENT_DEPTH, require_readable

LFS_POINTER = b"version https://git-lfs"
_TOO_DEEP = f"it is nested too deeply: the limit is {MAX_DOCUMENT_DEPTH} levels"


def damaged(store: Store, key: str, why: object) -> CorruptCheckpointError:
    return CorruptCheckpointError(f"{store.where(key)} is damaged: {why}. Copy or download it again.")


def refuse_placeholder(store: Store, key: str, start: Buffer) -> None:
    """Raise if a file's first bytes, `start`, show a Git LFS pointer or an HTML page.

    A clone without LFS, or a download from the wrong address, leaves one of these instead of the file.
    """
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
    """Read a JSON object. Accepts any Unicode encoding, and `Infinity`, which some model configs contain."""
    data = store.read(key, limit=MAX_DOCUMENT)
    refuse_placeholder(store, key, data)
    try:
        document = json.loads(data)
    except RecursionError:
        raise damaged(store, key, _TOO_DEEP) from None
    except ValueError as error:
        raise damaged(store, key, f"it is not JSON ({error})" if data.strip() else "it is empty") from None
    if not isinstance(document, dict):
        raise damaged(store, key, "it does not hold a JSON object")
    if _is_too_deep(document):
        raise damaged(store, key, _TOO_DEEP)
    return document


def encode_document(store: Store, key: str, document: Any) -> bytes:
    """Serialize `document`. Raises if it is too large or too deeply nested for `read_document`."""
    if _is_too_deep(document):
        raise CheckpointError(f"Cannot write {store.where(key)}: {_TOO_DEEP}.")
    data = (json.dumps(document, indent=2, sort_keys=True) + "\n").encode()
    require_readable(len(data), MAX_DOCUMENT, store.where(key))
    return data


def write_document(store: Store, key: str, document: Any, *, exclusive: bool = False) -> None:
    data = encode_document(store, key, document)
    store.put(key, [data], size=len(data), exclusive=exclusive)


def _is_too_deep(document: Any) -> bool:
    level = [document]
    for _ in range(MAX_DOCUMENT_DEPTH):
        items = (item for node in level for item in (node.values() if type(node) is dict else node))
        level = [item for item in items if type(item) in (dict, list)]
    return bool(level)
