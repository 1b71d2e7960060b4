"""Keeps the parts of DCP's `Metadata` that a catalog has no place for in the checkpoint's notes."""

import logging
from collections.abc import Mapping
from typing import Any

from torch.distributed.checkpoint import Metadata

from shardkeep.engine.job import Job
from shardkeep.errors import CheckpointError
from shardkeep.interfaces.format import SupportsStoredObjects
from shardkeep.operations.session import Session
from shardkeep.planner.keys import dotted
from shardkeep.state import values

logger = logging.getLogger("shardkeep")

VERSION = "1.0.0"
"""The `Metadata.version` that DCP's own writer sets."""
_SAVE_ID = "dcp_save_id"
_PLANNER_DATA = "dcp_planner_data"
_ATTRIBUTES = "dcp_attributes"
_FIELDS = {"state_dict_metadata", "planner_data", "storage_data", "storage_meta", "version"}


def keep(metadata: Metadata, session: Session, job: Job) -> None:
    """Add to the job's notes the save id, and whatever a custom planner has put in `metadata`."""
    data, allow_pickle = metadata.planner_data, session.options["allow_pickle"]
    # The catalog already has the default planner's data, which is the path of each key.
    custom = data is not None and not (isinstance(data, dict) and all(map(_is_path, data.items())))
    added = {name: value for name, value in vars(metadata).items() if name not in _FIELDS}
    if not isinstance(session.format, SupportsStoredObjects):
        for name in ["planner_data"] * custom + [*added]:
            logger.warning("The %s format has no place for the planner's %s.", session.format_name, name)
        return
    notes: dict[str, Any] = {_SAVE_ID: metadata.storage_meta and metadata.storage_meta.save_id}
    if custom:
        notes[_PLANNER_DATA] = _encode("planner_data", data, allow_pickle)
        job.attachments = {"planner_data": data}
    for name, value in added.items():
        try:
            notes.setdefault(_ATTRIBUTES, {})[name] = _encode(name, value, allow_pickle)
        except CheckpointError as error:
            logger.warning("The checkpoint is saved without an attribute that the planner added. %s", error)
    job.notes = notes


def restore(metadata: Metadata, notes: Mapping[str, Any], allow_pickle: bool) -> None:
    """Put back in `metadata` what `keep` has stored."""
    vars(metadata)["version"] = VERSION
    if metadata.storage_meta and notes.get(_SAVE_ID):
        metadata.storage_meta.save_id = notes[_SAVE_ID]
    if _PLANNER_DATA in notes:
        metadata.planner_data = _decode("planner_data", notes[_PLANNER_DATA], allow_pickle)
    for name, text in notes.get(_ATTRIBUTES, {}).items():
        try:
            vars(metadata).setdefault(name, _decode(name, text, allow_pickle))
        except CheckpointError as error:
            logger.warning("The metadata is read without an attribute that the planner added. %s", error)


def _is_path(pair: tuple[object, object]) -> bool:
    key, path = pair
    return isinstance(path, tuple) and dotted(path) == key


def _encode(name: str, value: Any, allow_pickle: bool) -> str:
    return values.encode(value, (f"Metadata.{name}",), allow_pickle=allow_pickle).decode()


def _decode(name: str, text: str, allow_pickle: bool) -> Any:
    return values.decode(text.encode(), (f"Metadata.{name}",), allow_pickle=allow_pickle)
