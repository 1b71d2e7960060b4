"""Committing a checkpoint with one atomic put of its index."""

from collections.abc import Callable, Iterator

from shardkeep.errors import CheckpointExistsError
from shardkeep.interfaces.format import Writer
from shardkeep.interfaces.store import ObjectExistsError, ObjectNotStoredError, Store


def commit_by_put(
    writer: Writer, store: Store, key: str, data: bytes, *, overwrite: bool, is_ours: Callable[[], bool]
) -> None:
    """Put `data` at `key`, and record in `writer.might_be_committed` whether the put may have taken effect.

    The flag follows from how the put failed. Reading the key back would prove nothing, because a request
    that timed out can still take effect later. Without `overwrite` the put is exclusive. If the key is taken,
    `is_ours()` must say whether the stored checkpoint is this save's; if not, raise `CheckpointExistsError`.
    """

    def content() -> Iterator[bytes]:
        writer.might_be_committed = True
        yield data

    writer.might_be_committed = False
    try:
        store.put(key, content(), size=len(data), exclusive=not overwrite)
    except ObjectNotStoredError:
        writer.might_be_committed = False
        raise
    except ObjectExistsError:
        # A store that retries after a lost reply finds the object that its first attempt stored.
        if not is_ours():
            writer.might_be_committed = False
            raise CheckpointExistsError(
                f"Another job committed a checkpoint at {store.uri} during this save, which was dropped. "
                "Choose another URI, or pass overwrite=True."
            ) from None
        writer.might_be_committed = True
