"""Copies go to other nodes, and the load is even."""

from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from shardkeep_backends.layers.peer.index import ObjectRecord
from shardkeep_backends.layers.peer.placement import NodeLocation, partners, repairs

clusters = (
    st.lists(st.integers(1, 8), min_size=1, max_size=7)
    .map(lambda sizes: [f"n{node}" for node, size in enumerate(sizes) for _ in range(size)])
    .flatmap(st.permutations)
)


def least_peak(nodes, replicas):
    """No placement can give every rank fewer copies: a node takes at most one from each rank elsewhere."""
    sizes = Counter(nodes).values()
    return next(
        peak
        for peak in range(len(nodes) + 1)
        if sum(min(peak * size, len(nodes) - size) for size in sizes) >= replicas * len(nodes)
    )


@given(clusters, st.integers(0, 4))
def test_partners_are_on_different_nodes_and_evenly_loaded(nodes, replicas):
    chosen = partners(nodes, replicas)
    possible = min(replicas, len(set(nodes)) - 1)
    for rank, others in enumerate(chosen):
        assert len(others) == possible
        assert len({nodes[member] for member in (rank, *others)}) == possible + 1
    loads = Counter(other for others in chosen for other in others)
    assert max(loads.values(), default=0) <= least_peak(nodes, possible) + 1


def test_equal_nodes_get_exactly_equal_loads_at_any_size():
    nodes = [f"n{rank // 8}" for rank in range(16_000)]
    assert set(Counter(other for others in partners(nodes, 2) for other in others).values()) == {2}


@given(st.integers(2, 7), st.integers(0, 3), st.data())
def test_repairs_restore_the_count_of_nodes_with_no_copy_to_spare(count, replicas, data):
    places = [NodeLocation(f"n{number // 2}", (number,)) for number in range(count)]
    some_places = st.sets(st.sampled_from(range(count)), min_size=1)
    records = [ObjectRecord(f"data/{n}", 10 + n, b"", n, everywhere=n == 0) for n in range(9)]
    holders = {record.name: data.draw(some_places) for record in records}
    made = repairs(records, holders, {}, places, replicas)
    wanted = min(replicas + 1, len({place.node for place in places}))
    for record in records:
        new = [place for copied, place in made if copied is record]
        before = {places[number].node for number in holders[record.name]}
        if record.everywhere:
            assert sorted([*holders[record.name], *new]) == [*range(count)]
        else:
            assert len(new) == max(wanted - len(before), 0)
            assert len(before | {places[number].node for number in new}) == len(before) + len(new)


def test_new_copies_go_to_the_writers_node_and_then_to_the_emptiest():
    places = [NodeLocation(node, (rank,)) for rank, node in enumerate("abcd")]
    records = [
        ObjectRecord("x", 5, b"", 3, False),
        ObjectRecord("y", 5, b"", 0, False),
        ObjectRecord("z", 5, b"", 1, False),
    ]
    made = repairs(records, {"x": [0], "y": [0], "z": [1, 3]}, {"z": [1]}, places, 1)
    assert {record.name: place for record, place in made} == {"x": 3, "y": 2, "z": 1}
