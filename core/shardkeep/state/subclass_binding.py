"""Plans the load of a composite tensor (see `subclasses`), into a live tensor or into a new one."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shardkeep.errors import CorruptCheckpointError
from shardkeep.planner.boxes import Box, Shape, whole
from shardkeep.planner.entries import Entry
from shardkeep.planner.keys import INNER, SUBCLASS, Path, dotted
from shardkeep.planner.layouts import local_boxes
from shardkeep.state.objects import CannotRebuild
from shardkeep.state.saved import Saved, SavedLeaf
from shardkeep.state.subclass_resharding import reshard
from shardkeep.state.subclasses import Form, Record, cuts_of, put_together, same_form, take_apart
from shardkeep.tensors import torch_private
from shardkeep.tensors.memory import DTYPES, copy
from shardkeep.tensors.shards import is_composite, local_of, sharding_of


@dataclass
class SavedComposite:
    """The composite tensor that was saved at `found`, and the ways to load it for the state's `path`."""

    saved: Saved
    found: Path
    path: Path
    fill: Callable[[Tensor, Path, SavedLeaf, Tensor], None]
    """Requests a read into an inner tensor. The last argument is the outer tensor, for the sharding."""
    later: Callable[[Callable[[], object]], None]
    """Requests a call after the reads."""

    def __post_init__(self) -> None:
        for _, leaf in self.saved.under(self.found):
            leaf.used = True
        self.record = Record.from_value(
            self.saved.value(self.saved.leaves[*self.found, SUBCLASS]), self.found
        )
        below = self.saved.under((*self.found, INNER))
        self._leaves = {dotted(at[len(self.found) + 1 :]): leaf for at, leaf in below}
        counts = tuple(count for count, _, _ in self.record.cuts)
        stacked = all(
            leaf.entry.kind == "tensor" and leaf.entry.shape[: len(counts)] == counts for _, leaf in below
        )
        self._is_complete = bool(self.record.boxes) or (
            bool(below) and stacked and sorted(self._leaves) == sorted(_names(self.record.form))
        )
        # On another world size, per-rank parts are absent, and `Saved` has recorded that as a mismatch.
        if not self._is_complete and not any(at[: len(self.found)] == self.found for at in self.saved.kept):
            raise CorruptCheckpointError(
                f"The inner tensors of {dotted(self.found)} do not fit its description."
            )

    def entry(self) -> Entry:
        """Return the entry that a plain tensor in its place would have had."""
        record, device = self.record, next((leaf.entry.device for leaf in self._leaves.values()), "cpu")
        fields = {"device": device, "placements": record.placements, "converted": record.converted}
        return Entry(self.found, record.dtype, record.shape, **fields)  # type: ignore[arg-type]

    def load_into(self, live: Tensor) -> None:
        """Fill the inner tensors of `live` if it has the saved form. Otherwise its own `copy_` converts."""
        if self.record.shape != live.shape:
            shapes = f"has shape {tuple(live.shape)}, but was saved with shape {self.record.shape}"
            self.saved.problems.append(f"{dotted(self.path)} {shapes}")
        elif (built := self._shard(live, local_of(live), in_place=True)) is not None:
            self.later(partial(convert_into, live, built))

    def build(self, like: Tensor, live: Any) -> Tensor:
        """Return a new composite tensor with the sharding and device of `like`. `live` may give its class."""
        built = self._shard(like, local_of(live) if isinstance(live, Tensor) else None, in_place=False)
        return like if built is None else built

    def _shard(self, like: Tensor, live: Tensor | None, *, in_place: bool) -> Tensor | None:
        """Request the data of this rank's shard. Return the new tensor that gets it, unless `live` does."""
        if not self._is_complete or sharding_of(like)[2] is None:
            return None
        if self.record.boxes:
            return self._listed_shard(like, live, in_place=in_place)
        live = live if live is not None and is_composite(live) else None
        form, resharded = self.record.form, None
        try:
            if self.record.cuts != cuts_of(like):
                model = live if live is not None and live.shape == local_of(like).shape else None
                form, resharded = reshard(self.record, self._box_of(like), self._read_shard, model)
            skipped = len(self.record.cuts)
            wanted = {n: (at.entry.shape[skipped:], DTYPES[at.entry.dtype]) for n, at in self._leaves.items()}
            if resharded:
                wanted = {name: (tuple(tensor.shape), tensor.dtype) for name, tensor in resharded.items()}
            built = None
            if not (in_place and live is not None and _fits(live, form, wanted)):
                empty = {
                    n: torch.empty(s, dtype=dtype, device=like.device) for n, (s, dtype) in wanted.items()
                }
                built = distributed_like(put_together(form, empty, live), like)
        except CannotRebuild as problem:
            self.saved.problems.append(f"{dotted(self.path)} {problem}")
            return None
        for name, tensor in take_apart(local_of(like if built is None else built), self.path)[1].items():
            if resharded:
                self.later(partial(copy, tensor, resharded[name]))
            else:
                self.fill(tensor, (*self.path, INNER, name), self._leaves[name], like)
        return built

    def _listed_shard(self, like: Tensor, live: Tensor | None, *, in_place: bool) -> Tensor | None:
        """Like `_shard`, for shards that were saved one by one. They cannot be resharded."""
        mesh_shape, cuts, coordinate = sharding_of(like)
        _, boxes = local_boxes(self.record.shape, mesh_shape, cuts, coordinate or ())
        if not boxes:
            return None
        box = boxes[0][0]
        if len(boxes) > 1 or (box.offsets, box.sizes) not in self.record.boxes:
            self.saved.problems.append(
                f"{dotted(self.path)} is a tensor subclass whose saved shards are uneven, so it cannot be "
                "resharded. Load it with the sharding that it was saved with"
            )
            return None
        found, local = (
            (*self.found, INNER, str(self.record.boxes.index((box.offsets, box.sizes)))),
            local_of(like),
        )
        if (*found, SUBCLASS) in self.saved.leaves:
            built = replace(self, found=found)._shard(local, live, in_place=in_place)
        elif leaf := self.saved.leaves.get(found):
            built = plain_like(local, DTYPES[self.record.dtype])
            self.fill(built, self.path, leaf, built)
        else:
            raise CorruptCheckpointError(f"The shard {dotted(found)} is missing.")
        return None if built is None else distributed_like(built, like)

    def _box_of(self, like: Tensor) -> Box:
        mesh_shape, cuts, coordinate = sharding_of(like)
        shape, boxes = local_boxes(self.record.shape, mesh_shape, cuts, coordinate or ())
        if len(boxes) > 1 or (self.record.cuts and self.saved.is_per_rank(self.found)):
            raise CannotRebuild(
                "is a tensor subclass whose shards are uneven or strided, so it cannot be resharded"
            )
        return boxes[0][0] if boxes else whole(shape)

    def _read_shard(self, index: Shape) -> dict[str, Tensor]:
        inner = {}
        for name, leaf in self._leaves.items():
            shape = leaf.entry.shape[len(index) :]
            box = Box(index + (0,) * len(shape), (1,) * len(index) + shape)
            inner[name] = self.saved.read_box(leaf, box).view(shape)
        return inner


