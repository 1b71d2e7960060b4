"""The roll call after a stall, which tells absent ranks from ranks that are stuck on I/O."""

import struct

from shardkeep.coordinator.kv import KeyValueStore

_ANSWER = struct.Struct("<I?")
_READERS = 8


class RollCall:
    """One rank's side. The answers are appended to one key, so one request reads them all."""

    def __init__(self, kv: KeyValueStore, prefix: str, rank: int) -> None:
        self._kv = kv
        self._rank = rank
        self.keys = self._callers, self._answers = f"{prefix}/roll call", f"{prefix}/answers"
        self._has_answered = False

    def call(self, *, waiting: bool) -> bool:
        """Ask all ranks to answer. Return whether this rank is among the first few to ask."""
        position = self._kv.add(self._callers, 1)
        self._answer(waiting)
        return position <= _READERS

    def answer_if_called(self, *, waiting: bool) -> None:
        if not self._has_answered and self._kv.has(self._callers):
            self._answer(waiting)

    def answers(self) -> dict[int, bool]:
        """Return, for each rank that has answered, whether it was waiting for other ranks."""
        return dict(_ANSWER.iter_unpack(self._kv.appended(self._answers)))

    def _answer(self, waiting: bool) -> None:
        self._has_answered = True
        self._kv.append(self._answers, _ANSWER.pack(self._rank, waiting))
