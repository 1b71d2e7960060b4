"""Runs transactions on a SQLite file that is shared with other threads and processes."""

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
    # An object's key is NULL until all its chunks are written, which makes a put atomic.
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
        """Return the result of `work` in a read transaction, or None if nothing was ever stored."""

        def attempt() -> T | None:
            if self._file_version() is None:
                return None
            with closing(self._connect("rw")) as connection:
                connection.execute("BEGIN")
                tables = connection.execute("SELECT 1 FROM sqlite_master WHERE name = 'shardkeep_objects'")
                return work(connection) if tables.fetchone() else None

        return self._retry_while_locked("read", attempt)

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
                # Retry only the COMMIT: it keeps its pending lock, which blocks new readers while old ones
                # finish.
                self._retry_while_locked("write", lambda: connection.execute("COMMIT"))
                return result

        return self._retry_while_locked("write", attempt)

    def _connect(self, mode: str) -> sqlite3.Connection:
        # A connection for each transaction costs little, and is safe across threads and forks.
        uri = f"{self.path.as_uri()}?mode={mode}"
        return sqlite3.connect(uri, uri=True, timeout=_LOCK_WAIT, isolation_level=None)

    def _retry_while_locked(self, verb: str, attempt: Callable[[], T]) -> T:
        """Retry `attempt` while the database is locked, and turn SQLite's errors into `BackendError`.

        The timeout restarts whenever the file changes, since that shows that the lock's holder is making
        progress.
        """
        seen, since = None, time.monotonic()
        try:
            while True:
                try:
                    return attempt()
                except sqlite3.OperationalError as error:
                    if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY:
                        raise
                if (version := self._file_version()) != seen:
                    seen, since = version, time.monotonic()
                    self._context.progress()
                elif time.monotonic() - since > self._context.timeout:
                    raise BackendError(
                        f"Cannot {verb} {self.path}: it has been locked for {self._context.timeout:g} s. "
                        "Close the program that has a transaction open on it."
                    )
                time.sleep(0.001)
        except (sqlite3.Error, OSError, UnicodeError) as error:
            raise BackendError(f"Cannot {verb} the database {self.path}: {error}.") from error

    def _file_version(self) -> tuple[int, int] | None:
        """Return the file's modification time and size, or None if it does not exist."""
        try:
            status = self.path.stat()
        except (FileNotFoundError, NotADirectoryError):
            return None
        return status.st_mtime_ns, status.st_size


def _make_folder(folder: Path) -> None:
    if not folder.is_dir():
        _make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        # SQLite fsyncs the database's own folder, but not that folder's ancestors.
        descriptor = os.open(folder.parent, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
