"""The public functions. Each imports what it needs when it is called, so `import shardkeep` is quick."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from shardkeep.checkpointer.naming import with_steps
from shardkeep.coordinator.group import alone, coordinator_of

if TYPE_CHECKING:
    import torch
    from torch import nn
    from torch.distributed import ProcessGroup

    from shardkeep.planner.transforms import Transforms
    from shardkeep.registry.uri import UriLike
    from shardkeep.reports import CheckpointInfo, LoadReport, SaveFuture, SaveReport
    from shardkeep.state.markers import Trainable


def save(
    uri: UriLike,
    state: Mapping[Any, Any] | nn.Module | Trainable,
    *,
    group: ProcessGroup | None = None,
    overwrite: bool = False,
    collective: bool = True,
    transforms: Transforms = (),
    base: UriLike | None = None,
    timeout: float = 600,
    options: Mapping[str, Any] | None = None,
) -> SaveReport:
    """Save `state` at `uri`, atomically and durably. Every rank of `group` calls this.

    `state` is one module, or a dict of modules, optimizers, tensors, Python values and other objects
    with `state_dict`. It is not changed. With `collective=False` no rank waits for another, and the
    checkpoint appears when the last has finished. `timeout` is seconds without progress. A Hugging Face
    export undoes `transforms`, so that a `load` with the same ones restores `state`. With `base`, an earlier
    checkpoint, unchanged tensors are linked or copied from there within the store, and not written.

    Raises `CheckpointExistsError` unless `overwrite` is set, `BackendError` when the storage fails,
    `CoordinationError` when ranks are missing or disagree, and `CheckpointError` for state that can't
    be saved. An error on one rank is raised on all, and leaves an earlier checkpoint as it was.
    """
    from shardkeep.background.saver import default_saver
    from shardkeep.operations.save import save

    # Background saves finish first, so that an earlier one cannot commit later and replace this save.
    default_saver().drain()
    return save(
        uri,
        state,
        group=group,
        overwrite=overwrite,
        collective=collective,
        transforms=transforms,
        base=base,
        timeout=timeout,
        options=options,
    )


def async_save(
    uri: UriLike,
    state: Mapping[Any, Any] | nn.Module | Trainable,
    *,
    group: ProcessGroup | None = None,
    overwrite: bool = False,
    collective: bool = True,
    transforms: Transforms = (),
    base: UriLike | None = None,
    timeout: float = 600,
    options: Mapping[str, Any] | None = None,
) -> SaveFuture:
    """`save` in the background. It returns once it has a snapshot, and the state is then free to change.

    With `options={"staging": "overlapped"}`, parameters and optimizer state are copied after it has returned.
    The next optimizer step waits for that, and any other change must wait for the future's `staged`.

    Saves commit in the order of the calls, and a normal exit waits for them. While `max_in_flight` saves
    (an option, 1 by default) are unfinished, this waits for one of them. The future cannot be cancelled.

    Bad arguments and state that can't be saved raise here. The future raises the rest of what `save`
    would. If nobody asks the future, the next call raises that error instead of saving, on every rank.
    """
    from shardkeep.background.saver import Destination, default_saver

    destination = Destination(uri, options, overwrite, transforms=transforms, base=base)
    return default_saver().submit(state, [destination], group, timeout, collective=collective)[0]


def load(
    uri: UriLike,
    state: Mapping[Any, Any] | nn.Module | Trainable,
    *,
    group: ProcessGroup | None = None,
    collective: bool = True,
    reader: int | None = None,
    rename: Mapping[str, str] | Callable[[str], str | None] | None = None,
    transforms: Transforms = (),
    allow_missing: Iterable[str] = (),
    allow_unexpected: Iterable[str] = (),
    timeout: float = 600,
    options: Mapping[str, Any] | None = None,
) -> LoadReport:
    """Load the checkpoint at `uri` into `state`, in place and in any sharding. Every rank calls this.

    With `reader`, only that rank of the group touches the storage, and only its URI counts. `rename`
    maps the checkpoint's keys to the state's, and `transforms` then rearrange its tensors.
    `allow_missing` and `allow_unexpected` are globs of keys.

    Raises `CheckpointNotFoundError`, or `StateMismatchError` listing all that does not fit, before
    anything is changed. After a `CorruptCheckpointError`, `BackendError` or `CoordinationError` during
    the reads the state is undefined, and the message says so.
    """
    from shardkeep.operations.load import load

    call = partial(
        load,
        state=state,
        group=group,
        collective=collective,
        reader=reader,
        rename=rename,
        transforms=_listed(transforms),
        allow_missing=_listed(allow_missing),
        allow_unexpected=_listed(allow_unexpected),
        timeout=timeout,
        options=options,
    )
    coordinator = partial(coordinator_of, group) if collective else alone
    return with_steps(call, [(uri, options)], coordinator, reader=reader, timeout=timeout)


def transfer(
    state: Mapping[Any, Any] | nn.Module | Trainable,
    *,
    senders: Iterable[int],
    receivers: Iterable[int],
    group: ProcessGroup | None = None,
    rename: Mapping[str, str] | Callable[[str], str | None] | None = None,
    allow_missing: Iterable[str] = (),
    allow_unexpected: Iterable[str] = (),
    transforms: Transforms = (),
    timeout: float = 600,
    options: Mapping[str, Any] | None = None,
) -> LoadReport:
    """Send the `state` of `senders` straight into that of `receivers`, in any sharding. Only they call this.

    A receiver is filled in place, as by `load`, and keeps its own `PerRank` and `RNG` state. `rename`,
    `transforms` and the `allow_` keywords count only on receivers. The senders are not changed.

    Raises `StateMismatchError` before anything is changed, and `CoordinationError` when ranks are missing. An
    error is raised on both sides, and says so if it leaves the receivers' state undefined.
    """
    from shardkeep.operations.restoration import MatchOptions
    from shardkeep.operations.transfer import transfer

    match_options = MatchOptions(rename, allow_missing, allow_unexpected, transforms=transforms)
    return transfer(state, senders, receivers, group, match_options, timeout, options)


def recover(
    state: Mapping[Any, Any] | nn.Module | Trainable,
    *,
    source: int,
    target: int,
    group: ProcessGroup | None = None,
    rename: Mapping[str, str] | Callable[[str], str | None] | None = None,
    allow_missing: Iterable[str] = (),
    allow_unexpected: Iterable[str] = (),
    timeout: float = 600,
    options: Mapping[str, Any] | None = None,
) -> LoadReport:
    """Send the `state` of rank `source` straight into that of rank `target`. Only these two call this.

    The target is filled in place, as by `load`, and keeps its own `PerRank` and `RNG` state. The source is
    not changed, and must hold every shard that the target holds, as a data-parallel replica does.

    Raises `StateMismatchError` before anything is changed, and `CoordinationError` when the other rank is
    missing. An error is raised on both ranks, and says so if it leaves the target's state undefined.
    """
    from shardkeep.operations.restoration import MatchOptions
    from shardkeep.operations.transfer import recover

    match_options = MatchOptions(rename, allow_missing, allow_unexpected)
    return recover(state, source, target, group, match_options, timeout, options)


def read(
    uri: UriLike, keys: str | Iterable[str] | None = None, *, options: Mapping[str, Any] | None = None
) -> dict[Any, Any]:
    """The saved state, nested as it was saved, with whole CPU tensors. Local: no model and no group.

    `keys` are globs that pick what to read; one that matches nothing raises `StateMismatchError`.
    Per-rank state comes as a dict from rank to value.
    """
    from shardkeep.operations.read import read

    return with_steps(partial(read, keys=_listed(keys), options=options), [(uri, options)])


def inspect(uri: UriLike, *, options: Mapping[str, Any] | None = None) -> CheckpointInfo:
    """Return the keys, shapes and dtypes of a checkpoint, from its index alone. No other rank takes part."""
    from shardkeep.operations.inspect import inspect

    return with_steps(partial(inspect, options=options), [(uri, options)])


def verify(uri: UriLike, *, options: Mapping[str, Any] | None = None) -> None:
    """Read the whole checkpoint in this process. Raise `CorruptCheckpointError`, naming all damage."""
    from shardkeep.operations.verify import verify

    with_steps(partial(verify, options=options), [(uri, options)])


def convert(
    src: UriLike | Sequence[UriLike],
    dst: UriLike,
    *,
    keys: str | Iterable[str] | None = None,
    subtree: str | None = None,
    dtype: torch.dtype | str | None = None,
    transforms: Transforms = (),
    model: nn.Module | UriLike | None = None,
    overwrite: bool = False,
    group: ProcessGroup | None = None,
    timeout: float = 600,
    src_options: Mapping[str, Any] | None = None,
    dst_options: Mapping[str, Any] | None = None,
) -> SaveReport:
    """Copy a checkpoint to another format or store, within the memory budget.

    `keys` are globs of the source's keys. `subtree` keeps what is below one key, and drops that prefix.
    `dtype` converts floating-point tensors, and `transforms` then rearrange tensors. With `model`, a module
    or a folder with its config.json, a Hugging Face folder is read or written as it would be for that model.
    If `src` is a list, its checkpoints are averaged.

    Local, unless `group` is given: then its ranks all call this, and share the work. Raises as `load` does
    for the source, and as `save` does for the destination.
    """
    from shardkeep.operations.convert import convert

    call = partial(
        convert,
        dst=dst,
        keys=_listed(keys),
        subtree=subtree,
        dtype=dtype,
        transforms=_listed(transforms),
        model=model,
        overwrite=overwrite,
        group=group,
        timeout=timeout,
        src_options=src_options,
        dst_options=dst_options,
    )
    uris: Sequence[Any] = src if isinstance(src, list | tuple) else [src]
    coordinator = alone if group is None else partial(coordinator_of, group)
    named = [(uri, src_options) for uri in uris]
    return with_steps(lambda *sources: call(sources), named, coordinator, timeout=timeout)


def delete(uri: UriLike, *, options: Mapping[str, Any] | None = None) -> bool:
    """Delete the checkpoint at `uri`, and any unfinished save there. Return whether there was a checkpoint.

    Only objects that Shardkeep wrote are deleted. Call this in one process, while nothing saves to `uri`.
    """
    from shardkeep.checkpointer.naming import refuse_step_name
    from shardkeep.operations.delete import delete

    if not (deleted := delete(uri, options)):
        refuse_step_name(uri, options)
    return deleted


def wait() -> None:
    """Wait until every `async_save` of this process has ended. Raises any error not yet collected."""
    from shardkeep.background.saver import default_saver

    default_saver().drain()
    default_saver().raise_uncollected()


def _listed(given: Any) -> Any:
    """Return an iterator as a list, because a call that names a step is made twice."""
    return list(given) if isinstance(given, Iterator) else given
