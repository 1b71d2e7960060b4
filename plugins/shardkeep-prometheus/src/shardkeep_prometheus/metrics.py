"""Defines and updates the metrics. Importing this module adds them to Prometheus's default registry."""

from prometheus_client import Counter, Gauge, Histogram

from shardkeep.backend import Event

# Steps and URIs are not labels, because each save would then create a new time series.
_LABELS = ("kind", "tier", "rank")
_BUCKETS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 60, 120, 300, 600, 1800, 3600)

_events = Counter("shardkeep_events", "Steps that were staged, committed, restored or pruned.", _LABELS)
_bytes = Counter("shardkeep_bytes", "Bytes that were copied, written, read or deleted.", _LABELS)
_duration = Histogram("shardkeep_duration_seconds", "How long each event took.", _LABELS, buckets=_BUCKETS)
_step = Gauge("shardkeep_last_step", "The step of the latest event.", _LABELS)
_time = Gauge("shardkeep_last_timestamp_seconds", "The time of the latest event.", _LABELS)
_failures = Counter("shardkeep_failures", "Failed saves, restores and prunes.", ("action", "tier", "rank"))


def record(event: Event) -> None:
    # Create the failure series at zero, or PromQL's increase() would miss the first failure.
    for action in ("save", "restore", "prune"):
        _failures.labels(action, event.tier, event.rank)
    if event.kind == "failed":
        _failures.labels(event.action, event.tier, event.rank).inc()
        return
    labels = (event.kind, event.tier, event.rank)
    _events.labels(*labels).inc()
    _bytes.labels(*labels).inc(event.bytes)
    _duration.labels(*labels).observe(event.seconds)
    _time.labels(*labels).set_to_current_time()
    if event.step is not None:
        _step.labels(*labels).set(event.step)
