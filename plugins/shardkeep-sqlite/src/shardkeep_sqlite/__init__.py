"""The `sqlite` store for Shardkeep: `sqlite:///abs/run.db/step-1`."""

from shardkeep.backend import Backend, Option, Store, StoreBackend, StoreContext, hookimpl, parse_size

SHARDKEEP_API_VERSION = 1


def _open(context: StoreContext) -> Store:
    from shardkeep_sqlite.store import SqliteStore

    return SqliteStore(context)


@hookimpl
def shardkeep_backends() -> list[Backend]:
    chunk_size = Option("sqlite_chunk_size", parse_size, 8 << 20, "The most bytes in one row.")
    return [StoreBackend(["sqlite"], _open, [chunk_size])]
