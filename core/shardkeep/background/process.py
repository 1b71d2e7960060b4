"""The trainer's side of the process executor: it starts the worker process, and sends it each save."""

from __future__ import annotations

import logging
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from shardkeep.background.future import keep_alive
from shardkeep.background.protocol import (
    BEAT,
    NEW_SAVE,
    STOP,
    Connection,
    Handshake,
    Logged,
    SaveRequest,
    TargetSpec,
    close_socket,
    socket_pair,
)
from shardkeep.coordinator.group import Coordinator
from shardkeep.coordinator.operation import POLL
from shardkeep.coordinator.worker_group import rank_spec_of, report_loss
from shardkeep.engine.staging import Stage, tensors_of, with_tensors
from shardkeep.errors import BackendError, CheckpointError, CoordinationError
from shardkeep.operations.save import PlannedSave
from shardkeep.operations.session import Session
from shardkeep.registry.plugins import registry
from shardkeep.reports import SaveReport, Stopwatch
from shardkeep.system.working_directory import working_directory

logger = logging.getLogger("shardkeep")

GRACE = 5.0
"""Seconds that the worker process gets to exit before it is terminated."""
_AFTER_SIGNAL = 1.0
_USE_A_THREAD = 'Use options={"executor": "thread"}.'


def target_spec_of(session: Session) -> TargetSpec:
    """Return what the worker needs to open the same URI. Raise if the URI works only in this process."""
    target = session.target
    if sys.platform != "linux":
        raise CheckpointError(f"The process executor needs Linux. {_USE_A_THREAD}")
    if target.store.in_process:
        raise BackendError(
            f"{session.label} exists only in this process, so a background process cannot save there. "
            f"{_USE_A_THREAD}"
        )
    named = [
        (target.scheme, target.store),
        *((b.name, b) for b in (*target.all_layers[::-1], target.format) if b),
    ]
    for name, backend in named:
        if not registry().is_installed(backend):
            raise BackendError(
                f"The {name} backend is registered only in this process, so a background process cannot "
                f"save to {session.label}. Install it as a package with an entry point. Or: {_USE_A_THREAD}"
            )
    try:
        # on_resize is left out: a save does not use it, and it is often a lambda, which cannot be pickled.
        options = pickle.dumps({**target.options, "on_resize": None})
    except Exception as error:
        raise CheckpointError(
            f"The options hold an object that cannot be sent to a background process "
            f"({type(error).__name__}). Give plain values. Or: {_USE_A_THREAD}"
        ) from None
    uri = f"{'+'.join(name for name, _ in reversed(named))}://{target.location}"
    return TargetSpec(uri, options, working_directory(), dict(os.environ))


