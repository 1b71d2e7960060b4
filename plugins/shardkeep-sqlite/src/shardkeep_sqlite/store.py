"""A store that keeps each object in SQLite, as one row of metadata and one row for each chunk of data."""

import os
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from sqlite3 import Connection

from shardkeep.backend import (
    BackendError,
    Buffer,
    ObjectExistsError,
    ObjectInfo,
    ObjectNotFoundError,
    ObjectTooShortError,
    Store,
    StoreContext,
)
from shardkeep_sqlite.database import Database

_ABANDONED_AFTER = 24 * 3600
_COPY_SIZE = 256 << 10


class SqliteStore(Store):
    concurrency = 2

    def __init__(self, context: StoreContext) -> None:
        path, self._root = _split(context.location)
        self._database = Database(path, context)
        self._context = context
        self.uri = f"sqlite://{path}/{self._root}".removesuffix("/")

    def put(
        self, key: str, data: Iterable[Buffer], *, size: int | None = None, exclusive: bool = False
    ) -> None:
        # Each thread holds one chunk, and SQLite makes a copy of it.
        threads = self._context.options["threads"] or self.concurrency
        chunk_size = min(self._context.options["sqlite_chunk_size"], self._context.memory // (2 * threads))
        chunk, start, number = bytearray(), 0, None
        try:
            for buffer in data:
                view = memoryview(buffer)
                while view.nbytes:
                    room = chunk_size - len(chunk)
                    chunk += view[:room]
                    view = view[room:]
                    if len(chunk) == chunk_size:
                        # A transaction for each chunk lets other ranks write in between.
                        number = self._database.write(partial(self._append, key, number, start, chunk))
                        self._context.progress()
                        start += len(chunk)
                        chunk.clear()
            self._database.write(partial(self._finish, key, number, start, chunk, exclusive))
        except BaseException:
            if number is not None:
                drop = "DELETE FROM shardkeep_objects WHERE id = ? AND key IS NULL"
                with suppress(Exception):
                    self._database.write(lambda db: db.execute(drop, [number]))
            raise

    def read_into(self, key: str, offset: int, buffers: Sequence[memoryview]) -> None:
        if not self._database.read(partial(self._fill, key, offset, buffers)):
            raise ObjectNotFoundError(f"{self.where(key)} does not exist.")

    def list(self, folder: str = "", *, recursive: bool = True) -> Iterable[ObjectInfo]:
        prefix = f"{self._root}/{folder}" if self._root else folder
        # A range, since LIKE and GLOB would give some characters of a name a meaning.
        query = "SELECT key, size, modified FROM shardkeep_objects WHERE key > ? AND key < ? ORDER BY key"
        rows = self._database.read(lambda db: db.execute(query, [prefix, prefix + "\U0010ffff"]).fetchall())
        found = {}
        for name, size, modified in rows or ():
            first, slash, _ = name.removeprefix(prefix).partition("/")
            if slash and not recursive:
                info = ObjectInfo(f"{folder}{first}/", 0, 0)
            else:
                info = ObjectInfo(folder + name.removeprefix(prefix), size, modified)
            found[info.key] = info
        return found.values()

    def delete(self, keys: Sequence[str]) -> None:
        names = [[self._name(key)] for key in keys]
        exists = self._database.read(lambda db: True)
        if names and exists:
            self._database.write(
                lambda db: db.executemany("DELETE FROM shardkeep_objects WHERE key = ?", names)
            )

    def stat(self, key: str) -> ObjectInfo | None:
        row = self._database.read(partial(self._find, key))
        return ObjectInfo(key, row[1], row[2]) if row else None

    def _name(self, key: str) -> str:
        return f"{self._root}/{key}".strip("/")

    def _find(self, key: str, db: Connection) -> tuple[int, int, float] | None:
        query = "SELECT id, size, modified FROM shardkeep_objects WHERE key = ?"
        row: tuple[int, int, float] | None = db.execute(query, [self._name(key)]).fetchone()
        return row

    def _append(self, key: str, number: int | None, start: int, chunk: bytearray, db: Connection) -> int:
        """Add a chunk to the unfinished object `number`, or to a new one if None. Return the object's id."""
        now = time.time()
        if number is None:
            abandoned = "DELETE FROM shardkeep_objects WHERE key IS NULL AND modified < ?"
            db.execute(abandoned, [now - _ABANDONED_AFTER])
            number = db.execute("INSERT INTO shardkeep_objects DEFAULT VALUES").lastrowid
            assert number is not None
        update = "UPDATE shardkeep_objects SET size = ?, modified = ? WHERE id = ?"
        if not db.execute(update, [start + len(chunk), now, number]).rowcount:
            raise BackendError(f"{self.where(key)} stalled for so long that it was removed. Save again.")
        if chunk:
            db.execute("INSERT INTO shardkeep_chunks VALUES (?, ?, ?)", [number, start, chunk])
        return number

    def _finish(
        self, key: str, number: int | None, start: int, chunk: bytearray, exclusive: bool, db: Connection
    ) -> None:
        if exclusive and self._find(key, db):
            raise ObjectExistsError(f"{self.where(key)} already exists.")
        number = self._append(key, number, start, chunk, db)
        db.execute("DELETE FROM shardkeep_objects WHERE key = ?", [self._name(key)])
        db.execute("UPDATE shardkeep_objects SET key = ? WHERE id = ?", [self._name(key), number])

    def _fill(self, key: str, offset: int, buffers: Sequence[memoryview], db: Connection) -> bool:
        """Copy an object's bytes from `offset` into `buffers`. Return False if the object does not exist."""
        if not (row := self._find(key, db)):
            return False
        query = (
            "SELECT rowid, start FROM shardkeep_chunks WHERE object = ? AND start <= ? "
            "ORDER BY start DESC LIMIT 1"
        )
        pending = [buffer for buffer in reversed(buffers) if buffer.nbytes]
        while pending:
            short = ObjectTooShortError(f"{self.where(key)} is truncated: it has no byte {offset}.")
            if not (chunk := db.execute(query, [row[0], offset]).fetchone()):
                raise short
            with db.blobopen("shardkeep_chunks", "data", chunk[0], readonly=True) as blob:
                if offset - chunk[1] >= len(blob):
                    raise short
                blob.seek(offset - chunk[1])
                while pending and (piece := blob.read(min(pending[-1].nbytes, _COPY_SIZE))):
                    buffer = pending.pop()
                    buffer[: len(piece)] = piece
                    offset += len(piece)
                    if len(piece) < buffer.nbytes:
                        pending.append(buffer[len(piece) :])
        return True


def _split(location: str) -> tuple[Path, str]:
    """Split a location into the path of the .db file and the key prefix inside it."""
    parts = Path(os.path.expanduser(location)).absolute().parts
    for count in range(1, len(parts) + 1):
        path = Path(*parts[:count])
        if path.name.endswith(".db") and not path.is_dir():
            return path, "/".join(parts[count:])
    raise BackendError(
        f"sqlite://{location} names no file that ends in .db. Write it like sqlite:///data/run.db/step-1."
    )
