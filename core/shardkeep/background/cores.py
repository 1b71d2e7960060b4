"""Sharing the machine with training."""

import os

from shardkeep.operations.site import Site


def leave_a_core(site: Site) -> None:
    """Writing to a file system keeps a core busy for each thread. Unless told otherwise, spare training's."""
    if site.options["threads"] is None and site.meter.local_path("") is not None:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        site.workers.threads = max(1, min(site.workers.threads, cores - 1))
