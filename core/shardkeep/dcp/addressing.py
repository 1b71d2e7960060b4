"""What the storage reader and the storage writer have in common: a URI, which DCP calls `checkpoint_id`."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from shardkeep.errors import CheckpointError
from shardkeep.registry.uri import UriLike, parse


class Addressed:
    def __init__(self, timeout: float, options: Mapping[str, Any] | None) -> None:
        self._uri: UriLike | None = None
        self._timeout = timeout
        self._options = options

    @property
    def checkpoint_id(self) -> UriLike | None:
        return self._uri

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: UriLike) -> bool:
        with suppress(CheckpointError):
            return bool(parse(checkpoint_id))
        return False

    def _required_uri(self) -> UriLike:
        if self._uri is None:
            raise CheckpointError(f"Give {type(self).__name__} a URI, or pass checkpoint_id to the call.")
        return self._uri
