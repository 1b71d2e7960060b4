"""Flattens one rank's live state into the catalog and the leaves that a save writes."""

from collections.abc import Hashable, Mapping
from functools import cached_property, partial
from typing import Any

from msgspec.structs import replace
from torch import Tensor

from shardkeep.planner.catalog import ALONE, Catalog
from shardkeep.planner.dtypes import converted
from shardkeep.planner.entries import Container, Entry
from shardkeep.planner.keys import INNER, SUBCLASS, Path
from shardkeep.planner.layouts import Layout
from shardkeep.state import module_metadata, objects, subclasses
from shardkeep.state.markers import share_of
from shardkeep.state.optimizer_naming import NamedOptimizer, name_parameters, saved_form
from shardkeep.state.optimizer_tensors import entry_fields
from shardkeep.state.tree import (
    Branch,
    ModuleNode,
    Node,
    OptimizerNode,
    OwnNode,
    StateTree,
    Value,
    container_of,
)
from shardkeep.tensors.memory import DTYPES
from shardkeep.tensors.overflow import warn_of_overflow
from shardkeep.tensors.shards import CompositeTensorError, Leaf, LocalPart, Shard, Sharder


class Capture:
    """One rank's state, flattened for a save.

    Run all of `steps`, the `state_dict` calls that use collectives, before reading `catalog`, `leaves` or
    `cast`: the first such read flattens the state. With `per_rank=False`, `PerRank` wrappers are ignored,
    which suits a single process that writes a format without per-rank state.
    """

    def __init__(
        self,
        state: object,
        group_ranks: Mapping[int, int],
        *,
        allow_pickle: bool,
        dtype: str | None = None,
        per_rank: bool = True,
    ) -> None:
        self._tree = StateTree(state, into_records=not allow_pickle)
        self.steps = self._tree.steps
        self._sharder = Sharder(group_ranks, "save")
        self._members = group_ranks.keys()
        self._allow_pickle = allow_pickle
        self._dtype = dtype
        self._per_rank = per_rank
        self._forms: dict[int, tuple[Branch, NamedOptimizer]] = {}
        self._fields: dict[int, dict[str, Any]] = {}
        """More fields for the entries of the optimizer that is being added, by tensor `id`."""
        for path, node in self._tree.optimizers:
            if any(module.collective for _, module in self._tree.modules):
                named = name_parameters(self._tree, node)
                if named.fsdp1_module:
                    self.steps.append(partial(self._take_form, named, path))
        self._is_flat = False
        self._leaves: dict[Path, Leaf] = {}
        self._containers: list[Container] = []
        self._cast: list[Path] = []
        self._entries: list[Entry] = []
        self._layouts: dict[Layout, int] = {}
        self._tied: dict[Hashable, Path] = {}
        self._marked = False
        self._item: tuple[int, module_metadata.Metadata | None] = 0, None
        """While an item of a module's state dict is added: the length of its path, and its metadata."""

    @cached_property
    def catalog(self) -> Catalog:
        """The entries that this rank reports to the others.

        A `PerRank` subtree appears as one `own` entry.
        """
        self._flatten()
        shared = self._containers
        if self._per_rank and self._tree.markers:
            marked = {path for path, marker in self._tree.markers.items() if not share_of(marker)}
            shared = [c for c in shared if not any(c.path[:n] in marked for n in range(1, len(c.path) + 1))]
        return Catalog(self._entries, shared, [ALONE, *self._layouts])

    @cached_property
    def leaves(self) -> dict[Path, Leaf]:
        """Every entry with its data, including the entries below a `PerRank`."""
        self._flatten()
        return self._leaves

    @property
    def cast(self) -> list[Path]:
        """The paths of the tensors that the `dtype` option converts."""
        self._flatten()
        return self._cast

    def _flatten(self) -> None:
        """Walk the tree once, and record its entries, leaves, containers and layouts."""
        if not self._is_flat:
            self._add(self._tree.root, ())
            self._is_flat = True

    def _take_form(self, named: NamedOptimizer, path: Path) -> None:
        self._forms[id(named.node)] = saved_form(self._tree, named, path, self._members), named

    def _add(self, node: Node, path: Path, buffer: bool = False) -> None:
        if isinstance(node, Tensor):
            self._add_tensor(node, path, buffer)
        elif isinstance(node, Value):
            self._keep(
                Entry(path, kind="value", metadata=self._metadata(path)),
                objects.encode(node.live, path, allow_pickle=self._allow_pickle),
            )
        elif isinstance(node, Branch):
            if path and (container := container_of(node.live, path)):
                self._containers.append(container)
            for part, child in node.children.items():
                self._add(child, (*path, part))
        elif isinstance(node, ModuleNode):
            buffers = node.live.replicated_buffers()
            notes = module_metadata.Notes(node.live.raw, node.live.unwrap, path, self._allow_pickle)
            for part, child in node.children.items():
                self._item = len(path) + 1, notes.of(str(part))
                self._add(child, (*path, part), part in buffers)
            self._item = 0, None
        elif isinstance(node, OptimizerNode):
            if id(node) not in self._forms:
                self._take_form(name_parameters(self._tree, node), path)
            form, named = self._forms[id(node)]
            self._containers.append(Container(path, "optimizer", groups=tuple(named.sizes)))
            self._fields = entry_fields(named)
            self._add(form, path)
            self._fields = {}
        elif isinstance(node, OwnNode) and node.below:
            self._add(node.inner, (*path, *node.below))
        elif isinstance(node, OwnNode) and self._per_rank and not self._marked:
            self._entries.append(Entry(path, kind="own"))
            # Track ties separately inside a `PerRank`: per-rank and shared entries are stored apart, so
            # neither may be an alias of the other.
            shared, self._tied, self._marked = self._tied, {}, True
            self._add(node.inner, path)
            self._tied, self._marked = shared, False
        else:
            self._add(node.inner, path)

    def _add_tensor(self, tensor: Tensor, path: Path, buffer: bool) -> None:
        try:
            local = self._sharder.split(tensor, path)
        except CompositeTensorError:
            self._add_composite(tensor, path)
        else:
            self._add_part(local, path, buffer, self._fields.get(id(tensor)))

    def _add_composite(self, tensor: Tensor, path: Path) -> None:
        record, inner = subclasses.describe(tensor, path)
        self._add(Value(replace(record, **self._fields.get(id(tensor), {})).to_value()), (*path, SUBCLASS))
        for name, part in inner.items():
            at = (*path, INNER, name)
            self._add_part(self._sharder.split_inner(part, at, tensor), at, False, None)

    def _add_part(
        self, local: LocalPart | None, path: Path, buffer: bool, fields: dict[str, Any] | None
    ) -> None:
        if local is None:
            return
        layout = 0 if local.layout is None else self._layouts.setdefault(local.layout, len(self._layouts) + 1)
        tied_to = path if local.memory is None else self._tied.setdefault(local.memory, path)
        alias = None if tied_to is path else tied_to
        dtype = converted(tied_to, local.dtype, local.shape, self._dtype)
        if dtype != local.dtype:
            self._cast.append(path)
            for shard in local.shards:
                warn_of_overflow(shard.tensor, DTYPES[dtype], path)
        entry = Entry(
            path,
            dtype,
            local.shape,
            "tensor",
            local.device,
            alias,
            buffer,
            layout,
            metadata=self._metadata(path),
        )
        self._keep(replace(entry, **fields) if fields else entry, local.shards)

    def _metadata(self, path: Path) -> module_metadata.Metadata | None:
        length, metadata = self._item
        return metadata and module_metadata.shifted(metadata, path[length:])

    def _keep(self, entry: Entry, data: tuple[Shard, ...] | bytes) -> None:
        self._leaves[entry.path] = Leaf(entry, data)
        if not self._marked:
            self._entries.append(entry)

    def own_catalog(self, leaves: list[Leaf]) -> Catalog:
        """Return a catalog of just these leaves. An entry tied to a leaf outside them loses its alias."""
        paths = {leaf.entry.path for leaf in leaves}
        inner = {path[:n] for path in paths for n in range(1, len(path))}
        entries = [
            replace(leaf.entry, layout=0, alias=leaf.entry.alias if leaf.entry.alias in paths else None)
            for leaf in leaves
        ]
        return Catalog(entries, [container for container in self._containers if container.path in inner])
