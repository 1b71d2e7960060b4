"""The one put that commits a checkpoint, for the formats that have one."""

from collections.abc import Callable, Iterator

from shardkeep.backend import CheckpointExistsError, ObjectExistsError, ObjectNotStoredError, Store, Writer


def commit_by_put(
    writer: Writer, store: Store, key: str, data: bytes, *, overwrite: bool, is_ours: Callable[[], bool]
) -> None:
    """Store `data`, and keep the writer's `might_be_committed` false for as long as that is certain.

    Looking at the store after a failure would prove nothing: a request that has timed out may still land.
    `is_ours` says whether the checkpoint that is there is this save's.
    """

    def content() -> Iterator[bytes]:
        writer.might_be_committed = True
        yield data

    try:
        store.put(key, content(), size=len(data), exclusive=not overwrite)
    except ObjectNotStoredError:
        writer.might_be_committed = False
        raise
    except ObjectExistsError:
        # A repeated request finds its own first attempt.
        if not is_ours():
            writer.might_be_committed = False
            raise CheckpointExistsError(
                f"Another job committed a checkpoint at {store.uri} during this save, which was dropped. "
                "Choose another URI, or pass overwrite=True."
            ) from None
