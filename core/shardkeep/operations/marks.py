"""Marks: what is recorded about a step after its commit. Those are metrics, a pin, holds, and its deletion.

The marks of one save are a log of numbered objects in the step's folder, each of which holds the whole
state. A change creates the next number with an exclusive put, so two changes cannot both follow one state.
A prune appends an empty object before it deletes the step. So either the prune finds a pin or a hold and
spares the step, or the process that wanted it finds the prune's object and is refused.
"""

import logging
import re
import time
from collections.abc import Iterable, Mapping
from typing import Any

from msgspec import Struct, field
from msgspec.structs import replace

from shardkeep.errors import CorruptCheckpointError
from shardkeep.interfaces.checked_json import decode_checked_json, encode_checked_json
from shardkeep.interfaces.store import ObjectExistsError, ObjectNotFoundError, Store

logger = logging.getLogger("shardkeep")

_MARK = re.compile(r"\.?\.mark-(?P<save>[0-9a-f]+)-(?P<number>\d{1,18})(\.\w+\.tmp)?")
_VERSION = 1
_MAX_SIZE = 16 << 20


class Marks(Struct, frozen=True, omit_defaults=True):
    metrics: dict[str, float | None] = field(default_factory=dict)
    pinned: bool = False
    holds: dict[str, float] = field(default_factory=dict)
    """For each holder, when its lease ends, in seconds since the epoch."""
    deleting: bool = False
    """Whether a prune has decided to delete the step. No change can follow that."""
    count: int = 0
    """The length of the log that was read."""

    @property
    def held(self) -> bool:
        return max(self.holds.values(), default=0.0) > time.time()


def save_name(attempt: str, created: float) -> str:
    """Return the name that ties marks to one save, so that they do not pass to a later save of the step."""
    return attempt or f"{round(created * 1e6):x}"


def read_marks(store: Store, save: str) -> Marks:
    """Return the marks of a save. `store` is opened at the step's folder, with no layer."""
    if store.stat(_key(save, 0)) is None:
        return Marks()
    names = (_MARK.fullmatch(info.key) for info in store.list(recursive=False))
    listed = (int(name["number"]) for name in names if name and name[0] == _key(save, int(name["number"])))
    count = max(listed, default=0) + 1
    # The listing may lag, so the next numbers are also looked up by name.
    while store.stat(_key(save, count)):
        count += 1
    found, deleting, damaged = Marks(), False, False
    for number in reversed(range(count)):
        where = store.where(key := _key(save, number))
        try:
            if data := store.read(key, limit=_MAX_SIZE):
                found = decode_checked_json(data, Marks, version=_VERSION, where=where)
                break
            deleting = True
        except ObjectNotFoundError:
            deleting = True
        except (ValueError, CorruptCheckpointError) as error:
            logger.warning("%s is damaged (%s). It may have been a pin, so its step is kept.", where, error)
            damaged = True
    return replace(found, pinned=found.pinned or damaged, deleting=deleting, count=count)


def append_marks(store: Store, save: str, marks: Marks) -> bool:
    """Store `marks` after the log that they were read from. Return False if that log has grown since."""
    data = b"" if marks.deleting else encode_checked_json(replace(marks, count=0), version=_VERSION)
    try:
        store.put(_key(save, marks.count), [data], size=len(data), exclusive=True)
    except ObjectExistsError:
        return False
    return True


def with_marks(notes: Mapping[str, Any], marks: Marks) -> dict[str, Any]:
    """Return the metrics and the pin of a manifest's `notes`, together with those of its marks."""
    merged = {
        "metrics": marks.metrics | notes.get("metrics", {}),
        "pinned": marks.pinned or notes.get("pinned"),
    }
    return {name: value for name, value in merged.items() if value}


def log_keys(save: str, count: int) -> list[str]:
    return [_key(save, number) for number in range(count)]


def marks_among(keys: Iterable[str]) -> list[str]:
    """Return those of a folder's keys that are marks of any save, or temporary files of such."""
    return [key for key in keys if _MARK.fullmatch(key)]


def temporaries_among(keys: Iterable[str], save: str) -> list[str]:
    """Return those of a folder's keys that a kill during `append_marks` has left for this save."""
    names = map(_MARK.fullmatch, keys)
    return [name[0] for name in names if name and name["save"] == save and name[0].endswith(".tmp")]


def _key(save: str, number: int) -> str:
    return f".mark-{save}-{number}"
