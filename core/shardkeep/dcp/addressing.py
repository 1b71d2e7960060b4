"""What the storage reader and the storage writer have in common: a URI, which DCP calls `checkpoint_id`."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from shardkeep.errors import CheckpointError
from shardkeep.registry.target import Target, resolve
from shardkeep.registry.uri import UriLike, parse


class Addressed:
    def __init__(
        self, uri: UriLike | None, path: UriLike | None, timeout: float, options: Mapping[str, Any] | None
    ) -> None:
        if uri is not None and path is not None:
            raise TypeError(f"{type(self).__name__} takes uri or path, which mean the same, but not both.")
        self._uri = path if uri is None else uri
        self._timeout = timeout
        self._options = options
        if self._uri is not None:
            self._target()

    @property
    def checkpoint_id(self) -> UriLike | None:
        return self._uri

    @property
    def path(self) -> UriLike | None:
        """The URI. A local path with no scheme is a `pathlib.Path`, as in DCP's own classes."""
        return self._uri if self._uri is None or parse(self._uri).scheme else Path(self._uri)

    @path.setter
    def path(self, uri: UriLike) -> None:
        self._resolve(uri, self._options)
        self._uri = uri

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: UriLike) -> bool:
        """Whether this class can use the store, format and layer that the URI names. It makes no request."""
        with suppress(CheckpointError):
            return bool(cls._resolve(checkpoint_id, None))
        return False

    @staticmethod
    def _resolve(uri: UriLike, options: Mapping[str, Any] | None) -> Target:
        return resolve(uri, options)

    def _target(self) -> Target:
        if self._uri is None:
            raise CheckpointError(f"Give {type(self).__name__} a URI, or pass checkpoint_id to the call.")
        return self._resolve(self._uri, self._options)
