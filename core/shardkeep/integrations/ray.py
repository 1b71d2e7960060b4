"""Saves a Ray Train worker's state straight into the run's storage, and reports it to Ray."""

import re
from collections.abc import Mapping
from typing import Any

import shardkeep as sk
from shardkeep.integrations.one_host import options_for

__all__ = ["report", "restore"]

_STEP = re.compile(r".*/step-(\d+)/?")
_SCHEMES = {"local": "file", "gcs": "gs"}
"""The pyarrow file systems whose names differ from their URI schemes."""


def report(
    step: int,
    state: Mapping[str, Any],
    metrics: Mapping[str, Any] | None = None,
    *,
    background: bool = True,
    timeout: float = 600,
    options: Mapping[str, Any] | None = None,
) -> None:
    """On every worker, in place of `ray.train.report`: save a step, and report it once it has committed."""
    import ray.train

    storage = ray.train.get_context().get_storage()
    name = f"step-{step}"
    checkpoint = ray.train.Checkpoint(
        storage.build_checkpoint_path_from_name(name), storage.storage_filesystem
    )
    if (latest := ray.train.get_checkpoint()) and (newest := _step_of(latest)) is not None and step <= newest:
        raise sk.CheckpointExistsError(
            f"Cannot report step {step}: Ray already has {latest.path}. Count on from the step that restore "
            "returns, or give the run another name."
        )
    # Workers that died before they could report this step may have committed it, so it is overwritten.
    keywords: dict[str, Any] = {"overwrite": True, "timeout": timeout, "options": options}
    pending = sk.async_save(_uri_of(checkpoint), state, **keywords) if background else None
    if pending is None:
        sk.save(_uri_of(checkpoint), state, **keywords)
    is_first = ray.train.get_context().get_world_rank() == 0

    def await_commit(*_: Any) -> Any:
        if pending:
            pending.result()
        if is_first and not checkpoint.filesystem.get_file_info(checkpoint.path).type:
            raise sk.BackendError(
                f"{_uri_of(checkpoint)} is saved, but Ray's file system does not find it. Pass the "
                'endpoint and the credentials of the run\'s storage in options["storage_options"].'
            )
        return checkpoint

    modes = ray.train.CheckpointUploadMode
    ray.train.report(
        dict(metrics or {}),
        checkpoint,
        checkpoint_dir_name=name,
        checkpoint_upload_mode=modes.ASYNC if background else modes.SYNC,
        checkpoint_upload_fn=await_commit,
        delete_local_checkpoint_after_upload=False,
    )


def restore(
    state: Mapping[str, Any], *, timeout: float = 600, options: Mapping[str, Any] | None = None
) -> int | None:
    """On every worker: load the run's latest checkpoint, if it has one, and return its step."""
    import ray.train

    checkpoint = ray.train.get_checkpoint()
    if checkpoint is None:
        return None
    if (step := _step_of(checkpoint)) is None:
        raise sk.CheckpointError(
            f"The run's latest checkpoint, {checkpoint.path}, does not come from Shardkeep's report. Load it "
            "as before, from ray.train.get_checkpoint(). Later restarts can use restore."
        )
    uri = _uri_of(checkpoint)
    sk.load(uri, state, timeout=timeout, options=options_for(uri, options))
    return step


def _step_of(checkpoint: Any) -> int | None:
    return int(found[1]) if (found := _STEP.fullmatch(checkpoint.path)) else None


def _uri_of(checkpoint: Any) -> str:
    filesystem = checkpoint.filesystem
    wrapped = getattr(getattr(filesystem, "handler", None), "fs", None)
    if wrapped is not None:
        return str(wrapped.unstrip_protocol(checkpoint.path))
    return f"{_SCHEMES.get(filesystem.type_name, filesystem.type_name)}://{checkpoint.path}"
