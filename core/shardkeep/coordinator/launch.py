"""A name that the processes of one launch share, and that no other launch has.

torchrun keeps one key-value store across restarts, so the store may hold the name and the messages of a dead
launch. The first rank to arrive, the founder, publishes a random name, and each other rank signs in under it:

- A rank that finds its own number signed in already is a restarted process. It publishes a new name.
- Any other rank uses the name once the founder's thread has acknowledged its sign-in. A dead founder cannot
  acknowledge, so no rank acts on a dead launch's messages.
"""

import os
import secrets
import threading
import time
import weakref
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct

from shardkeep.coordinator.kv import KeyValueStore, pauses
from shardkeep.errors import CoordinationError
from shardkeep.system.interrupts import is_interrupted

_SILENCE = 2.0
"""Seconds without an acknowledgement, after which the founder may be gone."""


class _Published(Struct, array_like=True, frozen=True):
    name: str
    founder: int
    founded: float
    """Seconds since the epoch, by the founder's clock."""


class Launch:
    """One rank's side of the handshake.

    If a `name` is given, the ranks share it already and none is needed.
    """

    def __init__(self, kv: KeyValueStore, rank: int, size: int, name: str = "") -> None:
        self.name = name
        """Empty until `join` has returned."""
        self._kv = kv
        self._rank = rank
        self._size = size
        self._key = f"launch/{size}"
        self._candidate: _Published | None = None
        self._position = 0
        """This rank's number in the order of the sign-ins. It has joined once that many are acknowledged."""
        self._lock = threading.Lock()

    def join(self, action: str, timeout: float, *, collective: bool = True) -> str:
        """Return the launch's name.

        The first call waits for the founder's acknowledgement, up to `timeout`.
        """
        with self._lock:
            start = time.monotonic()
            for _ in pauses(self._size):
                if self.name or self._try_to_join(time.monotonic() - start, timeout, collective):
                    break
                if is_interrupted():
                    raise KeyboardInterrupt
                if self._candidate and time.monotonic() - start > timeout:
                    raise CoordinationError(
                        f"Could not {action}: no response from rank {self._candidate.founder} for "
                        f"{timeout:g} s. Every rank of the group must make this call; look for a rank that "
                        "has died."
                    )
            return self.name

    def _try_to_join(self, waited: float, timeout: float, collective: bool) -> bool:
        candidate = self._candidate
        if candidate and self._kv.add(f"{candidate.name}/acknowledged", 0) >= self._position:
            self.name = candidate.name
        elif candidate is None or self._kv.claimed(self._key) != _encode(candidate):
            self._sign_in(replacing=b"")
        elif waited > min(_SILENCE, timeout / 2):
            # A silent founder that published before this process started belongs to an earlier launch. One
            # that published later ran beside this process, and may have exited after saving its own part.
            if candidate.founded < process_start():
                self._sign_in(replacing=_encode(candidate))
            elif not collective:
                self.name = candidate.name
        return bool(self.name)

    def _sign_in(self, replacing: bytes) -> None:
        """Sign in under the published name. If that is `replacing`, or there is none, publish a new one."""
        while True:
            ours = _Published(secrets.token_hex(8), self._rank, time.time())
            published = self._kv.claim(self._key, _encode(ours), replacing)
            record = msgspec.msgpack.decode(published, type=_Published)
            if self._kv.add(f"{record.name}/member/{self._rank}", 1) == 1:
                break
            if self._candidate:
                raise CoordinationError(
                    f"The job has been restarted, and another process is now rank {self._rank}. End this one."
                )
            replacing = published
        if record == ours:
            self.name = ours.name
            arguments = (weakref.ref(self), self._kv, ours.name, self._size)
            threading.Thread(target=_acknowledge, args=arguments, name="shardkeep-launch").start()
        else:
            self._candidate, self._position = record, self._kv.add(f"{record.name}/signed-in", 1)


def _acknowledge(launch: "weakref.ref[Launch]", kv: KeyValueStore, name: str, size: int) -> None:
    """The founder's thread. It ends when all have signed in, the group is gone, or the program exits."""
    acknowledged = 0
    with suppress(CoordinationError):
        for _ in pauses(1, longest=0.2):
            if launch() is None or not threading.main_thread().is_alive():
                return
            if (signed_in := kv.add(f"{name}/signed-in", 0)) > acknowledged:
                acknowledged = kv.add(f"{name}/acknowledged", signed_in - acknowledged)
            if acknowledged >= size - 1:
                return


def process_start() -> float:
    """When this process started, in seconds since the epoch. 0 where the system does not say."""
    try:
        ticks = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[19])
    except OSError:
        return 0.0
    return time.time() - (time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK"))


_encode = msgspec.msgpack.encode
