"""Transactions on one database file, which other threads and processes use too."""

import os
import sqlite3
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import TypeVar

from shardkeep.backend import BackendError, StoreContext

T = TypeVar("T")

_SCHEMA = (
    # An object has no key until it is complete, and that is what makes a put atomic.
    """CREATE TABLE IF NOT EXISTS shardkeep_objects (
        id INTEGER PRIMARY KEY AUTOINCREMENT, key TEXT UNIQUE, size INTEGER, modified REAL)""",
    """CREATE TABLE IF NOT EXISTS shardkeep_chunks (
        object INTEGER REFERENCES shardkeep_objects ON DELETE CASCADE, start INTEGER, data BLOB,
        UNIQUE (object, start))""",
)
# The journal stays in its default mode: WAL writes every byte twice, and does not work across machines.
_FOR_WRITING = ("page_size = 65536", "synchronous = EXTRA", "foreign_keys = ON", "secure_delete = OFF")
_LOCK_WAIT = 0.1


class Database:
    def __init__(self, path: Path, context: StoreContext) -> None:
        self.path = path
        self._context = context

    def read(self, work: Callable[[sqlite3.Connection], T]) -> T | None:
        """The result of `work` on one consistent state, or None when nothing was ever stored."""

        def attempt() -> T | None:
            if self._stamp() is None:
                return None
            with closing(self._connect("rw")) as connection:
                connection.execute("BEGIN")
                tables = connection.execute("SELECT 1 FROM sqlite_master WHERE name = 'shardkeep_objects'")
                return work(connection) if tables.fetchone() else None

        return self._patiently("read", attempt)

    def write(self, work: Callable[[sqlite3.Connection], T]) -> T:
        """Run `work` as one durable transaction. It may be run again if the database is busy."""

        def attempt() -> T:
            _make_folder(self.path.parent)
            with closing(self._connect("rwc")) as connection:
                for setting in _FOR_WRITING:
                    connection.execute(f"PRAGMA {setting}")
                connection.execute("BEGIN IMMEDIATE")
                for table in _SCHEMA:
                    connection.execute(table)
                result = work(connection)
                # A commit waits for readers to finish, and keeps new ones out meanwhile.
                self._patiently("write", lambda: connection.execute("COMMIT"))
                return result

        return self._patiently("write", attempt)

    def _connect(self, mode: str) -> sqlite3.Connection:
        # A connection for each transaction costs little, and is safe across threads and forks.
        uri = f"{self.path.as_uri()}?mode={mode}"
        return sqlite3.connect(uri, uri=True, timeout=_LOCK_WAIT, isolation_level=None)

    def _patiently(self, verb: str, attempt: Callable[[], T]) -> T:
        """Wait for the lock as long as whoever holds it gets on, which a change to the file shows."""
        seen, since = None, time.monotonic()
        try:
            while True:
                try:
                    return attempt()
                except sqlite3.OperationalError as error:
                    if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY:
                        raise
                if (stamp := self._stamp()) != seen:
                    seen, since = stamp, time.monotonic()
                    self._context.progress()
                elif time.monotonic() - since > self._context.timeout:
                    raise BackendError(
                        f"Cannot {verb} {self.path}: it has been locked for {self._context.timeout:g} s. "
                        "Close the program that has a transaction open on it."
                    )
                time.sleep(0.001)
        except (sqlite3.Error, OSError, UnicodeError) as error:
            raise BackendError(f"Cannot {verb} the database {self.path}: {error}.") from error

    def _stamp(self) -> tuple[int, int] | None:
        try:
            status = self.path.stat()
        except (FileNotFoundError, NotADirectoryError):
            return None
        return status.st_mtime_ns, status.st_size


def _make_folder(folder: Path) -> None:
    if not folder.is_dir():
        _make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        # SQLite syncs the folder of the file, but not the ones above it.
        descriptor = os.open(folder.parent, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
