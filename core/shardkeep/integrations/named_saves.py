"""Saves to URIs that a framework chooses, and deletes the ones that it drops only once that is safe."""

import logging
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any

import shardkeep as sk
from shardkeep.integrations.one_host import options_for

logger = logging.getLogger("shardkeep")
_lock = threading.Condition()


class NamedSaves:
    def __init__(
        self,
        background: bool,
        timeout: float,
        options: Mapping[str, Any] | None,
        one_host: bool | None = None,
    ) -> None:
        self._one_host = one_host
        self.background = background
        self.timeout = timeout
        # The frameworks themselves save only rank 0's copy of whatever is not sharded.
        self.options = {"on_resize": "first", **(options or {})}
        self._running: dict[str, Any] = {}
        self._last: Future[sk.SaveReport] | None = None
        self._dropped: set[str] = set()
        self._actions = 0
        """How many calls of `after_commit` have not yet ended."""

    def save(self, uri: str, state: Mapping[str, Any], *, may_continue: bool = True) -> None:
        """Collective. The save continues in the background if `background` and `may_continue` are set."""
        with _lock:
            self._dropped.discard(uri)
        keywords: dict[str, Any] = {"overwrite": True, "timeout": self.timeout, "options": self.options}
        if self.background and may_continue:
            self._running = {name: save for name, save in self._running.items() if not save.done()}
            self._running[uri] = self._last = sk.async_save(uri, state, **keywords)
        else:
            self.wait()
            sk.save(uri, state, **keywords)
            self._last = None

    def await_staging(self) -> None:
        for save in self._running.values():
            save.staged.result()

    def wait(self) -> None:
        """Wait for the saves, and for the deletions that follow them."""
        try:
            sk.wait()
        finally:
            with _lock:
                _lock.wait_for(lambda: not self._actions, self.timeout)

    def load(self, uri: str, state: Mapping[str, Any], **keywords: Any) -> sk.LoadReport:
        options = options_for(uri, self.options, self._one_host)
        return sk.load(uri, state, timeout=self.timeout, options=options, **keywords)

    def is_saving(self, uri: str) -> bool:
        return uri in self._running and not self._running[uri].done()

    def inspect(self, uri: str) -> sk.CheckpointInfo | None:
        try:
            return sk.inspect(uri, options=self.options)
        except sk.CheckpointNotFoundError:
            return None

    def drop(self, uri: str) -> None:
        """Delete `uri` once the latest save has committed, unless it is saved to again before that."""

        def delete() -> None:
            with _lock:
                if uri in self._dropped:
                    self._dropped.remove(uri)
                    sk.delete(uri, options=self.options)

        self._dropped.add(uri)
        self.after_commit(delete)

    def after_commit(self, action: Callable[[], None]) -> None:
        """Call `action` once the latest save has committed, and never if that fails. An error only warns."""

        def run(save: Future[sk.SaveReport] | None) -> None:
            try:
                # `Future.exception` leaves the error for the next call to raise. The override does not.
                if save is None or Future.exception(save) is None:
                    action()
            except (sk.CheckpointError, OSError) as error:
                logger.warning("An old checkpoint is left in place: %s", error)
            finally:
                with _lock:
                    self._actions -= 1
                    _lock.notify_all()

        with _lock:
            self._actions += 1
        run(None) if self._last is None else self._last.add_done_callback(run)


def top_level_keys(info: sk.CheckpointInfo) -> list[str]:
    keys = (*info.tensors, *info.values, *info.per_rank)
    return list(dict.fromkeys(key.partition(".")[0] for key in keys))
