"""The `encrypt` layer for Shardkeep: `encrypt+s3://bucket/run`."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from shardkeep.backend import Backend, BlockLayer, BlockLayerBackend, CheckpointError, Option, hookimpl

SHARDKEEP_API_VERSION = 1

KEY_BYTES = 32


def parse_keys(value: Any) -> tuple[bytes, ...]:
    """Accept one key or a list. A key is bytes or hex digits, and a string may hold several."""
    expected = ValueError(f"a key of {KEY_BYTES} bytes or {2 * KEY_BYTES} hex digits, or a list of such keys")
    given = value.replace(",", " ").split() if isinstance(value, str) else value
    try:
        listed = given if isinstance(given, list | tuple) else [given]
        keys = tuple(key if isinstance(key, bytes) else bytes.fromhex(key) for key in listed)
    except (TypeError, ValueError):
        raise expected from None
    if not keys or any(len(key) != KEY_BYTES for key in keys):
        raise expected
    return keys


def _parse_path(value: Any) -> str:
    if not isinstance(value, str | os.PathLike):
        raise ValueError("the path of a file")
    return os.path.abspath(os.path.expanduser(value))


def _read_keys(path: str) -> tuple[bytes, ...]:
    # The messages leave the path out, in case a key was given in its place.
    try:
        return parse_keys(Path(path).read_text("utf-8-sig", "replace"))
    except OSError as error:
        raise CheckpointError(
            f"Cannot read the file that encrypt_key_file names: {error.strerror}."
        ) from None
    except ValueError:
        raise CheckpointError(
            f"The file that encrypt_key_file names must have one key of {2 * KEY_BYTES} hex digits on each "
            "line."
        ) from None


def _open(options: Mapping[str, Any]) -> BlockLayer:
    from shardkeep_encrypt.layer import EncryptLayer

    path = options["encrypt_key_file"]
    keys = [*(options["encrypt_keys"] or ()), *(_read_keys(path) if path else ())]
    if not keys:
        raise CheckpointError(
            "The encrypt layer has no key. Set SHARDKEEP_ENCRYPT_KEY_FILE or SHARDKEEP_ENCRYPT_KEYS, or name "
            "the layer in the URI and pass the option encrypt_keys."
        )
    return EncryptLayer(keys)


@hookimpl
def shardkeep_backends() -> list[Backend]:
    options = [
        Option("encrypt_keys", parse_keys, None, "The keys. The first encrypts, and all decrypt."),
        Option("encrypt_key_file", _parse_path, None, "A file with more keys, in hex, one on each line."),
    ]
    return [BlockLayerBackend("encrypt", _open, options)]
