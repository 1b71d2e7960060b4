"""The `peer` layer: each rank saves on its own node, and keeps copies on other nodes.

A *location* is one storage path on one node. Its lowest rank, the *leader*, lists it and writes its index. A
rank's *partners* are the ranks that store copies of its objects. See docs/peer-replication.md.
"""

from typing import Any

from shardkeep.backend import Backend, LayerBackend, Option, hookimpl, parse_flag, parse_text
from shardkeep_backends.layers.peer.layer import PeerLayer


def _parse_replicas(value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or value < 0:
        raise ValueError("a whole number, 0 or more")
    return value


@hookimpl
def shardkeep_backends() -> list[Backend]:
    options = [
        Option("replicas", _parse_replicas, None, "Extra copies: 1 in a save, and as saved in a load."),
        Option("node", parse_text, None, "The name of this rank's node. By default the host name."),
        Option("repair", parse_flag, True, "A load makes the copies again that are missing or damaged."),
    ]
    return [LayerBackend("peer", PeerLayer, options)]
