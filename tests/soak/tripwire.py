"""Failing or killing this process at its n-th operation on storage.

level "store"    the calls of the `Store` interface, and the middle of each put
level "system"   the system calls that the file store makes
level "request"  the HTTP requests that the S3 store makes
"""

import errno
import os
import signal
import threading
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

from botocore.exceptions import ClientError

import shardkeep as sk
from shardkeep.system import forks
from shardkeep_backends.stores import filesystem
from shardkeep_backends.stores.filesystem import FileStore
from shardkeep_backends.stores.object_store.s3 import S3Store

BEFORE, AFTER, KILL = "fail", "take effect and fail", "kill"

_NEED_SPACE = ("open", "mkdir", "write", "pwrite", "ftruncate", "fsync", "link", "replace")
_SYSTEM_CALLS = (*_NEED_SPACE, "close", "unlink", "rmdir", "scandir", "stat", "preadv")
_CHANGES = {
    *("put", "reuse_object", "delete"),
    *("mkdir", "link", "replace", "unlink"),
    *("put_object", "delete_objects", "create_multipart_upload", "upload_part", "complete_multipart_upload"),
    "copy_object",
}


def applies(effect, operation):
    """For an operation that changes no name in the store, failing after it is the same as failing before."""
    return effect != AFTER or operation in _CHANGES


class Tripwire:
    """With no `position`, it only records. `.seen` has the name of each operation.

    An `effect` that is a function is called before the operation, which then goes on.
    """

    def __init__(self, level, effect=None, position=None):
        self.seen = []
        self.tripped = None
        self._level, self._effect, self._position = level, effect, position
        self._lock = threading.Lock()

    @contextmanager
    def armed(self):
        with ExitStack() as stack:
            for target, name, replacement in getattr(self, f"_{self._level}")():
                stack.enter_context(patch.object(target, name, replacement))
            yield self

    def _due(self, operation):
        with self._lock:
            self.seen.append(operation)
            if len(self.seen) - 1 != self._position:
                return None
        if self._effect == KILL:
            os.kill(os.getpid(), signal.SIGKILL)
        self.tripped = operation
        if callable(self._effect):
            self._effect()
            return None
        return self._effect if applies(self._effect, operation) else BEFORE

    def _store(self):
        inside = threading.local()

        def midway(data):
            for number, buffer in enumerate(data):
                yield buffer
                if number == 0 and self._due("put, midway"):
                    raise sk.BackendError("The injected fault.")

        def wrap(name, method):
            def call(store, *arguments, **keywords):
                if getattr(inside, "listing", False):
                    return method(store, *arguments, **keywords)
                if (effect := self._due(name)) == BEFORE:
                    raise sk.BackendError("The injected fault.")
                if name == "put":
                    arguments = (arguments[0], midway(arguments[1]))
                inside.listing = name == "list"
                try:
                    result = method(store, *arguments, **keywords)
                    result = iter([*result]) if name == "list" else result
                finally:
                    inside.listing = False
                if effect:
                    raise sk.BackendError("The injected fault.")
                return result

            return call

        names = ("put", "reuse_object", "read_into", "read", "list", "stat", "delete")
        return [
            (kind, name, wrap(name, getattr(kind, name))) for kind in (FileStore, S3Store) for name in names
        ]

    def _system(self):
        def wrap(name):
            def call(*arguments, **keywords):
                effect = self._due(name)
                # A descriptor is closed even if close fails.
                if effect != BEFORE or name == "close":
                    result = getattr(os, name)(*arguments, **keywords)
                if effect:
                    full = effect == BEFORE and name in _NEED_SPACE
                    raise OSError(errno.ENOSPC if full else errno.EIO, "The injected fault")
                return result

            return call

        wrapped = {name: wrap(name) for name in _SYSTEM_CALLS}

        class System:
            def __getattr__(self, name):
                return wrapped.get(name) or getattr(os, name)

        # The file store closes its files through `forks`.
        return [(module, "os", System()) for module in (filesystem, forks)]

    def _request(self):
        real, unanswered = S3Store.call, []
        refusal = {
            "Error": {"Code": "InvalidRequest", "Message": "The injected fault"},
            "ResponseMetadata": {"HTTPStatusCode": 400},
        }

        async def call(store, method, **parameters):
            request = (method, parameters.get("Key"), parameters.get("PartNumber"))
            if request in unanswered:
                # The reply was lost, and the store refuses the repetition.
                unanswered.clear()
                raise ClientError(refusal, method)
            if (effect := self._due(method)) == BEFORE:
                raise ClientError(refusal, method)
            reply = await real(store, method, **parameters)
            if effect:
                unanswered.append(request)
                raise ConnectionResetError("The injected fault")
            return reply

        return [(S3Store, "call", call)]
