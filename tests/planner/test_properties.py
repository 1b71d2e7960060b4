"""Seeded properties of the geometry, of resharding, and of the value codec."""

import collections
import itertools
import math
import pathlib
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard
from xxhash import xxh3_64_intdigest

import shardkeep as sk
from shardkeep.backend import RawChunk
from shardkeep.coordinator.operation import Operation
from shardkeep.engine.reading import Fill, Loader
from shardkeep.operations.session import Session
from shardkeep.planner.boxes import Box, any_overlap, whole
from shardkeep.planner.catalog import Catalog
from shardkeep.planner.entries import Entry
from shardkeep.planner.keys import unique_keys
from shardkeep.planner.layouts import Cut, Mesh
from shardkeep.registry.target import resolve
from shardkeep.state import values
from shardkeep.tensors.shards import _cuts

shapes = st.lists(st.integers(1, 9), max_size=3).map(tuple)


@st.composite
def box_in(draw, shape):
    offsets = tuple(draw(st.integers(0, size - 1)) for size in shape)
    return Box(offsets, tuple(draw(st.integers(1, n - at)) for at, n in zip(offsets, shape, strict=True)))


@st.composite
def mesh_for(draw, shape):
    sizes = tuple(draw(st.lists(st.integers(1, 3), min_size=1, max_size=3)))
    sharded = draw(st.lists(st.integers(0, len(sizes) - 1), unique=True)) if shape else []
    cuts = tuple(Cut(dim, draw(st.integers(0, len(shape) - 1)), draw(st.integers(1, 3))) for dim in sharded)
    return Mesh(sizes, ((0, math.prod(sizes)),), cuts)


def numbered(shape):
    return np.arange(math.prod(shape)).reshape(shape)


def elements(box, shape):
    return numbered(shape)[box.within(whole(shape))].reshape(-1).tolist()


@given(shapes, st.data())
def test_boxes_agree_with_their_elements(shape, data):
    one, other = data.draw(box_in(shape)), data.draw(box_in(shape))
    common = sorted(set(elements(one, shape)) & set(elements(other, shape)))
    assert (elements(shared, shape) if (shared := one.intersect(other)) else []) == common
    assert any_overlap([one, other]) == bool(common)
    assert one.span(whole(shape)) == (elements(one, shape)[0], elements(one, shape)[-1] + 1)


@given(shapes, st.data())
def test_slabs_and_runs_keep_row_major_order(shape, data):
    box = data.draw(box_in(shape))
    limit, start = data.draw(st.integers(1, 40)), data.draw(st.integers(0, box.numel))
    stop = data.draw(st.integers(start, box.numel))
    assert all(slab.numel <= limit for slab in box.slabs(limit))
    assert [n for slab in box.slabs(limit) for n in elements(slab, shape)] == elements(box, shape)
    assert [n for part in box.run(start, stop) for n in elements(part, shape)] == elements(box, shape)[
        start:stop
    ]


@given(shapes, st.data())
def test_each_element_has_one_writer_that_holds_it(shape, data):
    mesh = data.draw(mesh_for(shape))
    entry = Entry(
        ("w",), "int64", shape, replica=data.draw(st.integers(0, 5)), parts=data.draw(st.integers(1, 3))
    )
    catalog = Catalog([entry], layouts=[mesh])
    written = [
        (box, rank)
        for rank in range(math.prod(mesh.shape))
        for box, writer, _ in catalog.pieces_held(entry, rank)
        if writer == rank
    ]
    assert sorted(n for box, _ in written for n in elements(box, shape)) == elements(whole(shape), shape)
    wanted = data.draw(box_in(shape))
    assert sorted(catalog.pieces(entry, wanted)) == sorted(p for p in written if p[0].intersect(wanted))


@given(st.integers(1, 30), st.integers(1, 4), st.integers(1, 4), st.sampled_from([1, 5]))
def test_placements_mean_what_torch_does_with_them(rows, outer, inner, stride):
    def held(placements, rank):
        mesh = Mesh((outer, inner), ((0, outer * inner),), _cuts(placements, (outer, inner), 1))
        return [n for box, _ in mesh.held_by((rows,), rank) for n in elements(box, (rows,))]

    def part(placement, tensor, count, index):
        return placement._split_tensor(tensor, count, with_padding=False)[0][index]

    full, first = torch.arange(rows), _StridedShard(0, split_factor=stride) if stride > 1 else Shard(0)
    for rank, (i, j) in enumerate(itertools.product(range(outer), range(inner))):
        assert held((first, Replicate()), rank) == part(first, full, outer, i).tolist()
        assert held((first, Shard(0)), rank) == part(Shard(0), part(first, full, outer, i), inner, j).tolist()
        # FSDP2 shards what tensor parallelism has already sharded.
        fsdp_over_tp = part(Shard(0), part(Shard(0), full, inner, j), outer, i)
        assert held((_StridedShard(0, split_factor=inner), Shard(0)), rank) == fsdp_over_tp.tolist()