class _Child:
    def __init__(self) -> None:
        self.has_served = False
        self._control, theirs = socket_pair()
        self._control.settimeout(GRACE)
        command = [sys.executable, "-P", "-m", "shardkeep.background.worker_main"]
        folder = working_directory()
        search_path = [os.path.abspath(entry) for entry in sys.path if folder or os.path.isabs(entry)]
        # The worker inherits this signal mask. A scheduler or Ctrl-C signals every process of the job, and
        # the worker must survive that to write the trainer's last save.
        meant_for_the_trainer = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2}
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, meant_for_the_trainer)
        try:
            self._process = subprocess.Popen(
                [*command, str(theirs.fileno()), str(os.getpid())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                # torch cannot be imported in a working directory that has been deleted.
                cwd=None if folder else "/",
                env=os.environ | {"PYTHONPATH": os.pathsep.join(search_path)},
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            close_socket(theirs)
        self.pid = self._process.pid

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def fate(self) -> str:
        """Describe how the worker process ended, for an error message.

        Call this once its socket has closed.
        """
        if not self._ends_within(_AFTER_SIGNAL):
            return "stopped answering"
        code = self._process.returncode
        if code >= 0:
            return f"exited with status {code}"
        hint = ", as when memory runs out" if code == -signal.SIGKILL else ""
        return f"was ended by signal {-code} ({signal.strsignal(-code)}{hint})"

    def open_channel(self, timeout: float) -> Connection:
        ours, theirs = socket_pair()
        try:
            # If the worker has died, the first use of the new connection raises, so the error can be ignored
            # here.
            with suppress(OSError):
                socket.send_fds(self._control, [NEW_SAVE], [theirs.fileno()])
        finally:
            close_socket(theirs)
        return Connection(ours, timeout)

    def stop(self, grace: float) -> None:
        with suppress(OSError):
            self._control.send(STOP, socket.MSG_DONTWAIT)
        close_socket(self._control)
        if not self._ends_within(grace):
            self._process.terminate()
            if not self._ends_within(_AFTER_SIGNAL):
                self._process.kill()
                if not self._ends_within(_AFTER_SIGNAL):
                    logger.warning("The background process %d is stuck in the kernel, and is left.", self.pid)

    def _ends_within(self, seconds: float) -> bool:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)
        return not self.is_alive()


class ProcessExecutor:
    """Owns the worker process. The first save starts it, and a later save restarts it if it has died."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._child: _Child | None = None

    @contextmanager
    def worker_save(self, coordinator: Coordinator, session: Session) -> Iterator[WorkerSave]:
        with self._lock:
            if self._child and not self._child.is_alive():
                self._child.stop(0)
                self._child = None
            child = self._child = self._child or _Child()
            channel = child.open_channel(session.operation.timeout)
        try:
            yield WorkerSave(child, channel, coordinator, session, lambda: self._drop(child))
        finally:
            channel.close()

    def stop(self) -> None:
        with self._lock:
            child, self._child = self._child, None
        if child:
            child.stop(GRACE)

    def _drop(self, child: _Child) -> None:
        with self._lock:
            if self._child is child:
                self._child = None
        child.stop(0)


class _Lost(Exception):
    """The worker process has died or has stopped answering."""


class WorkerSave:
    """The trainer's handle on one save that the worker process writes."""

    def __init__(
        self,
        child: _Child,
        channel: Connection,
        coordinator: Coordinator,
        session: Session,
        drop: Callable[[], None],
    ) -> None:
        self._child = child
        self._channel = channel
        self._coordinator = coordinator
        self._operation = operation = session.operation
        self._start_timeout = session.options["start_timeout"]
        self._drop = drop
        rank_spec = rank_spec_of(coordinator) if operation.size > 1 else None
        self._handshake = Handshake(
            rank_spec, getattr(operation, "number", 0), operation.action, operation.timeout
        )

    def prepare(self, target_spec: TargetSpec, planned: PlannedSave, clock: Stopwatch, stage: Stage) -> None:
        """Collective: wait until the worker of every rank is ready. This ends the trainers' operation."""
        operation, child = self._operation, self._child
        starting = not child.has_served
        try:
            job = with_tensors(planned.job, [None] * len(tensors_of(planned.job)))
            self._order = pickle.dumps(SaveRequest(target_spec, replace(planned, job=job), clock))
            self._memory = stage.descriptor()
            with self._talking():
                self._channel.say(self._handshake)
                timeout = self._start_timeout if starting else operation.timeout
                answer = self._next(timeout, lambda: keep_alive(operation))
            if isinstance(answer, CheckpointError):
                raise answer
            operation.barrier()
        except _Lost as lost:
            advice = " If it only needs longer to start, raise the start_timeout option." if starting else ""
            error = operation.fail(self._error(lost, advice))
            self._drop()
            raise error from None
        except BaseException as error:
            if starting:
                operation.fail(error)
                self._drop()
            raise
        child.has_served = True

    def run(self) -> SaveReport:
        try:
            with self._talking():
                self._channel.send(self._order, self._memory)
                self._order = b""
                outcome = self._next(self._operation.timeout, lambda: None)
        except _Lost as lost:
            error = self._error(lost)
            self._drop()
            if rank_spec := self._handshake.rank_spec:
                with suppress(CoordinationError):
                    report_loss(
                        self._coordinator, rank_spec, self._handshake.number, self._handshake.action, error
                    )
            raise error from None
        if not isinstance(outcome, SaveReport):
            raise outcome
        return outcome

    def _next(self, timeout: float, meanwhile: Callable[[], None]) -> Any:
        heard_at = time.monotonic()
        while True:
            # Liveness is checked before the socket, so that a message sent just before the exit is still
            # read.
            alive = self._child.is_alive()
            if self._channel.has_news(POLL):
                message = self._channel.hear()
                heard_at = time.monotonic()
                if isinstance(message, Logged):
                    logger.log(message.level, "%s", message.message)
                elif message != BEAT:
                    return message
            elif not alive:
                raise EOFError
            elif time.monotonic() - heard_at > timeout:
                raise _Lost(f"gave no sign of life for {timeout:g} s")
            meanwhile()

    @contextmanager
    def _talking(self) -> Iterator[None]:
        try:
            yield
        except (OSError, EOFError):
            raise _Lost(self._child.fate()) from None

    def _error(self, lost: _Lost, advice: str = "") -> CheckpointError:
        return CheckpointError(
            f"Could not {self._handshake.action}: the background process {self._child.pid} {lost}. "
            f"The next save starts another.{advice}"
        )
