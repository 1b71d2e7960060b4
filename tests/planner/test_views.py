"""Random chains of operations on views give what torch gives on tensors."""

import random
from math import prod

import pytest
import torch

from shardkeep.engine.view_reader import copy_piece
from shardkeep.planner.boxes import Box, whole
from shardkeep.planner.views import View, concatenate

GAP = -1


def factors(rng, number):
    shape = []
    for _ in range(rng.randrange(3)):
        shape.append(rng.choice([n for n in range(1, number + 1) if number % n == 0]))
        number //= shape[-1]
    return (*shape, number)


def changed(rng, view, tensor, sources):
    dim = rng.randrange(tensor.ndim)
    operation = rng.choice(["reshape", "reshape", "permute", "permute", "narrow", "pad", "join"])
    if operation == "reshape":
        shape = factors(rng, tensor.numel())
        return view.reshape(shape), tensor.reshape(shape)
    if operation == "permute":
        order = rng.sample(range(tensor.ndim), tensor.ndim)
        return view.permute(order), tensor.permute(order)
    if operation == "narrow":
        start, stop = sorted(rng.sample(range(tensor.shape[dim] + 1), 2))
        return view.narrow(dim, start, stop), tensor.narrow(dim, start, stop - start)
    shape = (*tensor.shape[:dim], rng.randrange(1, 4), *tensor.shape[dim + 1 :])
    if operation == "pad":
        padded = torch.cat([tensor, torch.full(shape, GAP)], dim)
        return view.narrow(dim, 0, padded.shape[dim]), padded
    other, more = new_source(shape, sources)
    return concatenate([other, view], dim), torch.cat([more, tensor], dim)


def new_source(shape, sources):
    key = str(len(sources))
    sources[key] = torch.arange(prod(shape)).view(shape) + 1_000_000 * len(sources)
    return View.of(key, "int64", shape), sources[key]


@pytest.mark.parametrize("first", range(0, 1500, 500))
def test_any_box_of_a_view_is_that_of_the_tensor(first):
    for seed in range(first, first + 500):
        rng, sources = random.Random(seed), {}
        view, tensor = new_source(factors(rng, rng.choice([12, 48, 60, 144])), sources)
        for _ in range(rng.randrange(1, 7)):
            view, tensor = changed(rng, view, tensor, sources)
        edges = [sorted(rng.sample(range(size + 1), 2)) for size in tensor.shape]
        box = Box(tuple(start for start, _ in edges), tuple(stop - start for start, stop in edges))
        actual, limit = torch.full(box.sizes, GAP), rng.choice([1, 7, 1000])
        pieces = [part for piece in view.within(box) for part in piece.bounded(limit)]
        for piece in pieces:
            source = sources[piece.source]
            assert piece.source_box.numel <= limit, seed
            copy_piece(piece, source[piece.source_box.within(whole(source.shape))], actual, box)
        assert torch.equal(actual, tensor[box.within(whole(tensor.shape))]), seed
        assert sum(piece.numel for piece in pieces) == actual.ne(GAP).sum(), seed
        assert view.has_gaps == bool(tensor.eq(GAP).any()), seed


def test_the_number_of_pieces_does_not_grow_with_the_size():
    rotary = View.of("q", "bfloat16", (8192, 8192)).reshape((64, 64, 2, 8192)).permute([0, 2, 1, 3])
    assert len(rotary.reshape((8192, 8192)).within(Box((1000, 0), (1024, 8192)))) <= 5
