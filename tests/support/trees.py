"""Making a few ranks build the tree of a large job, and counting the requests of the coordinator."""

from collections import Counter
from contextlib import contextmanager
from unittest import mock

from shardkeep.coordinator import hosted, kv, topology, tree


@contextmanager
def as_tree(rank, ranks_per_node=1, fan_out=2):
    """With the defaults, rank 0 is the parent of 1, 2 and 4, rank 2 of 3, and rank 4 of 5 and 6."""
    with (
        mock.patch.object(tree, "MAX_FLAT", 1),
        mock.patch.object(topology, "FAN_OUT", fan_out),
        mock.patch.object(hosted, "host_of", lambda _: f"127.0.0.{1 + rank // ranks_per_node}"),
    ):
        yield


@contextmanager
def counted_requests(owner=lambda client: None):
    """Count requests by `owner` and by "job" or "tree". A `get` counts twice, since it first waits."""
    counts = Counter()

    def counting(kind, name):
        call = kind._call

        def counted(self, method, *arguments):
            counts[owner(self), name] += 1 + getattr(method, "__name__", "").endswith("get")
            return call(self, method, *arguments)

        return mock.patch.object(kind, "_call", counted)

    with counting(kv.KeyValueStore, "job"), counting(hosted._Client, "tree"):
        yield counts
