"""The process's asynchronous S3, GCS and Azure clients, and the event loop that they run on.

Stores share clients, because each new client searches for credentials and opens new connections. An SDK
renews expiring credentials by itself, so a client is replaced only if its credentials fail.
"""

import asyncio
import os
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from fsspec.utils import tokenize

_SETTINGS = ("AWS_", "GOOGLE_", "GCSFS_", "CLOUDSDK_", "STORAGE_EMULATOR_", "AZURE_")
_MAX_CLIENTS = 16
"""A program that passes fresh temporary credentials to every call would otherwise collect clients forever."""


class _Loop(asyncio.SelectorEventLoop):
    def run_in_executor(self, executor: Any, func: Callable[..., Any], *args: Any) -> Any:  # type: ignore[override]
        # Run each call in its own daemon thread. Python shuts its thread pools down when the main thread
        # ends, and a background save may still need to resolve host names after that.
        future: Future[Any] = Future()

        def work() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(func(*args))
                except BaseException as error:
                    future.set_exception(error)

        threading.Thread(target=work, name="shardkeep-lookup", daemon=True).start()
        return asyncio.wrap_future(future, loop=self)


@dataclass
class Client:
    fs: Any
    loop: asyncio.AbstractEventLoop
    answered: bool = False
    """Whether the endpoint has ever answered this process."""
    buckets: set[str] = field(default_factory=set)
    """The buckets that are known to exist."""
    stale: bool = False
    """Whether its credentials have failed, so that the next user must create a new client."""
    created: float = field(default_factory=time.monotonic)
    pid: int = field(default_factory=os.getpid)


class _Clients:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.loop: _Loop | None = None
        self.by_settings: dict[str, Client] = {}
        self.creating: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)


# Each fork appends a fresh `_Clients`. A child keeps the inherited ones referenced, and neither uses nor
# closes them, because their sockets and selector still belong to the parent.
_generations = [_Clients()]
with suppress(AttributeError):
    os.register_at_fork(after_in_child=lambda: _generations.append(_Clients()))


def client_for(kind: Callable[..., Any], options: Mapping[str, Any]) -> Client:
    """Return the shared client of the fsspec class `kind`, for these options and the current environment."""
    clients = _generations[-1]
    environment = sorted(item for item in os.environ.items() if item[0].startswith(_SETTINGS))
    name = tokenize(kind, environment, **options)
    with clients.lock:
        if clients.loop is None:
            clients.loop = _Loop()
            threading.Thread(target=clients.loop.run_forever, name="shardkeep-network", daemon=True).start()
        creating = clients.creating[name]
    with creating:
        client = clients.by_settings.get(name)
        if client is None or client.stale:
            fs = kind(**{**options, "loop": clients.loop, "asynchronous": False, "skip_instance_cache": True})
            client = Client(fs, clients.loop, answered=bool(client and client.answered))
        with clients.lock:
            others = [item for item in clients.by_settings.items() if item[0] != name]
            clients.by_settings = dict([*others, (name, client)][-_MAX_CLIENTS:])
    return client
