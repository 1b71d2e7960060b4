"""Two ranks of a group as a group of their own, made without the help of the others."""

import threading
import weakref

from shardkeep.coordinator.group import Coordinator

_pairs: weakref.WeakKeyDictionary[Coordinator, dict[int, Coordinator]] = weakref.WeakKeyDictionary()
_lock = threading.Lock()


def pair_with(group: Coordinator, other: int) -> Coordinator:
    """The coordinator of this rank and `other`, in which the lower of the two is rank 0.

    It numbers its operations apart from the group's, so the ranks that take no part stay in step.
    """
    import torch.distributed as dist

    low, high = sorted((group.rank, other))
    with _lock:
        pairs = _pairs.setdefault(group, {})
        if other not in pairs:
            store = dist.PrefixStore(f"shardkeep/pair/{low}-{high}", group.board.store)
            pairs[other] = Coordinator(store, int(group.rank == high), (low, high))
        return pairs[other]
