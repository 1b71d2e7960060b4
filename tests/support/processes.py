"""Looking at a test's own descendants, through /proc."""

import os
from contextlib import suppress
from pathlib import Path


def _status(pid):
    """The state and the parent of a process, or None when it is gone."""
    with suppress(OSError):
        state, parent = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[:2]
        return state, int(parent)


def is_running(pid):
    return (status := _status(pid)) is not None and status[0] != "Z"


def background_processes(parent=None):
    """The ids of the background processes of `parent`, by default this process."""
    found = []
    for pid in (int(name) for name in os.listdir("/proc") if name.isdigit()):
        if (status := _status(pid)) and status[1] == (parent or os.getpid()):
            with suppress(OSError):
                if b"shardkeep.background.worker_main" in Path(f"/proc/{pid}/cmdline").read_bytes():
                    found.append(pid)
    return found
