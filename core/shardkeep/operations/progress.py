"""A progress counter that a long operation updates and another thread displays."""

import threading


class Progress:
    """Counts work done and expected, in any unit. Only the ratio of `done` to `total` is meaningful."""

    def __init__(self) -> None:
        self.total = 0
        self.done = 0
        self._lock = threading.Lock()

    def expect(self, work: int) -> None:
        with self._lock:
            self.total += work

    def advance(self, work: int) -> None:
        with self._lock:
            self.done += work