@settings(max_examples=200)
@given(shapes, st.sampled_from([16, 48, 4096]), st.sampled_from([16, 100, 4096]), st.booleans(), st.data())
def test_any_layout_reads_into_any_other(shape, block, request, verify, data):
    """With tiny blocks and requests, so that every kind of edge comes up."""
    full = torch.from_numpy(numbered(shape))
    source, target = data.draw(mesh_for(shape)), data.draw(mesh_for(shape))
    content, chunks = b"", []
    for box, _ in source.touching(shape, whole(shape)):
        raw = full[box.within(whole(shape))].numpy().tobytes()
        checksums = [xxh3_64_intdigest(raw[at : at + block]) for at in range(0, len(raw), block)]
        chunks.append(RawChunk(box, "data", len(content), checksums, block))
        content += raw
    boxes = [box for box, _ in target.held_by(shape, data.draw(st.integers(0, math.prod(target.shape) - 1)))]
    step = data.draw(st.integers(1, 2))
    fills = [
        Fill(Entry(("w",), "int64", shape), box, torch.full((*box.sizes, step), -1)[..., 0]) for box in boxes
    ]
    with Session(resolve("memory://properties", None), Operation("test", 60)) as session:
        session.store.put("data", [content])
        session.store.request_size, session.store.max_gap = request, data.draw(st.sampled_from([0, 40]))
        session.workers.run(
            Loader(session.store, session.workers, verify=verify).tasks(fills, [chunks] * len(fills))
        )
    assert all(torch.equal(fill.tensor, full[fill.box.within(whole(shape))]) for fill in fills)


@given(
    st.lists(st.lists(st.text("a1.\\<>", max_size=3) | st.integers(0, 1), min_size=1).map(tuple), unique=True)
)
def test_different_paths_never_share_a_key(paths):
    assert len(set(unique_keys(paths))) == len(paths)


atoms = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(-(2**80), 2**80),
    st.floats(),
    st.complex_numbers(),
    st.text(st.characters() | st.sampled_from("\ud83d\ude00")),
    st.binary(),
    st.sampled_from(
        [torch.bfloat16, torch.device("cpu"), torch.Size([2]), pathlib.Path("a/b"), range(1, 9, 2)]
    ),
)
keys = atoms | st.tuples(atoms, atoms)
numpy_values = arrays.arrays(
    arrays.scalar_dtypes() | arrays.array_dtypes(), arrays.array_shapes(min_dims=0, min_side=0)
)
anything = st.recursive(
    atoms
    | numpy_values
    | arrays.from_dtype(np.dtype("f4"))
    | st.sets(st.integers())
    | st.frozensets(st.integers()),
    lambda inner: st.one_of(
        st.lists(inner),
        st.lists(inner).map(tuple),
        st.lists(inner).map(lambda items: collections.deque(items, 50)),
        *(
            st.dictionaries(keys, inner).map(kind)
            for kind in (dict, collections.OrderedDict, collections.Counter)
        ),
    ),
    max_leaves=8,
)


def exactly(value):
    """A form that is equal only for the same types and bits."""
    if isinstance(value, dict):
        return type(value), [(exactly(key), exactly(item)) for key, item in value.items()]
    if isinstance(value, list | tuple | collections.deque):
        return type(value), getattr(value, "maxlen", None), [exactly(item) for item in value]
    if isinstance(value, np.ndarray | np.generic):
        return type(value), value.dtype, value.shape, value.tobytes()
    return type(value), pickle.dumps(value) if isinstance(value, float | complex) else value


@settings(max_examples=200)
@given(anything)
def test_values_come_back_with_their_types_and_bits(value):
    encoded = values.encode(value, ("v",), allow_pickle=False)
    assert exactly(values.decode(encoded, ("v",), allow_pickle=False)) == exactly(value)


@pytest.mark.parametrize(
    "text", [b"{", b'{"eval":"1"}', b'{"dtype":"load"}', b'{"numpy_array":["|O",[1],"AAAAAAAAAAA="]}']
)
def test_malformed_values_are_reported_as_damage(text):
    with pytest.raises(sk.CorruptCheckpointError, match="The value of v is malformed"):
        values.decode(text, ("v",), allow_pickle=False)
