"""Reading byte ranges of stored objects, with nearby ranges merged into one request. Imports no torch."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from operator import attrgetter
from typing import TypeVar

from msgspec import Struct

from shardkeep.errors import CorruptCheckpointError
from shardkeep.interfaces.format import Workers
from shardkeep.interfaces.store import ObjectNotFoundError, ObjectTooShortError, Store


class Range(Struct, gc=False):
    """`size` bytes at `offset` of the object `key`."""

    key: str
    offset: int
    size: int
    into: memoryview | None
    """The memory of which the store fills a part directly. None if the bytes go through a scratch buffer."""


class _Numbered(Range):
    index: int


R = TypeVar("R", bound=Range)


def coalesce(
    ranges: list[R], *, max_gap: int, max_request: Callable[[str], int], max_scratch: int, max_count: int
) -> list[list[R]]:
    """Sort `ranges` in place, and group them into batches that one request each can read.

    A batch has up to `max_count` disjoint ranges of one object, at most `max_gap` bytes apart. It spans at
    most `max_request(key)` bytes, of which at most `max_scratch` are gaps or ranges without `into`. A range
    that exceeds a limit by itself is a batch of its own.
    """
    ranges.sort(key=attrgetter("key", "offset"))
    batches: list[list[R]] = []
    key, start, end, scratch, request = None, 0, 0, 0, 0
    for item in ranges:
        near = item.key == key and 0 <= item.offset - end <= max_gap
        indirect = item.size if item.into is None else 0
        scratch += item.offset - end + indirect
        end = item.offset + item.size
        if near and end - start <= request and scratch <= max_scratch and len(batches[-1]) < max_count:
            batches[-1].append(item)
        else:
            batches.append([item])
            key, start, scratch, request = item.key, item.offset, indirect, max_request(item.key)
    return batches


def read_ranges(
    store: Store,
    workers: Workers,
    ranges: Sequence[tuple[str, int, int]],
    *,
    max_gap: int | None = None,
    names: Sequence[str] | None = None,
) -> list[bytes]:
    """Return the bytes of each `(key, offset, length)`, in the order given, read in parallel.

    Ranges at most `max_gap` bytes apart (by default `store.max_gap`) share a request. A missing or short
    object raises `CorruptCheckpointError`, whose message includes the range's entry in `names`, if given.
    """
    results = [b""] * len(ranges)

    def read(batch: list[_Numbered]) -> None:
        key, start, stop = batch[0].key, batch[0].offset, batch[-1].offset + batch[-1].size
        with missing_as_corrupt(names[batch[0].index] if names else ""):
            # A length may come from a damaged index, so a large one is checked before it is allocated.
            if stop - start > workers.slab and stop > getattr(store.stat(key), "size", 0):
                raise ObjectTooShortError(f"{store.where(key)} ends before byte {stop}.")
            data = memoryview(store.read_range(key, start, stop - start))
        for item in batch:
            results[item.index] = bytes(data[item.offset - start : item.offset - start + item.size])

    batches = coalesce(
        [_Numbered(key, offset, size, None, index) for index, (key, offset, size) in enumerate(ranges)],
        max_gap=store.max_gap if max_gap is None else max_gap,
        max_request=lambda key: workers.slab,
        max_scratch=workers.slab,
        max_count=len(ranges),
    )
    workers.run([partial(read, batch) for batch in batches])
    return results


@contextmanager
def missing_as_corrupt(name: str = "") -> Iterator[None]:
    """Turn a missing or short object into `CorruptCheckpointError`. `name` says what the object holds.

    Use it around reads of objects that a committed index names. `ObjectNotFoundError` would tell the caller
    that there is no checkpoint at all.
    """
    try:
        yield
    except (ObjectNotFoundError, ObjectTooShortError) as error:
        raise missing_data_error(error, name) from None


def missing_data_error(error: Exception, name: str) -> CorruptCheckpointError:
    holds = f" It holds {name}." if name else ""
    return CorruptCheckpointError(
        f"{error}{holds} The checkpoint is damaged, or was replaced or removed during the read."
    )