def _names(form: Form) -> list[str]:
    return [
        full
        for name, below in form.inner
        for full in ([name] if below is None else [f"{name}.{inner}" for inner in _names(below)])
    ]


def _fits(live: Tensor, form: Form, wanted: dict[str, tuple[Shape, torch.dtype]]) -> bool:
    live_form, inner = take_apart(live, ())
    return {name: (t.shape, t.dtype) for name, t in inner.items()} == wanted and same_form(live_form, form)


def distributed_like(local: Tensor, like: Any) -> Tensor:
    """Return `local` as this rank's shard of a DTensor like `like`, or unchanged if `like` is no DTensor."""
    if not torch_private.is_dtensor(like):
        return local
    with torch.no_grad():
        built: Tensor = type(like).from_local(
            local, like.device_mesh, like.placements, run_check=False, shape=like.shape, stride=like.stride()
        )
    # `from_local` moves an offloaded shard to the device of the mesh.
    return built if built.device == like.device else built.to(like.device)


def plain_like(composite: Tensor, dtype: torch.dtype) -> Tensor:
    """Allocate an ordinary tensor or DTensor with the shape, sharding and device of a composite one."""
    return distributed_like(
        torch.empty(local_of(composite).shape, dtype=dtype, device=composite.device), composite
    )


def convert_into(live: Tensor, loaded: Tensor) -> None:
    """Copy between two forms of a tensor with the subclass's own `copy_`, as `load_state_dict` does."""
    with torch.no_grad():
        local_of(live).copy_(local_of(loaded))
