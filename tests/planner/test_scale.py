"""Planning for thousands of ranks, which the pure planner can do in one process."""

from shardkeep.planner.boxes import Box
from shardkeep.planner.merge import merge
from support.simulation import SHAPE, TENSORS, catalog_of, simulate


def test_manifest_and_messages_grow_with_ranks_plus_tensors():
    outcome = simulate(16384, replicas=64)
    assert len(outcome.manifest) < 100 * (16384 + 2 * TENSORS)
    assert outcome.traffic < 200 * 16384


def test_a_box_is_found_without_listing_every_shard():
    catalog = merge([(catalog_of(16384), range(16384))], 16384, "save").catalog
    wanted = Box((9000, 5), (2, 7))
    expected = [(Box((row, 0), (1, SHAPE[1])), row) for row in (9000, 9001)]
    assert list(catalog.pieces(catalog.entries[0], wanted)) == expected
