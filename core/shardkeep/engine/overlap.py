"""Overlapped staging: the part of a snapshot that is copied after the call has returned.

A change during the copy would mix two steps, so it fails the save. Two things reveal one: a tensor's version
counter, and a sample of its elements. The sample is for writes that bypass the counter, as through `.data`.
"""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass

import torch
from torch import Tensor

from shardkeep.coordinator.operation import POLL, Operation
from shardkeep.engine.step_hook import delay_steps_until
from shardkeep.errors import CheckpointError, bullets
from shardkeep.planner.keys import Path, dotted
from shardkeep.tensors.devices import device_of
from shardkeep.tensors.shards import is_plain
from shardkeep.tensors.torch_private import storage_identity, version_of

SAMPLES = 8


@dataclass(slots=True)
class _Deferred:
    path: Path
    target: Tensor
    source: Tensor
    owner: Tensor
    """The parameter or state that `source` is a part of. A DTensor has a counter apart from its shard's."""

    def versions(self) -> tuple[int, int]:
        return version_of(self.source), version_of(self.owner)


class Overlap:
    """The copies of one snapshot that can wait. With no `stepped` tensors, there are none.

    `eager` holds the paths that have changed too soon in earlier saves. `finish` adds to it.
    """

    def __init__(self, stepped: Mapping[int, Tensor], eager: set[Path]) -> None:
        self.staged: Future[None] = Future()
        self.staged.set_running_or_notify_cancel()
        self._stepped = stepped
        self._eager = eager
        self._deferred: list[_Deferred] = []
        self._error: str | None = None

    def defer(self, path: Path, target: Tensor, source: Tensor) -> bool:
        """Take on this copy, if its source stays as it is until the next step."""
        if not self._stepped or not is_plain(source) or source.is_inference() or path in self._eager:
            return False
        if (owner := self._stepped.get(storage_identity(source))) is not None:
            # Detached, the source keeps its memory even if the program assigns to the parameter's `data`.
            self._deferred.append(_Deferred(path, target, source.detach(), owner))
        return owner is not None

    def begin(self) -> None:
        """Call this before the program goes on. It must be followed by `finish` or `end`."""
        self._stepped = {}
        if not self._deferred:
            self.staged.set_result(None)
            return
        self._error = "its snapshot was not completed."
        self._versions = [each.versions() for each in self._deferred]
        self._views: dict[tuple[torch.device, torch.dtype], dict[int, Tensor]] = {}
        for number, each in enumerate(self._deferred):
            self._views.setdefault((each.source.device, each.source.dtype), {})[number] = _sample(each.source)
        self._samples = self._take_samples()
        delay_steps_until(self.staged)

    def finish(
        self, operation: Operation, copy: Callable[[Sequence[tuple[Tensor, Tensor]], Operation], None]
    ) -> None:
        """Make the copies. They go on if `operation` fails, since another save may share the snapshot."""
        try:
            if self._deferred:
                copying = operation.aside()
                copying.timeout = operation.timeout
                copy([(each.target, each.source) for each in self._deferred], copying)
                self._error = self._explain_changes()
        finally:
            self.end()

    def end(self) -> None:
        if not self.staged.done():
            self._deferred, self._views = [], {}
            self.staged.set_result(None)

    def require_whole(self, operation: Operation) -> None:
        """Wait for `finish`, and raise unless the snapshot is that of the moment of the call."""
        while wait([self.staged], POLL).not_done:
            operation.tick()
            operation.check()
        if self._error:
            raise CheckpointError(f"Could not {operation.action}: {self._error}")

    def _take_samples(self) -> list[Tensor]:
        samples = []
        for (device, _), views in self._views.items():
            with device_of(device).side_stream():
                samples.append(torch.cat([*views.values()]).cpu().view(torch.uint8).view(len(views), -1))
        return samples

    def _explain_changes(self) -> str | None:
        changed = {n for n, each in enumerate(self._deferred) if each.versions() != self._versions[n]}
        for views, then, now in zip(self._views.values(), self._samples, self._take_samples(), strict=True):
            differs = (then != now).any(dim=1).tolist()
            changed.update(number for number, flag in zip(views, differs, strict=True) if flag)
        paths = dict.fromkeys(self._deferred[number].path for number in sorted(changed))
        if not paths:
            return None
        self._eager.update(paths)
        return (
            "tensors changed while they were being copied, so the checkpoint would mix two steps. With "
            'staging="overlapped", wait for `staged` before anything but an optimizer\'s step changes them. '
            f"Later saves copy these during the call:{bullets([*map(dotted, paths)])}"
        )


def _sample(tensor: Tensor) -> Tensor:
    """Return a view of evenly spaced elements."""
    count, stride = (tensor.numel(), 1) if tensor.is_contiguous() else (len(tensor), tensor.stride(0))
    step = max(count - 1, 0) // (SAMPLES - 1) * stride
    view = tensor.as_strided((SAMPLES,), (step,))
    # `cat` has no kernel for some dtypes of one byte.
    return view.view(torch.uint8) if tensor.element_size() == 1 else view
