"""The events of Shardkeep's `Checkpointer`, as Prometheus metrics."""

from shardkeep.backend import Event, hookimpl

SHARDKEEP_API_VERSION = 1


@hookimpl
def shardkeep_event(event: Event) -> None:
    from shardkeep_prometheus.metrics import record

    record(event)
