"""The thread that adds a timeout to calls to the key-value store."""

import threading
import weakref

from torch.distributed import HashStore

from shardkeep.coordinator.timed_calls import TimedCaller


def test_the_idle_thread_keeps_no_reference_to_its_last_call():
    caller, released = TimedCaller(), threading.Event()
    store = HashStore()
    weakref.finalize(store, released.set)
    assert caller.call(store.num_keys, 10) == 0
    del store
    assert released.wait(10)
