"""How far a long operation has come, for another thread to show."""

import threading


class Progress:
    """Work in units of the operation's choosing. Only the ratio means something."""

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
