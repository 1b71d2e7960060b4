"""Flattens one rank's live state into the catalog and the leaves that a save writes."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from functools import cached_property, partial
from typing import Any

from msgspec.structs import replace
from torch import Tensor

from shardkeep.planner.casting import casts
from shardkeep.planner.catalog import ALONE, Catalog
from shardkeep.planner.entries import Container, Entry
from shardkeep.planner.keys import INNER, SUBCLASS, Path
from shardkeep.planner.layouts import Layout
from shardkeep.state import module_metadata, objects, subclasses
from shardkeep.state.forms import forms_of
from shardkeep.state.markers import share_of
from shardkeep.state.modules import LiveModule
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
from shardkeep.tensors import torch_private
from shardkeep.tensors.memory import DTYPES
from shardkeep.tensors.overflow import warn_of_overflow
from shardkeep.tensors.shards import CompositeTensorError, Leaf, LocalPart, Shard, Sharder


class Capture:
    """One rank's state, flattened for a save.

    Run all of `steps`, the `state_dict` calls that use collectives, before reading `catalog`, `leaves` or
    `cast`: the first such read flattens the state. With `per_rank=False`, `PerRank` wrappers are ignored,
    which suits a single process that writes a format without per-rank state. `ready` waits for the work
    that is queued for the tensors, and is called before any of their elements is read.

    With `options`, tensors are converted as `dtype` and `keep_dtype` say. `declared` gives, for each key of a
    module, the dtypes that its tensor must not be converted to.
    """

    def __init__(
        self,
        state: object,
        group_ranks: Mapping[int, int],
        ready: Callable[[Iterable[Tensor]], None],
        *,
        allow_pickle: bool,
        options: Mapping[str, Any] | None = None,
        declared: Callable[[LiveModule], Mapping[str, tuple[str, ...]]] = lambda _: {},
        per_rank: bool = True,
    ) -> None:
        self.tree = StateTree(state, into_records=not allow_pickle)
        self.steps = self.tree.steps
        self._ready = ready
        self._sharder = Sharder(group_ranks, "save")
        self._members = group_ranks.keys()
        self._allow_pickle = allow_pickle
        self._options = options
        self._declared = declared
        self.modules = self.tree.modules
        self._per_rank = per_rank
        self._forms: dict[int, tuple[Branch, NamedOptimizer]] = {}
        self._fields: dict[int, dict[str, Any]] = {}
        """More fields for the entries of the optimizer that is being added, by tensor `id`."""
        for path, node in self.tree.optimizers:
            if any(module.collective for _, module in self.tree.modules):
                named = name_parameters(self.tree, node)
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
        self._records_forms = True
        self._creatable: dict[Path, Tensor] = {}
        """The tensors that a load may have to create: all but a module's parameters and buffers."""
        self._keep_float32: tuple[str, ...] = ()
        self._item: tuple[int, module_metadata.Metadata | None] = 0, None
        """While an item of a module's state dict is added: the length of its path, and its metadata."""

    @cached_property
    def catalog(self) -> Catalog:
        """The entries that this rank reports to the others.

        A `PerRank` subtree appears as one `own` entry.
        """
        self._flatten()
        shared = self._containers
        if self._per_rank and self.tree.markers:
            marked = {path for path, marker in self.tree.markers.items() if not share_of(marker)}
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
            assert not self.steps, "the tree is incomplete"
            self._add(self.tree.root, ())
            self._is_flat = True
            on_devices = (leaf.data for leaf in self._leaves.values() if leaf.entry.device != "cpu")
            self._ready(shard.tensor for data in on_devices if not isinstance(data, bytes) for shard in data)
            self._amend({path: {"form": form} for path, form in forms_of(self._creatable).items()})
            if self._options and self._options["dtype"]:
                self._convert(casts([leaf.entry for leaf in self._leaves.values()], self._options))

    def _convert(self, dtypes: Mapping[Path, str]) -> None:
        self._cast = list(dtypes)
        for path, dtype in dtypes.items():
            data = self._leaves[path].data
            for shard in () if isinstance(data, bytes) else data:
                warn_of_overflow(shard.tensor, DTYPES[dtype], path)
        self._amend({path: {"dtype": dtype} for path, dtype in dtypes.items()})

    def _amend(self, fields: Mapping[Path, Mapping[str, Any]]) -> None:
        for path, values in fields.items():
            self._leaves[path].entry = replace(self._leaves[path].entry, **values)
        if fields:
            amended = (e.kind == "tensor" and e.path in fields for e in self._entries)
            pairs = zip(self._entries, amended, strict=True)
            self._entries = [self._leaves[entry.path].entry if is_new else entry for entry, is_new in pairs]

    def _take_form(self, named: NamedOptimizer, path: Path) -> None:
        self._forms[id(named.node)] = saved_form(self.tree, named, path, self._members), named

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
            declared = self._declared(node.live)
            for part, child in node.children.items():
                self._item = len(path) + 1, notes.of(str(part))
                self._keep_float32 = declared.get(str(part), ())
                self._records_forms = str(part).endswith(torch_private.EXTRA_STATE)
                self._add(child, (*path, part), part in buffers)
            self._item, self._keep_float32, self._records_forms = (0, None), (), True
        elif isinstance(node, OptimizerNode):
            if id(node) not in self._forms:
                self._take_form(name_parameters(self.tree, node), path)
            form, named = self._forms[id(node)]
            self._containers.append(Container(path, "optimizer", groups=tuple(named.sizes)))
            self._fields = entry_fields(named)
            # FSDP1 shares one step count among parameters only in the state dict that it makes.
            self._records_forms = not named.fsdp1_module
            self._add(form, path)
            self._fields, self._records_forms = {}, True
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
            if local and self._records_forms:
                self._creatable[path] = tensor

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
        entry = Entry(
            path,
            local.dtype,
            local.shape,
            "tensor",
            local.device,
            alias,
            buffer,
            layout,
            metadata=self._metadata(path),
            keep_float32=self._keep_float32 if local.dtype == "float32" else (),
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
